"""The ledger tells billed from unconfirmed, and knows where a call's real cost can be looked up."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"

# Each unknown charge counts for its day, for its own account and for those above it.
SUM_UNKNOWN = """
WITH RECURSIVE owed (account, amount) AS (
    SELECT account_id, amount FROM charges WHERE state = 'unknown'
    UNION ALL
    SELECT day || ':' || owner, amount FROM charges WHERE state = 'unknown'
    UNION ALL
    SELECT parent_id, amount FROM owed JOIN accounts ON id = account WHERE parent_id IS NOT NULL
)
SELECT account, SUM(amount) FROM owed GROUP BY account
"""


def upgrade() -> None:
    for name in ("unknown", "unpriced_calls"):
        op.add_column(
            "accounts", sa.Column(name, sa.BigInteger, nullable=False, server_default="0")
        )
    op.add_column(
        "charges", sa.Column("unpriced", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("charges", sa.Column("provider", sa.Text))
    op.add_column("charges", sa.Column("generation_id", sa.Text))
    op.create_index("ix_charges_provider_owner", "charges", ["provider", "owner"])

    connection = op.get_bind()
    sums = [{"id": id, "sum": int(sum)} for id, sum in connection.exec_driver_sql(SUM_UNKNOWN)]
    if sums:
        connection.execute(sa.text('UPDATE accounts SET "unknown" = :sum WHERE id = :id'), sums)
