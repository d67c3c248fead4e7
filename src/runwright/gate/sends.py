"""Lets a process end without cutting off a write: it starts no new one, and waits for the rest."""

import asyncio
import logging
from dataclasses import replace

from runwright.errors import Unavailable
from runwright.gate.effect import Effect, Stage
from runwright.gate.results import ToolResult
from runwright.work import WorkContext

SHUTTING_DOWN = "runwright is shutting down, so the call wasn't sent. Try again when it is back."
HELD = "Its process is shutting down. The next one will go on with it."

logger = logging.getLogger(__name__)


class Sends:
    """The writes that an app is sending, for all users. A command closes it before it exits."""

    def __init__(self) -> None:
        self._holds_runs = False
        self._is_closed = False
        self._in_flight: set[asyncio.Future[None]] = set()

    def hold_runs(self) -> None:
        """Stops each run before its next write, which another process will then send."""
        self._holds_runs = True

    def close(self) -> None:
        """Holds the runs, and refuses the writes of all other work."""
        self._holds_runs = self._is_closed = True

    async def finish(self, timeout: float) -> None:
        """Closes, and waits until the writes in flight have their outcomes."""
        self.close()
        if self._in_flight:
            logger.info("Waiting at most %g s for %d writes", timeout, len(self._in_flight))
            await asyncio.wait(self._in_flight, timeout=timeout)

    async def admit(self, effect: Effect, record: Stage, *, in_run: bool) -> ToolResult:
        """Passes an effect on to be recorded and sent, unless it is a write that comes too late."""
        if not effect.may_write or effect.kind == "save":
            return await record(effect)
        if in_run and self._holds_runs:
            # A refusal would be replayed, so the call waits until its run is suspended.
            with WorkContext().waiting(HELD):
                await asyncio.Future()
        if self._is_closed:
            return await record(replace(effect, refusal=Unavailable(SHUTTING_DOWN)))
        ended: asyncio.Future[None] = asyncio.Future()
        self._in_flight.add(ended)
        try:
            return await record(effect)
        finally:
            self._in_flight.remove(ended)
            ended.set_result(None)
