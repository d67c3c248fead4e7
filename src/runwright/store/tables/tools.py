"""The journal of tool calls, the shapes of their results, and users' Composio accounts."""

from sqlalchemy import Boolean, Column, Float, ForeignKey, Index, Integer, Table

from runwright.store.schema import Label, Timestamp, Verbatim, metadata, owner_column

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
    Column("read_only", Boolean),
    Column("error_code", Label()),
    Column("status", Integer),
    Column("approval_id", Label()),
    Column("approved_by", Label()),
    Column("approved_via", Label()),
    # The rest is only for a run's calls, but for the `error` in `detail`. The last two are JSON.
    Column("run_id", Label(), ForeignKey("runs.id", ondelete="CASCADE")),
    Column("number", Integer),
    Column("repeats", Integer),
    Column("detail", Verbatim()),
    Column("result", Verbatim()),
    Index(None, "owner", "started_at"),
    Index(None, "run_id", "number"),
)

# A write stays here until its job has stored that it is done. Its id is that of its call.
carried_writes = Table(
    "carried_writes",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("job", Label(), nullable=False),
    Column("item", Label(), nullable=False),
    Column("version", Integer, nullable=False),
    Column("run_id", Label()),
    Column("server", Label(), nullable=False),
    Column("tool", Label(), nullable=False),
    Column("fingerprint", Label(), nullable=False),
    # `refused` means that it is in doubt, and that a person has denied sending it again.
    Column("outcome", Label(), nullable=False),
    Column("is_stale", Boolean, nullable=False),
    Column("is_dismissed", Boolean, nullable=False),
    Column("created_at", Timestamp(), nullable=False),
    # These two are JSON.
    Column("arguments", Verbatim(), nullable=False),
    Column("result", Verbatim()),
    Index(None, "owner", "job", "item"),
    Index(None, "run_id"),
)

provider_accounts = Table(
    "provider_accounts",
    metadata,
    owner_column(primary_key=True),
    Column("provider", Label(), primary_key=True),
    Column("account_id", Label(), nullable=False),
)

result_shapes = Table(
    "result_shapes",
    metadata,
    owner_column(primary_key=True),
    Column("tool", Label(), primary_key=True),
    Column("server", Label(), primary_key=True),
    # This is JSON, with the names and types of fields, and never a value.
    Column("shape", Label(), nullable=False),
    Column("since", Timestamp(), nullable=False),
    Column("changes", Integer, nullable=False),
)
