"""Work that outlasts the request that started it: an MCP task, or a cell run from the page."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from runwright.errors import LimitExceeded, RunwrightError

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Background:
    """Holds that work for one process, so that it has one limit and ends in one place."""

    def __init__(self, limit_per_user: int) -> None:
        self._limit = limit_per_user
        self._owners: dict[asyncio.Task[Any], str | None] = {}

    def start(self, work: Coroutine[Any, Any, T], user: str | None = None) -> asyncio.Task[T]:
        """With a `user`, the work counts towards their limit."""
        if user and sum(owner == user for owner in self._owners.values()) >= self._limit:
            work.close()
            raise LimitExceeded(
                f"You have {self._limit} tasks working (--max-tasks-per-user). "
                "Wait for or cancel one."
            )
        task = asyncio.create_task(work)
        self._owners[task] = user
        task.add_done_callback(self._on_done)
        return task

    async def drain(self, timeout: float | None) -> None:
        if self._owners:
            await asyncio.wait(self._owners, timeout=timeout)

    async def aclose(self) -> None:
        for task in self._owners:
            if not task.cancelling():
                task.cancel()
        await self.drain(None)

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        user = self._owners.pop(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RunwrightError):
            logger.error("Background work failed", exc_info=error, extra={"user": user})
