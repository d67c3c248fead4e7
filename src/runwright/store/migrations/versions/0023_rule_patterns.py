"""A rule can hold patterns that arguments must match."""

import sqlalchemy as sa
from alembic import op

revision = "0023"
down_revision = "0022"


def upgrade() -> None:
    op.add_column("approval_rules", sa.Column("match", sa.LargeBinary))
