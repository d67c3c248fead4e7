"""Starts a jail, and talks to the supervisor inside it."""

import asyncio
import itertools
import json
import os
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from runwright.errors import Unavailable
from runwright.json_values import JsonObject
from runwright.rights import Rights
from runwright.sandbox.access import GUEST_CODE, grant
from runwright.sandbox.environment import (
    HASH_SEED,
    IS_SUPERVISOR,
    Environment,
    create_programs,
    guest_variables,
)
from runwright.sandbox.jails import Confinement, JailBackend
from runwright.sandbox.jails.scratch import Scratch
from runwright.sandbox.proxy import PYTHON_CLIENTS, JailProxy, ProxyPort, prepare_clients
from runwright.settings.sandbox import SandboxSettings

CLOSING_TIMEOUT_SECONDS = 15
WATCH_AFTER_SECONDS = 0.02
KILLED = -9
# Guests write no bytecode and buffer no output, also in C. Their workers inherit these flags.
INTERPRETER_FLAGS = ("-B", "-u", "-X", "utf8")
# This launcher asks Linux to kill guests first when the machine runs out of memory.
EXPENDABLE = ("/bin/sh", "-c", 'echo 1000 2>/dev/null >/proc/self/oom_score_adj; exec "$@"', "sh")

NetworkMode = Literal["open", "proxy", "pairs", "closed"]
"""How code reaches other hosts: by its own sockets, through the proxy, or not at all.

With `pairs` the jail has no loopback, and only Python's clients can connect to the proxy.
"""


@dataclass(frozen=True)
class JailSpec:
    """What one jail holds besides the system."""

    user: str
    environment: Environment = field(default_factory=Environment)
    readable: Sequence[Path] = ()
    writable: Sequence[Path] = ()
    work: Path | None = None
    """The working folder. With None, it is a temporary one that is removed with the jail."""
    home: Path | None = None
    warm_entry: str | None = None
    """A module of `guest` that the supervisor imports once, for all its forks."""
    proxy: Callable[[], JailProxy] | None = None
    """Returns the HTTP proxy. It is called only if this jail can use one."""
    rights: Rights | None = None
    """With None, the jail gets all that the sandbox's settings give."""


@dataclass(frozen=True)
class Exit:
    code: int
    """The exit code, or the negated number of the signal that ended the process."""
    limit: str | None = None
    snapshot: "asyncio.Future[Exit] | None" = None
    """Resolves when the kernel's snapshot has written the variables and exited."""


class RunningJail:
    def __init__(self, settings: SandboxSettings, backend: JailBackend, spec: JailSpec) -> None:
        self.settings = settings
        self.spec = spec
        self.rights = spec.rights or Rights.of_sandbox(settings)
        self.backend_name = backend.name
        self.alive = True
        self._loop = asyncio.get_running_loop()
        self._unit_ids = itertools.count(1)
        self._exits: dict[int, asyncio.Future[Exit]] = {}
        self._checks: deque[asyncio.Future[None]] = deque()
        self._sent_streams: deque[set[int]] = deque()
        self._ports: dict[int, ProxyPort] = {}
        self._watched = 0
        self._unread = b""
        self.scratch = Scratch(settings.home / "scratch")
        try:
            self._start(backend)
        except BaseException:
            self.scratch.remove()
            raise

    def new_proxy_port(self) -> ProxyPort | None:
        return self._proxy.new_port(self.spec.user) if self._proxy else None

    def spawn(
        self, order: JsonObject, streams: list[int], port: ProxyPort | None
    ) -> tuple[int, asyncio.Future[Exit]]:
        """Starts a guest with `streams` as descriptors 1, 2 and on. Returns its id and its exit."""
        unit = next(self._unit_ids)
        if port:
            self._ports[unit], order = port, {**order, "proxy": self.network}
        if order.get("alone"):
            self._exits.clear()
        ending = self._exits[unit] = self._loop.create_future()
        # The streams stay open here until they arrive, since macOS may destroy a socket in flight.
        self._sent_streams.append(set(streams))
        self._send({"order": "spawn", "unit": unit, "streams": len(streams), **order}, streams)
        if not self.alive:
            self._end_all()
        return unit, ending

    def kill(self, unit: int, *, detached_too: bool = True) -> None:
        self._send({"order": "kill", "unit": unit, "detached_too": detached_too})

    def kill_snapshot(self, unit: int) -> None:
        self._send({"order": "kill_snapshot", "unit": unit})

    def interrupt(self, unit: int) -> None:
        self._send({"order": "interrupt", "unit": unit})

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Has the supervisor check usage more often, if the block lasts more than a moment."""
        changes: list[int] = []

        def change(step: int) -> None:
            changes.append(step)
            self._watched += step
            self._send({"order": "busy", "is_busy": self._watched > 0})

        timer = self._loop.call_later(WATCH_AFTER_SECONDS, change, 1)
        try:
            yield
        finally:
            timer.cancel()
            if changes:
                change(-1)

    async def check_limits(self) -> None:
        """Waits until the supervisor has carried out all earlier orders and checked the limits."""
        if self.alive:
            self._checks.append(checked := self._loop.create_future())
            self._send({"order": "check"})
            await checked

    def last_logged(self) -> str:
        """Returns the last line that the jail's launcher or the supervisor printed."""
        with suppress(OSError):
            return self.scratch.log.read_text(errors="replace").strip().rpartition("\n")[2][:500]
        return ""

    async def aclose(self) -> None:
        self._disconnect()
        await asyncio.to_thread(self._finish)

    def _start(self, backend: JailBackend) -> None:
        settings, spec, scratch = self.settings, self.spec, self.scratch
        environment = spec.environment
        work = spec.work or scratch.work
        writable = [*spec.writable, work]
        for folder in (*writable, *environment.packages[:1]):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)  # An earlier guest may have locked itself out.
        python = create_programs(scratch.programs, environment)
        # Paths inside `spec.readable` get no mount, which would outlast an install's rename.
        outside = (p for p in environment.readable if not any(map(p.is_relative_to, spec.readable)))
        readable = [*spec.readable, scratch.programs, *outside]
        rights = self.rights
        self.grants = grant(
            settings,
            rights,
            readable=readable,
            writable=writable,
            temp=scratch.temp,
            view=scratch.view,
        )
        confinement = backend.confine(self.grants)
        self.can_move_work = confinement.can_move_work and not rights.workdir
        self.network = _network(rights, backend, confinement, spec)
        self._proxy = spec.proxy() if spec.proxy and self.network in ("proxy", "pairs") else None
        python_path = [*([PYTHON_CLIENTS] if self._proxy else []), *confinement.python_path]
        hosts = rights.hosts_of(spec.user)
        for_clients = prepare_clients(self._proxy, hosts, scratch.programs) if self._proxy else {}

        self._socket, guest_end = socket.socketpair()
        boot = [str(GUEST_CODE / "boot.py"), "supervisor", str(guest_end.fileno())]
        launcher = [*(EXPENDABLE if sys.platform == "linux" else ()), *confinement.launcher]
        modules = os.pathsep.join(map(str, python_path))
        with guest_end, scratch.log.open("wb") as log:
            self._process = subprocess.Popen(
                [*launcher, str(python), *INTERPRETER_FLAGS, *boot],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={IS_SUPERVISOR: "1", "LANG": "C.UTF-8", "PYTHONPATH": modules, **HASH_SEED},
                pass_fds=[guest_end.fileno()],
                start_new_session=True,
            )
        self._socket.settimeout(CLOSING_TIMEOUT_SECONDS)
        self._loop.add_reader(self._socket, self._read_events)
        variables = guest_variables(
            settings,
            rights,
            environment,
            user=spec.user,
            programs=scratch.programs,
            home=spec.home or scratch.temp,
            temp=confinement.temp or scratch.plain_temp(),
            modules=python_path,
        )
        self._send(
            {
                "order": "setup",
                "supervisor_steps": confinement.supervisor_steps,
                "child_steps": confinement.child_steps,
                "signal_filter": confinement.signal_filter,
                "directory": str(rights.workdir or work),
                "environment": variables | for_clients,
                "python": environment.python and str(environment.python.executable),
                "warm_entry": spec.warm_entry,
                "memory_limit": settings.memory_limit,
                "memory_reserve": settings.memory_reserve,
                "process_limit": settings.process_limit,
                "file_size_limit": settings.file_size_limit,
                "guest": {
                    "packages": list(map(str, environment.packages)),
                    "support": list(map(str, environment.support)),
                    "message_limit": settings.message_limit,
                    "display_limit": min(settings.kept_output_limit, settings.message_limit // 8),
                },
            }
        )

    def _send(self, order: JsonObject, streams: Sequence[int] = ()) -> None:
        if not self.alive:
            return
        line = json.dumps(order).encode() + b"\n"
        try:
            sent = socket.send_fds(self._socket, [line], streams) if streams else 0
            if sent < len(line):
                self._socket.sendall(line[sent:])
        except OSError:
            self._disconnect()

    def _read_events(self) -> None:
        try:
            data, listeners, _, _ = socket.recv_fds(self._socket, 1 << 16, 1)
        except OSError:
            data, listeners = b"", []
        *lines, self._unread = (self._unread + data).split(b"\n")
        for event in map(json.loads, lines):
            if event["event"] == "spawned":
                self._close_sent_streams()
            elif event["event"] == "listening":
                port = self._ports.pop(event["unit"])
                if listeners:  # The listener is dropped if this process has too many files open.
                    port.listen(socket.socket(fileno=listeners.pop()))
            elif event["event"] == "checked":
                if not (checked := self._checks.popleft()).done():
                    checked.set_result(None)
            elif (ending := self._exits.pop(event["unit"], None)) and not ending.done():
                if event["snapshot"]:
                    self._exits[event["unit"]] = self._loop.create_future()
                snapshot = self._exits.get(event["unit"])
                ending.set_result(Exit(event["code"], event["limit"], snapshot))
        if not data:
            self._disconnect()

    def _close_sent_streams(self) -> None:
        for stream in self._sent_streams.popleft():
            os.close(stream)

    def _disconnect(self) -> None:
        if self.alive:
            self.alive = False
            self._loop.remove_reader(self._socket)
            self._socket.close()
            self._end_all()

    def _end_all(self) -> None:
        while self._sent_streams:
            self._close_sent_streams()
        for ending in self._exits.values():
            if not ending.done():
                ending.set_result(Exit(KILLED))
        for checked in self._checks:
            if not checked.done():
                checked.set_result(None)

    def _finish(self) -> None:
        try:
            self._process.wait(CLOSING_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self.scratch.remove()


def _network(
    rights: Rights, backend: JailBackend, confinement: Confinement, spec: JailSpec
) -> NetworkMode:
    if rights.allow_network or backend.name == "none":
        return "open"
    if not rights.hosts_of(spec.user):
        return "closed"
    return "proxy" if spec.proxy and confinement.has_own_loopback else "pairs"


def open_jail(settings: SandboxSettings, backend: JailBackend, spec: JailSpec) -> RunningJail:
    try:
        return RunningJail(settings, backend, spec)
    except OSError as error:
        raise Unavailable(
            f"The sandbox could not be started: {error}. Check that the home's disk has room, "
            "and that the limits on open files and processes aren't reached."
        ) from error
