"""Gives a dry run the state, items and carried writes of its tools, and stores no change."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence

from pydantic import JsonValue
from sqlalchemy import Connection

from runwright.gate.carried import OF_TOOL
from runwright.gate.stages import Gate
from runwright.json_values import JsonObject
from runwright.sandbox.broker import Broker
from runwright.saved import storage
from runwright.saved.job import Job, JobStarts
from runwright.saved.records import CallOutcome, Definition, Firing
from runwright.saved.uses import keeps_state
from runwright.settings.saved import SavedSettings
from runwright.store.database import Database

DRY_TURN = "dry"


class DryJob(Job):
    """A call in a dry run. It stores nothing, and knows which items have met a stand-in."""

    has_own_failure = False
    """Whether an item has failed that no stand-in can have reached."""
    _has_stand_in_outside_items = False
    _with_stand_in: Sequence[object] = ()

    def note_stand_in(self) -> None:
        self._has_stand_in_outside_items |= not self._open
        self._with_stand_in = list(self._open)

    async def fail_item(self, error: str) -> None:
        item = self._current_item()
        is_suspect = self._has_stand_in_outside_items or item in self._with_stand_in
        self.has_own_failure |= not is_suspect
        await super().fail_item(error)

    async def store(
        self, memory_key: str | None, value: JsonValue, change: Callable[[Connection], None]
    ) -> None:
        """Stores nothing."""

    async def conclude(self, ran: CallOutcome) -> CallOutcome:
        if ran.success and not self._failures:
            self.state = ran.state
        return await super().conclude(ran)


class DryJobs:
    """Opens the calls in one dry run. A later call of a tool sees what an earlier one changed."""

    def __init__(
        self,
        settings: SavedSettings,
        db: Database,
        gate: Gate,
        past: JobStarts | None,
        firing: Firing | None,
    ) -> None:
        """With `past` and `firing`, the tools start as they did in that run."""
        self.firing = firing
        self.not_recorded: set[str] = set()
        """The tools that got today's state, because the past run didn't call them."""
        self._settings = settings
        self._db = db
        self._gate = gate
        self._past = past
        self._states: dict[str, JsonObject] = {}
        self._handled: dict[str, set[tuple[str, str]]] = defaultdict(set)
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextlib.asynccontextmanager
    async def open(
        self, broker: Broker, name: str, version: int, definition: Definition
    ) -> AsyncIterator[DryJob]:
        takes_turns, carried = keeps_state(definition), None
        start = self._past.get(name) if self._past else None
        async with self._turns[name] if takes_turns else contextlib.nullcontext():
            state = self._states.get(name, start.state if start else None)
            if state is None:
                state = await self._db.read(storage.read_state, broker.user, name)
            if takes_turns and self._past is None:
                carried = await self._gate.carried_writes(
                    OF_TOOL + name,
                    0,
                    version=version,
                    outer=broker.carried,
                    asks_about_unknown=False,
                )
            elif takes_turns and start is None:
                self.not_recorded.add(name)
            services = (self._settings, self._db, broker, name, definition)
            job = DryJob(*services, state, DRY_TURN if takes_turns else None, carried)
            job.handled, job.items_before = self._handled[name], start.at if start else None
            yield job
            self._states[name] = job.state
