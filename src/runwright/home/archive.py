"""Writes and reads a backup's file, as a stream. These functions block.

It is a gzipped tar: the manifest, the database as one SQLite file, and the home's other files
below `files/`.
"""

import contextlib
import errno
import gzip
import io
import os
import shutil
import stat
import tarfile
import tempfile
import time
import zlib
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import IO

from pydantic import BaseModel, ValidationError

from runwright import nofollow
from runwright.errors import InvalidInput
from runwright.settings.group import MIB

FORMAT = 1
MANIFEST = "runwright-backup.json"
DATABASE = "runwright.db"
FILES = "files"
LONGEST_PATH = 800
"""A deeper path might not fit below the folder that it is restored to."""
COPY_ATTEMPTS = 3


class Manifest(BaseModel, frozen=True):
    format: int
    version: str
    """The release that made the backup."""
    created_at: datetime
    has_secrets: bool = False
    left_out: list[str] = []
    """The keys that the backup lacks, each with the way to give it again."""


class ArchiveWriter:
    def __init__(self, tar: tarfile.TarFile, scratch: Path) -> None:
        self.problems: list[str] = []
        """The files that are missing from the archive or may be torn, each with the cause."""
        self._tar = tar
        self._scratch = scratch

    def add_bytes(self, name: str, data: bytes) -> None:
        self._add(name, io.BytesIO(data), size=len(data), mode=0o600, mtime=time.time())

    def add_database(self, file: Path) -> None:
        with file.open("rb") as stream:
            self._add(DATABASE, stream, size=file.stat().st_size, mode=0o600, mtime=time.time())

    def add_tree(self, path: Path) -> None:
        """Adds a file or folder of the home. It may be a link, but none inside it is followed."""
        name, real = f"{FILES}/{path.name}", path.resolve()
        with contextlib.ExitStack() as stack, self._noting_problem(name):
            stack.callback(os.close, parent := os.open(real.parent, os.O_RDONLY))
            self._add_entry(parent, real.name, name)

    def _add_entry(self, parent: int, entry: str, name: str) -> None:
        """Adds a file, link or folder. It goes by descriptor, since a guest may change the path."""
        mode = os.stat(entry, dir_fd=parent, follow_symlinks=False).st_mode
        if len(os.fsencode(name)) > LONGEST_PATH:
            raise OSError(errno.ENAMETOOLONG, "Its path is too long")
        if stat.S_ISLNK(mode):
            self._add(name, type=tarfile.SYMTYPE, linkname=os.readlink(entry, dir_fd=parent))
        elif stat.S_ISREG(mode):
            with nofollow.open_file(parent, entry, os.O_RDONLY) as descriptor:
                self._add_file(descriptor, name)
        elif stat.S_ISDIR(mode):
            folder = os.open(entry, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            try:
                self._add(name, type=tarfile.DIRTYPE, mode=0o700)
                for child in sorted(os.listdir(folder)):
                    with self._noting_problem(f"{name}/{child}"):
                        self._add_entry(folder, child, f"{name}/{child}")
            finally:
                os.close(folder)

    def _add_file(self, descriptor: int, name: str) -> None:
        """Adds a copy of an open file, since a tar entry's size is written before its content."""
        with (
            open(descriptor, "rb", closefd=False) as file,
            tempfile.SpooledTemporaryFile(8 * MIB, dir=str(self._scratch)) as copy,
        ):
            for _ in range(COPY_ATTEMPTS):
                before = os.fstat(descriptor)
                copy.truncate(copy.seek(file.seek(0)))
                while piece := file.read(min(MIB, before.st_size - copy.tell())):
                    copy.write(piece)
                after = os.fstat(descriptor)
                if (before.st_mtime_ns, before.st_size) == (after.st_mtime_ns, after.st_size):
                    break
            else:
                self.problems.append(f"{_shown(name)} was being written, and may be incomplete.")
            size = copy.tell()
            copy.seek(0)
            self._add(name, copy, size=size, mode=after.st_mode & 0o777, mtime=after.st_mtime)

    def _add(self, name: str, content: IO[bytes] | None = None, **fields: object) -> None:
        member = tarfile.TarInfo(name)
        for field, value in fields.items():
            setattr(member, field, value)
        self._tar.addfile(member, content)

    @contextlib.contextmanager
    def _noting_problem(self, name: str) -> Iterator[None]:
        """Leaves out a file that can't be read. A failure to write the archive is still raised."""
        try:
            yield
        except FileNotFoundError:
            pass  # It was deleted meanwhile.
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.ELOOP, errno.ENOTDIR, errno.ENAMETOOLONG):
                raise
            self.problems.append(f"{_shown(name)} is left out: {error.strerror}.")


@contextlib.contextmanager
def writing(file: Path, manifest: Manifest, scratch: Path) -> Iterator[ArchiveWriter]:
    """Writes the archive in `scratch`, and puts it in the place of `file` once it is whole."""
    with open(os.open(draft := scratch / "draft", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as stream:
        with (
            gzip.GzipFile("", "wb", 1, stream) as packed,
            tarfile.open(fileobj=packed, mode="w") as tar,
        ):
            writer = ArchiveWriter(tar, scratch)
            writer.add_bytes(MANIFEST, manifest.model_dump_json(indent=2).encode())
            yield writer
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(file)


def read_manifest(file: Path) -> Manifest:
    with _reading(file) as (_, manifest):
        return manifest


def extract(file: Path, folder: Path) -> None:
    """Unpacks the archive into an empty folder. Raises unless all of it is intact."""
    links = {}
    with _reading(file) as (tar, _):
        while member := tar.next():
            name = PurePosixPath(member.name)
            is_of_home = name.parts[:1] == (FILES,) and name.parts[1:] and ".." not in name.parts
            if not is_of_home and member.name != DATABASE:
                raise _foreign_entry(file, member.name)
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            if member.isdir():
                path.mkdir(exist_ok=True)
            elif member.issym() and name.parts[2:]:
                links[path] = member.linkname
            elif member.isfile() and (content := tar.extractfile(member)):
                with path.open("xb") as target:
                    shutil.copyfileobj(content, target, MIB)
                path.chmod(member.mode & 0o777)
                os.utime(path, (member.mtime, member.mtime))
            else:
                raise _foreign_entry(file, member.name)
        while tar.fileobj.read(MIB):  # gzip checks the whole stream at its end.
            pass
        if not (folder / DATABASE).is_file():
            raise tarfile.ReadError
        # Links come last, when all their folders exist, so nothing is written through one.
        for path, target_name in links.items():
            path.symlink_to(target_name)


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[tuple[tarfile.TarFile, Manifest]]:
    foreign = InvalidInput(f"{file} is not a backup. Give a file that `runwright backup` wrote.")
    with contextlib.ExitStack() as stack:
        try:
            tar = stack.enter_context(tarfile.open(file, "r:gz"))
            first = tar.next()
            if not (first and first.name == MANIFEST and first.isfile() and first.size < MIB):
                raise foreign
            manifest = Manifest.model_validate_json((tar.extractfile(first) or io.BytesIO()).read())
        except (tarfile.TarError, ValidationError, gzip.BadGzipFile, EOFError, zlib.error):
            raise foreign from None
        except OSError as error:
            raise InvalidInput(f"Can't read {file}: {error.strerror}.") from None
        if manifest.format > FORMAT:
            raise from_newer_release(file, manifest)
        try:
            yield tar, manifest
        except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, FileExistsError):
            raise InvalidInput(
                f"{file} is cut short or damaged. Copy it again, or use another backup."
            ) from None


def from_newer_release(file: Path, manifest: Manifest) -> InvalidInput:
    return InvalidInput(
        f"{file} was made by a newer runwright ({manifest.version[:40]}). Upgrade, then restore it."
    )


def _foreign_entry(file: Path, name: str) -> InvalidInput:
    return InvalidInput(
        f"{file} has the entry {name[:200]!a}, which has no place in a home. Use another backup."
    )


def _shown(name: str) -> str:
    return ascii(name.removeprefix(f"{FILES}/")[:200])
