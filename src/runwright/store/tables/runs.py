"""Runs of every kind, with their nodes, events and artifacts."""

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


def _run_id(*, primary_key: bool) -> Column[str]:
    run = ForeignKey("runs.id", ondelete="CASCADE")
    return Column("run_id", Label(), run, nullable=False, primary_key=primary_key)


runs = Table(
    "runs",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("kind", Label(), nullable=False),
    Column("mode", Label(), nullable=False),
    Column("status", Label(), nullable=False),
    Column("title", Label(), nullable=False),
    Column("parent_id", Label()),
    Column("depth", Integer, nullable=False),
    Column("resumable", Boolean, nullable=False),
    Column("executor", Label()),
    Column("attempt", Integer, nullable=False),
    Column("seconds_left", Float, nullable=False),
    Column("max_usd", Float, nullable=False),
    Column("created_at", Timestamp(), nullable=False),
    Column("updated_at", Timestamp(), nullable=False),
    # Since when `seconds_left` has been running out. Null while the run waits.
    Column("claimed_at", Timestamp()),
    Column("finished_at", Timestamp()),
    Column("summary", Label()),
    Column("error", Label()),
    Column("error_code", Label()),
    Column("ancestors", JSON, nullable=False),
    Column("data", JSON, nullable=False),
    Column("spec", JSON, nullable=False),
    Column("task", Verbatim(), nullable=False),
    # Null while no process can take the run.
    Column("queue", Label()),
    # If null, the run gets the rights of the first process that claims it.
    Column("rights", JSON(none_as_null=True)),
    # The settings that a process must match to take the run. Null means all of `INDIVISIBLE`.
    Column("needs", JSON(none_as_null=True)),
    Column("waiting_for", Label()),
    # Whether all that only a replay needed has been removed.
    Column("is_scrubbed", Boolean, nullable=False, server_default=false()),
    # Whether some of its calls have been pruned.
    Column("has_lost_calls", Boolean, nullable=False, server_default=false()),
    # Whether a later empty firing stands for this one in lists.
    Column("is_folded", Boolean, nullable=False, server_default=false()),
    # For an empty firing, how many earlier ones it stands for. Null for any other run.
    Column("folded", Integer),
    Column("trace", Label()),
    # For a task that ended with a question: open, answered or dismissed.
    Column("question", Label()),
    Index(None, "owner", "parent_id", "created_at"),
    Index(None, "owner", "parent_id", "is_folded", "created_at"),
    Index(None, "status", "owner", "parent_id", "created_at"),
    # Its migration limits this to rows with a question. Saying so here would load both dialects.
    Index(None, "question", "owner", "parent_id", "created_at"),
)
# Unlike `=`, `parent_id IS NULL` doesn't let Postgres take the order from the rest of an index.
NEWEST_FIRST = (runs.c.parent_id.desc(), runs.c.created_at.desc())

nodes = Table(
    "nodes",
    metadata,
    _run_id(primary_key=True),
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("position", BigInteger, nullable=False),
    Column("kind", Label(), nullable=False),
    Column("title", Label(), nullable=False),
    Column("depends_on", JSON, nullable=False),
    Column("model", Label()),
    Column("status", Label(), nullable=False),
    Column("started_at", Timestamp()),
    Column("finished_at", Timestamp()),
    Column("error", Label()),
    Column("detail", JSON, nullable=False),
    Column("partial", Verbatim()),
    # The checkpoint, as JSON. Null until the node's work has finished.
    Column("result", Verbatim()),
)

# The processes that take runs. `processes` says which of them are alive.
workers = Table(
    "workers",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("role", Label(), nullable=False),
    Column("rights", JSON, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    _run_id(primary_key=False),
    owner_column(),
    Column("type", Label(), nullable=False),
    Column("node_id", Label()),
    Column("message", Label(), nullable=False),
    Column("created_at", Timestamp(), nullable=False),
    Index(None, "run_id", "id"),
)

artifacts = Table(
    "artifacts",
    metadata,
    _run_id(primary_key=True),
    Column("node_id", Label(), primary_key=True),
    owner_column(),
    Column("type", Label(), nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("sha256", Label(), nullable=False),
    Column("created_at", Timestamp(), nullable=False),
    Column("content", Verbatim(), nullable=False),
)
