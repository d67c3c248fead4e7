"""Starts, follows and ends tasks.

The stored row is the truth, so any server answers for any task. Nobody watches a run or a dead
process on a task's behalf: whoever reads a working task brings it up to date.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import timedelta

from pydantic import RootModel

from runwright.app import App
from runwright.errors import LimitExceeded, NotFound, Unavailable
from runwright.server.calls import cancel_and_wait
from runwright.server.results import WireResult, refusal, refusal_message, tool_result
from runwright.server.tasks import records
from runwright.server.tasks.records import State, Task
from runwright.server.toolset import Call
from runwright.store.schema import now

POLL_SECONDS = 0.5
CANCELLED = "The task was cancelled."
INTERRUPTED = (
    "The task was interrupted: its server stopped before it finished. "
    "Part of its work may have been done. Check, then call the tool again."
)


@dataclass
class _Local:
    """A task whose work is done in this process."""

    owner: str
    work: asyncio.Task[WireResult]
    message: str | None = None
    keeper: asyncio.Task[None] | None = None


class Tasks:
    def __init__(self, app: App) -> None:
        self._app = app
        self._local: dict[str, _Local] = {}

    @property
    def working_here(self) -> int:
        return len(self._local)

    async def start(
        self,
        call: Call,
        work: Callable[[], Awaitable[WireResult]],
        keep_seconds: float,
        *,
        answer_within: float = 0,
    ) -> Task | WireResult:
        """Work that is done within `answer_within` seconds needs no task, and gets none."""
        limit = self._app.settings.max_tasks_per_user
        if sum(local.owner == call.user for local in self._local.values()) >= limit:
            raise LimitExceeded(
                f"You have {limit} tasks working (--max-tasks-per-user). Wait for or cancel one."
            )
        may_begin = asyncio.Event()

        async def begin() -> WireResult:
            await may_begin.wait()
            return await work()

        task = Task(call.user, keep_seconds)
        local = self._local[task.id] = _Local(call.user, asyncio.create_task(begin()))
        call.progress = lambda message: setattr(local, "message", message)
        try:
            if answer_within:
                may_begin.set()
                if (await asyncio.wait([local.work], timeout=answer_within))[0]:
                    return local.work.result()
            task = replace(task, process=await self._app.presence.announce())
            await self._add(task)
            may_begin.set()
            local.keeper = asyncio.create_task(self._keep(task, local))
            return task
        finally:
            if local.keeper is None:
                del self._local[task.id]
                await cancel_and_wait(local.work)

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
        while (task := await self.get(user, task_id)).state == "working":
            if (local := self._local.get(task_id)) and local.keeper:
                await asyncio.wait([local.keeper], timeout=POLL_SECONDS)
            else:
                await asyncio.sleep(POLL_SECONDS)
        return task

    async def result(self, task: Task) -> WireResult:
        """Of a task that has ended."""
        stored = await self._app.db.read(records.result_of, task)
        return stored or refusal(task.message or "The task has expired.")

    async def cancel(self, user: str, task_id: str) -> tuple[Task, bool]:
        """Also tells whether this is what ended it."""
        task = await self.get(user, task_id)
        # The task ends first, or a reader could take its canceled run for its result.
        ended_now = await self._app.db.write(records.end, task, "cancelled", CANCELLED)
        if (local := self._local.get(task_id)) and not local.work.cancelling():
            local.work.cancel()
        if task.run_id:
            with contextlib.suppress(NotFound):  # It was pruned.
                await self._app.runs.cancel(user, task.run_id)
        return (await self._reread(task, "cancelled", CANCELLED) if ended_now else task), ended_now

    async def drain(self, timeout: float) -> None:
        """Wait for the tasks that are working in this process."""
        if keepers := self._keepers():
            await asyncio.wait(keepers, timeout=timeout)

    async def aclose(self) -> None:
        await asyncio.gather(*map(cancel_and_wait, self._keepers()))

    def _keepers(self) -> list[asyncio.Task[None]]:
        return [local.keeper for local in self._local.values() if local.keeper]

    async def _add(self, task: Task, result: WireResult | None = None) -> None:
        # A task that nobody reads would otherwise never end, and so never expire.
        long_ago = now() - timedelta(seconds=self._app.settings.task_ttl)
        for forgotten in await self._app.db.read(records.working_since, long_ago):
            await self._up_to_date(forgotten)
        await self._app.db.write(records.add, task, result)

    async def _keep(self, task: Task, local: _Local) -> None:
        """Share the work's progress, heed a cancellation by another server, store the result."""
        try:
            while not (await asyncio.wait([local.work], timeout=POLL_SECONDS))[0]:
                with contextlib.suppress(Unavailable):
                    if not await self._share(task, local.message):
                        return
            while not local.work.cancelled():
                result = local.work.result()
                try:
                    await self._end(task, "completed", refusal_message(result), result)
                    return
                except Unavailable as error:
                    local.message = f"Done, but its result can't be stored yet. {error}"
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            # After a shutdown the row stays working, until a reader finds this process gone.
            await cancel_and_wait(local.work)
            del self._local[task.id]

    async def _share(self, task: Task, message: str | None) -> bool:
        """Whether the task is still wanted."""
        try:
            stored = await self._app.db.read(records.find, task.owner, task.id)
        except NotFound:
            return False
        if stored.state == "working" and stored.message != message:
            await self._app.db.write(records.note, task, message)
        return stored.state == "working"

    async def _up_to_date(self, task: Task) -> Task:
        if task.state != "working":
            return task
        if local := self._local.get(task.id):
            return replace(task, message=local.message)
        if task.run_id:
            return await self._follow_run(task, task.run_id)
        presence = self._app.presence
        if task.process in (None, presence.id) or await presence.dead_among([str(task.process)]):
            return await self._end(task, "interrupted", INTERRUPTED)
        return task

    async def _follow_run(self, task: Task, run_id: str) -> Task:
        try:
            run = await self._app.runs.status(task.owner, run_id)
            if run.status in ("queued", "running"):
                return replace(task, message=f"Run {run_id} is {run.status}.")
            outcome = await self._app.runs.result(task.owner, run_id)
        except NotFound as pruned:
            return await self._end(task, "completed", str(pruned), refusal(str(pruned)))
        started = (await self.result(task)).get("structuredContent", {})
        whole = RootModel[object](started | outcome.model_dump(mode="json", by_alias=True))
        return await self._end(task, "completed", None, tool_result(whole))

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
