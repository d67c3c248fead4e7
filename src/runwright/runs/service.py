"""The service for runs of every kind: it starts, follows, cancels and prunes them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Protocol, TypeVar, get_args

from sqlalchemy import Connection

from runwright import tracing
from runwright.concurrency import TaskSet
from runwright.errors import (
    InvalidInput,
    LimitExceeded,
    RunwrightError,
    Unavailable,
    check_page_limit,
)
from runwright.json_values import JsonObject
from runwright.operations.states import UNFINISHED
from runwright.rights import ENVIRONMENT, INDIVISIBLE, PROVIDER, Rights
from runwright.runs import lifecycle, nodes, queries, questions, waiting
from runwright.runs.context import RunContext, RunKind
from runwright.runs.creation import check_task, new_record
from runwright.runs.engine.executor import Executor
from runwright.runs.engine.queue import QueueWriter, RunQueue
from runwright.runs.engine.routing import Offer, Role, RunRouter, best_offer
from runwright.runs.engine.worker import UPKEEP_SECONDS, Worker
from runwright.runs.health import check_health
from runwright.runs.pruning import LONGEST_TERM_DAYS, Pruner
from runwright.runs.records import (
    Artifact,
    CreatedRun,
    Event,
    ExplainedState,
    Health,
    ListedRun,
    NewRun,
    Run,
    RunDetail,
    RunProgress,
    RunResult,
    RunState,
    RunStatus,
    WithRun,
)
from runwright.runs.request import KIND, RunRequest, parse_request
from runwright.sandbox.broker import Broker
from runwright.settings.runs import RunSettings
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.work import current_rights

if TYPE_CHECKING:
    from runwright.models.service import Models
    from runwright.runs.modes.multi_model import MultiModel
    from runwright.sandbox.service import Sandbox

T = TypeVar("T")
State = TypeVar("State", bound=ExplainedState)

MAX_LISTED = 1000


class ScheduleEvents(Protocol):
    """The events that the engine reports to the service of schedules."""

    async def on_tick(self, user: str, schedule_id: str) -> None: ...

    async def on_firing_end(self, run: Run) -> None: ...

    async def watch_folders(self) -> None: ...


class Runs:
    def __init__(
        self,
        settings: RunSettings,
        rights: Rights,
        db: Database,
        presence: Presence,
        pruner: Pruner,
        models: Models,
        sandbox: Sandbox,
        broker_for: Callable[[str], Broker],
        kinds: Mapping[str, Callable[[], RunKind]],
        schedules: Callable[[], ScheduleEvents],
        start_alerts: Callable[[bool], None],
    ) -> None:
        """`start_alerts` is told whether this process now serves runs, or only had a firing."""
        self._start_alerts = start_alerts
        self._settings = settings
        self._db = db
        self._pruner = pruner
        self._models = models
        self._sandbox = sandbox
        self._broker_for = broker_for
        self._kinds: dict[str, Callable[[], RunKind]] = {KIND: lambda: self._multi_model, **kinds}
        self._queue = RunQueue(db)
        self.router = router = RunRouter(
            settings, rights, db, presence, lambda: models.provider.configured
        )
        self._new_record = functools.partial(new_record, settings, router)

        async def on_end(run: Run) -> None:
            if run.spec.get("schedule_id"):
                await schedules().on_firing_end(run)
                start_alerts(False)

        def on_stranded(run: Run) -> None:
            if run.spec.get("schedule_id"):
                start_alerts(False)

        engine = (settings, db, presence, self._queue, router)
        self._executor = Executor(*engine, self._kind_of, self._context_for, on_end, on_stranded)
        self._new_worker: Callable[[], Worker] = lambda: Worker(
            *engine,
            self._executor,
            lambda *tick: schedules().on_tick(*tick),
            lambda: schedules().watch_folders(),
        )
        self._worker = self._new_worker()
        self._following = TaskSet()

    async def start(self, role: Role = "server") -> None:
        """Starts serving this process's queue and firing schedules. Only one app a process may."""
        self._worker.watch()
        await self._pruner.serve(self._queue.delete_spent)
        if self._settings.serve_runs:
            await self._worker.serve_queue(role)
            self._following.start(self._follow_keys(role))
        self._start_alerts(True)

    async def prepare(self, request: RunRequest) -> NewRun:
        """Checks a multi-model request, so that a bad one is refused before anything is spent."""
        check_task(self._settings, request.task)
        spec = await self._multi_model.prepare(request)
        needs = (*PROVIDER, *ENVIRONMENT) if request.check else PROVIDER
        return NewRun(KIND, request.task, spec, request.mode, request.max_usd, needs=needs)

    async def create(self, user: str, request: RunRequest, *, here: bool = False) -> CreatedRun:
        return await self.submit(user, await self.prepare(request), here=here)

    async def submit(self, user: str, new: NewRun, *, here: bool = False) -> CreatedRun:
        """Stores a run and queues it. With `here`, it starts at once in this process instead."""
        return await self._store(self._new_record(user, new), here=here, also=new.also)

    async def write_queue(
        self,
        change: Callable[[QueueWriter], T],
        *,
        is_tick: bool = False,
        only: Run | None = None,
    ) -> T:
        """Calls `change` in one transaction, in which it may also queue runs.

        `only` is the one run that it queues, if that is known beforehand.

        Among equally good processes, a tick's run goes to a service, and any other run to this one.
        If that is this process and it has a free slot, it takes a tick's run at once, and also a
        single run that no other waits ahead of. The run is then stored on no queue, so that any
        process adopts it after a crash.
        """
        router, executor = self.router, self._executor
        offers = await router.serving() if is_tick else await router.candidates(only)
        if router.own.role == "service":
            offers.sort(key=lambda each: each != router.own)
        is_ours = only is not None and _with_best_queue(only, offers).queue == router.own.queue
        is_program = router.own.role == "program"
        is_next = is_tick or (is_ours and not is_program and not await self._worker.has_backlog())
        taken: list[str] = []

        def place(run: Run) -> Run:
            run = _with_best_queue(run, offers)
            if has_room and run.queue == router.own.queue:
                run.queue = None
                taken.append(run.id)
            return run

        def write(connection: Connection, trace: str | None) -> T:
            with tracing.under(trace):
                return change(QueueWriter(connection, client, self._new_record, place))

        with executor.keeping_room(is_next) as has_room:
            client = None if is_ours and (has_room or is_program) else await self._queue.client()
            result = await self._db.write(write, tracing.current())
        for run_id in taken:
            executor.take(run_id, is_routed=True)
        return result

    def offer(self, run_id: str, *, is_child: bool = False) -> None:
        """Has this process try a queued run that it started or waits for.

        A process that serves a queue needs this only for child runs, which are on no queue.
        """
        if is_child or (self._settings.serve_runs and not self._worker.serves_queue):
            self._worker.watch()
            self._executor.take(run_id)

    async def wait(
        self,
        user: str,
        run_id: str,
        timeout: float | None = None,
        *,
        while_in: Collection[RunStatus] = UNFINISHED,
    ) -> RunStatus:
        """Waits for the run to end, or for `timeout`. This process may take it meanwhile."""
        changes = self._db.changes(lifecycle.status_topic(run_id))
        await anext(changes)
        run = await self._db.look_up(queries.placement_of, user, run_id)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while run.status in while_in:
                    self._worker.watch()
                    if run.status == "queued":
                        self.offer(run_id, is_child=run.parent_id is not None)
                    await anext(changes)
                    with contextlib.suppress(Unavailable):  # The run outlasts an outage.
                        if run.status == "waiting" and not self._worker.serves_queue:
                            await self.resume_answered()
                        run = await self._db.look_up(queries.placement_of, user, run_id)
        status: RunStatus = run.status
        return status

    async def wait_or_cancel(self, user: str, run_id: str) -> RunResult:
        """Waits for a run's result. If the caller is cancelled, the run is cancelled too."""
        try:
            await self.wait(user, run_id)
        except asyncio.CancelledError:
            with contextlib.suppress(RunwrightError):
                await self.cancel(user, run_id)
            raise
        return await self.result(user, run_id)

    async def spawn(
        self,
        user: str,
        task: str,
        options: JsonObject,
        parent: Run | None = None,
        node_id: str | None = None,
        *,
        on_end: Callable[[RunResult], object] = lambda _: None,
    ) -> str:
        """Serves guest code's `spawn`: runs a task to its end, and returns the answer."""
        ours = self.router.rights
        if set(ours.differs_from(current_rights(ours))).intersection(PROVIDER):
            raise Unavailable(
                "This work was started with another model provider than this process has, so its "
                "text isn't sent there. A schedule gets today's with `runwright schedules edit`."
            )
        depth = (parent.depth if parent else 0) + 1
        if depth > self._settings.max_run_depth:
            raise LimitExceeded(
                f"Runs started by code may nest to a depth of {self._settings.max_run_depth} "
                "(RUNWRIGHT_MAX_RUN_DEPTH). Do this work without spawn."
            )
        run = self._new_record(user, await self.prepare(parse_request(task, options)), parent)
        # A resumed parent runs its code again, so nobody would be waiting for this child.
        run = run.model_copy(update={"depth": depth, "resumable": parent is None})
        await self._store(run, here=parent is not None, label=node_id)
        result = await self.wait_or_cancel(user, run.id)
        on_end(result)
        if result.status != "completed" or result.merged_output is None:
            raise RunwrightError(f"Run {run.id} ended as {result.status}. {result.error}")
        return result.merged_output

    async def run_child(
        self, parent: Run, key: str, request: RunRequest, node_id: str | None
    ) -> RunResult:
        """Runs a child of `parent` to its end. Its id comes from `key`, so it is made only once."""
        run = self._new_record(parent.user, await self.prepare(request), parent)
        run.id = uuid.uuid5(uuid.UUID(parent.id), key).hex
        await self._store(run, here=True, label=node_id)
        await self.wait(run.user, run.id)
        return await self.result(run.user, run.id)

    def changes(self, run_id: str) -> AsyncIterator[None]:
        """Yields at once, then after each event or partial text, or else every few seconds."""
        return self._db.changes(lifecycle.progress_topic(run_id))

    async def status(self, user: str, run_id: str) -> RunProgress:
        return await self._explained(user, await self._db.read(queries.progress_of, user, run_id))

    async def result(self, user: str, run_id: str, *, include_raw: bool = False) -> RunResult:
        home = self._settings.home
        result = await self._db.read(queries.result_of, home, user, run_id, include_raw)
        return await self._explained(user, result)

    async def detail(self, user: str, run_id: str) -> RunDetail:
        return await self._explained(user, await self._db.read(queries.detail_of, user, run_id))

    async def record(self, user: str, run_id: str) -> Run:
        """Returns the stored run with its `spec`, from which it can be started again."""
        return await self._db.read(queries.record_of, user, run_id)

    async def continuation(self, user: str, run_id: str) -> str | None:
        """Returns the id of the run that has continued this one, if any."""
        return await self._db.read(queries.continuation_of, user, run_id)

    async def events(
        self, user: str, run_id: str, after: int = 0, last: int | None = None
    ) -> list[Event]:
        """Lists a run's events, oldest first. With `last`, lists only that many of the newest."""
        return await self._db.read(queries.events_of, user, run_id, after, last)

    async def artifact(self, user: str, run_id: str, node_id: str) -> Artifact:
        return await self._db.read(queries.artifact_of, self._settings.home, user, run_id, node_id)

    async def recent(
        self,
        user: str,
        *,
        status: RunStatus | None = None,
        limit: int = 20,
        search: str | None = None,
        words: str = "",
        before: datetime | None = None,
        parent_id: str | None = None,
        fold: bool = False,
        asking: bool | None = None,
    ) -> list[ListedRun]:
        """Lists runs, newest first. A child run is listed only under its `parent_id`.

        `search` is a phrase in the task's beginning. Each of `words` starts a word of the task.
        With `fold`, the last of a schedule's empty firings in a row stands for the others.
        `asking` lists only tasks whose question is open, or if False only runs that asked none.
        """
        check_page_limit(limit, MAX_LISTED)
        if status and status not in get_args(RunStatus):
            raise InvalidInput(f"The status must be one of: {', '.join(get_args(RunStatus))}.")
        return await self._db.read(
            queries.list_runs,
            user,
            status=status,
            limit=limit,
            search=search,
            words=words,
            before=before,
            parent_id=parent_id,
            fold=fold,
            asking=asking,
        )

    async def dismiss_question(self, user: str, run_id: str) -> None:
        """Takes a task's question off the list of open ones. It can still be answered."""
        await self._db.read(queries.status_of, user, run_id)
        await self._db.write(questions.close, user, run_id, "dismissed")

    async def cancel(self, user: str, run_id: str) -> RunState:
        """Cancels a run. A finished run stays as it is."""
        await self._db.write(lifecycle.cancel, user, run_id, "Canceled by the user.")
        status = await self._db.read(queries.status_of, user, run_id)
        if status == "canceled":
            self._executor.abort(run_id)
        return RunState(run_id=run_id, status=status)

    async def resume_answered(self) -> None:
        """Queues the suspended runs whose approvals have been answered or have expired.

        An answer calls this at once. Workers repeat it, in case of an expiry or a crash.
        """
        await self._worker.resume_answered()

    async def prune(self, user: str, older_than_days: float) -> int:
        """Deletes old finished runs and returns how many. The record of their calls stays."""
        if not 0 <= older_than_days <= LONGEST_TERM_DAYS:
            raise InvalidInput(f"The age must be from 0 to {LONGEST_TERM_DAYS:,} days.")
        return await self._pruner.prune_runs(user, older_than_days, self._queue.delete_spent)

    async def health(self) -> Health:
        """Checks what runs need, and lists what is missing."""
        return await check_health(self._settings, self._db, self._models, self._worker.is_watching)

    async def drain(self, timeout: float) -> None:
        """Stops taking runs, and waits for those in progress. `aclose` queues the rest again."""
        await self._following.aclose()
        await asyncio.gather(self._executor.drain(timeout), self._worker.stop_serving())

    async def aclose(self) -> None:
        await self._following.aclose()
        await self._worker.aclose()
        await self._executor.aclose()
        self._queue.close()

    async def _follow_keys(self, role: Role) -> None:
        """Moves to another queue when a key comes or goes. Runs in progress go on meanwhile."""
        is_moving = False
        while True:
            await asyncio.sleep(UPKEEP_SECONDS)
            with contextlib.suppress(RunwrightError):  # It is tried again.
                if is_moving := is_moving or self.router.has_new_offer:
                    await self._worker.aclose()
                    self._worker = self._new_worker()
                    self._worker.watch()
                    await self._worker.serve_queue(role)
                    is_moving = False

    @functools.cached_property
    def _multi_model(self) -> MultiModel:
        from runwright.runs.modes.multi_model import MultiModel

        return MultiModel(self._settings, self.router.rights, self._models, self._sandbox)

    async def _store(
        self, run: Run, *, here: bool, label: str | None = None, also: WithRun | None = None
    ) -> CreatedRun:
        self._worker.watch()
        if here:
            await self._executor.start_new(run, label)
        else:
            await self.write_queue(lambda queue: queue.add(run, also), only=run)
            self.offer(run.id)
        status: RunStatus = "running" if here else "queued"
        return CreatedRun(run_id=run.id, status=status, created_at=run.created_at)

    async def _explained(self, user: str, state: State) -> State:
        """Fills in `waiting_for`: the calls that wait, or how to start a process for the run."""
        if state.status == "waiting" and state.waiting_for in (None, lifecycle.FOR_APPROVAL):
            state.waiting_for = await self._db.read(waiting.describe, state.run_id)
        if state.status == "queued" and state.run_id not in self._executor.busy:
            run = await self._db.look_up(queries.placement_of, user, state.run_id)
            if run.rights is not None and not run.parent_id:
                rights, needs = Rights.from_json(run.rights), run.needs or INDIVISIBLE
                is_served = best_offer(await self.router.serving(), rights, needs) is not None
                is_ours = not rights.unmet_by(self.router.rights, needs)
                if not is_served and not (is_ours and state.waiting_for):
                    state.waiting_for = self.router.explain_no_process(rights, needs)
        return state

    def _kind_of(self, run: Run) -> RunKind:
        if run.kind not in self._kinds:
            raise Unavailable(f"This release has no runs of the kind {run.kind!r}. Upgrade it.")
        return self._kinds[run.kind]()

    async def _context_for(self, run: Run) -> RunContext:
        return RunContext(
            run,
            await self._db.read(nodes.stored_results, run.id) if run.attempt > 1 else {},
            db=self._db,
            models=self._models,
            children=self,
            broker_for=self._broker_for,
            parallel_spawns=self._settings.max_parallel_nodes_per_run,
        )


def _with_best_queue(run: Run, offers: Sequence[Offer]) -> Run:
    best = run.rights and best_offer(offers, run.rights, run.needs)
    return run.model_copy(update={"queue": best.queue if best else None})
