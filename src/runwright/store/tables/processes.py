"""The processes that share a database."""

from sqlalchemy import BigInteger, Column, Integer, Table

from runwright.store.schema import Label, metadata, owner_column

processes = Table(
    "processes",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("machine", Label(), nullable=False),
    Column("pid", Integer, nullable=False),
    Column("beats", BigInteger, nullable=False),
)
