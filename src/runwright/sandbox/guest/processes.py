"""Finds, measures and ends the processes below the supervisor."""

import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

import psutil

STRAYS = 0
"""The family of orphans that have left their session."""
KILL_PATIENCE_SECONDS = 10
# One small read for each thread, where the alternative reads every process of the machine.
KERNEL_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def families(sessions: Collection[int]) -> dict[int, list[int]]:
    """Every descendant, by the session that it or its oldest living ancestor belongs to."""
    children_of = _children_from_kernel if KERNEL_LISTS_CHILDREN else _children_by_scan(sessions)
    found: dict[int, list[int]] = {}
    for root in children_of(os.getpid()):
        members = [root]
        for pid in members:
            members += children_of(pid)
        session = session_of(root)
        found.setdefault(session if session in sessions else STRAYS, []).extend(members)
    return found


def session_of(pid: int) -> int:
    try:
        return os.getsid(pid)
    except OSError:
        return STRAYS


def resident_bytes(pids: Iterable[int], *, exactly: bool = False) -> int:
    """The exact figure counts a page that forks share only once, and is slow to get."""
    total = 0
    for pid in pids:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            size = process.memory_info().rss
            if exactly:
                with suppress(psutil.AccessDenied):
                    size = getattr(process.memory_full_info(), "pss", size)
            total += size
    return total


def birth(pid: int) -> tuple[float, int]:
    """Orders processes by age. The clock is coarse, so the pid breaks ties."""
    try:
        return (psutil.Process(pid).create_time(), pid)
    except psutil.Error:
        return (0.0, pid)


def is_running(pid: int) -> bool:
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False


def send(pid: int, number: int) -> None:
    with suppress(OSError):
        os.kill(pid, number)


def kill_all(find: Callable[[], list[int]]) -> bool:
    """Kill what `find` gives until none of it runs. False if some process would not end."""
    paused: set[int] = set()
    deadline = time.monotonic() + KILL_PATIENCE_SECONDS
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


def _children_from_kernel(pid: int) -> list[int]:
    children: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as listing:
                children += map(int, listing.read().split())
    return children


def _children_by_scan(sessions: Collection[int]) -> Callable[[int], list[int]]:
    table: dict[int, list[int]] = {}
    for process in psutil.process_iter(["ppid"]):
        parent = process.info["ppid"]
        if parent == 1 and session_of(process.pid) in sessions:
            parent = os.getpid()  # macOS gives orphans to launchd, not to us.
        table.setdefault(parent, []).append(process.pid)
    return lambda pid: table.get(pid, [])
