"""Finds out what a user's Python environment needs in the jail, without running it.

An environment in a folder that guests may write is theirs to change. So nothing in it widens the
jail, except to an installation of Python that they can't write.
"""

import json
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from runwright.errors import InvalidInput
from runwright.rights import Rights
from runwright.sandbox.access import is_guest_writable, operator_folders, program_paths
from runwright.settings.sandbox import SandboxSettings
from runwright.work import current_rights

OWN_VERSION = f"3.{sys.version_info.minor}{'t' if 't' in sys.abiflags else ''}"
OLDEST_MINOR = 9
INTERPRETER = re.compile(r"python(3(\.\d+t?)?)?", re.IGNORECASE)
VERSIONED = re.compile(r"python(3\.(\d+)t?)")
# Not the whole folder, which may be a project, or hold an index's password in `pip.conf`.
ENVIRONMENT_PARTS = ("pyvenv.cfg", "bin", "lib", "lib64", "libexec", "share", "include")
CONDA_PARTS = ("etc", "ssl", "conda-meta")
VENV_NAMES = (".venv", "venv", "env")
MOST_ENTRIES = 1000
MOST_LINKS = 20
MOST_FILE_BYTES = 1 << 16
FIX = (
    "Give --python a venv, a conda environment, or what "
    "`python -c 'import sys; print(sys.executable)'` prints."
)


@dataclass(frozen=True)
class UserPython:
    executable: Path
    version: str
    """Such as `3.12`."""
    site_packages: list[Path]
    readable: list[Path]
    base: Path | None
    """The real interpreter, which installers may run. It is None if guests can change it."""


def find_python(settings: SandboxSettings) -> UserPython | None:
    """Returns the Python that the current work may use, or None for runwright's own."""
    if (given := settings.python) is None or current_rights(
        Rights.of_sandbox(settings)
    ).python is None:
        return None
    programs = [given / "bin" / name for name in ("python", "python3")]
    executable = next(filter(Path.is_file, [given, *programs]), None)
    if executable is None:
        raise InvalidInput(f"There is no Python at {given}. {FIX}")
    prefix = executable.parent.parent
    interpreters = [each for each in _interpreters(executable) if _standard_library(each)]
    if not interpreters:
        raise InvalidInput(f"{executable} is no Python 3, or is a script that picks one. {FIX}")
    base = interpreters[-1]
    standard_library = _standard_library(base)
    version = VERSIONED.fullmatch(standard_library.name) if standard_library else None
    if not version or int(version[2]) < OLDEST_MINOR:
        raise InvalidInput(f"{executable} is too old. --python needs 3.{OLDEST_MINOR} or newer.")

    site_packages = [prefix / "lib" / f"python{version[1]}" / "site-packages"]
    readable = _installation_paths(settings, executable)
    if not is_guest_writable(settings, executable):
        if (prefix / "pyvenv.cfg").exists() or (prefix / "conda-meta").exists():
            conda_parts = CONDA_PARTS if (prefix / "conda-meta").exists() else ()
            readable += [prefix / name for name in (*ENVIRONMENT_PARTS, *conda_parts)]
        editable = _editable_folders(site_packages[0])
        readable += [path for path in editable if not is_guest_writable(settings, path)]
    elif not any(map(prefix.resolve().is_relative_to, operator_folders(settings))):
        raise InvalidInput(
            f"{given} is in a folder that guest code may write, and leads out of it. "
            "Give --python the environment's real path."
        )
    trusted = None if is_guest_writable(settings, base) else base
    return UserPython(executable, version[1], site_packages, readable, trusted)


def mounted_interpreters(settings: SandboxSettings, rights: Rights) -> list[Path]:
    """Returns the paths that a cell needs in order to run the venvs in the operator's folders."""
    paths = []
    for folder in operator_folders(settings, rights):
        with suppress(OSError):
            children = list(islice(folder.iterdir(), MOST_ENTRIES))
            nested = (child / name for child in children for name in VENV_NAMES)
            for venv in (folder, *children, *nested):
                if os.path.isfile(venv / "pyvenv.cfg"):
                    paths += _installation_paths(settings, venv / "bin" / "python")
    return paths


def _installation_paths(settings: SandboxSettings, executable: Path) -> list[Path]:
    found = _interpreters(executable)
    if not any(map(_standard_library, found)):
        return []
    paths = []
    for each in found:
        paths += program_paths(each) if _standard_library(each) else [each]
    return [path for path in paths if not is_guest_writable(settings, path)]


def _interpreters(executable: Path) -> list[Path]:
    """Returns each link on the way from `executable` to the real interpreter, and then that."""
    settings_text = _read(executable.parent.parent / "pyvenv.cfg")
    starts = [executable]
    if home := re.search(r"^home *= *(/.*?)\s*$", settings_text, re.MULTILINE):
        # The venv may hold a copy, and finds the standard library through this folder.
        names = [library.name for library in executable.parent.parent.glob("lib/python3.*")]
        starts += [Path(home[1], name) for name in names[:1]]
    found = []
    for path in starts:
        with suppress(OSError, RuntimeError, ValueError):
            real = path.resolve(strict=True)
            if not (INTERPRETER.fullmatch(real.name) and real.is_file()):
                continue
            for _ in range(MOST_LINKS):
                found.append(path)
                if not path.is_symlink():
                    break
                path = Path(os.path.normpath(path.parent / path.readlink()))
            found.append(real)
    return found


def _standard_library(interpreter: Path) -> Path | None:
    """Returns the standard library's folder in the interpreter's own installation."""
    name = interpreter.resolve().name
    pattern = name if VERSIONED.fullmatch(name) else "python3.*"
    files = interpreter.parent.parent.glob(f"lib*/{pattern}/os.py")
    return next((file.parent for file in files), None)


def _editable_folders(site_packages: Path) -> Iterator[Path]:
    """Yields the folders that `.pth` files name, and those of other editable installs."""
    lines = (line for file in site_packages.glob("*.pth") for line in _read(file).splitlines())
    entries = [line for line in lines if line.strip() and not line.startswith(("#", "import"))]
    named = [Path(os.path.normpath(site_packages / entry.rstrip())) for entry in entries]
    yield from named
    for file in site_packages.glob("*.dist-info/direct_url.json"):
        with suppress(ValueError, KeyError, TypeError):
            source = json.loads(_read(file))
            project = Path(unquote(source["url"].removeprefix("file://")))
            is_named = any(path.is_relative_to(project) for path in named)
            if source["dir_info"]["editable"] and project.is_absolute() and not is_named:
                yield project


def _read(file: Path) -> str:
    """Reads the start of a regular file. Anything else, such as a guest's FIFO, reads as empty."""
    with suppress(OSError), open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as opened:
        if stat.S_ISREG(os.fstat(opened.fileno()).st_mode):
            return os.fsdecode(opened.read(MOST_FILE_BYTES))
    return ""
