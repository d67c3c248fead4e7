"""Keeps each attempt's result in its node."""

import time

from sqlalchemy import Connection, bindparam, update

from runwright.evals.report import CaseResult, Outcome
from runwright.runs.lifecycle import touch
from runwright.runs.records import NodeStatus, Run, RunDetail
from runwright.store.database import Database
from runwright.store.patience import write_patiently
from runwright.store.schema import now
from runwright.store.tables.runs import nodes

# Storing a result can cost as much as checking it, so those in quick succession go together.
BATCH_SECONDS = 0.1
STATUSES: dict[Outcome, NodeStatus] = {
    "passed": "completed",
    "failed": "failed",
    "error": "failed",
    "skipped": "skipped",
}

_FINISH = update(nodes).where(nodes.c.run_id == bindparam("run"), nodes.c.id == bindparam("node"))


class Recorder:
    def __init__(self, db: Database, run: Run) -> None:
        self._db = db
        self._run = run
        self._waiting: dict[str, CaseResult] = {}
        self._due = 0.0

    async def add(self, node_id: str, result: CaseResult) -> None:
        """Only a result that was free to get may wait for the next."""
        self._waiting[node_id] = result
        if result.run_id or time.monotonic() >= self._due:
            await self.flush()

    async def flush(self) -> None:
        batch, self._waiting = self._waiting, {}
        self._due = time.monotonic() + BATCH_SECONDS
        if batch:
            await write_patiently(self._db, _finish, self._run, batch)


def recorded(run: RunDetail) -> dict[str, CaseResult]:
    """By node, in the order of the attempts."""
    return {node.id: CaseResult.model_validate(node.detail) for node in run.nodes if node.detail}


def _finish(connection: Connection, run: Run, results: dict[str, CaseResult]) -> None:
    touch(connection, run)
    rows = [
        {
            "run": run.id,
            "node": node_id,
            "status": STATUSES[result.outcome],
            "error": result.detail and result.detail.rpartition("\n")[2],
            "detail": result.model_dump(),
            "finished_at": now(),
        }
        for node_id, result in results.items()
    ]
    connection.execute(_FINISH, rows)
