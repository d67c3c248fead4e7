"""Incidents, and an outbox for the messages that tell people of them."""

import sqlalchemy as sa
from alembic import op

revision = "0027"
down_revision = "0026"


def texts(*names: str, nullable: bool = False) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text, nullable=nullable) for name in names]


def upgrade() -> None:
    op.create_table(
        "incidents",
        sa.Column("id", sa.Text, primary_key=True),
        *texts("owner", "subject", "kind", "title"),
        *texts("tool", "schedule_id", "event", nullable=True),
        sa.Column("opened_at", sa.DateTime, nullable=False),
        sa.Column("closed_at", sa.DateTime),
        sa.Column("told_at", sa.DateTime),
    )
    op.create_table(
        "channels",
        sa.Column("id", sa.Text, primary_key=True),
        *texts("owner", "kind", "name"),
        *texts("process", "problem", nullable=True),
        sa.Column("seen_at", sa.DateTime, nullable=False),
        sa.Column("due_at", sa.DateTime),
        sa.Column("failures", sa.Integer, nullable=False),
    )
    channel = sa.ForeignKey("channels.id", ondelete="CASCADE", name="fk_outbox_channel")
    op.create_table(
        "outbox",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("channel", sa.Text, channel, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("sender", sa.Text),
        sa.Column("message", sa.JSON, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("is_sent", sa.Boolean, nullable=False),
    )
    op.create_table(
        "announcements",
        sa.Column("approval_id", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, primary_key=True),
        *texts("owner", "nonce"),
        sa.Column("told_at", sa.DateTime, nullable=False),
    )
    for table, *columns in [
        ("incidents", "closed_at"),
        ("incidents", "owner", "subject", "closed_at"),
        ("outbox", "channel", "is_sent", "id"),
        ("outbox", "owner", "sender", "created_at"),
    ]:
        op.create_index(f"ix_{table}_{'_'.join(columns)}", table, columns)
