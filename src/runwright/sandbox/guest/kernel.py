"""A notebook's Python kernel: runs cells in turn, and keeps a standby of itself between them."""

import gc
import mmap
import os
import random
import select
import signal
import socket
import sys
import time
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

from .bridge import Bridge
from .link import CHANNEL, Link
from .shell import CellShell, create_shell

CONTROL = 4
WORKING_ROOM_BYTES = 64 << 20


class Standby(NamedTuple):
    """It is dismissed through a pipe, since older Landlock lets a guest send no signals."""

    pid: int
    read_end: int
    write_end: int

    def sleep_until_needed(self) -> None:
        waiting = select.poll()
        for descriptor in (CONTROL, self.read_end):
            waiting.register(descriptor, select.POLLIN)
        if self.read_end in dict(waiting.poll()):
            os._exit(0)

    def dismiss(self) -> int | None:
        """Gives the pid to wait for."""
        with suppress(OSError):
            os.write(self.write_end, b"!")
            self.close()
            return self.pid
        return None

    def close(self) -> None:
        os.close(self.read_end)
        os.close(self.write_end)


class Kernel:
    def __init__(self, setup: dict[str, Any], standby_slot: mmap.mmap) -> None:
        self._message_limit = setup["message_limit"]
        self._slot = standby_slot
        self._control = socket.socket(fileno=CONTROL)
        self._bridge = Bridge(Link(self._message_limit))
        self._shell: CellShell = create_shell(self._bridge, setup["display_limit"])
        self._standby: Standby | None = None
        self._dying: int | None = None
        self._in_cell = False
        signal.signal(signal.SIGINT, self._interrupt)
        sys.path.insert(0, "")
        gc.freeze()

    def serve(self) -> None:
        self._bridge.link.send("ready")
        while True:
            # The reply has gone, so the caller doesn't wait for the fork.
            while self._fork_standby():
                self._bridge.link.send("ready")
            self._shell.rehearse()
            self._bridge.link.rehearse()
            self._run(self._bridge.link.next_order(self._shell.event_loop))

    def _run(self, order: dict[str, Any]) -> None:
        if self._dying:  # Or the cell's own os.wait() would find it.
            with suppress(ChildProcessError):
                os.waitpid(self._dying, 0)
        link, started = self._bridge.link, time.monotonic()
        self._bridge.forget_servers()
        try:
            self._in_cell = True
            error = self._shell.execute(order["source"], order["name"])
            self._in_cell = False
        except KeyboardInterrupt as interrupt:
            self._in_cell, error = False, interrupt
        link.exit_if_forked(1 if error else 0)
        if isinstance(error, MemoryError) and _memory_is_full():
            os._exit(1)  # The standby is free of whatever filled it.
        link.await_verdict(started)
        link.send("done", token=order["token"], **_outcome(error))

    def _interrupt(self, *_: object) -> None:
        if self._in_cell:
            raise KeyboardInterrupt

    def _fork_standby(self) -> bool:
        """Returns False at once. In the standby it returns True, when that is told to take over."""
        generator_state = random.getstate()  # A fork is seeded anew.
        previous, self._standby = self._standby, None
        # If this fails: better no standby than one that silently lacks the last cell.
        with suppress(OSError), warnings.catch_warnings(action="ignore"):  # It lacks our threads.
            dismissal = os.pipe()
            self._standby = Standby(os.fork(), *dismissal)
        if self._standby and self._standby.pid == 0:
            self._standby.sleep_until_needed()
            for standby in filter(None, (previous, self._standby)):
                standby.close()
            self._standby, self._dying = None, None
            random.setstate(generator_state)
            self._take_over()
            return True
        self._slot[:4] = (self._standby.pid if self._standby else 0).to_bytes(4)
        self._dying = previous.dismiss() if previous else None
        return False

    def _take_over(self) -> None:
        _, channels, _, _ = socket.recv_fds(self._control, 1, 1)
        if not channels:
            os._exit(0)
        self._bridge.link.abandon()
        os.dup2(channels[0], CHANNEL, inheritable=False)
        os.close(channels[0])
        self._bridge.link = Link(self._message_limit)


def _memory_is_full() -> bool:
    try:
        mmap.mmap(-1, WORKING_ROOM_BYTES, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return True
    return False


def _outcome(error: BaseException | None) -> dict[str, Any]:
    if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
        return {"exit_code": int(error.code or 0) % 256}
    if error is None:
        return {"exit_code": 0}
    message = ""
    with suppress(Exception):
        message = str(error)[:2000]
    return {"exit_code": 1, "error": {"name": type(error).__name__, "message": message}}


def main(setup: dict[str, Any], standby_slot: mmap.mmap) -> None:
    Kernel(setup, standby_slot).serve()
