"""Cells that wait for their turn are visible to every process."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    op.create_table(
        "notebook_queue",
        sa.Column("notebook_id", sa.Text, nullable=False),
        sa.Column("cell_id", sa.Text, nullable=False),
        sa.Column("batch", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("process", sa.Text, nullable=False),
        sa.Column("alone", sa.Boolean, nullable=False),
        sa.PrimaryKeyConstraint("notebook_id", "cell_id", "batch", name="pk_notebook_queue"),
        sa.ForeignKeyConstraint(
            ["notebook_id", "cell_id"],
            ["notebook_cells.notebook_id", "notebook_cells.id"],
            name="fk_notebook_queue_notebook_id",
            ondelete="CASCADE",
        ),
    )
