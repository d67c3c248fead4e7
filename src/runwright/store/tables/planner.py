"""The journal of planner tasks' tool calls. Records are JSON."""

from sqlalchemy import Column, ForeignKey, Integer, Table

from runwright.store.schema import Label, Verbatim, metadata, owner_column

planner_calls = Table(
    "planner_calls",
    metadata,
    Column("run_id", Label(), ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    owner_column(),
    Column("record", Verbatim(), nullable=False),
    # Null until the answer has come.
    Column("result", Verbatim()),
)
