"""The record of tool calls, and which Composio account a user chose."""

from sqlalchemy import Column, Float, Index, Table

from runwright.store.schema import Label, Timestamp, metadata, owner_column

tool_calls = Table(
    "tool_calls",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("server", Label(), nullable=False),
    Column("tool", Label(), nullable=False),
    Column("started_at", Timestamp(), nullable=False),
    Column("duration_ms", Float),
    Column("outcome", Label(), nullable=False),
    Index(None, "owner", "started_at"),
)

provider_accounts = Table(
    "provider_accounts",
    metadata,
    owner_column(primary_key=True),
    Column("provider", Label(), primary_key=True),
    Column("account_id", Label(), nullable=False),
)
