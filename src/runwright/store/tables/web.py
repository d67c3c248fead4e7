"""Who is signed in to the web page."""

from sqlalchemy import Boolean, Column, ForeignKey, Table

from runwright.store.schema import Label, Timestamp, metadata, owner_column
from runwright.store.tables.server import tokens

web_sessions = Table(
    "web_sessions",
    metadata,
    Column("sha256", Label(), primary_key=True),
    owner_column(),
    # A session that was opened with a token ends with it.
    Column("token_id", Label(), ForeignKey(tokens.c.id, ondelete="CASCADE")),
    Column("is_link", Boolean, nullable=False),
    Column("expires_at", Timestamp(), nullable=False, index=True),
)
