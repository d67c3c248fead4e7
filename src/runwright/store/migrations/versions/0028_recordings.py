"""A saved tool's runs keep a recording, and a save's example has no rules.

Rules that hold inside code that is not stored, such as an earlier example, are deleted.
"""

import sqlalchemy as sa
from alembic import op

revision = "0028"
down_revision = "0027"


def upgrade() -> None:
    run = sa.ForeignKey("saved_runs.run_id", name="fk_recordings_run_id", ondelete="CASCADE")
    op.create_table(
        "recordings",
        sa.Column("run_id", sa.Text, run, primary_key=True),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("owner", "tool", "kind", "writes")),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("since", sa.DateTime),
        sa.Column("timezone", sa.Text),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
    )
    columns = ["owner", "tool", "kind", "created_at"]
    op.create_index("ix_recordings_owner_tool_kind_created_at", "recordings", columns)

    database = op.get_bind()
    versions = database.execute(sa.text("SELECT owner, name, version FROM saved_versions"))
    stored = {(owner, f"{name}@{version}") for owner, name, version in versions}
    rules = sa.table("approval_rules", *map(sa.column, ("id", "owner", "within")))
    for rule in database.execute(sa.select(rules).where(rules.c.within.is_not(None))).all():
        if any((rule.owner, link) not in stored for link in rule.within.split(" > ")):
            database.execute(sa.delete(rules).where(rules.c.id == rule.id))
