"""One journal of tool calls: the planner's entries join the record."""

import json
from datetime import UTC, datetime

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

# The record has a row of its own for each of these calls. This keeps the copy out of the history.
LONG_AGO = datetime.fromtimestamp(0, UTC).replace(tzinfo=None)


def upgrade() -> None:
    run = sa.ForeignKey("runs.id", name="fk_tool_calls_run_id", ondelete="CASCADE")
    with op.batch_alter_table("tool_calls") as table:
        table.add_column(sa.Column("read_only", sa.Boolean))
        table.add_column(sa.Column("run_id", sa.Text, run))
        table.add_column(sa.Column("number", sa.Integer))
        table.add_column(sa.Column("repeats", sa.Integer))
        table.add_column(sa.Column("detail", sa.LargeBinary))
        table.add_column(sa.Column("result", sa.LargeBinary))
    op.create_index("ix_tool_calls_run_id_number", "tool_calls", ["run_id", "number"])

    connection = op.get_bind()
    journal = sa.Table("tool_calls", sa.MetaData(), autoload_with=connection, resolve_fks=False)
    old = sa.text("SELECT run_id, owner, record, result FROM planner_calls")
    for row in connection.execute(old):
        call = json.loads(bytes(row.record).decode(errors="surrogatepass"))
        detail = {name: call[name] for name in ("step", "arguments", "fingerprint", "error")}
        entry = {name: call[name] for name in ("number", "read_only", "outcome", "repeats")}
        entry |= {
            "id": f"{row.run_id}-{call['number']}",
            "owner": row.owner,
            "run_id": row.run_id,
            "server": _storable(call["provider"]),
            "tool": _storable(call["tool"]),
            "started_at": LONG_AGO,
            "detail": json.dumps(detail).encode(),
            "result": row.result,
        }
        connection.execute(journal.insert(), entry)


def _storable(name: str) -> str:
    return name.encode(errors="replace").decode().replace("\0", "\ufffd")
