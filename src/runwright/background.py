"""Work that outlasts the request that started it: an MCP task, or a cell run from the page."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from runwright.errors import LimitExceeded, RunwrightError

T = TypeVar("T")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    user: str
    task: asyncio.Task[Any]


class Background:
    """Holds that work for one process, so that it has one limit and ends in one place."""

    def __init__(self, limit_per_user: int) -> None:
        self.messages: dict[str, str] = {}
        """How each piece of work is going, by its id."""
        self._limit = limit_per_user
        self._entries: dict[str, Entry] = {}

    def __contains__(self, work_id: str) -> bool:
        return work_id in self._entries

    @property
    def count(self) -> int:
        return len(self._entries)

    def start(self, user: str, work: Coroutine[Any, Any, T], work_id: str = "") -> asyncio.Task[T]:
        if sum(entry.user == user for entry in self._entries.values()) >= self._limit:
            work.close()
            raise LimitExceeded(
                f"You have {self._limit} tasks working (--max-tasks-per-user). "
                "Wait for or cancel one."
            )
        task = asyncio.create_task(work)
        work_id = work_id or task.get_name()
        self._entries[work_id] = Entry(user, task)
        task.add_done_callback(lambda _: self._on_done(work_id))
        return task

    async def run(self, user: str, work: Coroutine[Any, Any, T], wait: float) -> asyncio.Task[T]:
        """Start work, and wait that long for it. Only a cancellation until then ends it."""
        task = self.start(user, work)
        try:
            await asyncio.wait([task], timeout=wait)
        except asyncio.CancelledError:
            task.cancel()
            raise
        return task

    def cancel(self, work_id: str) -> None:
        if (entry := self._entries.get(work_id)) and not entry.task.cancelling():
            entry.task.cancel()

    async def drain(self, timeout: float | None) -> None:
        if self._entries:
            await asyncio.wait([entry.task for entry in self._entries.values()], timeout=timeout)

    async def aclose(self) -> None:
        for work_id in self._entries:
            self.cancel(work_id)
        await self.drain(None)

    def _on_done(self, work_id: str) -> None:
        self.messages.pop(work_id, None)
        entry = self._entries.pop(work_id)
        error = None if entry.task.cancelled() else entry.task.exception()
        if error and not isinstance(error, RunwrightError):
            logger.error("Background work failed", exc_info=error, extra={"user": entry.user})
