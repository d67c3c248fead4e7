"""Writes are carried from one run of a job to the next, and `each` stores its items.

The writes of unfinished runs become carried writes, by which a replay now finds them.
"""

import json

import sqlalchemy as sa
from alembic import op

revision = "0022"
down_revision = "0021"

SENT_BY_UNFINISHED_RUNS = """
SELECT c.id, c.owner, c.run_id, c.server, c.tool, c.outcome, c.started_at, c.detail, c.result
FROM tool_calls c JOIN runs r ON r.id = c.run_id
WHERE r.status IN ('queued', 'running', 'waiting') AND c.outcome IN ('ok', 'unknown')
    AND NOT c.read_only AND c.repeats IS NULL
"""
LAST_SUCCESS = """
UPDATE schedules SET succeeded_tick = (
    SELECT max(coalesce(s.tick, s.created_at)) FROM saved_runs s JOIN runs r ON r.id = s.run_id
    WHERE s.schedule_id = schedules.id AND r.status = 'completed')
"""


def upgrade() -> None:
    texts = ("owner", "job", "item", "server", "tool", "fingerprint", "outcome")
    carried = op.create_table(
        "carried_writes",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in texts),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("run_id", sa.Text),
        sa.Column("is_stale", sa.Boolean, nullable=False),
        sa.Column("is_dismissed", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("arguments", sa.LargeBinary, nullable=False),
        sa.Column("result", sa.LargeBinary),
    )
    op.create_index("ix_carried_writes_owner_job_item", "carried_writes", ["owner", "job", "item"])
    op.create_index("ix_carried_writes_run_id", "carried_writes", ["run_id"])
    op.create_table(
        "saved_items",
        *(
            sa.Column(name, sa.Text, primary_key=True)
            for name in ("owner", "tool", "key", "handler")
        ),
        sa.Column("run_id", sa.Text),
    )
    for name in ("turn", "turn_run_id", "turn_process"):
        op.add_column("saved_tools", sa.Column(name, sa.Text))
    op.add_column("approvals", sa.Column("earlier", sa.LargeBinary))
    op.add_column("schedules", sa.Column("succeeded_tick", sa.DateTime))
    op.execute(LAST_SUCCESS)

    sent = sa.text(SENT_BY_UNFINISHED_RUNS).columns(started_at=sa.DateTime)
    for call in op.get_bind().execute(sent).all():
        detail = json.loads(bytes(call.detail).decode(errors="surrogatepass"))
        arguments = detail["arguments"]  # Long ones were stored as a sample of their text.
        shown = arguments if isinstance(arguments, dict) else {"sample": arguments}
        same = ("id", "owner", "run_id", "server", "tool", "outcome")
        row = {name: getattr(call, name) for name in same} | {
            "job": f"{call.run_id}/{detail['step']}",
            "item": "",
            "version": 0,
            "fingerprint": detail["fingerprint"],
            "is_stale": False,
            "is_dismissed": False,
            "created_at": call.started_at,
            "arguments": json.dumps(shown).encode(),
            "result": call.result and bytes(call.result),
        }
        op.get_bind().execute(carried.insert(), row)
