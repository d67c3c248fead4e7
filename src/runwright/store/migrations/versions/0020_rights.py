"""Work keeps its rights in the place of a profile, and schedules need no timers.

Queued runs leave their old queues, and the processes that can serve them adopt them. Stored calls
get today's fingerprints: 0.1.0 knew mails and messages by other fields, and 0.2.0 knew a request
by all of its headers.
"""

import json
from http import HTTPMethod
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0020"
down_revision = "0019"

UNFINISHED = "status IN ('queued', 'running', 'waiting')"


def upgrade() -> None:
    connection = op.get_bind()
    _renew_fingerprints(connection)

    for index in ("ix_schedules_profile_next_run", "ix_schedules_timer"):
        op.drop_index(index, "schedules")
    for column in ("profile", "timer"):
        op.drop_column("schedules", column)
    op.create_index("ix_schedules_next_run", "schedules", ["next_run"])
    op.alter_column("runs", "profile", new_column_name="queue")
    op.add_column("runs", sa.Column("needs", sa.JSON))
    connection.execute(sa.text(f"UPDATE runs SET queue = NULL WHERE {UNFINISHED}"))
    for name in ("schedules", "runs"):
        op.alter_column(name, "profile_parts", new_column_name="rights")
        _convert_rights(connection, sa.table(name, sa.column("rights", sa.JSON)))
    connection.execute(sa.text("UPDATE notebooks SET holder_profile = NULL"))

    op.drop_table("workers")
    op.create_table(
        "workers",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("rights", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_workers"),
    )
    schema = "dbos" if connection.dialect.name == "postgresql" else None
    if sa.inspect(connection).has_table("workflow_status", schema):
        workflows = sa.table("workflow_status", sa.column("queue_name"), schema=schema)
        connection.execute(workflows.delete().where(workflows.c.queue_name.like("runs-%")))


def _convert_rights(connection: sa.Connection, table: sa.TableClause) -> None:
    as_text = sa.cast(table.c.rights, sa.Text)
    for text in connection.scalars(sa.select(as_text).where(as_text.is_not(None)).distinct()).all():
        if (parts := json.loads(text)) is None:
            continue
        rights: dict[str, Any] = {k: v for k, v in parts.items() if not k.endswith("packages")}
        if "allow_tools" in rights:
            rights["allow_tools"] = [rights["allow_tools"]]
        if rights != parts:
            connection.execute(table.update().where(as_text == text).values(rights=rights))


def _renew_fingerprints(connection: sa.Connection) -> None:
    """A replay finds a call by its fingerprint, and so does a planner task that is continued."""
    resumable = f"run_id IN (SELECT id FROM runs WHERE {UNFINISHED} OR kind = 'agent')"
    calls = sa.table("tool_calls", sa.column("id"), sa.column("detail", sa.LargeBinary))
    query = sa.text(f"SELECT id, server, tool, detail FROM tool_calls WHERE {resumable}")
    for row in connection.execute(query.columns(detail=sa.LargeBinary)).all():
        detail = json.loads(row.detail.decode(errors="surrogatepass"))
        if renewed := _fingerprint(
            row.server, row.tool, detail["arguments"], detail["fingerprint"]
        ):
            stored = json.dumps(detail | {"fingerprint": renewed}).encode()
            connection.execute(calls.update().where(calls.c.id == row.id).values(detail=stored))
    approvals = sa.table("approvals", sa.column("id"), sa.column("fingerprint"))
    query = sa.text(
        f"SELECT id, server, tool, arguments, fingerprint FROM approvals WHERE {resumable}"
    )
    for row in connection.execute(query.columns(arguments=sa.LargeBinary)).all():
        arguments = json.loads(row.arguments.decode(errors="surrogatepass"))
        if renewed := _fingerprint(row.server, row.tool, arguments, row.fingerprint):
            this = approvals.update().where(approvals.c.id == row.id)
            connection.execute(this.values(fingerprint=renewed))


def _fingerprint(server: str, tool: str, arguments: Any, stored: str | None) -> str | None:
    """Today's fingerprint of a call that was stored with an earlier one. None for any other call.

    The stored arguments may be a sample or a person's edit, so they must give the stored one.
    """
    from runwright.gate.effect import fingerprint
    from runwright.network.effects import lasting_headers
    from runwright.tools.composio.wrapper import as_sent

    if not (stored and isinstance(arguments, dict)):
        return None
    if isinstance(arguments.get("headers"), dict) and tool in HTTPMethod.__members__:
        earlier = (tool, arguments)
        today = (tool, arguments | {"headers": lasting_headers(arguments["headers"])})
    elif tool in ("gmail_send_email", "slack_post_message"):
        today = as_sent(server, tool, arguments)
        earlier = _as_0_1_0_sent(tool, arguments, today[1])
    else:
        return None
    return fingerprint(server, *today) if fingerprint(server, *earlier) == stored else None


def _as_0_1_0_sent(tool: str, arguments: Any, payload: Any) -> tuple[str, dict[str, Any]]:
    if tool == "slack_post_message":
        slug, names = "SLACK_SEND_MESSAGE", ("text", "markdown_text", "fallback_text")
        fields = {name: arguments.get(name) for name in names}
    else:
        slug, names = "GMAIL_SEND_EMAIL", ("subject", "body", "message_body")
        fields = {name: arguments.get(name) for name in names} | {"extra_recipients": None}
        fields["cc"] = [*payload.get("extra_recipients", []), *payload.get("cc", [])]
    return slug, {name: value for name, value in (payload | fields).items() if value}
