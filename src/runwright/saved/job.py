"""One call of a saved tool, with what it keeps between runs: its state, items and carried writes.

Calls of a tool that uses `state` or `each` take turns. The transaction that stores an item or the
state also settles the writes behind it, so no crash leaves one without the other.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import datetime
from typing import Protocol
from weakref import WeakValueDictionary

from pydantic import JsonValue
from sqlalchemy import Connection, bindparam, select

from runwright.clock import now
from runwright.errors import DatabaseDown, InvalidInput, LimitExceeded, RunwrightError
from runwright.gate.carried import OF_TOOL, OUTSIDE_ITEMS, CarriedWrites
from runwright.json_values import JsonObject, canonical
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import cause_of
from runwright.saved import storage, turns
from runwright.saved.records import CallOutcome, Definition, Firing
from runwright.saved.uses import item_handlers, keeps_state
from runwright.settings.saved import SavedSettings
from runwright.store.database import Database, insert_if_new
from runwright.store.presence import Presence
from runwright.store.tables.saved import saved_items
from runwright.tools.service import Tools
from runwright.unicode import to_utf8
from runwright.work import current_part, current_scopes, innermost, is_dry_run

SCOPE = "job:"
LONGEST_KEY = 200
MOST_NAMED_FAILURES = 10
ITEMS_FAILED = "failed, and will be tried again."


_ITEM = saved_items.c
_HANDLED = select(*_ITEM["key", "handler", "run_id", "handled_at"]).where(
    _ITEM.owner == bindparam("user"),
    _ITEM.tool == bindparam("tool"),
    _ITEM.key.in_(bindparam("keys", expanding=True)),
)


@dataclasses.dataclass(frozen=True)
class _Item:
    key: str
    handler: str
    memory_key: str | None
    """Where a replay finds what the item has changed and returned."""
    failed_inside: set[tuple[str, str]] = dataclasses.field(default_factory=set)


class Job:
    """Serves `each` for one call, and stores what the call leaves."""

    def __init__(
        self,
        settings: SavedSettings,
        db: Database,
        broker: Broker,
        name: str,
        definition: Definition,
        state: JsonObject,
        turn: str | None = None,
        carried: CarriedWrites | None = None,
    ) -> None:
        """A tool that keeps nothing has no `turn`, and no `carried` writes of its own."""
        self.state = state
        """The state as it is stored. A replay sets it to what its first attempt began with."""
        self._settings = settings
        self._db = db
        self._caller = broker
        self._name = name
        self._definition = definition
        self._code = hashlib.sha256(to_utf8(definition.code)).hexdigest()[:8]
        self._turn = turn
        self._carried = carried
        self._tool = {"user": broker.user, "tool": name}
        self._run_id = innermost(current_scopes(), "run") if broker.memory else None
        self.own_part = current_part()
        """The part that its code is in outside items. A call that a replay may skip is one."""
        self._open: list[_Item] = []
        self.handled: set[tuple[str, str]] = set()
        """The keys and handlers of the items that this run has handled, in any attempt."""
        self.items_before: datetime | None = None
        """In a test against the past, only the items that were handled before this are done."""
        self._failures: dict[str, dict[str, str]] = {}
        """The errors of the items that have failed, by key and handler."""
        self._have_only_items_failed = False

    @property
    def broker(self) -> Broker:
        """The broker for the tool's code."""
        caller, carried = self._caller, self._carried
        if carried is None or caller.gate is None:
            return dataclasses.replace(caller, items=self if self._turn else None)
        gate = carried.around(caller.gate)
        return dataclasses.replace(caller, gate=gate, carried=carried, items=self)

    @property
    def scopes(self) -> list[str]:
        return [SCOPE + self._name] if self._turn else []

    async def unhandled(self, handler: str, keys: Sequence[str]) -> list[bool]:
        """Says for each key whether `begin_item` must be asked. Earlier runs have done the rest."""
        wanted = [self._stored_key(key) for key in keys]
        read = self._db.retrying(self._db.read)
        rows = await read(lambda each: each.execute(_HANDLED, self._tool | {"keys": wanted}).all())
        if before := self.items_before:
            rows = [row for row in rows if row.handled_at is None or row.handled_at < before]
        # Another function's item counts as done if that function was renamed or wrapped since.
        passed = item_handlers(self._definition) if rows else set()
        done = set()
        for row in rows:
            name, _, code = row.handler.rpartition("@")
            if name != handler and (code == self._code or name in passed):
                continue
            if self._run_id and row.run_id == self._run_id:
                self.handled.add((row.key, handler))
            else:
                done.add(row.key)
        return [key not in done for key in wanted]

    async def begin_item(self, handler: str, key: str) -> JsonObject:
        """Says whether to `run` the item. In a replay it may give how the item `ended` instead."""
        stored, memory = self._stored_key(key), self._caller.memory
        earlier = await memory.recall(f"item {handler} {stored}") if memory else {}
        if "value" in earlier:
            self.state = _changed(self.state, earlier["value"])
            return {"ended": earlier["value"]}
        if (stored, handler) in self.handled:
            return {}
        self._open.append(_Item(stored, handler, earlier.get("key")))
        self._enter_current_item()
        return {"run": True}

    async def end_item(self, ending: JsonObject) -> None:
        """Stores the item's key, with the keys of the state that it has `changed` and `removed`."""
        item, state = self._current_item(), _changed(self.state, ending)
        if item.failed_inside:
            raise RunwrightError("An item inside it has failed.")
        if self._carried and self._carried.has_unknown_write():
            raise RunwrightError(
                "One of its writes may not have arrived. `runwright approvals review` asks you."
            )
        if state is not self.state:
            check_state_size(self._settings, state)
        row = {"owner": self._caller.user, "tool": self._name, "run_id": self._run_id}
        row |= {"key": item.key, "handler": f"{item.handler}@{self._code}"}
        # Functions that handle the same key share its writes, so one that failed keeps them all.
        failed = {k: v for k, v in self._failures.get(item.key, {}).items() if k != item.handler}

        def store(connection: Connection) -> None:
            turns.check(connection, self._tool, self._turn)
            new = insert_if_new(connection.dialect.name, saved_items)
            connection.execute(new, row | {"handled_at": now()})
            self._store_state(connection, state, settles=not failed)

        await self.store(item.memory_key, ending, store)
        self.state = state
        self.handled.add((item.key, item.handler))
        if failed:
            self._failures[item.key] = failed
        else:
            self._failures.pop(item.key, None)
        self._open.pop()
        if self._open:
            self._open[-1].failed_inside.discard((item.key, item.handler))
        self._enter_current_item()

    async def fail_item(self, error: str) -> None:
        """Leaves the item for the next run. The call fails at its end."""
        item = self._current_item()
        self._failures.setdefault(item.key, {})[item.handler] = error
        if self._carried:  # The code may try the item again in this run.
            await self._carried.load(item.key)
        self._open.pop()
        if self._open:
            self._open[-1].failed_inside.add((item.key, item.handler))
        self._enter_current_item()

    def begin_call(self, depth: int) -> None:
        """Assigns a call to its item, by how many items are around the code that makes it."""
        if self._carried:
            around = self._open[:depth]
            self._carried.bind_call(around[-1].key if around else OUTSIDE_ITEMS)

    def part(self, depth: int | None = None) -> str:
        """Names the part of the code that is inside so many items, or else inside all open ones."""
        around = self._open[:depth]
        return (around[-1].memory_key if around else None) or self.own_part

    async def conclude(self, ran: CallOutcome) -> CallOutcome:
        """Takes the outcome of the code, and makes it a failure if an item has failed."""
        self._open.clear()
        self._enter_current_item()
        if self._carried and (not ran.success or ran.failed_calls):
            with contextlib.suppress(DatabaseDown):  # Then the next run asks.
                await self._carried.ask_about_unknown()
        if not self._failures:
            return ran
        self._have_only_items_failed = ran.success
        failures = {key: next(iter(each.values())) for key, each in self._failures.items()}
        errors = [_describe_failures(failures), *filter(None, [ran.error])]
        if self._carried and self._carried.recalled:
            errors.append(
                "Until a run stores its state, these writes count as repeats, and weren't sent: "
                + ", ".join(sorted(self._carried.recalled))
            )
        code = ran.error_code or "tool_error"
        return dataclasses.replace(ran, success=False, error="\n".join(errors), error_code=code)

    def has_to_finish(self, ran: CallOutcome) -> bool:
        """Says whether `finish` has anything to store."""
        return self._turn is not None or (ran.success and self._changes(ran))

    def finish(self, connection: Connection, ran: CallOutcome) -> None:
        """Stores the state if the call succeeded, and ends its turn."""
        if self._turn is None:
            if self.has_to_finish(ran) and storage.exists(connection, **self._tool):
                self._store_state(connection, ran.state)
            return
        # If only items failed and no other change is lost, the other writes are done too.
        is_done = ran.success or (self._have_only_items_failed and not self._changes(ran))
        if self.release(connection) and is_done:  # A tool that was deleted has lost its turn.
            self._store_state(connection, ran.state)

    def release(self, connection: Connection) -> bool:
        """Ends the call's turn. Returns False if it no longer had it."""
        return turns.release(connection, self._tool, self._turn)

    async def store(
        self, memory_key: str | None, value: JsonValue, change: Callable[[Connection], None]
    ) -> None:
        """Commits a change. If the call may be replayed, the same transaction remembers `value`."""
        if self._caller.memory and memory_key:
            await self._caller.memory.keep(memory_key, value, also=change)
        else:
            await self._db.retrying(self._db.write)(change)

    def _changes(self, ran: CallOutcome) -> bool:
        return canonical(ran.state) != canonical(self.state)

    def _store_state(self, connection: Connection, state: JsonObject, settles: bool = True) -> None:
        if state is not self.state:
            storage.keep_state(connection, self._caller.user, self._name, self.state, state)
        if self._carried and settles:
            self._carried.settle(connection)

    def _stored_key(self, key: str) -> str:
        """Puts the key below that of the item around it. A long or odd key gets a hash."""
        path = f"{self._open[-1].key} > {key}" if self._open else key
        if 0 < len(path) <= LONGEST_KEY and path.isprintable():
            return path
        digest = hashlib.sha256(json.dumps(path).encode()).hexdigest()[:32]
        return f"{path[:LONGEST_KEY]!a} {digest}"

    def _current_item(self) -> _Item:
        if not self._open:
            raise InvalidInput("No item has begun.")
        return self._open[-1]

    def _enter_current_item(self) -> None:
        if self._carried:
            self._carried.item = self._open[-1].key if self._open else OUTSIDE_ITEMS


@dataclasses.dataclass(frozen=True)
class JobStart:
    state: JsonObject
    at: datetime


class JobStarts(dict[str, JobStart]):
    """How each tool in a run began its first call, by the tool's name."""


class DryOpener(Protocol):
    """Opens the calls of one dry run, in the place of `Jobs`."""

    firing: Firing | None

    def open(
        self, broker: Broker, name: str, version: int, definition: Definition
    ) -> contextlib.AbstractAsyncContextManager[Job]: ...


class Jobs:
    """Opens the calls of saved tools, one at a time for each tool that keeps something."""

    def __init__(
        self, settings: SavedSettings, db: Database, presence: Presence, tools: Tools
    ) -> None:
        self._settings = settings
        self._db = db
        self._tools = tools
        self._turns = turns.Turns(db, presence)
        self.dry_runs: WeakValueDictionary[str | None, DryOpener] = WeakValueDictionary()
        """By the id in the scope `dry:ID`."""
        self.starts: WeakValueDictionary[str | None, JobStarts] = WeakValueDictionary()
        """By run id, for the runs that are being recorded."""

    @property
    def dry_run(self) -> DryOpener | None:
        """The dry run that the current work is a part of."""
        return self.dry_runs[innermost(current_scopes(), "dry")] if is_dry_run() else None

    @contextlib.asynccontextmanager
    async def open(
        self, broker: Broker, name: str, version: int, definition: Definition
    ) -> AsyncIterator[Job]:
        """Waits for the tool's turn. A call that may be replayed keeps it until `Job.finish`."""
        if keeps_state(definition) and SCOPE + name in current_scopes():
            raise InvalidInput(
                f"{name} uses state or each, so it runs one call at a time and can't call itself. "
                "Call a function of its own instead."
            )
        opening = dry_run.open if (dry_run := self.dry_run) else self._open
        async with opening(broker, name, version, definition) as job:
            if (starts := self.starts.get(innermost(current_scopes(), "run"))) is not None:
                starts.setdefault(name, JobStart(job.state, now()))
            yield job

    @contextlib.asynccontextmanager
    async def _open(
        self, broker: Broker, name: str, version: int, definition: Definition
    ) -> AsyncIterator[Job]:
        read, write = self._db.retrying(self._db.look_up), self._db.retrying(self._db.write)
        user, services = broker.user, (self._settings, self._db, broker, name, definition)
        if not keeps_state(definition):
            yield Job(*services, await read(storage.read_state, user, name))
            return
        run_id = innermost(current_scopes(), "run") if broker.memory else None
        async with self._turns.take(user, name, run_id) as (turn, state):
            job = Job(*services, state, turn)
            try:
                carried = await self._tools.for_user(user).gate.carried_writes(
                    OF_TOOL + name,
                    self._settings.replay_wait,
                    version=version,
                    outer=broker.carried,
                    scope=f"saved:{name}@{version}",
                )
                yield (job := Job(*services, state, turn, carried))
            except BaseException as error:
                # A replay needs the turn, unless the call was refused before its code ran.
                if run_id is None or isinstance(error, InvalidInput | LimitExceeded):
                    with contextlib.suppress(DatabaseDown):  # The next call finds it abandoned.
                        await asyncio.shield(write(job.release))
                raise


def check_state_size(settings: SavedSettings, state: JsonObject) -> None:
    if len(json.dumps(state)) > (limit := settings.saved_state_limit):
        raise LimitExceeded(
            f"The tool's state is larger than {limit.human_readable()} (--saved-state-limit), so "
            "it wasn't kept. Drop old entries from it, or handle items with `each`."
        )


def _changed(state: JsonObject, ending: JsonObject) -> JsonObject:
    if not (ending["changed"] or ending["removed"]):
        return state
    kept = {key: value for key, value in state.items() if key not in ending["removed"]}
    changed: JsonObject = ending["changed"]
    return kept | changed


def _describe_failures(failures: dict[str, str]) -> str:
    """Names the items in the first line, and gives the first one's traceback after it."""
    keys = list(failures)
    causes = [f"{key}: {cause_of(failures[key], 300)}" for key in keys[:MOST_NAMED_FAILURES]]
    count = "1 item" if len(keys) == 1 else f"{len(keys)} items"
    return f"{count} {ITEMS_FAILED} {'; '.join(causes)}\n{failures[keys[0]].strip()}"
