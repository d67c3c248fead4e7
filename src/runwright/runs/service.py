"""Runs of every kind: started, followed, cancelled and costed in one way."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Protocol, TypeVar, get_args

from runwright.clock import now
from runwright.errors import InvalidInput, LimitExceeded, RunwrightError, Unavailable
from runwright.json_values import JsonObject
from runwright.models.chat import utf8_size
from runwright.models.prices import format_usd
from runwright.operations.states import UNFINISHED
from runwright.rights import ENVIRONMENT, INDIVISIBLE, PROVIDER, Rights
from runwright.runs import lifecycle, nodes, queries, waiting
from runwright.runs.context import RunContext, RunKind
from runwright.runs.engine.executor import Executor
from runwright.runs.engine.queue import QueueWriter, RunQueue
from runwright.runs.engine.routing import Offer, Role, Router, best_offer
from runwright.runs.engine.worker import Worker
from runwright.runs.health import check_health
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
)
from runwright.runs.request import KIND, RunRequest, parse_request
from runwright.sandbox.broker import Broker
from runwright.settings import Settings
from runwright.store.artifacts import delete_local_copies
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.unicode import without_surrogates
from runwright.work import current_rights

if TYPE_CHECKING:
    from runwright.models.service import Models
    from runwright.runs.modes.multi_model import MultiModel
    from runwright.sandbox.service import Sandbox

T = TypeVar("T")
State = TypeVar("State", bound=ExplainedState)

MAX_LISTED = 1000
PRUNED_AT_ONCE = 200


class ScheduleEvents(Protocol):
    """What the service of schedules is told."""

    async def on_tick(self, user: str, schedule_id: str) -> None: ...

    async def on_firing_end(self, run: Run) -> None: ...

    def on_firing_stranded(self, run: Run) -> None: ...


class Runs:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        presence: Presence,
        models: Models,
        sandbox: Sandbox,
        broker_for: Callable[[str], Broker],
        kinds: Mapping[str, Callable[[], RunKind]],
        schedules: Callable[[], ScheduleEvents],
    ) -> None:
        self._settings = settings
        self._db = db
        self._models = models
        self._sandbox = sandbox
        self._broker_for = broker_for
        self._kinds: dict[str, Callable[[], RunKind]] = {KIND: lambda: self._multi_model, **kinds}
        self._queue = RunQueue(db)
        self.router = router = Router(settings, db, presence, models.provider.configured)

        async def on_end(run: Run) -> None:
            if run.spec.get("schedule_id"):
                await schedules().on_firing_end(run)

        def on_stranded(run: Run) -> None:
            if run.spec.get("schedule_id"):
                schedules().on_firing_stranded(run)

        engine = (settings, db, presence, self._queue, router)
        self._executor = Executor(*engine, self._kind_of, self._context_for, on_end, on_stranded)
        self._worker = Worker(*engine, self._executor, lambda *tick: schedules().on_tick(*tick))

    async def start(self, role: Role = "server") -> None:
        """From now on, serve this process's queue, and fire schedules. One app a process may."""
        self._worker.watch()
        if self._settings.serve_runs:
            await self._worker.serve_queue(role)

    async def prepare(self, request: RunRequest) -> NewRun:
        """Refuses a multi-model run that could not work, before anything is stored or spent."""
        self._check_task(request.task)
        spec = await self._multi_model.prepare(request)
        needs = (*PROVIDER, *ENVIRONMENT) if request.check else PROVIDER
        return NewRun(KIND, request.task, spec, request.mode, request.max_usd, needs=needs)

    async def create(self, user: str, request: RunRequest, *, here: bool = False) -> CreatedRun:
        return await self.submit(user, await self.prepare(request), here=here)

    async def submit(self, user: str, new: NewRun, *, here: bool = False) -> CreatedRun:
        """Returns once the run is stored. With `here` it skips the queue and starts at once."""
        return await self._store(self._record(user, new), here=here)

    async def write_queue(self, change: Callable[[QueueWriter], T], *, is_tick: bool = False) -> T:
        """One transaction, in which `change` may also queue runs.

        Among processes that are equally good, a tick's run goes to a service, and others here.
        """
        client, router = await self._queue.client(), self.router
        offers = await router.serving() if is_tick else await router.candidates()

        def new_record(user: str, new: NewRun, rights: Rights) -> Run:
            return _placed(self._record(user, new).model_copy(update={"rights": rights}), offers)

        return await self._db.write(lambda each: change(QueueWriter(each, client, new_record)))

    def offer(self, run_id: str) -> None:
        """After `write_queue`: this process takes the run, unless it serves the queue anyway."""
        self._offer(run_id)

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
        run = await self._db.read(queries.placement_of, user, run_id)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while run.status in while_in:
                    self._worker.watch()
                    if run.status == "queued":
                        self._offer(run_id, is_child=run.parent_id is not None)
                    await anext(changes)
                    with contextlib.suppress(Unavailable):  # The run outlasts an outage.
                        if run.status == "waiting" and not self._worker.serves_queue:
                            await self.resume_answered()
                        run = await self._db.read(queries.placement_of, user, run_id)
        status: RunStatus = run.status
        return status

    async def wait_or_cancel(self, user: str, run_id: str) -> RunResult:
        """The result, for a caller that owns the run: cancelling this cancels the run."""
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
    ) -> str:
        """Serves guest code: runs a task, and gives the merged text."""
        ours = self.router.rights
        if {*PROVIDER} & {*ours.differs_from(current_rights(ours))}:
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
        run = self._record(user, await self.prepare(parse_request(task, options)), parent)
        # A resumed parent runs its code again, so nobody would be waiting for this child.
        run = run.model_copy(update={"depth": depth, "resumable": parent is None})
        await self._store(run, here=parent is not None, label=node_id)
        result = await self.wait_or_cancel(user, run.id)
        if result.status != "completed" or result.merged_output is None:
            raise RunwrightError(f"Run {run.id} ended as {result.status}. {result.error}")
        return result.merged_output

    async def run_child(
        self, parent: Run, key: str, request: RunRequest, node_id: str | None
    ) -> RunResult:
        run = self._record(parent.user, await self.prepare(request), parent)
        run.id = uuid.uuid5(uuid.UUID(parent.id), key).hex
        await self._store(run, here=True, label=node_id)
        await self.wait(run.user, run.id)
        return await self.result(run.user, run.id)

    def changes(self, run_id: str, every: float = 5) -> AsyncIterator[None]:
        """Yields at once, then after each event or partial text, or else `every` seconds."""
        return self._db.changes(lifecycle.progress_topic(run_id), every=every)

    async def status(self, user: str, run_id: str) -> RunProgress:
        return await self._explained(user, await self._db.read(queries.progress_of, user, run_id))

    async def result(self, user: str, run_id: str, *, include_raw: bool = False) -> RunResult:
        home = self._settings.home
        result = await self._db.read(queries.result_of, home, user, run_id, include_raw)
        return await self._explained(user, result)

    async def detail(self, user: str, run_id: str) -> RunDetail:
        return await self._explained(user, await self._db.read(queries.detail_of, user, run_id))

    async def record(self, user: str, run_id: str) -> Run:
        """With what it was asked to do, so that it can be asked again."""
        return await self._db.read(queries.record_of, user, run_id)

    async def continuation(self, user: str, run_id: str) -> str | None:
        """The id of the run that has continued this one."""
        return await self._db.read(queries.continuation_of, user, run_id)

    async def events(
        self, user: str, run_id: str, after: int = 0, last: int | None = None
    ) -> list[Event]:
        """Oldest first. With `last`, only that many of the newest."""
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
    ) -> list[ListedRun]:
        """Newest first. A run that another started is listed only under its `parent_id`.

        `search` is a phrase in the task's beginning. Each of `words` starts a word of the task.
        """
        if not 1 <= limit <= MAX_LISTED:
            raise InvalidInput(f"The limit must be from 1 to {MAX_LISTED}.")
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
        )

    async def cancel(self, user: str, run_id: str) -> RunState:
        """A finished run stays as it is."""
        await self._db.write(lifecycle.cancel, user, run_id, "Canceled by the user.")
        status = await self._db.read(queries.status_of, user, run_id)
        if status == "canceled":
            self._executor.abort(run_id)
        return RunState(run_id=run_id, status=status)

    async def answer(self, user: str, run_id: str, name: str, value: object) -> None:
        """Gives JSON data to the run's `wait_for` of that name, and queues it if it is waiting."""
        await self._db.read(queries.status_of, user, run_id)
        await self._queue.write(nodes.store_answer, run_id, name, json.dumps(value))
        self._offer(run_id)

    async def resume_answered(self) -> None:
        """An answer does this at once. Workers repeat it, for an expiry or a crash in between."""
        await self._worker.resume_answered()

    async def prune(self, user: str, older_than_days: float) -> int:
        """Deletes finished runs, and gives their number. What they spent stays in the ledger."""
        if not 0 <= older_than_days <= 36_500:
            raise InvalidInput("The age must be from 0 to 36,500 days.")
        before, count = now() - timedelta(older_than_days), 0
        while gone := await self._db.write(lifecycle.delete_finished, user, before, PRUNED_AT_ONCE):
            count += len(gone)
            for run_id in gone:
                await asyncio.to_thread(delete_local_copies, self._settings.home, run_id)
        return count

    async def health(self) -> Health:
        return await check_health(self._settings, self._db, self._models, self._worker.is_watching)

    async def drain(self, timeout: float) -> None:
        """Takes no more runs, and waits for those in hand. `aclose` hands back the rest."""
        await asyncio.gather(self._executor.drain(timeout), self._worker.stop_serving())

    async def aclose(self) -> None:
        await self._worker.aclose()
        await self._executor.aclose()
        self._queue.close()

    @functools.cached_property
    def _multi_model(self) -> MultiModel:
        from runwright.runs.modes.multi_model import MultiModel

        return MultiModel(self._settings, self._models, self._sandbox)

    def _check_task(self, task: str) -> None:
        if not task.strip():
            raise InvalidInput("The task is empty. Say what you want done.")
        if utf8_size(task) > (limit := self._settings.task_limit):
            raise LimitExceeded(
                f"The task is larger than {limit.human_readable()} (RUNWRIGHT_TASK_LIMIT). "
                "Shorten or split it."
            )

    def _record(self, user: str, new: NewRun, parent: Run | None = None) -> Run:
        self._check_task(new.task)
        ceiling = self._settings.max_usd_per_run
        max_usd = ceiling if new.max_usd is None else new.max_usd
        if not 0 <= max_usd <= ceiling:
            raise LimitExceeded(
                f"max_usd must be from 0 to {format_usd(ceiling)}, the ceiling that "
                "MAX_USD_PER_RUN sets."
            )
        return Run(
            id=uuid.uuid4().hex,
            owner=user,
            kind=new.kind,
            mode=new.mode or new.kind,
            status="queued",
            task=without_surrogates(new.task),
            spec=new.spec,
            data={},
            max_usd=max_usd,
            ancestors=[*parent.ancestors, parent.id] if parent else [],
            depth=parent.depth if parent else 0,
            resumable=new.resumable and (parent is None or parent.resumable),
            executor=None,
            attempt=0,
            seconds_left=new.timeout or self._settings.run_timeout_seconds,
            queue=self.router.own.queue,
            rights=current_rights(self.router.rights),
            needs=new.needs,
            created_at=now(),
        )

    async def _store(self, run: Run, *, here: bool, label: str | None = None) -> CreatedRun:
        self._worker.watch()
        if here:
            await self._executor.start_new(run, label)
        else:
            run = _placed(run, await self.router.candidates(run.rights))
            await self._queue.write(lifecycle.insert_run, run, label)
            self._offer(run.id)
        status: RunStatus = "running" if here else "queued"
        return CreatedRun(run_id=run.id, status=status, created_at=run.created_at)

    def _offer(self, run_id: str, *, is_child: bool = False) -> None:
        """A process that serves no queue takes the queued runs that it started or waits for."""
        if is_child or (self._settings.serve_runs and not self._worker.serves_queue):
            self._worker.watch()
            self._executor.take(run_id)

    async def _explained(self, user: str, state: State) -> State:
        """Says which calls wait, or that a queued run has no process and how to start one."""
        if state.status == "waiting" and state.waiting_for in (None, lifecycle.FOR_APPROVAL):
            state.waiting_for = await self._db.read(waiting.describe, state.run_id)
        if state.status == "queued" and state.run_id not in self._executor.busy:
            run = await self._db.read(queries.placement_of, user, state.run_id)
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


def _placed(run: Run, offers: Sequence[Offer]) -> Run:
    best = run.rights and best_offer(offers, run.rights, run.needs)
    return run.model_copy(update={"queue": best.queue if best else None})
