"""The stored events of schedules. Lock a schedule's row before you change its events."""

import hashlib
import json
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from runwright import tracing
from runwright.clock import now
from runwright.errors import NotFound
from runwright.json_values import JsonObject
from runwright.saved.records import EventState, ScheduleEvent
from runwright.store.database import upsert
from runwright.store.notifications import INCIDENTS, notify
from runwright.store.tables.saved import DUE_TOPIC, schedule_events, schedules
from runwright.unicode import to_utf8

_E = schedule_events.c
_ITS = _E.schedule_id == bindparam("schedule")
_IN_STATE = (_ITS, _E.state == bindparam("in_state"))
_OUTLINE = select(*(column for column in _E if column.name != "content")).where(_E.number > 0)
_FIRST = _OUTLINE.where(*_IN_STATE).order_by(_E.number).limit(1)
_BY_ID = _OUTLINE.where(_E.id == bindparam("event"), _E.owner == bindparam("user"))
_COUNT = select(func.count()).where(*_IN_STATE)
_DELIVERED = select(_E.id).where(_ITS, _E.delivery == bindparam("its_delivery"))
_ADD = insert(schedule_events)
_CHANGE = update(schedule_events).where(_E.id == bindparam("event"))
_RETRY_FAILED = update(schedule_events).where(_ITS, _E.state == "failed")
WAITING = (
    select(func.count())
    .where(_E.schedule_id == schedules.c.id, _E.state == "waiting")
    .scalar_subquery()
    .label("waiting_events")
)
IS_REFUSING = select(_E.id).where(_E.id == schedules.c.id + "-0").exists().label("is_refusing")
"""These two are columns for a query of schedules."""


def add(
    connection: Connection,
    schedule: Row[Any],
    number: int,
    content: JsonObject,
    delivery: str | None,
) -> str:
    event_id = f"{schedule.id}-{number}"
    place = {"id": event_id, "owner": schedule.owner, "schedule_id": schedule.id, "number": number}
    facts = {"delivery": delivery and _hashed(delivery), "received_at": now()}
    facts["trace"] = tracing.current()
    connection.execute(
        _ADD, place | facts | {"state": "waiting", "tries": 0, "content": json.dumps(content)}
    )
    return event_id


def note_refusal(connection: Connection, schedule: Row[Any], reason: str) -> None:
    """Stores why a webhook's delivery was refused, unless an earlier refusal is still on record."""
    row = {"id": f"{schedule.id}-0", "owner": schedule.owner, "schedule_id": schedule.id}
    row |= {"number": 0, "state": "refused", "problem": reason, "received_at": now()}
    first = upsert(connection, schedule_events).on_conflict_do_nothing()
    connection.execute(first, row | {"tries": 0, "content": "null"})
    notify(connection, INCIDENTS)


def end_refusal(connection: Connection, schedule_id: str) -> None:
    connection.execute(delete(schedule_events).filter_by(id=f"{schedule_id}-0"))
    notify(connection, INCIDENTS)


def delivered(connection: Connection, schedule_id: str, delivery: str) -> str | None:
    """Returns the id of the event that the sender has delivered under this id before, if any."""
    wanted = {"schedule": schedule_id, "its_delivery": _hashed(delivery)}
    event_id: str | None = connection.scalar(_DELIVERED, wanted)
    return event_id


def first(connection: Connection, schedule_id: str, state: EventState) -> Row[Any] | None:
    return connection.execute(_FIRST, {"schedule": schedule_id, "in_state": state}).first()


def count(connection: Connection, schedule_id: str, state: EventState) -> int:
    return connection.execute(_COUNT, {"schedule": schedule_id, "in_state": state}).scalar_one()


def find(connection: Connection, user: str, event_id: str) -> ScheduleEvent:
    row = connection.execute(_BY_ID, {"event": event_id.strip().lower(), "user": user}).first()
    if row is None:
        raise NotFound(
            f"No event has the id {event_id[:100]!r}. `runwright schedules events ID` lists a "
            "schedule's."
        )
    return ScheduleEvent(event_id=row.id, **row._asdict())


def latest(
    connection: Connection,
    schedule_id: str,
    state: EventState | None,
    limit: int,
    before: int | None,
) -> list[ScheduleEvent]:
    query = _OUTLINE.where(*(_IN_STATE if state else [_ITS])).order_by(_E.number.desc())
    query = query.where(_E.number < before) if before else query
    rows = connection.execute(query.limit(limit), {"schedule": schedule_id, "in_state": state})
    return [ScheduleEvent(event_id=row.id, **row._asdict()) for row in rows]


def paths_by_event(
    connection: Connection, schedule_id: str, state: EventState, *conditions: Any
) -> dict[str, list[str]]:
    """Returns the paths of each of a watch's events in that state."""
    query = select(_E.id, _E.content).where(*_IN_STATE, *conditions)
    rows = connection.execute(query, {"schedule": schedule_id, "in_state": state})
    return {row.id: json.loads(row.content)["paths"] for row in rows}


def set_paths(connection: Connection, event_id: str, paths: list[str]) -> None:
    """Replaces the paths of a watch's event. With none, the event is deleted."""
    if paths:
        connection.execute(_CHANGE, {"event": event_id, "content": json.dumps({"paths": paths})})
    else:
        connection.execute(delete(schedule_events).filter_by(id=event_id))


def take_back_changed_files(connection: Connection, schedule_id: str) -> bool:
    """Takes the running event's files out of later events, and says whether there were any.

    They have changed during its firing. If that has failed, only its retry knows what was sent.
    """
    own = set[str]().union(*paths_by_event(connection, schedule_id, "running").values())
    untried = paths_by_event(connection, schedule_id, "waiting", _E.run_id.is_(None))
    sharing = {key: paths for key, paths in untried.items() if not own.isdisjoint(paths)}
    for key, paths in sharing.items():
        set_paths(connection, key, [path for path in paths if path not in own])
    return bool(sharing)


def change(connection: Connection, event_id: str, state: EventState, **more: object) -> None:
    connection.execute(_CHANGE, {"event": event_id, "state": state, **more})


def describe_failed(connection: Connection, schedule_id: str) -> str | None:
    """Says that events have been set aside, and what to do about them. None if there are none."""
    if (event := first(connection, schedule_id, "failed")) is None:
        return None
    more = count(connection, schedule_id, "failed") - 1
    return (
        f"The event {event.id}{f' and {more} more' if more else ''} failed: {event.problem} "
        f"Mend the tool, or use `runwright schedules replay` or `skip` with {event.id}."
    )


def catch_up(connection: Connection, schedule_id: str) -> None:
    """Has a schedule try its failed tick or events again at once, since something was mended."""
    this = schedules.c.id == schedule_id
    if row := connection.execute(select(schedules).where(this).with_for_update()).first():
        again = {"schedule": schedule_id, "state": "waiting", "tries": 0}
        has_events = connection.execute(_RETRY_FAILED, again).rowcount
        has_tick = row.open_tick and row.last_run_counted
        if (has_events or has_tick or row.retry_at) and not row.is_paused:
            times = {"due_at": now(), "retry_at": row.retry_at and now()}
            connection.execute(update(schedules).where(this), times)
            notify(connection, DUE_TOPIC)


def _hashed(delivery: str) -> str:
    return hashlib.sha256(to_utf8(delivery)).hexdigest()[:32]
