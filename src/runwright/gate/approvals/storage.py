"""Reads and writes approvals. Each function runs inside one transaction.

An approval is `pending` until its first answer, its expiry or its withdrawal. It is open until the
journal enters its call, in the transaction that sets `call_id`: that is how it is used only once.
"""

import dataclasses
import json
import uuid
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    bindparam,
    case,
    delete,
    func,
    insert,
    select,
    true,
    update,
)

from runwright.clock import now
from runwright.errors import LimitExceeded, NotFound, RunwrightError
from runwright.gate.approvals.records import (
    Answered,
    Approval,
    Decision,
    NewApproval,
    Rule,
    new_id,
    topic,
    within,
)
from runwright.gate.approvals.rules import add_rule, rule_allowing
from runwright.gate.effect import Consent
from runwright.gate.results import GATEWAY_DOUBTS
from runwright.json_values import JsonObject
from runwright.settings.approvals import ApprovalSettings
from runwright.store.notifications import INCIDENTS, notify
from runwright.store.tables.approvals import approvals
from runwright.store.tables.runs import runs
from runwright.store.tables.tools import carried_writes, tool_calls
from runwright.work import innermost

StoredRow = Row[*tuple[object, ...]]

NEVER = datetime(9999, 1, 1, tzinfo=UTC)

_PROPOSAL = "proposal:"
_A = approvals.c
_MINE = _A.owner == bindparam("user")
_PENDING = _A.state == "pending"
_UNSENT = _A.state.in_(["pending", "approved"]) & _A.call_id.is_(None)
IS_OPEN = _A.call_id.is_(None) & (_A.state != "withdrawn")

# The owner is compared as an expression, or SQLite would prefer its index to that of many ids.
_NAMED = select(approvals).where(
    _A.owner.concat("") == bindparam("user"), _A.id.in_(bindparam("ids", expanding=True))
)
_LOCKED = _NAMED.order_by(_A.id).with_for_update()
_DUE = _NAMED.where(~_PENDING | (_A.expires_at <= bindparam("at")))
_BY_ID = update(approvals).where(_A.id == bindparam("approval"))
_ANY_OF_RUN = select(_A.id).where(_A.run_id == bindparam("run"), _UNSENT).limit(1)
_OPEN_IN_STEP = (
    select(approvals)
    .where(_A.run_id == bindparam("run"), _A.step == bindparam("in_step"), IS_OPEN)
    .order_by(_A.created_at)
)
_COUNT = select(func.count()).where(_MINE, _PENDING)
# With an ORDER BY, SQLite would read all of the user's approvals through the index on their time.
_OUTLINE = select(
    *_A["id", "state", "process", "created_at", "expires_at", "scopes", "was_shown"]
).where(_MINE, _UNSENT)
_SAME_TOOL = (_MINE, _A.server == bindparam("of"), _A.tool == bindparam("named"))
_ALLOWANCE = (
    select(_A.id)
    .where(*_SAME_TOOL, _A.execution == bindparam("during"), _A.calls_left > 0)
    .order_by(_A.id)
    .limit(1)
    .with_for_update()
)
_USE = (
    _BY_ID.where(_A.state != "withdrawn")
    .where(_A.call_id.is_(None) | (_A.call_id == bindparam("call")))
    .values(call_id=bindparam("call"), state=case((_PENDING, "withdrawn"), else_=_A.state))
    .returning(_A.state)
)


def _announce(connection: Connection, user: str) -> None:
    notify(connection, topic(user))
    notify(connection, INCIDENTS)


def ask(
    connection: Connection,
    settings: ApprovalSettings,
    user: str,
    approval_id: str,
    question: NewApproval,
    process: str | None,
) -> Consent | None:
    """Returns an answer that was given in advance, or else stores the question and returns None."""
    if consent := _given_in_advance(connection, user, question):
        return consent
    if connection.execute(_NAMED, {"user": user, "ids": [approval_id]}).first():
        return None  # An earlier try was committed, though it seemed to fail.
    if consent := _renew_unspent(connection, user, approval_id, question):
        return consent
    arguments = json.dumps(question.arguments, ensure_ascii=False)
    if len(arguments) > (limit := settings.approval_size_limit):
        raise LimitExceeded(
            f"The call needs approval, and its arguments are over {limit.human_readable()} "
            "(--approval-size-limit), too much to show to a person. Send less at once."
        )
    most = settings.max_approvals_per_user
    if connection.execute(_COUNT, {"user": user}).scalar_one() >= most:
        raise LimitExceeded(
            f"{most} calls are waiting for approval already (--max-approvals-per-user). "
            "Answer some, then try again."
        )
    expires_at = now() + timedelta(seconds=settings.approval_ttl)
    _insert(connection, user, approval_id, question, process, expires_at)
    return None


def id_for_outcome(call_id: str) -> str:
    """Returns the id of the approval that asks whether a call has arrived."""
    return call_id[:12]


def ask_whether_arrived(
    connection: Connection, user: str, questions: dict[str, NewApproval]
) -> list[str]:
    """Stores those of the questions that are new, and returns their ids. They never expire."""
    known = {row.id for row in connection.execute(_NAMED, {"user": user, "ids": [*questions]})}
    for approval_id in (new := [each for each in questions if each not in known]):
        _insert(connection, user, approval_id, questions[approval_id], None, NEVER)
    return new


def propose(
    connection: Connection, settings: ApprovalSettings, user: str, question: NewApproval
) -> Approval:
    """Stores a proposal, in the place of any for the same tool. No rule answers it."""
    assert question.change
    withdraw_proposals(connection, user, question.change.tool)
    question = dataclasses.replace(question, fingerprint=_PROPOSAL + question.change.tool)
    expires_at = now() + timedelta(seconds=settings.approval_ttl)
    _insert(connection, user, approval_id := new_id(), question, None, expires_at)
    return named(connection, user, [approval_id])[0]


def withdraw_proposals(connection: Connection, user: str, tool: str) -> None:
    withdraw(connection, user, _A.fingerprint == _PROPOSAL + tool)


def _insert(
    connection: Connection,
    user: str,
    approval_id: str,
    question: NewApproval,
    process: str | None,
    expires_at: datetime,
) -> None:
    schema = question.input_schema
    shared = ("kind", "server", "tool", "scopes", "execution", "run_id", "step", "fingerprint")
    row = {name: getattr(question, name) for name in shared} | {
        "id": approval_id,
        "owner": user,
        "state": "pending",
        "process": process,
        "created_at": question.asked_at,
        "expires_at": expires_at,
        "was_shown": False,
        "may_only_read": question.may_only_read,
        "calls_left": 0,
        "arguments": json.dumps(question.arguments, ensure_ascii=False),
        "earlier": question.earlier and json.dumps(question.earlier.model_dump(mode="json")),
        "change": question.change and json.dumps(question.change.model_dump(mode="json")),
        "input_schema": None if schema is None else json.dumps(schema),
    }
    connection.execute(insert(approvals), row)
    _announce(connection, user)


def use(connection: Connection, consent: Consent, call_id: str) -> None:
    """Binds an approval to its one call. Raises if it was approved but is withdrawn or used."""
    state = connection.scalar(_USE, {"approval": consent.approval_id, "call": call_id})
    if consent.approved_by and state != "approved":
        raise RunwrightError("The call's approval was withdrawn, or has been used already.")


def answer(
    connection: Connection,
    user: str,
    ids: Sequence[str],
    decision: Decision,
    via: str,
    spared: Collection[str],
) -> tuple[Answered, set[str]]:
    """Applies a decision. Also returns the ids of the suspended runs that waited for it."""
    rows = {row.id: row for row in connection.execute(_LOCKED, {"user": user, "ids": ids})}
    if unknown := [each for each in ids if each not in rows]:
        raise not_found(unknown[0])
    named = [_approval(rows[each]) for each in ids]
    waiting = [each for each in named if each.state == "pending" and each.expires_at > now()]
    too_late = [_as_expired(each) for each in named if each not in waiting]
    decision.check(named)
    state = "skipped" if decision.skip else "approved" if decision.approve else "denied"
    answered = [
        _settle(connection, each, state, via, decision.reason, decision.arguments_for(each))
        for each in waiting
    ]
    for at, each in enumerate(answered):
        if each.change and decision.keep_rules:
            connection.execute(_BY_ID, {"approval": each.id, "keeps_rules": True})
            answered[at] = each.model_copy(update={"keeps_rules": True})
        if each.is_proposal or each.kind == "restore":  # No call follows, so the answer closes it.
            connection.execute(_BY_ID, {"approval": each.id, "call_id": ""})
        if each.kind == "outcome" and each.earlier:
            _store_outcome(connection, each.earlier.id, state)
            closed = {"approval": each.id, "call_id": each.earlier.id, "expires_at": now()}
            connection.execute(_BY_ID, closed)
    rules: dict[str, Rule] = {}
    if decision.makes_rule:
        for each in list(answered):
            rule = add_rule(connection, each, decision)
            if rules.setdefault(rule.id, rule) is rule:
                alike = (
                    other for other in _siblings(connection, each, spared) if _allows(rule, other)
                )
                via = f"rule {rule.id}"
                answered += [_settle(connection, other, "approved", via) for other in alike]
    elif decision.next_calls:
        for each in {(a.execution, a.server, a.tool): a for a in answered if a.execution}.values():
            answered += _allow_next(connection, each, decision.next_calls, spared)
    _announce(connection, user)
    suspended: set[str] = set()
    if run_ids := {each.run_id for each in answered if each.run_id}:
        query = select(runs.c.id).where(runs.c.id.in_(run_ids), runs.c.status == "waiting")
        suspended = set(connection.scalars(query))
    return Answered(answered=answered, too_late=too_late, rules=list(rules.values())), suspended


def _store_outcome(connection: Connection, call_id: str, state: str) -> None:
    """Applies a person's word on whether a carried write has arrived."""
    in_doubt = (carried_writes.c.id == call_id, carried_writes.c.outcome == "unknown")
    if state == "approved":  # It didn't arrive, so the job may send it again.
        connection.execute(delete(carried_writes).where(*in_doubt))
    else:
        ending = {"outcome": "ok" if state == "skipped" else "refused", "result": None}
        connection.execute(update(carried_writes).where(*in_doubt).values(ending))


def not_found(approval_id: str) -> NotFound:
    return NotFound(
        f"No approval has the id {approval_id[:100]!r}. `runwright approvals list` shows yours."
    )


def expire(connection: Connection, user: str) -> None:
    late = update(approvals).where(_A.owner == user, _PENDING, _A.expires_at <= now())
    if connection.execute(late.values(state="expired", answered_at=_A.expires_at)).rowcount:
        _announce(connection, user)


def withdraw(connection: Connection, user: str, which: ColumnElement[bool]) -> None:
    """Withdraws unsent approvals. An approved call among them is recorded as refused."""
    change = update(approvals).where(_A.owner == user, _UNSENT, which)
    change = change.values(state="withdrawn", calls_left=0)
    rows = connection.execute(change.returning(*_A["id", "kind", "server", "tool", "answered_via"]))
    for row in rows.all():
        _announce(connection, user)
        if row.answered_via and row.kind != "question":
            call = {"id": uuid.uuid4().hex, "owner": user, "server": row.server, "tool": row.tool}
            consent = {"approval_id": row.id, "approved_by": user, "approved_via": row.answered_via}
            ending = {"started_at": now(), "duration_ms": 0, "outcome": "refused"}
            connection.execute(insert(tool_calls), call | consent | ending)


def withdraw_named(connection: Connection, user: str, ids: Collection[str]) -> None:
    withdraw(connection, user, _A.id.in_(ids))


def withdraw_run(connection: Connection, user: str, run_id: str) -> None:
    if connection.scalar(_ANY_OF_RUN, {"run": run_id}):
        withdraw(connection, user, _A.run_id == run_id)


def withdraw_step(connection: Connection, user: str, run_id: str, step: str) -> None:
    """Closes an ended step's approvals, including unused denials, which would wake the run."""
    of_step = (_A.run_id == run_id) & (_A.step == step)
    withdraw(connection, user, of_step)
    connection.execute(update(approvals).where(of_step, IS_OPEN).values(call_id=""))


def mark(connection: Connection, /, user: str, ids: Collection[str], **values: object) -> None:
    connection.execute(update(approvals).where(_A.owner == user, _A.id.in_(ids)).values(values))


def outline(connection: Connection, user: str) -> Sequence[StoredRow]:
    """Lists the pending and the unused approved approvals, oldest first, without arguments."""
    return sorted(connection.execute(_OUTLINE, {"user": user}), key=lambda row: row.created_at)


def named(connection: Connection, user: str, ids: Sequence[str]) -> list[Approval]:
    rows = {row.id: row for row in connection.execute(_NAMED, {"user": user, "ids": ids})}
    return [_approval(rows[each]) for each in ids if each in rows]


def due_among(connection: Connection, user: str, ids: Sequence[str]) -> list[Approval]:
    """Returns those of `ids` that are no longer pending, or are past their expiry."""
    rows = connection.execute(_DUE, {"user": user, "ids": ids, "at": now()})
    return [_approval(row) for row in rows]


def latest(
    connection: Connection, user: str, limit: int, ended: bool, before: str | None
) -> list[Approval]:
    query = select(approvals).where(_A.owner == user, ~_PENDING if ended else true())
    if before and (last := named(connection, user, [before])):
        at = last[0].created_at
        query = query.where(_A.created_at <= at, (_A.created_at < at) | (_A.id < before))
    rows = connection.execute(query.order_by(_A.created_at.desc(), _A.id.desc()).limit(limit))
    return [_approval(row) for row in rows]


def open_in_step(connection: Connection, run_id: str, step: str) -> list[tuple[str, Approval]]:
    """Returns the unused approvals from earlier attempts at a step, with their fingerprints."""
    rows = connection.execute(_OPEN_IN_STEP, {"run": run_id, "in_step": step})
    return [(row.fingerprint, _approval(row)) for row in rows]


def _given_in_advance(connection: Connection, user: str, question: NewApproval) -> Consent | None:
    """Returns the consent of a rule or an allowance, if one covers the call.

    No rule answers a `repeat`. Only an allowance that was given for another `repeat` does.
    """
    if question.kind == "question":
        return None
    tool = {"user": user, "of": question.server, "named": question.tool}
    is_call = question.kind == "call"
    if is_call and (rule := rule_allowing(connection, user, question)):
        return Consent(approved_by=user, via=f"rule {rule.id}")
    allowance = _ALLOWANCE if is_call else _ALLOWANCE.where(_A.kind == "repeat")
    if giver := connection.scalar(allowance, tool | {"during": question.execution}):
        connection.execute(_BY_ID.values(calls_left=_A.calls_left - 1), {"approval": giver})
        return Consent(approved_by=user, via=f"next calls of {giver}")
    return None


def _renew_unspent(
    connection: Connection, user: str, approval_id: str, question: NewApproval
) -> Consent | None:
    """Passes an approval on to a job's next run, if the approved write certainly did nothing.

    Otherwise a person would be asked again at each retry, for as long as a service is down.
    """
    if not (question.step and (place := within(question.scopes))):
        return None
    call = tool_calls.c
    did_nothing = call.outcome.in_(["refused", "failed"]) & call.repeats.is_(None)
    did_nothing &= func.coalesce(call.status, 0).not_in(GATEWAY_DOUBTS)
    is_unspent = (_A.state == "approved") & _A.edited.is_(None) & (_A.expires_at > now())
    query = (
        select(approvals)
        .join(tool_calls, call.id == _A.call_id)
        .where(_A.owner == user, _A.fingerprint == question.fingerprint, _A.kind == question.kind)
        .where(is_unspent, did_nothing, _A.run_id != question.run_id)
        .with_for_update(of=approvals)
    )
    for old in map(_approval, connection.execute(query).all()):
        is_same_repeat = old.earlier and question.earlier and old.earlier.id == question.earlier.id
        if old.within == place and (question.kind == "call" or is_same_repeat):
            connection.execute(_BY_ID, {"approval": old.id, "expires_at": now()})
            _insert(connection, user, approval_id, question, None, old.expires_at)
            via = f"approval {old.id}"
            _settle(connection, named(connection, user, [approval_id])[0], "approved", via)
            return Consent(approval_id, user, via)
    return None


def _settle(
    connection: Connection,
    approval: Approval,
    state: str,
    via: str,
    reason: str | None = None,
    edited: JsonObject | None = None,
) -> Approval:
    ending = {"state": state, "answered_at": now(), "answered_via": via, "reason": reason}
    stored = None if edited is None else json.dumps(edited)
    connection.execute(_BY_ID, ending | {"approval": approval.id, "edited": stored})
    return approval.model_copy(update=ending | {"edited": edited})


def _siblings(
    connection: Connection, approval: Approval, spared: Collection[str], also: str = "call"
) -> list[Approval]:
    """Returns the waiting calls of the same tool, oldest first, but none that is being answered."""
    waiting = (_PENDING, _A.kind.in_(["call", also]), _A.expires_at > now())
    query = select(approvals).where(*_SAME_TOOL, *waiting)
    tool = {"user": approval.user, "of": approval.server, "named": approval.tool}
    rows = connection.execute(query.order_by(_A.created_at).with_for_update(skip_locked=True), tool)
    return [_approval(row) for row in rows if row.id not in spared]


def _allow_next(
    connection: Connection, giver: Approval, count: int, spared: Collection[str]
) -> list[Approval]:
    siblings = _siblings(connection, giver, spared, also=giver.kind)
    alike = [each for each in siblings if each.execution == giver.execution]
    via = f"next calls of {giver.id}"
    let_through = [_settle(connection, each, "approved", via) for each in alike[:count]]
    connection.execute(_BY_ID, {"approval": giver.id, "calls_left": count - len(let_through)})
    return let_through


def _allows(rule: Rule, approval: Approval) -> bool:
    return approval.may_only_read if rule.only_reads else rule.allows(approval, approval.within)


def _as_expired(approval: Approval) -> Approval:
    is_late = approval.state == "pending"
    return approval.model_copy(update={"state": "expired"}) if is_late else approval


def _approval(row: StoredRow) -> Approval:
    notebook_id, _, cell_id = (innermost(row.scopes, "cell") or "").partition("/")
    texts = ("arguments", "input_schema", "edited", "earlier", "change")
    values = row._asdict() | {name: json.loads(getattr(row, name) or "null") for name in texts}
    place = {"notebook_id": notebook_id or None, "cell_id": cell_id or None}
    return Approval(**values, **place, user=row.owner, within=within(row.scopes))
