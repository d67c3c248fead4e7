"""Bearer tokens."""

from sqlalchemy import Boolean, Column, Table, true

from runwright.store.schema import Label, Timestamp, metadata, owner_column

tokens = Table(
    "tokens",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("sha256", Label(), nullable=False, unique=True),
    Column("can_approve", Boolean, nullable=False, server_default=true()),
    Column("created_at", Timestamp(), nullable=False),
)
