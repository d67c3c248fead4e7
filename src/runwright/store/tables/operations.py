"""The processes that share a database, and the operations that last or that others must see."""

from sqlalchemy import BigInteger, Boolean, Column, Float, Index, Integer, Table

from runwright.store.schema import Label, Timestamp, Verbatim, metadata, owner_column

# `operations.records.Operation` describes the columns.
operations = Table(
    "operations",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("kind", Label(), nullable=False),
    Column("subject", Label(), index=True),
    Column("part", Label()),
    Column("state", Label(), nullable=False),
    Column("message", Label()),
    Column("error_type", Label()),
    Column("process", Label()),
    Column("assignee", Label()),
    Column("detached", Boolean, nullable=False),
    Column("keep_seconds", Float, nullable=False),
    Column("created_at", Timestamp(), nullable=False),
    Column("updated_at", Timestamp(), nullable=False),
    Column("expires_at", Timestamp(), index=True),
    # JSON: what the assignee is asked to do, and the result or the progress so far.
    Column("request", Verbatim()),
    Column("result", Verbatim()),
    Index(None, "owner", "id"),
)


processes = Table(
    "processes",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("machine", Label(), nullable=False),
    Column("pid", Integer, nullable=False),
    Column("beats", BigInteger, nullable=False),
    Column("takes_webhooks", Boolean),
)
