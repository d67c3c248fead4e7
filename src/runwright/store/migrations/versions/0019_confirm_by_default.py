"""Writes wait for a person by default.

A schedule that was made with `confirm` off gets a rule for each entry of its tool's `uses`.
"""

import json
import secrets
from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    with op.batch_alter_table("approval_rules") as rules:
        rules.add_column(sa.Column("schedule_id", sa.Text))
        rules.create_foreign_key(
            "fk_approval_rules_schedule_id",
            "schedules",
            ["schedule_id"],
            ["id"],
            ondelete="CASCADE",
        )
    op.create_index("ix_approval_rules_schedule_id", "approval_rules", ["schedule_id"])
    for table, name in (("approval_rules", "only_reads"), ("approvals", "may_only_read")):
        op.add_column(table, sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("approvals", sa.Column("dialog_at", sa.DateTime))

    _add_rules(op.get_bind())


def _add_rules(connection: sa.Connection) -> None:
    query = sa.text(
        "SELECT s.id, s.owner, s.tool, s.profile_parts, v.version, v.definition FROM schedules s"
        " JOIN saved_tools t ON t.owner = s.owner AND t.name = s.tool"
        " JOIN saved_versions v ON v.owner = t.owner AND v.name = t.name AND v.version = t.version"
    ).columns(profile_parts=sa.JSON, definition=sa.LargeBinary)
    names = ("id", "owner", "server", "tool", "fixed", "within", "schedule_id")
    rules = sa.table("approval_rules", *map(sa.column, names), sa.column("created_at", sa.DateTime))
    for row in connection.execute(query).all():
        if "confirm" in row.profile_parts:
            continue
        for entry in json.loads(row.definition.decode(errors="surrogatepass"))["uses"]:
            is_host = entry.startswith("host:")
            server, tool = (entry, "*") if is_host else entry.split(".", 1)
            if server != "saved":  # A saved tool has no effects but the calls that it makes.
                rule = {"id": secrets.token_hex(6), "owner": row.owner, "schedule_id": row.id}
                rule |= {"server": server, "tool": tool, "within": f"{row.tool}@{row.version}"}
                rule |= {"fixed": b"{}", "created_at": datetime.now(UTC).replace(tzinfo=None)}
                connection.execute(rules.insert(), rule)
