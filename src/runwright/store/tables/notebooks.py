"""Notebooks, their cells, their history and their outputs."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    Row,
    Table,
    UniqueConstraint,
    false,
)

from runwright.store.schema import Label, Timestamp, Verbatim, metadata, owner_column

AnyRow = Row[*tuple[Any, ...]]

notebooks = Table(
    "notebooks",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("title", Label(), nullable=False),
    # SQLite folds the case of ASCII letters only.
    Column("folded_title", Label(), nullable=False),
    Column("language", Label(), nullable=False),
    # JSON: what a file held that we only carry, by format.
    Column("extras", Verbatim(), nullable=False),
    Column("cell_count", Integer, nullable=False),
    Column("last_file_number", Integer, nullable=False),
    # Counts every change. Each changed row is stamped with it, so readers can ask what is new.
    Column("revision", BigInteger, nullable=False),
    Column("order_revision", BigInteger, nullable=False),
    # The kernel's owner, and the process whose kernel last had the notebook's variables.
    Column("kernel_owner", Label()),
    Column("variables_in", Label()),
    Column("kernel_rights", JSON(none_as_null=True)),
    Column("restarted_at", Timestamp()),
    Column("execution_count", Integer, nullable=False),
    Column("updated_at", Timestamp(), nullable=False),
    Index(None, "owner", "updated_at"),
)

cells = Table(
    "notebook_cells",
    metadata,
    Column("notebook_id", ForeignKey(notebooks.c.id, ondelete="CASCADE"), primary_key=True),
    Column("id", Label(), primary_key=True),
    owner_column(),
    # Far apart, so that a new or moved cell fits between two others without touching them.
    Column("position", BigInteger, nullable=False),
    Column("type", Label(), nullable=False),
    Column("filename", Label()),
    Column("version", Integer, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("content", Verbatim(), nullable=False),
    Column("extras", Verbatim(), nullable=False),
    # Whether a person has changed the cell since an agent last read it.
    Column("unread", Boolean, nullable=False, server_default=false()),
    # Who wrote this version. Null if it came with the notebook.
    Column("author", Label()),
    UniqueConstraint("notebook_id", "filename"),
    Index(None, "notebook_id", "position"),
    Index(None, "notebook_id", "revision"),
)

# A cell as it was before the notebook's `revision` changed or deleted it.
history = Table(
    "notebook_history",
    metadata,
    Column("notebook_id", ForeignKey(notebooks.c.id, ondelete="CASCADE"), primary_key=True),
    Column("revision", BigInteger, primary_key=True),
    owner_column(),
    Column("cell_id", Label(), nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("type", Label(), nullable=False),
    Column("filename", Label()),
    Column("version", Integer, nullable=False),
    Column("deleted", Boolean, nullable=False),
    Column("replaced_at", Timestamp(), nullable=False),
    # The size of this entry and all before it, so that pruning needs no sum.
    Column("total_size", BigInteger, nullable=False),
    Column("content", Verbatim(), nullable=False),
    Column("extras", Verbatim(), nullable=False),
    Column("author", Label()),
    # Whether this is a person's edit of `version` that never became the cell's text.
    Column("unsaved", Boolean, nullable=False, server_default=false()),
    Index(None, "notebook_id", "total_size"),
)

# One row for each code cell, from its creation on.
outputs = Table(
    "notebook_outputs",
    metadata,
    Column("notebook_id", Label(), primary_key=True),
    Column("cell_id", Label(), primary_key=True),
    owner_column(),
    Column("revision", BigInteger, nullable=False),
    # The process in which the cell is running now.
    Column("running_in", Label()),
    # JSON: the output with long texts clipped, and all of it where that differs.
    Column("brief", Verbatim()),
    Column("whole", Verbatim()),
    # Why the output, if there is one, is not what the cell last gave in the present kernel.
    Column("stale", Label()),
    ForeignKeyConstraint(
        ["notebook_id", "cell_id"], [cells.c.notebook_id, cells.c.id], ondelete="CASCADE"
    ),
    Index(None, "notebook_id", "revision"),
    Index(None, "notebook_id", "running_in"),
)
