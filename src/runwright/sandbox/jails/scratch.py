"""Folders that last as long as one jail, and the removal of folders that a guest has written."""

import fcntl
import os
import secrets
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

SETTLING_SECONDS = 60


def remove_trees(*paths: Path) -> None:
    """Removes paths of any depth and mode, which `shutil.rmtree` can't. It follows no symlink."""
    environment = {"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])}
    if folders := [path for path in paths if path.is_dir() and not path.is_symlink()]:
        subprocess.run(["chmod", "-R", "u+rwx", *folders], env=environment, capture_output=True)
    subprocess.run(["rm", "-rf", *paths], env=environment, capture_output=True)


class Scratch:
    """A jail's temporary folders. A file lock tells other processes that they are in use."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(exist_ok=True)
        self.root = Path(tempfile.mkdtemp(dir=parent))
        self._lock = os.open(self.root, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.temp = self.root / "tmp"
        self.work = self.root / "work"
        self.programs = self.root / "programs"
        self.log = self.root / "log"
        self.view = self.root / "view"
        """What a jail with its own mounts sees as `parent`. It holds only mount points."""
        self._link: Path | None = None
        for folder in (self.temp, self.work, self.programs, self.view / self.root.name / "work"):
            folder.mkdir(parents=True)

    def move_work(self, folder: Path) -> None:
        """Moves `work` into a folder beside `root`, or back into `root`, while the jail runs.

        A Landlock rule and a mount both stay with the folder, so the jail gains and loses nothing.
        """
        is_back, target = folder == self.root, folder / "work"
        for parent in (self.root.parent, self.view):
            old, new = parent / self.work.parent.name / "work", parent / folder.name / "work"
            if is_back:
                new.unlink()
            else:
                new.parent.mkdir(exist_ok=True)
            old.rename(new)
            if not is_back:
                old.symlink_to(target)  # A package that was imported ahead may know the old path.
        self.work = target

    def plain_temp(self) -> Path:
        """Returns an ASCII path to `temp`, since joblib and others fail on any other."""
        if not str(self.temp).isascii():
            self._link = Path(tempfile.gettempdir(), f"runwright-{secrets.token_hex(8)}")
            self._link.symlink_to(self.temp)
        return self._link or self.temp

    def remove(self) -> None:
        remove_trees(*filter(None, [self.root, self._link]))
        os.close(self._lock)


class NamedFolder:
    """A scratch folder whose path follows from its name. One call in all processes has it."""

    def __init__(self, parent: Path, name: str) -> None:
        """Takes the folder, or raises `BlockingIOError` if another call has it."""
        self.path = parent / name
        self.is_kept = False
        """Whether it stays, empty, for the next call. Removing a folder can take milliseconds."""
        self._scratch: Scratch | None = None
        self._lock: int | None = None
        while self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # The call that had it has just removed it.
                self._lock = _lock(self.path)

    def empty(self) -> None:
        remove_trees(*self.path.iterdir())

    def borrow_work(self, scratch: Scratch) -> None:
        """Moves a warm jail's working folder here, until `return_work` or `release`."""
        if self._lock is not None:
            scratch.move_work(self.path)
            self._scratch = scratch

    def return_work(self) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch:
            scratch.move_work(scratch.root)
            if not self.is_kept:
                (scratch.view / self.path.name).rmdir()

    def release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            try:
                self.return_work()
                if not self.is_kept:
                    with suppress(OSError):
                        self.path.rmdir()
            finally:
                os.close(lock)


def _lock(folder: Path) -> int:
    """Locks a folder. Raises if another has the lock, or if the folder is no longer at its path."""
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(lock), folder.stat()):
            raise FileNotFoundError(folder)
    except OSError:
        os.close(lock)
        raise
    return lock


def sweep_abandoned(parent: Path) -> None:
    """Removes the folders of killed processes. A new folder may not be locked yet, so it stays."""
    for folder in parent.glob("*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime < SETTLING_SECONDS:
                continue
            lock = _lock(folder)
            try:  # The rename frees the name at once, for a replay that is about to want it.
                remove_trees(folder.rename(parent / secrets.token_hex(8)))
            finally:
                os.close(lock)
