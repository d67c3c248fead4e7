"""Reads a `pip install` command line into requirements. The host checks and installs them."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

IDLE_FLAGS = re.compile(r"-[qU]+|--(quiet|upgrade|user|no-cache-dir|hash=\S+)")
FILE_OPTION = re.compile(r"(?:-r|--requirement)[= ]*(.*)")
COMMENT = re.compile(r"(^|\s)#.*")
DEEPEST_INCLUDE = 10


def requirements(line: str) -> list[str]:
    """Raises `ValueError`, with a message for the user."""
    words = [word for word in shlex.split(line, comments=True) if not IDLE_FLAGS.fullmatch(word)]
    if words[:1] != ["install"] or len(words) < 2:
        raise ValueError("Only `%pip install NAME...` and `%pip install -r FILE` work here.")
    found = []
    remaining = iter(words[1:])
    for word in remaining:
        option = FILE_OPTION.fullmatch(word)
        found += _from_file(Path(option[1] or next(remaining, "")), 1) if option else [word]
    return found


def _from_file(file: Path, depth: int) -> list[str]:
    if depth > DEEPEST_INCLUDE:
        raise ValueError(f"{file} includes itself, or files that are nested too deeply.")
    try:
        text = file.read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"{file} can't be read: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    found = []
    for line in text.replace("\\\n", " ").splitlines():
        words = COMMENT.sub("", line).split()
        entry = " ".join(word for word in words if not IDLE_FLAGS.fullmatch(word))
        if option := FILE_OPTION.fullmatch(entry):
            found += _from_file(file.parent / option[1], depth + 1)
        elif entry:
            found.append(entry)
    return found
