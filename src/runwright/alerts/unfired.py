"""Finds the schedules whose ticks, events or firings no running process takes."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Literal

from sqlalchemy import ColumnElement, Connection, select

from runwright.alerts.records import Cause, StoredRow, WebhookEvent
from runwright.clock import local_time, now
from runwright.rights import Rights
from runwright.store.tables.operations import processes
from runwright.store.tables.runs import runs, workers
from runwright.store.tables.saved import saved_tools, schedule_events, schedules

LATE = timedelta(minutes=1)
"""How long a running process may take to fire a schedule that is due, or to restart."""
CATCHING_UP = timedelta(seconds=20)
"""A process that has just started or woken gets this long to fire what it has missed."""
LONG_IN_QUEUE = timedelta(minutes=15)
START_SERVICE = "Start the service: `runwright service install`."
CHECK_SERVICE = "Unless it has only just started, it is stuck. See `runwright service status`."

_S = schedules.c
_SERVING = (
    select(*workers.c["role", "rights"])
    .join(processes, processes.c.id == workers.c.id)
    .where(workers.c.role != "program")
)
_LISTENING = select(processes.c.id).where(processes.c.takes_webhooks)
_STRANDED_WITH_TURN = (
    select(*runs.c["id", "waiting_for"])
    .join(saved_tools, saved_tools.c.turn_run_id == runs.c.id)
    .where(runs.c.status == "queued", runs.c.waiting_for.is_not(None))
)
_IS_FIRING = ~_S.last_run_counted & runs.c.finished_at.is_(None) & runs.c.id.is_not(None)


def served_by(connection: Connection) -> Literal["service", "server"] | None:
    """Returns `service` if one runs, or else `server` if another process fires schedules."""
    roles = set(connection.scalars(_SERVING))
    return "service" if "service" in roles else "server" if roles else None


def find_unfired(connection: Connection, mine: ColumnElement[bool]) -> Iterator[Cause]:
    serving = connection.execute(_SERVING).all()
    late = {each.subject: each for each in _late(connection, mine, is_served=bool(serving))}
    yield from late.values()
    query = select(
        *_S["id", "owner", "tool", "watch", "rights"], _S.secret.is_(None).label("no_key")
    )
    query = query.where(mine, _S.cron == "", ~_S.is_paused).order_by(_S.created_at)
    rows = connection.execute(query).all()
    is_listening = bool(rows and connection.scalar(_LISTENING))
    offered = [Rights.from_json(each.rights) for each in serving if rows]
    for row in rows:
        cause = Cause(row.owner, f"tick {row.id}", "unserved", row.tool, "", "", now(), row.id)
        if cause.subject not in late and (
            found := _why_no_events(cause, row, offered, is_listening)
        ):
            yield found


def find_refusals(connection: Connection, mine: ColumnElement[bool]) -> Iterator[Cause]:
    """Finds the webhooks that have refused a delivery since their last good one."""
    event = schedule_events.c
    query = select(*_S["id", "owner", "tool"], *event["problem", "received_at"])
    query = query.join_from(schedules, schedule_events, event.id == _S.id + "-0")
    for row in connection.execute(query.where(mine, _S.secret.is_not(None))):
        detail = f"{row.problem} No good one has come since."
        fix = (
            f"Give the sender the secret in `runwright schedules secret {row.id}`, or raise the "
            "limit, and have it deliver again. If a stranger sent it, dismiss this with "
            f"`runwright schedules resume {row.id}`."
        )
        subject = f"delivery {row.id}"
        yield Cause(row.owner, subject, "refused", row.tool, detail, fix, row.received_at, row.id)


def _why_no_events(
    cause: Cause, row: StoredRow, offered: list[Rights], is_listening: bool
) -> Cause | None:
    """Says why a webhook or a watch gets no events, if so."""
    if row.no_key and not row.watch:
        detail = (
            "It refuses every delivery until it has the sender's secret. Stripe and Slack choose "
            "their own, and a backup holds none unless asked to."
        )
        fix = f"Store the sender's: `runwright schedules secret {row.id} --set`."
        return replace(cause, kind="no_secret", detail=detail, fix=fix)
    if not offered:
        detail = "It waits for events, and no runwright process is running to take them."
        return replace(cause, detail=detail, fix=START_SERVICE, may_pass=True)
    if row.watch:
        from runwright.saved.schedules.folders import Watch

        watch, given = Watch.parse(row.watch), Rights.from_json(row.rights)
        if any(watch.is_within(given & each) for each in offered):
            return None
        detail = f"Nothing watches {watch.folder}: its schedule or the running process lacks it."
        fix = f"Add it to `mount` in settings.toml, then run `runwright schedules edit {row.id}`."
    elif is_listening:
        return None
    else:
        detail = "No running process listens for its webhook, so deliveries are lost."
        fix = f"{START_SERVICE} If it runs, its log says why it can't have its port."
    return replace(cause, detail=detail, fix=fix, grace=LATE)


def _late(connection: Connection, mine: ColumnElement[bool], *, is_served: bool) -> Iterator[Cause]:
    is_overdue = _S.due_at < now() - (LATE if is_served else timedelta())
    query = (
        select(*_S["id", "owner", "tool", "due_at", "last_run_id"], _IS_FIRING.label("is_firing"))
        .add_columns(is_overdue.label("is_overdue"), processes.c.id.label("process"))
        .add_columns(*runs.c["status", "waiting_for", "updated_at"])
        .select_from(schedules.outerjoin(runs, runs.c.id == _S.last_run_id))
        .outerjoin(processes, processes.c.id == runs.c.executor)
        .where(mine, _IS_FIRING | is_overdue)
        .order_by(_S.created_at)
    )
    fix = CHECK_SERVICE if is_served else START_SERVICE
    nobody = (
        "the running process hasn't taken it" if is_served else "no runwright process is running"
    )
    for row in connection.execute(query).all():
        cause = Cause(row.owner, f"tick {row.id}", "missed", row.tool, "", fix, now(), row.id)
        cause = replace(cause, grace=CATCHING_UP)
        if row.is_firing and row.status == "queued" and row.waiting_for:
            text = f"runwright: a schedule of {row.tool} is due, and no process can run it."
            fields = {"schedule_id": row.id, "tool": row.tool, "run_id": row.last_run_id}
            yield replace(
                cause,
                kind="unserved",
                detail=row.waiting_for,
                fix=f"Start such a process, or move the job: `runwright schedules edit {row.id}`.",
                run_id=row.last_run_id,
                grace=timedelta(),
                event=WebhookEvent("schedule_unserved", text, fields),
            )
        elif row.is_firing and (ahead := _stranded_ahead(connection, row.waiting_for)):
            yield replace(
                cause,
                kind="unserved",
                detail=f"{row.waiting_for} {ahead.waiting_for}",
                fix=f"Start such a process, or end that run: `runwright runs cancel {ahead.id}`.",
                run_id=row.last_run_id,
            )
        elif row.is_firing and row.status != "waiting":
            if row.process is None and (not is_served or now() - row.updated_at > LONG_IN_QUEUE):
                detail = f"Its firing has waited since {_when(row.updated_at)}, and {nobody}."
                yield replace(cause, detail=detail, since=row.updated_at, run_id=row.last_run_id)
        elif row.is_overdue and not (row.is_firing and is_served):
            detail = f"It has missed its time, {_when(row.due_at)}: {nobody}."
            yield replace(cause, detail=detail, since=row.due_at)


def _stranded_ahead(connection: Connection, reason: str | None) -> StoredRow | None:
    """Returns the run that a firing's reason for waiting names, if no process can go on with it."""
    rows = connection.execute(_STRANDED_WITH_TURN).all() if reason else ()
    return next((row for row in rows if row.id in str(reason)), None)


def _when(moment: datetime) -> str:
    return local_time(moment, seconds=True, zone=True)
