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
        self._link: Path | None = None
        for folder in (self.temp, self.work, self.programs):
            folder.mkdir()

    def plain_temp(self) -> Path:
        """Returns an ASCII path to `temp`, since joblib and others fail on any other."""
        if not str(self.temp).isascii():
            self._link = Path(tempfile.gettempdir(), f"runwright-{secrets.token_hex(8)}")
            self._link.symlink_to(self.temp)
        return self._link or self.temp

    def remove(self) -> None:
        remove_trees(*filter(None, [self.root, self._link]))
        os.close(self._lock)


def sweep_abandoned(parent: Path) -> None:
    """Removes the folders of killed processes. A new folder may not be locked yet, so it stays."""
    for folder in parent.glob("*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime < SETTLING_SECONDS:
                continue
            lock = os.open(folder, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_trees(folder)
            finally:
                os.close(lock)
