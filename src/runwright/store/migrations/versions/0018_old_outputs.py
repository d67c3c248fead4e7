"""Why an output is not the present kernel's, and what is known of that kernel."""

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    op.add_column("notebooks", sa.Column("holder_profile", sa.JSON(none_as_null=True)))
    op.add_column("notebooks", sa.Column("restarted_at", sa.DateTime))
    op.add_column("notebook_outputs", sa.Column("stale", sa.Text))
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    place = "instr(whole, :key)" if is_sqlite else "position(:key IN whole)"
    mark = sa.text(f"UPDATE notebook_outputs SET stale = 'imported' WHERE {place} > 0")
    op.execute(mark.bindparams(key=b'"jupyter":['))
