"""The words of tasks, titles and cells. An entry is deleted with what it describes.

The full-text indexes on `terms` differ by database, so only the migration declares them: an FTS5
table named `search_fts` on SQLite, and a GIN index of that name on Postgres.
"""

from sqlalchemy import (
    BigInteger,
    Column,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    Table,
    Text,
)

from runwright.store.schema import Label, metadata, owner_column
from runwright.store.tables.notebooks import cells, notebooks
from runwright.store.tables.runs import runs

entries = Table(
    "search_entries",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    owner_column(),
    Column("run_id", ForeignKey(runs.c.id, ondelete="CASCADE")),
    Column("notebook_id", ForeignKey(notebooks.c.id, ondelete="CASCADE")),
    # Null for the notebook's title.
    Column("cell_id", Label()),
    Column("terms", Text, nullable=False),
    ForeignKeyConstraint(
        ["cell_id", "notebook_id"], [cells.c.id, cells.c.notebook_id], ondelete="CASCADE"
    ),
    Index(None, "run_id"),
    Index(None, "notebook_id", "cell_id"),
)
