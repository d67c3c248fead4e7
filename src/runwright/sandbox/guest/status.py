"""A small shared file, in which a kernel tells the supervisor its snapshot and its cell's start.

Guest code can write the file too. All that it gains is to choose which of its own processes are
spared.
"""

from __future__ import annotations

import mmap
import os
import struct
import sys
import time

DESCRIPTOR = 4
_PID = struct.Struct("q")
_CELL_START = struct.Struct("dq")
SIZE = _PID.size + _CELL_START.size


class Status:
    """Writes the file for a kernel. A mapping still works in a fork that has closed every file."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(DESCRIPTOR, SIZE)
        os.close(DESCRIPTOR)

    @property
    def snapshot(self) -> int:
        return int(_PID.unpack_from(self._memory)[0])

    @snapshot.setter
    def snapshot(self, pid: int) -> None:
        _PID.pack_into(self._memory, 0, pid)

    def begin_cell(self) -> None:
        _CELL_START.pack_into(self._memory, _PID.size, *_now())


def read(descriptor: int) -> tuple[int, tuple[float, int]]:
    """Returns the snapshot's pid, and the last cell's start as a `processes.start_order` key."""
    data = os.pread(descriptor, SIZE, 0).ljust(SIZE, b"\0")
    return _PID.unpack_from(data)[0], _CELL_START.unpack_from(data, _PID.size)


def _now() -> tuple[float, int]:
    if sys.platform != "linux":
        return time.time(), 0
    ticks = time.clock_gettime_ns(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK") // 10**9
    with open("/proc/loadavg", "rb", 0) as load:
        return ticks, int(load.read(200).split()[-1])  # This is the last pid that Linux gave out.
