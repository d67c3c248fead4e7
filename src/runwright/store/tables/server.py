"""Bearer tokens, a provider's users, the web page's sessions, and its recent responses."""

from datetime import timedelta

from sqlalchemy import JSON, Boolean, Column, ForeignKey, Integer, LargeBinary, Table, true

from runwright.store.schema import Label, Timestamp, metadata, owner_column

WEB_ACTION_TERM = timedelta(days=1)

tokens = Table(
    "tokens",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("sha256", Label(), nullable=False, unique=True),
    Column("can_approve", Boolean, nullable=False, server_default=true()),
    Column("created_at", Timestamp(), nullable=False),
)

# Each user's claims when they last got in, and whether --oidc-allow still admits those.
identities = Table(
    "identities",
    metadata,
    owner_column(primary_key=True),
    Column("identity", JSON, nullable=False),
    Column("is_listed", Boolean, nullable=False),
)

web_sessions = Table(
    "web_sessions",
    metadata,
    Column("sha256", Label(), primary_key=True),
    owner_column(),
    # A session that was opened with a token ends with it.
    Column("token_id", Label(), ForeignKey(tokens.c.id, ondelete="CASCADE")),
    # One that was opened with the provider lasts only while --oidc-allow admits this identity.
    Column("identity", JSON),
    Column("is_link", Boolean, nullable=False),
    Column("expires_at", Timestamp(), nullable=False, index=True),
)

# A repeated request gets the stored response. A null status means that it is in progress.
web_actions = Table(
    "web_actions",
    metadata,
    Column("sha256", Label(), primary_key=True),
    owner_column(),
    Column("created_at", Timestamp(), nullable=False, index=True),
    Column("status", Integer),
    Column("headers", JSON),
    Column("body", LargeBinary),
)
