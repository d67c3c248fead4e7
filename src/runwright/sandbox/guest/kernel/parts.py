"""Stores one stream of bytes in numbered files, since the jail limits the size of each file."""

from __future__ import annotations

import fcntl
import io
import os
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

PART_BYTES = 256 << 20


class PartsWriter(io.RawIOBase):
    def __init__(self, folder: Path, on_write: Callable[[int], None]) -> None:
        """`on_write` is given the size so far, and may raise."""
        folder.mkdir()
        self._folder = folder
        self._on_write = on_write
        most = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        self._part_bytes = min(most, PART_BYTES) if most > 0 else PART_BYTES
        self._descriptor: int | None = None
        self.size = 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        part, offset = divmod(self.size, self._part_bytes)
        piece = memoryview(data)[: self._part_bytes - offset]
        self._on_write(self.size + len(piece))
        if offset == 0 or self._descriptor is None:
            self._close_part()
            self._descriptor = open_high_descriptor(
                self._folder / str(part), os.O_WRONLY | os.O_CREAT
            )
        written = os.write(self._descriptor, piece)
        self.size += written
        return written

    def close(self) -> None:
        self._close_part()
        super().close()

    def _close_part(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None


class PartsReader(io.RawIOBase):
    def __init__(self, folder: Path) -> None:
        self._parts = sorted(folder.iterdir(), key=lambda part: int(part.name))
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._parts:
            with open(self._parts[0], "rb", 0) as file:
                file.seek(self._offset)
                if size := file.readinto(buffer):
                    self._offset += size
                    return size
            self._parts.pop(0)
            self._offset = 0
        return 0


def open_high_descriptor(path: Path, flags: int) -> int:
    """Opens a file under a high number, since a snapshot's file objects still use the low ones."""
    low = os.open(path, flags, 0o600)
    try:
        most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1024)
        return fcntl.fcntl(low, fcntl.F_DUPFD, most - 8)
    finally:
        os.close(low)
