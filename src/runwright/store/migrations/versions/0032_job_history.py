"""A job's history can be filtered by index, and a schedule knows when its arguments don't fit."""

import sqlalchemy as sa
from alembic import op

revision = "0032"
down_revision = "0031"

ENDINGS = """
UPDATE saved_runs SET ending = (
    SELECT CASE WHEN is_folded THEN 'folded' ELSE status END FROM runs
    WHERE runs.id = saved_runs.run_id AND status IN ('completed', 'failed', 'canceled')
)
"""


def upgrade() -> None:
    op.add_column("saved_runs", sa.Column("ending", sa.Text))
    op.execute(ENDINGS)
    op.add_column("schedules", sa.Column("misfit", sa.Text))
    for table, columns in [
        ("saved_runs", ["owner", "tool", "ending", "created_at"]),
        ("saved_runs", ["owner", "tool", "ending", "schedule_id", "created_at"]),
        ("saved_items", ["owner", "tool", "handled_at"]),
    ]:
        op.create_index(f"ix_{table}_{'_'.join(columns)}", table, columns)
