"""A notebook's Python kernel. When it dies, a fresh one loads the variables from its snapshot."""

import asyncio
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from runwright.errors import Unavailable
from runwright.sandbox.broker import Broker
from runwright.sandbox.guest import status
from runwright.sandbox.jails.running import RunningJail
from runwright.sandbox.output import clip
from runwright.sandbox.protocol.process import Execution, GuestProcess, never_started
from runwright.sandbox.results import CellOutput

# Each new attempt to load the variables skips the pickles that have crashed a kernel.
LOAD_ATTEMPTS = 3
EXIT_TIMEOUT_SECONDS = 5
NAMES_CHARACTERS = 2000
ALL_GONE = "The earlier variables are gone. Run the earlier cells again."


class RestoreReport(BaseModel, defer_build=True):
    """A fresh kernel's report on the variables that it found."""

    restored: int = 0
    lost: list[str] = []
    over_limit: list[str] = []
    cell: str = ""
    """The cell after which the variables were saved."""
    is_current: bool = False
    """Whether no other cell has ended since then."""

    def describe(self, when: str) -> str:
        if not self.restored and not self.lost:
            return ALL_GONE
        if not self.restored:
            text = ALL_GONE
        elif self.is_current:
            text = f"The variables from {when} are back, in a fresh kernel."
        else:
            text = (
                f"The variables are back in a fresh kernel, but as {self.cell[:200]} left them. "
                "Run the cells since then again."
            )
        if self.lost:
            text += f" Lost: {clip(', '.join(self.lost), NAMES_CHARACTERS)}."
        if self.over_limit:
            text += " Some were past --variables-size-limit or --variables-timeout."
        return text


class Kernel:
    def __init__(self, jail: RunningJail, variables: Path) -> None:
        """Starts the kernel. The first cell loads what is saved in the `variables` folder."""
        self._jail = jail
        self._variables = variables
        self._turn = asyncio.Lock()
        self._closing = asyncio.Event()
        self._start()

    async def run(self, source: str, name: str, execution: Execution) -> CellOutput:
        if not await self._take_turn(execution.stop):
            return never_started().as_cell(execution.output)
        try:
            return await self._run(source, name, execution)
        finally:
            self._turn.release()

    def begin_closing(self) -> None:
        """Keeps a fresh kernel from being started when this one ends."""
        self._closing.set()

    async def exit(self, *, save: bool) -> None:
        """Ends the kernel as a script ends, after its cells, so that open files are flushed.

        With `save`, this also waits until the variables are on disk.
        """
        async with self._turn:
            if self._has_variables and not self._process.ended:
                execution = Execution(Broker(""), EXIT_TIMEOUT_SECONDS)
                await self._process.run({"action": "exit", "save": save}, execution)
            if save:
                await self._process.wait_for_snapshot(self._jail.settings.variables_timeout)

    def close(self) -> None:
        self._process.close()

    async def _run(self, source: str, name: str, execution: Execution) -> CellOutput:
        notice, before = None, None
        if ended := self._process.ended:
            notice = self._process.explain(ended) if self._has_variables else None
            await self._replace()
        if not self._has_variables and (before := await self._load(execution.broker)):
            notice = " ".join(filter(None, [notice, before.describe("the last kernel")]))
        if self._closing.is_set():
            return never_started().as_cell(execution.output)
        order = {"action": "cell", "source": source, "name": name}
        outcome = await self._process.run(order, execution, interruptible=True)
        after = None
        if outcome.exit and not self._closing.is_set():
            await self._replace()
            with suppress(Unavailable):  # The cell has run, so it must get its result.
                after = await self._load(execution.broker)
            reason = outcome.reason or f"The kernel exited with code {outcome.exit_code}."
            outcome.reason = f"{reason} {after.describe('before this cell')}" if after else reason
        result = outcome.as_cell(execution.output)
        if not (notice or outcome.exit):
            return result
        restored = bool(outcome.exit and self._has_variables and (not after or after.restored))
        lost = [name for report in (before, after) if report for name in report.lost]
        notice = " ".join(filter(None, [notice, result.notice])) or None
        return result.model_copy(update={"restored": restored, "lost": lost, "notice": notice})

    def _start(self) -> None:
        settings = self._jail.settings
        limits = {
            "size_limit": settings.variables_size_limit,
            "timeout": settings.variables_timeout,
        }
        order = {"entry": "kernel", "variables": {"folder": str(self._variables), **limits}}
        with tempfile.TemporaryFile(dir=self._jail.scratch.root) as file:
            file.truncate(status.SIZE)
            self._process = GuestProcess(self._jail, order, extra=[os.dup(file.fileno())])
        self._has_variables = False

    async def _replace(self) -> None:
        """Starts a fresh kernel, and waits until the last one's snapshot has been written."""
        last = self._process
        self._start()
        await last.wait_for_snapshot(self._jail.settings.variables_timeout)
        last.close()

    async def _load(self, broker: Broker) -> RestoreReport | None:
        """Loads the saved variables into the kernel. Returns None if there were none."""
        for attempt in range(LOAD_ATTEMPTS + 1):
            if self._closing.is_set():
                return None
            order = {
                "action": "restore",
                "is_retry": attempt > 0,
                "give_up": attempt == LOAD_ATTEMPTS,
            }
            timeout = self._jail.settings.variables_timeout
            outcome = await self._process.run(order, Execution(broker, timeout, stop=self._closing))
            if outcome.done and not outcome.exit:
                self._has_variables = True
                try:
                    return outcome.done.result and RestoreReport.model_validate(outcome.done.result)
                except ValidationError:
                    return RestoreReport()
            if not self._closing.is_set():
                await self._replace()
        raise Unavailable(f"The kernel could not start. {outcome.reason or ''}")

    async def _take_turn(self, stop: asyncio.Event) -> bool:
        """Waits for the earlier cells. Returns False if this cell was stopped meanwhile."""
        if not self._turn.locked():
            return await self._turn.acquire()
        turn, stopping = asyncio.create_task(self._turn.acquire()), asyncio.create_task(stop.wait())
        await asyncio.wait([turn, stopping], return_when="FIRST_COMPLETED")
        stopping.cancel()
        return not turn.cancel()
