"""Reads what a task has done, from its checkpoints and its journal."""

import json
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from runwright.errors import Conflict, NotFound
from runwright.gate.run_journal import read_entries
from runwright.models.accounts import Spend
from runwright.models.spending import balances, total_spend
from runwright.operations.states import UNFINISHED
from runwright.planner.budget import Budget
from runwright.planner.records import (
    FROM_CODE,
    KIND,
    LogEntry,
    Step,
    TaskRecord,
    TaskResult,
    Turn,
    usage_of,
)
from runwright.runs import queries
from runwright.runs.lifecycle import SHOWN_STATUS
from runwright.runs.nodes import step_id
from runwright.runs.records import ANSWER
from runwright.store.artifacts import read_content
from runwright.store.tables.runs import artifacts, nodes, runs

_RUN = bindparam("run", type_=runs.c.id.type)
_TASK = select(SHOWN_STATUS, *runs.c["task", "spec", "data", "error", "error_code"]).where(
    runs.c.id == _RUN, runs.c.owner == bindparam("user"), runs.c.kind == KIND
)
_NODES = select(*nodes.c["id", "status", "result"]).where(nodes.c.run_id == _RUN)
_OUTPUTS = select(*artifacts.c["node_id", "content"]).where(artifacts.c.run_id == _RUN)


def read_turns(connection: Connection, user: str, run_id: str, *, has_ended: bool) -> list[Turn]:
    """Reads each reply of the model, with the current state of its steps."""
    stored = {node.id: node for node in connection.execute(_NODES, {"run": run_id})}
    turns: list[Turn] = []
    while reply := stored.get(step_id(f"reply {len(turns) + 1}")):
        turn = Turn(**json.loads(reply.result))
        for index, step in enumerate(turn.steps):
            if (node := stored.get(step.id)) is None:
                step.status = "skipped" if has_ended else "queued"
            elif node.result is None:
                step.status = "canceled" if has_ended else "running"
            else:
                turn.steps[index] = Step(**json.loads(node.result))
        for step in list(turn.steps):
            if (node := stored.get(step.id + FROM_CODE)) and node.result:
                turn.steps.append(Step(**json.loads(node.result)))
        turns.append(turn)
    steps = {step.id: step for turn in turns for step in turn.steps}
    for call in read_entries(connection, user, [run_id]):
        if call.step in steps:  # A newer step's reply came after the nodes were read.
            steps[call.step].tool_calls.append(call)
    return turns


def read_chain(connection: Connection, user: str, run_id: str) -> list[str]:
    """Returns the ids of an ended task and of the tasks that it continued, oldest first."""
    run = _read_run(connection, user, run_id)
    if run.status in UNFINISHED:
        raise Conflict(f"Task {run_id} is {run.status}. Let it end, or cancel it, to continue it.")
    # The run that wrote a task's tool stands for that task.
    chain: list[str] = run.spec.get("saves") or [*run.spec.get("continues", []), run_id]
    read_tasks(connection, user, chain)
    if lost := connection.scalar(
        select(runs.c.id).where(runs.c.id.in_(chain), runs.c.has_lost_calls)
    ):
        raise NotFound(
            f"The calls of task {lost} have been pruned (--tool-record-days). Start a new task."
        )
    return chain


def read_tasks(connection: Connection, user: str, run_ids: Sequence[str]) -> list[TaskRecord]:
    """Reads a chain of tasks. None may be missing, since a task's journal is deleted with it."""
    tasks = []
    for run_id in run_ids:
        if not (run := _find_run(connection, user, run_id)):
            raise NotFound(f"The earlier task {run_id} has been pruned. Start a new task.")
        turns = read_turns(connection, user, run_id, has_ended=run.status not in UNFINISHED)
        ending = run.error or read_content(connection, run_id, ANSWER) or f"({run.status})"
        asked = {"run_id": run_id, "task": run.task, "context": run.spec["context"]}
        tasks.append(TaskRecord(**asked, turns=turns, ending=ending))
    return tasks


def read_outputs(connection: Connection, tasks: Sequence[TaskRecord]) -> dict[str, Any]:
    """Reads the whole results of the tasks' steps, by their keys."""
    outputs = {}
    for task in tasks:
        rows = connection.execute(_OUTPUTS, {"run": task.run_id})
        stored = {row.node_id: row.content for row in rows}
        for step in task.steps:
            if step.output_key:
                outputs[step.output_key] = json.loads(stored.get(step.id, "{}")).get("output")
    return outputs


def read_result(connection: Connection, user: str, run_id: str, with_outputs: bool) -> TaskResult:
    run = _read_run(connection, user, run_id)
    turns = read_turns(connection, user, run_id, has_ended=run.status not in UNFINISHED)
    task = TaskRecord(run_id=run_id, task=run.task, context=None, turns=turns)
    outputs = {}
    if with_outputs:
        kept = [each for each in run.spec.get("continues", []) if _find_run(connection, user, each)]
        earlier = read_tasks(connection, user, kept)
        outputs = read_outputs(connection, [*earlier, task])
    answer, cost = read_content(connection, run_id, ANSWER), read_cost(connection, run_id)
    budget, steps = Budget(**run.spec["budget"]), task.steps
    return TaskResult(
        success=run.status == "completed",
        status=run.status,
        final_summary="\n\n".join(filter(None, [run.error, answer])),
        report=answer if run.error else None,
        raw_outputs=outputs,
        budget_usage=usage_of(budget, steps, cost.usd_estimate, run.data.get("limit")),
        cost=cost,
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


def read_cost(connection: Connection, run_id: str) -> Spend:
    return balances(connection, [run_id])[run_id]


def read_spend(connection: Connection, user: str | None) -> Spend:
    """Adds up what the tasks of one user have cost, or those of all users."""
    tasks = select(runs.c.id).where(runs.c.kind == KIND, *([runs.c.owner == user] if user else []))
    return total_spend(connection, tasks)


def _find_run(connection: Connection, user: str, run_id: str) -> Row[Any] | None:
    return connection.execute(_TASK, {"run": run_id, "user": user}).first()


def _read_run(connection: Connection, user: str, run_id: str) -> Row[Any]:
    if run := _find_run(connection, user, run_id):
        return run
    raise NotFound(f"No planner task has the id {run_id[:100]!r}. See `runwright runs list`.")
