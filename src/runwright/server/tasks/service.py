"""Starts, follows and ends tasks.

The stored row is the truth, so any server answers for any task. Nobody watches a run or a dead
process on a task's behalf: whoever reads a working task brings it up to date.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

from pydantic import RootModel

from runwright.app import App
from runwright.clock import now
from runwright.errors import DatabaseDown, NotFound, RunwrightError
from runwright.runs.records import UNFINISHED
from runwright.server.approvals.waiting import wait_for_work
from runwright.server.calls import cancel_and_wait
from runwright.server.results import WireResult, explain, refusal, refusal_message, tool_result
from runwright.server.tasks import records
from runwright.server.tasks.records import Json, State, Task
from runwright.server.toolset import Call
from runwright.work import Work

T = TypeVar("T")

SHARE_SECONDS = 0.5
CANCELLED = "The task was cancelled."
INTERRUPTED = (
    "The task was interrupted: its server stopped before it finished. "
    "Part of its work may have been done. Check, then call the tool again."
)


class Tasks:
    def __init__(self, app: App) -> None:
        self._app = app
        self._background = app.background

    @property
    def working_here(self) -> int:
        return self._background.count

    async def start(
        self,
        call: Call,
        work: Callable[[], Awaitable[T]],
        keep_seconds: float,
        *,
        answer_within: float = 0,
        to_wire: Callable[[Any], WireResult] = dict,
        so_far: Callable[[str], Json] = lambda _task_id: {},
        behind: Sequence[str] | None = None,
    ) -> Task | T:
        """Work that is done within `answer_within` seconds needs no task, and gets none.

        `so_far` gives what `progress` will, on any server. With `behind`, those seconds end early
        if the work waits for a person, or work in those scopes does.
        """
        task, is_stored = Task(call.user, keep_seconds), asyncio.Event()
        result: asyncio.Future[T] = asyncio.Future()

        async def work_and_store() -> None:
            if not answer_within:
                await is_stored.wait()
            sharing = asyncio.create_task(self._share(task, is_stored, so_far))
            try:
                with Work(task.scope).entered():
                    result.set_result(await work())
            except Exception as error:
                result.set_exception(error)
            finally:
                sharing.cancel()
                result.cancel()
            await is_stored.wait()
            await self._store_result(task, _ending(result, to_wire))

        def note(message: str) -> None:
            self._background.messages[task.id] = message
            tell_caller(message)

        # After a shutdown the row stays working, until a reader finds this process gone.
        working = self._background.start(call.user, work_and_store(), task.id)
        tell_caller, call.progress = call.progress, note

        async def store() -> Task:
            stored = replace(task, process=await self._app.presence.announce())
            await self._add(stored, so_far(task.id))
            is_stored.set()
            return stored

        try:
            if behind is None:
                await asyncio.wait([result], timeout=answer_within)
            else:
                await wait_for_work(call, result, answer_within, [task.scope, *behind])
            return result.result() if result.done() else await store()
        except asyncio.CancelledError:
            if call.is_overdue:
                with contextlib.suppress(RunwrightError):
                    await store()
            raise
        except DatabaseDown:
            if not answer_within:
                raise
            return await asyncio.shield(result)  # It has begun, so it can't be refused.
        finally:
            if not is_stored.is_set():
                await cancel_and_wait(working)

    async def follow(self, user: str, started: WireResult, keep_seconds: float) -> Task:
        """A task that lasts as long as the run in a tool's result. A refusal ends it at once."""
        if started["isError"]:
            task = Task(user, keep_seconds, state="completed", message=refusal_message(started))
            task = replace(task, expires_at=task.created_at + task.lifetime)
        else:
            task = Task(user, keep_seconds, run_id=started["structuredContent"]["run_id"])
        await self._add(task, started)
        return task

    async def get(self, user: str, task_id: str) -> Task:
        return await self._up_to_date(await self._app.db.read(records.find, user, task_id))

    async def newest(self, user: str, before: str | None, limit: int) -> list[Task]:
        found = await self._app.db.read(records.newest, user, before, limit)
        return [await self._up_to_date(task) for task in found]

    async def wait(self, user: str, task_id: str) -> Task:
        # A run's end and a process's death are found by reading.
        async for _ in self._app.db.changes(records.topic(task_id), every=SHARE_SECONDS):
            if (task := await self.get(user, task_id)).state != "working":
                break
        return task

    async def result(self, task: Task) -> WireResult:
        """Of a task that has ended."""
        stored = await self.progress(task) if task.state == "completed" else None
        return stored or refusal(task.message or "The task has expired.")

    async def progress(self, task: Task) -> Json:
        """What the task has so far, or had when it was cut short."""
        return await self._app.db.read(records.result_of, task) or {}

    async def cancel(self, user: str, task_id: str) -> tuple[Task, bool]:
        """Also tells whether this is what ended it."""
        task = await self.get(user, task_id)
        # The task ends first, or a reader could take its canceled run for its result.
        ended_now = await self._app.db.write(records.end, task, "cancelled", CANCELLED)
        self._background.cancel(task_id)
        if task.run_id:
            with contextlib.suppress(NotFound):  # It was pruned.
                await self._app.runs.cancel(user, task.run_id)
        return (await self._reread(task, "cancelled", CANCELLED) if ended_now else task), ended_now

    async def _add(self, task: Task, result: WireResult | None = None) -> None:
        # A task that nobody reads would otherwise never end, and so never expire.
        long_ago = now() - timedelta(seconds=self._app.settings.task_ttl)
        for forgotten in await self._app.db.read(records.working_since, long_ago):
            await self._up_to_date(forgotten)
        await self._app.db.write(records.add, task, result)

    async def _share(
        self, task: Task, is_stored: asyncio.Event, so_far: Callable[[str], Json]
    ) -> None:
        """Store the work's progress, and heed a cancellation by another server."""
        await is_stored.wait()
        shared = None
        async for _ in self._app.db.changes(records.topic(task.id), every=SHARE_SECONDS):
            latest = (self._background.messages.get(task.id), so_far(task.id))
            with contextlib.suppress(DatabaseDown):
                if not await self._app.db.read(records.is_working, task):
                    self._background.cancel(task.id)
                elif latest != shared:
                    await self._app.db.write(records.note, task, *latest)
                    shared = latest

    async def _store_result(self, task: Task, result: WireResult) -> None:
        async for _ in self._app.db.changes(records.topic(task.id), every=SHARE_SECONDS):
            try:
                await self._end(task, "completed", refusal_message(result), result)
                break
            except DatabaseDown as error:
                message = f"Done, but its result can't be stored yet. {error}"
                self._background.messages[task.id] = message

    async def _up_to_date(self, task: Task) -> Task:
        if task.state != "working":
            return task
        if task.id in self._background:
            return replace(task, message=self._background.messages.get(task.id))
        if task.run_id:
            return await self._follow_run(task, task.run_id)
        presence = self._app.presence
        if task.process in (None, presence.id) or await presence.dead_among([str(task.process)]):
            return await self._end(task, "interrupted", INTERRUPTED)
        return task

    async def _follow_run(self, task: Task, run_id: str) -> Task:
        try:
            run = await self._app.runs.status(task.owner, run_id)
            if run.status in UNFINISHED:
                message = f"Run {run_id} is {run.status}. {run.waiting_for or ''}"
                return replace(task, message=message.strip())
            outcome = await self._app.runs.result(task.owner, run_id)
        except NotFound as pruned:
            return await self._end(task, "completed", str(pruned), refusal(str(pruned)))
        started = (await self.progress(task)).get("structuredContent", {})
        whole = RootModel[object](started | outcome.model_dump(mode="json", by_alias=True))
        return await self._end(
            task, "completed", None, tool_result(whole, [], self._app.settings.result_limit)
        )

    async def _end(
        self, task: Task, state: State, message: str | None, result: WireResult | None = None
    ) -> Task:
        await self._app.db.write(records.end, task, state, message, result)
        return await self._reread(task, state, message)

    async def _reread(self, task: Task, state: State, message: str | None) -> Task:
        try:
            return await self._app.db.read(records.find, task.owner, task.id)
        except NotFound:  # It was to be kept for no time at all.
            return replace(task, state=state, message=message)


def _ending(result: asyncio.Future[T], to_wire: Callable[[T], WireResult]) -> WireResult:
    try:
        return to_wire(result.result())
    except Exception as error:
        return refusal(explain(error))
