"""Reads and writes the files in a kernel's working folder, from the host. These methods block.

Guest code can change the folder at any moment, so every path is opened through `nofollow`.
"""

import codecs
import errno
import os
import stat
import time
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from runwright.errors import InvalidInput, NotFound, Unavailable
from runwright.nofollow import open_directory, open_file
from runwright.notebooks.model import FileChunk, FileInfo, FileListing
from runwright.unicode import without_surrogates

UPLOAD_PREFIX = ".runwright-upload-"
ABANDONED_SECONDS = 3600
MOST_ENTRIES = 2000
MOST_DEPTH = 50
SNIFFED_BYTES = 8192
PACKAGE_FOLDERS = ("__pycache__", "node_modules", "site-packages")


class Folder:
    def __init__(self, root: Path, closed: Path) -> None:
        """`closed` is runwright's home. It is never entered, as the jail hides it from code too."""
        self._root = root
        self._home = closed

    def list_files(self, path: str) -> FileListing:
        with _explained(path):
            parts = self._parts(path)
            with self._directory(parts):
                found, is_whole = self.scan(parts)
        files = [FileInfo(path=name, size=status.st_size) for name, status in found.items()]
        return FileListing(files=files, truncated=not is_whole)

    def scan(
        self, below: tuple[str, ...] = (), most: int = MOST_ENTRIES
    ) -> tuple[dict[str, os.stat_result], bool]:
        """Finds ordinary files, the nearest first. Also returns whether it found all of them."""
        found: dict[str, os.stat_result] = {}
        waiting, left = deque([below]), most
        while waiting:
            parts = waiting.popleft()
            with (
                suppress(OSError),
                open_directory(self._root, parts, self._home) as fd,
                os.scandir(fd) as entries,
            ):
                for entry in entries:
                    if (left := left - 1) < 0:
                        return _sorted(found), False
                    path = (*parts, without_surrogates(entry.name))
                    if _is_listed_folder(entry) and len(path) < MOST_DEPTH:
                        waiting.append(path)
                    elif status := _listed_file(entry):
                        found["/".join(path)] = status
        return _sorted(found), True

    def read(self, path: str, offset: int, length: int) -> FileChunk:
        with (
            _explained(path),
            self._parent(path) as (parent, name),
            open_file(parent, name, os.O_RDONLY) as fd,
        ):
            status = os.fstat(fd)
            return FileChunk(
                data=os.pread(fd, length, min(offset, status.st_size)),
                size=status.st_size,
                is_text=as_text(os.pread(fd, SNIFFED_BYTES, 0)) is not None,
                version=f"{status.st_ino}-{status.st_size}-{status.st_mtime_ns}",
            )

    def write(self, path: str, upload: str, offset: int, data: bytes, *, is_last: bool) -> None:
        """Writes one piece of an upload. The last piece replaces the file atomically."""
        draft = UPLOAD_PREFIX + upload
        flags = os.O_WRONLY | (0 if offset else os.O_CREAT | os.O_EXCL)
        with _explained(path), self._parent(path, create=True) as (parent, name):
            with open_file(parent, draft, flags) as fd, open(fd, "wb", closefd=False) as file:
                file.seek(offset)
                file.write(data)
                with suppress(FileNotFoundError):
                    old = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
                    if stat.S_ISDIR(old):
                        raise IsADirectoryError(errno.EISDIR, "Is a directory")
                    if is_last and stat.S_ISREG(old):
                        os.fchmod(fd, old & 0o777)
            if is_last:
                os.replace(draft, name, src_dir_fd=parent, dst_dir_fd=parent)

    def abort(self, path: str, upload: str) -> None:
        with suppress(OSError), self._parent(path) as (parent, _):
            os.unlink(UPLOAD_PREFIX + upload, dir_fd=parent)

    def delete(self, path: str) -> None:
        with _explained(path), self._parent(path) as (parent, name):
            os.unlink(name, dir_fd=parent)

    def _parts(self, path: str) -> tuple[str, ...]:
        """Splits a path. An absolute one, as a cell prints it, must be inside the folder."""
        inside = path.removeprefix(f"{self._root}/")
        parts = tuple(part for part in inside.split("/") if part not in ("", "."))
        is_odd = "\0" in path or path != without_surrogates(path) or len(parts) > MOST_DEPTH
        if is_odd or inside.startswith("/") or ".." in parts:
            raise InvalidInput(
                f"{path[:200]!a} is not in the notebook's folder. Give a path like data/sales.csv."
            )
        return parts

    @contextmanager
    def _parent(self, path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        if not (parts := self._parts(path)) or path.endswith("/"):
            raise InvalidInput("Give the path of a file, like data/sales.csv.")
        with self._directory(parts[:-1], create=create) as fd:
            yield fd, parts[-1]

    def _directory(
        self, parts: tuple[str, ...], *, create: bool = False
    ) -> AbstractContextManager[int]:
        self._root.mkdir(parents=True, exist_ok=True)
        return open_directory(self._root, parts, self._home, create=create)


def as_text(data: bytes) -> str | None:
    """Decodes UTF-8 with no NUL, or else returns None. Drops a character cut off at the end."""
    with suppress(UnicodeDecodeError):
        return None if b"\0" in data else codecs.getincrementaldecoder("utf-8")().decode(data)
    return None


def _is_listed_folder(entry: os.DirEntry[str]) -> bool:
    """Leaves out hidden folders and those of packages, which would crowd out the rest."""
    is_plain = not entry.name.startswith(".") and entry.name not in PACKAGE_FOLDERS
    return is_plain and entry.is_dir(follow_symlinks=False)


def _listed_file(entry: os.DirEntry[str]) -> os.stat_result | None:
    """Returns the status of an ordinary file, unless it is an upload in progress.

    An upload that a killed server left behind is listed, so that the user can delete it.
    """
    try:
        status = entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return None
    is_recent = time.time() - status.st_mtime < ABANDONED_SECONDS
    is_arriving = entry.name.startswith(UPLOAD_PREFIX) and is_recent
    return status if stat.S_ISREG(status.st_mode) and not is_arriving else None


def _sorted(found: dict[str, os.stat_result]) -> dict[str, os.stat_result]:
    return dict(sorted(found.items(), key=lambda item: (item[0].count("/"), item[0])))


@contextmanager
def _explained(path: str) -> Iterator[None]:
    """Turns an `OSError` about `path` into an error that names the cause and the fix."""
    name = repr(path[:200])
    try:
        yield
    except FileNotFoundError:
        raise NotFound(f"The notebook has no file {name}. file_list shows its files.") from None
    except IsADirectoryError:
        raise InvalidInput(f"{name} is a folder. Give the path of a file.") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Unavailable("The server's disk is full. Delete some files first.") from None
        if error.errno in (errno.ELOOP, errno.ENOTDIR, errno.ENXIO):
            raise InvalidInput(
                f"{name} is not an ordinary file in ordinary folders. Links and pipes are never "
                "followed, so copy the file in a cell."
            ) from None
        raise InvalidInput(f"Can't use {name}: {error.strerror}. Give another path.") from None
