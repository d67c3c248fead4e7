"""Deletes every kind of old row, and gives the disk back.

Each step is a series of short transactions, so other work goes on between them. Any number of
processes may prune at once.
"""

import asyncio
import contextvars
import itertools
import logging
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    Table,
    delete,
    func,
    insert,
    select,
    true,
    tuple_,
    update,
)

from runwright.clock import now, pause_until
from runwright.concurrency import cancel_and_wait
from runwright.errors import Unavailable
from runwright.gate.carried import OF_FIRING
from runwright.gate.redaction import Redactor, redact_approvals
from runwright.runs.scrubbing import TOOL_RUN, scrub_late
from runwright.settings.group import MIB
from runwright.settings.runs import RunSettings
from runwright.store.artifacts import delete_local_copies
from runwright.store.database import Database
from runwright.store.tables.approvals import approvals
from runwright.store.tables.ledger import accounts, charges
from runwright.store.tables.operations import operations
from runwright.store.tables.recordings import recordings
from runwright.store.tables.runs import artifacts, events, runs
from runwright.store.tables.saved import (
    saved_items,
    saved_runs,
    saved_tools,
    schedule_events,
    schedules,
)
from runwright.store.tables.server import WEB_ACTION_TERM, web_actions, web_sessions
from runwright.store.tables.tools import carried_writes, tool_calls

EVERY = timedelta(hours=1)
ROWS_AT_ONCE = 500
RUNS_AT_ONCE = 50
ITEMS_AT_ONCE = 1000
LARGE_OUTPUT, ROOM_A_DAY = 10_000, 64.0 * MIB
"""A tool's large outputs get this room for each day of their term. One firing a day always fits."""
PAUSE_SECONDS = 0.03
"""After each transaction. Another process that polls for SQLite's lock gets its turn then."""
LONGEST_TERM_DAYS = 36_500
REDELIVERY_DAYS = 7
"""An event is kept at least this long, since its sender may deliver it again for days."""

Condition = ColumnElement[bool]
Change = Callable[[Connection, Sequence[str]], object]
ClearQueue = Callable[[bool], Awaitable[None]]
"""Deletes the queue's spent entries. It is told whether any run has just been deleted."""

logger = logging.getLogger(__name__)

_HAS_ENDED = runs.c.finished_at.is_not(None)
_BY_HAND = select(saved_runs).where(
    saved_runs.c.run_id == runs.c.id, saved_runs.c.schedule_id.is_(None)
)
# A deleted tool has no rows in `saved_runs`, so all of its runs count as firings.
_IS_FIRING = (runs.c.kind == TOOL_RUN) & ~_BY_HAND.exists()
_HAS_RUN = select(saved_runs).where(saved_runs.c.event_id == schedule_events.c.id).exists()
_IS_SPENT_EVENT = schedule_events.c.state.in_(["done", "skipped"]) & ~_HAS_RUN
_FIRING = func.substr(carried_writes.c.job, len(OF_FIRING) + 1)
_IS_OF_DELETED_FIRING = (
    carried_writes.c.job.startswith(OF_FIRING)
    & ~select(schedules.c.id).where(schedules.c.id == _FIRING).exists()
    & ~select(schedule_events.c.id).where(schedule_events.c.id == _FIRING).exists()
)
# These events say only that a firing began and succeeded, which its own row says too.
_IS_ROUTINE = events.c.type.in_(["created", "node_started", "node_completed", "completed"]) & (
    select(saved_runs)
    .where(saved_runs.c.run_id == events.c.run_id, saved_runs.c.schedule_id.is_not(None))
    .where(saved_runs.c.ending.in_(["completed", "folded"]))
    .exists()
)
_ITEM_KEY = list(saved_items.primary_key)
# Naming the tools lets the database use its index, and skip the items that are short already.
_ITEMS_WITHOUT_RUN = select(*_ITEM_KEY).where(
    saved_items.c.owner.in_(select(saved_tools.c.owner)),
    saved_items.c.tool.in_(select(saved_tools.c.name)),
    ~select(runs.c.id).where(runs.c.id == saved_items.c.run_id).exists(),
)
_IS_CLOSED = approvals.c.call_id.is_not(None) | (approvals.c.state == "withdrawn")


class Pruner:
    """Prunes once an hour, from the process's first write on.

    A process that serves runs prunes everything. Any other, such as a short command, deletes only
    its own user's expired records.
    """

    def __init__(self, settings: RunSettings, db: Database) -> None:
        self._settings = settings
        self._db = db
        self._clear_queue: ClearQueue | None = None
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._keep_pruning(), context=contextvars.Context())

    async def serve(self, clear_queue: ClearQueue) -> None:
        """Prunes firings too from now on, for all users."""
        self._clear_queue = clear_queue
        await self.aclose()
        self._task = None
        self.start()

    async def prune_runs(self, user: str, days: float, clear_queue: ClearQueue) -> int:
        """Deletes a user's ended runs of every kind, and returns how many."""
        count = await self._delete_runs(runs.c.owner == user, days)
        await self._delete_expired(user)
        await self._clean_up(clear_queue, count)
        await self._shrink()
        return count

    async def aclose(self) -> None:
        if self._task:
            await cancel_and_wait(self._task)

    async def _keep_pruning(self) -> None:
        for round_number in itertools.count():
            began = now()
            try:
                await self._prune(is_first=round_number == 0)
            except Exception as error:
                is_outage = isinstance(error, Unavailable)
                logger.warning("Can't prune old records: %s", error, exc_info=not is_outage)
            while abs(now() - began) < EVERY:  # The clock may also be set back.
                await asyncio.sleep(pause_until(began + EVERY, 60))

    async def _prune(self, *, is_first: bool) -> None:
        if self._clear_queue is None:
            await self._delete_expired(self._settings.user)
            return
        count = await self._delete_runs(_IS_FIRING, self._settings.keep_runs_days)
        count += await self._delete_runs(_is_past_room(self._settings.keep_runs_days), 0)
        cutoff = _days_ago(max(self._settings.keep_runs_days, REDELIVERY_DAYS))
        old_events = _IS_SPENT_EVENT & (schedule_events.c.received_at < cutoff)
        await self._in_batches(schedule_events, None, old_events)
        await self._in_batches(carried_writes, None, _IS_OF_DELETED_FIRING)
        await self._in_batches(events, None, _IS_ROUTINE & (events.c.created_at < _days_ago(1)))
        if self._db.is_sqlite:
            await self._shorten_items()
        await self._delete_expired(None)
        count += await self._clean_up(self._clear_queue, count)
        if count or not is_first:  # Shrinking syncs the disk, which a plain start need not do.
            await self._shrink()

    async def _delete_expired(self, user: str | None) -> None:
        cutoff = _days_ago(self._settings.tool_record_days)

        def is_over(table: Table) -> Condition:
            its_run = select(runs.c.id).where(runs.c.id == table.c.run_id)
            return table.c.run_id.is_(None) | its_run.where(runs.c.finished_at < cutoff).exists()

        old_calls = (tool_calls.c.started_at < cutoff) & is_over(tool_calls)
        await self._in_batches(tool_calls, user, old_calls, _delete_calls)
        # A question whether a write has arrived never expires while it is pending.
        is_settled = _IS_CLOSED | (approvals.c.expires_at < now())
        expired = {
            approvals: (approvals.c.created_at < cutoff) & is_settled & is_over(approvals),
            recordings: recordings.c.created_at < cutoff,
            operations: operations.c.expires_at <= now(),
            web_sessions: web_sessions.c.expires_at < now(),
            web_actions: web_actions.c.created_at < now() - WEB_ACTION_TERM,
        }
        for table, which in expired.items():
            await self._in_batches(table, user, which)

    async def _shorten_items(self) -> None:
        """Leaves only the keys of items whose runs are gone. Whole batches fill whole pages."""
        is_old = saved_items.c.handled_at < _days_ago(self._settings.keep_runs_days)
        batch = _ITEMS_WITHOUT_RUN.where(is_old).limit(ITEMS_AT_ONCE)
        count = select(func.count()).select_from(batch.subquery())
        while await self._db.read(lambda connection: connection.scalar(count)) == ITEMS_AT_ONCE:
            await self._db.write(_shorten_items, batch)
            await asyncio.sleep(PAUSE_SECONDS)

    async def _delete_runs(self, which: Condition, days: float) -> int:
        old = select(runs.c.id).where(
            which, runs.c.parent_id.is_(None), runs.c.finished_at < _days_ago(days)
        )
        count = 0
        while ids := await self._db.read(_with_descendants, old.limit(RUNS_AT_ONCE)):
            # A row with `repeats` stands for no call that was sent, so it goes with its run.
            sent = tool_calls.c.run_id.in_(ids) & tool_calls.c.repeats.is_(None)
            await self._in_batches(tool_calls, None, sent, _detach_calls)
            count += await self._db.write(_delete_runs, ids)
            for run_id in ids:
                await asyncio.to_thread(delete_local_copies, self._settings.home, run_id)
            await asyncio.sleep(PAUSE_SECONDS)
        return count

    async def _clean_up(self, clear_queue: ClearQueue, deleted_runs: int) -> int:
        """Scrubs what was left unredacted, and clears the queue. Returns the runs scrubbed."""
        redact = Redactor(self._settings.pass_env)

        def scrub_runs(connection: Connection, ids: Sequence[str]) -> None:
            for run_id in ids:
                scrub_late(connection, run_id)

        def scrub_approvals(connection: Connection, ids: Sequence[str]) -> None:
            redact_approvals(connection, these := approvals.c.id.in_(ids), redact)
            connection.execute(update(approvals).where(these).values(is_scrubbed=True))

        count = await self._in_batches(runs, None, _HAS_ENDED & ~runs.c.is_scrubbed, scrub_runs)
        unscrubbed = _IS_CLOSED & ~approvals.c.is_scrubbed
        await self._in_batches(approvals, None, unscrubbed, scrub_approvals)
        await clear_queue(deleted_runs > 0)
        return count

    async def _shrink(self) -> None:
        while await self._db.shrink():
            await asyncio.sleep(PAUSE_SECONDS)

    async def _in_batches(
        self, table: Table, user: str | None, which: Condition, change: Change | None = None
    ) -> int:
        """Deletes the rows that match, or changes them so that they don't. Returns how many."""
        count = 0
        (key,) = table.primary_key
        size = RUNS_AT_ONCE if table is runs else ROWS_AT_ONCE
        query = select(key).where(which, table.c.owner == user if user else true()).limit(size)

        def remove(connection: Connection, ids: Sequence[str]) -> None:
            connection.execute(delete(table).where(key.in_(ids), which))

        while ids := await self._db.read(lambda connection: connection.scalars(query).all()):
            await self._db.write(change or remove, ids)
            count += len(ids)
            if len(ids) < size:
                break
            await asyncio.sleep(PAUSE_SECONDS)
        return count


def _days_ago(days: float) -> datetime:
    return now() - timedelta(min(days, LONGEST_TERM_DAYS))


def _is_past_room(days: float) -> Condition:
    """Matches the oldest firings of each tool whose large files, logs and results don't all fit."""
    firing, size = saved_runs.c, artifacts.c.bytes
    total = func.sum(size).over(
        partition_by=[firing.owner, firing.tool], order_by=firing.created_at.desc()
    )
    large = (
        select(firing.run_id, total.label("total"))
        .join(artifacts, artifacts.c.run_id == firing.run_id)
        .where(firing.schedule_id.is_not(None), size > LARGE_OUTPUT)
        .subquery()
    )
    return runs.c.id.in_(select(large.c.run_id).where(large.c.total > ROOM_A_DAY * max(days, 1.0)))


def _shorten_items(connection: Connection, batch: Select[*tuple[Any, ...]]) -> None:
    """The rows are inserted anew, for the same reason as in `_detach_calls`."""
    these = delete(saved_items).where(tuple_(*_ITEM_KEY).in_(batch.correlate(None)))
    if rows := connection.execute(these.returning(*_ITEM_KEY)).all():
        connection.execute(insert(saved_items), [row._asdict() for row in rows])


def _with_descendants(connection: Connection, roots: Select[str]) -> list[str]:
    found: list[str] = []
    rows = connection.execute(roots.add_columns(runs.c.owner)).all()
    while rows:
        ids, owners = zip(*rows, strict=True)
        found += ids
        below = (runs.c.owner.in_(set(owners)), runs.c.parent_id.in_(ids))
        rows = connection.execute(select(runs.c.id, runs.c.owner).where(*below)).all()
    return found


def _detach_calls(connection: Connection, ids: Sequence[str]) -> None:
    """Leaves only the record of the calls, so that it outlives their run.

    The rows are inserted anew, because SQLite doesn't reuse the room that a shortened row frees.
    """
    of_run = ("run_id", "number", "detail", "result")
    record = [column for column in tool_calls.c if column.name not in of_run]
    moved = (
        delete(tool_calls).where(tool_calls.c.id.in_(ids)).returning(*record, tool_calls.c.run_id)
    )
    rows = connection.execute(moved).all()
    _note_lost_calls(connection, rows)
    if rows:
        connection.execute(insert(tool_calls), [row._asdict() | {"run_id": None} for row in rows])


def _delete_calls(connection: Connection, ids: Sequence[str]) -> None:
    deletion = delete(tool_calls).where(tool_calls.c.id.in_(ids)).returning(tool_calls.c.run_id)
    _note_lost_calls(connection, connection.execute(deletion).all())


def _note_lost_calls(connection: Connection, calls: Sequence[Row[*tuple[Any, ...]]]) -> None:
    """Marks the calls' runs, so that no task is continued without knowing what it has sent."""
    if run_ids := {call.run_id for call in calls} - {None}:
        connection.execute(update(runs).where(runs.c.id.in_(run_ids)).values(has_lost_calls=True))


def _delete_runs(connection: Connection, ids: Sequence[str]) -> int:
    """Deletes runs with all that hangs on them, except their approvals and what they spent."""
    connection.execute(update(approvals).where(approvals.c.run_id.in_(ids)).values(run_id=None))
    has_charges = select(charges.c.id).where(charges.c.account_id == accounts.c.id).exists()
    unused = (accounts.c.id.in_(ids), accounts.c.charged == 0, ~has_charges)
    connection.execute(delete(accounts).where(*unused))
    return connection.execute(delete(runs).where(runs.c.id.in_(ids))).rowcount
