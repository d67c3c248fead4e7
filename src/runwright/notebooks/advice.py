"""Advises on a cell that failed because a module or a file is missing.

Code can't see the folder that its notebook was opened from. If a missing module is in that folder,
advice to install it would fetch a stranger's package of the same name.
"""

import os
import re
import shlex
from pathlib import Path

from runwright.sandbox.results import CellOutput
from runwright.settings.sandbox import SandboxSettings

MOST_NAMES = 200
QUOTED = re.compile(r"""["']([^"'\n\0]{1,255})["']""")
WORD = re.compile(r"[^\s\"'`:,()\0]{1,255}")
SOUNDS_MISSING = re.compile(
    r"no such file|not found|not exist|non-existent|no files found|(cannot|unable to) (open|find)",
    re.IGNORECASE,
)
INSTALL = "install its package with deps_install, or with `%pip install NAME`."


def advice(
    settings: SandboxSettings, folder: Path | None, source: str, result: CellOutput
) -> str | None:
    """Give a hint for a failed cell, if any.

    `folder` is where the notebook's file was, if it had one. This function blocks.
    """
    error = result.error
    workdir = settings.workdir
    is_workdir = folder and workdir and os.path.realpath(folder) == os.path.realpath(workdir)
    if error and error.missing_module:
        module = error.missing_module.partition(".")[0]
        if folder is None:
            return (
                f"If {module} is a file of the user's, they can start runwright with its folder as "
                f"--workdir. If not, {INSTALL}"
            )
        if found := _find_module(folder, module):
            return None if is_workdir else _beside(folder, found)
        return f"To import it, {INSTALL}"
    missing = error and error.missing_file
    if folder is None:
        is_own = missing and not os.path.isabs(missing) and settings.workdir is None
        return "Code sees your own files only through --workdir or --mount." if is_own else None
    names = _names(source, result)
    if not is_workdir and (name := next((each for each in names if _is_in(folder, each)), None)):
        return _beside(folder, name)
    # Guest code chose the path, so what is outside the folder is not looked at.
    if missing and missing.startswith("../"):
        above = shlex.quote(os.path.dirname(os.path.normpath(folder / missing)))
        flags = f"--workdir {shlex.quote(str(folder))} --mount {above}"
        return f"If it is a file of yours, start runwright with {flags}."
    return None


def _beside(folder: Path, name: str) -> str:
    return (
        f"{name} is beside the notebook, where code can't see it. To let it read and write there, "
        f"start runwright with --workdir {shlex.quote(str(folder))}."
    )


def _find_module(folder: Path, module: str) -> str | None:
    """Look for a module in the folder, and one level down, as in `src`."""
    if not module.isidentifier():
        return None
    patterns = (module, f"{module}.py", f"{module}.*so", f"*/{module}.py", f"*/{module}/*.py")
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return next((str(path.relative_to(folder)) for path in found), None)


def _names(source: str, result: CellOutput) -> list[str]:
    """Guess the missing file's name.

    Many libraries give it only in their message, or not at all.
    """
    message = (result.error.message if result.error else result.stderr)[:2000]
    names = [result.error.missing_file] if result.error and result.error.missing_file else []
    if SOUNDS_MISSING.search(message):
        names += QUOTED.findall(message) + [word for word in WORD.findall(message) if "." in word]
    if names or "no such table" in message:  # SQLite makes an empty database of a missing one.
        names += [text for text in QUOTED.findall(source) if "." in text or "/" in text]
    return names[:MOST_NAMES]


def _is_in(folder: Path, name: str) -> bool:
    """Whether a path's first part is in the folder. The rest may be a pattern or a new file."""
    first = os.path.normpath(name).partition("/")[0]
    return first.strip(".") != "" and os.path.lexists(folder / first)
