"""The transactions that fire, retry, pause and edit a schedule.

The transaction that takes a tick or an event also queues its run and stores what is due next, so no
crash can drop or double one.
"""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, select, update

from runwright import tracing
from runwright.clock import CORRECTION, now
from runwright.errors import Conflict, InvalidInput, LimitExceeded, NotFound
from runwright.gate import carried
from runwright.gate.policy import is_in_uses
from runwright.json_values import JsonObject
from runwright.names import python_name
from runwright.operations.states import UNFINISHED
from runwright.rights import Rights
from runwright.runs import lifecycle
from runwright.runs.engine.queue import QueueWriter
from runwright.saved import storage, tool_run
from runwright.saved.job import ITEMS_FAILED
from runwright.saved.records import EventState, SavedTool, StartedBy, Trigger
from runwright.saved.retries import delay_after, judge_failure
from runwright.saved.schedules import events
from runwright.saved.schedules.cron import Cron
from runwright.saved.uses import reads_since
from runwright.settings.saved import SavedSettings
from runwright.store.durability import sync_on_commit
from runwright.store.notifications import INCIDENTS, notify
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import DUE_TOPIC, schedules
from runwright.tools.source import SAVED

MAX_SKIPS_COUNTED = 10_000
MOST_TRIES_IN_THE_WAY = 32
"""About a day's tries. After that, an event that still fails lets those behind it pass."""
SMALL_CORRECTION = timedelta(hours=3)
SAVE_ELSEWHERE = (
    "Save the code under another name, or have the user save it with `runwright tools save`."
)
HEALTH = ("failures", "problem", "retry_at", "is_paused", "misfit")

_BY_ID = (
    select(schedules)
    .with_for_update()
    .where(schedules.c.id == bindparam("schedule"), schedules.c.owner == bindparam("user"))
)
_CHANGE = update(schedules).where(schedules.c.id == bindparam("schedule"))
_ENDING = select(
    *runs.c["status", "summary", "error", "error_code", "finished_at", "spec", "data"]
).where(runs.c.id == bindparam("run"))


@dataclass
class LockedSchedule:
    """A schedule's row, inside a transaction. `save` writes what has changed."""

    queue: QueueWriter
    settings: SavedSettings
    row: Row[Any]
    changes: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, column: str) -> Any:
        return self.changes.get(column, getattr(self.row, column))

    @property
    def cron(self) -> Cron:
        return Cron(self["cron"], self["timezone"])

    @property
    def connection(self) -> Connection:
        return self.queue.connection

    @property
    def _tool(self) -> SavedTool:
        return storage.find(self.connection, self.row.owner, self.row.tool)

    def save(self) -> None:
        if changes := {k: v for k, v in self.changes.items() if v != getattr(self.row, k)}:
            stamp = {"schedule": self.row.id, "changed_at": now()}
            self.connection.execute(_CHANGE, changes | stamp)
        if changes.get("due_at"):
            notify(self.connection, DUE_TOPIC)
        if not changes.keys().isdisjoint(HEALTH):
            notify(self.connection, INCIDENTS)

    def advance(self) -> None:
        """Fires if something is due and the last firing is over. Late ticks become one firing."""
        if not self.record_last_firing():
            return
        moment = now()
        if not self["due_at"] or self["due_at"] > moment:
            return
        if self["next_run"] and self["next_run"] <= moment:
            self._fire_tick(moment)
        elif self["open_tick"]:
            self._fire("retry", self["open_tick"])
        elif not self._fire_event():
            self.plan()

    def fire_now(self) -> str:
        """Fires for a person. If a tick or an event has failed, this is its retry."""
        if not self.record_last_firing():
            raise Conflict(
                f"The last firing, run {self['last_run_id']}, hasn't ended, and firings don't "
                "overlap. `runwright runs show` says what it waits for, and `runs cancel` ends it."
            )
        if self["cron"]:
            return self._fire("hand", self["open_tick"])
        self.catch_up()
        if run_id := self._fire_event("hand"):
            return run_id
        raise Conflict(
            "This schedule fires for events, and none waits or has failed. `runwright schedules "
            f"events {self.row.id}` lists the past ones, and `schedules replay` runs one again."
        )

    def record_last_firing(self) -> bool:
        """Count the last firing's result if it has ended. Return False if it is still going."""
        if self["last_run_counted"]:
            return True
        run = self.connection.execute(_ENDING, {"run": self["last_run_id"]}).first()
        if run and run.status in UNFINISHED:
            return False
        self.changes |= {"last_run_counted": True, "retry_at": None}
        if run is None or run.error_code in ("canceled", "denied"):  # A person has decided that.
            self._close("skipped")
            if not self["cron"] or (run and run.error_code == "denied"):
                self._end_failures()
        elif run.status == "completed":
            self._close("done")
            self._end_failures()
            self.changes["failures"] = 0
            if self["is_paused"] and self["problem"]:
                self.changes["problem"] = "Its last firing succeeded, but it is still paused."
        else:
            self._record_failure(run)
        return True

    def plan(self, tick_not_before: datetime | None = None) -> None:
        """Works out when the schedule fires next."""
        times = [self["retry_at"]]
        if self["next_run"]:
            times.append(max(self["next_run"], tick_not_before or self["next_run"]))
        elif not (self["cron"] or self["retry_at"]):
            times.append(events.first(self.connection, self.row.id, "waiting") and now())
        self.changes["due_at"] = (
            None if self["is_paused"] else min(filter(None, times), default=None)
        )

    def note_problem(self, problem: str | None) -> None:
        """Stores why the schedule needs a person. Events that have failed always count as that."""
        if not self["is_paused"]:
            if problem is None and not self["cron"]:
                problem = events.describe_failed(self.connection, self.row.id)
            self.changes["problem"] = problem

    def add_event(self, content: JsonObject, delivery: str | None = None) -> str:
        """Puts an event at the end of the line, and returns its id."""
        most, number = self.settings.max_waiting_events, self["event_count"] + 1
        if number > most and events.count(self.connection, self.row.id, "waiting") >= most:
            raise LimitExceeded(
                f"{most:,} events wait already, which is the limit (--max-waiting-events)."
            )
        self.changes["event_count"] = number
        if not (self["due_at"] or self["is_paused"]):
            self.changes["due_at"] = now()
        return events.add(self.connection, self.row, number, content, delivery)

    def replay_event(self, event_id: str) -> None:
        self._check_not_running(event_id)
        events.change(self.connection, event_id, "waiting", tries=0)
        self.changes["retry_at"] = self["retry_at"] and now()
        self.plan()

    def skip_event(self, event_id: str) -> None:
        self._check_not_running(event_id)
        if events.find(self.connection, self.row.owner, event_id).state == "done":
            raise Conflict(f"The event {event_id} is done already.")
        events.change(self.connection, event_id, "skipped")
        head = events.first(self.connection, self.row.id, "waiting")
        if not (head and head.tries):  # Nothing is left that is being tried again.
            self.changes["retry_at"] = None
            self._end_failures()
            self.plan()

    def edit(self, changes: dict[str, Any]) -> None:
        """Apply the changes. A firing that is still queued gets the new rights too."""
        self.record_last_firing()
        self.changes |= changes | ({"misfit": None} if "arguments" in changes else {})
        if "cron" in changes and self["next_run"]:
            self.set_next_tick(now())
        connection = self.connection
        run = self["last_run_id"] and lifecycle.load(connection, self["last_run_id"], lock=True)
        if run and run.status == "queued":
            tool = storage.find(connection, run.user, run.spec["tool"], run.spec["version"])
            rights = Rights.from_json(self["rights"])
            given = rights.inside_tool(tool.name, tool.uses, None).to_json()
            place = {"queue": None, "waiting_for": None, "needs": tool_run.needs_of(tool, rights)}
            lifecycle.change(connection, run, rights=given, **place)
        self.catch_up()
        sync_on_commit(connection)

    def set_next_tick(self, after: datetime) -> None:
        self.changes["next_run"] = self.cron.next_after(after) if self["cron"] else None
        self.plan()

    def pause(self, problem: str | None = None) -> None:
        self.changes |= dict.fromkeys(("next_run", "due_at", "retry_at"))
        self.changes |= {"is_paused": True, "problem": problem}
        sync_on_commit(self.connection)

    def resume(self) -> None:
        """Resume from the next tick, and try what has failed at once. Events have waited."""
        self.record_last_firing()
        events.end_refusal(self.connection, self.row.id)
        if self["is_paused"]:
            self.changes |= {"is_paused": False, "failures": 0, "problem": None}
            self.set_next_tick(now())
        self.catch_up()

    def delete(self) -> None:
        """Delete the schedule, and cancel its unfinished firing."""
        if run_id := self["last_run_id"]:
            lifecycle.cancel(self.connection, self.row.owner, run_id, "Its schedule was deleted.")
        self.pause()
        notify(self.connection, INCIDENTS)
        self.connection.execute(delete(schedules).where(schedules.c.id == self.row.id))

    def catch_up(self) -> None:
        self.save()
        events.catch_up(self.connection, self.row.id)
        self.row, self.changes = _locked_row(self.connection, self.row.owner, self.row.id), {}

    def follow_corrected_clock(self) -> None:
        """Brings the schedule's times back, if the clock has been set back since they were stored.

        After a small correction, the one tick that comes round again doesn't fire a second time.
        """
        moment = now()
        if (back := (self["changed_at"] or moment) - moment) <= CORRECTION:
            return
        self.changes |= {"changed_at": moment, "retry_at": self["retry_at"] and moment}
        if self["succeeded_tick"] and self["succeeded_tick"] > moment:
            self.changes["succeeded_tick"] = storage.last_success(self.connection, self.row, moment)
        if self["next_run"]:
            first, second = itertools.islice(self.cron.ticks_after(moment), 2)
            if back >= SMALL_CORRECTION or second < self["next_run"]:
                self.changes["next_run"] = first
        self.plan()

    def _fire_tick(self, moment: datetime) -> None:
        """Fires the last tick that is due. Earlier ones, also a failed one, are merged into it."""
        due = self["next_run"]
        if self["open_tick"]:
            self._close("skipped")
        late = itertools.islice(self.cron.ticks_after(due), MAX_SKIPS_COUNTED)
        skipped = sum(1 for _ in itertools.takewhile(lambda tick: tick <= moment, late))
        self.changes["skipped"] = self["skipped"] + skipped
        self.changes["next_run"] = self.cron.next_after(moment)
        self._fire("tick", self.cron.last_until(moment, due) if skipped else due)

    def _fire_event(self, started_by: StartedBy | None = None) -> str | None:
        if (event := events.first(self.connection, self.row.id, "waiting")) is None:
            self.changes["retry_at"] = None
            return None
        kind: StartedBy = "retry" if event.run_id else "webhook" if self["webhook"] else "watch"
        with tracing.under(event.trace):
            run_id = self._fire(started_by or kind, event.received_at, event.id)
        events.change(self.connection, event.id, "running", tries=event.tries + 1, run_id=run_id)
        return run_id

    def _fire(
        self, started_by: StartedBy, tick: datetime | None, event_id: str | None = None
    ) -> str:
        row, trigger = self.row, Trigger(started_by, now(), self.row.id, tick, event_id)
        new = tool_run.new_run(
            self.settings,
            row.owner,
            self._tool,
            json.loads(self["arguments"]),
            Rights.from_json(self["rights"]),
            min(self["max_usd"], self.settings.max_usd_per_run),
            trigger,
        )
        run_id = self.queue.submit(row.owner, new)
        self.changes |= {"open_event": event_id} if event_id else {"open_tick": tick or trigger.at}
        self.changes |= {"last_run_id": run_id, "last_run_counted": False}
        self.changes["due_at"] = self["next_run"]
        return run_id

    def _close(self, state: EventState) -> None:
        """Ends the open tick or event, and drops its writes unless its work may be done again.

        A skipped event may be replayed, and `job.since` gives a skipped tick's work to the next.
        """
        if event_id := self["open_event"]:
            events.change(self.connection, event_id, state, problem=None)
        if state == "done" or not (event_id or reads_since(self._tool)):
            carried.drop(
                self.connection, self.row.owner, carried.OF_FIRING + (event_id or self.row.id)
            )
        self.changes |= {"open_tick": None, "open_event": None}
        self.plan()

    def _end_failures(self) -> None:
        """Ends a row of failures, since nothing is left to try again."""
        self.note_problem(None)
        self.changes["failures"] = self["failures"] if self["problem"] else 0

    def _record_failure(self, run: Row[Any]) -> None:
        self.changes["failures"] = tries = failures = self["failures"] + 1
        cause, may_pass = judge_failure(run, is_gated=not self["rights"].get("allow_network"))
        count = (
            f"{failures} failed firings in a row. The last" if failures > 1 else "A firing failed"
        )
        problem: str | None = f"{count}: {cause}"
        is_mended = run.spec["version"] != self._tool.version
        if self["watch"]:
            is_mended |= events.take_back_changed_files(self.connection, self.row.id)
        is_retried = bool((may_pass or is_mended) and (self["open_tick"] or self["open_event"]))
        if event_id := self["open_event"]:
            tries = events.find(self.connection, self.row.owner, event_id).tries
            if tries >= MOST_TRIES_IN_THE_WAY and events.first(
                self.connection, self.row.id, "waiting"
            ):
                is_retried = False
            cause = cause if is_retried else cause.replace(ITEMS_FAILED, "failed.")
            events.change(
                self.connection, event_id, "waiting" if is_retried else "failed", problem=cause
            )
            self.changes["open_event"] = None
            problem = problem if is_retried else None
        if self["is_paused"]:
            if self["problem"]:
                self.changes["problem"] = f"It is still paused. {count}: {cause}"
            return
        self.note_problem(problem)
        ended, delay = min(run.finished_at, now()), delay_after(tries)
        asked = ended + timedelta(seconds=run.data.get("retry_after", 0))
        later = ended if is_mended else max(ended + delay, asked)
        self.changes["retry_at"] = later if is_retried else None
        # Only ticks that come more often than the retries are slowed down.
        after_next = self["next_run"] and self.cron.next_after(self["next_run"])
        self.plan(later if after_next and after_next - self["next_run"] < delay else asked)
        if failures >= (self.settings.max_schedule_failures or math.inf):
            self.pause(f"Paused{' after' if failures > 1 else '.'} {count}: {cause}")

    def _check_not_running(self, event_id: str) -> None:
        if not self.record_last_firing() and self["open_event"] == event_id:
            raise Conflict(
                f"The event {event_id} is being handled. Wait for that, or give it up with "
                f"`runwright runs cancel {self['last_run_id']}`."
            )


def lock(
    queue: QueueWriter, settings: SavedSettings, user: str, schedule_id: str
) -> LockedSchedule:
    schedule = LockedSchedule(queue, settings, _locked_row(queue.connection, user, schedule_id))
    schedule.follow_corrected_clock()
    return schedule


def _locked_row(connection: Connection, user: str, schedule_id: str) -> Row[Any]:
    row = connection.execute(_BY_ID, {"schedule": schedule_id, "user": user}).first()
    if row is None:
        raise not_found(connection, user, schedule_id)
    return row


def schedules_of_tool(connection: Connection, user: str, name: str) -> Sequence[Row[Any]]:
    query = select(schedules).where(schedules.c.owner == user, schedules.c.tool == name)
    return connection.execute(query).all()


def schedules_reaching(connection: Connection, user: str, name: str) -> Sequence[Row[Any]]:
    """List the schedules of this tool, and of the tools that may call it."""
    tools = storage.latest(connection, user)
    names = [name, *(each.name for each in tools if is_in_uses(each.uses, SAVED, name))]
    query = select(schedules).where(schedules.c.owner == user, schedules.c.tool.in_(names))
    return connection.execute(query).all()


def check_rights(rows: Sequence[Row[Any]], ours: Rights, way_on: str = SAVE_ELSEWHERE) -> None:
    """Raise if a schedule has more rights than `ours`, since whoever changes it would gain them."""
    for row in rows:
        theirs = Rights.from_json(row.rights)
        if more := theirs.exceeds(ours):
            raise InvalidInput(
                f"The schedule {row.id} runs {row.tool} with rights that this server lacks "
                f"({', '.join(map(theirs.describe, more))}). {way_on}"
            )


def not_found(connection: Connection, user: str, schedule_id: str) -> NotFound:
    """Builds the error for an unknown id. People often give the job's name instead."""
    name = python_name(schedule_id.strip().lower())
    rows = connection.execute(select(*schedules.c["id", "tool"]).filter_by(owner=user))
    if ids := [row.id for row in rows if python_name(row.tool.lower()) == name]:
        return NotFound(
            f"{schedule_id[:100]!r} is a tool. Give its schedule's id: {' or '.join(ids[:10])}."
        )
    return NotFound(
        f"No schedule has the id {schedule_id[:100]!r}. schedule_list and "
        "`runwright schedules list` show yours."
    )
