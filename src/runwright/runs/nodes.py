"""Stores a run's nodes, which are also its checkpoints. Each write is safe to repeat."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, select, update

from runwright.clock import now
from runwright.runs import lifecycle
from runwright.runs.lifecycle import add_event, touch
from runwright.runs.records import HIDDEN, NodeEnd, NodeSpec, Run
from runwright.sandbox.broker import Change
from runwright.store.artifacts import put_artifact
from runwright.store.database import insert_if_new
from runwright.store.notifications import notify
from runwright.store.tables.runs import nodes

_OF_RUN = nodes.c.run_id == bindparam("run")
_UPDATE_UNFINISHED = (
    update(nodes)
    .where(_OF_RUN, nodes.c.id == bindparam("node"), nodes.c.finished_at.is_(None))
    .returning(nodes.c.title)
)
_RESULTS = select(nodes.c.id, nodes.c.result).where(_OF_RUN, nodes.c.result.is_not(None))


def step_id(name: str) -> str:
    return f"{HIDDEN}:{name}"


def stored_results(connection: Connection, run_id: str) -> dict[str, str]:
    """Returns the JSON result of each finished node and step, by its id."""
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


def show_progress(connection: Connection, run: Run, /, node_id: str, **values: str | None) -> None:
    touch(connection, run)
    _change(connection, run, node_id, **values)
    notify(connection, lifecycle.progress_topic(run.id))


def finish_node(
    connection: Connection, run: Run, node: NodeSpec | str, end: NodeEnd[Any], result: str | None
) -> None:
    """Stores a node's ending, unless it has one already. `result` is `end.result` as JSON."""
    node_id = _ensure(connection, run, node)
    values = {"status": end.status, "error": end.error, "detail": end.detail, "result": result}
    values |= {"model": end.model} if end.model else {}
    values |= {} if end.status == "failed" else {"partial": None}
    title = _change(connection, run, node_id, **values, finished_at=now())
    if title is not None:
        if end.artifact is not None:
            put_artifact(connection, run.user, run.id, node_id, "raw", end.artifact)
        if end.also:
            end.also(connection)
        _add_event(connection, run, node_id, end.status, end.error or title)


def finish_step(
    connection: Connection, run: Run, name: str, result: str, also: Change | None = None
) -> None:
    """Stores a hidden checkpoint, and commits `also` with it."""
    touch(connection, run)
    if also:
        also(connection)
    spec = NodeSpec(id=step_id(name), kind=HIDDEN)
    _insert(connection, run, [spec], status="completed", finished_at=now(), result=result)


def _ensure(connection: Connection, run: Run, node: NodeSpec | str) -> str:
    """Adds the node if it is new, and returns its id. Raises `Superseded` as `touch` does."""
    specs = [node] if isinstance(node, NodeSpec) else []
    add_nodes(connection, run, specs)
    return node.id if isinstance(node, NodeSpec) else node


def _insert(connection: Connection, run: Run, specs: Sequence[NodeSpec], **values: Any) -> None:
    first = time.time_ns()
    shared = {"run_id": run.id, "owner": run.user, "detail": {}, **values}
    rows = [spec.model_dump() | shared | {"position": first + at} for at, spec in enumerate(specs)]
    if rows:
        connection.execute(insert_if_new(connection.dialect.name, nodes), rows)


def _change(connection: Connection, run: Run, node_id: str, **values: Any) -> str | None:
    """Updates an unfinished node and returns its title. Returns None for a finished one."""
    title: str | None = connection.scalar(
        _UPDATE_UNFINISHED, {"run": run.id, "node": node_id} | values
    )
    return title


def _add_event(connection: Connection, run: Run, node_id: str, what: str, about: str) -> None:
    message = f"{node_id} {what}" + (f": {about}" if about else "")
    add_event(connection, run.id, run.user, f"node_{what}", message, node_id)
