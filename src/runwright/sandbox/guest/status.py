"""What a kernel tells its supervisor, in a small file that they share.

Guest code can write it too. All it gains is to choose which of its own processes are spared.
"""

from __future__ import annotations

import mmap
import os
import struct
import sys
import time

DESCRIPTOR = 4
_PID = struct.Struct("q")
_BIRTH = struct.Struct("dq")
SIZE = _PID.size + _BIRTH.size


class Status:
    """The kernel's side. It is mapped, so it still works in a fork that has closed every file."""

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
        _BIRTH.pack_into(self._memory, _PID.size, *_now())


def read(descriptor: int) -> tuple[int, tuple[float, int]]:
    """The snapshot's pid, and when the last cell began, in the terms of `processes.birth`."""
    data = os.pread(descriptor, SIZE, 0).ljust(SIZE, b"\0")
    return _PID.unpack_from(data)[0], _BIRTH.unpack_from(data, _PID.size)


def _now() -> tuple[float, int]:
    if sys.platform != "linux":
        return time.time(), 0
    ticks = time.clock_gettime_ns(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK") // 10**9
    with open("/proc/loadavg", "rb", 0) as load:
        return ticks, int(load.read(200).split()[-1])  # The last pid that was given out.
