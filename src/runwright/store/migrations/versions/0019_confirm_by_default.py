"""Writes wait for a person by default, and `confirm` no longer picks a queue.

Work that was stored with `confirm` set moves to the queue that it would have had without it. A
schedule that was made with `confirm` off gets a rule for each entry of its tool's `uses`.
"""

import hashlib
import json
import secrets
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"

PROFILE = (("profile", sa.Text), ("profile_parts", sa.JSON))


def upgrade() -> None:
    schedule = sa.ForeignKey(
        "schedules.id", name="fk_approval_rules_schedule_id", ondelete="CASCADE"
    )
    op.add_column(
        "approval_rules", sa.Column("schedule_id", sa.Text, schedule), inline_references=True
    )
    op.create_index("ix_approval_rules_schedule_id", "approval_rules", ["schedule_id"])
    for table, name in (("approval_rules", "only_reads"), ("approvals", "may_only_read")):
        op.add_column(table, sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("approvals", sa.Column("dialog_at", sa.DateTime))

    connection = op.get_bind()
    _add_rules(connection)
    _move_work(connection)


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


def _move_work(connection: sa.Connection) -> None:
    schema = "dbos" if connection.dialect.name == "postgresql" else None
    workflows = sa.table("workflow_status", sa.column("queue_name"), schema=schema)
    has_queues = sa.inspect(connection).has_table(workflows.name, schema)
    for name in ("schedules", "runs"):
        table = sa.table(name, *(sa.column(*column) for column in PROFILE))
        query = sa.select(table.c.profile, sa.func.min(sa.cast(table.c.profile_parts, sa.Text)))
        profiles = query.where(table.c.profile.is_not(None)).group_by(table.c.profile)
        for old, text in connection.execute(profiles).all():
            parts: dict[str, Any] = json.loads(text)
            if (mode := parts.pop("confirm", None)) is None:
                continue
            new = hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
            parts |= {} if mode == "writes" else {"confirm": mode}
            moved = table.update().where(table.c.profile == old)
            connection.execute(moved.values(profile=new, profile_parts=parts))
            if has_queues:
                queued = workflows.update().where(workflows.c.queue_name == f"runs-{old}")
                connection.execute(queued.values(queue_name=f"runs-{new}"))
