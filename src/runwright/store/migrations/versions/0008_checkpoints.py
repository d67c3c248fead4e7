"""Checkpoints move from DBOS's steps into `nodes`. Runs get a profile, and can wait."""

import contextlib
import json
import sqlite3
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

UNFINISHED = "SELECT id, owner FROM runs WHERE status IN ('queued', 'running')"
STEPS = "SELECT workflow_uuid, function_name, output FROM {} WHERE output LIKE '\"%'"
INSERT_STEP = sa.text(
    "INSERT INTO nodes (run_id, id, owner, position, kind, title, depends_on, status, finished_at,"
    " detail, result) VALUES (:run, :id, :owner, 0, 'step', '', '[]', 'completed', :now, '{}',"
    " :result) ON CONFLICT DO NOTHING"
).bindparams(sa.bindparam("now", type_=sa.DateTime))
# An eval's results are in its nodes' `detail`, so a checkpoint only has to exist.
MARK_EVAL_CASES = sa.text(
    "UPDATE nodes SET result = :result WHERE finished_at IS NOT NULL AND run_id IN"
    " (SELECT id FROM runs WHERE kind = 'eval' AND status IN ('queued', 'running'))"
)


def upgrade() -> None:
    op.add_column("nodes", sa.Column("partial", sa.LargeBinary))
    op.add_column("nodes", sa.Column("result", sa.LargeBinary))
    op.add_column("runs", sa.Column("profile", sa.Text))
    op.add_column("runs", sa.Column("profile_parts", sa.JSON))
    op.add_column("runs", sa.Column("waiting_for", sa.Text))
    op.create_table(
        "workers",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("profile", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workers"),
    )

    connection = op.get_bind()
    connection.execute(MARK_EVAL_CASES, {"result": b"null"})
    owners = {row.id: row.owner for row in connection.execute(sa.text(UNFINISHED))}
    now = datetime.now(UTC).replace(tzinfo=None)
    for workflow, name, output in _take_steps(connection):
        if (run := workflow.partition(".")[0]) in owners:  # Its id is RUN.ATTEMPT.
            step = {"id": f"step:{name}", "result": json.loads(output).encode(), "now": now}
            connection.execute(INSERT_STEP, step | {"run": run, "owner": owners[run]})


def _take_steps(connection: sa.Connection) -> list[tuple[str, str, str]]:
    """Each finished step's workflow, name and output, which is JSON text inside a JSON string."""
    if connection.dialect.name == "sqlite":
        # The file is deleted later, once this transaction is known to have been committed.
        file = Path(str(connection.engine.url.database)).with_suffix(".steps.db")
        if not file.exists():
            return []
        with contextlib.closing(sqlite3.connect(file)) as steps:
            made = steps.execute("SELECT 1 FROM sqlite_master WHERE name = 'operation_outputs'")
            return list(steps.execute(STEPS.format("operation_outputs"))) if made.fetchone() else []
    if not sa.inspect(connection).has_table("operation_outputs", schema="dbos"):
        return []
    rows = connection.execute(sa.text(STEPS.format("dbos.operation_outputs"))).all()
    ours = "name = 'run' AND split_part(workflow_uuid, '.', 1) IN (SELECT id FROM runs)"
    connection.execute(sa.text(f"DELETE FROM dbos.workflow_status WHERE {ours}"))
    return [(row[0], row[1], row[2]) for row in rows]
