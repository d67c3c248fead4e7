"""The modules under `sandbox_py.servers`, whose functions come from the host one at a time.

Each function is looked up again at its first use in a cell, so that a module follows its server's
present list of tools, and costs no more for a server that has thousands.
"""

from __future__ import annotations

import importlib
import importlib.machinery
from contextlib import suppress
from types import ModuleType
from typing import Any

from . import tracebacks
from .link import Link

SERVERS = "sandbox_py.servers"


class ServerImporter:
    def __init__(self, link: Link) -> None:
        self.package = _Package(link)
        self._link = link
        self._checked: set[tuple[str, str]] = set()

    def begin_cell(self) -> None:
        self._checked.clear()

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name.rpartition(".")[0] != SERVERS:
            return None
        return importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, _spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        try:
            functions = _Functions(self._link, module.__name__, self._checked)
        except RuntimeError as refusal:
            raise ImportError(str(refusal)) from None
        vars(module).update(__getattr__=functions.get, __dir__=functions.names)


class _Functions:
    """The functions of one server's module."""

    def __init__(self, link: Link, name: str, checked: set[tuple[str, str]]) -> None:
        """`checked` has the modules and functions that were looked up in this cell."""
        self._link = link
        self._checked = checked
        self._module = name.rpartition(".")[2]
        self._loaded: dict[str, tuple[str, Any]] = {}
        self._prelude: dict[str, Any] = {"__name__": name}
        _run(link.ask("module_prelude", module=self._module), self._module, self._prelude)
        self._prelude["_arguments"] = self._arguments

    def names(self) -> list[str]:
        return list(self._link.ask("function_names", module=self._module))

    def get(self, name: str) -> Any:
        if name == "__all__":
            return self.names()
        if name.startswith("__") and name.endswith("__"):
            raise AttributeError(name)
        # IPython probes for names with an underscore, which is no reason to ask the server anew.
        with suppress(AttributeError):
            return self._present(name, fresh=False)
        return self._present(name, fresh=not name.startswith("_"))

    def _present(self, name: str, *, fresh: bool) -> Any:
        """Returns the function as its server lists it now. `fresh` skips a stored list."""
        is_current = (self._module, name) in self._checked and not fresh
        if name in self._loaded and (is_current or self._link.is_forked):
            return self._loaded[name][1]
        try:
            source = self._link.ask("function_source", module=self._module, name=name, fresh=fresh)
        except RuntimeError as refusal:
            raise AttributeError(str(refusal)) from None
        if name not in self._loaded or self._loaded[name][0] != source:
            namespace = dict(self._prelude)
            _run(source, f"{self._module}/{name}", namespace)
            self._loaded[name] = (source, namespace[name])
        self._checked.add((self._module, name))
        return self._loaded[name][1]

    def _arguments(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Binds a call to the tool's present signature, also for a function from an earlier cell.

        If the tool is gone, the call is made anyway, and its result says why it was refused.
        """
        name = function.__name__
        with suppress(AttributeError, TypeError):
            return self._present(name, fresh=False).bind(args, kwargs)
        with suppress(AttributeError):
            self._present(name, fresh=True)
        return self._loaded[name][1].bind(args, kwargs)


class _Package(ModuleType):
    def __init__(self, link: Link) -> None:
        super().__init__(SERVERS, "One module a server, one function a tool.")
        self.__path__: list[str] = []
        self.__link__ = link

    def __dir__(self) -> list[str]:
        return list(self.__link__.ask("module_names"))

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return dir(self)
        if name.startswith("__"):
            raise AttributeError(name)
        try:
            return importlib.import_module(f"{SERVERS}.{name}")
        except ImportError as refusal:
            raise AttributeError(str(refusal)) from None


def _run(source: str, path: str, namespace: dict[str, Any]) -> None:
    filename = f"{tracebacks.GENERATED}{path}.py"
    tracebacks.remember_source(filename, source)
    # This file's `from __future__ import annotations` is inherited, so annotations stay text.
    exec(compile(source, filename, "exec"), namespace)
