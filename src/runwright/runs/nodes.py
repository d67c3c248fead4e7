"""A run's nodes, which are also its checkpoints. Each write is safe to repeat."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, select, update

from runwright.clock import now
from runwright.operations.states import UNFINISHED
from runwright.runs import lifecycle
from runwright.runs.lifecycle import add_event, touch
from runwright.runs.records import HIDDEN, NodeEnd, NodeSpec, Run
from runwright.store.artifacts import put_artifact
from runwright.store.database import upsert
from runwright.store.notifications import notify
from runwright.store.tables.runs import nodes

_OF_RUN = nodes.c.run_id == bindparam("run")
_UNLESS_FINISHED = (
    update(nodes)
    .where(_OF_RUN, nodes.c.id == bindparam("node"), nodes.c.finished_at.is_(None))
    .returning(nodes.c.title)
)
_EXISTS = select(nodes.c.id).where(_OF_RUN, nodes.c.id == bindparam("node"))
_RESULTS = (
    select(nodes.c.id, nodes.c.result)
    .where(_OF_RUN, nodes.c.result.is_not(None))
    .order_by(nodes.c.position)
)


def step_id(name: str) -> str:
    return f"{HIDDEN}:{name}"


def stored_results(connection: Connection, run_id: str) -> dict[str, str]:
    """The JSON result of each finished node and step, by id, in the order they were added."""
    return {row.id: row.result for row in connection.execute(_RESULTS, {"run": run_id})}


def add_nodes(
    connection: Connection, run: Run, specs: Sequence[NodeSpec], plan: str | None = None
) -> None:
    touch(connection, run)
    if plan is not None:
        put_artifact(connection, run.user, run.id, "plan", "plan", plan)
    _insert(connection, run, specs, status="queued")


def start_node(connection: Connection, run: Run, node: NodeSpec | str) -> None:
    node_id = _ensure(connection, run, node)
    title = _change(connection, run, node_id, status="running", started_at=now(), partial=None)
    if title is not None:
        _add_event(connection, run, node_id, "started", title)


def show_partial(connection: Connection, run: Run, node_id: str, text: str) -> None:
    touch(connection, run)
    _change(connection, run, node_id, partial=text)
    notify(connection, lifecycle.progress_topic(run.id))


def finish_node(
    connection: Connection, run: Run, node: NodeSpec | str, end: NodeEnd[Any], result: str | None
) -> None:
    """Only a node's first ending counts. `result` is `end.result` as JSON."""
    node_id = _ensure(connection, run, node)
    values = {"status": end.status, "error": end.error, "detail": end.detail, "result": result}
    values |= {"model": end.model} if end.model else {}
    title = _change(connection, run, node_id, **values, finished_at=now(), partial=None)
    if title is not None:
        if end.artifact is not None:
            put_artifact(connection, run.user, run.id, node_id, end.artifact_type, end.artifact)
        if end.also:
            end.also(connection)
        _add_event(connection, run, node_id, end.status, end.error or title)


def finish_step(connection: Connection, run: Run, name: str, result: str) -> None:
    touch(connection, run)
    _insert_step(connection, run, name, result)


def await_answer(connection: Connection, run: Run, name: str, question: str) -> Run | None:
    """Leaves the run waiting. If the answer came during this attempt, queues and gives it."""
    waiting = lifecycle.suspend(connection, run, question)
    answered = connection.scalar(_EXISTS, {"run": run.id, "node": step_id(name)})
    return lifecycle.requeue(connection, waiting) if answered else None


def store_answer(connection: Connection, run_id: str, name: str, answer: str) -> Run | None:
    """The first answer counts. Gives the run if it was waiting, and so is now queued."""
    run = lifecycle.load(connection, run_id, lock=True)  # Not while `await_answer` decides.
    if run is None or run.status not in UNFINISHED:
        return None
    _insert_step(connection, run, name, answer)
    return lifecycle.requeue(connection, run) if run.status == "waiting" else None


def _insert_step(connection: Connection, run: Run, name: str, result: str) -> None:
    spec = NodeSpec(id=step_id(name), kind=HIDDEN)
    _insert(connection, run, [spec], status="completed", finished_at=now(), result=result)


def _ensure(connection: Connection, run: Run, node: NodeSpec | str) -> str:
    specs = [node] if isinstance(node, NodeSpec) else []
    add_nodes(connection, run, specs)
    return node.id if isinstance(node, NodeSpec) else node


def _insert(connection: Connection, run: Run, specs: Sequence[NodeSpec], **values: Any) -> None:
    first = time.time_ns()
    shared = {"run_id": run.id, "owner": run.user, "detail": {}, **values}
    rows = [spec.model_dump() | shared | {"position": first + at} for at, spec in enumerate(specs)]
    if rows:
        connection.execute(upsert(connection, nodes).on_conflict_do_nothing(), rows)


def _change(connection: Connection, run: Run, node_id: str, **values: Any) -> str | None:
    """Gives the node's title, or None if it was finished already."""
    title: str | None = connection.scalar(
        _UNLESS_FINISHED, {"run": run.id, "node": node_id} | values
    )
    return title


def _add_event(connection: Connection, run: Run, node_id: str, what: str, about: str) -> None:
    message = f"{node_id} {what}" + (f": {about}" if about else "")
    add_event(connection, run.id, run.user, f"node_{what}", message, node_id)
