"""A notebook's Python kernel, and the standby that takes over from it."""

import asyncio
import os
import socket
from contextlib import suppress

from runwright.errors import Unavailable
from runwright.sandbox.box import Box
from runwright.sandbox.process import GuestProcess, Job, never_started
from runwright.sandbox.results import CellResult

RESTORED = "The variables from before this cell are still there."
LOST = "The kernel ended, and its variables are gone. Run the earlier cells again."


class Kernel:
    def __init__(self, box: Box) -> None:
        self.has_variables = False
        self._box = box
        self._turn = asyncio.Lock()
        self._start()

    async def run(self, source: str, name: str, job: Job) -> CellResult:
        if not await self._take_turn(job.stop):
            return never_started().as_cell(job.output)
        try:
            notice = LOST if self._process.ended and not await self._recover() else None
            order = {"source": source, "name": name}
            outcome = await self._process.run(order, job, interruptible=True)
            self.has_variables = True
            if outcome.exit is None:
                return outcome.as_cell(job.output, notice=notice)
            restored = await self._recover()
            reason = outcome.reason or f"The kernel exited with code {outcome.exit_code}."
            outcome.reason = f"{reason} {RESTORED if restored else LOST}"
            return outcome.as_cell(job.output, restored=restored, notice=notice)
        finally:
            self._turn.release()

    def close(self) -> None:
        self._process.close()
        self._control.close()

    def _start(self) -> None:
        self._control, guest_end = socket.socketpair()
        self._control.setblocking(False)
        order = {"entry": "kernel", "standby": True}
        self._process = GuestProcess(self._box, order, extra=[guest_end.detach()])

    async def _take_turn(self, stop: asyncio.Event) -> bool:
        """False if the cell was stopped while it waited for earlier ones."""
        if not self._turn.locked():
            return await self._turn.acquire()
        turn, stopping = asyncio.create_task(self._turn.acquire()), asyncio.create_task(stop.wait())
        await asyncio.wait([turn, stopping], return_when="FIRST_COMPLETED")
        stopping.cancel()
        return not turn.cancel()

    async def _recover(self) -> bool:
        """Wake the standby, or else start afresh. False if variables were lost."""
        if self._process.ended and self._process.ended.standby:
            channel = self._process.reconnect()
            with suppress(OSError):
                socket.send_fds(self._control, [b"!"], [channel])
            os.close(channel)
            with suppress(Unavailable):
                await self._process.ready()
                return True
        had_variables, self.has_variables = self.has_variables, False
        self.close()
        self._start()
        return not had_variables
