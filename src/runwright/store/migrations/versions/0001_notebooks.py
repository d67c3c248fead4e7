"""Tables of notebooks."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = "0000"

INDEXES = [
    ("notebooks", ["owner", "updated_at"]),
    ("notebook_cells", ["notebook_id", "position"]),
    ("notebook_cells", ["notebook_id", "revision"]),
    ("notebook_outputs", ["notebook_id", "revision"]),
    ("notebook_outputs", ["notebook_id", "running_in"]),
    ("notebook_requests", ["holder"]),
]


def upgrade() -> None:
    op.create_table(
        "notebooks",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("title", sa.Text, nullable=False),
        sa.Column("folded_title", sa.Text, nullable=False),
        sa.Column("language", sa.Text, nullable=False),
        sa.Column("extras", sa.LargeBinary, nullable=False),
        sa.Column("cell_count", sa.Integer, nullable=False),
        sa.Column("last_file_number", sa.Integer, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("order_revision", sa.BigInteger, nullable=False),
        sa.Column("holder", sa.Text),
        sa.Column("variables_in", sa.Text),
        sa.Column("execution_count", sa.Integer, nullable=False),
        sa.Column("updated_at", sa.DateTime, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_notebooks"),
    )
    op.create_table(
        "notebook_cells",
        sa.Column("notebook_id", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("filename", sa.Text),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
        sa.Column("extras", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("notebook_id", "id", name="pk_notebook_cells"),
        sa.ForeignKeyConstraint(
            ["notebook_id"],
            ["notebooks.id"],
            name="fk_notebook_cells_notebook_id",
            ondelete="CASCADE",
        ),
        sa.UniqueConstraint(
            "notebook_id", "filename", name="uq_notebook_cells_notebook_id_filename"
        ),
    )
    op.create_table(
        "notebook_outputs",
        sa.Column("notebook_id", sa.Text, nullable=False),
        sa.Column("cell_id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("running_in", sa.Text),
        sa.Column("brief", sa.LargeBinary),
        sa.Column("whole", sa.LargeBinary),
        sa.PrimaryKeyConstraint("notebook_id", "cell_id", name="pk_notebook_outputs"),
        sa.ForeignKeyConstraint(
            ["notebook_id", "cell_id"],
            ["notebook_cells.notebook_id", "notebook_cells.id"],
            name="fk_notebook_outputs_notebook_id",
            ondelete="CASCADE",
        ),
    )
    op.create_table(
        "notebook_requests",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("holder", sa.Text, nullable=False),
        sa.Column("taken", sa.Boolean, nullable=False),
        sa.Column("stopped", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("job", sa.LargeBinary, nullable=False),
        sa.Column("answer", sa.LargeBinary),
        sa.PrimaryKeyConstraint("id", name="pk_notebook_requests"),
    )
    for table, columns in INDEXES:
        op.create_index(f"ix_{table}_{'_'.join(columns)}", table, columns)
