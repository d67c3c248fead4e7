"""Runs of every kind: started, followed, cancelled and costed in one way."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import uuid
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, get_args

from runwright.errors import DatabaseDown, InvalidInput, LimitExceeded, RunwrightError, Unavailable
from runwright.models.chat import utf8_size
from runwright.models.prices import format_usd
from runwright.runs import lifecycle, nodes, queries
from runwright.runs.context import RunContext, RunKind
from runwright.runs.dispatcher import Dispatcher
from runwright.runs.executor import Executor
from runwright.runs.health import check_health
from runwright.runs.records import (
    UNFINISHED,
    Artifact,
    CreatedRun,
    Event,
    Health,
    ListedRun,
    NewRun,
    Outcome,
    Run,
    RunDetail,
    RunProgress,
    RunResult,
    RunState,
    RunStatus,
)
from runwright.runs.request import KIND, RunRequest, parse_request
from runwright.sandbox.broker import Broker, JsonObject
from runwright.settings import Settings
from runwright.store.artifacts import delete_local_copies
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.store.schema import now
from runwright.unicode import without_surrogates

if TYPE_CHECKING:
    from runwright.models.service import Models
    from runwright.runs.modes.multi_model import MultiModel
    from runwright.sandbox.service import Sandbox

MAX_LISTED = 1000
PRUNED_AT_ONCE = 200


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
    ) -> None:
        self._settings = settings
        self._db = db
        self._presence = presence
        self._models = models
        self._sandbox = sandbox
        self._broker_for = broker_for
        self._kinds: dict[str, Callable[[], RunKind]] = {KIND: lambda: self._multi_model, **kinds}
        self._executor = Executor(settings, db, self._execute)
        self._dispatcher = Dispatcher(settings, db, presence, self._executor, self._can_serve)

    async def start(self) -> None:
        """From now on, take any queued or abandoned run that this process can serve."""
        self._dispatcher.serves_all = True
        self._dispatcher.wake()

    async def prepare(self, request: RunRequest) -> NewRun:
        """Refuses a multi-model run that could not work, before anything is stored or spent."""
        self._check_task(request.task)
        await self._multi_model.validate(request)
        spec = request.model_dump(mode="json", exclude={"task"}, exclude_defaults=True)
        return NewRun(KIND, request.task, spec, request.mode, request.max_usd)

    async def create(self, user: str, request: RunRequest, *, here: bool = False) -> CreatedRun:
        return await self.submit(user, await self.prepare(request), here=here)

    async def submit(self, user: str, new: NewRun, *, here: bool = False) -> CreatedRun:
        """Returns once the run is stored. With `here` it skips the queue and starts at once."""
        return await self._store(self._record(user, new), here=here)

    async def wait(self, user: str, run_id: str, timeout: float | None = None) -> RunStatus:
        """Waits for the run to end, or for `timeout`. If no process has it, this one takes it."""
        status = await self._db.read(queries.status_of, user, run_id)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while status in UNFINISHED:
                    await self._next_change(run_id)
                    with contextlib.suppress(Unavailable):  # The run outlasts an outage.
                        status = await self._db.read(queries.status_of, user, run_id)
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

    see_through = wait_or_cancel

    async def spawn(
        self,
        user: str,
        task: str,
        options: JsonObject,
        parent: Run | None = None,
        node_id: str | None = None,
    ) -> str:
        """Serves guest code: runs a task, and gives the merged text."""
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
        try:
            await self.wait(run.user, run.id)
            return await self.result(run.user, run.id)
        except Unavailable as error:
            raise DatabaseDown(str(error)) from error

    def changes(self, run_id: str, every: float = 5) -> AsyncIterator[None]:
        """Yields at once, then after each event or partial text, or else `every` seconds."""
        return self._db.changes(lifecycle.progress_topic(run_id), every=every)

    async def status(self, user: str, run_id: str) -> RunProgress:
        return await self._db.read(queries.progress_of, user, run_id)

    async def result(self, user: str, run_id: str, *, include_raw: bool = False) -> RunResult:
        return await self._db.read(
            queries.result_of, self._settings.home, user, run_id, include_raw
        )

    async def detail(self, user: str, run_id: str) -> RunDetail:
        return await self._db.read(queries.detail_of, user, run_id)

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
        before: datetime | None = None,
        parent_id: str | None = None,
    ) -> list[ListedRun]:
        """Newest first. A run that another started is listed only under its `parent_id`."""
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
        await self._db.write(nodes.store_answer, run_id, name, json.dumps(value))
        self._dispatcher.offer(run_id)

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
        return await check_health(self._settings, self._db, self._models, self._dispatcher.is_alive)

    async def drain(self, timeout: float) -> None:
        """Takes no more runs, and waits for those in hand. `aclose` hands back the rest."""
        self._dispatcher.draining = True
        if tasks := [held.task for held in self._executor.held.values()]:
            await asyncio.wait(tasks, timeout=timeout)

    async def aclose(self) -> None:
        await self._dispatcher.aclose()
        await self._executor.aclose()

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
            created_at=now(),
        )

    async def _store(self, run: Run, *, here: bool, label: str | None = None) -> CreatedRun:
        if here:
            await self._dispatcher.start_here(run, label)
        else:
            await self._db.write(lifecycle.insert_run, run, label)
            self._dispatcher.offer(run.id)
        status: RunStatus = "running" if here else "queued"
        return CreatedRun(run_id=run.id, status=status, created_at=run.created_at)

    async def _next_change(self, run_id: str) -> None:
        if run_id not in self._executor.held:
            self._dispatcher.want(run_id)
        await self._executor.wait_for_end(run_id, self._settings.queue_poll_seconds)

    async def _can_serve(self, run: Run) -> bool:
        try:
            return run.kind in self._kinds and await self._kinds[run.kind]().can_serve(run)
        except RunwrightError:
            return False

    async def _execute(self, run: Run) -> Outcome:
        context = RunContext(
            run,
            await self._db.read(nodes.stored_results, run.id) if run.attempt > 1 else {},
            db=self._db,
            models=self._models,
            children=self,
            broker_for=self._broker_for,
            parallel_spawns=self._settings.max_parallel_nodes_per_run,
        )
        return await self._kinds[run.kind]().execute(context)
