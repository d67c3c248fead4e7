"""Carries requests to the process that holds a notebook, and replies back, through the database.

So there is no second network port to guard. Only a process that has held a notebook listens.
"""

import asyncio
import contextlib
import contextvars
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from datetime import timedelta

from sqlalchemy import Connection, Executable, delete, insert, select, update

from runwright import errors
from runwright.clock import now
from runwright.notebooks.execution.requests import KernelReply, KernelRequest
from runwright.notebooks.ordering import AnyRow
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.store.notifications import notify
from runwright.store.presence import Presence
from runwright.store.tables.notebooks import requests

LIVENESS_SECONDS = 0.25
KEPT_FOR = timedelta(days=1)

log = logging.getLogger(__name__)


class HolderEnded(Exception):
    def __init__(self, *, had_started: bool) -> None:
        self.had_started = had_started


class ReplyLost(errors.DatabaseDown):
    """The database went down after the request was sent, so the holder may have acted on it."""


class Relay:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        presence: Presence,
        perform: Callable[[str, KernelRequest], Awaitable[KernelReply]],
    ) -> None:
        self._db = db
        self._presence = presence
        self._perform = perform
        # Longer than it takes to find that a process on another machine is dead.
        self._pickup_timeout = 2 * settings.process_timeout + 5
        self._kept_for = KEPT_FOR + timedelta(seconds=settings.max_cell_timeout)
        self._listener: asyncio.Task[None] | None = None
        self._serving: dict[str, asyncio.Task[None]] = {}

    async def ask(self, holder: str, user: str, request: KernelRequest) -> KernelReply:
        """Have `holder` do something. Cancelling this cancels the work there."""
        request_id = uuid.uuid4().hex
        this = requests.c.id == request_id
        entry = insert(requests).values(
            id=request_id, owner=user, holder=holder, job=request.model_dump_json()
        )
        reply = None
        try:
            entry = entry.values(taken=False, stopped=False, created_at=now())
            await self._db.write(_change, entry, wake=holder)
            try:
                reply = await self._db.retrying(self._wait_for_reply)(request_id, holder)
            except errors.DatabaseDown as error:
                raise ReplyLost(str(error)) from error
        finally:
            # The holder deletes a request that it finds stopped, once it has cancelled it.
            with contextlib.suppress(errors.DatabaseDown):
                if reply:
                    await self._db.write(_change, delete(requests).where(this))
                else:
                    stop = update(requests).where(this).values(stopped=True)
                    await self._db.write(_change, stop, wake=holder)
        if reply.error_class:
            raise getattr(errors, reply.error_class, errors.RunwrightError)(reply.error)
        return reply

    def listen(self) -> None:
        if self._listener is None:
            # The listener outlives the call that starts it, so it takes none of its context.
            self._listener = asyncio.create_task(self._listen(), context=contextvars.Context())

    async def stop_listening(self) -> None:
        if self._listener:
            self._listener.cancel()
            await asyncio.wait([self._listener])

    async def drain(self, seconds: float) -> None:
        """Give the requests in progress a moment to reply, and cancel the rest."""
        if serving := list(self._serving.values()):
            await asyncio.wait(serving, timeout=seconds)
            for task in serving:
                task.cancel()
            await asyncio.wait(serving)

    async def _wait_for_reply(self, request_id: str, holder: str) -> KernelReply:
        deadline = time.monotonic() + self._pickup_timeout
        withdraw = delete(requests).where(requests.c.id == request_id, ~requests.c.taken)
        is_dead = False
        async for _ in self._db.changes(_topic(request_id), every=LIVENESS_SECONDS):
            is_taken, reply = await self._db.read(_read_reply, request_id)
            if reply:
                return reply
            if is_dead:  # It was found dead before that read, so no reply can come.
                raise HolderEnded(had_started=is_taken)
            is_late = not is_taken and time.monotonic() > deadline
            if is_late and await self._db.write(_change, withdraw):
                break
            is_dead = bool(await self._presence.dead_among([holder]))
        raise errors.Unavailable(
            "Another runwright process holds this notebook and doesn't answer. "
            "Resume or end that process, then try again."
        )

    async def _listen(self) -> None:
        new_or_stopped = (
            select(*requests.c["id", "owner", "job", "stopped"])
            .where(requests.c.holder == self._presence.id, ~requests.c.taken | requests.c.stopped)
            .order_by(requests.c.created_at)
        )
        async for _ in self._db.changes(_topic(self._presence.id)):
            with contextlib.suppress(errors.DatabaseDown):
                for row in await self._db.read(lambda db: db.execute(new_or_stopped).all()):
                    await self._act_on(row)

    async def _act_on(self, row: AnyRow) -> None:
        this = requests.c.id == row.id
        take = update(requests).where(this, ~requests.c.stopped).values(taken=True)
        if row.stopped:
            if task := self._serving.get(row.id):
                task.cancel()
            await self._db.write(_change, delete(requests).where(this))
        elif await self._db.retrying(self._db.write)(_change, take):
            task = self._serving[row.id] = asyncio.create_task(self._serve(row))
            task.add_done_callback(lambda _: self._serving.pop(row.id))

    async def _serve(self, row: AnyRow) -> None:
        try:
            reply = await self._perform(row.owner, KernelRequest.model_validate_json(row.job))
        except errors.RunwrightError as error:
            reply = KernelReply(error_class=type(error).__name__, error=str(error))
        except Exception:
            log.exception("A request from another process failed", extra={"user": row.owner})
            cause = "The process that holds this notebook failed at this. See its log."
            reply = KernelReply(error_class=errors.RunwrightError.__name__, error=cause)
        # The asker waits for as long as this process lives.
        async for _ in self._db.changes(_topic(row.id), every=LIVENESS_SECONDS):
            with contextlib.suppress(errors.DatabaseDown):
                await self._db.write(self._store_reply, row.id, reply)
                break

    def _store_reply(self, connection: Connection, request_id: str, reply: KernelReply) -> None:
        abandoned = requests.c.created_at < now() - self._kept_for
        connection.execute(delete(requests).where(abandoned))
        answer = update(requests).where(requests.c.id == request_id)
        text = reply.model_dump_json(exclude_defaults=True)
        _change(connection, answer.values(answer=text), wake=request_id)


def _topic(process_or_request: str) -> str:
    return f"relay:{process_or_request}"


def _change(connection: Connection, statement: Executable, wake: str | None = None) -> bool:
    if wake:
        notify(connection, _topic(wake))
    return connection.execute(statement).rowcount > 0


def _read_reply(connection: Connection, request_id: str) -> tuple[bool, KernelReply | None]:
    wanted = select(*requests.c["taken", "answer"]).where(requests.c.id == request_id)
    row = connection.execute(wanted).one()
    return row.taken, KernelReply.model_validate_json(row.answer) if row.answer else None
