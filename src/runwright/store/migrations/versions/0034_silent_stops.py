"""A process says whether it takes webhooks, and a schedule that was failing in 0.2.0 says why."""

import sqlalchemy as sa
from alembic import op

revision = "0034"
down_revision = "0033"

PROBLEMS = """
UPDATE schedules SET problem = coalesce(
    (
        SELECT 'A firing failed: ' || substr(coalesce(summary, error), 1, 500) FROM runs
        WHERE runs.id = schedules.last_run_id AND status = 'failed'
    ),
    'A firing failed.'
)
WHERE failures > 0 AND problem IS NULL AND NOT is_paused AND cron <> ''
"""


def upgrade() -> None:
    op.add_column("processes", sa.Column("takes_webhooks", sa.Boolean))
    op.execute(PROBLEMS)
