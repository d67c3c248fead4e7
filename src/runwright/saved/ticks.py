"""The transactions that fire, pause and edit a schedule.

The transaction that takes a tick also queues its run and stores the next tick, so no crash can drop
or double one.
"""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select, update

from runwright.clock import now
from runwright.errors import Conflict, InvalidInput, NotFound
from runwright.gate.policy import is_in_uses
from runwright.operations.states import UNFINISHED
from runwright.rights import Rights
from runwright.runs import lifecycle
from runwright.runs.engine.queue import QueueWriter
from runwright.saved import storage, tool_run
from runwright.saved.cron import Cron
from runwright.settings import Settings
from runwright.store.durability import sync_on_commit
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import schedules
from runwright.tools.source import SAVED

FAILURES_BEFORE_ALERT = 3
MAX_SKIPS_COUNTED = 10_000

_BY_ID = (
    select(schedules)
    .with_for_update()
    .where(schedules.c.id == bindparam("schedule"), schedules.c.owner == bindparam("user"))
)
_CHANGE = update(schedules).where(schedules.c.id == bindparam("schedule"))
_ENDING = select(*runs.c["status", "summary", "error", "error_code"]).where(
    runs.c.id == bindparam("run")
)


@dataclass(frozen=True)
class FailureAlert:
    """A schedule that keeps failing."""

    user: str
    schedule_id: str
    tool: str
    run_id: str | None
    error_code: str | None
    is_paused: bool


@dataclass
class LockedSchedule:
    """A schedule's row, inside a transaction. `save` writes what has changed."""

    queue: QueueWriter
    settings: Settings
    row: Row[Any]
    changes: dict[str, Any] = field(default_factory=dict)
    alert: FailureAlert | None = None

    def __getitem__(self, column: str) -> Any:
        return self.changes.get(column, getattr(self.row, column))

    @property
    def cron(self) -> Cron:
        return Cron(self["cron"], self["timezone"])

    def save(self) -> None:
        if self.changes:
            self.queue.connection.execute(_CHANGE, {"schedule": self.row.id, **self.changes})

    def advance(self) -> None:
        """Fires if a tick is due and the last firing is over. Late ticks become one firing."""
        moment = now()
        is_free = self.record_last_firing()
        if (due := self["next_run"]) is None:
            return
        if is_free and due <= moment:
            self.fire(due)
            late = itertools.islice(self.cron.ticks_after(due), MAX_SKIPS_COUNTED)
            skipped = sum(1 for _ in itertools.takewhile(lambda tick: tick <= moment, late))
            self.changes["skipped"] = self["skipped"] + skipped
            self.set_next_tick(moment)

    def record_last_firing(self) -> bool:
        """Count the last firing's result if it has ended. Return False if it is still going."""
        if self["last_run_counted"]:
            return True
        run = self.queue.connection.execute(_ENDING, {"run": self["last_run_id"]}).first()
        if run and run.status in UNFINISHED:
            return False
        self.changes["last_run_counted"] = True
        if run is None or run.error_code == "canceled":  # A person has pruned or canceled it.
            return True
        failures = 0 if run.status == "completed" else self["failures"] + 1
        self.changes["failures"] = failures
        if self["next_run"] is None:
            return True
        count = (
            f"{failures} failed firings in a row. The last" if failures > 1 else "A firing failed"
        )
        problem = f"{count}: {(run.summary or run.error or '')[:500]}" if failures else None
        self.changes["problem"] = problem
        pauses = failures >= (self.settings.max_schedule_failures or math.inf)
        if pauses:
            self.pause(f"Paused after {problem}" if failures > 1 else f"Paused. {problem}")
        if pauses or failures == FAILURES_BEFORE_ALERT:
            ids = (self.row.owner, self.row.id, self.row.tool, self["last_run_id"])
            self.alert = FailureAlert(*ids, run.error_code, pauses)
        return True

    def fire(self, tick: datetime | None) -> str:
        row = self.row
        run_id = tool_run.submit(
            self.queue,
            self.settings,
            row.owner,
            storage.find(self.queue.connection, row.owner, row.tool),
            json.loads(row.arguments),
            Rights.from_json(row.rights),
            min(row.max_usd, self.settings.max_usd_per_run),
            schedule_id=row.id,
            tick=tick,
        )
        self.changes |= {"last_run_id": run_id, "last_run_counted": False}
        return run_id

    def fire_now(self) -> str:
        if not self.record_last_firing():
            raise Conflict(
                f"The last firing, run {self['last_run_id']}, hasn't ended, and firings don't "
                "overlap. Wait for it, or cancel it with `runwright runs cancel`."
            )
        return self.fire(None)

    def edit(self, changes: dict[str, Any]) -> None:
        """Apply the changes. A firing that is still queued gets the new rights too."""
        self.changes |= changes
        if "cron" in changes and self["next_run"]:
            self.set_next_tick(now())
        connection = self.queue.connection
        run = self["last_run_id"] and lifecycle.load(connection, self["last_run_id"], lock=True)
        if run and run.status == "queued":
            tool = storage.find(connection, run.user, run.spec["tool"], run.spec["version"])
            rights = Rights.from_json(self["rights"])
            given = rights.inside_tool(tool.name, tool.uses, None).to_json()
            place = {"queue": None, "waiting_for": None, "needs": tool_run.needs_of(tool, rights)}
            lifecycle.change(connection, run, rights=given, **place)
        sync_on_commit(connection)

    def set_next_tick(self, after: datetime) -> None:
        self.changes["next_run"] = self.cron.next_after(after)

    def pause(self, problem: str | None = None) -> None:
        self.changes |= {"next_run": None, "problem": problem}
        sync_on_commit(self.queue.connection)

    def resume(self) -> None:
        """Resume from the next tick. Ticks that fell in the pause are skipped."""
        if self["next_run"] is None:
            self.record_last_firing()
            self.changes |= {"failures": 0, "problem": None}
            self.set_next_tick(now())


def lock(queue: QueueWriter, settings: Settings, user: str, schedule_id: str) -> LockedSchedule:
    row = queue.connection.execute(_BY_ID, {"schedule": schedule_id, "user": user}).first()
    if row is None:
        raise not_found(schedule_id)
    return LockedSchedule(queue, settings, row)


def advance(
    queue: QueueWriter, settings: Settings, user: str, schedule_id: str
) -> FailureAlert | None:
    """Record a schedule's ended firing, and fire it if it is due. Ignore a deleted schedule."""
    try:
        schedule = lock(queue, settings, user, schedule_id)
    except NotFound:
        return None
    schedule.advance()
    schedule.save()
    return schedule.alert


def schedules_of_tool(connection: Connection, user: str, name: str) -> Sequence[Row[Any]]:
    query = select(schedules).where(schedules.c.owner == user, schedules.c.tool == name)
    return connection.execute(query).all()


def schedules_reaching(connection: Connection, user: str, name: str) -> Sequence[Row[Any]]:
    """List the schedules of this tool, and of the tools that may call it."""
    tools = storage.latest(connection, user)
    names = [name, *(each.name for each in tools if is_in_uses(each.uses, SAVED, name))]
    query = select(schedules).where(schedules.c.owner == user, schedules.c.tool.in_(names))
    return connection.execute(query).all()


def check_rights(rows: Sequence[Row[Any]], ours: Rights) -> None:
    """Raise if a schedule has more rights than `ours`, since a new version would gain them."""
    for row in rows:
        theirs = Rights.from_json(row.rights)
        if more := theirs.exceeds(ours):
            raise InvalidInput(
                f"The schedule {row.id} runs {row.tool} with rights that this server lacks "
                f"({', '.join(map(theirs.describe, more))}). Save the code under another name, or "
                "have the user save it with `runwright tools save`."
            )


def not_found(schedule_id: str) -> NotFound:
    return NotFound(
        f"No schedule has the id {schedule_id[:100]!r}. schedule_list and "
        "`runwright schedules list` show yours."
    )
