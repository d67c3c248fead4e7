"""The steps of planner tasks, and the journal of their tool calls."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    _create("planner_steps")
    _create("planner_calls", sa.Column("result", sa.LargeBinary))


def _create(table: str, *more: sa.Column[bytes]) -> None:
    op.create_table(
        table,
        sa.Column(
            "run_id", sa.Text, sa.ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("record", sa.LargeBinary, nullable=False),
        *more,
    )
