"""Decides which runs this process takes: queued ones, and those of dead processes."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, select

from runwright.errors import Unavailable
from runwright.runs import lifecycle
from runwright.runs.executor import Executor
from runwright.runs.records import UNFINISHED, Outcome, Run
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.store.tables.runs import runs

SECONDS_BEFORE_ASKING_AGAIN = 10
WANTED_AT_ONCE = 500

logger = logging.getLogger(__name__)

_LOAD = select(runs).where(runs.c.id == bindparam("run"))
_RUNNING = select(*runs.c["id", "executor", "attempt"]).where(runs.c.status == "running")
_ENTRIES = select(*runs.c["id", "owner", "parent_id", "status", "created_at"])
_WANTED = _ENTRIES.where(runs.c.id.in_(bindparam("ids", expanding=True)))
_LINES = (
    _ENTRIES.add_columns(
        func.row_number().over(partition_by=runs.c.owner, order_by=runs.c.created_at).label("place")
    )
    .where(runs.c.status == "queued", runs.c.parent_id.is_(None))
    .subquery()
)
_HEADS_OF_LINES = select(_LINES).where(_LINES.c.place <= bindparam("count"))


class Dispatcher:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        presence: Presence,
        executor: Executor,
        can_serve: Callable[[Run], Awaitable[bool]],
    ) -> None:
        self.serves_all = False
        """Otherwise only the runs that were asked for here are taken."""
        self.draining = False
        self._starting: set[str] = set()  # Being stored as ours, and with no task yet.
        self._settings = settings
        self._db = db
        self._presence = presence
        self._executor = executor
        self._can_serve = can_serve
        self._wanted: dict[str, None] = {}
        self._refused_until: dict[str, float] = {}
        self._last_served: dict[str, float] = {}
        self._watcher: asyncio.Task[None] | None = None

    @property
    def is_alive(self) -> bool:
        return self._watcher is not None and not self._watcher.done()

    async def start_here(self, run: Run, label: str | None) -> None:
        """Stores a new run as ours, and begins it. One that is stored already is left alone."""
        ours = {"status": "running", "executor": await self._presence.announce(), "attempt": 1}
        run = run.model_copy(update=ours)
        self.watch()
        self._starting.add(run.id)
        try:
            if await self._db.retrying(self._db.write)(lifecycle.insert_run, run, label):
                self._executor.begin(run, from_queue=False)
        finally:
            self._starting.discard(run.id)

    def offer(self, run_id: str) -> None:
        """A run has just been queued by this process."""
        if self.serves_all:
            self.wake()
        elif self._settings.serve_runs:
            self.want(run_id)

    def want(self, run_id: str) -> None:
        """Take this run if it is queued, or once its process dies."""
        if run_id not in self._wanted:
            self._wanted[run_id] = None
            self.wake()

    def watch(self) -> None:
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._watch(), context=contextvars.Context())

    def wake(self) -> None:
        self.watch()
        self._executor.changed.set()

    async def aclose(self) -> None:
        self.draining = True
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])

    async def _watch(self) -> None:
        poll, next_round, last_problem = self._settings.queue_poll_seconds, 0.0, None
        while True:
            self._executor.changed.clear()
            try:
                if time.monotonic() >= next_round:
                    next_round = time.monotonic() + poll
                    await self._check_running()
                if not self.draining:
                    await self._take_queued()
                last_problem = None
            except Exception as error:
                if str(error) != last_problem:
                    unexpected = not isinstance(error, Unavailable)
                    logger.warning("Can't look for runs: %s", error, exc_info=unexpected)
                last_problem = str(error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(poll):
                    await self._executor.changed.wait()

    async def _check_running(self) -> None:
        """Stops what is no longer ours, and queues again what has lost its process."""
        held, starting = dict(self._executor.held), set(self._starting)
        rows = await self._db.read(lambda connection: connection.execute(_RUNNING).all())
        attempts = {row.id: row.attempt for row in rows}
        for run_id, each in held.items():
            if attempts.get(run_id) != each.run.attempt and run_id not in self._executor.finishing:
                self._executor.abort(run_id)
        dead = await self._presence.dead_among({row.executor for row in rows})
        busy = {*held, *starting, *self._executor.held, *self._starting}
        for row in rows:
            if row.executor in dead or (row.executor == self._presence.id and row.id not in busy):
                await self._db.write(_release, row.id, row.attempt)

    async def _take_queued(self) -> None:
        now = time.monotonic()
        self._refused_until = {
            run: until for run, until in self._refused_until.items() if until > now
        }
        takes_any = self.serves_all and self._settings.serve_runs and self._executor.free_slots > 0
        if not (self._wanted or takes_any):
            return
        wanted = list(self._wanted)[:WANTED_AT_ONCE]
        heads = self._settings.max_parallel_runs + len(self._refused_until) if takes_any else 0
        found = await self._db.read(_candidates, wanted, heads)
        for ended in set(wanted) - {row.id for row in found if row.status in UNFINISHED}:
            del self._wanted[ended]
        found = [
            row for row in found if row.status == "queued" and row.id not in self._refused_until
        ]
        for row in found:
            if row.parent_id:  # Its parent holds a slot, and is waiting.
                await self._take(row)
        waiting = [row for row in found if not row.parent_id and self._settings.serve_runs]
        while waiting and self._executor.free_slots > 0:
            waiting.remove(row := self._next_in_turn(waiting))
            await self._take(row)
            if row.id not in self._executor.held:
                self._executor.changed.set()  # It was refused or lost; there may be more behind it.

    def _next_in_turn(self, waiting: list[Row[Any]]) -> Row[Any]:
        """Users take turns, so that one's backlog doesn't starve another's runs."""
        running = Counter(held.run.user for held in self._executor.held.values() if held.from_queue)
        return min(
            waiting,
            key=lambda row: (
                running[row.owner],
                self._last_served.get(row.owner, 0),
                row.created_at,
            ),
        )

    async def _take(self, row: Row[Any]) -> None:
        run = await self._db.read(_load, row.id)
        if run is None or run.status != "queued" or run.id in self._executor.held:
            return
        if run.attempt >= self._settings.max_run_attempts:
            error = f"Given up after {run.attempt} interruptions (RUNWRIGHT_MAX_RUN_ATTEMPTS)."
            outcome = Outcome("failed", error=error, error_code="interrupted")
            await self._db.write(lifecycle.finish, run, outcome)
        elif not await self._can_serve(run):
            self._refused_until[run.id] = time.monotonic() + SECONDS_BEFORE_ASKING_AGAIN
        else:
            await self._claim(run)

    async def _claim(self, run: Run) -> None:
        if claimed := await self._db.write(lifecycle.claim, run, await self._presence.announce()):
            self._last_served[run.user] = time.monotonic()
            self._wanted.pop(run.id, None)
            self._executor.begin(claimed, from_queue=not run.ancestors)


def _candidates(connection: Connection, wanted: list[str], heads: int) -> list[Row[Any]]:
    """The wanted runs, and the `heads` oldest queued ones of each user."""
    rows = list(connection.execute(_WANTED, {"ids": wanted})) if wanted else []
    if heads:
        rows += connection.execute(_HEADS_OF_LINES, {"count": heads})
    return list({row.id: row for row in rows}.values())


def _load(connection: Connection, run_id: str) -> Run | None:
    row = connection.execute(_LOAD, {"run": run_id}).first()
    return Run.model_validate(row._mapping) if row else None


def _release(connection: Connection, run_id: str, attempt: int) -> None:
    run = _load(connection, run_id)
    if run and (run.status, run.attempt) == ("running", attempt):
        lifecycle.release(connection, run)
        logger.info("run lost its process", extra=run.log_fields)
