"""Finds, measures and ends the processes below the supervisor.

Linux is read through /proc, since psutil doesn't tell shared memory from mapped files.
"""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

ORPHANS = 0
"""Stands in for the session id of orphans that have left their unit's session."""
KILL_TIMEOUT_SECONDS = 10
# Linux can list a thread's children, which saves reading every process of the machine.
KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
# These count memory that was written to, and no reserved address space or mapped files.
USED = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", re.MULTILINE)
OWN_SHARE = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)", re.MULTILINE)
PROCESS_OF_THREAD = re.compile(rb"^Tgid:\s+(\d+)", re.MULTILINE)
AVAILABLE = re.compile(rb"^MemAvailable:\s+(\d+)", re.MULTILINE)

Tree = list[int]
"""A child of the supervisor, and then its descendants."""


class ProcessState(NamedTuple):
    is_running: bool
    started: float


def families(sessions: Collection[int]) -> dict[int, list[Tree]]:
    """Returns the supervisor's descendants as trees, grouped by the session of each tree's root."""
    children_of = _children_from_kernel if KERNEL_LISTS_CHILDREN else _children_by_scan(sessions)
    found: dict[int, list[Tree]] = {}
    for root in children_of(os.getpid()):
        tree = [root]
        for pid in tree:
            tree += children_of(pid)
        session = session_of(root)
        found.setdefault(session if session in sessions else ORPHANS, []).append(tree)
    return found


def session_of(pid: int) -> int:
    try:
        return os.getsid(pid)
    except OSError:
        return ORPHANS


def group_of(pid: int) -> int | None:
    with suppress(OSError):
        return os.getpgid(pid)
    return None


def process_of(thread: int) -> int | None:
    found = PROCESS_OF_THREAD.search(_read(f"/proc/{thread}/status"))
    return int(found[1]) if found else None


def memory_used(pids: Iterable[int], limit: int) -> int:
    """Returns the bytes that these processes use together.

    If the sum passes `limit`, pages that forks share are counted only once. That figure is slow to
    get.
    """
    if sys.platform != "linux":
        return sum(map(_resident_by_psutil, pids))
    sizes = {pid: _sum_of(USED, f"/proc/{pid}/status") for pid in pids}
    if sum(sizes.values()) <= limit:
        return sum(sizes.values())
    shares = (_sum_of(OWN_SHARE, f"/proc/{pid}/smaps_rollup") or sizes[pid] for pid in sizes)
    # A kernel's share leaves out half of what it has in common with its snapshot.
    return max(sum(shares), *sizes.values())


def memory_available() -> int:
    """Returns the bytes that the whole machine has left."""
    if sys.platform == "linux":
        return _sum_of(AVAILABLE, "/proc/meminfo")
    import psutil

    return psutil.virtual_memory().available


def start_order(pid: int) -> tuple[float, int]:
    """Returns a key that sorts processes by their start. The pid breaks the coarse clock's ties."""
    return (_state(pid).started, pid)


def is_running(pid: int) -> bool:
    return _state(pid).is_running


def send(pid: int, number: int) -> None:
    with suppress(OSError):
        os.kill(pid, number)


def kill_all(find: Callable[[], list[int]]) -> bool:
    """Kills the processes that `find` returns until none runs.

    Returns False if one would not end.
    """
    paused: set[int] = set()
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    while (running := list(filter(is_running, find()))) and time.monotonic() < deadline:
        # Stopping a whole group is atomic, so that nothing forks faster than we kill.
        known = len(paused)
        for pid in running:
            with suppress(OSError):
                group = os.getpgid(pid)
                if group not in paused and group != os.getpgrp():
                    paused.add(group)
                    os.killpg(group, signal.SIGSTOP)
        if len(paused) > known:
            # Search again first: killing the parent of a new process would make that an orphan.
            continue
        for pid in running:
            send(pid, signal.SIGKILL)
        time.sleep(0.001)
    for group in paused:
        send(-group, signal.SIGCONT)
    return not running


def _read(path: str) -> bytes:
    """Reads a file of /proc. Returns no bytes if the process has gone."""
    with suppress(OSError), open(path, "rb", 0) as file:
        return file.read()
    return b""


def _sum_of(kibibytes: re.Pattern[bytes], path: str) -> int:
    return 1024 * sum(map(int, kibibytes.findall(_read(path))))


def _state(pid: int) -> ProcessState:
    if sys.platform != "linux":
        return _state_by_psutil(pid)
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return ProcessState(False, 0)
    state, threads, started = fields[0], int(fields[17]), int(fields[19])
    return ProcessState(state != b"Z" or threads > 1, started)


def _children_from_kernel(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            children += map(int, _read(f"/proc/{pid}/task/{thread}/children").split())
    return children


def _state_by_psutil(pid: int) -> ProcessState:
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return ProcessState(process.status() != psutil.STATUS_ZOMBIE, process.create_time())
    return ProcessState(False, 0)


def _resident_by_psutil(pid: int) -> int:
    import psutil

    with suppress(psutil.Error):
        return int(psutil.Process(pid).memory_info().rss)
    return 0


def _children_by_scan(sessions: Collection[int]) -> Callable[[int], list[int]]:
    import psutil

    table: dict[int, list[int]] = {}
    for process in psutil.process_iter(["ppid"]):
        parent = process.info["ppid"]
        if parent == 1 and session_of(process.pid) in sessions:
            parent = os.getpid()  # macOS gives orphans to launchd, not to us.
        table.setdefault(parent, []).append(process.pid)
    return lambda pid: table.get(pid, [])
