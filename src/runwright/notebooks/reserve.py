"""Holds back a little disk space, since even a deletion has to write to the database."""

import asyncio
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from runwright.errors import DatabaseDown

T = TypeVar("T")

RESERVE_BYTES = 2**20


class DiskReserve:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._file = home / "reserve"

    async def fill(self) -> None:
        if not self._file.exists() and self._free_space() > 2 * RESERVE_BYTES:
            with suppress(OSError):  # Zeros would take no room on a disk that compresses.
                await asyncio.to_thread(self._file.write_bytes, os.urandom(RESERVE_BYTES))

    async def spend_on(
        self,
        deletion: Callable[[], Awaitable[T]],
        free_more: Callable[[], Awaitable[object]] | None = None,
    ) -> T:
        """Run a deletion. If a full disk makes it fail, free the reserve and try once more."""
        try:
            return await deletion()
        except DatabaseDown:
            if self._free_space() > RESERVE_BYTES:
                raise
        self._file.unlink(missing_ok=True)
        if free_more:
            await free_more()
        return await deletion()

    def _free_space(self) -> int:
        return shutil.disk_usage(self._home).free
