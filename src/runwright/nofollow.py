"""Opens paths that guest code can change, without following links. These functions block.

Guest code may plant a link, a FIFO or anything else in a writable folder at any moment. So each
part of a path is opened from its parent's descriptor, and only ordinary files are accepted.
"""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_SAFELY = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
ENTER_ONLY = getattr(os, "O_PATH", os.O_RDONLY)
"""A `mode` with which Linux can open a folder that may be entered but not listed."""


@contextmanager
def open_directory(
    root: Path, parts: Sequence[str], home: Path, *, create: bool = False, mode: int = os.O_RDONLY
) -> Iterator[int]:
    """Gives a descriptor of the folder `parts` below `root`.

    Refuses to enter runwright's `home`. With `create`, missing folders are made.
    """
    fd = os.open(root, mode | os.O_DIRECTORY)
    try:
        for part in parts:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=fd)
            parent, fd = fd, os.open(part, mode | os.O_DIRECTORY | _SAFELY, dir_fd=fd)
            os.close(parent)
            # Names are not compared, since the home has several on a disk that ignores case.
            if home.exists() and os.path.samestat(os.fstat(fd), home.stat()):
                raise PermissionError(errno.EACCES, "It is in runwright's home")
        yield fd
    finally:
        os.close(fd)


@contextmanager
def open_file(parent: int, name: str, flags: int) -> Iterator[int]:
    """Gives a descriptor of the file `name` in the folder `parent`, if it is an ordinary file."""
    fd = os.open(name, flags | _SAFELY, 0o666, dir_fd=parent)
    try:
        mode = os.fstat(fd).st_mode
        if not stat.S_ISREG(mode):
            code = errno.EISDIR if stat.S_ISDIR(mode) else errno.ELOOP
            raise OSError(code, "It is a folder or a special file")
        yield fd
    finally:
        os.close(fd)


def leads_through(path: Path, folders: set[Path]) -> bool:
    """Says whether a file, or any link on the way to it, is in one of the folders."""
    steps = (Path(os.path.realpath(step)) for step in (path, *path.parents))
    return any(step in folders or not folders.isdisjoint(step.parents) for step in steps)
