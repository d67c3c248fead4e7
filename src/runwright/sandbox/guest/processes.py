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

STRAYS = 0
"""The family of orphans that have left their session."""
KILL_TIMEOUT_SECONDS = 10
# One small read for each thread, where the alternative reads every process of the machine.
KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
# Memory that was written, not address space that is reserved or mapped from a file.
USED = re.compile(rb"^(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", re.MULTILINE)
OWN_SHARE = re.compile(rb"^(?:Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)", re.MULTILINE)
PROCESS_OF_THREAD = re.compile(rb"^Tgid:\s+(\d+)", re.MULTILINE)
AVAILABLE = re.compile(rb"^MemAvailable:\s+(\d+)", re.MULTILINE)

Tree = list[int]
"""A child of the supervisor, and then its descendants."""


class State(NamedTuple):
    is_running: bool
    started: float


def families(sessions: Collection[int]) -> dict[int, list[Tree]]:
    """Every descendant, by the session that it or its oldest living ancestor belongs to."""
    children_of = _children_from_kernel if KERNEL_LISTS_CHILDREN else _children_by_scan(sessions)
    found: dict[int, list[Tree]] = {}
    for root in children_of(os.getpid()):
        tree = [root]
        for pid in tree:
            tree += children_of(pid)
        session = session_of(root)
        found.setdefault(session if session in sessions else STRAYS, []).append(tree)
    return found


def session_of(pid: int) -> int:
    try:
        return os.getsid(pid)
    except OSError:
        return STRAYS


def group_of(pid: int) -> int | None:
    with suppress(OSError):
        return os.getpgid(pid)
    return None


def process_of(thread: int) -> int | None:
    found = PROCESS_OF_THREAD.search(_read(f"/proc/{thread}/status"))
    return int(found[1]) if found else None


def memory_used(pids: Iterable[int], limit: int) -> int:
    """Near `limit`, a page that forks share counts only once. That figure is slow to get."""
    if sys.platform != "linux":
        return sum(map(_resident_by_psutil, pids))
    sizes = {pid: _sum_of(USED, f"/proc/{pid}/status") for pid in pids}
    if sum(sizes.values()) <= limit:
        return sum(sizes.values())
    shares = (_sum_of(OWN_SHARE, f"/proc/{pid}/smaps_rollup") or sizes[pid] for pid in sizes)
    # A kernel's share leaves out half of what it has in common with its snapshot.
    return max(sum(shares), *sizes.values())


def memory_available() -> int:
    """What the whole machine has left."""
    if sys.platform == "linux":
        return _sum_of(AVAILABLE, "/proc/meminfo")
    import psutil

    return psutil.virtual_memory().available


def birth(pid: int) -> tuple[float, int]:
    """Orders processes by age. The clock is coarse, so the pid breaks ties."""
    return (_state(pid).started, pid)


def is_running(pid: int) -> bool:
    return _state(pid).is_running


def send(pid: int, number: int) -> None:
    with suppress(OSError):
        os.kill(pid, number)


def kill_all(find: Callable[[], list[int]]) -> bool:
    """Kill what `find` gives until none of it runs. False if some process would not end."""
    paused: set[int] = set()
    deadline = time.monotonic() + KILL_TIMEOUT_SECONDS
    while (victims := list(filter(is_running, find()))) and time.monotonic() < deadline:
        # Stopping a whole group is atomic, so that nothing forks faster than we kill.
        known = len(paused)
        for pid in victims:
            with suppress(OSError):
                group = os.getpgid(pid)
                if group not in paused and group != os.getpgrp():
                    paused.add(group)
                    os.killpg(group, signal.SIGSTOP)
        if len(paused) > known:
            continue  # Look again first: a newborn whose parent is killed would become a stray.
        for pid in victims:
            send(pid, signal.SIGKILL)
        time.sleep(0.001)
    for group in paused:
        send(-group, signal.SIGCONT)
    return not victims


def _read(path: str) -> bytes:
    """Empty if the process has gone."""
    with suppress(OSError), open(path, "rb", 0) as file:
        return file.read()
    return b""


def _sum_of(kibibytes: re.Pattern[bytes], path: str) -> int:
    return 1024 * sum(map(int, kibibytes.findall(_read(path))))


def _state(pid: int) -> State:
    if sys.platform != "linux":
        return _state_by_psutil(pid)
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return State(False, 0)
    state, threads, started = fields[0], int(fields[17]), int(fields[19])
    return State(state != b"Z" or threads > 1, started)


def _children_from_kernel(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            children += map(int, _read(f"/proc/{pid}/task/{thread}/children").split())
    return children


def _state_by_psutil(pid: int) -> State:
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return State(process.status() != psutil.STATUS_ZOMBIE, process.create_time())
    return State(False, 0)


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
