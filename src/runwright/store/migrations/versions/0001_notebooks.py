"""Tables of notebooks."""

revision = "0001"
down_revision = "0000"


def upgrade() -> None:
    pass
