"""Cells that go on, as a server does, while the later cells of their notebook run."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from typing import TYPE_CHECKING

from runwright.errors import InvalidInput
from runwright.notebooks.filenames import language_of
from runwright.notebooks.model import Cell, CellOutput
from runwright.settings import Settings

if TYPE_CHECKING:
    from runwright.notebooks.service import Notebooks


def check_background(filenames: Collection[str], code: list[Cell]) -> None:
    """A Python cell would hold its kernel, and with it the cells after it."""
    able = [cell.filename for cell in code if cell.filename and not cell.filename.endswith(".py")]
    for filename in filenames:
        if filename not in able:
            raise InvalidInput(
                f"{filename[:80]!r} can't run in the background. Name one of the notebook's "
                f"TypeScript and JavaScript cells: {', '.join(able[:20]) or 'it has none'}."
            )


class Background:
    def __init__(
        self, settings: Settings, notebooks: Notebooks, user: str, notebook_id: str
    ) -> None:
        self._settings = settings
        self._notebooks = notebooks
        self._ids = (user, notebook_id)
        self._running: list[tuple[Cell, asyncio.Task[CellOutput]]] = []

    async def start(self, cell: Cell) -> CellOutput | None:
        """Gives the output if the cell ends within its head start."""
        # An install must not use up the head start.
        await self._notebooks.install(*self._ids, [], language_of(str(cell.filename)))
        task = asyncio.create_task(
            self._notebooks.execute(*self._ids, cell.id, self._settings.max_cell_timeout)
        )
        self._running.append((cell, task))
        await asyncio.wait([task], timeout=self._settings.background_wait)
        return await self._running.pop()[1] if task.done() else None

    async def stop(self) -> list[tuple[Cell, CellOutput]]:
        """A cell that was still running has not failed."""
        ended = []
        for cell, task in self._running:
            await self._notebooks.stop(*self._ids, cell.id)
            output = await task
            ended.append(
                (cell, output.model_copy(update={"exit_code": 0}) if output.stopped else output)
            )
        return ended
