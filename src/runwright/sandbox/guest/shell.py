"""IPython's shell, with its output, errors and installs sent our way."""

# mypy: disallow-untyped-calls=False

import ast
import asyncio
import importlib
import re
import selectors
import shlex
import subprocess
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Coroutine
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from . import displays, tracebacks
from .bridge import Bridge

PIP_COMMAND = re.compile(r"\s*(?:\S*python[\d.]* +-m +|uv +)?pip3? +(install .*)")
IDLE_PIP_FLAGS = {"-q", "-qq", "-qqq", "--quiet", "-U", "--upgrade", "--user", "--no-cache-dir"}


class CellCompiler(CachingCompiler):
    cell_name = "cell.py"

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        return self.cell_name


class ValueHook(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: Any = None) -> None:
        shell: Any = self.shell
        shell.show(format_dict, is_value=True)

    def log_output(self, format_dict: dict[str, Any]) -> None:
        pass


class Publisher(DisplayPublisher):
    def publish(self, data: dict[str, Any], *_: Any, **__: Any) -> None:
        shell: Any = self.shell
        shell.show(data, is_value=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


class CellShell(InteractiveShell):
    compile: CellCompiler
    bridge: Bridge
    display_limit: int
    event_loop: asyncio.AbstractEventLoop | None = None

    def execute(self, source: str, name: str) -> BaseException | None:
        self.compile.cell_name = name
        result = self.run_cell(source, store_history=True)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        error: BaseException | None = result.error_before_exec or result.error_in_exec
        return error

    def rehearse(self) -> None:
        """After a fork, the first write to each page copies it. Pay for that while idle."""
        hooks, self.events.callbacks = self.events.callbacks, defaultdict(list)
        self.compile.cell_name = "<rehearsal>"
        with suppress(Exception):
            self.run_cell("(lambda: 0)()", silent=True)
        self.events.callbacks = hooks

    def transform_cell(self, raw_cell: str) -> str:
        if self._is_plain_python(raw_cell):
            return raw_cell
        cell: str = super().transform_cell(raw_cell)
        # IPython drops leading blank lines, which would shift the lines that errors name.
        return "\n" * raw_cell[: len(raw_cell) - len(raw_cell.lstrip())].count("\n") + cell

    def should_run_async(self, raw_cell: str, **options: Any) -> bool:
        may_await = "await" in raw_cell or "async" in raw_cell
        return may_await and bool(super().should_run_async(raw_cell, **options))

    def _is_plain_python(self, source: str) -> bool:
        """Such a cell needs none of IPython's rewriting, which takes longer than most cells."""
        first_word = re.match(r"\s*(\w*)", source)
        name = first_word[1] if first_word else ""
        if self.input_transformers_post or name in ("exit", "quit") or self._is_magic(name):
            return False
        try:
            ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return False
        return True

    def _is_magic(self, name: str) -> bool:
        magics = self.magics_manager
        return name in magics.magics["line"] or name in magics.lazy_magics

    def show(self, bundle: dict[str, Any], *, is_value: bool) -> None:
        data = displays.fit(bundle, self.display_limit)
        self.bridge.link.send("display", data=data, is_value=is_value)
        if not is_value:  # What is printed next must not overtake it.
            self.bridge.link.ask("catch_up")

    def run_on_loop(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if self.event_loop is None or self.event_loop.is_closed():
            # epoll's state is in the kernel, where a standby would share it. poll's is not.
            self.event_loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        asyncio.set_event_loop(self.event_loop)
        task = self.event_loop.create_task(coroutine)
        try:
            return self.event_loop.run_until_complete(task)
        except KeyboardInterrupt:
            task.cancel()
        return self.event_loop.run_until_complete(task)

    def pip(self, line: str) -> None:
        """Install packages for this notebook: %pip install NAME..."""
        words = [word for word in shlex.split(line, comments=True) if word not in IDLE_PIP_FLAGS]
        if words[:1] != ["install"] or len(words) < 2:
            raise UsageError("Only `%pip install NAME...` works in the sandbox.")
        try:
            print(self.bridge.link.ask("install", packages=words[1:]))
        except RuntimeError as refusal:
            raise UsageError(str(refusal)) from None
        importlib.invalidate_caches()

    def system(self, cmd: str) -> None:
        command = self.var_expand(cmd, depth=1)
        if install := PIP_COMMAND.fullmatch(command):
            self.pip(install[1])
        else:
            self.user_ns["_exit_code"] = subprocess.call(command, shell=True)

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        error = (exc_tuple or sys.exc_info())[1]
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
        if isinstance(error, SyntaxError) and not self._has_run(error):
            error.filename, error.__traceback__ = self.compile.cell_name, None
        if isinstance(error, ModuleNotFoundError) and not hasattr(error, "__notes__"):
            error.add_note("Install its package with deps_install, or with `%pip install NAME`.")
        usage = isinstance(error, UsageError)
        sys.stderr.write(f"UsageError: {error}\n" if usage else tracebacks.describe(error))

    def showsyntaxerror(self, *_: Any, **__: Any) -> None:
        self.showtraceback()

    def _has_run(self, error: BaseException) -> bool:
        """False if it was raised while the cell was still being read."""
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_globals is self.user_global_ns for frame, _ in frames)

    def ask_exit(self) -> None:
        raise SystemExit

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def init_completer(self) -> None:
        """It is a quarter of the start-up, and only some extensions ask for it."""

    @cached_property
    def Completer(self) -> Any:  # type: ignore[override]
        super().init_completer()
        return vars(self)["Completer"]

    def init_virtualenv(self) -> None:
        pass

    # IPython would keep a copy of all output and tracebacks for its history. The host has ours.
    def _tee(self, channel: Any) -> Any:
        return nullcontext()

    def _format_exception_for_storage(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}


def create_shell(bridge: Bridge, display_limit: int) -> CellShell:
    config = Config()
    config.HistoryManager.enabled = False  # Its SQLite connection and thread can't be forked.
    shell = CellShell.instance(
        config=config,
        compiler_class=CellCompiler,
        displayhook_class=ValueHook,
        display_pub_class=Publisher,
        display_page=True,
        colors="nocolor",
    )
    shell.bridge, shell.display_limit = bridge, display_limit
    shell.loop_runner = shell.run_on_loop
    shell.register_magic_function(shell.pip, "line", "pip")
    warnings.filterwarnings("ignore", "To exit: use")
    return shell
