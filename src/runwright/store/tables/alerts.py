"""Incidents, and the messages that tell people of them. No address is stored."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, ForeignKey, Index, Integer, Table

from runwright.store.schema import Label, Timestamp, metadata, owner_column

# What is wrong is read from the other tables. This one has since when, and who knows of it.
incidents = Table(
    "incidents",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    # What it is about, such as one schedule. One incident of a subject is open at a time.
    Column("subject", Label(), nullable=False),
    Column("kind", Label(), nullable=False),
    Column("tool", Label()),
    Column("schedule_id", Label()),
    Column("title", Label(), nullable=False),
    Column("opened_at", Timestamp(), nullable=False),
    Column("closed_at", Timestamp(), index=True),
    # When a notification of it was last stored.
    Column("told_at", Timestamp()),
    # The last event that the webhook was given for it.
    Column("event", Label()),
    Index(None, "owner", "subject", "closed_at"),
)

# The addresses that processes have, so that a process without them can leave them a message.
channels = Table(
    "channels",
    metadata,
    # A hash of the address.
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("kind", Label(), nullable=False),
    Column("name", Label(), nullable=False),
    Column("seen_at", Timestamp(), nullable=False),
    # The process that is sending to it.
    Column("process", Label()),
    Column("due_at", Timestamp()),
    Column("failures", Integer, nullable=False),
    Column("problem", Label()),
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("channel", Label(), ForeignKey(channels.c.id, ondelete="CASCADE"), nullable=False),
    owner_column(),
    # The saved tool that called `job.notify`, for its limit.
    Column("sender", Label()),
    Column("message", JSON, nullable=False),
    Column("created_at", Timestamp(), nullable=False),
    Column("failures", Integer, nullable=False),
    Column("is_sent", Boolean, nullable=False),
    Index(None, "channel", "is_sent", "id"),
    Index(None, "owner", "sender", "created_at"),
)

# A row lasts while its approval waits, once the webhook or a phone has been told of that.
announcements = Table(
    "announcements",
    metadata,
    Column("approval_id", Label(), primary_key=True),
    Column("kind", Label(), primary_key=True),
    owner_column(),
    Column("told_at", Timestamp(), nullable=False),
    # A phone's tokens are derived from this and from the topic's address.
    Column("nonce", Label(), nullable=False),
)
