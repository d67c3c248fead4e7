"""Keeps a task's notebook up to date, without making the task wait for it."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import Self

from runwright.errors import RunwrightError
from runwright.notebooks.model import NewCell
from runwright.notebooks.service import Notebooks
from runwright.planner.cells import opening_cells, step_cells
from runwright.planner.records import Step
from runwright.planner.samples import one_line
from runwright.runs.records import Run
from runwright.settings import Settings

WRITE_DELAY_SECONDS = 0.5
TITLE_WIDTH = 100

logger = logging.getLogger(__name__)


class TaskNotebook:
    """Cells have fixed ids, so a resumed task adds only those that are missing."""

    def __init__(
        self, settings: Settings, notebooks: Notebooks, run: Run, steps: Sequence[Step]
    ) -> None:
        self.id = f"task-{run.id}"
        self.closing_cells: list[NewCell] = []
        self._settings = settings
        self._notebooks = notebooks
        self._run = run
        self._steps = steps
        self._steps_written: int | None = None
        self._closing = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._writer = asyncio.create_task(self._keep_writing())
        return self

    async def __aexit__(self, *_exception: object) -> None:
        self._closing.set()
        await asyncio.shield(self._writer)

    async def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), WRITE_DELAY_SECONDS)
            is_last = self._closing.is_set()
            try:
                await self._write(is_last)
            except RunwrightError as error:  # It is full, or the user has deleted it.
                if is_last:
                    logger.warning("notebook incomplete: %s", error, extra=self._run.log_fields)

    async def _write(self, is_last: bool) -> None:
        run, settings, is_new = self._run, self._settings, self._steps_written is None
        finished = [step for step in self._steps if step.is_finished]
        cells = opening_cells(run, settings.plan_packages) if is_new else []
        for step in finished[self._steps_written :]:
            cells += step_cells(step, settings.source_limit)
        cells += self.closing_cells if is_last else []
        if is_new:
            title = one_line(run.task, TITLE_WIDTH) or "Task"
            first, cells = (cells, []) if run.attempt == 1 else ([], cells)
            await self._notebooks.create(
                run.user, title, "python", cells=first, notebook_id=self.id
            )
        for cell in cells:
            await self._notebooks.add_cell(run.user, self.id, cell)
        self._steps_written = len(finished)
