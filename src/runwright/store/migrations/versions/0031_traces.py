"""A run and a schedule's event hold their place in a trace."""

import sqlalchemy as sa
from alembic import op

revision = "0031"
down_revision = "0030"


def upgrade() -> None:
    op.add_column("runs", sa.Column("trace", sa.Text))
    op.add_column("schedule_events", sa.Column("trace", sa.Text))
