"""What to do about a cell that failed for want of a module or a file.

Code can't see the folder that its notebook was opened from. To advise installing a package that is
named like a module in that folder would fetch a stranger's code.
"""

import os
import re
import shlex
from pathlib import Path

from runwright.sandbox.results import CellOutput
from runwright.settings import Settings

MOST_NAMES = 200
QUOTED = re.compile(r"""["']([^"'\n\0]{1,255})["']""")
WORD = re.compile(r"[^\s\"'`:,()\0]{1,255}")
SOUNDS_MISSING = re.compile(
    r"no such file|not found|not exist|non-existent|no files found|(cannot|unable to) (open|find)",
    re.IGNORECASE,
)
INSTALL = "install its package with deps_install, or with `%pip install NAME`."


def advice(settings: Settings, folder: Path | None, source: str, result: CellOutput) -> str | None:
    """`folder` is where the notebook's file was, if it had one. This blocks."""
    error = result.error
    is_open = folder is not None and settings.workdir is not None
    is_open = is_open and os.path.realpath(str(folder)) == os.path.realpath(str(settings.workdir))
    if error and error.missing_module:
        module = error.missing_module.partition(".")[0]
        if folder is None:
            return (
                f"If {module} is a file of the user's, they can start runwright with its folder as "
                f"--workdir. If not, {INSTALL}"
            )
        if found := _find_module(folder, module):
            return None if is_open else _beside(folder, found)
        return f"To import it, {INSTALL}"
    missing = error and error.missing_file
    if folder is None:
        is_own = missing and not os.path.isabs(missing) and settings.workdir is None
        return "Code sees your own files only through --workdir or --mount." if is_own else None
    names = _names(source, result)
    if not is_open and (name := next((each for each in names if _is_in(folder, each)), None)):
        return _beside(folder, name)
    # Guest code chose the path, so what is outside the folder is not looked at.
    if missing and missing.startswith("../"):
        above = shlex.quote(os.path.dirname(os.path.normpath(folder / missing)))
        workdir = shlex.quote(str(folder))
        return (
            f"If it is a file of yours, start runwright with --workdir {workdir} --mount {above}."
        )
    return None


def _beside(folder: Path, name: str) -> str:
    return (
        f"{name} is beside the notebook, where code can't see it. To let it read and write there, "
        f"start runwright with --workdir {shlex.quote(str(folder))}."
    )


def _find_module(folder: Path, module: str) -> str | None:
    """Also one folder down, such as in `src`, which a notebook adds to `sys.path`."""
    if not module.isidentifier():
        return None
    patterns = (module, f"{module}.py", f"{module}.*so", f"*/{module}.py", f"*/{module}/*.py")
    found = (path for pattern in patterns for path in folder.glob(pattern))
    return next((str(path.relative_to(folder)) for path in found), None)


def _names(source: str, result: CellOutput) -> list[str]:
    """What may be the missing file. Many libraries name it only in their message, or not at all."""
    message = (result.error.message if result.error else result.stderr)[:2000]
    names = [result.error.missing_file] if result.error and result.error.missing_file else []
    if SOUNDS_MISSING.search(message):
        names += QUOTED.findall(message) + [word for word in WORD.findall(message) if "." in word]
    if names or "no such table" in message:  # SQLite makes an empty database of a missing one.
        names += [text for text in QUOTED.findall(source) if "." in text or "/" in text]
    return names[:MOST_NAMES]


def _is_in(folder: Path, name: str) -> bool:
    """By its first part alone, since the rest may be a pattern or a file to be written."""
    first = os.path.normpath(name).partition("/")[0]
    return first.strip(".") != "" and os.path.lexists(folder / first)
