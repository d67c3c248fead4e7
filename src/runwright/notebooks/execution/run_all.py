"""Runs all of a notebook's code cells in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runwright.errors import DatabaseDown, NotFound
from runwright.notebooks import storage
from runwright.notebooks.checks import check_background
from runwright.notebooks.execution import state
from runwright.notebooks.execution.requests import RUN_ALL_CELL, Caller
from runwright.notebooks.execution.services import Services
from runwright.notebooks.execution.session import CellOperation, NotebookSession, stopped
from runwright.notebooks.model import DEPENDENCY_FILES, SKIP_TAG, Cell, CellOutput, language_of
from runwright.notebooks.parameters import inputs_by_cell
from runwright.notebooks.storage import ids_in_order
from runwright.operations.active import CutShort


@dataclass(frozen=True)
class RunAll:
    """One run of all cells. `Notebooks.execute_all` explains its fields."""

    services: Services
    session: NotebookSession
    allow_errors: bool
    timeout: float | None
    background: Collection[str]
    on_start: Callable[[Cell, int, int], object] | None
    caller: Caller | None

    async def outputs(
        self, restart: bool, parameters: Mapping[str, Any]
    ) -> AsyncIterator[tuple[Cell, CellOutput]]:
        session, settings, timeout = self.session, self.services.settings, self.timeout
        # This comes before a restart, so that a refused call changes nothing.
        self.services.sandbox.check_timeout(timeout)
        every = await self.services.db.read(storage.read_cells, session.user, session.id)
        code = [cell for cell in every if cell.filename and cell.filename not in DEPENDENCY_FILES]
        code = [cell for cell in code if SKIP_TAG not in cell.tags]
        check_background(self.background, code)
        inputs = inputs_by_cell(code, parameters)
        if restart:
            await session.ask("restart", self.caller)
        servers: list[tuple[Cell, CellOperation]] = []
        queued = deque(session.queue_cells([cell.id for cell in code]))
        try:
            for done, cell in enumerate(code):
                if self.on_start:
                    self.on_start(cell, done, len(code))
                is_server = cell.filename in self.background
                if is_server:  # An install must not use up the cell's head start.
                    await session.ask(
                        "install", packages=[], language=language_of(str(cell.filename))
                    )
                await self.services.operations.refresh(queued[0])
                given = (settings.max_cell_timeout, None) if is_server else (timeout, self.caller)
                operation = session.start_cell(queued.popleft(), *given, inputs.get(cell.id))
                if is_server:
                    servers.append((cell, operation))
                    await asyncio.wait([operation.task], timeout=settings.background_wait)
                    if not operation.has_ended:
                        continue
                    servers.pop()
                if output := await self._output_unless_deleted(operation):
                    yield cell, output
                    has_exited = output.exited and output.success
                    if has_exited or (cell.failed(output) and not self.allow_errors):
                        break
        finally:
            await self._end(queued, [operation for _, operation in servers])
        for cell, operation in servers:
            output = await operation.result()  # A server that had to be stopped has not failed.
            yield cell, output.model_copy(update={"exit_code": 0}) if output.stopped else output

    async def _output_unless_deleted(self, operation: CellOperation) -> CellOutput | None:
        """Wait for a cell. It may have been stopped or deleted by now."""
        try:
            return await operation.result()
        except CutShort:
            return stopped()
        except NotFound:
            if operation.part in await self.services.db.read(ids_in_order, str(operation.subject)):
                raise
            return None

    async def _end(self, skipped: Sequence[CellOperation], servers: list[CellOperation]) -> None:
        session = self.session
        await self.services.operations.discard(*skipped)
        with contextlib.suppress(DatabaseDown, NotFound):
            if cell_ids := [str(operation.part) for operation in skipped]:
                await self.services.db.write(state.mark_skipped, session.user, session.id, cell_ids)
        try:
            for operation in servers:
                await session.ask("stop", cell_id=operation.part)
                await operation.result()
        finally:
            for operation in servers:
                operation.cancel()


async def withdraw_queued(
    services: Services, user: str, notebook_id: str, cell_id: str | None
) -> None:
    """Cancel one queued cell or all. The kernel owner knows of them only in their turn."""
    running, unfinished = await services.db.read(state.work_in_progress, user, notebook_id)
    queued = [each for each in unfinished if each.kind == RUN_ALL_CELL and each.state == "queued"]
    wanted = [each for each in queued if cell_id in (None, each.part)]
    await services.operations.cancel(*(each for each in wanted if each.part not in running))
