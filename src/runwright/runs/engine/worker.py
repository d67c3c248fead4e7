"""This process's background work on runs.

It watches for runs whose process has died. It may also serve its queue, fire schedules, and adopt
the queued runs that have no process.
"""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

from sqlalchemy import bindparam, func, select

from runwright.clock import CORRECTION, now, pause_until
from runwright.concurrency import FaultLog, cancel_and_wait
from runwright.errors import Unavailable
from runwright.operations.states import UNFINISHED
from runwright.runs import lifecycle, waiting
from runwright.runs.engine.executor import Executor
from runwright.runs.engine.queue import RunQueue, queue_name
from runwright.runs.engine.routing import Role, RunRouter
from runwright.settings.runs import RunSettings
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import DUE_TOPIC, WATCH_TOPIC, schedules

if TYPE_CHECKING:
    from runwright.runs.engine.dbos_app import DbosApp

UPKEEP_SECONDS = 1
RECOVERY_SECONDS = 5
IDLE_SECONDS = 10
"""How often an idle process looks for what notifies nobody, such as a clock that has been set."""
MOST_ADOPTED = 100
PREPARE_BEFORE_TICK = timedelta(seconds=30)
LEFT_TO_SERVICE = timedelta(seconds=5)
"""How long a server leaves a tick to a live service, so that it need not load DBOS itself."""

logger = logging.getLogger(__name__)

_RUNNING = select(*runs.c["id", "owner", "executor", "attempt"]).where(runs.c.status == "running")
_QUEUED = select(runs.c.id).where(runs.c.status == "queued", runs.c.parent_id.is_(None))
_ON_QUEUE = _QUEUED.where(runs.c.queue == bindparam("queue")).limit(1)
_OFF_QUEUES = _QUEUED.where(
    runs.c.queue.is_(None) | runs.c.queue.not_in(bindparam("served", expanding=True))
)
_PLACE_AMONG_OWNERS_RUNS = func.row_number().over(
    partition_by=runs.c.owner, order_by=runs.c.created_at
)
_OFF_QUEUES_IN_TURN = _OFF_QUEUES.order_by(_PLACE_AMONG_OWNERS_RUNS, runs.c.created_at)
_IS_FIRING = select(runs.c.id).where(
    runs.c.id == schedules.c.last_run_id, runs.c.status.in_(UNFINISHED)
)
_IS_SET_BACK = schedules.c.changed_at > bindparam("ahead")
_NEEDS_A_LOOK = (~schedules.c.last_run_counted | _IS_SET_BACK).label("needs_a_look")
_NEXT_TICKS = (
    select(*schedules.c["id", "owner", "due_at"], _NEEDS_A_LOOK)
    .where((schedules.c.due_at < bindparam("soon")) | _NEEDS_A_LOOK, ~_IS_FIRING.exists())
    .order_by(schedules.c.due_at)
)
_ANY_UNFINISHED = select(runs.c.id).where(runs.c.status.in_(UNFINISHED)).limit(1)
_WATCH_OR_WEBHOOK = select(schedules.c.watch.is_not(None)).where(schedules.c.cron == "").distinct()


class Worker:
    def __init__(
        self,
        settings: RunSettings,
        db: Database,
        presence: Presence,
        queue: RunQueue,
        router: RunRouter,
        executor: Executor,
        on_tick: Callable[[str, str], Awaitable[None]],
        watch_folders: Callable[[], Awaitable[None]],
    ) -> None:
        """`on_tick` gets the user and id of each schedule that is due."""
        self.serves_queue = False
        self._settings = settings
        self._db = db
        self._presence = presence
        self._queue = queue
        self._executor = executor
        self._router = router
        self._on_tick = on_tick
        self._watch_folders = watch_folders
        self._faults = FaultLog(logger)
        self._has_runs = asyncio.Event()
        self._adopted: set[str] = set()
        self._monitors: list[asyncio.Task[None]] = []
        self._serving: list[asyncio.Task[None]] = []
        self._launching: asyncio.Future[DbosApp] | None = None
        self._dbos: DbosApp | None = None
        self._next_check = self._next_recovery = 0.0

    @property
    def is_watching(self) -> bool:
        return bool(self._monitors)

    def watch(self) -> None:
        """Starts watching the running runs. Any process that executes or waits for one does."""
        if not self._monitors:
            poll = self._settings.queue_poll_seconds
            self._monitors = [
                _repeat(self._db, self._note_runs, IDLE_SECONDS, lifecycle.NEW_RUNS),
                self._while_runs(self._check_running, poll, lifecycle.CANCELLATIONS),
            ]

    async def serve_queue(self, role: Role) -> None:
        self.serves_queue = True
        await self._router.register(role)
        self._serving = [
            self._while_runs(
                self._look_at_queue, UPKEEP_SECONDS, queue_name(self._router.own.queue)
            ),
            self._while_runs(self._maintain, UPKEEP_SECONDS),
            _repeat(self._db, self._serve_events, 6 * IDLE_SECONDS, WATCH_TOPIC),
            asyncio.create_task(self._fire_schedules(), context=contextvars.Context()),
        ]

    async def stop_serving(self) -> None:
        if tasks := self._serving:
            self._serving = []
            await cancel_and_wait(*tasks)
            if self._launching:
                with contextlib.suppress(Exception):  # A failed launch has been logged.
                    await asyncio.to_thread((await self._launching).stop)
        with contextlib.suppress(Unavailable):
            await self._router.unregister()

    async def has_backlog(self) -> bool:
        """Says whether any run waits on this process's queue."""
        ours = {"queue": self._router.own.queue}
        return bool(await self._db.look_up(lambda each: each.scalar(_ON_QUEUE, ours)))

    async def resume_answered(self) -> None:
        """Queues the suspended runs whose approvals have been answered or have expired."""
        for run_id in await self._db.read(waiting.answered_runs):
            await self._queue.write(waiting.resume, run_id)

    async def aclose(self) -> None:
        await self.stop_serving()
        await cancel_and_wait(*self._monitors)

    def _while_runs(
        self, job: Callable[[], Awaitable[None]], every: float, topic: str = ""
    ) -> asyncio.Task[None]:
        """Repeats a job, but rests while no process has an unfinished run."""

        async def when_needed() -> None:
            await self._has_runs.wait()
            await job()

        return _repeat(self._db, when_needed, every, topic)

    async def _note_runs(self) -> None:
        """Returns once no run is unfinished. Until then, the work on runs goes on."""
        while self._executor.busy or await self._db.read(lambda db: db.scalar(_ANY_UNFINISHED)):
            self._has_runs.set()
            await asyncio.sleep(RECOVERY_SECONDS)
        self._has_runs.clear()

    async def _check_running(self) -> None:
        """Stops attempts that were superseded, and queues again runs that lost their process."""
        # Taken before the read as well as after it, since runs begin and end meanwhile.
        attempts, busy = set(self._executor.attempts), self._executor.busy
        if not busy and time.monotonic() < self._next_check:
            return
        rows = await self._db.read(lambda connection: connection.execute(_RUNNING).all())
        # While runs only wait, as for a person, this should cost little.
        self._next_check = 0 if rows else time.monotonic() + UPKEEP_SECONDS
        current = {(row.id, row.attempt) for row in rows}
        for attempt in attempts:
            if (attempt.run.id, attempt.run.attempt) not in current:
                self._executor.stop(attempt)
        lost = await self._presence.abandoned(
            {row.id: row.executor for row in rows}, lambda run: run in busy | self._executor.busy
        )
        for row in rows:
            if row.id in lost:
                await self._queue.write(lifecycle.release, row.id, row.attempt)
                logger.info("run lost its process", extra={"run_id": row.id, "user": row.owner})

    async def _look_at_queue(self) -> None:
        """Launches DBOS for the first run on the queue, so an idle server never loads it."""
        if self._dbos is None and await self.has_backlog():
            self._launching = asyncio.ensure_future(self._launch())
            self._dbos = await asyncio.shield(self._launching)
        if self._dbos:
            self._dbos.wake()

    async def _fire_schedules(self) -> None:
        """Fires each schedule that is due, and sleeps until the next one is, or one changes."""
        while True:
            changes, next_tick = self._db.changes(DUE_TOPIC, every=IDLE_SECONDS), None
            await anext(changes)
            with self._faults.catching("Can't look for schedules"):
                next_tick = await self._fire_due()
            longest = UPKEEP_SECONDS if self._has_runs.is_set() else IDLE_SECONDS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_until(next_tick, longest)):
                    await anext(changes)

    async def _fire_due(self) -> datetime | None:
        """Fires the schedules that are due. Returns the time of the next tick, if it is near.

        It also looks at those whose firing has ended unrecorded, or whose clock was set back.
        """
        bounds = {"soon": now() + PREPARE_BEFORE_TICK, "ahead": now() + CORRECTION}
        rows = await self._db.read(lambda each: each.execute(_NEXT_TICKS, bounds).all())
        is_server = rows and self._router.own.role != "service"
        if is_server and any(each.role == "service" for each in await self._router.serving()):
            late = [row.due_at + LEFT_TO_SERVICE for row in rows if row.due_at]
            rows = [row for row in rows if row.due_at and row.due_at + LEFT_TO_SERVICE <= now()]
            if not rows:
                return min(late, default=None)
        coming: list[datetime] = []
        for row in rows:
            await self._queue.client()  # Its first use is slow, so that comes before the tick.
            if not row.needs_a_look and row.due_at > now():
                coming.append(row.due_at)
                continue
            with self._faults.catching(f"Can't fire the schedule {row.id}"):
                await self._on_tick(row.owner, row.id)
        return min(coming, default=None)

    async def _serve_events(self) -> None:
        """Gets a service ready for its first webhook, and watches folders once there are any."""
        kinds = await self._db.read(lambda each: each.scalars(_WATCH_OR_WEBHOOK).all())
        if kinds and self._router.own.role == "service":
            await self._queue.client()
        if any(kinds):
            await self._watch_folders()

    async def _launch(self) -> "DbosApp":
        client = await self._queue.client()
        from runwright.runs.engine.dbos_app import DbosApp

        loop = asyncio.get_running_loop()
        dbos = DbosApp(queue_name(self._router.own.queue), loop, self._executor.serve_dequeued)
        process, slots = await self._presence.announce(), self._settings.max_parallel_runs
        await asyncio.to_thread(dbos.launch, client, self._queue.engine, process, slots)
        return dbos

    async def _maintain(self) -> None:
        """Resumes, adopts and recovers runs."""
        await self.resume_answered()
        await self._adopt_orphans()
        if (dbos := self._dbos) and time.monotonic() >= self._next_recovery:
            # This recovers runs that a dead process had dequeued but not yet claimed.
            self._next_recovery = time.monotonic() + RECOVERY_SECONDS
            if dead := await self._presence.dead_among(await asyncio.to_thread(dbos.executors)):
                await asyncio.to_thread(dbos.recover, dead)

    async def _adopt_orphans(self) -> None:
        """Tries the queued runs that no live process will dequeue. Users take turns."""
        served = {"served": [self._router.own.queue]}
        if await self._db.read(lambda each: each.scalar(_OFF_QUEUES.limit(1), served)):
            served["served"] += [each.queue for each in await self._router.serving()]
            ids = await self._db.read(lambda each: each.scalars(_OFF_QUEUES_IN_TURN, served).all())
            untried = [each for each in ids if each not in self._adopted]
            self._adopted = self._adopted.intersection(ids) if untried else set()
            room = max(0, MOST_ADOPTED - len(self._executor.busy))
            for run_id in (untried or ids)[:room]:
                self._adopted.add(run_id)
                self._executor.take(run_id)


def _repeat(
    db: Database, job: Callable[[], Awaitable[None]], every: float, topic: str
) -> asyncio.Task[None]:
    """Does `job` every so many seconds, and at once when `topic` is notified."""

    async def repeat() -> None:
        faults = FaultLog(logger)
        async for _ in db.changes(topic, every=every):
            with faults.catching("Can't look for runs"):
                await job()

    return asyncio.create_task(repeat(), context=contextvars.Context())
