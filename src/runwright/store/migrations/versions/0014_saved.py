"""Saved tools and schedules."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.create_table(
        "saved_owners",
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("owner", name="pk_saved_owners"),
    )
    op.create_table(
        "saved_tools",
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("state", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("owner", "name", name="pk_saved_tools"),
    )
    op.create_table(
        "saved_versions",
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("definition", sa.LargeBinary, nullable=False),
        sa.PrimaryKeyConstraint("owner", "name", "version", name="pk_saved_versions"),
    )
    op.create_table(
        "saved_runs",
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("schedule_id", sa.Text),
        sa.Column("tick", sa.DateTime),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.PrimaryKeyConstraint("run_id", name="pk_saved_runs"),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name="fk_saved_runs_run_id", ondelete="CASCADE"
        ),
    )
    op.create_index(
        "ix_saved_runs_owner_tool_created_at", "saved_runs", ["owner", "tool", "created_at"]
    )
    op.create_table(
        "schedules",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("arguments", sa.LargeBinary, nullable=False),
        sa.Column("cron", sa.Text, nullable=False),
        sa.Column("timezone", sa.Text, nullable=False),
        sa.Column("firings_per_day", sa.Integer, nullable=False),
        sa.Column("max_usd", sa.Float, nullable=False),
        sa.Column("profile", sa.Text, nullable=False),
        sa.Column("profile_parts", sa.JSON, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("next_run", sa.DateTime),
        sa.Column("timer", sa.Text),
        sa.Column("problem", sa.Text),
        sa.Column("last_run_id", sa.Text),
        sa.Column("last_run_counted", sa.Boolean, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("skipped", sa.Integer, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_schedules"),
    )
    op.create_index("ix_schedules_owner_tool", "schedules", ["owner", "tool"])
    op.create_index("ix_schedules_profile_next_run", "schedules", ["profile", "next_run"])
    op.create_index("ix_schedules_timer", "schedules", ["timer"])
