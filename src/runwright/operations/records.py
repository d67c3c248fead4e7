"""The record of an operation, and its row. A row that has ended never changes, and expires."""

import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, delete, insert, select, update

from runwright.clock import now
from runwright.operations.states import UNFINISHED, State
from runwright.store.notifications import notify
from runwright.store.tables.operations import operations

REPLY_KEEP_SECONDS = 24 * 3600
"""How long the result of a request is kept if its sender never collects it."""


def _new_id() -> str:
    """Make an id that sorts by age, so that it also serves as a cursor."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(12)}"


@dataclass(eq=False, kw_only=True)
class Operation:
    owner: str
    """The user whose work it is."""
    kind: str
    subject: str | None = None
    """The id of what it works on, such as a notebook or a run."""
    part: str | None = None
    """The id of a part of the subject, such as a cell."""
    id: str = field(default_factory=_new_id)
    state: State = "running"
    message: str | None = None
    """Its progress while it is unfinished, and its error once it has failed."""
    error_type: str | None = None
    """The name of that error's class."""
    process: str | None = None
    """The process that answers for it. None if it only follows a run."""
    assignee: str | None = None
    """The process that has been asked to take it over, until that process does."""
    detached: bool = False
    """Its caller has been answered, and no longer waits for it."""
    keep_seconds: float = 0
    """How long its row is kept after it has ended."""
    created_at: datetime = field(default_factory=now)
    updated_at: datetime = field(default_factory=now)
    expires_at: datetime | None = None

    @property
    def has_ended(self) -> bool:
        return self.state not in UNFINISHED

    def row(self, **changes: Any) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS} | changes


@dataclass(frozen=True)
class Ending:
    state: State
    result: str | None = None
    """None keeps the progress that was stored last."""
    message: str | None = None
    error_type: str | None = None


_FIELDS = tuple(each.name for each in fields(Operation))
_COLUMNS = operations.c[_FIELDS]
_IS_UNFINISHED = operations.c.expires_at.is_(None)
_IS_VISIBLE = (operations.c.owner == bindparam("user")) & (
    _IS_UNFINISHED | (operations.c.expires_at > bindparam("now"))
)
# A request to another process runs these, and building a statement costs more than running it.
_ADD = insert(operations)
_FIND = select(*_COLUMNS).where(_IS_VISIBLE, operations.c.id == bindparam("wanted"))
_RESULT = select(operations.c.result).where(operations.c.id == bindparam("wanted"))
_CHANGE = (
    update(operations)
    .where(operations.c.id.in_(bindparam("ids", expanding=True)), _IS_UNFINISHED)
    .returning(*operations.c["id", "process"])
)
_REMOVE = (
    delete(operations)
    .where(operations.c.id.in_(bindparam("ids", expanding=True)))
    .returning(operations.c.result)
)
_IS_OURS = (operations.c.assignee == bindparam("me")) | (operations.c.process == bindparam("me"))
_OURS = select(*_COLUMNS).where(_IS_UNFINISHED, _IS_OURS).order_by(operations.c.id)
_TAKE = (
    update(operations)
    .where(operations.c.id == bindparam("wanted"), _IS_UNFINISHED, _IS_OURS)
    .values(process=bindparam("me"), assignee=None, keep_seconds=REPLY_KEEP_SECONDS)
    .returning(operations.c.request)
)


def topic(operation_or_process: str) -> str:
    """Name the topic that is notified when an operation ends, or a process has news."""
    return f"operations:{operation_or_process}"


def add(connection: Connection, rows: Sequence[dict[str, Any]]) -> None:
    connection.execute(_ADD, rows)
    for row in rows:
        if row["assignee"]:
            notify(connection, topic(row["assignee"]))


def find(connection: Connection, user: str, operation_id: str) -> Operation | None:
    row = connection.execute(_FIND, {"user": user, "wanted": operation_id, "now": now()}).first()
    return None if row is None else Operation(**row._asdict())


def newest(
    connection: Connection, user: str, kind: str, before: str | None, limit: int
) -> list[Operation]:
    query = select(*_COLUMNS).where(_IS_VISIBLE, operations.c.kind == kind)
    query = query.where(operations.c.id < before) if before else query
    query = query.order_by(operations.c.id.desc()).limit(limit)
    rows = connection.execute(query, {"user": user, "now": now()})
    return [Operation(**row._asdict()) for row in rows]


def unfinished(connection: Connection, *conditions: ColumnElement[bool]) -> list[Operation]:
    """List the unfinished operations that meet the conditions, oldest first."""
    query = select(*_COLUMNS).where(_IS_UNFINISHED, *conditions).order_by(operations.c.id)
    return [Operation(**row._asdict()) for row in connection.execute(query)]


def of_process(connection: Connection, process: str) -> list[Operation]:
    """List the unfinished operations that a process answers for or has been sent, oldest first."""
    return [Operation(**row._asdict()) for row in connection.execute(_OURS, {"me": process})]


def result_of(connection: Connection, operation_id: str) -> str | None:
    result: str | None = connection.scalar(_RESULT, {"wanted": operation_id})
    return result


def change(connection: Connection, /, ids: Collection[str], **values: Any) -> dict[str, str | None]:
    """Change those that are unfinished. Gives the process of each one that changed, by its id."""
    if values.get("assignee"):
        notify(connection, topic(values["assignee"]))
    rows = connection.execute(_CHANGE, {"ids": list(ids), "updated_at": now(), **values})
    return {row.id: row.process for row in rows}


def end(
    connection: Connection, unended: Sequence[Operation], ending: Ending, by_process: str
) -> list[Operation]:
    """End operations, and tell their processes. Gives those that had not ended before."""
    values = {"state": ending.state, "message": ending.message, "error_type": ending.error_type}
    values |= {"request": None} | ({"result": ending.result} if ending.result else {})
    changed: dict[str, str | None] = {}
    for seconds in {each.keep_seconds for each in unended}:
        ids = [each.id for each in unended if each.keep_seconds == seconds]
        these = change(connection, ids, **values, expires_at=now() + timedelta(seconds=seconds))
        changed |= these
        if not seconds:
            connection.execute(_REMOVE, {"ids": list(these)}).close()
    for name in {*changed, *changed.values()}:
        if name and name != by_process:
            notify(connection, topic(name))
    return [each for each in unended if each.id in changed]


def take(connection: Connection, operation_id: str, process: str) -> str | None:
    """Take over an operation that was sent to `process`, and give its request.

    Gives None if it has been withdrawn or canceled. It is safe to repeat.
    """
    request: str | None = connection.scalar(_TAKE, {"wanted": operation_id, "me": process})
    return request


def withdraw(connection: Connection, operation_id: str, assignee: str) -> bool:
    """Take back a request. Gives False if the assignee has taken it already."""
    untaken = (operations.c.id == operation_id) & (operations.c.assignee == assignee)
    withdrawal = update(operations).where(untaken).values(assignee=None, request=None)
    return connection.execute(withdrawal).rowcount == 1


def collect(connection: Connection, operation_id: str) -> str | None:
    """Remove the row of an operation that has ended, and give its result."""
    result: str | None = connection.scalar(_REMOVE, {"ids": [operation_id]})
    return result
