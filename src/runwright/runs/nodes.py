"""The transactions that record a run's nodes. Each is safe to repeat, as a resumed run does."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, bindparam, update

from runwright.runs.lifecycle import add_event, touch
from runwright.runs.records import NodeSpec, NodeStatus, Run
from runwright.store.artifacts import put_artifact
from runwright.store.database import upsert
from runwright.store.schema import now
from runwright.store.tables.runs import nodes

_UNLESS_FINISHED = update(nodes).where(
    nodes.c.run_id == bindparam("run"),
    nodes.c.id == bindparam("node"),
    nodes.c.finished_at.is_(None),
)


@dataclass(frozen=True)
class NodeEnd:
    status: NodeStatus = "completed"
    model: str | None = None
    error: str | None = None
    detail: dict[str, Any] = field(default_factory=dict)
    """Small JSON that views show beside the node."""
    artifact: str | None = None
    artifact_type: str = "raw"
    """A `raw` artifact is a JSON object, with the node's text in `output`."""


def add_nodes(
    connection: Connection, run: Run, specs: Sequence[NodeSpec], plan: str | None = None
) -> None:
    touch(connection, run)
    if plan is not None:
        put_artifact(connection, run.user, run.id, "plan", "plan", plan)
    first = time.time_ns()
    shared = {"run_id": run.id, "owner": run.user, "status": "queued", "detail": {}}
    rows = [spec.model_dump() | shared | {"position": first + at} for at, spec in enumerate(specs)]
    if rows:
        connection.execute(upsert(connection, nodes).on_conflict_do_nothing(), rows)


def start_node(connection: Connection, run: Run, node: NodeSpec | str) -> None:
    if isinstance(node, NodeSpec):
        add_nodes(connection, run, [node])
        node = node.id
    else:
        touch(connection, run)
    if _change(connection, run, node, status="running", started_at=now()):
        add_event(connection, run.id, run.user, "node_started", f"{node} started", node)


def finish_node(connection: Connection, run: Run, node_id: str, end: NodeEnd) -> None:
    touch(connection, run)
    values = {"status": end.status, "error": end.error, "detail": end.detail, "finished_at": now()}
    if _change(connection, run, node_id, **values, **({"model": end.model} if end.model else {})):
        if end.artifact is not None:
            put_artifact(connection, run.user, run.id, node_id, end.artifact_type, end.artifact)
        message = f"{node_id} {end.status}" + (f": {end.error}" if end.error else "")
        add_event(connection, run.id, run.user, f"node_{end.status}", message, node_id)


def _change(connection: Connection, run: Run, node_id: str, **values: Any) -> bool:
    which = {"run": run.id, "node": node_id}
    return bool(connection.execute(_UNLESS_FINISHED, which | values).rowcount)
