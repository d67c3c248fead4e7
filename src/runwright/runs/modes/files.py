"""Reads the text files that a run is given. Only files that guest code could read are allowed."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import ByteSize

from runwright.errors import InvalidInput, LimitExceeded
from runwright.nofollow import ENTER_ONLY, open_directory, open_file
from runwright.unicode import decode, without_surrogates

# Under `--mount /` these would show the host's own memory and variables.
KERNEL_FOLDERS = (Path("/proc"), Path("/sys"))


def read_files(
    names: Sequence[str], mounts: Sequence[Path], home: Path, limit: ByteSize, task_bytes: int
) -> dict[str, str]:
    """Returns each file's text by its given name. With the task, they must fit in `limit`."""
    room = limit - task_bytes
    texts = {}
    for name in dict.fromkeys(names):
        shown = without_surrogates(name)
        try:
            data = _read(_locate(name, mounts, home), home, room + 1)
        except InvalidInput as error:
            raise InvalidInput(f"Can't give {shown[:200]!r} to the run: {error}") from None
        except (OSError, RuntimeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "it is no valid path"
            raise InvalidInput(
                f"Can't give {shown[:200]!r} to the run: {cause}. Name an ordinary text file."
            ) from None
        if (room := room - len(data)) < 0:
            raise LimitExceeded(
                f"With {shown}, the task and its files are larger than "
                f"{limit.human_readable()} (RUNWRIGHT_TASK_LIMIT). Give fewer files."
            )
        texts[shown] = _decode(data, shown)
    return texts


def _locate(name: str, mounts: Sequence[Path], home: Path) -> Path:
    """Resolves a name to a mounted path. Tries the working folder first, and then each mount."""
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
    """Reads up to `size` bytes. Guest code may have planted a link since the path was resolved."""
    with (
        open_directory(Path("/"), path.parent.parts[1:], home, mode=ENTER_ONLY) as parent,
        open_file(parent, path.name or ".", os.O_RDONLY) as fd,
        open(fd, "rb", closefd=False) as file,
    ):
        return file.read(size)


def _decode(data: bytes, name: str) -> str:
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := decode(data)):
            return text.replace("\r\n", "\n")
    raise InvalidInput(f"{name} is not UTF-8 text. Save it as UTF-8, or leave it out.")
