"""Who wrote a cell's version, filenames in the search index, and the state of a task's question."""

import sqlalchemy as sa
from alembic import op

from runwright.store.words import indexed_terms

revision = "0033"
down_revision = "0032"

HAS_QUESTION = sa.text("question IS NOT NULL")
FILENAMES = "SELECT owner, notebook_id, id, filename FROM notebook_cells WHERE filename IS NOT NULL"
ADD_TERMS = """INSERT INTO search_entries (owner, notebook_id, cell_id, terms)
    VALUES (:owner, :notebook_id, :id, :terms)"""
ANSWER = "UPDATE runs SET question = 'answered' WHERE id = :id AND question IS NOT NULL"


def upgrade() -> None:
    op.add_column("notebook_cells", sa.Column("author", sa.Text))
    op.add_column("notebook_history", sa.Column("author", sa.Text))
    op.add_column(
        "notebook_history",
        sa.Column("unsaved", sa.Boolean, nullable=False, server_default=sa.false()),
    )
    op.add_column("runs", sa.Column("question", sa.Text))
    op.create_index(
        "ix_runs_question_owner_parent_id_created_at",
        "runs",
        ["question", "owner", "parent_id", "created_at"],
        sqlite_where=HAS_QUESTION,
        postgresql_where=HAS_QUESTION,
    )
    connection = op.get_bind()
    for rows in connection.execute(sa.text(FILENAMES)).mappings().partitions(200):
        entries = [
            {**row, "terms": indexed_terms(f"notebooks {row['owner']}", row["filename"])}
            for row in rows
        ]
        connection.execute(sa.text(ADD_TERMS), entries)
    op.execute("UPDATE runs SET question = 'open' WHERE error_code = 'needs_input'")
    tasks = sa.text("SELECT spec FROM runs WHERE kind = 'agent'").columns(spec=sa.JSON)
    if answered := [spec["continues"] for spec in connection.scalars(tasks) if "continues" in spec]:
        connection.execute(sa.text(ANSWER), [{"id": chain[-1]} for chain in answered])
