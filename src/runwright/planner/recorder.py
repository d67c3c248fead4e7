"""Decides when a step is stored.

Always when it ends, so before the model is asked again. As running, only if it is about to call a
tool or is taking a while: most steps then cost one transaction.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from runwright.planner import storage
from runwright.planner.records import Step
from runwright.runs.records import Run
from runwright.store.database import Database
from runwright.store.patience import write_patiently
from runwright.store.schema import now

QUICK_STEP_SECONDS = 0.05


class Recorder:
    def __init__(self, db: Database, run: Run, steps: Sequence[Step]) -> None:
        self._db = db
        self._run = run
        self._steps = steps
        self._position = 0
        self._started_at = now()
        self._storing_start: asyncio.Task[None] | None = None

    async def record(self, position: int, take: Callable[[Step], Awaitable[Any]]) -> None:
        """`take` finishes the step, and gives its whole result."""
        step = self._steps[position]
        step.status = "running"
        self._position, self._started_at, self._storing_start = position, now(), None
        timer = asyncio.get_running_loop().call_later(QUICK_STEP_SECONDS, self.store_start)
        try:
            whole = await take(step)
        finally:
            timer.cancel()
            if self._storing_start:
                await asyncio.gather(self._storing_start, return_exceptions=True)
        await self._store(whole)

    def store_start(self) -> asyncio.Task[None]:
        """Stores the current step as running, once."""
        self._storing_start = self._storing_start or asyncio.create_task(self._store(None))
        return self._storing_start

    def _store(self, whole: Any) -> Coroutine[Any, Any, None]:
        # The rest of the reply goes with it, so that the model is never asked for it twice.
        step, *rest = self._steps[self._position :]
        earlier = self._steps[self._position - 1].id if self._position else None
        place = storage.Place(self._position, earlier, self._started_at)
        copies = [step.model_copy(), *rest]  # The step goes on changing while this is written.
        return write_patiently(self._db, storage.put_step, self._run, copies, place, whole)
