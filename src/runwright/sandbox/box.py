"""One jail with its supervisor, as the host sees it."""

import asyncio
import itertools
import json
import os
import socket
import subprocess
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from runwright.errors import Unavailable
from runwright.sandbox.access import GUEST_CODE, PYTHON, grant, library_folders, program_paths
from runwright.sandbox.broker import JsonObject
from runwright.sandbox.environment import guest_environment
from runwright.sandbox.jails import Jail
from runwright.sandbox.node import Node
from runwright.sandbox.scratch import Scratch
from runwright.settings import Settings

CLOSING_PATIENCE_SECONDS = 15
KILLED = -9
# Isolated, no site, no bytecode files, and unbuffered, which also holds for C code's output.
INTERPRETER_FLAGS = ("-I", "-S", "-B", "-u", "-X", "utf8")


@dataclass(frozen=True)
class Contents:
    """What one box holds besides the system."""

    user: str
    readable: Sequence[Path] = ()
    writable: Sequence[Path] = ()
    work: Path | None = None
    """Where code starts. None: a folder that goes with the box."""
    home: Path | None = None
    packages: Path | None = None
    node: Node | None = None
    preload: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Exit:
    code: int
    """Negative for a signal."""
    limit: str | None = None
    standby: bool = False
    """A kernel's standby is alive, and waits for a new channel."""


class Box:
    def __init__(self, settings: Settings, jail: Jail, contents: Contents) -> None:
        self.settings = settings
        self.contents = contents
        self.alive = True
        self._loop = asyncio.get_running_loop()
        self._unit_ids = itertools.count(1)
        self._exits: dict[int, asyncio.Future[Exit]] = {}
        self._checks: deque[asyncio.Future[None]] = deque()
        self._unread = b""
        self.scratch = Scratch(settings.home / "scratch")
        try:
            self._start(jail)
        except BaseException:
            self.scratch.remove()
            raise

    def spawn(self, order: JsonObject, streams: list[int]) -> int:
        """Start a unit with these descriptors, from its stdout on, and close them here."""
        unit = next(self._unit_ids)
        if order.get("alone"):
            self._exits.clear()
        self._send({"order": "spawn", "unit": unit, "streams": len(streams), **order}, streams)
        for stream in set(streams):
            os.close(stream)
        return unit

    def next_exit(self, unit: int) -> asyncio.Future[Exit]:
        ending: asyncio.Future[Exit] = self._loop.create_future()
        if self.alive:
            self._exits[unit] = ending
        else:
            ending.set_result(Exit(KILLED))
        return ending

    def kill(self, unit: int) -> None:
        self._send({"order": "kill", "unit": unit})

    def interrupt(self, unit: int) -> None:
        self._send({"order": "interrupt", "unit": unit})

    async def check_limits(self) -> None:
        """Returns when the supervisor has carried out all earlier orders, and looked at usage."""
        if self.alive:
            self._checks.append(checked := self._loop.create_future())
            self._send({"order": "check"})
            await checked

    def complaint(self) -> str:
        """The last thing that the jail or the supervisor printed."""
        with suppress(OSError):
            return self.scratch.log.read_text(errors="replace").strip().rpartition("\n")[2][:500]
        return ""

    async def aclose(self) -> None:
        self._disconnect()
        await asyncio.to_thread(self._finish)

    def _start(self, jail: Jail) -> None:
        settings, contents, scratch = self.settings, self.contents, self.scratch
        work = contents.work or scratch.work
        programs = {"python": PYTHON, "python3": PYTHON}
        if contents.node:
            programs["node"] = contents.node.executable
        readable = [*contents.readable, scratch.programs]
        for name, program in programs.items():
            (scratch.programs / name).symlink_to(program)
            readable += program_paths(program)
        writable = [*contents.writable, work]
        for folder in (*writable, *filter(None, [contents.packages])):
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)  # An earlier guest may have locked itself out.
        access = grant(settings, readable=readable, writable=writable, temp=scratch.temp)
        confinement = jail.confine(access)

        self._socket, guest_end = socket.socketpair()
        interpreter = [str(PYTHON), *INTERPRETER_FLAGS, str(GUEST_CODE / "boot.py")]
        with guest_end, scratch.log.open("wb") as log:
            self._process = subprocess.Popen(
                [*confinement.launcher, *interpreter, str(guest_end.fileno()), *library_folders()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env=guest_environment(
                    settings, scratch, contents.user, contents.home, contents.packages
                )
                | dict(contents.environment),
                pass_fds=[guest_end.fileno()],
                start_new_session=True,
            )
        self._socket.settimeout(CLOSING_PATIENCE_SECONDS)
        self._loop.add_reader(self._socket, self._read_events)
        self._send(
            {
                "order": "setup",
                "supervisor_steps": confinement.supervisor_steps,
                "child_steps": confinement.child_steps,
                "directory": str(settings.workdir or work),
                "packages": contents.packages and str(contents.packages),
                "preload": contents.preload,
                "memory_limit": settings.memory_limit,
                "process_limit": settings.process_limit,
                "file_size_limit": settings.file_size_limit,
                "message_limit": settings.message_limit,
                "display_limit": min(settings.kept_output_limit, settings.message_limit // 8),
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
            data = self._socket.recv(1 << 16)
        except OSError:
            data = b""
        *lines, self._unread = (self._unread + data).split(b"\n")
        for event in map(json.loads, lines):
            if event["event"] == "checked":
                if not (checked := self._checks.popleft()).done():
                    checked.set_result(None)
            elif (ending := self._exits.pop(event["unit"], None)) and not ending.done():
                ending.set_result(Exit(event["code"], event["limit"], event["standby"]))
        if not data:
            self._disconnect()

    def _disconnect(self) -> None:
        if not self.alive:
            return
        self.alive = False
        self._loop.remove_reader(self._socket)
        self._socket.close()
        for ending in self._exits.values():
            if not ending.done():
                ending.set_result(Exit(KILLED))
        for checked in self._checks:
            if not checked.done():
                checked.set_result(None)

    def _finish(self) -> None:
        try:
            self._process.wait(CLOSING_PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self.scratch.remove()


def open_box(settings: Settings, jail: Jail, contents: Contents) -> Box:
    try:
        return Box(settings, jail, contents)
    except OSError as error:
        raise Unavailable(
            f"The sandbox could not be started: {error}. Check that the home's disk has room, "
            "and that the limits on open files and processes aren't reached."
        ) from error
