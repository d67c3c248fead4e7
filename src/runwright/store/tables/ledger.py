"""The ledger. Amounts are whole billionths of a dollar, so that sums are exact."""

from sqlalchemy import BigInteger, Column, Index, Table

from runwright.store.schema import Label, Timestamp, metadata, owner_column

accounts = Table(
    "accounts",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("parent_id", Label(), index=True),
    Column("label", Label()),
    # Null for a user's day, whose ceiling is a setting.
    Column("ceiling", BigInteger),
    # These four include the accounts below. `reserved` is the part of `charged` that is still open.
    Column("charged", BigInteger, nullable=False, default=0),
    Column("reserved", BigInteger, nullable=False, default=0),
    Column("prompt_tokens", BigInteger, nullable=False, default=0),
    Column("completion_tokens", BigInteger, nullable=False, default=0),
)

charges = Table(
    "charges",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("account_id", Label(), nullable=False, index=True),
    Column("label", Label()),
    Column("model", Label(), nullable=False),
    Column("day", Label(), nullable=False),
    Column("state", Label(), nullable=False),  # open, settled or unknown
    Column("amount", BigInteger, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False, default=0),
    Column("completion_tokens", BigInteger, nullable=False, default=0),
    Column("created_at", Timestamp(), nullable=False),
    Index(None, "owner", "day"),
)
