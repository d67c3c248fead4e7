"""The first process of a jail. It runs no guest code: it starts, watches and ends those that do.

It takes orders from the host alone, and ends everything when the host's socket closes, so no
process outlives runwright, however that ends.
"""

import gc
import importlib
import json
import mmap
import os
import resource
import select
import signal
import site
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import child, confine, processes

BUSY_WATCH_SECONDS = 0.05
QUIET_WATCH_SECONDS = 0.25
MOST_STREAMS = 4
TASK_HEADROOM = 16


@dataclass
class Unit:
    """A kernel, a JS cell or a plan, with all that it starts. Limits apply to each unit."""

    id: int
    session: int
    leader: int
    standby_slot: mmap.mmap | None
    """Memory shared with a kernel, where it notes the pid of its standby."""
    broken_limit: str | None = None

    def standby(self, members: list[int]) -> int | None:
        pid = int.from_bytes(self.standby_slot[:4]) if self.standby_slot else 0
        return pid if pid in members and pid != self.leader else None


class Supervisor:
    def __init__(self, host: socket.socket) -> None:
        self._host = host
        self._unread = b""
        self._streams: deque[int] = deque()
        self._units: dict[int, Unit] = {}
        self._setup: dict[str, Any] = {}
        self._usage: list[tuple[int, int]] = []

    def serve(self) -> None:
        wakeup, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        next_watch = 0.0
        while True:
            pause = max(0, next_watch - time.monotonic())
            ready, _, _ = select.select([self._host.fileno(), wakeup], [], [], pause)
            if wakeup in ready:
                os.read(wakeup, 4096)
            self._reap()
            if self._host.fileno() in ready and not self._take_orders():
                return
            if time.monotonic() >= next_watch:
                changed = self._enforce_limits()
                next_watch = time.monotonic()
                next_watch += BUSY_WATCH_SECONDS if changed else QUIET_WATCH_SECONDS

    def kill_everything(self) -> bool:
        sessions = {unit.session for unit in self._units.values()}
        if os.getpid() == 1:
            processes.send(-1, signal.SIGKILL)  # All others in our own pid namespace.
        for unit in self._units.values():
            processes.send(-unit.session, signal.SIGKILL)
            processes.send(unit.leader, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(unit.leader, 0)
        self._units.clear()
        return processes.kill_all(
            lambda: [pid for pids in processes.families(sessions).values() for pid in pids]
        )

    def _take_orders(self) -> bool:
        data, streams, _, _ = socket.recv_fds(self._host, 1 << 16, MOST_STREAMS)
        self._streams += streams
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            order = json.loads(line)
            getattr(self, f"_on_{order['order']}")(order)
        return bool(data)

    def _tell(self, **event: Any) -> None:
        self._host.sendall(json.dumps(event).encode() + b"\n")

    def _on_setup(self, setup: dict[str, Any]) -> None:
        self._setup = setup
        confine.apply(setup["supervisor_steps"])
        child.lower_limit(resource.RLIMIT_CORE, 0)
        child.lower_limit(resource.RLIMIT_FSIZE, setup["file_size_limit"])
        if sys.platform == "linux":
            confine.prctl(confine.PR_SET_CHILD_SUBREAPER, 1)
            # A backstop for the watch. It counts all of the user's threads, and doesn't bind root.
            with open("/proc/loadavg") as load:
                tasks = int(load.read().split()[3].partition("/")[2])
            room = TASK_HEADROOM * max(setup["process_limit"], 256)
            child.lower_limit(resource.RLIMIT_NPROC, tasks + room)
            confine.prctl(confine.PR_SET_DUMPABLE, 0)
        site.setquit()
        site.sethelper()
        if setup["packages"]:
            sys.path.insert(len(sys.path) - len(sys.argv[2:]), setup["packages"])
            site.addsitedir(setup["packages"])
        sys.argv = [""]
        for module in setup["preload"]:
            importlib.import_module(module, __package__)
        gc.freeze()  # A fork that collects would copy every page of ours.

    def _on_spawn(self, order: dict[str, Any]) -> None:
        if order.get("alone") and not self.kill_everything():
            raise SystemExit("A process of the previous plan could not be ended.")
        streams = [self._streams.popleft() for _ in range(order["streams"])]
        slot = mmap.mmap(-1, 4) if order.get("standby") else None
        pid = os.fork()
        if pid == 0:
            child.become(order, self._setup, streams, *([slot] if slot else []))
        for stream in streams:
            os.close(stream)
        self._units[order["unit"]] = Unit(order["unit"], pid, pid, slot)

    def _on_kill(self, order: dict[str, Any]) -> None:
        if unit := self._units.get(order["unit"]):
            processes.send(unit.leader, signal.SIGKILL)

    def _on_interrupt(self, order: dict[str, Any]) -> None:
        """Ctrl-C for a kernel, and an end to the processes that its current cell started."""
        if unit := self._units.get(order["unit"]):
            # It forks no new standby meanwhile, since it first waits for our check of limits.
            processes.send(unit.leader, signal.SIGINT)
            if standby := unit.standby(self._members(unit.session)):
                self._kill_younger(unit, standby)

    def _on_check(self, order: dict[str, Any]) -> None:
        self._enforce_limits()
        self._tell(event="checked")

    def _members(self, session: int) -> list[int]:
        sessions = {session, *(unit.session for unit in self._units.values())}
        return processes.families(sessions).get(session, [])

    def _kill_younger(self, unit: Unit, standby: int) -> None:
        """The standby was forked just before the cell, so anything younger is the cell's."""
        start = processes.birth(standby)
        processes.kill_all(
            lambda: [pid for pid in self._members(unit.session) if processes.birth(pid) > start]
        )

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for unit in list(self._units.values()):
                    if unit.leader == ended[0]:
                        self._bury(unit, os.waitstatus_to_exitcode(ended[1]))
        if sys.platform != "linux":  # There, a promoted standby is not our child.
            for unit in list(self._units.values()):
                if unit.leader != unit.session and not processes.is_running(unit.leader):
                    self._bury(unit, 1)

    def _bury(self, unit: Unit, code: int) -> None:
        standby = unit.standby(self._members(unit.session)) if unit.standby_slot else None
        if standby and processes.is_running(standby):
            self._kill_younger(unit, standby)
            unit.leader = standby
        else:
            processes.send(-unit.session, signal.SIGKILL)
            processes.kill_all(lambda: self._members(unit.session))
            del self._units[unit.id]
        promoted = unit.id in self._units
        self._tell(
            event="exited", unit=unit.id, code=code, limit=unit.broken_limit, standby=promoted
        )
        unit.broken_limit = None

    def _enforce_limits(self) -> bool:
        """Ends each unit that is over a limit. Says whether usage has changed since last time."""
        units = {unit.session: unit for unit in self._units.values()}
        before, self._usage = self._usage, []
        for session, members in processes.families(units).items():
            unit = units.get(session)
            standby = unit.standby(members) if unit else None
            broken = self._broken_limit([pid for pid in members if pid != standby])
            if broken:
                if unit:
                    unit.broken_limit = broken
                # A standby that is itself over the limit must not take over again and again.
                spared = standby if standby and not self._broken_limit([standby]) else None
                self._kill_family(session, spared)
        return self._usage != before

    def _broken_limit(self, pids: list[int]) -> str | None:
        if len(pids) > self._setup["process_limit"]:
            self._usage.append((len(pids), 0))
            return "processes"
        size, limit = processes.resident_bytes(pids), self._setup["memory_limit"]
        self._usage.append((len(pids), size))
        over = size > limit and processes.resident_bytes(pids, exactly=True) > limit
        return "memory" if over else None

    def _kill_family(self, session: int, spared: int | None) -> None:
        processes.kill_all(lambda: [pid for pid in self._members(session) if pid != spared])


def main(host_descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() != 1:  # Pid 1 gets no signal that it has no handler for.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for _ in range(MOST_STREAMS):  # See `child.become`.
        os.open(os.devnull, os.O_RDONLY)
    supervisor = Supervisor(socket.socket(fileno=host_descriptor))
    try:
        with suppress(ConnectionError):
            supervisor.serve()
    finally:
        supervisor.kill_everything()
    os._exit(0)
