"""Creates the home folder, and writes and prunes the files in it."""

import os
import tempfile
import time
from pathlib import Path

from runwright.errors import Unavailable
from runwright.settings.core import CoreSettings

PROBE_BYTES = 256 * 1024


def create_home(settings: CoreSettings) -> Path:
    """Make sure that the home exists and that only its owner can enter it."""
    try:
        settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        settings.home.chmod(0o700)
    except OSError as error:
        raise Unavailable(
            f"Can't use {settings.home} as the home: {error.strerror}. "
            "Set RUNWRIGHT_HOME to a folder of your own."
        ) from None
    return settings.home


def write_atomically(path: Path, data: bytes, *, sync: bool = False) -> None:
    """Writes a file at mode 0600, so that a reader finds the old one or the new one.

    With `sync`, that also holds after a power cut.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(descriptor)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise


def try_writing(folder: Path) -> None:
    """Writes a test file. Free space wouldn't reveal a quota, or a disk that is now read-only."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(bytes(PROBE_BYTES))


def delete_older(folder: Path, seconds: float) -> None:
    """Deletes the files of a cache folder that have not changed for that long."""
    for file in folder.glob("*"):
        if file.stat().st_mtime < time.time() - seconds:
            file.unlink(missing_ok=True)
