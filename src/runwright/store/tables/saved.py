"""Saved tools, their versions, their schedules, and the events that fire those."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    Table,
    false,
)

from runwright.store.schema import Label, Timestamp, Verbatim, metadata, owner_column

DUE_TOPIC, WATCH_TOPIC = "schedules due", "schedules of events"
"""Are notified when a schedule's `due_at` changes, and when one with no cron is added."""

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
    # On SQLite, pruning clears these two after the run has gone. The key stays for good.
    Column("run_id", Label()),
    Column("handled_at", Timestamp()),
    Index(None, "owner", "tool", "handled_at"),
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
    Column("started_by", Label(), nullable=False, server_default="hand"),
    Column("event_id", Label()),
    # Its status once it has ended, or `folded`. With this copy, an index filters a history.
    Column("ending", Label()),
    Index(None, "owner", "tool", "created_at"),
    Index(None, "owner", "tool", "ending", "created_at"),
    Index(None, "owner", "tool", "ending", "schedule_id", "created_at"),
    Index(None, "event_id"),
)

schedules = Table(
    "schedules",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("tool", Label(), nullable=False),
    Column("arguments", Verbatim(), nullable=False),
    # A schedule has one of `cron`, `webhook` and `watch`. With no cron, this one is empty.
    Column("cron", Label(), nullable=False),
    Column("webhook", Label()),
    Column("watch", Label()),
    # What a webhook's deliveries are verified with. While it is null, all are refused.
    Column("secret", Label()),
    Column("timezone", Label(), nullable=False),
    Column("firings_per_day", Integer, nullable=False),
    Column("max_usd", Float, nullable=False),
    Column("rights", JSON, nullable=False),
    Column("created_at", Timestamp(), nullable=False),
    Column("is_paused", Boolean, nullable=False, server_default=false()),
    # The first tick that hasn't fired. Null with no cron, and while the schedule is paused.
    Column("next_run", Timestamp()),
    # When it fires next, be it for a tick, a retry or an event. Null if it has nothing to fire for.
    Column("due_at", Timestamp()),
    # Set from a failure that will be tried again, until that retry's result is recorded.
    Column("retry_at", Timestamp()),
    # The tick whose firing is under way or has failed, and the event whose firing is under way.
    Column("open_tick", Timestamp()),
    Column("open_event", Label()),
    Column("event_count", Integer, nullable=False, server_default="0"),
    # If this is in the future, the clock has been set back since the times above were worked out.
    Column("changed_at", Timestamp()),
    Column("problem", Label()),
    # Set while the tool's latest version refuses the arguments, and says why.
    Column("misfit", Label()),
    Column("last_run_id", Label()),
    Column("last_run_counted", Boolean, nullable=False),
    Column("failures", Integer, nullable=False),
    Column("skipped", Integer, nullable=False),
    # The tick of the last firing that succeeded.
    Column("succeeded_tick", Timestamp()),
    Index(None, "owner", "tool"),
)


def _schedule_id(*, primary_key: bool) -> Column[str]:
    schedule = ForeignKey("schedules.id", ondelete="CASCADE")
    return Column("schedule_id", Label(), schedule, nullable=False, primary_key=primary_key)


# The row with the number 0 is no event. It stands for the deliveries that were refused since the
# last good one, and has the state `refused`.
schedule_events = Table(
    "schedule_events",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    _schedule_id(primary_key=False),
    Column("number", Integer, nullable=False),
    # A hash of the id that the sender gave it, by which a second delivery is recognized.
    Column("delivery", Label()),
    Column("received_at", Timestamp(), nullable=False),
    Column("state", Label(), nullable=False),
    Column("tries", Integer, nullable=False),
    Column("run_id", Label()),
    Column("problem", Label()),
    # The `traceparent` of its delivery, if that was traced.
    Column("trace", Label()),
    # What the code gets as `job.event`, as JSON.
    Column("content", Verbatim(), nullable=False),
    Index(None, "schedule_id", "state", "number"),
    Index(None, "schedule_id", "delivery"),
)

# The files of a watched folder, as they were when they were last reported.
watched_files = Table(
    "watched_files",
    metadata,
    _schedule_id(primary_key=True),
    Column("path_hash", Label(), primary_key=True),
    owner_column(),
    Column("size", BigInteger, nullable=False),
    # These two are in nanoseconds.
    Column("mtime", BigInteger, nullable=False),
    Column("ctime", BigInteger, nullable=False),
    Column("gone_at", Timestamp()),
)
