"""Stores one run of a cell: its output so far while it runs, and all of it at the end."""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from runwright.errors import DatabaseDown
from runwright.notebooks.execution import state
from runwright.notebooks.execution.requests import KernelRequest
from runwright.notebooks.execution.services import Services
from runwright.notebooks.model import CellOutput, Display
from runwright.notebooks.outputs import output_so_far
from runwright.operations.active import ActiveOperation
from runwright.sandbox.output import Output

# A cell that ends sooner than this is stored once, when it has ended.
PUBLISH_SECONDS = 0.2
# For how long a result waits for the database. Later, its caller might give up and run it again.
STORE_SECONDS = 10
NOT_STORED = "The cell ran, but its output wasn't stored: {}."


class OutputWriter:
    def __init__(
        self,
        services: Services,
        operation: ActiveOperation[Any],
        request: KernelRequest,
        target: state.CellTarget,
        live: Output,
    ) -> None:
        self.operation = operation
        self.cell_id = request.cell_id
        self.done: asyncio.Future[None] = asyncio.Future()
        """Is resolved when nothing more will be written."""
        self._services = services
        self._db = services.db
        self._notebook_id = request.notebook_id
        self._target = target
        self._live = live
        self._store = partial(
            state.store_output,
            settings=services.settings,
            process=services.presence.id,
            request=request,
        )
        self._started = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._publishing: asyncio.Task[None] | None = None
        self._published: int | None = None
        """The revision of the live output that was stored last."""
        self._earlier: CellOutput | None = None

    def begin(self) -> None:
        """Note that the cell's turn has come. If it lasts, its output is stored as it grows."""
        self._started = time.monotonic()
        self._publish_in(PUBLISH_SECONDS)

    async def finish(self, output: CellOutput, updates: Mapping[str, list[Display]]) -> CellOutput:
        """Store the output, and the cell's `updates` to other cells' displays.

        Gives the output, with a notice if that has not worked in time.
        """
        writing = await self._write_last(
            output=output,
            in_kernel=str(self._target.filename).endswith(".py"),
            counts=bool(self._target.content.strip()),  # Jupyter doesn't count a blank cell.
            updates=updates,
        )
        try:
            if not writing.done():
                problem = "the database doesn't answer"
            elif writing.result():
                return output
            else:
                problem = "the notebook was deleted, or another process took it over"
        except DatabaseDown as error:
            problem = str(error).partition(". Check")[0]
        return output.with_notice(NOT_STORED.format(problem))

    async def undo(self) -> None:
        """Put the earlier output back, since a cell that is refused changes nothing."""
        await self._write_last()

    async def _write_last(self, **change: Any) -> asyncio.Task[bool]:
        async def write() -> bool:
            if self._publishing:
                await asyncio.wait([self._publishing])
            was_slow = self._published is not None
            if not change and not was_slow:
                return True
            earlier = self._earlier if self._earlier and self._earlier.state != "running" else None
            values = {"output": earlier, "was_slow": was_slow} | change
            return await self._db.retrying(self._db.write)(self._store, **values)

        if self._timer:
            self._timer.cancel()
        self._timer = None
        writing = self._services.tasks.start(write())
        writing.add_done_callback(lambda _: self.done.set_result(None))
        await asyncio.wait([writing], timeout=STORE_SECONDS)
        return writing

    def _publish_in(self, seconds: float) -> None:
        def start() -> None:
            self._publishing = self._services.tasks.start(self._publish())

        self._timer = asyncio.get_running_loop().call_later(seconds, start)

    async def _publish(self) -> None:
        woke, revision = time.monotonic(), self._live.revision
        if revision != self._published:
            so_far = output_so_far(self._live, self._target.version, (woke - self._started) * 1000)
            with contextlib.suppress(DatabaseDown):
                if self._published is None:
                    ids = (self._notebook_id, self.cell_id)
                    self._earlier = await self._db.read(state.read_output, *ids)
                if not await self._db.write(self._store, output=so_far):
                    self.operation.cancel()
                self._published = revision
                await self._services.operations.set_running(self.operation)
        if self._timer:  # A large output is stored less often.
            self._publish_in(max(PUBLISH_SECONDS, 10 * (time.monotonic() - woke)))
