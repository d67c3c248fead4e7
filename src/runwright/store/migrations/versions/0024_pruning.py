"""Runs and approvals say whether they have been scrubbed, and lists can fold empty firings."""

import sqlalchemy as sa
from alembic import op

revision = "0024"
down_revision = "0023"

FLAGS = [
    ("runs", "is_scrubbed"),
    ("runs", "has_lost_calls"),
    ("runs", "is_folded"),
    ("approvals", "is_scrubbed"),
]


def upgrade() -> None:
    for table, name in FLAGS:
        op.add_column(table, sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("runs", sa.Column("folded", sa.Integer))
    columns = ["owner", "parent_id", "is_folded", "created_at"]
    op.create_index(f"ix_runs_{'_'.join(columns)}", "runs", columns)
