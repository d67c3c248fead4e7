"""Claims runs for this process, and carries out each attempt as one task."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from runwright.errors import DatabaseDown, RunwrightError, Unavailable
from runwright.gate.replay import Diverged
from runwright.models.chat import BudgetExceeded
from runwright.runs import lifecycle, nodes, waiting
from runwright.runs.context import NeedsAnswer, RunContext, RunKind
from runwright.runs.engine.queue import RunQueue
from runwright.runs.engine.routing import Router
from runwright.runs.records import Outcome, Run
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.work import Slots, Work

T = TypeVar("T")

PAUSE_AFTER_FAULT_SECONDS = 1
PAUSE_AFTER_REFUSAL_SECONDS = 2

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Attempt:
    run: Run
    work: asyncio.Task[Outcome]
    waits: waiting.AttemptWaits


class Executor:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        presence: Presence,
        queue: RunQueue,
        router: Router,
        kind_of: Callable[[Run], RunKind],
        context_for: Callable[[Run], Awaitable[RunContext]],
        on_end: Callable[[Run], Awaitable[None]],
        on_stranded: Callable[[Run], None],
    ) -> None:
        self.attempts: set[Attempt] = set()
        self._asked_again: dict[str, bool] = {}  # By the runs that `take` is at work on.
        self._settings = settings
        self._db = db
        self._write = db.retrying(db.write)
        self._presence = presence
        self._queue = queue
        self._router = router
        self._kind_of = kind_of
        self._context_for = context_for
        self._on_end = on_end
        self._on_stranded = on_stranded
        self._slots = Slots(settings.max_parallel_runs, settings.max_parallel_runs)
        self._tasks: dict[asyncio.Task[Any], str] = {}
        self._draining = False

    @property
    def busy(self) -> set[str]:
        """The runs that a task here is working on, from before their claim to their last write."""
        return set(self._tasks.values())

    async def start_new(self, run: Run, label: str | None) -> None:
        """Stores a run as ours and begins it, with no slot. One that is stored is left alone."""
        ours = {"status": "running", "executor": await self._presence.announce(), "attempt": 1}
        run = run.model_copy(update=ours)
        # Whoever owns the run waits with it.
        work = Work(f"run:{run.id}", is_root=run.resumable and not run.ancestors, rights=run.rights)

        async def store() -> None:
            if await self._write(lifecycle.insert_run, run, label):
                self._spawn(run.id, self._carry_out(run, work))

        await self._spawn(run.id, store())

    async def serve_dequeued(self, run_id: str) -> None:
        """Returns once the run needs this entry of the queue no more."""
        while True:
            try:
                await asyncio.shield(self._spawn(run_id, self._serve(run_id)))
                return
            except Exception as error:
                _log_fault("Can't take a run", error, {"run_id": run_id})
                await asyncio.sleep(PAUSE_AFTER_FAULT_SECONDS)

    def take(self, run_id: str) -> None:
        """Serves a queued run without DBOS, unless another process is quicker or better for it."""

        async def take() -> None:
            while self._asked_again[run_id] and not self._draining:
                self._asked_again[run_id] = False
                try:
                    if not await self._serve(run_id, is_dequeued=False):
                        await asyncio.sleep(PAUSE_AFTER_REFUSAL_SECONDS)
                except Exception as error:
                    _log_fault("Can't take a run", error, {"run_id": run_id})
            del self._asked_again[run_id]

        if run_id not in self._asked_again:
            self._spawn(run_id, take())
        self._asked_again[run_id] = True

    def abort(self, run_id: str) -> None:
        """Stops the work on a run and on those below it, with their calls in flight."""
        for attempt in self.attempts:
            if run_id in (attempt.run.id, *attempt.run.ancestors):
                self.stop(attempt)

    def stop(self, attempt: Attempt) -> None:
        if not attempt.work.cancelling():
            attempt.work.cancel()

    async def drain(self, timeout: float) -> None:
        self._draining = True
        for attempt in self.attempts:
            attempt.waits.changed.set()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def aclose(self) -> None:
        """Hands unfinished runs back to the queue."""
        self._draining = True
        unfinished = [attempt for attempt in self.attempts if not attempt.work.done()]
        for attempt in unfinished:
            self.stop(attempt)
        for task in self._tasks:
            task.cancel()
        work = [attempt.work for attempt in unfinished]
        await asyncio.gather(*work, *self._tasks, return_exceptions=True)
        with contextlib.suppress(Unavailable):  # Then the others release them, seeing us gone.
            for attempt in unfinished:
                await self._queue.write(lifecycle.release, attempt.run.id, attempt.run.attempt)

    def _spawn(self, run_id: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # An empty context, since a run is no part of the request that happened to start it.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks[task] = run_id
        task.add_done_callback(self._tasks.pop)
        return task

    async def _serve(self, run_id: str, *, is_dequeued: bool = True) -> bool:
        """Makes an attempt at the run if it is queued. False if it is left to another process."""
        run = await self._db.retrying(self._db.read)(lifecycle.load, run_id)
        if run is None or run.status != "queued":
            return True
        limit, router = self._settings.max_run_attempts, self._router
        if run.attempt >= limit and await self._write(lifecycle.give_up_at_limit, run, limit):
            return True
        is_ours = run.queue == router.own.queue or bool(run.ancestors)
        if not (is_ours or router.should_adopt(await router.live(), run)):
            return False
        if reason := await self._obstacle(run):
            is_noted = run.queue is None and run.waiting_for is not None
            if not is_noted and await self._write(lifecycle.strand, run, reason):
                logger.warning("Run %s can't start. %s", run.id, reason, extra=run.log_fields)
                self._on_stranded(run)
            return False
        work = Work(f"run:{run.id}", is_root=True, rights=lifecycle.rights_of(run, router.rights))
        with contextlib.ExitStack() as slot:
            if not run.ancestors:  # A child needs none: its parent holds one, and waits for it.
                slot.callback(await self._slots.acquire(work))
            if self._draining:
                await self._write(lifecycle.change, run, queue=None)  # So that another adopts it.
                return False
            taker = (await self._presence.announce(), router.own.queue, router.rights)
            if claimed := await self._write(lifecycle.claim, run, *taker):
                if not is_dequeued:
                    await self._queue.withdraw(run)
                await self._hold_slot(claimed, work, slot.pop_all())
        return True

    async def _obstacle(self, run: Run) -> str | None:
        """Why this process can't do the run, with the fix."""
        if run.rights and run.rights.unmet_by(self._router.rights, run.needs):
            return self._router.explain_no_process(run.rights, run.needs)
        try:
            await self._kind_of(run).check_means(run)
        except RunwrightError as error:
            return f"The last process to try could not serve this run. {error}"
        return None

    async def _hold_slot(self, run: Run, work: Work, slot: contextlib.ExitStack) -> None:
        """Returns when the attempt ends, or goes on without a slot, which frees DBOS's too."""
        is_free = asyncio.Event()

        def ended(_task: object) -> None:
            slot.close()
            is_free.set()

        def check() -> None:
            if not run.ancestors and not self._slots.is_held_by(work):
                is_free.set()

        work.listeners.append(check)
        self._spawn(run.id, self._carry_out(run, work)).add_done_callback(ended)
        await is_free.wait()

    async def _carry_out(self, run: Run, work: Work) -> None:
        def hold() -> float:
            has_slot = self._slots.is_held_by(work)
            return 0 if has_slot or self._draining else self._settings.approval_hold

        logger.info("run started", extra={**run.log_fields, "attempt": run.attempt})
        waits = waiting.AttemptWaits(run, work, self._write)
        attempt = Attempt(run, asyncio.create_task(self._outcome(run, work)), waits)
        self.attempts.add(attempt)
        try:
            if await waits.outlast(attempt.work, hold):
                await self._put_aside(attempt, work)
            elif not attempt.work.cancelled():
                await self._record_ending(attempt)
        except lifecycle.Superseded:
            logger.info("run taken away", extra=run.log_fields)
        except Exception as error:
            # The monitor finds a run that is ours but has no task, and queues it again.
            _log_fault("run interrupted", error, run.log_fields)
            await asyncio.sleep(PAUSE_AFTER_FAULT_SECONDS)
        finally:
            self.stop(attempt)
            self.attempts.discard(attempt)

    async def _put_aside(self, attempt: Attempt, work: Work) -> None:
        self.stop(attempt)
        work.end()
        await asyncio.wait([attempt.work])
        write = self._db.retrying(self._queue.write)
        await write(waiting.put_aside, attempt.run, attempt.waits.take_waited())

    async def _record_ending(self, attempt: Attempt) -> None:
        run = attempt.run
        try:
            outcome = attempt.work.result()
        except NeedsAnswer as need:
            write = self._db.retrying(self._queue.write)
            await write(nodes.await_answer, run, need.name, need.question)
            return
        await self._write(lifecycle.finish, run, outcome)
        self.abort(run.id)
        logger.info("run finished", extra={**run.log_fields, "status": outcome.status})
        await self._on_end(run)

    async def _outcome(self, run: Run, work: Work) -> Outcome:
        try:
            async with work.timeout(run.seconds_left) as timeout:
                return await self._kind_of(run).execute(await self._context_for(run))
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
            code = "diverged" if isinstance(error, Diverged) else "failed"
            return Outcome("failed", error=str(error), error_code=code)
        logger.error("run crashed", extra=run.log_fields, exc_info=error)
        message = f"An error in runwright ({type(error).__name__}). Its log has the details."
        return Outcome("failed", error=message, error_code="internal_error")


def _first_cause(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _log_fault(what: str, error: Exception, fields: dict[str, str]) -> None:
    unexpected = not isinstance(error, Unavailable)
    logger.warning("%s: %s", what, error, extra=fields, exc_info=unexpected)
