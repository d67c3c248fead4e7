"""What a saved tool's latest runs were given and what they did, for tests against the past."""

from sqlalchemy import Column, ForeignKey, Index, Integer, Table

from runwright.store.schema import Label, Timestamp, Verbatim, metadata, owner_column

recordings = Table(
    "recordings",
    metadata,
    Column(
        "run_id", Label(), ForeignKey("saved_runs.run_id", ondelete="CASCADE"), primary_key=True
    ),
    owner_column(),
    Column("tool", Label(), nullable=False),
    # `failed`, `active` or `idle`. Each has its own share of what is kept.
    Column("kind", Label(), nullable=False),
    Column("created_at", Timestamp(), nullable=False),
    Column("since", Timestamp()),
    Column("timezone", Label()),
    # A digest of each kind of write in it, by which a dry run finds a real result.
    Column("writes", Label(), nullable=False),
    Column("size", Integer, nullable=False),
    Column("content", Verbatim(), nullable=False),
    Index(None, "owner", "tool", "kind", "created_at"),
)
