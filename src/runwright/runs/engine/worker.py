"""This process's background work on runs: it watches for deaths, and may serve its queue."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from sqlalchemy import Connection, bindparam, delete, func, select

from runwright.errors import Unavailable
from runwright.runs import lifecycle, waiting
from runwright.runs.engine.executor import Executor
from runwright.runs.engine.queue import RunQueue, queue_name
from runwright.settings import Settings
from runwright.store.database import Database, upsert
from runwright.store.presence import Presence
from runwright.store.schema import now
from runwright.store.tables.processes import processes
from runwright.store.tables.runs import runs, workers
from runwright.store.tables.saved import schedules

if TYPE_CHECKING:
    from runwright.runs.engine.dbos_app import DbosApp

UPKEEP_SECONDS = 1
RECOVERY_SECONDS = 5
CLEANUP_SECONDS = 60
TRIED_BEFORE_LAUNCH = 10
LAUNCH_BEFORE_TICK = timedelta(seconds=30)

logger = logging.getLogger(__name__)

_RUNNING = select(*runs.c["id", "owner", "executor", "attempt"]).where(runs.c.status == "running")
_QUEUED = select(runs.c.id).where(runs.c.status == "queued", runs.c.parent_id.is_(None))
_WITHOUT_PROFILE = _QUEUED.where(runs.c.profile.is_(None)).order_by(runs.c.created_at)
_SAMPLE = (
    _QUEUED.where(runs.c.profile == bindparam("profile"))
    .order_by(func.random())
    .limit(TRIED_BEFORE_LAUNCH)
)
_SCHEDULED = (
    select(schedules.c.id)
    .where(schedules.c.profile == bindparam("profile"), schedules.c.next_run < bindparam("soon"))
    .limit(1)
)


class Worker:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        presence: Presence,
        queue: RunQueue,
        executor: Executor,
        on_timer: Callable[[str], Awaitable[None]],
    ) -> None:
        self.serves_queue = False
        self._settings = settings
        self._db = db
        self._presence = presence
        self._queue = queue
        self._executor = executor
        self._on_timer = on_timer
        self._profile = executor.profile.digest
        self._monitor: asyncio.Task[None] | None = None
        self._serving: list[asyncio.Task[None]] = []
        self._launching: asyncio.Future[DbosApp] | None = None
        self._dbos: DbosApp | None = None
        self._next_check = self._next_recovery = self._next_cleanup = 0.0

    @property
    def is_watching(self) -> bool:
        return self._monitor is not None

    def watch(self) -> None:
        """Any process that holds or waits for a run does this."""
        if self._monitor is None:
            poll = self._settings.queue_poll_seconds
            self._monitor = self._repeat(self._check_running, poll, lifecycle.CANCELLATIONS)

    async def serve_queue(self) -> None:
        self.serves_queue = True
        self._serving = [
            self._repeat(self._look_at_queue, UPKEEP_SECONDS, queue_name(self._profile)),
            self._repeat(self._keep_up, UPKEEP_SECONDS),
        ]
        await self._db.retrying(self._db.write)(self._register, await self._presence.announce())

    async def stop_serving(self) -> None:
        if tasks := self._serving:
            self._serving = []
            await _cancel(tasks)
            if self._launching:
                with contextlib.suppress(Exception):  # A failed launch has been logged.
                    await asyncio.to_thread((await self._launching).stop)
            with contextlib.suppress(Unavailable):
                ours = delete(workers).where(workers.c.id == self._presence.id)
                await self._db.write(lambda connection: connection.execute(ours))

    async def is_served(self, profile: str) -> bool:
        """Whether any live process serves that profile's queue."""
        query = select(workers.c.id).where(workers.c.profile == profile)
        ids = await self._db.read(lambda connection: set(connection.scalars(query)))
        return bool(ids - await self._presence.dead_among(ids))

    async def resume_answered(self) -> None:
        """Queues the runs that were put aside, and whose approvals have an answer or expired."""
        for run_id in await self._db.read(waiting.answered_runs):
            await self._queue.write(waiting.resume, run_id)

    async def aclose(self) -> None:
        await self.stop_serving()
        if self._monitor:
            await _cancel([self._monitor])

    def _repeat(
        self, job: Callable[[], Awaitable[None]], every: float, topic: str = ""
    ) -> asyncio.Task[None]:
        """Does `job` every so many seconds, and at once when `topic` is notified."""

        async def repeat() -> None:
            last_problem = None
            async for _ in self._db.changes(topic, every=every):
                try:
                    await job()
                    last_problem = None
                except Exception as error:
                    if str(error) != last_problem:
                        unexpected = not isinstance(error, Unavailable)
                        logger.warning("Can't look for runs: %s", error, exc_info=unexpected)
                    last_problem = str(error)

        return asyncio.create_task(repeat(), context=contextvars.Context())

    async def _check_running(self) -> None:
        """Stops what is no longer ours, and queues again what has lost its process."""
        # Taken before the read as well as after it, since runs begin and end meanwhile.
        attempts, busy = set(self._executor.attempts), self._executor.busy
        if not busy and time.monotonic() < self._next_check:
            return
        rows = await self._db.read(lambda connection: connection.execute(_RUNNING).all())
        # While nothing runs anywhere, a process that waits for its schedules should cost little.
        self._next_check = 0 if rows else time.monotonic() + UPKEEP_SECONDS
        current = {(row.id, row.attempt) for row in rows}
        for attempt in attempts:
            if (attempt.run.id, attempt.run.attempt) not in current:
                self._executor.stop(attempt)
        dead = await self._presence.dead_among({row.executor for row in rows})
        busy |= self._executor.busy
        for row in rows:
            if row.executor in dead or (row.executor == self._presence.id and row.id not in busy):
                await self._queue.write(lifecycle.release, row.id, row.attempt)
                logger.info("run lost its process", extra={"run_id": row.id, "user": row.owner})

    async def _look_at_queue(self) -> None:
        """Launches DBOS for the first run or tick to serve, so an idle server never loads it."""
        if self._dbos is None and await self._has_work():
            self._launching = asyncio.ensure_future(self._launch())
            self._dbos = await asyncio.shield(self._launching)
        if self._dbos:
            self._dbos.wake()

    async def _has_work(self) -> bool:
        def read(connection: Connection) -> tuple[bool, list[str]]:
            ours = {"profile": self._profile, "soon": now() + LAUNCH_BEFORE_TICK}
            is_due = connection.scalar(_SCHEDULED, ours) is not None
            return is_due, list(connection.scalars(_SAMPLE, ours))

        is_due, ids = await self._db.read(read)
        for run_id in ids:
            run = await self._db.read(lifecycle.load, run_id)
            if run and run.status == "queued" and await self._executor.can_serve(run):
                return True
        return is_due

    async def _serve_timer(self, timer: str) -> None:
        """Keeps trying, since a timer that is dropped would stop its schedule for good."""
        while True:
            try:
                return await self._on_timer(timer)
            except Exception as error:
                unexpected = not isinstance(error, Unavailable)
                logger.warning("Can't fire a schedule: %s", error, exc_info=unexpected)
                await asyncio.sleep(UPKEEP_SECONDS)

    async def _launch(self) -> "DbosApp":
        client = await self._queue.client()
        from runwright.runs.engine.dbos_app import DbosApp

        loop = asyncio.get_running_loop()
        dbos = DbosApp(
            queue_name(self._profile), loop, self._executor.serve_dequeued, self._serve_timer
        )
        process, slots = await self._presence.announce(), self._settings.max_parallel_runs
        await asyncio.to_thread(dbos.launch, client, self._queue.engine, process, slots)
        return dbos

    async def _keep_up(self) -> None:
        await self.resume_answered()
        # A run of 0.1.0 is on no queue. Any process that has what it needs takes it.
        for run_id in await self._db.read(lambda each: each.scalars(_WITHOUT_PROFILE).all()):
            self._executor.take(run_id)
        if (dbos := self._dbos) and time.monotonic() >= self._next_recovery:
            # Only for what a dead process had dequeued and not begun. Its runs are queued at once.
            self._next_recovery = time.monotonic() + RECOVERY_SECONDS
            if dead := await self._presence.dead_among(await asyncio.to_thread(dbos.holders)):
                await asyncio.to_thread(dbos.recover, dead)
            if time.monotonic() >= self._next_cleanup:
                self._next_cleanup = time.monotonic() + CLEANUP_SECONDS
                await asyncio.to_thread(dbos.delete_finished)

    def _register(self, connection: Connection, process_id: str) -> None:
        connection.execute(delete(workers).where(workers.c.id.not_in(select(processes.c.id))))
        row = {"id": process_id, "owner": self._settings.user, "profile": self._profile}
        connection.execute(upsert(connection, workers).on_conflict_do_nothing(), row)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
