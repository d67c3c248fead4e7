"""Starts, stores, follows and cancels operations.

An operation lives in the memory of its process. It gets a row only when it lasts or another
process must see it, so a quick one costs no write. Nobody watches for deaths: whoever reads an
unfinished row checks its process, and ends the row as interrupted if that process is gone.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextvars import Context, ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from runwright import errors
from runwright.clock import now
from runwright.concurrency import TaskSet
from runwright.errors import DatabaseDown, LimitExceeded, NotFound, RunwrightError, Unavailable
from runwright.operations import records
from runwright.operations.active import ActiveOperation as ActiveOperation
from runwright.operations.active import CutShort, failure
from runwright.operations.records import Ending, Operation
from runwright.operations.states import State
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.store.tables.operations import operations as table

T = TypeVar("T")

LASTING_SECONDS = 0.2
POLL_SECONDS = 0.25
"""A process that dies notifies nobody, so whoever waits for one reads this often."""
PROGRESS_SECONDS = 0.5
SWEEP_SECONDS = 60
LAST_REPLIES_SECONDS = 1
REQUEST = "request"
"""The kind of an operation that exists only to be sent to another process."""


class OperationSettings(Protocol):
    @property
    def max_tasks_per_user(self) -> int: ...
    @property
    def task_ttl(self) -> float: ...
    @property
    def process_timeout(self) -> float: ...


class NotTaken(Exception):
    """The process to which an operation was sent ended before it took the operation."""


class ReplyLost(DatabaseDown):
    """The database went down after an operation was sent, so its work may have been done."""


@dataclass(frozen=True)
class Kind:
    """What a service adds to the operations of one kind."""

    serve: Callable[[ActiveOperation[Any], str], Awaitable[str]]
    """Carries out a request that another process has sent, and gives the result. Both are JSON."""
    on_change: Callable[[Connection, Sequence[Operation], State | None], None] | None = None
    """Is called in the transaction that stores such operations (with None), or that ends them
    (with their new state)."""


_current: ContextVar[ActiveOperation[Any] | None] = ContextVar("operation", default=None)


class Operations:
    def __init__(self, settings: OperationSettings, db: Database, presence: Presence) -> None:
        self.kinds: dict[str, Kind] = {}
        self.is_closing = False
        self._settings = settings
        self._db = db
        self._presence = presence
        self._active: dict[str, ActiveOperation[Any]] = {}
        self._working: dict[asyncio.Task[Any], ActiveOperation[Any]] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._helpers = TaskSet()
        self._listener: asyncio.Task[None] | None = None
        self._next_sweep = 0.0

    # Work in this process.

    def create(self, user: str, kind: str, **fields: Any) -> ActiveOperation[Any]:
        """Make an operation in memory. The caller must then `start` or `discard` it."""
        parent = _current.get()
        fields = {"parent": parent, "detached": bool(parent and parent.detached)} | fields
        operation = ActiveOperation[Any](owner=user, kind=kind, process=self._presence.id, **fields)
        self._active[operation.id] = operation
        return operation

    def start(self, operation: ActiveOperation[T], work: Callable[[], Awaitable[T]]) -> None:
        """Do the work in a task of its own. If the operation has a row, its end is stored."""
        operation.task = asyncio.create_task(self._run(operation, work))
        self._working[operation.task] = operation
        operation.task.add_done_callback(self._on_done)

    def count(self, user: str | None = None) -> int:
        """Count the operations at work here, without those that are part of another such."""
        own = [each for each in self._working.values() if user in (None, each.owner)]
        return sum(each.parent is None or each.parent.has_ended for each in own)

    def check_limit(self, user: str) -> None:
        """Refuse one more operation to a user who has too many."""
        if self.count(user) >= (limit := self._settings.max_tasks_per_user):
            raise LimitExceeded(
                f"You have {limit} tasks working (--max-tasks-per-user). Wait for or cancel one."
            )

    async def wait_or_detach(
        self,
        operation: ActiveOperation[Any],
        waiting: Awaitable[object],
        outlasts_cancel: Callable[[], bool] = lambda: False,
    ) -> None:
        """Await `waiting`. If the operation is unfinished by then, it goes on without its caller.

        If the wait is cancelled, so is the operation, unless `outlasts_cancel` says otherwise.
        """
        try:
            await waiting
        except BaseException:
            if outlasts_cancel():
                await self._detach(operation)
            else:
                operation.cancel()
            raise
        await self._detach(operation)

    def lock(self, key: str) -> asyncio.Lock:
        """Give the lock on which this process's operations with that key take turns, in order."""
        return self._locks.setdefault(key, asyncio.Lock())

    async def drain(self, timeout: float | None) -> None:
        """Wait for the operations that are at work here."""
        if self._working:
            await asyncio.wait(self._working, timeout=timeout)

    async def aclose(self) -> None:
        """Interrupt all work. Requests of other processes first get a moment to finish."""
        self.is_closing = True
        for operation in self._active.values():
            if operation.kind != REQUEST:
                operation.cancel()
        await self.drain(LAST_REPLIES_SECONDS)
        for operation in self._active.values():
            operation.cancel()
        while self._working:
            await self.drain(None)
        await self._helpers.aclose()

    # Rows, which any process can read.

    async def store(self, *operations: ActiveOperation[Any]) -> None:
        """Give each operation a row, unless it has one or has ended."""
        self._begin_storing(operations)
        for storing in {each.storing for each in operations if each.storing}:
            await asyncio.shield(storing)

    def store_if_lasting(self, *operations: ActiveOperation[Any]) -> None:
        """Give a row to each one that is still unfinished a moment from now."""
        loop = asyncio.get_running_loop()
        loop.call_later(LASTING_SECONDS, self._begin_storing, operations, context=Context())

    async def set_running(self, operation: ActiveOperation[Any]) -> None:
        if operation.state == "queued":
            operation.state = "running"
            if await self._has_row(operation):
                await self._db.write(records.change, [operation.id], state="running")

    async def refresh(self, operation: ActiveOperation[Any]) -> None:
        """Read whether another process has just canceled or detached the operation."""
        if await self._has_row(operation):
            stored = await self._db.read(records.find, operation.owner, operation.id)
            operation.detached |= bool(stored and stored.detached)
            operation.is_canceled |= stored is None or stored.state == "canceled"

    async def add(self, operation: Operation, result: str) -> None:
        """Store an operation on which no process works, such as one that follows a run."""
        await self._sweep()
        await self._db.write(records.add, [operation.row(result=result)])

    async def get(self, user: str, operation_id: str, kind: str) -> Operation:
        operation = await self._db.read(records.find, user, operation_id)
        if operation is None or operation.kind != kind:
            raise NotFound("No such task. It may have expired: call the tool again.")
        return await self.up_to_date(operation)

    async def up_to_date(self, operation: Operation) -> Operation:
        """Interrupt a stored operation if it is abandoned, or else add its latest message."""
        if await self.interrupt_abandoned([operation]):
            return await self.reread(operation, "interrupted")
        if not operation.has_ended and (active := self._active.get(operation.id)):
            operation.message = active.message
        return operation

    async def reread(self, operation: Operation, state: State) -> Operation:
        """Read a row that has just ended. One that was not to be kept is given in `state`."""
        ended = await self._db.read(records.find, operation.owner, operation.id)
        return ended or replace(operation, state=state)

    async def watch(self, user: str, operation_id: str, kind: str) -> AsyncIterator[Operation]:
        """Yield the operation at once, when it ends, and at short intervals."""
        async for _ in self._db.changes(records.topic(operation_id), every=POLL_SECONDS):
            yield await self.get(user, operation_id, kind)

    async def end(self, operations: Sequence[Operation], ending: Ending) -> list[Operation]:
        """End the rows of operations, wherever they run. Gives those that had not ended yet."""

        def write(connection: Connection) -> list[Operation]:
            ended = records.end(connection, operations, ending, self._presence.id)
            self._tell_kinds(connection, ended, ending.state)
            return ended

        return await self._db.write(write) if operations else []

    async def cancel(self, *operations: Operation) -> list[Operation]:
        """Cancel stored operations, wherever they run. Gives those that had not ended yet."""
        canceled = await self.end(operations, Ending("canceled"))
        for operation in canceled:
            if (active := self._active.get(operation.id)) and not active.assignee:
                active.cancel()
        return canceled

    async def discard(self, *operations: ActiveOperation[Any]) -> None:
        """Cancel operations of this process that will never be started."""
        await self._finish(operations, lambda: Ending("canceled"), "canceled")

    async def interrupt_abandoned(self, operations: Sequence[Operation]) -> bool:
        """End the rows on which no process works any more. Gives whether there were any."""
        processes = {each.id: each.process for each in operations if not each.has_ended}
        abandoned = await self._presence.abandoned(processes, self._active.__contains__)
        await self.end([each for each in operations if each.id in abandoned], Ending("interrupted"))
        return bool(abandoned)

    # Requests between processes. They pass through the database, so no port is open for them.

    def listen(self) -> None:
        """Take up the requests and cancellations that other processes send from now on."""
        self._listener = self._listener or self._helpers.start(self._listen())

    async def send(self, operation: ActiveOperation[Any], process: str, request: str) -> str:
        """Have another process do the operation's work, and give its result or raise its error.

        Call this inside the operation. If the operation ends here first, the work there stops.
        """
        await self._has_row(operation)
        operation.assignee, operation.request = process, request
        if operation.has_row:
            await self._db.write(records.change, [operation.id], assignee=process, request=request)
        await self.store(operation)
        try:
            ended = await self._db.retrying(self._wait_for_end)(operation, process)
            if operation.keep_seconds:  # It came from another sender, which needs the row too.
                result = await self._db.read(records.result_of, operation.id)
            else:
                result = await self._db.write(records.collect, operation.id)
                operation.has_row = False
        except DatabaseDown as error:
            raise ReplyLost(str(error)) from error
        if ended.state == "failed":
            raise getattr(errors, str(ended.error_type), RunwrightError)(ended.message)
        if ended.state != "completed" or result is None:
            raise CutShort(ended.state)
        return result

    async def _wait_for_end(self, operation: ActiveOperation[Any], process: str) -> Operation:
        # This is longer than it takes to find that a process on another machine is dead.
        deadline = time.monotonic() + 2 * self._settings.process_timeout + 5
        with contextlib.suppress(NotFound):
            async for seen in self.watch(operation.owner, operation.id, operation.kind):
                if seen.has_ended:
                    return seen
                is_late = time.monotonic() > deadline
                if seen.assignee != process or (
                    not is_late and await self._presence.is_alive(process)
                ):
                    continue
                if await self._db.write(records.withdraw, operation.id, process):
                    operation.assignee = None
                    if not is_late:
                        raise NotTaken
                    raise Unavailable(
                        "Another runwright process has to do this, and doesn't answer. "
                        "Resume or end that process, then try again."
                    )
        raise CutShort("canceled")

    async def _listen(self) -> None:
        me = self._presence.id
        async for _ in self._db.changes(records.topic(me)):
            stored = [each for each in self._active.values() if each.has_row]
            with contextlib.suppress(DatabaseDown):
                ours = {each.id: each for each in await self._db.read(records.of_process, me)}
                for operation in stored:
                    if operation.id not in ours and not operation.assignee:
                        operation.cancel()
                for sent in ours.values():
                    if sent.assignee == me and not self.is_closing:
                        await self._take(sent)

    async def _take(self, sent: Operation) -> None:
        fields = sent.row(
            process=self._presence.id, assignee=None, keep_seconds=records.REPLY_KEEP_SECONDS
        )
        # It is active before its row names this process, or a reader would find it abandoned.
        operation = self._active[sent.id] = ActiveOperation[str](**fields, encode=str, has_row=True)
        request = None
        try:
            write = self._db.retrying(self._db.write)
            request = await write(records.take, sent.id, self._presence.id)
        finally:
            if request is None:
                del self._active[sent.id]
        if request is not None:
            self.start(operation, partial(self.kinds[sent.kind].serve, operation, request))

    # The life of an operation in this process.

    async def _run(self, operation: ActiveOperation[T], work: Callable[[], Awaitable[T]]) -> T:
        _current.set(operation)
        operation.on_cancel = operation.task.cancel
        try:
            if operation.is_canceled or self.is_closing:
                raise asyncio.CancelledError
            result = await work()
        except asyncio.CancelledError:
            state: State = "interrupted" if self.is_closing else "canceled"
            await self._finish([operation], partial(Ending, state), state)
            raise
        except Exception as error:
            await self._finish([operation], partial(failure, error), "failed")
            raise
        await self._finish([operation], partial(operation.success, result), "completed")
        return result

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        del self._working[task]
        if not task.cancelled():
            task.exception()  # It has gone to the caller or into the row, so asyncio needn't warn.

    async def _finish(
        self, operations: Sequence[ActiveOperation[Any]], ending: Callable[[], Ending], state: State
    ) -> None:
        """End operations and their rows. If the database is down, the write is retried later."""
        states = {each: each.state for each in operations}
        for operation in operations:
            operation.state = state
        # `Kind.on_change` gets each operation in the state that it had before its end.
        stored = [
            Operation(**each.row(state=states[each]))
            for each in operations
            if await self._has_row(each)
        ]
        outcome = ending() if stored else None

        async def write() -> None:
            if outcome:
                await self.end(stored, outcome)
            for operation in operations:
                self._active.pop(operation.id, None)

        async def keep_trying() -> None:
            async for _ in self._db.changes(records.topic(stored[0].id), every=PROGRESS_SECONDS):
                with contextlib.suppress(DatabaseDown):
                    await write()
                    break

        try:
            await write()
        except DatabaseDown as error:
            for operation in operations:
                operation.message = f"Done, but its result can't be stored yet. {error}"
            self._helpers.start(keep_trying())

    async def _detach(self, operation: ActiveOperation[Any]) -> None:
        """Store the operation and its children, so that any process can follow them.

        If the database is down, they go on without rows.
        """
        if operation.has_ended:
            await asyncio.wait([operation.task])
            return
        family = [operation, *(each for each in self._active.values() if each.parent is operation)]
        stored_before = [each.id for each in family if each.storing or each.has_row]
        for each in family:
            each.detached = True
        with contextlib.suppress(DatabaseDown):
            await self.store(*family)
            if stored_before:
                await self._db.write(records.change, stored_before, detached=True)

    def _begin_storing(self, operations: Sequence[ActiveOperation[Any]]) -> None:
        new = [each for each in operations if not (each.has_ended or each.storing or each.has_row)]
        if new and not self.is_closing:
            storing = self._helpers.start(self._insert(new))
            for operation in new:
                operation.storing = storing

    async def _insert(self, new: Sequence[ActiveOperation[Any]]) -> None:
        def write(connection: Connection) -> None:
            records.add(connection, rows)
            self._tell_kinds(connection, new, None)

        try:
            await self._presence.announce()
            await self._sweep()
            rows = [each.unfinished_row() for each in new]
            await self._db.write(write)
        finally:
            for operation in new:
                operation.storing = None
        self.listen()
        for operation in new:
            operation.has_row = True
            if operation.progress:
                self._helpers.start(self._share_progress(operation, operation.progress))

    async def _has_row(self, operation: ActiveOperation[Any]) -> bool:
        if operation.storing:
            await asyncio.wait([operation.storing])
        return operation.has_row

    async def _share_progress(
        self, operation: ActiveOperation[Any], progress: Callable[[], str]
    ) -> None:
        shared = None
        while not operation.has_ended:
            if (latest := {"message": operation.message, "result": progress()}) != shared:
                with contextlib.suppress(DatabaseDown):
                    await self._db.write(records.change, [operation.id], **latest)
                    shared = latest
            await asyncio.sleep(PROGRESS_SECONDS)

    async def _sweep(self) -> None:
        """End the abandoned operations that nobody has read."""
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + SWEEP_SECONDS
            is_old = table.c.created_at < now() - timedelta(seconds=self._settings.task_ttl)
            await self.interrupt_abandoned(await self._db.read(records.unfinished, is_old))

    def _tell_kinds(
        self, connection: Connection, changed: Sequence[Operation], state: State | None
    ) -> None:
        for name in {each.kind for each in changed}:
            if (kind := self.kinds.get(name)) and kind.on_change:
                kind.on_change(connection, [each for each in changed if each.kind == name], state)
