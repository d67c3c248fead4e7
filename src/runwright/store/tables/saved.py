"""Saved tools, their versions, and schedules."""

from sqlalchemy import JSON, Boolean, Column, Float, ForeignKey, Index, Integer, Table

from runwright.store.schema import Label, Timestamp, Verbatim, metadata, owner_column

saved_owners = Table(
    "saved_owners",
    metadata,
    owner_column(primary_key=True),
    # Goes up when one of the user's tools is saved or deleted.
    Column("revision", Integer, nullable=False),
)

# A row outlives its tool, so that a version's number is never given out twice.
saved_tools = Table(
    "saved_tools",
    metadata,
    owner_column(primary_key=True),
    Column("name", Label(), primary_key=True),
    Column("version", Integer, nullable=False),
    Column("state", Verbatim(), nullable=False),
    # The call whose turn it is. It lasts as long as its run if it has one, or else its process.
    Column("turn", Label()),
    Column("turn_run_id", Label()),
    Column("turn_process", Label()),
)

# The items that `each` has handled.
saved_items = Table(
    "saved_items",
    metadata,
    owner_column(primary_key=True),
    Column("tool", Label(), primary_key=True),
    Column("key", Label(), primary_key=True),
    # The function that handled it, as `NAME@HASH` with a hash of the tool's code.
    Column("handler", Label(), primary_key=True),
    Column("run_id", Label()),
)

saved_versions = Table(
    "saved_versions",
    metadata,
    owner_column(primary_key=True),
    Column("name", Label(), primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("created_at", Timestamp(), nullable=False),
    # The code and all that was read from it, as JSON.
    Column("definition", Verbatim(), nullable=False),
)

saved_runs = Table(
    "saved_runs",
    metadata,
    Column("run_id", Label(), ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    owner_column(),
    Column("tool", Label(), nullable=False),
    Column("version", Integer, nullable=False),
    Column("schedule_id", Label()),
    # When the firing was due. Null for a run that a person started.
    Column("tick", Timestamp()),
    Column("created_at", Timestamp(), nullable=False),
    Index(None, "owner", "tool", "created_at"),
)

schedules = Table(
    "schedules",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("tool", Label(), nullable=False),
    Column("arguments", Verbatim(), nullable=False),
    Column("cron", Label(), nullable=False),
    Column("timezone", Label(), nullable=False),
    Column("firings_per_day", Integer, nullable=False),
    Column("max_usd", Float, nullable=False),
    Column("rights", JSON, nullable=False),
    Column("created_at", Timestamp(), nullable=False),
    # Null while the schedule is paused.
    Column("next_run", Timestamp()),
    Column("problem", Label()),
    Column("last_run_id", Label()),
    Column("last_run_counted", Boolean, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("skipped", Integer, nullable=False),
    # The tick of the last firing that succeeded.
    Column("succeeded_tick", Timestamp()),
    Index(None, "owner", "tool"),
    Index(None, "next_run"),
)
