"""Approvals and standing rules. A call's record says who approved it, and a token may be barred."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.create_table(
        "approvals",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("server", sa.Text, nullable=False),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("scopes", sa.JSON, nullable=False),
        sa.Column("execution", sa.Text),
        sa.Column("run_id", sa.Text),
        sa.Column("process", sa.Text),
        sa.Column("step", sa.Text),
        sa.Column("fingerprint", sa.Text),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("expires_at", sa.DateTime, nullable=False),
        sa.Column("was_shown", sa.Boolean, nullable=False),
        sa.Column("answered_at", sa.DateTime),
        sa.Column("answered_via", sa.Text),
        sa.Column("reason", sa.Text),
        sa.Column("calls_left", sa.Integer, nullable=False),
        sa.Column("call_id", sa.Text),
        sa.Column("arguments", sa.LargeBinary, nullable=False),
        sa.Column("input_schema", sa.LargeBinary),
        sa.Column("edited", sa.LargeBinary),
        sa.PrimaryKeyConstraint("id", name="pk_approvals"),
        sa.ForeignKeyConstraint(
            ["run_id"], ["runs.id"], name="fk_approvals_run_id", ondelete="CASCADE"
        ),
    )
    for columns in (
        ["owner", "state", "call_id"],
        ["owner", "created_at"],
        ["execution", "calls_left"],
        ["run_id", "call_id"],
    ):
        op.create_index(f"ix_approvals_{'_'.join(columns)}", "approvals", columns)
    op.create_table(
        "approval_rules",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("server", sa.Text, nullable=False),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("fixed", sa.LargeBinary, nullable=False),
        sa.Column("within", sa.Text),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_approval_rules"),
    )
    op.create_index(
        "ix_approval_rules_owner_server_tool", "approval_rules", ["owner", "server", "tool"]
    )
    for name in ("error_code", "approval_id", "approved_by", "approved_via"):
        op.add_column("tool_calls", sa.Column(name, sa.Text))
    op.add_column("tool_calls", sa.Column("status", sa.Integer))
    op.add_column(
        "tokens", sa.Column("can_approve", sa.Boolean, nullable=False, server_default=sa.true())
    )
