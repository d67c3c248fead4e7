"""A snapshot is a sleeping fork of the kernel, which holds its variables as a cell left them.

It has no open files, is no child of the kernel, and never runs a cell. It writes the variables to
disk and exits when the kernel has ended, or has been idle for a moment.
"""

from __future__ import annotations

import asyncio
import contextvars
import ctypes
import gc
import mmap
import os
import random
import resource
import signal
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ..status import Status
from .variables import VariableStore

# A kernel whose heap is no larger than this takes a snapshot after every cell.
SMALL_HEAP_BYTES = 192 << 20
# This estimates a snapshot's cost: the kernel copies each page that it writes to afterwards.
COST_SECONDS_A_BYTE = 1 / (1 << 30)
# Copying a page takes about 2 µs, and several times that in memory which a VM has yet to get.
SLOWEST_COPY_SECONDS = 20e-6
PAUSE_SECONDS = 1
# A large heap that holds little new work is saved only after a pause this many times its cost.
LONG_PAUSE_FACTOR = 20
STUCK_SECONDS = 3
NAME_BYTES = 1024
# This clock dates files. On Linux it lags the usual clock by up to a tick.
FILE_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME
BLOCKED_SIGNALS = [int(each) for each in signal.valid_signals() - {signal.SIGALRM}]
# These are the numbers of `clone`, on the machines where its first argument is the flags.
CLONE_CALLS = {("linux", "x86_64"): 56, ("linux", "aarch64"): 220}
CLONE_CALL = CLONE_CALLS.get((sys.platform, os.uname().machine)) if sys.maxsize > 2**32 else None
CLONE_PARENT = 0x8000

_libc_with_gil = ctypes.PyDLL(None)


class ProcessUsage(NamedTuple):
    """What the kernel has used so far."""

    heap_bytes: int
    page_faults: int
    system_seconds: float

    @classmethod
    def now(cls) -> ProcessUsage:
        own = resource.getrusage(resource.RUSAGE_SELF)
        return cls(_heap_bytes(), own.ru_minflt, own.ru_stime)

    def seconds_copying_since(self, snapshot: ProcessUsage) -> float:
        """Estimates how long the kernel has spent copying pages that it shared with a snapshot."""
        grown = max(0, self.heap_bytes - snapshot.heap_bytes) // mmap.PAGESIZE
        faults = max(0, self.page_faults - snapshot.page_faults - grown)
        copied = min(faults, snapshot.heap_bytes // mmap.PAGESIZE)
        return min(self.system_seconds - snapshot.system_seconds, copied * SLOWEST_COPY_SECONDS)


class Snapshots:
    def __init__(self, status: Status, variables: VariableStore) -> None:
        self._status = status
        self._variables = variables
        self._pipe: tuple[int, int] | None = None
        """The snapshot wakes when a byte is written to this pipe, or when the kernel ends."""
        self._is_current = True
        self._unsaved_seconds = 0.0
        self._at_snapshot = ProcessUsage.now()

    def after_cell(self, seconds: float) -> None:
        """Takes a snapshot, unless it would cost more than running the unsaved cells again.

        The time that cells have lost to the last snapshot doesn't count. Otherwise a cell that it
        slowed would cause the next snapshot, which would slow the next cell, and so on.
        """
        self._is_current = False
        self._unsaved_seconds += seconds
        usage = ProcessUsage.now()
        work, heap = self._unsaved_seconds, usage.heap_bytes
        work -= usage.seconds_copying_since(self._at_snapshot)
        if heap <= SMALL_HEAP_BYTES or work >= heap * COST_SECONDS_A_BYTE:
            self._take(usage)

    @contextmanager
    def saving_when_idle(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        cost = 0 if self._is_current else _heap_bytes() * COST_SECONDS_A_BYTE
        timer = loop.call_later(max(PAUSE_SECONDS, LONG_PAUSE_FACTOR * cost), self.save)
        try:
            yield
        finally:
            timer.cancel()

    def save(self) -> None:
        """Has a snapshot write the current variables to disk, and doesn't wait for that."""
        if not self._is_current:
            self._take(ProcessUsage.now())
        if self._pipe:
            with suppress(OSError):
                os.write(self._pipe[1], b"!")

    def _take(self, usage: ProcessUsage) -> None:
        """Replaces the snapshot.

        If that fails, the old one stays, and a restore reports its age.
        """
        with suppress(OSError):
            pipe = os.pipe()
            before = self._status.snapshot
            try:
                self._fork(pipe[0])
            finally:
                if self._status.snapshot != before:
                    self._pipe, spare = pipe, self._pipe
                    self._is_current, self._unsaved_seconds = True, 0
                    self._at_snapshot = usage
                else:
                    spare = pipe
                if spare:
                    # The old snapshot wakes, finds that it was replaced, and exits.
                    os.write(spare[1], b"!")
                    os.close(spare[0])
                    os.close(spare[1])

    def _fork(self, wake_up: int) -> None:
        """Starts a snapshot, and returns once that holds none of the kernel's locks and ports."""
        seed = random.getstate()  # A fork seeds `random` anew.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            if CLONE_CALL and len(os.listdir("/proc/self/task")) == 1:
                self._clone_as_sibling(wake_up, seed)
            else:
                self._fork_twice(wake_up, seed)
        finally:
            if was_collecting:
                gc.enable()

    def _clone_as_sibling(self, wake_up: int, seed: Any) -> None:
        """Copies the kernel once, as a child of the supervisor.

        A bare `clone` runs no fork handlers, so it is safe only in a process with one thread.
        """
        reader, writer = os.pipe()
        highest = _highest_descriptor()
        pid = _libc_with_gil.syscall(CLONE_CALL, CLONE_PARENT | signal.SIGCHLD, *[None] * 4)
        if pid == 0:
            try:
                taken = _detach([wake_up, writer], highest)
                self._status.snapshot = os.getpid()
                os.close(1)
                self._sleep_then_write(seed, *taken)
            finally:
                os._exit(0)
        os.close(writer)
        os.read(reader, 1)  # This returns when the snapshot has closed its last copy of `writer`.
        os.close(reader)

    def _fork_twice(self, wake_up: int, seed: Any) -> None:
        """Forks through a process that exits at once, so that the snapshot becomes an orphan."""
        # A fork drops other threads' locals, and freeing a file or a connection writes to disk.
        pinned = _thread_locals() if threading.active_count() > 1 else None
        highest = _highest_descriptor()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns about forking with threads.
            if not _may_fork():
                return
            if (middle := os.fork()) == 0:
                try:
                    taken = _detach([wake_up], highest)
                    if pid := os.fork():
                        self._status.snapshot = pid
                    else:
                        self._sleep_then_write(seed, *taken)
                finally:
                    os._exit(0)
        del pinned
        with suppress(ChildProcessError):
            os.waitpid(middle, 0)

    def _sleep_then_write(self, seed: Any, exact_ns: int, file_clock_ns: int) -> None:
        me = os.getpid()

        def is_wanted() -> bool:
            return self._status.snapshot == me

        # If a write fails in a pause, as on a full disk, it is tried again at the kernel's end.
        while True:
            has_ended = not os.read(0, 4096)
            # A cell that crashed may have written a file within the snapshot's own tick.
            taken_ns = file_clock_ns if has_ended else exact_ns
            if not is_wanted() or self._write(seed, taken_ns, is_wanted) or has_ended:
                return

    def _write(self, seed: Any, taken_ns: int, is_wanted: Callable[[], bool]) -> bool:
        """Pickles the variables in a fork, and returns whether that worked.

        Pickling runs the objects' own code. If a variable crashes or hangs the fork, a new fork
        goes without that variable.
        """
        for number in (signal.SIGCHLD, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(1, 2)
        started = time.monotonic()
        skipped: set[str] = set()
        current = mmap.mmap(-1, NAME_BYTES)

        def on_progress(name: str) -> None:
            if not is_wanted():
                os._exit(0)
            current[:] = name.encode()[:NAME_BYTES].ljust(NAME_BYTES)
            signal.setitimer(signal.ITIMER_REAL, self._variables.timeout / 4)

        while True:
            if (writer := os.fork()) == 0:
                try:
                    random.setstate(seed)
                    # OpenMP, as in LightGBM, would wait for the main thread's team, which is gone.
                    thread = ThreadPoolExecutor(1)
                    save = self._variables.save
                    thread.submit(save, taken_ns, started, skipped, on_progress).result()
                    os._exit(0)
                finally:
                    os._exit(1)
            status = _wait_unless_stuck(writer)
            culprit = current[:].decode(errors="replace").strip()
            if not os.WIFSIGNALED(status) or culprit in skipped:
                return status == 0
            skipped.add(culprit)


def _highest_descriptor() -> int:
    return max(map(int, os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")))


def _detach(kept: list[int], highest: int) -> tuple[int, int]:
    """Cuts a fork off from the kernel's signals and files. `kept` become descriptors 0, 1 and on.

    Returns the time of the snapshot, by the exact clock and by the one that dates files.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, BLOCKED_SIGNALS)
    os.setpgid(0, 0)
    for target, source in enumerate(kept):
        os.dup2(source, target)
    os.closerange(len(kept), highest + 100)  # Other threads may have opened some more.
    return time.time_ns(), time.clock_gettime_ns(FILE_CLOCK)


def _wait_unless_stuck(pid: int) -> int:
    """Returns a process's wait status, and kills the process if it stops using the CPU.

    Such a process is waiting for a thread that the fork didn't copy.
    """
    if sys.platform != "linux":
        return os.waitpid(pid, 0)[1]
    clock = ctypes.c_int()
    _libc_with_gil.clock_getcpuclockid(pid, ctypes.byref(clock))
    used, since = 0.0, time.monotonic()
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        with suppress(OSError):
            if used != (used := time.clock_gettime(clock.value)):
                since = time.monotonic()
            elif time.monotonic() - since > STUCK_SECONDS:
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)
    return ended[1]


def _heap_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/statm", "rb", 0) as file:
        _, resident, mapped, *_ = map(int, file.read(200).split())
    return (resident - mapped) * mmap.PAGESIZE


def _thread_locals() -> list[Any]:
    """Returns every thread's context variables and `threading.local` values."""
    kinds = [threading.local]
    for kind in kinds:
        kinds += kind.__subclasses__()
    found = [each for each in gc.get_referrers(*kinds) if isinstance(each, threading.local)]
    tables = [each for each in gc.get_referents(*found) if isinstance(each, dict)]
    contexts = _contexts(frozenset(each.native_id for each in threading.enumerate()))
    return [*(list(table.values()) for table in tables), *(each() for each in contexts)]


@lru_cache(maxsize=1)
def _contexts(_threads: frozenset[int | None]) -> list[weakref.ref[contextvars.Context]]:
    """Finds every `Context` in the heap. That is slow, so it is cached until the threads change."""
    return [weakref.ref(each) for each in gc.get_objects() if type(each) is contextvars.Context]


def _may_fork() -> bool:
    """Returns False while another thread computes in C, when a fork would deadlock OpenBLAS."""
    if sys.platform != "linux" or threading.active_count() == 1 or "numpy" not in sys.modules:
        return True
    me = threading.current_thread()
    others = [each.native_id for each in threading.enumerate() if each is not me]
    for _ in range(5):
        # From here we have the GIL for one switch interval, so no thread can begin to compute.
        time.sleep(0.0001)
        deadline = time.monotonic() + sys.getswitchinterval() / 2
        if not any(map(_is_computing, others)) and time.monotonic() < deadline:
            return True
    return False


def _is_computing(thread_id: int | None) -> bool:
    """Whether a thread is running C code. This keeps the GIL, so a thread in Python is asleep."""
    line = ctypes.create_string_buffer(100)
    descriptor = _libc_with_gil.open(f"/proc/self/task/{thread_id}/stat".encode(), os.O_RDONLY)
    _libc_with_gil.read(descriptor, line, len(line) - 1)
    _libc_with_gil.close(descriptor)
    return line.value.rpartition(b") ")[2][:1] in (b"R", b"D")
