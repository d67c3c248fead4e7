"""The first process of a jail, which starts, measures and ends the processes that run guest code.

It runs no guest code itself, and takes orders only from the host. When the host's socket closes it
ends everything, so no process outlives runwright.
"""

import gc
import importlib
import json
import os
import resource
import select
import signal
import socket
import sys
import time
import traceback
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from . import confine, processes, signals, startup, status

# These bound the pause between two checks of usage, which doubles while nothing changes.
SHORTEST_PAUSE_SECONDS = 0.01
USUAL_PAUSE_SECONDS = 0.05
LONGEST_BUSY_PAUSE_SECONDS = 0.25
LONGEST_IDLE_PAUSE_SECONDS = 2
# The next check comes before code that fills memory this fast could be far past its limit.
FASTEST_BYTES_A_SECOND = 8 << 30
SMALL_BYTES = 128 << 20
MOST_STREAMS = 4
TASK_HEADROOM = 16
START_FAILED = 125
HIGHEST_DESCRIPTOR = 4096
BOOT = os.path.join(os.path.dirname(__file__), "boot.py")
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")
# A jail with no loopback gets its connections to the proxy on this descriptor, and calls them
# connections to this port. See `proxied/sitecustomize.py`.
PAIR_SOURCE = 200
NOMINAL_PORT = 9


@dataclass
class Unit:
    """A kernel, a JS cell or a plan, with every process that it starts. Limits apply per unit."""

    id: int
    session: int
    leader: int
    """The main process. After a kernel's end, this is its snapshot, which is still writing."""
    owns_orphans: bool
    """Whether orphans that left their session count for this unit. Node adopts its own."""
    status: int | None
    """The descriptor of a kernel's status file."""
    signal_listener: int | None
    """The seccomp listener that reports the unit's `kill` calls, if those must be checked."""
    exceeded_limit: str | None = None

    def close(self) -> None:
        for descriptor in (self.status, self.signal_listener):
            if descriptor is not None:
                os.close(descriptor)


class Members(NamedTuple):
    """The pids of a unit. A kernel's snapshot is measured and ended apart from the others."""

    guests: list[int]
    snapshot: list[int]


class Supervisor:
    def __init__(self, host: socket.socket) -> None:
        self._host = host
        self._unread = b""
        self._streams: deque[int] = deque()
        self._units: dict[int, Unit] = {}
        self._setup: dict[str, Any] = {}
        self._usage: dict[tuple[int, str], tuple[int, int]] = {}
        self._is_busy = False
        self._pause = USUAL_PAUSE_SECONDS
        self._next_check = time.monotonic() + LONGEST_IDLE_PAUSE_SECONDS

    def serve(self) -> None:
        wakeup, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            pause = max(0, self._next_check - time.monotonic())
            units = self._units.values()
            listeners = {unit.signal_listener: unit for unit in units if unit.signal_listener}
            ready, _, _ = select.select([self._host.fileno(), wakeup, *listeners], [], [], pause)
            for listener in listeners.keys() & ready:
                self._relay_signal(listener, listeners[listener].session)
            if wakeup in ready:
                os.read(wakeup, 4096)
            self._reap()
            if self._host.fileno() in ready and not self._take_orders():
                return
            if self._setup and time.monotonic() >= self._next_check:
                self._enforce_limits()

    def kill_everything(self) -> bool:
        """Kills every process of the jail but this one. Returns False if one would not end."""
        sessions = {unit.session for unit in self._units.values()}
        if os.getpid() == 1:
            processes.send(-1, signal.SIGKILL)  # This reaches all others in our pid namespace.
        for unit in self._units.values():
            processes.send(-unit.session, signal.SIGKILL)
            processes.send(unit.leader, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(unit.leader, 0)
            unit.close()
        self._units.clear()

        def everyone() -> list[int]:
            families = processes.families(sessions).values()
            return [pid for trees in families for tree in trees for pid in tree]

        return processes.kill_all(everyone)

    def _relay_signal(self, listener: int, session: int) -> None:
        def find_own() -> list[int]:
            return [pid for part in self._members(session) for pid in part]

        signals.answer(listener, self._setup["signal_filter"]["kill_call"], find_own)

    def _take_orders(self) -> bool:
        data, streams, _, _ = socket.recv_fds(self._host, 1 << 16, MOST_STREAMS)
        self._streams += streams
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            order = json.loads(line)
            getattr(self, f"_on_{order['order']}")(order)
        return bool(data)

    def _report(self, **event: Any) -> None:
        self._host.sendall(json.dumps(event).encode() + b"\n")

    def _on_setup(self, setup: dict[str, Any]) -> None:
        self._setup = setup
        confine.apply(setup["supervisor_steps"])
        _lower_limit(resource.RLIMIT_CORE, 0)
        _lower_limit(resource.RLIMIT_FSIZE, setup["file_size_limit"])
        if sys.platform == "linux":
            confine.prctl(confine.PR_SET_CHILD_SUBREAPER, 1)
            # This limit stops a fork bomb between two checks. It counts all of the user's threads,
            # and doesn't bind root.
            with open("/proc/loadavg") as load:
                tasks = int(load.read().split()[3].partition("/")[2])
            room = TASK_HEADROOM * max(setup["process_limit"], 256)
            _lower_limit(resource.RLIMIT_NPROC, tasks + room)
            confine.prctl(confine.PR_SET_DUMPABLE, 0)
        if setup["warm_entry"]:
            importlib.import_module(f".{setup['warm_entry']}", __package__)
        os.environ.clear()  # Guests inherit their variables, which is quicker than setting them.
        os.environ.update(setup["environment"])
        gc.freeze()  # Otherwise a fork's garbage collector would copy every page of this process.

    def _on_spawn(self, order: dict[str, Any]) -> None:
        if order.get("alone") and not self.kill_everything():
            raise SystemExit("A process of the previous plan could not be ended.")
        streams = [self._streams.popleft() for _ in range(order["streams"])]
        variables, pair_source = self._open_proxy_port(order["unit"], order.get("proxy"))
        signal_filter = self._setup["signal_filter"]
        pid, listener = signals.fork(signal_filter) if signal_filter else (os.fork(), None)
        if pid == 0:
            os.environ.update(variables)
            _become_guest(order, self._setup, streams, pair_source)
        if pair_source:
            os.close(pair_source)
        status_file = streams.pop() if len(streams) == status.DESCRIPTOR else None
        for stream in streams:
            os.close(stream)
        unit = Unit(order["unit"], pid, pid, "entry" in order, status_file, listener)
        self._units[unit.id] = unit
        self._report(event="spawned")

    def _open_proxy_port(self, unit: int, mode: str | None) -> tuple[dict[str, str], int | None]:
        """Sends the host a socket on which to serve a guest: a loopback port, or half of a pair.

        Returns the guest's proxy variables, and the pair's other half.
        """
        if mode is None:
            return {}, None
        if mode == "proxy":
            listener, pair_source = socket.create_server(("127.0.0.1", 0)), None
            port, variables = listener.getsockname()[1], {}
        else:
            listener, other = socket.socketpair()
            port, variables = NOMINAL_PORT, {"SANDBOX_PROXY_FD": str(PAIR_SOURCE)}
            pair_source = other.detach()
        line = json.dumps({"event": "listening", "unit": unit}).encode() + b"\n"
        socket.send_fds(self._host, [line], [listener.fileno()])
        listener.close()
        variables |= dict.fromkeys(PROXY_VARIABLES, f"http://127.0.0.1:{port}")
        return {**variables, "SANDBOX_PROXY_PORT": str(port)}, pair_source

    def _on_kill(self, order: dict[str, Any]) -> None:
        unit = self._units.get(order["unit"])
        if unit and unit.leader == unit.session:
            if order["detached_too"]:
                self._kill(unit.session, "guests")
            processes.send(unit.leader, signal.SIGKILL)

    def _on_kill_snapshot(self, order: dict[str, Any]) -> None:
        if unit := self._units.get(order["unit"]):
            processes.send(unit.leader, signal.SIGKILL)

    def _on_interrupt(self, order: dict[str, Any]) -> None:
        """Sends Ctrl-C to a kernel, and kills the processes that its current cell started."""
        unit = self._units.get(order["unit"])
        if unit is None or unit.status is None:
            return
        # No new snapshot can be killed below, since the kernel first waits for a check of limits.
        processes.send(unit.leader, signal.SIGINT)
        _, began = status.read(unit.status)

        def started_by_cell() -> list[int]:
            guests = self._members(unit.session).guests
            return [
                pid for pid in guests if pid != unit.leader and processes.start_order(pid) > began
            ]

        processes.kill_all(started_by_cell)

    def _on_busy(self, order: dict[str, Any]) -> None:
        self._is_busy, self._pause = order["is_busy"], USUAL_PAUSE_SECONDS
        if self._is_busy:
            self._enforce_limits()

    def _on_check(self, order: dict[str, Any]) -> None:
        self._enforce_limits()
        self._report(event="checked")

    def _members_by_session(self, *ended_sessions: int) -> dict[int, Members]:
        """Returns the processes of every unit, by the unit's session id."""
        units = {unit.session: unit for unit in self._units.values()}
        families = processes.families({*units, *ended_sessions})
        if owner := next((key for key in reversed(units) if units[key].owns_orphans), None):
            families.setdefault(owner, []).extend(families.pop(processes.ORPHANS, []))
        found = {}
        for session, trees in families.items():
            unit, snapshot = units.get(session), None
            if unit and unit.status is not None:
                snapshot, _ = status.read(unit.status)
            members = found[session] = Members([], [])
            for tree in trees:
                is_snapshot = tree[0] == snapshot and snapshot != session
                (members.snapshot if is_snapshot else members.guests).extend(tree)
        return found

    def _members(self, session: int) -> Members:
        return self._members_by_session(session).get(session, Members([], []))

    def _kill(self, session: int, part: str) -> None:
        processes.kill_all(lambda: getattr(self._members(session), part))

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for unit in list(self._units.values()):
                    if unit.leader == ended[0]:
                        self._on_exit(unit, os.waitstatus_to_exitcode(ended[1]))
        if sys.platform != "linux":  # On macOS a snapshot is not our child, so `waitpid` misses it.
            for unit in list(self._units.values()):
                if unit.leader != unit.session and not processes.is_running(unit.leader):
                    self._on_exit(unit, 0)

    def _on_exit(self, unit: Unit, code: int) -> None:
        """Kills what a unit's leader left behind, except a snapshot, and tells the host."""
        self._kill(unit.session, "guests")
        snapshot = self._members(unit.session).snapshot if unit.status is not None else []
        has_snapshot = bool(snapshot) and unit.leader == unit.session
        if has_snapshot:
            unit.leader = snapshot[0]
        else:
            self._kill(unit.session, "snapshot")
            self._units.pop(unit.id).close()
        self._report(
            event="exited",
            unit=unit.id,
            code=code,
            limit=unit.exceeded_limit,
            snapshot=has_snapshot,
        )
        unit.exceeded_limit = None

    def _enforce_limits(self) -> None:
        """Kills each unit that is over a limit, and sets the time of the next check."""
        units = {unit.session: unit for unit in self._units.values()}
        before, self._usage = self._usage, {}
        limit = self._setup["memory_limit"]
        spare = processes.memory_available() - self._setup["memory_reserve"]
        for session, members in self._members_by_session().items():
            # A snapshot is measured apart, and may hold as much memory as its kernel.
            for part, pids in members._asdict().items():
                size = processes.memory_used(pids, limit)
                self._usage[session, part] = (len(pids), size)
                has_grown = size > max(before.get((session, part), (0, 0))[1], SMALL_BYTES)
                broken = {
                    "processes": len(pids) > self._setup["process_limit"],
                    "memory": size > limit,
                    "reserve": spare < 0 and has_grown,
                }
                if name := next(filter(broken.get, broken), None):
                    if session in units and part == "guests":
                        units[session].exceeded_limit = name
                    self._kill(session, part)

        longest = LONGEST_BUSY_PAUSE_SECONDS if self._is_busy else LONGEST_IDLE_PAUSE_SECONDS
        self._pause = (
            min(2 * self._pause, longest) if self._usage == before else USUAL_PAUSE_SECONDS
        )
        room = limit - max((size for _, size in self._usage.values()), default=0)
        safe = max(0, min(room, spare)) / FASTEST_BYTES_A_SECOND
        # An idle guest can grow only in a background thread, so it is checked less often.
        safe = max(safe, SHORTEST_PAUSE_SECONDS if self._is_busy else LONGEST_BUSY_PAUSE_SECONDS)
        self._next_check = time.monotonic() + min(self._pause, safe)


def _become_guest(
    order: dict[str, Any], setup: dict[str, Any], streams: list[int], pair_source: int | None
) -> NoReturn:
    """Turns a fresh fork of the supervisor into a confined guest process.

    `streams` become descriptors 1, 2, 3 and so on. No other file of the supervisor stays open.
    """
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The supervisor keeps the low numbers taken, so no source is overwritten here.
        for target, source in enumerate(streams, start=1):
            os.dup2(source, target)
        if pair_source:
            os.set_inheritable(os.dup2(pair_source, PAIR_SOURCE), True)
        os.closerange(len(streams) + 1, PAIR_SOURCE + (not pair_source))
        os.closerange(PAIR_SOURCE + 1, HIGHEST_DESCRIPTOR)
        if sys.platform == "linux":
            confine.prctl(confine.PR_SET_DUMPABLE, 1)
            # Node reaps no children but its own, so it can adopt its orphans without noticing.
            confine.prctl(confine.PR_SET_CHILD_SUBREAPER, "command" in order)
        confine.apply(setup["child_steps"])
        os.chdir(setup["directory"])
        if "command" in order:
            os.execv(order["command"][0], order["command"])
        guest = {**setup["guest"], **order, "private_descriptors": [*range(3, len(streams) + 1)]}
        if python := setup["python"]:
            os.execv(python, [python, "-X", "utf8", BOOT, "startup", json.dumps(guest)])
        time.tzset()
        startup.main(guest)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(START_FAILED)


def _lower_limit(kind: int, value: int) -> None:
    with suppress(ValueError, OSError):  # The limit is lower already.
        resource.setrlimit(kind, (value, value))


def main(host_descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.getpid() != 1:  # Pid 1 gets no signal that it has no handler for.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for _ in range(MOST_STREAMS):  # This takes the numbers that `_become_guest` assigns.
        os.open(os.devnull, os.O_RDONLY)
    supervisor = Supervisor(socket.socket(fileno=host_descriptor))
    try:
        with suppress(ConnectionError):
            supervisor.serve()
    finally:
        supervisor.kill_everything()
    os._exit(0)
