"""Work that outlasts its request: a browser has six connections, and a proxy little patience."""

import asyncio
import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any

from runwright.errors import RunwrightError

WAIT_SECONDS = 0.25

logger = logging.getLogger(__name__)


class Background:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[object]] = set()
        self._problems: dict[tuple[str, str], str] = {}

    async def start(self, user: str, notebook_id: str, work: Coroutine[Any, Any, object]) -> bool:
        """Whether it ended at once. If so, its error is raised; a later one is kept."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        await asyncio.wait([task], timeout=WAIT_SECONDS)
        if task.done():
            task.result()
        else:
            task.add_done_callback(partial(self._keep_problem, user, notebook_id))
        return task.done()

    def take_problem(self, user: str, notebook_id: str) -> str | None:
        return self._problems.pop((user, notebook_id), None)

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _keep_problem(self, user: str, notebook_id: str, task: asyncio.Task[object]) -> None:
        if task.cancelled() or (error := task.exception()) is None:
            return
        if isinstance(error, RunwrightError):
            self._problems[user, notebook_id] = str(error)
        else:
            logger.error("A cell could not be run", exc_info=error, extra={"user": user})
            self._problems[user, notebook_id] = "The cell could not be run. See the server's log."
