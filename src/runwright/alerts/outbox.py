"""The transactions of the outbox, which keeps each message until its channel has taken it.

A message is stored once for each channel that any process has registered. One process at a time
sends to a channel, oldest message first.
"""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Literal

from sqlalchemy import Connection, delete, func, insert, select, text, update

from runwright.alerts.records import StoredRow
from runwright.clock import now
from runwright.json_values import JsonObject
from runwright.store.notifications import INCIDENTS, notify
from runwright.store.tables.alerts import announcements, channels, incidents, outbox

ChannelKind = Literal["notify", "webhook", "phone", "heartbeat"]

TOPIC = "outbox"
POSTGRES_LOCK_ID = 0x616C6572
KEPT = timedelta(days=30)
"""How long closed incidents, unsent messages and channels that no process has are kept."""
IN_USE = timedelta(hours=2)
"""A process registers its channels every hour. Those of a killed one lapse after this long."""
SENT_KEPT = timedelta(hours=1)
LONGEST_PAUSE = timedelta(hours=1)
MESSAGES_AT_ONCE = 100

_C, _O = channels.c, outbox.c


def lock(connection: Connection) -> None:
    """Lets one transaction at a time decide what to tell. On SQLite every write is alone."""
    if connection.dialect.name == "postgresql":
        connection.execute(text("SELECT pg_advisory_xact_lock(:id)"), {"id": POSTGRES_LOCK_ID})


def register(connection: Connection, user: str, own: Sequence[JsonObject]) -> None:
    """Stores that this process has these channels, each with an `id`, a `kind` and a `name`.

    A new address may be the correction of one that fails, so it gets that one's unsent messages.
    A new phone is sent the approvals that wait, as if their daily reminder were due.
    """
    for channel in own:
        seen = channel | {"owner": user, "seen_at": now()}
        if connection.execute(update(channels).filter_by(id=channel["id"]).values(seen)).rowcount:
            continue
        connection.execute(insert(channels), seen | {"failures": 0})
        if channel["kind"] == "phone":
            asked = update(announcements).filter_by(owner=user, kind="phone")
            connection.execute(asked.values(told_at=now() - timedelta(days=1)))
        failing = select(_C.id).filter_by(owner=user, kind=channel["kind"]).where(_C.failures > 0)
        last = failing.order_by(_C.due_at.desc()).limit(1).scalar_subquery()
        unsent = select(outbox).where(_O.channel == last, ~_O.is_sent).order_by(_O.id)
        for row in connection.execute(unsent).all():
            put(connection, channel["id"], row.owner, row.message)


def give_up(connection: Connection, ids: Collection[str]) -> None:
    """Stores that this process no longer sends to these channels. Any other registers them anew.

    They are still left messages about incidents, since the process may only be restarting.
    """
    if ids:
        connection.execute(update(channels).where(_C.id.in_(ids)).values(seen_at=now() - IN_USE))
        notify(connection, INCIDENTS)


def in_use(connection: Connection) -> set[str]:
    """Returns the ids of the channels that a running process has."""
    return set(connection.scalars(select(_C.id).where(_C.seen_at > now() - IN_USE)))


def registered(connection: Connection, kind: ChannelKind) -> Sequence[StoredRow]:
    return connection.execute(select(_C.id, _C.owner).where(_C.kind == kind)).all()


def put(
    connection: Connection, channel: str, user: str, message: JsonObject, sender: str | None = None
) -> None:
    row = {"channel": channel, "owner": user, "sender": sender, "message": message}
    connection.execute(insert(outbox), row | {"created_at": now(), "failures": 0, "is_sent": False})
    notify(connection, TOPIC)


def sent_in_last_hour(connection: Connection, user: str, sender: str) -> int:
    """Counts a saved tool's messages, on the channel that has had the most."""
    recent = _O.created_at.between(now() - SENT_KEPT, now())
    query = select(func.count()).where(_O.owner == user, _O.sender == sender, recent)
    return max(connection.scalars(query.group_by(_O.channel)), default=0)


def with_work(connection: Connection, ids: Collection[str]) -> Sequence[StoredRow]:
    """Returns those of the channels that have unsent messages."""
    unsent = select(_O.id).where(_O.channel == _C.id, ~_O.is_sent).exists()
    return connection.execute(select(channels).where(_C.id.in_(ids), unsent)).all()


def claim(connection: Connection, channel: StoredRow, process: str) -> Sequence[StoredRow]:
    """Takes a channel and returns its oldest messages, unless its row has changed since."""
    same = (
        each.is_not_distinct_from(getattr(channel, each.name)) for each in _C["process", "due_at"]
    )
    taking = update(channels).where(_C.id == channel.id, *same).values(process=process)
    if not connection.execute(taking).rowcount:
        return []
    unsent = select(outbox).where(_O.channel == channel.id, ~_O.is_sent).order_by(_O.id)
    if not (messages := connection.execute(unsent.limit(MESSAGES_AT_ONCE)).all()):
        release(connection, channel.id, None, 0)
    return messages


def mark(connection: Connection, message_id: int, *, is_sent: bool) -> None:
    ending = {"is_sent": True, "message": {}} if is_sent else {"failures": _O.failures + 1}
    connection.execute(update(outbox).where(_O.id == message_id).values(ending))


def release(connection: Connection, channel: str, problem: str | None, pause: float) -> None:
    """Ends a process's turn at a channel. After a `problem`, the next one waits `pause` seconds."""
    due_at = now() + timedelta(seconds=min(pause, LONGEST_PAUSE.seconds)) if problem else None
    ending = {"problem": problem, "due_at": due_at, "failures": _C.failures + 1 if problem else 0}
    connection.execute(update(channels).where(_C.id == channel).values(process=None, **ending))


def take_turn(connection: Connection, channel: str, every: timedelta) -> bool:
    """Says whether this process may use a channel now. If so, no other may for `every`."""
    is_due = _C.due_at.is_(None) | ~_C.due_at.between(now(), now() + every)
    taking = update(channels).where(_C.id == channel, is_due).values(due_at=now() + every)
    return bool(connection.execute(taking).rowcount)


def prune(connection: Connection) -> None:
    sent = _O.is_sent & (_O.created_at < now() - SENT_KEPT)
    connection.execute(delete(outbox).where(sent | (_O.created_at < now() - KEPT)))
    connection.execute(delete(channels).where(_C.seen_at < now() - KEPT))
    connection.execute(delete(incidents).where(incidents.c.closed_at < now() - KEPT))
