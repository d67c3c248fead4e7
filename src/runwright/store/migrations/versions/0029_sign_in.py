"""A session of the web page holds what the OpenID Connect provider said about its user."""

import sqlalchemy as sa
from alembic import op

revision = "0029"
down_revision = "0028"


def upgrade() -> None:
    op.add_column("web_sessions", sa.Column("identity", sa.JSON))
