"""Offers one user's saved tools to the toolbox, as the server `saved`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, bindparam, select

from runwright.gate.results import Reply
from runwright.json_values import JsonObject
from runwright.store.database import Database
from runwright.store.tables.saved import saved_owners
from runwright.tools.source import SAVED, Tool

if TYPE_CHECKING:
    from runwright.saved.records import SavedTool
    from runwright.saved.runner import ToolRunner

_REVISION = select(saved_owners.c.revision).where(saved_owners.c.owner == bindparam("user"))


class SavedSource:
    kind = SAVED
    takes_any_slug = False

    def __init__(self, db: Database, user: str, runner: Callable[[], ToolRunner]) -> None:
        self._db = db
        self._user = user
        self._runner = runner
        self._revision = 0
        self._tools: tuple[Tool, ...] = ()
        # A call that was permitted keeps its version, also if the list changes meanwhile.
        self._versions: WeakKeyDictionary[Tool, SavedTool] = WeakKeyDictionary()

    async def tools(self, *, fresh: bool = False) -> tuple[Tool, ...]:
        if (revision := await self._db.look_up(self._read_revision)) != self._revision:
            from runwright.saved import storage

            latest = await self._db.read(storage.latest, self._user)
            listed = {each.as_tool(): each for each in latest}
            self._versions.update(listed)
            self._revision, self._tools = revision, tuple(listed)
        return self._tools

    async def prepare(self) -> tuple[Tool, ...]:
        return await self._db.retrying(self.tools)()

    async def call(self, tool: Tool, arguments: JsonObject) -> Reply:
        return await self._runner().call(self._user, self._versions[tool], arguments)

    async def aclose(self) -> None:
        pass

    def _read_revision(self, connection: Connection) -> int:
        return connection.scalar(_REVISION, {"user": self._user}) or 0
