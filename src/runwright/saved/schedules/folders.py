"""What a schedule watches: a folder, a pattern, and the whole files that fit it."""

import contextlib
import fcntl
import functools
import glob
import hashlib
import os
import re
import signal
import stat
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from runwright.errors import InvalidInput
from runwright.rights import Rights

LONGEST_WATCH = 1000
WILDCARD = re.compile(r"[*?[]")
ESCAPED = re.compile(r"\[([*?[])\]")
UNFINISHED_NAME = re.compile(
    r"^~\$|(~|\.(part|partial|filepart|crdownload|download|tmp|swp))$", re.IGNORECASE
)
"""The names that browsers, editors and uploaders give a file while they write it."""


class FileStamp(NamedTuple):
    path: str
    size: int
    mtime: int
    ctime: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> Self:
        return cls(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    @property
    def path_hash(self) -> str:
        return hashlib.sha256(os.fsencode(self.path)).hexdigest()[:32]

    def is_whole(self) -> bool:
        """Says whether the file is still the same. On Linux, no one may have it open to write."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:  # A file that can't be read is reported, and fails its job.
            return isinstance(error, PermissionError)
        try:
            return not _has_writer(descriptor) and self.of(self.path, os.fstat(descriptor)) == self
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class Watch:
    folder: Path
    pattern: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses a stored watch. In that text, the folder's own glob characters are escaped."""
        parts = Path(text).parts
        wild = (at for at, part in enumerate(parts) if WILDCARD.search(ESCAPED.sub("", part)))
        at = next(wild, len(parts) - 1)
        return cls(Path(ESCAPED.sub(r"\1", str(Path(*parts[:at])))), "/".join(parts[at:]))

    @classmethod
    def checked(cls, text: str, rights: Rights, home: Path) -> "Watch":
        """Takes a folder, a file or a glob, which must lie in a folder of `rights`."""
        if not (0 < len(text.strip()) <= LONGEST_WATCH and text.isprintable()):
            raise InvalidInput("Give a folder to watch, or a glob such as '/data/in/*.csv'.")
        path = Path(os.path.abspath(os.path.expanduser(text.strip())))
        literal = next(each for each in (path, *path.parents) if os.path.exists(each))
        whole = Path(glob.escape(str(literal)), path.relative_to(literal))
        given = cls.parse(str(whole / "*" if os.path.isdir(path) or path.name == "**" else whole))
        watch = cls(Path(os.path.realpath(given.folder)), given.pattern)
        if not watch.is_within(rights) or watch.folder.is_relative_to(home):
            raise InvalidInput(
                f"The tool may not read {text[:200]}. Give --mount with that folder, or have it "
                "in settings.toml. If the tool was saved without that mount, save it again."
            )
        if not (
            os.path.isdir(watch.folder) if WILDCARD.search(watch.pattern) else os.path.exists(path)
        ):
            raise InvalidInput(f"There is no folder for {text[:200]}. Make it, or check the name.")
        if any("**" in part and part != "**" for part in watch.pattern.split("/")):
            raise InvalidInput("In a glob, ** stands alone for any folders, as in 'in/**/*.csv'.")
        return watch

    def __str__(self) -> str:
        return os.path.join(glob.escape(str(self.folder)), self.pattern)

    def is_within(self, rights: Rights) -> bool:
        return any(map(self.folder.is_relative_to, rights.folders))

    def files(self, home: Path) -> list[FileStamp]:
        """Lists the plain files that fit, in any case of letters. Raises if the folder is gone."""

        @functools.cache
        def is_plain(folder: Path) -> bool:
            return os.path.realpath(folder) == str(folder) and not folder.is_relative_to(home)

        os.scandir(self.folder).close()
        if not is_plain(self.folder):
            raise NotADirectoryError(0, "It has become a link")
        wants_hidden = "/." in f"/{self.pattern}"
        wants_unfinished = UNFINISHED_NAME.search(self.pattern)
        found, start = [], len(self.folder.parts)
        for path in self.folder.glob(re.sub(r"\[.+?\]|[a-zA-Z]", _in_any_case, self.pattern)):
            is_hidden = any(part.startswith(".") for part in path.parts[start:])
            is_unfinished = UNFINISHED_NAME.search(path.name)
            if (is_hidden and not wants_hidden) or (is_unfinished and not wants_unfinished):
                continue
            with contextlib.suppress(OSError):  # It has gone meanwhile.
                status = path.lstat()
                is_file = stat.S_ISREG(status.st_mode) and is_plain(path.parent)
                if is_file and (status.st_size or not _is_placeholder(path)):
                    found.append(FileStamp.of(str(path), status))
        return found


def _in_any_case(match: re.Match[str]) -> str:
    return match[0] if len(match[0]) > 1 else f"[{match[0]}{match[0].swapcase()}]"


def _is_placeholder(empty: Path) -> bool:
    """Says whether an empty file only holds the place of a download, as Firefox's do."""
    return os.path.exists(f"{empty}.part")


def _has_writer(descriptor: int) -> bool:
    """Asks for a read lease, which Linux refuses while a file is open for writing.

    Only a file's owner may ask, and only on a local file system.
    """
    if sys.platform == "linux":
        try:
            # A writer that comes before the file is closed sends a signal. This one is ignored.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError) and not _is_remote(descriptor)
    return False


def _is_remote(descriptor: int) -> bool:
    """Says whether the file is on NFS or SMB, which refuse most leases with no writer too."""
    import psutil

    mounts = (
        each for each in psutil.disk_partitions(all=True) if re.match("nfs|cifs|smb", each.fstype)
    )
    path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
    return any(path.is_relative_to(each.mountpoint) for each in mounts)
