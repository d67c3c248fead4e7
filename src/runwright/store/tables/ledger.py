"""The ledger. Amounts are whole billionths of a dollar, so that sums are exact."""

from sqlalchemy import BigInteger, Boolean, Column, Index, Table, false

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
    # The totals include the accounts below. Of `charged`, `reserved` is the part that is still
    # open, and `unknown` the part for calls that ended with no word of their cost.
    Column("charged", BigInteger, nullable=False, default=0),
    Column("reserved", BigInteger, nullable=False, default=0),
    Column("prompt_tokens", BigInteger, nullable=False, default=0),
    Column("completion_tokens", BigInteger, nullable=False, default=0),
    Column("unknown", BigInteger, nullable=False, server_default="0"),
    Column("unpriced_calls", BigInteger, nullable=False, server_default="0"),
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
    Column("unpriced", Boolean, nullable=False, server_default=false()),
    # These locate the provider's record of the call. Both are null once it is settled.
    Column("provider", Label()),
    Column("generation_id", Label()),
    Index(None, "owner", "day"),
    Index(None, "provider", "owner"),
)
