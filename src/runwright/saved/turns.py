"""Lets the calls of a saved tool run one at a time, across processes and through restarts.

The tool's row names the call whose turn it is. A run keeps the turn until it ends, and any other
call for as long as its process lives.
"""

import asyncio
import contextlib
import json
import logging
import uuid
from collections.abc import AsyncIterator
from weakref import WeakValueDictionary

from sqlalchemy import Connection, Row, bindparam, select, update

from runwright.errors import RunwrightError, Unavailable
from runwright.json_values import JsonObject
from runwright.operations.states import UNFINISHED
from runwright.saved import storage
from runwright.store.database import Database
from runwright.store.notifications import notify
from runwright.store.presence import Presence
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import saved_tools
from runwright.work import WorkContext, current_scopes, innermost

POLL_SECONDS = 1
"""A run or process that ends notifies no tool, so a call that waits looks this often."""

logger = logging.getLogger(__name__)

_TOOL = saved_tools.c
_IS_RUN_ALIVE = select(runs.c.id).where(
    runs.c.id == _TOOL.turn_run_id, runs.c.status.in_(UNFINISHED)
)
_TURN = (
    select(*_TOOL["state", "turn", "turn_run_id", "turn_process"])
    .add_columns(_IS_RUN_ALIVE.exists().label("is_run_alive"))
    .where(*storage.THE_TOOL)
)
_SET_TURN = update(saved_tools).where(
    *storage.THE_TOOL, _TOOL.turn.is_not_distinct_from(bindparam("was"))
)


class Turns:
    def __init__(self, db: Database, presence: Presence) -> None:
        self._db = db
        self._presence = presence
        self._queues: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()
        self._own_turns: set[str] = set()

    @contextlib.asynccontextmanager
    async def take(
        self, user: str, name: str, run_id: str | None
    ) -> AsyncIterator[tuple[str, JsonObject]]:
        """Gives the turn's id and the state. Calls queue here first, so that few must poll."""
        turn, tool = uuid.uuid4().hex, {"user": user, "tool": name}
        process = None if run_id else await self._presence.announce()
        ours = {"turn": turn, "turn_run_id": run_id, "turn_process": process}
        queue = self._queues.setdefault((user, name, run_id), asyncio.Lock())
        async with contextlib.AsyncExitStack() as held:
            self._own_turns.add(turn)
            held.callback(self._own_turns.remove, turn)
            with contextlib.closing(_Wait(name)) as wait:
                if queue.locked():
                    wait.behind("an earlier call")
                await held.enter_async_context(queue)
                state = await self._try_turn(tool, ours, wait)
                if state is None:
                    async for _ in self._db.changes(_topic(user, name), every=POLL_SECONDS):
                        if (state := await self._try_turn(tool, ours, wait)) is not None:
                            break
            assert state is not None
            yield turn, state

    async def _try_turn(
        self, tool: JsonObject, ours: JsonObject, wait: "_Wait"
    ) -> JsonObject | None:
        """Takes the turn and returns the state, unless a call that is still alive has it."""
        wait.check_caller()
        write, abandoned = self._db.retrying(self._db.write), None
        while (row := await write(_take_turn, tool, ours, abandoned)).turn != ours["turn"]:
            if row.turn_run_id:
                if row.is_run_alive and row.turn_run_id != ours["turn_run_id"]:
                    wait.behind(f"run {row.turn_run_id}")
                    return None
            elif row.turn and not await self._presence.abandoned(
                {row.turn: row.turn_process}, self._own_turns.__contains__
            ):
                wait.behind("a call from a command, a cell or a program")
                return None
            abandoned = row.turn
        state: JsonObject = json.loads(row.state)
        return state


def release(connection: Connection, tool: JsonObject, turn: str | None) -> bool:
    """Ends a turn. Returns False if it was over already."""
    notify(connection, _topic(**tool))
    return bool(connection.execute(_SET_TURN, tool | {"was": turn} | storage.NO_TURN).rowcount)


def check(connection: Connection, tool: JsonObject, turn: str | None) -> None:
    """Raises if the turn is over, and otherwise holds it until the transaction ends."""
    if not connection.execute(_SET_TURN, tool | {"was": turn, "turn": turn}).rowcount:
        raise RunwrightError(f"{tool['tool']} was deleted or taken over while it ran.")


class _Wait:
    """A call's wait for its turn, which tells the work around it what it waits for."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._ahead: str | None = None
        self._waiting = contextlib.ExitStack()
        self._caller_ended: asyncio.Future[None] | None = None

    def behind(self, ahead: str) -> None:
        if ahead != self._ahead:
            self._ahead = ahead
            reason = f"{self._name} runs one call at a time, and waits for {ahead}."
            logger.info("%s", reason)
            # Two jobs can wait for each other, so inside one the time limits go on running.
            if innermost(current_scopes(), "job") is None:
                with self._waiting.pop_all():
                    self._caller_ended = self._waiting.enter_context(WorkContext().waiting(reason))

    def check_caller(self) -> None:
        if self._caller_ended and self._caller_ended.done():
            raise Unavailable(f"The code that called {self._name} ended before its turn came.")

    def close(self) -> None:
        self._waiting.close()


def _take_turn(
    connection: Connection, tool: JsonObject, ours: JsonObject, abandoned: str | None
) -> Row[*tuple[object, ...]]:
    """Takes the turn if it is free or is the abandoned one. Returns the tool's row."""
    connection.execute(_SET_TURN, tool | {"was": abandoned} | ours)
    return connection.execute(_TURN, tool).one()


def _topic(user: str, tool: str) -> str:
    return f"turn:{user}:{tool}"
