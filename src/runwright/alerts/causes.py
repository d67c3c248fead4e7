"""Reads from the stored facts what needs a person now. Every view of incidents starts here.

`runwright status` must start fast, so this module imports tables and no services. It takes a
process for alive if it has a row, so have `Presence` drop the dead ones first.
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, case, select, true

from runwright.alerts.records import Cause, IncidentKind, StoredRow, WebhookEvent
from runwright.alerts.unfired import find_refusals, find_unfired
from runwright.clock import now
from runwright.gate.policy import is_in_uses
from runwright.names import python_name
from runwright.settings.hosts import SecretGrant
from runwright.store.tables.alerts import channels
from runwright.store.tables.approvals import approvals
from runwright.store.tables.operations import processes
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import saved_runs, saved_tools, saved_versions, schedules
from runwright.store.tables.server import identities
from runwright.store.tables.tools import tool_calls
from runwright.work import job_of

SETTLING = timedelta(seconds=3)
"""How long an approval is left alone, in which a dialog or a prompt may open for it."""
ANSWERING = timedelta(minutes=2)
QUIET_RETRY = timedelta(minutes=5)
"""A first failure is told at once if a server's Retry-After puts its retry off for longer."""
FAILURES_FOR_WEBHOOK = 3
FAILURES_OF_CHANNEL = 10
CHANNEL_IN_USE = timedelta(minutes=5)
MOST_NAMES = 3
SIGN_IN = re.compile(r"`(runwright (?:login|connect) \w[\w.-]*(?: --scope=[\w:./-]+)*)`", re.ASCII)
COMMENT = re.compile(r"^[ \t]*(#|<!--).*", re.MULTILINE)
"""A tool's file lists its `uses` in a comment, with those that its callees once had."""
REFUSED_CREDENTIALS = "Check its entry's credentials."

_S, _A, _CALL = schedules.c, approvals.c, tool_calls.c
_EARLIER, _EARLIER_RUN = saved_runs.alias(), runs.alias()
_FIRING_BEFORE = (
    select(_EARLIER.c.run_id)
    .join(_EARLIER_RUN, _EARLIER_RUN.c.id == _EARLIER.c.run_id)
    .where(_EARLIER.c.owner == _S.owner, _EARLIER.c.tool == _S.tool)
    .where(_EARLIER.c.schedule_id == _S.id, _EARLIER.c.run_id != _S.last_run_id)
    .order_by(_EARLIER.c.created_at.desc())
    .limit(1)
    .correlate(schedules)
)
LAST_FIRING = case((_S.last_run_counted, _S.last_run_id), else_=_FIRING_BEFORE.scalar_subquery())
"""The id of a schedule's last firing whose result has been counted."""


class CauseFinder:
    """Finds the causes of one user, or of all users."""

    def __init__(self) -> None:
        self._callees: dict[tuple[str, str, int], tuple[list[str], set[str]]] = {}
        """The saved tools in each version's `uses`, and the words of its code."""

    def find(self, connection: Connection, user: str | None) -> list[Cause]:
        def mine(table: Table) -> ColumnElement[bool]:
            return table.c.owner == user if user else true()

        failures = {each.subject: each for each in _failures(connection, mine(schedules))}
        for cause in (
            *_misfits(connection, mine(schedules)),
            *self._missing_tools(connection, mine),
        ):
            failure = failures.get(cause.subject)  # Then this is why it fails.
            failures[cause.subject] = replace(cause, event=failure.event if failure else None)
        return [
            *failures.values(),
            *find_unfired(connection, mine(schedules)),
            *find_refusals(connection, mine(schedules)),
            *_unlisted(connection, mine(schedules)),
            *_questions(connection, mine(approvals)),
            *_undelivered(connection, mine(channels)),
        ]

    def _missing_tools(self, connection: Connection, mine: Any) -> Iterator[Cause]:
        tool, version = saved_tools.c, saved_versions.c
        is_latest = (version[name] == tool[name] for name in ("owner", "name", "version"))
        exists = select(version.name).where(*is_latest).exists()
        deleted: dict[str, list[str]] = defaultdict(list)
        for row in connection.execute(
            select(tool.owner, tool.name).where(mine(saved_tools), ~exists)
        ):
            deleted[row.owner].append(row.name)
        for user, gone in deleted.items():
            query = select(tool.name, tool.version).where(tool.owner == user, exists)
            live: dict[str, int] = {row.name: row.version for row in connection.execute(query)}
            gone_from = functools.cache(
                functools.partial(self._deleted_callees, connection, user, live, gone)
            )
            query = select(_S.id, _S.tool).where(_S.owner == user, ~_S.is_paused)
            for row in connection.execute(query).all():
                if names := gone_from(row.tool):
                    detail = f"It calls the saved tool {_listed(names)}, which was deleted."
                    fix = (
                        f"Save that again, or change the caller: `runwright tools show {row.tool}`."
                    )
                    subject = f"firing {row.id}"
                    yield Cause(user, subject, "missing_tool", row.tool, detail, fix, now(), row.id)

    def _deleted_callees(
        self, connection: Connection, user: str, live: dict[str, int], gone: list[str], name: str
    ) -> list[str]:
        """Follows a tool's calls through other saved tools, and returns those that are gone."""
        reached = [name]
        for caller in (each for each in reached if each in live):
            if (key := (user, caller, live[caller])) not in self._callees:
                query = select(saved_versions.c.definition)
                query = query.filter_by(owner=user, name=caller, version=live[caller])
                stored = json.loads(connection.scalar(query) or "{}")
                uses = [each for each in stored.get("uses", ()) if each.startswith("saved.")]
                code = COMMENT.sub("", stored["code"]) if uses else ""
                self._callees[key] = uses, {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code)}
            uses, words = self._callees[key]
            for other in (*live, *gone) if uses else ():
                is_named = other in words or python_name(other) in words
                if is_named and other not in reached and is_in_uses(uses, "saved", other):
                    reached.append(other)
        return [each for each in reached if each in gone]


def is_ready_to_tell(approval: StoredRow) -> bool:
    """Says whether an approval has waited a moment, with no dialog or prompt open for it."""
    in_dialog = approval.dialog_at and abs(now() - approval.dialog_at) < ANSWERING
    is_attended = in_dialog and not approval.was_shown  # An agent is told once a dialog has failed.
    return abs(now() - approval.created_at) >= SETTLING and not is_attended


def _failures(connection: Connection, mine: ColumnElement[bool]) -> Iterator[Cause]:
    refusals = _refusals(connection, mine)
    columns = _S["id", "owner", "tool", "problem", "failures", "is_paused", "retry_at", "cron"]
    query = (
        select(*columns, runs.c.id.label("run_id"), *runs.c["finished_at", "error_code", "spec"])
        .add_columns(runs.c.data)
        .select_from(schedules.outerjoin(runs, runs.c.id == LAST_FIRING))
        .where(mine, _S.problem.is_not(None) | _S.id.in_(refusals))
        .order_by(_S.created_at)
    )
    for row in connection.execute(query).all():
        kind: IncidentKind = "failing"
        detail, fix = refusals.get(row.id, ("", ""))
        detail = " ".join(filter(None, [row.problem, detail]))
        if command := SIGN_IN.search(detail):
            fix = f"Sign in again: `{command[1]}`."
        elif REFUSED_CREDENTIALS in detail:
            fix = "Give the server's entry a new key: `runwright secrets set NAME`."
        if fix:
            kind = "sign_in"
        elif row.failures and row.run_id:
            fix = f"See `runwright runs show {row.run_id}`."
            if not (row.data or {}).get("is_outage"):
                fix += " If the code is at fault, mend it with "
                fix += f"`runwright tools repair {row.tool}`."
        elif row.cron:
            fix = f"See `runwright tools show {row.tool}`."
        else:
            fix = f"See `runwright schedules events {row.id}`."
        if row.is_paused:
            kind, fix = "paused", f"{fix} Then `runwright schedules resume {row.id}`."
        elif row.retry_at:
            fix += " It is tried again by itself."
        is_retried_soon = row.retry_at and row.retry_at <= (row.finished_at or now()) + QUIET_RETRY
        was_retry = row.failures and row.spec and row.spec.get("started_by") == "retry"
        has_given_up = row.is_paused or (was_retry and not row.retry_at)
        yield Cause(
            *(row.owner, f"firing {row.id}", kind, row.tool, detail, fix),
            since=row.finished_at or now(),
            schedule_id=row.id,
            run_id=row.run_id,
            may_pass=bool(row.failures == 1 and is_retried_soon and not row.is_paused),
            changed_at=row.finished_at if has_given_up else None,
            event=_failure_event(row),
        )


def _misfits(connection: Connection, mine: ColumnElement[bool]) -> Iterator[Cause]:
    query = select(*_S["id", "owner", "tool", "misfit"])
    for row in connection.execute(query.where(mine, _S.misfit.is_not(None), ~_S.is_paused)):
        fix = f"Give it new ones: `runwright schedules edit {row.id} --arguments JSON`."
        yield Cause(
            row.owner, f"firing {row.id}", "arguments", row.tool, row.misfit, fix, now(), row.id
        )


def _unlisted(connection: Connection, mine: ColumnElement[bool]) -> Iterator[Cause]:
    """Finds the schedules of users whom the operator has taken off the list."""
    is_dropped = _S.owner.in_(select(identities.c.owner).where(~identities.c.is_listed))
    query = select(*_S["id", "owner", "tool"]).where(mine, is_dropped, ~_S.is_paused)
    for row in connection.execute(query):
        detail = "Its owner can no longer sign in, and it still fires."
        fix = f"Stop it with `runwright --user {row.owner} schedules pause {row.id}`."
        yield Cause(row.owner, f"owner {row.id}", "unlisted", row.tool, detail, fix, now(), row.id)


def _failure_event(row: StoredRow) -> WebhookEvent | None:
    if row.failures < (1 if row.is_paused else FAILURES_FOR_WEBHOOK):
        return None
    text = f"runwright: a schedule of {row.tool} keeps failing"
    fields = {"schedule_id": row.id, "tool": row.tool, "run_id": row.run_id}
    fields["error_code"] = row.error_code
    if row.is_paused:
        return WebhookEvent("schedule_paused", f"{text}, and is paused.", fields)
    return WebhookEvent("schedule_failing", f"{text}.", fields)


def _refusals(connection: Connection, mine: ColumnElement[bool]) -> dict[str, tuple[str, str]]:
    """Finds the schedules whose last firing was refused a sign-in or a key, with cause and fix.

    That includes a firing whose code went on, and so succeeded without doing its work.
    """
    later = tool_calls.alias()
    got_through = select(later.c.id).where(
        *(later.c.run_id == _CALL.run_id, later.c.number > _CALL.number),
        *(later.c.server == _CALL.server, later.c.outcome == "ok"),
    )
    is_refused = (_CALL.status == 401) | (_CALL.error_code == "sign_in_required")
    query = (
        select(*_S["id", "rights", "failures"], *_CALL["server", "status"])
        .select_from(schedules.join(tool_calls, _CALL.run_id == LAST_FIRING))
        .where(mine, ~_S.is_paused, is_refused, ~got_through.exists())
    )
    found = {}
    for row in connection.execute(query):
        grants = map(SecretGrant.parse, row.rights.get("secret", ()))
        keys = [each.name for each in grants if each.pattern.matches_server(row.server)]
        if row.status is None:
            command = f"`runwright login {row.server}`"
            found[row.id] = f"{row.server} needs a sign-in.", f"Sign in again: {command}."
        elif keys or row.failures:  # With no key, a job that succeeds may have expected the 401.
            fix = f"Store a new key: `runwright secrets set {keys[0] if keys else 'NAME'}`."
            found[row.id] = f"{row.server} has refused the key (HTTP 401).", fix
    return found


def _questions(connection: Connection, mine: ColumnElement[bool]) -> Iterator[Cause]:
    """Makes one cause of each job's waiting approvals, and one of its writes in doubt."""
    is_alive = _A.process.is_(None) | _A.process.in_(select(processes.c.id))
    query = (
        select(*_A["id", "owner", "kind", "server", "tool", "scopes", "run_id", "created_at"])
        .add_columns(*_A["dialog_at", "was_shown"])
        .where(mine, _A.state == "pending", _A.expires_at > now(), is_alive)
        .order_by(_A.created_at)
    )
    groups: dict[tuple[str, IncidentKind, str], list[StoredRow]] = defaultdict(list)
    for row in connection.execute(query):
        kind: IncidentKind = "outcome" if row.kind == "outcome" else "approval"
        groups[row.owner, kind, job_of(row.scopes)].append(row)
    for (user, kind, job), rows in groups.items():
        from runwright.gate.approvals import display

        first, ready = rows[0], list(filter(is_ready_to_tell, rows))
        name = display.on_one_line(f"{first.server}.{first.tool}")[:200]
        detail = f"{name} {display.STATUS[first.kind]} (approval {first.id})."
        detail += " Its outcome is unknown." if kind == "outcome" else ""
        detail += f" {len(rows) - 1} more wait behind it." if rows[1:] else ""
        yield Cause(
            *(user, f"{kind} {job}", kind, job or None, detail),
            fix="Answer with `runwright approvals review`.",
            since=first.created_at,
            run_id=first.run_id,
            may_pass=not ready,
            changed_at=ready[-1].created_at if ready else None,
            waiting=rows,
        )


def _undelivered(connection: Connection, mine: ColumnElement[bool]) -> Iterator[Cause]:
    """Finds the channels that keep failing. One that no process tries any more has been removed."""
    is_tried = channels.c.due_at > now() - CHANNEL_IN_USE
    query = select(channels).where(mine, channels.c.failures >= FAILURES_OF_CHANNEL, is_tried)
    for row in connection.execute(query):
        detail = f"{row.name} {row.problem}. Its messages are kept."
        fix = "Check the address, and try it with `runwright notify test`."
        yield Cause(row.owner, f"channel {row.id}", "undelivered", None, detail, fix, now())


def _listed(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMES]) + (" and others" if names[MOST_NAMES:] else "")
