"""Writes and prunes the files that runwright keeps in its home."""

import os
import tempfile
import time
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file so that a reader finds the old one or the new one, never half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise


def delete_older(folder: Path, seconds: float) -> None:
    """Deletes the files of a cache folder that have not changed for that long."""
    for file in folder.glob("*"):
        if file.stat().st_mtime < time.time() - seconds:
            file.unlink(missing_ok=True)
