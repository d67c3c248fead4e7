"""Bearer tokens and MCP tasks."""

from sqlalchemy import Boolean, Column, Float, Index, Table, true

from runwright.store.schema import Label, Timestamp, Verbatim, metadata, owner_column

tokens = Table(
    "tokens",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("sha256", Label(), nullable=False, unique=True),
    Column("can_approve", Boolean, nullable=False, server_default=true()),
    Column("created_at", Timestamp(), nullable=False),
)

tasks = Table(
    "tasks",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("state", Label(), nullable=False),
    Column("message", Label()),
    # A working task has either the process that does its work, or the run that it follows.
    Column("process", Label()),
    Column("run_id", Label()),
    Column("keep_seconds", Float, nullable=False),
    Column("created_at", Timestamp(), nullable=False),
    Column("updated_at", Timestamp(), nullable=False),
    Column("expires_at", Timestamp(), index=True),
    Column("result", Verbatim()),
    Index(None, "owner", "id"),
)
