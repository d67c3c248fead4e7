"""Stores a task's steps and calls, and reads them back.

Every write is safe to repeat. A step is also a node of the run, and its whole result that node's
artifact, so the tools and commands for runs show them.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, bindparam, func, select

from runwright.errors import NotFound
from runwright.models.accounts import Spend
from runwright.models.prices import to_usd
from runwright.models.spending import balances
from runwright.planner.budget import Budget
from runwright.planner.records import KIND, Call, LogEntry, Step, TaskResult, usage_of
from runwright.planner.samples import to_json
from runwright.runs import lifecycle, queries
from runwright.runs.records import ANSWER, UNFINISHED, Run
from runwright.store.artifacts import put_artifact, read_content
from runwright.store.database import replacing_insert
from runwright.store.schema import now
from runwright.store.tables.ledger import accounts
from runwright.store.tables.planner import planner_calls, planner_steps
from runwright.store.tables.runs import artifacts, nodes, runs

_RUN = bindparam("run", type_=runs.c.id.type)
_TASK = select(*runs.c["status", "spec", "data", "error", "error_code"]).where(
    runs.c.id == _RUN, runs.c.owner == bindparam("user"), runs.c.kind == KIND
)
_STEPS, _CALLS = (
    select(table.c.record).where(table.c.run_id == _RUN).order_by(table.c.position)
    for table in (planner_steps, planner_calls)
)
_OUTPUTS = select(*artifacts.c["node_id", "content"]).where(artifacts.c.run_id == _RUN)
_RESULT = select(planner_calls.c.result).where(
    planner_calls.c.run_id == _RUN, planner_calls.c.position == bindparam("at")
)


@dataclass(frozen=True)
class Place:
    """Where a step stands in its task."""

    position: int
    after: str | None
    started_at: datetime


def put_step(
    connection: Connection, run: Run, steps: Sequence[Step], place: Place, whole: Any
) -> None:
    """Stores the first of `steps`, running or finished, and those queued behind it."""
    lifecycle.touch(connection, run)
    records = ({name: value for name, value in each if name != "tool_calls"} for each in steps)
    rows = [_row(run, at, record) for at, record in enumerate(records, place.position)]
    connection.execute(replacing_insert(connection.dialect.name, planner_steps), rows)
    step = steps[0]
    node = {
        "run_id": run.id,
        "id": step.id,
        "owner": run.user,
        "position": place.position,
        "kind": step.type,
        "title": step.title,
        "depends_on": [place.after] if place.after else [],
        "model": step.model,
        "status": step.status,
        "started_at": place.started_at,
        "finished_at": now() if step.is_finished else None,
        "error": step.error,
        "detail": {},
    }
    connection.execute(replacing_insert(connection.dialect.name, nodes), node)
    if step.output_key:
        put_artifact(connection, run.user, run.id, step.id, "raw", to_json({"output": whole}))
    event = step.status if step.is_finished else "started"
    message = f"{step.id} {event}: {step.title}"
    lifecycle.add_event(connection, run.id, run.user, f"node_{event}", message, step.id)


def open_call(connection: Connection, run: Run, call: Call) -> None:
    """Fails if the run is cancelled or another process has it, and so the call never goes out."""
    lifecycle.touch(connection, run)
    row = _row(run, call.number, vars(call)) | {"result": None}
    connection.execute(replacing_insert(connection.dialect.name, planner_calls), row)


def close_call(connection: Connection, run: Run, call: Call, result: Mapping[str, Any]) -> None:
    row = _row(run, call.number, vars(call)) | {"result": to_json(result)}
    connection.execute(replacing_insert(connection.dialect.name, planner_calls), row)


def read_call_result(connection: Connection, run_id: str, number: int) -> Any:
    return json.loads(connection.scalar(_RESULT, {"run": run_id, "at": number}) or "null")


def read_steps(connection: Connection, run_id: str) -> list[Step]:
    found = (Step(**json.loads(record)) for record in connection.scalars(_STEPS, {"run": run_id}))
    steps = {step.id: step for step in found}
    for record in connection.scalars(_CALLS, {"run": run_id}):
        if (call := Call(**json.loads(record))).step in steps:  # Else it began a moment ago.
            steps[call.step].tool_calls.append(call)
    return list(steps.values())


def read_outputs(connection: Connection, run_id: str, steps: Sequence[Step]) -> dict[str, Any]:
    stored = {row.node_id: row.content for row in connection.execute(_OUTPUTS, {"run": run_id})}
    return {
        step.output_key: json.loads(stored.get(step.id, "{}")).get("output")
        for step in steps
        if step.output_key
    }


def read_result(connection: Connection, user: str, run_id: str, with_outputs: bool) -> TaskResult:
    run = connection.execute(_TASK, {"run": run_id, "user": user}).first()
    if run is None:
        raise NotFound(f"No planner task has the id {run_id[:100]!r}. See `runwright runs list`.")
    steps = read_steps(connection, run_id)
    for step in steps:
        if run.status not in UNFINISHED and not step.is_finished:
            step.status = "canceled" if step.status == "running" else "skipped"
    usd = read_cost(connection, run_id)
    return TaskResult(
        success=run.status == "completed",
        status=run.status,
        final_summary=run.error or read_content(connection, run_id, ANSWER) or "",
        raw_outputs=read_outputs(connection, run_id, steps) if with_outputs else {},
        budget_usage=usage_of(Budget(**run.spec["budget"]), steps, usd, run.data.get("limit")),
        logs=[
            LogEntry(
                event=each.type,
                message=each.message,
                step=each.node_id,
                time=each.created_at.isoformat(),
            )
            for each in queries.events_of(connection, user, run_id, 0, None)
        ],
        steps=steps,
        user_id=user,
        run_id=run_id,
        notebook_id=run.data.get("notebook_id"),
        error=run.error,
        error_code=run.error_code,
    )


def read_cost(connection: Connection, run_id: str) -> float:
    return balances(connection, [run_id])[run_id].usd_estimate


def read_spend(connection: Connection, user: str | None) -> Spend:
    """What the tasks of one user, or of all, have cost."""
    totals = ("prompt_tokens", "completion_tokens", "charged", "reserved")
    query = (
        select(*(func.coalesce(func.sum(accounts.c[name]), 0) for name in totals))
        .join_from(accounts, runs, runs.c.id == accounts.c.id)
        .where(runs.c.kind == KIND, *([runs.c.owner == user] if user else []))
    )
    prompt, completion, charged, reserved = map(int, connection.execute(query).one())
    return Spend(
        prompt_tokens=prompt,
        completion_tokens=completion,
        usd_estimate=to_usd(charged),
        usd_reserved=to_usd(reserved),
    )


def _row(run: Run, position: int, record: Mapping[str, Any]) -> dict[str, Any]:
    return {"run_id": run.id, "position": position, "owner": run.user, "record": to_json(record)}
