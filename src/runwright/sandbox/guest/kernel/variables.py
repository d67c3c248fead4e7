"""A kernel's variables on disk, where only this notebook's jail writes and reads them.

last-cell      the number of the last cell that ended, and the names of the variables then
index          what the last snapshot wrote; replacing this file commits it
SET/GROUP/     one pickle of the variables that share objects, so that aliases stay aliases
"""

from __future__ import annotations

import errno
import fcntl
import importlib
import io
import json
import linecache
import os
import pickle
import random
import re
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path
from types import ModuleType
from typing import Any

from .parts import PartsReader, PartsWriter, open_high_descriptor

# A pickle holds bytecode, which fits one version of Python.
FORMAT = f"1-{sys.implementation.cache_tag}"
# Python and IPython set these names: a module's own, and the history of inputs and outputs.
SHELL_NAMES = re.compile(r"_exit_code|__(name|doc|package|loader|spec|builtins?)__|_+i*\d*")
# Each random generator's module, with its functions that get and set the state.
GENERATORS = {
    "numpy.random": ("get_state", "set_state"),
    "torch": ("get_rng_state", "set_rng_state"),
}
PROCESS = "(process)"
"""The name under which the working folder, the random seeds and the like are saved."""
# Python's audit events that change a file, each with the places of its paths among the arguments.
FILE_CHANGES = {
    **dict.fromkeys(("open", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"), (0,)),
    "os.rename": (0, 1),
    "sqlite3.connect": (0,),
}


class TooLarge(Exception):
    pass


class VariableStore:
    def __init__(self, shell: Any, folder: str, size_limit: int, timeout: float) -> None:
        self.timeout = timeout
        self._shell = shell
        self._folder = Path(folder)
        self._size_limit = size_limit
        self._serial = 0
        self._cell = ""
        self._cells: set[str] = set()
        self._ignored: set[object] = set()
        """The names that `SHELL_NAMES` has matched. Each cell adds more, so matches are cached."""
        self._withheld: list[object] = []
        """Loaded objects that cells must not get. Freeing them would run their finalizers."""
        self._first_environment = dict(os.environ)
        self._first_path = list(sys.path)
        self._first_folder = os.getcwd()

    def note_cell(self, name: str) -> None:
        self._serial += 1
        self._cell = name
        self._cells.add(name)
        self._write_last_cell()

    def describe_last_cell(self) -> bytes:
        """Returns the line that the file `last-cell` holds."""
        line = {
            "serial": self._serial,
            "execution_count": self._shell.execution_count,
            "names": list(self._variables()),
        }
        return json.dumps(line).encode() + b"\n"

    def save(
        self, taken_ns: int, started: float, skipped: set[str], on_progress: Callable[[str], None]
    ) -> None:
        """Writes the variables to disk, except those in `skipped` or not pickled in time."""
        fcntl.flock(open_high_descriptor(self._folder, os.O_RDONLY), fcntl.LOCK_EX)
        self._remove_sets(but=self._read("index").get("set"))
        _keep_writes_within(self._folder)
        values = {PROCESS: self._process_state(), **self._variables()}
        writer = _SetWriter(self._folder / uuid.uuid4().hex, self._size_limit, on_progress)
        for name, value in values.items():
            # The remaining time is for `finish`.
            if time.monotonic() - started > 0.7 * self.timeout:
                writer.over_limit.append(name)
            elif name not in skipped:
                writer.add(name, value)
        index = {
            "format": FORMAT,
            "serial": self._serial,
            "cell": self._cell,
            "set": writer.folder.name,
            "groups": writer.finish(),
            "over_limit": writer.over_limit,
            "files": writer.files,
            "taken_ns": taken_ns,
        }
        on_progress("")
        (self._folder / "draft").write_text(json.dumps(index))
        (self._folder / "draft").replace(self._folder / "index")
        self._remove_sets(but=writer.folder.name)

    def load(self, *, is_retry: bool, give_up: bool) -> dict[str, Any] | None:
        """Loads the saved variables. Returns a report for the host, or None if there were none."""
        last, index = self._read("last-cell"), self._read("index")
        names = last.get("names", [])
        if index.get("format") != FORMAT or give_up:
            index = {}
        for group, members in index.get("groups", {}).items():
            if PROCESS in members or set(members) & set(names):
                self._load_group(self._folder / index["set"] / group, names, index, is_retry)
        self._serial, self._cell = index.get("serial", 0), index.get("cell", "")
        self._shell.execution_count = last.get("execution_count", 1)
        self._write_last_cell()
        lost = [name for name in names if name not in self._shell.user_ns]
        report = {
            "restored": len(names) - len(lost),
            "lost": lost,
            "over_limit": [name for name in index.get("over_limit", []) if name in lost],
            "cell": self._cell,
            "is_current": self._serial == last.get("serial"),
        }
        return report if names else None

    def _load_group(
        self, folder: Path, names: list[str], index: dict[str, Any], is_retry: bool
    ) -> None:
        # A mark that is still there means that loading this pickle crashed the last kernel.
        mark = folder.with_suffix(".loading")
        if is_retry and mark.exists():
            return
        with suppress(OSError):
            mark.touch()
        with suppress(Exception, SystemExit):
            # If the load fails halfway, the unpickler's memo holds what it has made.
            self._withheld.append(
                loader := pickle.Unpickler(io.BufferedReader(PartsReader(folder)))
            )
            for name, value in loader.load().items():
                if name == PROCESS:
                    self._restore_process(value)
                elif name in names and not self._is_stale(name, value, index):
                    self._shell.user_ns[name] = value
                else:
                    self._withheld.append(value)
            self._withheld = [each for each in self._withheld if each is not loader]
        mark.unlink(missing_ok=True)

    def _is_stale(self, name: str, value: object, index: dict[str, Any]) -> bool:
        """Whether this variable could write over a file that has changed since the snapshot."""
        if "files" in index:
            return _has_changed(index["files"].get(name, ()), index["taken_ns"])
        # Up to 0.2.0, handles were stored and files weren't noted. Pickling again finds both.
        from .pickling import LiveObject, Pickler

        with open(os.devnull, "wb") as nowhere:
            pickler = Pickler(nowhere)
            try:
                pickler.dump(value)
            except Exception as error:
                return isinstance(error, LiveObject)
        return _has_changed(pickler.files, (self._folder / "index").stat().st_mtime_ns)

    def _variables(self) -> dict[str, Any]:
        hidden, absent = self._shell.user_ns_hidden, object()
        values = self._shell.user_ns.copy()
        names = list(filterfalse(self._ignored.__contains__, values))
        self._ignored.update(
            name for name in names if not isinstance(name, str) or SHELL_NAMES.fullmatch(name)
        )
        return {
            name: values[name]
            for name in names
            if name not in self._ignored and hidden.get(name, absent) is not values[name]
        }

    def _process_state(self) -> bytes:
        """Pickles the working folder, imports, seeds and the like, apart from all variables."""
        roots = {
            value.__name__.partition(".")[0]
            for value in self._variables().values()
            if type(value) is ModuleType
        }
        environment = dict.fromkeys(self._first_environment) | dict(os.environ)
        state: dict[str, Any] = {
            "folder": None,
            "path": [entry for entry in sys.path if entry not in self._first_path],
            "environment": dict(environment.items() - self._first_environment.items()),
            # `import os.path` binds only `os`.
            "modules": [n for n in sys.modules if n.partition(".")[0] in roots and "._" not in n],
            "sources": {name: linecache.cache.get(name) for name in self._cells},
            "random": random.getstate(),
            "generators": {},
        }
        with suppress(OSError, ValueError):
            state["folder"] = os.getcwd()
            # A relative path still works after the home is moved or --workdir changes.
            state["folder"] = str(Path.cwd().relative_to(self._first_folder))
        for name, (get_state, _) in GENERATORS.items():
            with suppress(Exception):
                state["generators"][name] = pickle.dumps(getattr(sys.modules[name], get_state)())
        return pickle.dumps(state)

    def _restore_process(self, pickled: bytes) -> None:
        state = pickle.loads(pickled)
        with suppress(OSError, TypeError):
            os.chdir(state["folder"])
        sys.path[:0] = [entry for entry in state["path"] if entry not in sys.path]
        for name, value in state["environment"].items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._cells.update(state["sources"])
        linecache.cache.update({name: lines for name, lines in state["sources"].items() if lines})
        for name in state["modules"]:
            with suppress(Exception):
                importlib.import_module(name)
        random.setstate(state["random"])
        for name, pickled in state["generators"].items():
            with suppress(Exception):
                getattr(importlib.import_module(name), GENERATORS[name][1])(pickle.loads(pickled))

    def _write_last_cell(self) -> None:
        line = self.describe_last_cell()
        # The file is overwritten in place, which is much quicker than replacing it.
        with suppress(OSError):
            descriptor = os.open(self._folder / "last-cell", os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, line)
            finally:
                os.close(descriptor)

    def _read(self, name: str) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError), open(self._folder / name, "rb") as file:
            return dict(json.loads(file.readline()))
        return {}

    def _remove_sets(self, but: str | None) -> None:
        for entry in self._folder.iterdir():
            if entry.is_dir() and entry.name != but:
                shutil.rmtree(entry, ignore_errors=True)


def _has_changed(paths: Iterable[str], since_ns: int) -> bool:
    for path in paths:
        with suppress(OSError, ValueError):
            facts = os.stat(path)
            if stat.S_ISREG(facts.st_mode) and facts.st_mtime_ns >= since_ns:
                return True
    return False


def _keep_writes_within(folder: Path) -> None:
    """Refuses writes outside `folder`, since pickling can make an object save its old state."""
    tempfile.tempdir = tempfile.mkdtemp(dir=folder)

    def check(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in FILE_CHANGES or (event == "open" and not arguments[2] & os.O_ACCMODE):
            return
        if event in ("os.remove", "os.rmdir") and arguments[1] != -1:
            return  # This is a step of `shutil.rmtree`, whose folder has been checked.
        for path in (arguments[place] for place in FILE_CHANGES[event]):
            is_file = not isinstance(path, int) and path not in (os.devnull, ":memory:")
            if is_file and not Path(os.path.abspath(os.fsdecode(path))).is_relative_to(folder):
                raise PermissionError(f"A snapshot may not change {path}.")

    sys.addaudithook(check)


class _SetWriter:
    """Pickles each variable alone, and then again together with those that share an object."""

    def __init__(self, folder: Path, size_limit: int, on_progress: Callable[[str], None]) -> None:
        folder.mkdir()
        self.folder = folder
        self.over_limit: list[str] = []
        self.files: dict[str, list[str]] = {}
        """For each variable, the files that its objects could write by themselves."""
        self._room = size_limit
        self._on_progress = on_progress
        self._groups: list[_VariableGroup] = []
        self._group_of: dict[int, _VariableGroup] = {}
        self._kept: list[object] = []
        """Keeps the objects in `_group_of` alive, so that their ids are not reused."""

    def add(self, name: str, value: object) -> None:
        group = _VariableGroup({name: value})
        sharing = self._group_of.get(id(value))
        mutable = {} if sharing and not sharing.files else self._write(group)
        if mutable is None:
            return
        if group.files:
            self.files[name] = list(group.files)
        self._kept.append(mutable)
        self._groups.append(group)
        for key in (id(value), *mutable):
            other = self._group_of.setdefault(key, group).root()
            if other is not group.root():
                other.absorb(group.root())

    def finish(self) -> dict[str, list[str]]:
        """Writes the groups that were merged again.

        Returns the variables' names by group folder.
        """
        found = {}
        for group in self._groups:
            if group.parent or group.is_outdated:
                self._remove(group)
        for group in self._groups:
            if not group.parent and (not group.is_outdated or self._write(group) is not None):
                found[group.name] = list(group.values)
        return found

    def _write(self, group: _VariableGroup) -> dict[int, object] | None:
        from .pickling import Pickler

        name = next(reversed(group.values))

        def on_write(size: int) -> None:
            self._on_progress(name)
            if size > self._room:
                raise TooLarge

        self._on_progress(name)
        parts = PartsWriter(self.folder / group.name, on_write)
        try:
            with io.BufferedWriter(parts) as file:
                pickler = Pickler(file)
                pickler.dump(group.values)
        except BaseException as error:
            self._remove(group)
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise  # The earlier set is better than part of this one.
            if isinstance(error, TooLarge):
                self.over_limit += group.values
            return None
        group.size, group.files = parts.size, pickler.files
        self._room -= group.size
        return pickler.mutable

    def _remove(self, group: _VariableGroup) -> None:
        shutil.rmtree(self.folder / group.name, ignore_errors=True)
        self._room += group.size
        group.size = 0


class _VariableGroup:
    """Variables that share objects, and so go in one pickle. Groups merge as in a union-find."""

    def __init__(self, values: dict[str, object]) -> None:
        self.name = uuid.uuid4().hex[:12]
        self.values = values
        self.size = 0
        self.files: set[str] = set()
        self.parent: _VariableGroup | None = None
        self.is_outdated = False

    def root(self) -> _VariableGroup:
        return self.parent.root() if self.parent else self

    def absorb(self, other: _VariableGroup) -> None:
        self.values.update(other.values)
        self.is_outdated, other.parent = True, self
