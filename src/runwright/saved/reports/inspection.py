"""Reads what a person wants to know about jobs: how they fare, what they keep, what they may do."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Text, bindparam, cast, select

from runwright.errors import NotFound
from runwright.gate.approvals.records import Rule, VersionChange
from runwright.json_values import FrozenModel, JsonObject
from runwright.rights import SETTINGS, Rights
from runwright.runs.engine.routing import RunRouter
from runwright.saved import storage
from runwright.saved.records import SavedTool, Schedule
from runwright.saved.reports import history
from runwright.saved.reports.story import RunStory, read_story
from runwright.saved.schedules import events, ticks
from runwright.saved.schedules.service import Schedules
from runwright.saved.versions import changes
from runwright.settings.hosts import HostPattern, SecretGrant
from runwright.store.database import Database
from runwright.store.tables.saved import saved_items, saved_tools, schedule_events, schedules
from runwright.store.tables.tools import carried_writes

RECENT_RUNS = 16

_S, _TOOL = schedules.c, saved_tools.c
_ACTIVE = (
    select(_S.id, cast(_S.rights, Text), _TOOL.version)
    .join(saved_tools, (_TOOL.owner == _S.owner) & (_TOOL.name == _S.tool))
    .where(_S.owner == bindparam("user"), ~_S.is_paused)
)


class JobSummary(FrozenModel):
    name: str
    description: str
    recent: list[str]
    """The states of its last runs, oldest first."""


class HandledItem(FrozenModel):
    key: str
    run_id: str | None
    handled_at: datetime | None


class CarriedWrite(FrozenModel):
    server: str
    tool: str
    arguments: JsonObject
    item: str
    outcome: str
    run_id: str | None
    created_at: datetime


class JobInspector:
    """Reads jobs for the web page. The caller must have checked that a `tool` is the user's."""

    def __init__(self, db: Database, schedules: Schedules, router: RunRouter) -> None:
        self._db = db
        self._schedules = schedules
        self._router = router
        self._sound: dict[str, set[tuple[Any, ...]]] = {}
        """By user, the schedules that had no notice, as the facts that decide whether one has."""

    async def names(self, user: str) -> list[str]:
        return await self._db.read(storage.names, user)

    async def summaries(self, user: str, names: Sequence[str]) -> list[JobSummary]:
        """Sums up the tools that have these names, in their order."""

        def read(connection: Connection) -> list[JobSummary]:
            described = storage.descriptions(connection, user, names)
            return [
                JobSummary(
                    name=name,
                    description=described[name],
                    recent=history.recent_states(connection, user, name, RECENT_RUNS),
                )
                for name in names
                if name in described
            ]

        return await self._db.read(read)

    async def with_notices(self, user: str) -> list[Schedule]:
        """Lists the active schedules that the running processes can't fire as they were made."""
        if not (queues := tuple(each.queue for each in await self._router.serving())):
            return []
        rows = await self._db.read(lambda each: each.execute(_ACTIVE, {"user": user}).all())
        keys = {(*row, queues) for row in rows}
        unsure = [key[0] for key in keys - self._sound.get(user, set())]
        found = await self._schedules.named(user, unsure) if unsure else []
        noticed = {each.schedule_id: each for each in found if each.notice}
        self._sound[user] = {key for key in keys if key[0] not in noticed}
        return list(noticed.values())

    async def reaching(self, user: str, name: str) -> list[Schedule]:
        """Lists a tool's schedules, and then the failing ones of the tools that may call it."""
        try:
            own = await self._schedules.all(user, name)
        except NotFound:  # A tool that is yet to be saved has none.
            own = []
        failing = await self._db.read(storage.failing_schedules, user, name)
        others = list(set(failing) - {each.schedule_id for each in own})
        return own + (await self._schedules.named(user, others) if others else [])

    async def story(self, user: str, run_id: str, after: int = 0) -> RunStory:
        return await self._db.read(read_story, user, run_id, after)

    async def items(
        self, user: str, tool: SavedTool, limit: int, offset: int = 0, containing: str = ""
    ) -> list[HandledItem]:
        """Lists the items that `each` has handled, newest first."""
        item = saved_items.c
        query = select(*item["key", "run_id", "handled_at"]).filter_by(owner=user, tool=tool.name)
        if containing:
            query = query.where(item.key.icontains(containing, autoescape=True))
        query = query.order_by(item.handled_at.desc()).limit(limit).offset(offset)
        rows = await self._db.read(lambda connection: connection.execute(query).all())
        return [HandledItem(**row._mapping) for row in rows]

    async def carried(self, user: str, tool: SavedTool, limit: int) -> list[CarriedWrite]:
        """Lists the writes on record for a tool, its ticks and its events, newest first."""

        def read(connection: Connection) -> list[CarriedWrite]:
            query = select(*carried_writes.c[tuple(CarriedWrite.model_fields)])
            query = query.where(storage.carried_by(connection, user, tool.name)).limit(limit)
            rows = connection.execute(query.order_by(carried_writes.c.created_at.desc()))
            return [
                CarriedWrite(**row._asdict() | {"arguments": json.loads(row.arguments)})
                for row in rows
            ]

        return await self._db.read(read)

    async def rules(self, user: str, tool: SavedTool) -> list[Rule]:
        return await self._db.read(changes.rules_inside, user, tool)

    async def going_back(self, user: str, tool: SavedTool) -> VersionChange:
        """Describes what would change if an earlier version were the live one again."""
        return await self._db.read(changes.compare, user, tool.name, tool.definition)

    async def schedule_rights(self, user: str, tool: str) -> dict[str, list[str]]:
        """Gives the rights of each of a tool's schedules as flags, by the schedule's id."""
        rows = await self._db.read(ticks.schedules_of_tool, user, tool)
        return {row.id: _as_flags(Rights.from_json(row.rights), user) for row in rows}

    def own_rights(self, user: str) -> list[str]:
        """Gives this process's rights as flags."""
        return _as_flags(self._router.rights, user)

    async def event(self, user: str, event_id: str) -> JsonObject:
        """Returns what the code gets as `job.event`."""

        def read(connection: Connection) -> JsonObject:
            found = events.find(connection, user, event_id)
            query = select(schedule_events.c.content).filter_by(id=found.event_id)
            content: JsonObject = json.loads(connection.execute(query).scalar_one())
            return content

        return await self._db.read(read)


def _as_flags(rights: Rights, user: str) -> list[str]:
    """Describes the rights that differ from the defaults, without other users' grants."""
    hosts, secrets = rights.hosts_of(user), rights.secrets_of(user)
    own = replace(
        rights,
        allow_host=tuple(each for each in rights.allow_host if HostPattern.parse(each) in hosts),
        secret=tuple(each for each in rights.secret if SecretGrant.parse(each) in secrets),
    )
    return [own.describe(name) for name in own.to_json() if name in SETTINGS]
