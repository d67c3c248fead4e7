"""Reads the text files that a run is given. It may have only what guest code could read too."""

import codecs
import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from runwright.errors import InvalidInput, LimitExceeded
from runwright.sandbox.access import operator_folders
from runwright.settings import Settings
from runwright.unicode import without_surrogates

# Under `--mount /` these would show the host's own memory and variables.
KERNEL_FOLDERS = (Path("/proc"), Path("/sys"))
# Linux can open a folder that may be entered but not listed.
PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY


def read_files(names: Sequence[str], settings: Settings, room: int) -> dict[str, str]:
    """Texts by the name given, in at most `room` bytes together."""
    mounts = list(operator_folders(settings))
    texts = {}
    for name in dict.fromkeys(names):
        shown = without_surrogates(name)
        try:
            data = _read(_locate(name, mounts, settings.home), settings.home, room + 1)
        except InvalidInput as error:
            raise InvalidInput(f"Can't give {shown[:200]!r} to the run: {error}") from None
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "it is no valid path"
            raise InvalidInput(f"Can't give {shown[:200]!r} to the run: {cause}.") from None
        if (room := room - len(data)) < 0:
            raise LimitExceeded(
                f"With {shown}, the task and its files are larger than "
                f"{settings.task_limit.human_readable()} (RUNWRIGHT_TASK_LIMIT). Give fewer files."
            )
        texts[shown] = _decode(data, shown)
    return texts


def _locate(name: str, mounts: Sequence[Path], home: Path) -> Path:
    """A relative name is looked for in the working folder, and then in each mount."""
    closed = [home, *KERNEL_FOLDERS]
    paths = [(base / Path(name).expanduser()).resolve() for base in (Path.cwd(), *mounts)]
    allowed = [
        path
        for path in paths
        if any(map(path.is_relative_to, mounts)) and not any(map(path.is_relative_to, closed))
    ]
    if not allowed:
        raise InvalidInput("it is in no mounted folder. Start runwright with --mount FOLDER.")
    return next((path for path in allowed if path.exists()), allowed[0])


def _read(path: Path, home: Path, size: int) -> bytes:
    """Follows no link: code with a writable mount could have put one there since the check."""
    with contextlib.ExitStack() as stack:
        descriptor = None
        for number, part in enumerate(path.parts, start=1):
            mode = os.O_RDONLY if number == len(path.parts) else PASS_THROUGH
            descriptor = os.open(part, mode | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor)
            stack.callback(os.close, descriptor)
            # On a disk that ignores case, the home has more names than one.
            if home.exists() and os.path.samestat(os.fstat(descriptor), home.stat()):
                raise InvalidInput("it is in runwright's home.")
        if descriptor is None or not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise InvalidInput("it is a folder or a special file. Name each text file.")
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(size)


def _decode(data: bytes, name: str) -> str:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := data.decode("utf-16" if is_wide else "utf-8-sig")):
            return text.replace("\r\n", "\n")
    raise InvalidInput(f"{name} is not UTF-8 text. Save it as UTF-8, or leave it out.")
