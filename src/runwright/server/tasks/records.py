"""Tasks in the database. One that has ended never changes again, and in time expires."""

import json
import re
import secrets
import time
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime, timedelta
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update

from runwright.clock import now
from runwright.errors import InvalidInput, NotFound
from runwright.server.results import WireResult
from runwright.store.notifications import notify
from runwright.store.tables.server import tasks

Json = dict[str, Any]
State = Literal["working", "completed", "cancelled", "interrupted"]
ID = re.compile(r"[0-9a-f]{38}")


def _new_id() -> str:
    """Ids sort by age, so one is also a cursor."""
    return f"{time.time_ns() // 1000:014x}{secrets.token_hex(12)}"


@dataclass(frozen=True)
class Task:
    owner: str
    keep_seconds: float
    """How long it is kept once it has ended."""
    id: str = field(default_factory=_new_id)
    state: State = "working"
    message: str | None = None
    """Its progress while it works. Afterwards, what went wrong, if anything did."""
    process: str | None = None
    run_id: str | None = None
    created_at: datetime = field(default_factory=now)
    updated_at: datetime = field(default_factory=now)
    expires_at: datetime | None = None

    @property
    def scope(self) -> str:
        """Of the approvals that its work asks for."""
        return f"run:{self.run_id}" if self.run_id else scope_of(self.id)

    @property
    def lifetime(self) -> timedelta:
        """From its creation to its expiry. It grows while the task works."""
        expiry = self.expires_at or now() + timedelta(seconds=self.keep_seconds)
        return expiry - self.created_at


_ALL = select(*(tasks.c[each.name] for each in fields(Task)))


def scope_of(task_id: str) -> str:
    return f"task:{task_id}"


def topic(task_id: str) -> str:
    return f"task:{task_id}"


def add(connection: Connection, task: Task, result: WireResult | None = None) -> None:
    connection.execute(delete(tasks).where(tasks.c.expires_at <= now()))
    connection.execute(insert(tasks).values(**asdict(task), result=_encoded(result)))


def find(connection: Connection, owner: str, task_id: str) -> Task:
    row = connection.execute(_ALL.where(_visible_to(owner), tasks.c.id == task_id)).first()
    if row is None:
        raise NotFound("No such task. It may have expired: call the tool again.")
    return Task(**row._asdict())


def newest(connection: Connection, owner: str, before: str | None, limit: int) -> list[Task]:
    if before and not ID.fullmatch(before):
        raise InvalidInput("That is no cursor. Give a page's nextCursor, or none.")
    query = _ALL.where(_visible_to(owner)).order_by(tasks.c.id.desc()).limit(limit)
    rows = connection.execute(query.where(tasks.c.id < before) if before else query)
    return [Task(**row._asdict()) for row in rows]


def working_since(connection: Connection, moment: datetime) -> list[Task]:
    query = _ALL.where(tasks.c.expires_at.is_(None), tasks.c.created_at < moment)
    return [Task(**row._asdict()) for row in connection.execute(query)]


def is_working(connection: Connection, task: Task) -> bool:
    return bool(connection.scalar(select(tasks.c.state == "working").where(tasks.c.id == task.id)))


def result_of(connection: Connection, task: Task) -> WireResult | None:
    stored = connection.scalar(select(tasks.c.result).where(tasks.c.id == task.id))
    return None if stored is None else dict(json.loads(stored))


def note(connection: Connection, task: Task, message: str | None, so_far: Json) -> None:
    _change_while_working(connection, task, message=message, result=_encoded(so_far))


def end(
    connection: Connection,
    task: Task,
    state: State,
    message: str | None,
    result: WireResult | None = None,
) -> bool:
    """False if it had ended already. With no `result`, what it had so far stays."""
    notify(connection, topic(task.id))
    expiry = now() + timedelta(seconds=task.keep_seconds)
    ending = {"state": state, "message": message, "expires_at": expiry}
    stored = {"result": _encoded(result)} if result else {}
    return _change_while_working(connection, task, **ending, **stored)


def _change_while_working(connection: Connection, task: Task, **values: Any) -> bool:
    change = update(tasks).where(tasks.c.id == task.id, tasks.c.state == "working")
    return connection.execute(change.values(**values, updated_at=now())).rowcount == 1


def _visible_to(owner: str) -> ColumnElement[bool]:
    return (tasks.c.owner == owner) & (tasks.c.expires_at.is_(None) | (tasks.c.expires_at > now()))


def _encoded(result: WireResult | None) -> str | None:
    return None if result is None else json.dumps(result, ensure_ascii=False)
