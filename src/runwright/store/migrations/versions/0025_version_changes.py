"""An approval holds what a tool's new version changes, and whether that keeps its rules."""

import sqlalchemy as sa
from alembic import op

revision = "0025"
down_revision = "0024"


def upgrade() -> None:
    op.add_column("approvals", sa.Column("change", sa.LargeBinary))
    keeps_rules = sa.Column("keeps_rules", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("approvals", keeps_rules)
