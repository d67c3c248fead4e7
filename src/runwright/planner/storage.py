"""Stores a task's steps and calls, and reads them back.

Every write is safe to repeat. A step is also a node of the run, and its whole result that node's
artifact, so the tools and commands for runs show them.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Table, bindparam, func, select, update

from runwright.errors import NotFound
from runwright.models.accounts import Spend
from runwright.models.prices import to_usd
from runwright.models.spending import balances
from runwright.planner.budget import Budget
from runwright.planner.records import KIND, Call, LogEntry, Step, TaskResult, usage_of
from runwright.planner.samples import to_json
from runwright.runs import lifecycle, nodes, queries
from runwright.runs.records import ANSWER, UNFINISHED, NodeSpec, Run
from runwright.store.artifacts import read_content
from runwright.store.database import upsert
from runwright.store.tables.ledger import accounts
from runwright.store.tables.planner import planner_calls, planner_steps
from runwright.store.tables.runs import runs

_RUN = bindparam("run", type_=runs.c.id.type)
_TASK = select(*runs.c["status", "spec", "data", "error", "error_code"]).where(
    runs.c.id == _RUN, runs.c.owner == bindparam("user"), runs.c.kind == KIND
)
_STEPS, _CALLS = (
    select(table.c.record).where(table.c.run_id == _RUN).order_by(table.c.position)
    for table in (planner_steps, planner_calls)
)
_THE_STEP, _THE_CALL = (
    (table.c.run_id == _RUN, table.c.position == bindparam("at"))
    for table in (planner_steps, planner_calls)
)
_UPDATE_STEP = update(planner_steps).where(*_THE_STEP)
_UPDATE_CALL = update(planner_calls).where(*_THE_CALL)
_RESULT = select(planner_calls.c.result).where(*_THE_CALL)


def start_step(connection: Connection, run: Run, steps: Sequence[Step], position: int) -> None:
    """Stores the rest of the step's reply with it, so that the model is never asked twice."""
    step, before = steps[position], steps[max(0, position - 1) : position]
    after = [each.id for each in before]
    node = NodeSpec(
        id=step.id, kind=step.type, title=step.title, depends_on=after, model=step.model
    )
    nodes.start_node(connection, run, node)
    if before and before[0].number == step.number:
        connection.execute(_UPDATE_STEP, {"run": run.id, "at": position, "record": _record(step)})
    else:
        records = {at: _record(each) for at, each in enumerate(steps[position:], position)}
        _insert(connection, planner_steps, run, records)


def finish_step(connection: Connection, run: Run, step: Step, position: int, whole: Any) -> None:
    artifact = to_json({"output": whole}) if step.output_key else None
    end = nodes.NodeEnd(step.status, error=step.error, artifact=artifact)
    nodes.finish_node(connection, run, step.id, end)
    connection.execute(_UPDATE_STEP, {"run": run.id, "at": position, "record": _record(step)})


def open_call(connection: Connection, run: Run, call: Call) -> None:
    """Fails if the run is cancelled or another process has it, and so the call never goes out."""
    lifecycle.touch(connection, run)
    _insert(connection, planner_calls, run, {call.number: to_json(call.model_dump())})


def close_call(connection: Connection, run: Run, call: Call, result: Mapping[str, Any]) -> None:
    values = {"record": to_json(call.model_dump()), "result": to_json(result)}
    connection.execute(_UPDATE_CALL, {"run": run.id, "at": call.number, **values})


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
    return {
        step.output_key: json.loads(read_content(connection, run_id, step.id) or "{}").get("output")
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


def _record(step: Step) -> str:
    return to_json({name: value for name, value in step if name != "tool_calls"})


def _insert(connection: Connection, table: Table, run: Run, records: Mapping[int, str]) -> None:
    rows = [
        {"run_id": run.id, "position": position, "owner": run.user, "record": record}
        for position, record in records.items()
    ]
    connection.execute(upsert(connection, table).on_conflict_do_nothing(), rows)
