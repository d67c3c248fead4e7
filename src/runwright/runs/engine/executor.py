"""Claims runs for this process, and executes each attempt as one asyncio task."""

import asyncio
import contextlib
import contextvars
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from runwright import tracing
from runwright.errors import DatabaseDown, RunwrightError, Unavailable, first_cause
from runwright.models.chat import BudgetExceeded
from runwright.runs import lifecycle, waiting
from runwright.runs.context import RunContext, RunKind
from runwright.runs.engine.queue import RunQueue
from runwright.runs.engine.routing import RunRouter
from runwright.runs.records import Outcome, Run
from runwright.settings.runs import RunSettings
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.work import Slots, WorkContext

T = TypeVar("T")

PAUSE_AFTER_FAULT_SECONDS = 1
PAUSE_AFTER_REFUSAL_SECONDS = 2
ENDING_SECONDS = 2
"""How long a process that closes waits for its ended runs to be stored and counted."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class RunAttempt:
    run: Run
    task: asyncio.Task[Outcome]
    waits: waiting.AttemptWaits


class Executor:
    def __init__(
        self,
        settings: RunSettings,
        db: Database,
        presence: Presence,
        queue: RunQueue,
        router: RunRouter,
        kind_of: Callable[[Run], RunKind],
        context_for: Callable[[Run], Awaitable[RunContext]],
        on_end: Callable[[Run], Awaitable[None]],
        on_stranded: Callable[[Run], None],
    ) -> None:
        self.attempts: set[RunAttempt] = set()
        self._asked_again: dict[str, bool] = {}
        """For each run that `take` is working on, whether it must try the run once more."""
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
        self._slots = Slots(settings.max_parallel_runs, settings.max_waiting_runs)
        self._tasks: dict[asyncio.Task[Any], str] = {}
        self._kept_slots = 0
        self._draining = False

    @property
    def busy(self) -> set[str]:
        """The ids of the runs that this process works on, from before claim to last write."""
        return set(self._tasks.values())

    @contextlib.contextmanager
    def keeping_room(self, is_wanted: bool) -> Iterator[bool]:
        """Gives whether a slot is free, and counts it as taken while its run is being stored."""
        is_full = len(self.busy) + self._kept_slots >= self._settings.max_parallel_runs
        has_room = is_wanted and not (is_full or self._draining)
        self._kept_slots += has_room
        try:
            yield has_room
        finally:
            self._kept_slots -= has_room

    async def start_new(self, run: Run, label: str | None) -> None:
        """Stores a new run and starts it here, with no slot. Does nothing if it is stored."""
        ours = {"status": "running", "executor": await self._presence.announce(), "attempt": 1}
        run = run.model_copy(update=ours)
        # Unless the run can outlast its caller, the caller's clock stops while the run waits.
        work = WorkContext(
            f"run:{run.id}", is_root=run.resumable and not run.ancestors, rights=run.rights
        )

        async def store() -> None:
            if await self._write(lifecycle.insert_run, run, label):
                self._start_task(run.id, self._execute(run, work))

        await self._start_task(run.id, store())

    async def serve_dequeued(self, run_id: str) -> None:
        """Serves a run that DBOS has dequeued. Returns once it needs its slot no longer."""
        while True:
            try:
                await asyncio.shield(self._start_task(run_id, self._serve(run_id)))
                return
            except Exception as error:
                log_fault("Can't take a run", error, {"run_id": run_id})
                await asyncio.sleep(PAUSE_AFTER_FAULT_SECONDS)

    def take(self, run_id: str, *, is_routed: bool = False) -> None:
        """Serves a queued run without DBOS, unless another process is quicker or better for it.

        `is_routed` says that this process has just been chosen for the run.
        """

        async def take() -> None:
            while self._asked_again[run_id] and not self._draining:
                self._asked_again[run_id] = False
                try:
                    if not await self._serve(run_id, is_dequeued=False, is_routed=is_routed):
                        await asyncio.sleep(PAUSE_AFTER_REFUSAL_SECONDS)
                except Exception as error:
                    log_fault("Can't take a run", error, {"run_id": run_id})
            del self._asked_again[run_id]

        if run_id not in self._asked_again:
            self._start_task(run_id, take())
        self._asked_again[run_id] = True

    def abort(self, run_id: str) -> None:
        """Stops this process's attempts at a run and its descendants, and their calls."""
        for attempt in self.attempts:
            if run_id in (attempt.run.id, *attempt.run.ancestors):
                self.stop(attempt)

    def stop(self, attempt: RunAttempt) -> None:
        if not attempt.task.cancelling():
            attempt.task.cancel()

    async def drain(self, timeout: float) -> None:
        """Takes no more runs, suspends those that wait, and waits for the others to end."""
        self._draining = True
        for attempt in self.attempts:
            attempt.waits.changed.set()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def aclose(self) -> None:
        """Hands unfinished runs back to the queue."""
        self._draining = True
        ended = {attempt.run.id for attempt in self.attempts if attempt.task.done()}
        if ending := [task for task, run_id in self._tasks.items() if run_id in ended]:
            await asyncio.wait(ending, timeout=ENDING_SECONDS)
        unfinished = [attempt for attempt in self.attempts if not attempt.task.done()]
        for attempt in unfinished:
            self.stop(attempt)
        for task in self._tasks:
            task.cancel()
        stopped = [attempt.task for attempt in unfinished]
        await asyncio.gather(*stopped, *self._tasks, return_exceptions=True)
        with contextlib.suppress(Unavailable):  # Then another process releases them.
            for attempt in unfinished:
                await self._queue.write(lifecycle.release, attempt.run.id, attempt.run.attempt)

    def _start_task(self, run_id: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        # An empty context, since a run is no part of the request that happened to start it.
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks[task] = run_id
        task.add_done_callback(self._tasks.pop)
        return task

    async def _serve(
        self, run_id: str, *, is_dequeued: bool = True, is_routed: bool = False
    ) -> bool:
        """Makes an attempt at a queued run. Returns False if it is left to another process."""
        run = await self._db.retrying(self._db.look_up)(lifecycle.load, run_id)
        if run is None or run.status != "queued":
            return True
        limit, router = self._settings.max_run_attempts, self._router
        if run.attempt >= limit and await self._write(lifecycle.give_up_at_limit, run, limit):
            return True
        is_ours = is_routed or run.queue == router.own.queue or bool(run.ancestors)
        if not (is_ours or router.should_adopt(await router.live(), run)):
            return False
        if reason := await self._obstacle(run):
            is_noted = run.queue is None and run.waiting_for is not None
            if not is_noted and await self._write(lifecycle.strand, run, reason):
                logger.warning("Run %s can't start. %s", run.id, reason, extra=run.log_fields)
                self._on_stranded(run)
            return False
        work = WorkContext(
            f"run:{run.id}", is_root=True, rights=lifecycle.rights_of(run, router.rights)
        )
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
        """Returns why this process can't execute the run, with the fix, or None if it can."""
        if run.rights and run.rights.unmet_by(self._router.rights, run.needs):
            return self._router.explain_no_process(run.rights, run.needs)
        try:
            await self._kind_of(run).check_means(run)
        except RunwrightError as error:
            return f"The last process to try could not serve this run. {error}"
        return None

    async def _hold_slot(self, run: Run, work: WorkContext, slot: contextlib.ExitStack) -> None:
        """Starts an attempt, and returns when it ends or gives up its slot to wait.

        Returning frees the run's slot in DBOS's queue too.
        """
        is_free = asyncio.Event()

        def ended(_task: object) -> None:
            slot.close()
            is_free.set()

        def check() -> None:
            if not run.ancestors and not self._slots.is_held_by(work):
                is_free.set()

        work.listeners.append(check)
        self._start_task(run.id, self._execute(run, work)).add_done_callback(ended)
        await is_free.wait()

    async def _execute(self, run: Run, work: WorkContext) -> None:
        """Runs an attempt until it ends, is suspended or is superseded."""

        def hold() -> float | None:
            """Returns how many seconds a waiting run may stay alive before it is suspended."""
            if self._draining or self._slots.has_no_room_for(work):
                return 0
            return None if work.waits_for else self._settings.approval_hold

        logger.info("run started", extra={**run.log_fields, "attempt": run.attempt})
        waits = waiting.AttemptWaits(run, work, self._write)
        attempt = RunAttempt(run, asyncio.create_task(self._outcome_in_span(run, work)), waits)
        self.attempts.add(attempt)
        try:
            if await waits.watch(attempt.task, hold):
                await self._suspend(attempt, work)
            elif not attempt.task.cancelled():
                await self._record_ending(attempt)
        except lifecycle.Superseded:
            logger.info("run taken away", extra=run.log_fields)
        except Exception as error:
            # The worker will find that this run has no task, and queue it again.
            log_fault("run interrupted", error, run.log_fields)
            await asyncio.sleep(PAUSE_AFTER_FAULT_SECONDS)
        finally:
            self.stop(attempt)
            self.attempts.discard(attempt)

    async def _suspend(self, attempt: RunAttempt, work: WorkContext) -> None:
        self.stop(attempt)
        work.end()
        await asyncio.wait([attempt.task])
        write = self._db.retrying(self._queue.write)
        await write(waiting.suspend, attempt.run, attempt.waits.seconds_to_store())

    async def _record_ending(self, attempt: RunAttempt) -> None:
        run, outcome = attempt.run, attempt.task.result()
        await self._write(lifecycle.finish, run, outcome)
        self.abort(run.id)
        logger.info("run finished", extra={**run.log_fields, "status": outcome.status})
        await self._on_end(run)

    async def _outcome_in_span(self, run: Run, work: WorkContext) -> Outcome:
        with tracing.under(run.trace), run.span("run") as span:
            outcome = await self._outcome(run, work)
            span.fail(None if outcome.status == "completed" else outcome.error_code or "failed")
            return outcome

    async def _outcome(self, run: Run, work: WorkContext) -> Outcome:
        """Calls the run's kind under its time limit, and turns an error into an outcome."""
        try:
            async with work.timeout(run.seconds_left) as timeout:
                return await self._kind_of(run).execute(await self._context_for(run))
        except Exception as raised:
            error = first_cause(raised)
        if isinstance(error, lifecycle.Superseded | DatabaseDown):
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


def log_fault(what: str, error: Exception, fields: dict[str, str] | None = None) -> None:
    """Logs a warning, with a traceback unless the cause is an outage."""
    logger.warning("%s: %s", what, error, extra=fields, exc_info=not isinstance(error, Unavailable))
