"""The transactions that move a run from queued to finished.

One process at a time executes a run. Each claim increments `attempt`, and every later write names
that number, so a process that was wrongly taken for dead can change nothing.
"""

from dataclasses import replace
from datetime import datetime
from typing import Any

from sqlalchemy import (
    BindParameter,
    Connection,
    Exists,
    bindparam,
    case,
    false,
    func,
    insert,
    select,
    update,
)

from runwright.clock import now
from runwright.errors import RunwrightError
from runwright.gate.approvals.storage import IS_OPEN, withdraw, withdraw_run
from runwright.gate.run_journal import close_journal
from runwright.models.ledger import open_account
from runwright.operations.states import UNFINISHED
from runwright.rights import Rights
from runwright.runs import questions
from runwright.runs.records import ANSWER, Outcome, Run, RunStatus
from runwright.runs.scrubbing import scrub_run
from runwright.store import search
from runwright.store.artifacts import put_artifact
from runwright.store.durability import sync_on_commit
from runwright.store.notifications import INCIDENTS, notify
from runwright.store.tables.approvals import approvals
from runwright.store.tables.ledger import accounts
from runwright.store.tables.runs import events, nodes, runs
from runwright.store.tables.saved import saved_runs

TITLE_LENGTH = 300
MAX_MESSAGE_LENGTH = 2000
CANCELLATIONS = "cancellations"
NEW_RUNS = "new runs"
FOR_APPROVAL = "approval"

_BY_ID = runs.c.id == bindparam("run")
_LOAD = select(runs).where(_BY_ID)
_TIMES = select(*runs.c["claimed_at", "updated_at", "seconds_left"]).where(_BY_ID)
_ASKED = select(approvals.c.id).where(approvals.c.run_id == runs.c.id)
_IS_ASKING = _ASKED.where(approvals.c.state == "pending").exists()
_IS_HELD_UP = (runs.c.status == "running") & (_IS_ASKING | runs.c.waiting_for.is_not(None))
SHOWN_STATUS = case((_IS_HELD_UP, "waiting"), else_=runs.c.status).label("status")
"""The status for users. A run that is alive but waits for a person or its turn is `waiting`."""
IS_LISTED = runs.c.is_folded == false()
FOLDED = func.nullif(runs.c.folded, 0).label("folded")
"""These two are the condition and the column of a list that folds empty firings."""
_NEW_RUN = insert(runs)
_NEW_EVENT = insert(events)
_EXISTS = select(runs.c.id).where(_BY_ID)
_AT_ATTEMPT = update(runs).where(
    _BY_ID, runs.c.attempt == bindparam("at"), runs.c.status == bindparam("was")
)
_CLOSE_NODES = (
    update(nodes)
    .where(nodes.c.run_id == bindparam("run"), nodes.c.finished_at.is_(None))
    .values(status=case((nodes.c.status == "running", "canceled"), else_="skipped"))
)
_CHILDREN = select(runs.c.id).where(
    runs.c.status.in_(UNFINISHED),
    runs.c.owner == bindparam("user"),
    runs.c.parent_id == bindparam("run"),
)
_UPDATE = update(runs).where(_BY_ID)
_NOTE_ENDING = update(saved_runs).where(saved_runs.c.run_id == bindparam("run"))
_SPENT = select(accounts.c.charged).where(accounts.c.id == bindparam("run"))
_FIRING_BEFORE = (
    select(*runs.c["id", "summary", "folded"])
    .join(saved_runs)
    .where(saved_runs.c.owner == bindparam("user"), saved_runs.c.tool == bindparam("tool"))
    .where(saved_runs.c.schedule_id == bindparam("schedule"), ~_BY_ID)
    .order_by(saved_runs.c.created_at.desc())
    .limit(1)
)


class Superseded(RunwrightError):
    """The run was cancelled, or another process has taken it over."""


def progress_topic(run_id: str) -> str:
    """Returns the topic that announces each event and partial text of a run."""
    return f"run:{run_id}"


def status_topic(run_id: str) -> str:
    """Returns the topic that announces that a run has ended, is waiting or is queued again."""
    return f"status:{run_id}"


def insert_run(connection: Connection, run: Run, label: str | None) -> Run | None:
    """Stores a run and opens its account. Returns None if the run was stored already."""
    if connection.scalar(_EXISTS, {"run": run.id}):
        return None
    title, searched = questions.take_up(connection, run)
    row = run.model_dump(exclude={"user", "rights"}) | {
        "owner": run.user,
        "rights": run.rights and run.rights.to_json(),
        "title": title[:TITLE_LENGTH],
        "parent_id": run.ancestors[-1] if run.ancestors else None,
        "updated_at": run.created_at,
        "claimed_at": run.created_at if run.executor else None,
    }
    connection.execute(_NEW_RUN, row)
    notify(connection, NEW_RUNS)
    if not run.ancestors:
        search.add_run(connection, run.user, run.id, searched)
    open_account(connection, run.account, run.max_usd, label)
    add_event(connection, run.id, run.user, "created", f"Run created ({run.mode})")
    return run


def rights_of(run: Run, ours: Rights) -> Rights:
    """Returns a run's rights. One from 0.1.0 gets `ours`, but must have each write confirmed."""
    return run.rights or ours & replace(ours, confirm="writes")


def claim(connection: Connection, run: Run, executor: str, queue: str, ours: Rights) -> Run | None:
    """Starts the next attempt at a queued run. Returns None if another process was quicker."""
    rights = rights_of(run, ours)
    taken = {"status": "running", "executor": executor, "attempt": run.attempt + 1}
    taken |= {"queue": queue, "waiting_for": None, "trace": run.traced().trace}
    if not change(connection, run, **taken, rights=rights.to_json(), claimed_at=now()):
        return None
    if run.attempt:
        add_event(connection, run.id, run.user, "resumed", "Resumed; finished steps are kept")
    return run.model_copy(update=taken | {"rights": rights})


def strand(connection: Connection, run: Run, reason: str) -> bool:
    """Takes a run that can't start off its queue, with the reason. Says whether that is news."""
    current = load(connection, run.id, lock=True)
    is_first = current is not None and current.waiting_for is None
    notify(connection, INCIDENTS)
    return change(connection, run, queue=None, waiting_for=reason) and is_first


def touch(connection: Connection, run: Run, /, **values: Any) -> None:
    """Updates a run, or raises `Superseded`. Each write by an attempt starts with this."""
    if not change(connection, run, **values):
        raise Superseded("This run was cancelled, or another process has taken it over.")


def release(connection: Connection, run_id: str, attempt: int) -> Run | None:
    """Takes a run from a process that is ending or dead. Returns the run if it is now queued."""
    run = load(connection, run_id, lock=True)
    if run is None or (run.status, run.attempt) != ("running", attempt):
        return None
    if not run.resumable:
        error = "The process that ran this ended before it was done. Start it again."
        finish(connection, run, Outcome("failed", error=error, error_code="interrupted"))
        return None
    withdraw(connection, run.user, (approvals.c.run_id == run.id) & approvals.c.step.is_(None))
    if _awaits_answers(connection, run):
        return suspend(connection, run)
    add_event(connection, run.id, run.user, "interrupted", "Its process ended; queued again")
    return _take_from_process(connection, run, "queued")


def give_up_at_limit(connection: Connection, run: Run, limit: int) -> bool:
    """Fails a queued run that has lost its process `limit` times. Waits don't count."""
    lost = (events.c.run_id == run.id, events.c.type == "interrupted")
    count = connection.execute(select(func.count()).where(*lost)).scalar_one()
    if count >= limit:
        error = f"Given up after {count} interruptions (RUNWRIGHT_MAX_RUN_ATTEMPTS)."
        finish(connection, run, Outcome("failed", error=error, error_code="interrupted"))
    return count >= limit


def suspend(connection: Connection, run: Run) -> Run | None:
    """Leaves a run waiting for approval, with no process.

    If an answer has come already, queues the run again and returns it.
    """
    waiting = _take_from_process(connection, run, "waiting", waiting_for=FOR_APPROVAL)
    add_event(connection, run.id, run.user, "waiting", f"Waiting: {FOR_APPROVAL}")
    return None if _awaits_answers(connection, run) else requeue(connection, waiting)


def has_answer(at: BindParameter[datetime] | datetime) -> Exists:
    """Builds the condition that a run has an answer or an expiry that its replay hasn't used.

    An answer doesn't count if the run has asked something else since, without getting to it.
    """
    is_due = (approvals.c.state != "pending") | (approvals.c.expires_at <= at)
    later = approvals.alias()
    asked_since = select(later.c.id).where(
        later.c.run_id == approvals.c.run_id,
        later.c.state == "pending",
        later.c.created_at > approvals.c.answered_at,
    )
    is_unused = approvals.c.step.is_not(None) & IS_OPEN
    return _ASKED.where(is_unused, is_due, ~asked_since.exists()).exists()


def requeue(connection: Connection, run: Run) -> Run:
    """Queues a suspended run again, since an approval has been answered."""
    touch(connection, run, status="queued", waiting_for=None)
    add_event(connection, run.id, run.user, "answered", "Answered; queued again")
    notify(connection, status_topic(run.id))
    return run.model_copy(update={"status": "queued"})


def load(connection: Connection, run_id: str, *, lock: bool = False) -> Run | None:
    row = connection.execute(_LOAD.with_for_update() if lock else _LOAD, {"run": run_id}).first()
    return Run.model_validate(row._mapping) if row else None


def finish(connection: Connection, run: Run, outcome: Outcome) -> None:
    """Ends a run with its outcome, unless the attempt has been superseded."""
    if change(connection, run, **_final_values(outcome)):
        if outcome.output is not None:
            put_artifact(connection, run.user, run.id, ANSWER, "merged", outcome.output)
        has_written = _close(connection, run.id, run.user, outcome)
        scrub_run(connection, run.id, has_variables=True)
        if run.spec.get("schedule_id") and not (has_written or run.spec.get("event_id")):
            _fold_if_empty(connection, run, outcome)


def cancel(connection: Connection, user: str, run_id: str, reason: str) -> None:
    """Cancels an unfinished run and the runs that it started, whichever process has them."""
    outcome = Outcome("canceled", error=reason, error_code="canceled")
    unfinished = (runs.c.id == run_id, runs.c.owner == user, runs.c.status.in_(UNFINISHED))
    ending = update(runs).where(*unfinished).values(**_final_values(outcome), updated_at=now())
    if connection.execute(ending).rowcount:
        _close(connection, run_id, user, outcome)
        scrub_run(connection, run_id, has_variables=False)
        notify(connection, CANCELLATIONS)
        sync_on_commit(connection)


def add_event(
    connection: Connection,
    run_id: str,
    user: str,
    type: str,
    message: str,
    node_id: str | None = None,
) -> None:
    row = {"run_id": run_id, "owner": user, "type": type, "node_id": node_id, "created_at": now()}
    connection.execute(_NEW_EVENT, row | {"message": message[:MAX_MESSAGE_LENGTH]})
    notify(connection, progress_topic(run_id))


def change(connection: Connection, run: Run, /, **values: Any) -> bool:
    """Updates a run if its stored status and attempt are those of `run`. Says whether it did."""
    seen = {"run": run.id, "at": run.attempt, "was": run.status}
    return bool(connection.execute(_AT_ATTEMPT, seen | values | {"updated_at": now()}).rowcount)


def _awaits_answers(connection: Connection, run: Run) -> bool:
    """Says whether a run has a pending approval, and no answer that it could use."""
    query = select(_IS_ASKING & ~has_answer(now())).select_from(runs).where(runs.c.id == run.id)
    return bool(connection.scalar(query))


def _take_from_process(connection: Connection, run: Run, status: RunStatus, **more: Any) -> Run:
    """Ends an attempt, and charges the run up to its last write, unless its clock is stopped."""
    times = connection.execute(_TIMES, {"run": run.id}).one()
    used = (times.updated_at - times.claimed_at).total_seconds() if times.claimed_at else 0
    left = times.seconds_left - used
    touch(connection, run, status=status, executor=None, seconds_left=left, **more)
    in_flight = (nodes.c.run_id == run.id, nodes.c.status == "running")
    connection.execute(update(nodes).where(*in_flight).values(status="queued", partial=None))
    notify(connection, status_topic(run.id))
    return run.model_copy(update={"status": status})


def _final_values(outcome: Outcome) -> dict[str, Any]:
    return {
        "status": outcome.status,
        "summary": outcome.summary,
        "error": outcome.error,
        "error_code": outcome.error_code,
        "question": "open" if outcome.error_code == questions.NEEDS_INPUT else None,
        "finished_at": now(),
        "waiting_for": None,
        **({} if outcome.data is None else {"data": outcome.data}),
    }


def _close(connection: Connection, run_id: str, user: str, outcome: Outcome) -> bool:
    """Closes an ended run's nodes, approvals, journal and child runs. Says whether it wrote."""
    connection.execute(_CLOSE_NODES, {"run": run_id, "finished_at": now()})
    connection.execute(_NOTE_ENDING, {"run": run_id, "ending": outcome.status})
    withdraw_run(connection, user, run_id)
    has_written = close_journal(connection, run_id)
    message = f"Run {outcome.status}" + (f": {outcome.error}" if outcome.error else "")
    add_event(connection, run_id, user, outcome.status, message)
    notify(connection, status_topic(run_id))
    for child in connection.scalars(_CHILDREN, {"user": user, "run": run_id}).all():
        cancel(connection, user, child, "The run that started this one has ended.")
    return has_written


def _fold_if_empty(connection: Connection, run: Run, outcome: Outcome) -> None:
    """Lets a firing that did nothing stand for the one before, if that had the same result."""
    data, this = outcome.data or {}, {"run": run.id}
    if outcome.status != "completed" or data.get("files") or data.get("failed_calls"):
        return
    if connection.scalar(_SPENT, this):
        return
    of_schedule = {"user": run.user, "tool": run.spec["tool"], "schedule": run.spec["schedule_id"]}
    last, folded = connection.execute(_FIRING_BEFORE, this | of_schedule).first(), 0
    if last and last.folded is not None and last.summary == outcome.summary:
        connection.execute(_UPDATE, {"run": last.id, "is_folded": True})
        connection.execute(_NOTE_ENDING, {"run": last.id, "ending": "folded"})
        folded = last.folded + 1
    connection.execute(_UPDATE, this | {"folded": folded})
