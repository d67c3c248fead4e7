"""MCP tasks, queued cells and requests between processes become rows of one table.

Tasks and queued cells are carried over. An unfinished one names a process that has ended, so its
next reader finds it interrupted. Requests are dropped, since only their senders could read them.
"""

import secrets
from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0021"
down_revision = "0020"

COPY_TASKS = """
INSERT INTO operations (id, owner, kind, subject, state, message, process, detached, keep_seconds,
    created_at, updated_at, expires_at, result)
SELECT id, owner, 'call', run_id,
    CASE WHEN state = 'working' THEN 'running'
        WHEN state = 'cancelled' THEN 'canceled'
        WHEN state = 'completed' AND message IS NOT NULL THEN 'failed'
        ELSE state END,
    message, process, TRUE, keep_seconds, created_at, updated_at, expires_at, result
FROM tasks
"""


def upgrade() -> None:
    operations = op.create_table(
        "operations",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("subject", sa.Text),
        sa.Column("part", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("message", sa.Text),
        sa.Column("error_type", sa.Text),
        sa.Column("process", sa.Text),
        sa.Column("assignee", sa.Text),
        sa.Column("detached", sa.Boolean, nullable=False),
        sa.Column("keep_seconds", sa.Float, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("updated_at", sa.DateTime, nullable=False),
        sa.Column("expires_at", sa.DateTime),
        sa.Column("request", sa.LargeBinary),
        sa.Column("result", sa.LargeBinary),
        sa.PrimaryKeyConstraint("id", name="pk_operations"),
    )
    for columns in (["subject"], ["expires_at"], ["owner", "id"]):
        op.create_index(f"ix_operations_{'_'.join(columns)}", "operations", columns)

    connection, now = op.get_bind(), datetime.now(UTC).replace(tzinfo=None)
    connection.execute(sa.text(COPY_TASKS))
    for cell in connection.execute(sa.text("SELECT * FROM notebook_queue")).all():
        row = {"id": secrets.token_hex(19), "kind": "cell" if cell.alone else "run_all_cell"}
        row |= {"owner": cell.owner, "subject": cell.notebook_id, "part": cell.cell_id}
        row |= {"state": "queued", "process": cell.process}
        adding = operations.insert().values(detached=True, keep_seconds=0)
        connection.execute(adding.values(created_at=now, updated_at=now), row)
    for table in ("tasks", "notebook_queue", "notebook_requests"):
        op.drop_table(table)
    op.alter_column("notebooks", "holder", new_column_name="kernel_owner")
    op.alter_column("notebooks", "holder_profile", new_column_name="kernel_rights")
