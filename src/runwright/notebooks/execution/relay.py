"""Carries jobs to the process that holds a notebook, and answers back, through the database.

So there is no second network door to guard. Only a process that has held a notebook looks for
jobs, and it looks less often while none come.
"""

import asyncio
import contextlib
import contextvars
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import Connection, Executable, Row, bindparam, delete, insert, select, update

from runwright import errors
from runwright.notebooks.execution.jobs import Answer, Job
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.store.schema import now
from runwright.store.tables.notebooks import requests

SHORTEST_PAUSE = 0.005
LONGEST_PAUSE = 0.25
PAUSE_PER_QUIET_SECOND = 0.1
LIVENESS_SECONDS = 0.25
KEPT_FOR = timedelta(days=1)

_TO_ACT_ON = (
    select(requests.c.id, requests.c.owner, requests.c.job, requests.c.stopped)
    .where(requests.c.holder == bindparam("holder"), ~requests.c.taken | requests.c.stopped)
    .order_by(requests.c.created_at)
)

log = logging.getLogger(__name__)


class HolderEnded(Exception):
    def __init__(self, *, had_started: bool) -> None:
        self.had_started = had_started


class Relay:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        presence: Presence,
        perform: Callable[[str, Job], Awaitable[Answer]],
    ) -> None:
        self._db = db
        self._presence = presence
        self._perform = perform
        # Longer than it takes to find that a process on another machine is dead.
        self._patience = 2 * settings.process_timeout + 5
        self._kept_for = KEPT_FOR + timedelta(seconds=settings.max_cell_timeout)
        self._listener: asyncio.Task[None] | None = None
        self._serving: dict[str, asyncio.Task[None]] = {}

    async def ask(self, holder: str, user: str, job: Job) -> Answer:
        """Have `holder` do a job. Cancelling this cancels the job there."""
        request_id = uuid.uuid4().hex
        this = requests.c.id == request_id
        entry = {"id": request_id, "owner": user, "holder": holder, "job": job.model_dump_json()}
        answer = None
        try:
            await self._write(
                insert(requests).values(**entry, taken=False, stopped=False, created_at=now())
            )
            answer = await self._wait_for_answer(request_id, holder)
        finally:
            # The holder deletes a job that it finds stopped, once it has cancelled it.
            with contextlib.suppress(errors.Unavailable):
                stop = update(requests).where(this).values(stopped=True)
                await self._write(delete(requests).where(this) if answer else stop)
        if answer.error_class:
            raise getattr(errors, answer.error_class, errors.RunwrightError)(answer.error)
        return answer

    def listen(self) -> None:
        if self._listener is None:
            # The listener outlives the call that starts it, so it takes none of its context.
            self._listener = asyncio.create_task(self._listen(), context=contextvars.Context())

    async def stop_listening(self) -> None:
        if self._listener:
            self._listener.cancel()
            await asyncio.wait([self._listener])

    async def drain(self, seconds: float) -> None:
        """Give the jobs in hand a moment to answer, and cancel the rest."""
        if serving := list(self._serving.values()):
            await asyncio.wait(serving, timeout=seconds)
            for task in serving:
                task.cancel()
            await asyncio.wait(serving)

    async def _wait_for_answer(self, request_id: str, holder: str) -> Answer:
        query = select(requests.c.taken, requests.c.answer).where(requests.c.id == request_id)
        started = checked = time.monotonic()
        is_dead = False
        while True:
            await asyncio.sleep(_pause(started))
            row = await self._db.read(lambda connection: connection.execute(query).one())
            if row.answer:
                return Answer.model_validate_json(row.answer)
            if is_dead:
                raise HolderEnded(had_started=row.taken)
            if not row.taken and time.monotonic() - started > self._patience:
                raise errors.Unavailable(
                    "Another runwright process holds this notebook and doesn't answer. "
                    "Resume or end that process, then try again."
                )
            if time.monotonic() - checked > LIVENESS_SECONDS:
                is_dead = bool(await self._presence.dead_among([holder]))
                checked = time.monotonic()

    async def _listen(self) -> None:
        last_job = time.monotonic() - LONGEST_PAUSE / PAUSE_PER_QUIET_SECOND
        while True:
            await asyncio.sleep(_pause(last_job))
            with contextlib.suppress(errors.Unavailable):
                for request in await self._db.read(self._to_act_on):
                    last_job = time.monotonic()
                    await self._act_on(request)

    def _to_act_on(self, connection: Connection) -> Sequence[Row[*tuple[Any, ...]]]:
        return connection.execute(_TO_ACT_ON, {"holder": self._presence.id}).all()

    async def _act_on(self, request: Row[*tuple[Any, ...]]) -> None:
        this = requests.c.id == request.id
        if request.stopped:
            if task := self._serving.get(request.id):
                task.cancel()
            await self._write(delete(requests).where(this))
        else:
            await self._write(update(requests).where(this).values(taken=True))
            task = self._serving[request.id] = asyncio.create_task(self._serve(request))
            task.add_done_callback(lambda _: self._serving.pop(request.id))

    async def _serve(self, request: Row[*tuple[Any, ...]]) -> None:
        try:
            answer = await self._perform(request.owner, Job.model_validate_json(request.job))
        except errors.RunwrightError as error:
            answer = Answer(error_class=type(error).__name__, error=str(error))
        except Exception:
            log.exception("A job from another process failed", extra={"user": request.owner})
            cause = "The process that holds this notebook failed at this. See its log."
            answer = Answer(error_class=errors.RunwrightError.__name__, error=cause)
        reply = update(requests).where(requests.c.id == request.id)
        reply = reply.values(answer=answer.model_dump_json(exclude_defaults=True))
        left_by_the_dead = delete(requests).where(requests.c.created_at < now() - self._kept_for)
        # The asker waits for as long as this process lives.
        while True:
            with contextlib.suppress(errors.Unavailable):
                await self._write(reply, left_by_the_dead)
                return
            await asyncio.sleep(LONGEST_PAUSE)

    async def _write(self, *statements: Executable) -> None:
        await self._db.write(lambda connection: list(map(connection.execute, statements)))


def _pause(since: float) -> float:
    wanted = (time.monotonic() - since) * PAUSE_PER_QUIET_SECOND
    return min(max(wanted, SHORTEST_PAUSE), LONGEST_PAUSE)
