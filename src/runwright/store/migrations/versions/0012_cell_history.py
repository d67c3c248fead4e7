"""Earlier versions of cells are kept, and a person's edit is known until an agent has read it."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column(
        "notebook_cells", sa.Column("unread", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.create_table(
        "notebook_history",
        sa.Column("notebook_id", sa.Text, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("cell_id", sa.Text, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("filename", sa.Text),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("deleted", sa.Boolean, nullable=False),
        sa.Column("replaced_at", sa.DateTime, nullable=False),
        sa.Column("total_size", sa.BigInteger, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
        sa.Column("extras", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("notebook_id", "revision", name="pk_notebook_history"),
        sa.ForeignKeyConstraint(
            ["notebook_id"],
            ["notebooks.id"],
            name="fk_notebook_history_notebook_id",
            ondelete="CASCADE",
        ),
    )
    op.create_index(
        "ix_notebook_history_notebook_id_total_size",
        "notebook_history",
        ["notebook_id", "total_size"],
    )
