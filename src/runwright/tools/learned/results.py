"""Keeps the shapes of one user's results in the database, and shows them in signatures."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, lru_cache

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, delete, select

from runwright import clock
from runwright.concurrency import TaskSet
from runwright.errors import DatabaseDown
from runwright.json_values import JsonObject, as_object
from runwright.store.database import Database, replacing_insert
from runwright.store.tables.tools import result_shapes
from runwright.tools.learned.keys import words_of
from runwright.tools.learned.shapes import Shape, ShapeReader, bounded, joined, written
from runwright.tools.python.signatures import returning
from runwright.tools.results import Detail, ToolInfo
from runwright.tools.source import Tool

FRESH_FOR = timedelta(days=30)
"""After this long a shape is learned anew, so that it loses the fields that no longer come."""
KEPT_FOR = timedelta(days=365)
MOST_CHANGES = 3
"""A tool whose results contradict each other more often has several shapes, and gets them all."""
MOST_WAITING = 8
"""How many of a tool's new shapes may wait to be stored."""
WAIT_SECONDS = 2
WIDTHS = {"summary": 800, "full": 6000}
MOST_NAMES_IN_A_QUERY = 100

Key = tuple[str, str]
"""A server's name, and that of one of its tools."""

_OF_USER = select(result_shapes).where(result_shapes.c.owner == bindparam("user"))
_OF_TOOLS = _OF_USER.where(result_shapes.c.tool.in_(bindparam("tools", expanding=True)))


@dataclass(frozen=True)
class Lesson:
    """What a tool's results have shown since some time."""

    shape: Shape
    since: datetime
    changes: int = 0


class LearnedResults:
    def __init__(self, db: Database, user: str) -> None:
        self._db = db
        self._user = user
        self._lessons: dict[Key, Lesson] = {}
        self._waiting: dict[Key, list[Shape]] = {}
        self._tasks = TaskSet()

    def note(self, server: str, tool: Tool, arguments: JsonObject, data: object) -> None:
        """Learns from a real result. If it has anything new, that is stored in the background."""
        sent = {each.lower().lstrip("#@") for each in _texts(arguments)}
        shape = ShapeReader(_own_words(tool), sent).of(data)
        known = self._lessons.get(key := (server, tool.name))
        if key not in self._waiting:  # Otherwise `known` is about to change.
            if _updated(known, shape) is known:
                return
            self._tasks.start(self._store(key))
        waiting = self._waiting.setdefault(key, [])
        if waiting[-1:] != [shape]:
            waiting[:] = [*waiting[1 - MOST_WAITING :], shape]

    async def shown(
        self, tools: list[ToolInfo], wanted: set[Key], detail: Detail
    ) -> list[ToolInfo]:
        """Adds what any process has learned to the signatures of the `wanted` tools."""
        await self._tasks.wait(WAIT_SECONDS)
        try:
            stored = await self._db.read(self._read, [name for _, name in wanted])
        except DatabaseDown:
            return tools
        for key in wanted & self._lessons.keys() & stored.keys():
            if (self._lessons[key].since, self._lessons[key].changes) != stored[key][1:]:
                del self._lessons[key]  # Another process has seen a change.
        shown = []
        for tool in tools:
            if (key := (tool.server, tool.name)) in wanted and key in stored:
                call = tool.signature[: tool.signature.rindex(")") + 1]  # Drop a vague type.
                learned = f"{call}{returning(_written(stored[key][0], WIDTHS[detail]))}  # learned"
                tool = tool.model_copy(update={"signature": learned})
            shown.append(tool)
        return shown

    async def aclose(self) -> None:
        await self._tasks.wait(WAIT_SECONDS)
        await self._tasks.aclose()

    async def _store(self, key: Key) -> None:
        try:
            while shapes := self._waiting[key]:
                self._waiting[key] = []
                stored, lesson = await self._db.read(self._learn, key, shapes)
                if lesson is not stored:
                    lesson = await self._db.write(self._write, key, shapes)
                self._lessons[key], waiting = lesson, self._waiting[key]
                while waiting and _updated(lesson, waiting[0]) is lesson:
                    del waiting[0]
        except RuntimeError:
            pass  # Python is exiting, as after a script that never closes its client.
        finally:
            del self._waiting[key]

    def _read(self, db: Connection, names: list[str]) -> dict[Key, tuple[str, datetime, int]]:
        query = _OF_TOOLS if len(names) <= MOST_NAMES_IN_A_QUERY else _OF_USER
        rows = db.execute(query, {"user": self._user, "tools": names})
        return {(row.server, row.tool): (row.shape, row.since, row.changes) for row in rows}

    def _learn(self, db: Connection, key: Key, shapes: list[Shape]) -> tuple[Lesson | None, Lesson]:
        """Returns the stored lesson, and what it becomes with these shapes."""
        row = self._read(db, [key[1]]).get(key)
        stored = Lesson(_codec().validate_json(row[0]), row[1], row[2]) if row else None
        lesson = _updated(stored, shapes[0])
        for shape in shapes[1:]:
            lesson = _updated(lesson, shape)
        return stored, lesson

    def _write(self, db: Connection, key: Key, shapes: list[Shape]) -> Lesson:
        _, lesson = self._learn(db, key, shapes)
        text = _codec().dump_json(lesson.shape, exclude_defaults=True).decode()
        row = {"owner": self._user, "server": key[0], "tool": key[1], "shape": text}
        db.execute(
            replacing_insert(db.dialect.name, result_shapes),
            {**row, "since": lesson.since, "changes": lesson.changes},
        )
        is_old = result_shapes.c.since < clock.now() - KEPT_FOR
        db.execute(delete(result_shapes).where(result_shapes.c.owner == self._user, is_old))
        return lesson


def _updated(lesson: Lesson | None, shape: Shape) -> Lesson:
    """Returns the lesson after one more result. It is the same object if nothing is new."""
    now = clock.now()
    if lesson is None or now - lesson.since > FRESH_FOR:
        return Lesson(bounded(shape), now)
    if (both := joined(lesson.shape, shape)) == lesson.shape:
        return lesson
    followed = joined(lesson.shape, shape, follow=lesson.changes < MOST_CHANGES)
    if (result := bounded(followed)) == lesson.shape:
        return lesson
    return Lesson(result, lesson.since, lesson.changes + (followed != both))


def _texts(arguments: JsonObject) -> list[str]:
    """Returns the short texts among the arguments, and in those that are lists."""
    values = (each[:100] if isinstance(each, list) else [each] for each in arguments.values())
    return [each for some in values for each in some if isinstance(each, str) and len(each) < 50]


@lru_cache(256)
def _own_words(tool: Tool) -> frozenset[str]:
    names = " ".join([tool.name, *as_object(tool.input_schema.get("properties"))])
    return frozenset(word.removesuffix("s") for word in words_of(names))


@lru_cache(256)
def _written(stored: str, width: int) -> str:
    return written(_codec().validate_json(stored), width)


@cache
def _codec() -> TypeAdapter[Shape]:
    return TypeAdapter(Shape)
