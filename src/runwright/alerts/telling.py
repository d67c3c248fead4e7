"""Decides what people are told, in the transaction that opens and closes incidents.

The messages enter the outbox in that transaction too, so no crash loses or doubles one, whichever
processes take part.
"""

import json
import secrets
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import Connection, delete, func, insert, select, update

from runwright.alerts import outbox
from runwright.alerts.causes import LAST_FIRING, is_ready_to_tell
from runwright.alerts.channels import notification
from runwright.alerts.records import Cause, StoredRow, WebhookEvent
from runwright.clock import local_time, now
from runwright.gate.approvals.display import on_one_line
from runwright.json_values import JsonObject
from runwright.store.tables.alerts import announcements, incidents
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import schedules
from runwright.store.tables.tools import tool_calls

DAY = timedelta(days=1)
EPISODES_A_DAY = 2
FLAPPING_DELAY = timedelta(hours=1)
"""How long an incident must last to be told, once its subject has had `EPISODES_A_DAY`."""
MORE_APPROVALS_DELAY = timedelta(minutes=15)
MOST_SEPARATE = 3
MOST_LISTED = 20
MOST_ON_PHONE = 10
LONGEST_CAUSE = 500
SHORTEST_HIDDEN = 6
MOST_CALLS_HIDDEN = 20
FAILURES = ("failing", "paused", "sign_in")
QUESTIONS = ("approval", "outcome")
NEED_A_MEND = ("sign_in", "missing_tool", "arguments")
"""The kinds that no retry mends. An open incident that becomes one of them is told again."""

_I = incidents.c


@dataclass(frozen=True)
class _News:
    level: str
    title: str
    lines: list[str]
    """These are only for the incident's own user."""
    path: str


def reconcile(connection: Connection, causes: Sequence[Cause]) -> list[Cause]:
    """Makes the open incidents those of `causes`, and stores the messages that are due.

    Returns the causes that have outlasted their grace.
    """
    rows = connection.execute(select(incidents).where(_I.closed_at.is_(None)))
    known = {(row.owner, row.subject): row for row in rows}
    listeners = outbox.registered(connection, "notify")
    news: dict[str, list[_News]] = defaultdict(list)
    lasting = []
    for cause in causes:
        row = known.pop((cause.user, cause.subject), None) or _open(connection, cause)
        if _has_passed(cause.grace, row.opened_at):
            lasting.append(cause)
        changes: JsonObject = {}
        if _has_new_kind(row, cause):
            changes |= {"kind": cause.kind, "title": cause.title}
        event = cause.event
        if event and event.name != row.event and _post(connection, cause.user, event):
            changes["event"] = event.name
        if listeners and _is_due(connection, row, cause):
            news[cause.user].append(_opening(connection, row, cause))
            changes["told_at"] = now()
        if changes:
            connection.execute(update(incidents).where(_I.id == row.id).values(changes))
    for row in known.values():
        connection.execute(update(incidents).where(_I.id == row.id).values(closed_at=now()))
        if row.told_at and row.kind not in QUESTIONS:
            news[row.owner].append(_closing(connection, row))
    for user, items in news.items():
        for listener in listeners:
            for message in _messages(items, None if listener.owner == user else user):
                outbox.put(connection, listener.id, user, message)
    questions = [each for each in causes if each.waiting]
    _post_approvals(connection, questions)
    _ring_phones(connection, questions)
    return lasting


def _open(connection: Connection, cause: Cause) -> StoredRow:
    row = {"id": secrets.token_hex(6), "owner": cause.user, "tool": cause.job, "opened_at": now()}
    row |= {name: getattr(cause, name) for name in ("subject", "kind", "title", "schedule_id")}
    return connection.execute(insert(incidents).values(row).returning(incidents)).one()


def _has_passed(delay: timedelta, moment: datetime) -> bool:
    return abs(now() - moment) >= delay  # The clock may also have been set back.


def _has_new_kind(row: StoredRow, cause: Cause) -> bool:
    """Says whether an incident's kind has changed. An outage doesn't replace a refused key."""
    return row.kind != cause.kind and (row.kind, cause.kind) != ("sign_in", "failing")


def _is_due(connection: Connection, row: StoredRow, cause: Cause) -> bool:
    if cause.may_pass:
        return False
    if row.told_at:
        if cause.kind in NEED_A_MEND and _has_new_kind(row, cause):
            return True
        delay = MORE_APPROVALS_DELAY if cause.waiting else timedelta()
        is_worse = cause.changed_at is not None and row.told_at < cause.changed_at <= now()
        return _has_passed(delay if is_worse else DAY, row.told_at)
    if cause.kind == "refused":  # Anyone who knows the address can cause this, again and again.
        return not _is_flapping(connection, row, episodes=1)
    if cause.kind not in (*QUESTIONS, "paused") and _is_flapping(connection, row):
        return _has_passed(FLAPPING_DELAY, row.opened_at)
    return _has_passed(cause.grace, row.opened_at)


def _is_flapping(connection: Connection, row: StoredRow, episodes: int = EPISODES_A_DAY) -> bool:
    ended = (_I.owner == row.owner, _I.subject == row.subject, _I.closed_at > now() - DAY)
    query = select(func.count()).where(*ended, _I.told_at.is_not(None))
    return connection.execute(query).scalar_one() >= episodes


def _opening(connection: Connection, row: StoredRow, cause: Cause) -> _News:
    detail = " ".join(_without_arguments(connection, cause).split())
    lines = [on_one_line(detail)[:LONGEST_CAUSE], cause.fix]
    is_reminder = row.told_at and _has_passed(DAY, row.told_at)
    if is_reminder:
        lines.append(f"This has been so since {local_time(row.opened_at, zone=True)}.")
    title = f"Reminder: {cause.title}" if is_reminder else cause.title
    return _News("warning" if cause.waiting else "failure", title, lines, cause.path)


def _closing(connection: Connection, row: StoredRow) -> _News:
    """Says that an incident is over, and claims a recovery only if a firing has succeeded."""
    query = select(runs.c.status, schedules.c.is_paused)
    query = query.select_from(schedules.outerjoin(runs, runs.c.id == LAST_FIRING))
    schedule = connection.execute(query.where(schedules.c.id == row.schedule_id)).first()
    title, lines = f"No longer so: {row.title}", ["The incident is closed."]
    closed = f"The incident of {row.tool} is closed"
    if row.schedule_id and (schedule is None or schedule.is_paused):
        title, lines = closed, ["Its schedule was paused or deleted."]
    elif row.kind in FAILURES and schedule and schedule.status == "completed":
        title, lines = f"{row.tool} works again", ["It has recovered: a firing has succeeded."]
    elif row.kind in FAILURES:
        title, lines = closed, ["Nothing is left to mend or retry. No firing has succeeded since."]
    if _is_flapping(connection, row):
        lines.append("This keeps coming back. For a day, you hear of it only if it lasts an hour.")
    return _News("success", title, lines, f"/saved/{row.tool}" if schedule else "/")


def _without_arguments(connection: Connection, cause: Cause) -> str:
    """Returns the cause without any argument of its schedule or of a failed call."""
    if cause.kind not in FAILURES:
        return cause.detail
    given = connection.scalar(select(schedules.c.arguments).filter_by(id=cause.schedule_id))
    failed = select(tool_calls.c.detail).filter_by(run_id=cause.run_id)
    failed = failed.where(tool_calls.c.outcome != "ok").limit(MOST_CALLS_HIDDEN)
    values = [json.loads(given or "{}")]
    if cause.run_id:  # Otherwise the query would find the calls that belong to no run.
        values += [json.loads(each)["arguments"] for each in connection.scalars(failed) if each]
    detail = cause.detail
    for text in sorted(set(_texts_in(values)), key=len, reverse=True):
        for spelling in (text, " ".join(text.split()), repr(text)[1:-1], json.dumps(text)[1:-1]):
            if len(spelling) >= SHORTEST_HIDDEN and spelling != cause.job:
                detail = detail.replace(spelling, "[…]")
    return detail


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)
    elif isinstance(value, str | int | float):
        yield str(value)


def _messages(items: list[_News], stranger: str | None) -> list[JsonObject]:
    """Words one user's news for a channel. If that is another user's, it gets only the titles."""
    whose = f"This is a job of the user {stranger}, who can see the cause."
    if len(items) <= MOST_SEPARATE:
        return [
            notification(n.level, n.title, whose if stranger else "\n".join(n.lines), n.path)
            for n in items
        ]
    lines = [n.title if stranger else f"{n.title}: {n.lines[0][:150]}" for n in items[:MOST_LISTED]]
    lines.append(f"These are the user {stranger}'s." if stranger else "See `runwright status`.")
    level = "success" if all(each.level == "success" for each in items) else "failure"
    return [notification(level, f"News of {len(items)} incidents", "\n".join(lines), "/")]


def _post(connection: Connection, user: str, event: WebhookEvent) -> bool:
    """Stores an event for each webhook. Returns False if there is none."""
    body = {"id": uuid.uuid4().hex, "event": event.name, "user": user, "text": event.text}
    for webhook in (webhooks := outbox.registered(connection, "webhook")):
        outbox.put(connection, webhook.id, user, body | event.fields)
    return bool(webhooks)


def _post_approvals(connection: Connection, causes: list[Cause]) -> None:
    """Gives the webhook one event for each user's approvals that have begun to wait."""
    told, new = _announced(connection, "webhook"), defaultdict[str, list[StoredRow]](list)
    for cause in causes:
        new[cause.user] += [each for each in cause.waiting if told.pop(each.id, None) is None]
    for user, waiting in new.items():
        if waiting and _post(connection, user, _approval_event(user, waiting)):
            for approval in waiting:
                _note(connection, "webhook", user, approval.id)
    _forget(connection, "webhook", told)


def _ring_phones(connection: Connection, causes: list[Cause]) -> None:
    """Sends each waiting approval to its user's phone, again each day, and at last how it ended."""
    told, phones = _announced(connection, "phone"), outbox.registered(connection, "phone")

    def ring(user: str, approval_id: str, *, has_ended: bool = False) -> bool:
        message = {"approval_id": approval_id, "has_ended": has_ended}
        for phone in (own := [each for each in phones if each.owner == user]):
            outbox.put(connection, phone.id, user, message)
        return bool(own)

    for cause in causes:
        room = MOST_ON_PHONE - sum(each.id in told for each in cause.waiting)
        for approval in cause.waiting:
            if earlier := told.pop(approval.id, None):
                if _has_passed(DAY, earlier.told_at) and ring(cause.user, approval.id):
                    again = update(announcements).filter_by(approval_id=approval.id)
                    connection.execute(again.values(told_at=now()))
            elif room > 0 and is_ready_to_tell(approval) and ring(cause.user, approval.id):
                _note(connection, "phone", cause.user, approval.id)
                room -= 1
    for approval_id, row in told.items():
        ring(row.owner, approval_id, has_ended=True)
    _forget(connection, "phone", told)


def _announced(connection: Connection, kind: str) -> dict[str, StoredRow]:
    rows = connection.execute(select(announcements).filter_by(kind=kind))
    return {row.approval_id: row for row in rows}


def _note(connection: Connection, kind: str, user: str, approval_id: str) -> None:
    row = {"approval_id": approval_id, "kind": kind, "owner": user, "told_at": now()}
    connection.execute(insert(announcements), row | {"nonce": secrets.token_hex(16)})


def _forget(connection: Connection, kind: str, approval_ids: Iterable[str]) -> None:
    for approval_id in approval_ids:
        connection.execute(delete(announcements).filter_by(approval_id=approval_id, kind=kind))


def _approval_event(user: str, waiting: list[StoredRow]) -> WebhookEvent:
    calls = "1 call waits" if len(waiting) == 1 else f"{len(waiting)} calls wait"
    listed = [{"id": a.id, "server": a.server, "tool": a.tool} for a in waiting[:MOST_LISTED]]
    text = f"runwright: {calls} for approval by {user}."
    return WebhookEvent("approval_waiting", text, {"count": len(waiting), "approvals": listed})
