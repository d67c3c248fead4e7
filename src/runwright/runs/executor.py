"""Carries out the runs that this process holds, each as one task."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from runwright.errors import DatabaseDown, RunwrightError, Unavailable
from runwright.models.chat import BudgetExceeded
from runwright.runs import lifecycle, nodes
from runwright.runs.context import NeedsAnswer
from runwright.runs.records import Outcome, Run
from runwright.settings import Settings
from runwright.store.database import Database

PAUSE_AFTER_FAULT_SECONDS = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Held:
    run: Run
    task: asyncio.Task[None]
    from_queue: bool
    """Only these count against MAX_PARALLEL_RUNS."""


class Executor:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        work: Callable[[Run], Awaitable[Outcome]],
    ) -> None:
        self.held: dict[str, Held] = {}
        self.finishing: set[str] = set()
        """Held runs whose work is done. They are ending by themselves."""
        self.changed = asyncio.Event()
        """Set when a run ends here."""
        self._settings = settings
        self._db = db
        self._work = work
        self._endings: weakref.WeakValueDictionary[str, asyncio.Event] = (
            weakref.WeakValueDictionary()
        )

    @property
    def free_slots(self) -> int:
        return self._settings.max_parallel_runs - sum(h.from_queue for h in self.held.values())

    def begin(self, run: Run, *, from_queue: bool) -> None:
        # An empty context, or DBOS would take a run that a step starts for part of that step.
        task = asyncio.create_task(self._carry_out(run), context=contextvars.Context())
        self.held[run.id] = Held(run, task, from_queue)

        def ended(_task: object) -> None:
            del self.held[run.id]
            self.finishing.discard(run.id)
            self.changed.set()
            if ending := self._endings.pop(run.id, None):
                ending.set()

        task.add_done_callback(ended)

    async def wait_for_end(self, run_id: str, poll_seconds: float) -> None:
        """Until the run ends in this process; if it isn't here, no longer than `poll_seconds`."""
        ending = self._endings.setdefault(run_id, asyncio.Event())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if run_id in self.held else poll_seconds):
                await ending.wait()

    def abort(self, run_id: str) -> None:
        """Stops the work on a run and on those below it, with their calls in flight."""
        for held in self.held.values():
            if run_id in (held.run.id, *held.run.ancestors) and not held.task.cancelling():
                held.task.cancel()

    async def aclose(self) -> None:
        """Hands unfinished runs back to the queue."""
        unfinished = list(self.held.values())
        for held in unfinished:
            self.abort(held.run.id)
        await asyncio.gather(*(held.task for held in unfinished), return_exceptions=True)
        with contextlib.suppress(Unavailable):  # Then the others release them, seeing us gone.
            for held in unfinished:
                await self._db.write(lifecycle.release, held.run)

    async def _carry_out(self, run: Run) -> None:
        logger.info("run started", extra={**run.log_fields, "attempt": run.attempt})
        try:
            await self._attempt(run)
        except NeedsAnswer as need:
            await self._db.retrying(self._db.write)(
                nodes.await_answer, run, need.name, need.question
            )
        except lifecycle.Superseded:
            logger.info("run taken away", extra=run.log_fields)
        except Exception as error:
            # The dispatcher finds a run that is ours but has no task, and queues it again.
            unexpected = not isinstance(error, Unavailable)
            logger.warning("run interrupted: %s", error, extra=run.log_fields, exc_info=unexpected)
            await asyncio.sleep(PAUSE_AFTER_FAULT_SECONDS)

    async def _attempt(self, run: Run) -> None:
        outcome = await self._outcome(run)
        self.finishing.add(run.id)
        await self._db.retrying(self._db.write)(lifecycle.finish, run, outcome)
        for held in list(self.held.values()):
            if run.id in held.run.ancestors:
                self.abort(held.run.id)
        logger.info("run finished", extra={**run.log_fields, "status": outcome.status})

    async def _outcome(self, run: Run) -> Outcome:
        timeout = asyncio.timeout(run.seconds_left)
        try:
            async with timeout:
                return await self._work(run)
        except Exception as raised:
            error = _first_cause(raised)
        if isinstance(error, lifecycle.Superseded | DatabaseDown | NeedsAnswer):
            raise error
        if timeout.expired():
            message = "The run timed out. Give it less to do, or raise RUN_TIMEOUT_SECONDS."
            return Outcome("failed", error=message, error_code="timeout")
        if isinstance(error, BudgetExceeded):
            return Outcome("canceled", error=str(error), error_code="budget_exceeded")
        if isinstance(error, RunwrightError):
            return Outcome("failed", error=str(error), error_code="failed")
        logger.error("run crashed", extra=run.log_fields, exc_info=error)
        message = f"An error in runwright ({type(error).__name__}). Its log has the details."
        return Outcome("failed", error=message, error_code="internal_error")


def _first_cause(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error
