"""Failed firings are tried again, and a schedule can fire on webhooks or on files."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0026"
down_revision = "0025"

SCHEDULES = """
UPDATE schedules SET is_paused = next_run IS NULL, due_at = next_run,
    changed_at = (SELECT created_at FROM runs WHERE runs.id = schedules.last_run_id)
"""


def upgrade() -> None:
    added: list[sa.Column[Any]] = [
        *(sa.Column(name, sa.Text) for name in ("webhook", "secret", "watch", "open_event")),
        *(sa.Column(name, sa.DateTime) for name in ("due_at", "retry_at", "open_tick")),
        sa.Column("changed_at", sa.DateTime),
        sa.Column("is_paused", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("event_count", sa.Integer, nullable=False, server_default="0"),
    ]
    for column in added:
        op.add_column("schedules", column)
    op.execute(SCHEDULES)
    op.drop_index("ix_schedules_next_run", "schedules")

    started_by = sa.Column("started_by", sa.Text, nullable=False, server_default="hand")
    op.add_column("saved_runs", started_by)
    op.add_column("saved_runs", sa.Column("event_id", sa.Text))
    op.execute("UPDATE saved_runs SET started_by = 'tick' WHERE tick IS NOT NULL")
    op.create_index("ix_saved_runs_event_id", "saved_runs", ["event_id"])
    op.add_column("saved_items", sa.Column("handled_at", sa.DateTime))

    op.create_table(
        "schedule_events",
        sa.Column("id", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("owner", "schedule_id", "state")),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("number", "tries")),
        *(sa.Column(name, sa.Text) for name in ("delivery", "run_id", "problem")),
        sa.Column("received_at", sa.DateTime, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
        _of_schedule("schedule_events"),
    )
    for columns in (["schedule_id", "state", "number"], ["schedule_id", "delivery"]):
        op.create_index(f"ix_schedule_events_{'_'.join(columns)}", "schedule_events", columns)
    op.create_table(
        "watched_files",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("schedule_id", "path_hash")),
        sa.Column("owner", sa.Text, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in ("size", "mtime", "ctime")),
        sa.Column("gone_at", sa.DateTime),
        _of_schedule("watched_files"),
    )


def _of_schedule(table: str) -> sa.ForeignKeyConstraint:
    name = f"fk_{table}_schedule_id"
    return sa.ForeignKeyConstraint(["schedule_id"], ["schedules.id"], name, ondelete="CASCADE")
