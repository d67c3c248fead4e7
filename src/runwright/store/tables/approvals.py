"""Approvals, and the rules that answer them in advance."""

from sqlalchemy import JSON, Boolean, Column, ForeignKey, Index, Integer, Table, false

from runwright.store.schema import Label, Timestamp, Verbatim, metadata, owner_column
from runwright.store.tables.saved import schedules

approvals = Table(
    "approvals",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("kind", Label(), nullable=False),
    Column("state", Label(), nullable=False),
    Column("server", Label(), nullable=False),
    Column("tool", Label(), nullable=False),
    Column("scopes", JSON, nullable=False),
    Column("execution", Label()),
    Column("run_id", Label(), ForeignKey("runs.id", ondelete="CASCADE")),
    # An approval ends with its process. With none, a replay finds it by step and fingerprint.
    Column("process", Label()),
    Column("step", Label()),
    Column("fingerprint", Label()),
    Column("created_at", Timestamp(), nullable=False),
    Column("expires_at", Timestamp(), nullable=False),
    Column("was_shown", Boolean, nullable=False),
    # When an MCP host was asked to show a dialog for the approval.
    Column("dialog_at", Timestamp()),
    # Whether the person may mark the tool as a read, because its server marks none.
    Column("may_only_read", Boolean, nullable=False, server_default=false()),
    Column("answered_at", Timestamp()),
    Column("answered_via", Label()),
    Column("reason", Label()),
    # How many more calls of the tool in this execution the answer allows.
    Column("calls_left", Integer, nullable=False),
    # Null until the journal has entered the call that the answer was for.
    Column("call_id", Label()),
    # Whether the pruner has redacted the arguments, after the approval was closed.
    Column("is_scrubbed", Boolean, nullable=False, server_default=false()),
    Column("keeps_rules", Boolean, nullable=False, server_default=false()),
    # These five are JSON.
    Column("arguments", Verbatim(), nullable=False),
    Column("input_schema", Verbatim()),
    Column("edited", Verbatim()),
    Column("earlier", Verbatim()),
    Column("change", Verbatim()),
    Index(None, "owner", "state", "call_id"),
    Index(None, "owner", "created_at"),
    Index(None, "execution", "calls_left"),
    Index(None, "run_id", "call_id"),
)

approval_rules = Table(
    "approval_rules",
    metadata,
    Column("id", Label(), primary_key=True),
    owner_column(),
    Column("server", Label(), nullable=False),
    Column("tool", Label(), nullable=False),
    Column("fixed", Verbatim(), nullable=False),
    Column("match", Verbatim()),
    Column("within", Label()),
    Column("created_at", Timestamp(), nullable=False),
    Column("schedule_id", Label(), ForeignKey(schedules.c.id, ondelete="CASCADE")),
    Column("only_reads", Boolean, nullable=False, server_default=false()),
    Index(None, "owner", "server", "tool"),
    Index(None, "schedule_id"),
)
