"""MCP tasks. A task is a client's view of a stored operation of the kind `call`.

The operation is a tool call that some server is running, or it follows a run. Nothing watches such
a run in the background: each read of the task brings it up to date.

Toolsets import this module as a server starts, so what needs SQLAlchemy is imported on first use.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from pydantic import RootModel

from runwright.clock import now
from runwright.errors import InvalidInput, NotFound
from runwright.operations.states import UNFINISHED
from runwright.server.results import WireResult, refusal, refusal_message, tool_result
from runwright.server.toolset import Call

if TYPE_CHECKING:
    from runwright.operations.active import ActiveOperation
    from runwright.operations.records import Operation

CALL = "call"
FOLLOWED = "followed"
"""The key in a task's progress for the scopes of the earlier work that it follows."""
ID = re.compile(r"[0-9a-f]{38}")
CUT_SHORT = {
    "canceled": "The task was cancelled.",
    "interrupted": "The task was interrupted: its server stopped before it finished. "
    "Part of its work may have been done. Check, then call the tool again.",
}


def scope_of(task: Operation) -> str:
    """Name the scope of the approvals that the task's work asks for."""
    return f"run:{task.subject}" if task.subject else f"task:{task.id}"


async def scopes_of(call: Call, task: Operation) -> list[str]:
    """Name the scopes of all the approvals that an unfinished task may wait for."""
    return [scope_of(task), *(await stored(call, task)).get(FOLLOWED, ())]


def message_of(task: Operation) -> str | None:
    """Give the progress of a task that is at work, or what went wrong with one that has ended."""
    return CUT_SHORT.get(task.state, task.message)


def create(
    call: Call, keep_seconds: float, to_wire: Callable[[Any], WireResult]
) -> ActiveOperation[Any]:
    """Make the operation for a call's work. The call's progress becomes its message."""
    call.check_limit()
    task = call.app.operations.create(
        call.user,
        CALL,
        keep_seconds=keep_seconds,
        encode=lambda result: _encoded(to_wire(result)),
        progress=lambda: json.dumps({FOLLOWED: call.followed}),
    )
    tell_caller = call.progress

    def note(message: str) -> None:
        task.message = message
        tell_caller(message)

    call.progress = note
    return task


async def create_for_run(call: Call, started: WireResult, keep_seconds: float) -> Operation:
    """Store a task that lasts as long as the run in a tool's result. A refusal ends it at once."""
    from runwright.operations import records
    from runwright.store.tables.operations import operations as table

    task = records.Operation(owner=call.user, kind=CALL, keep_seconds=keep_seconds)
    if started["isError"]:
        task.state, task.message = "failed", refusal_message(started)
        task.expires_at = task.created_at + timedelta(seconds=keep_seconds)
    else:
        task.subject = started["structuredContent"]["run_id"]
    # A task that nobody reads would otherwise never end, and so never expire.
    is_old = table.c.created_at < now() - timedelta(seconds=call.app.settings.task_ttl)
    for forgotten in await call.app.db.read(records.unfinished, is_old, table.c.kind == CALL):
        await _synced_with_run(call, forgotten)
    await call.app.operations.add(task, _encoded(started))
    return task


async def get(call: Call, task_id: str) -> Operation:
    return await _synced_with_run(call, await call.app.operations.get(call.user, task_id, CALL))


async def newest(call: Call, before: str | None, limit: int) -> list[Operation]:
    from runwright.operations import records

    if before and not ID.fullmatch(before):
        raise InvalidInput("That is no cursor. Give a page's nextCursor, or none.")
    page = await call.app.db.read(records.newest, call.user, CALL, before, limit)
    return [
        await _synced_with_run(call, await call.app.operations.up_to_date(task)) for task in page
    ]


async def wait(call: Call, task_id: str) -> Operation:
    async for operation in call.app.operations.watch(call.user, task_id, CALL):
        if (task := await _synced_with_run(call, operation)).has_ended:
            break
    return task


async def cancel(call: Call, task_id: str) -> tuple[Operation, bool]:
    """Cancel a task and its run. Also gives whether this call is what ended the task."""
    task = await get(call, task_id)
    # The task ends first, or a reader could take its canceled run for its result.
    ended_now = bool(await call.app.operations.cancel(task))
    if task.subject:
        with contextlib.suppress(NotFound):  # The run was pruned.
            await call.app.runs.cancel(call.user, task.subject)
    return await call.app.operations.reread(task, "canceled"), ended_now


async def result(call: Call, task: Operation) -> WireResult:
    """Give the result of a task that has ended."""
    answer = await stored(call, task) if task.state == "completed" else None
    return answer or refusal(message_of(task) or "The task has expired.")


async def stored(call: Call, task: Operation) -> dict[str, Any]:
    """Read a task's result, or else the progress that it stored last."""
    from runwright.operations import records

    text = await call.app.db.read(records.result_of, task.id)
    return dict(json.loads(text or "{}"))


async def _synced_with_run(call: Call, task: Operation) -> Operation:
    """Bring a task that follows a run up to date."""
    from runwright.operations.records import Ending

    if task.has_ended or not (run_id := task.subject):
        return task
    try:
        run = await call.app.runs.status(task.owner, run_id)
        if run.status in UNFINISHED:
            message = f"Run {run_id} is {run.status}. {run.waiting_for or ''}"
            return replace(task, message=message.strip())
        outcome = await call.app.runs.result(task.owner, run_id)
        started = (await stored(call, task)).get("structuredContent", {})
        whole = RootModel[object](started | outcome.model_dump(mode="json", by_alias=True))
        answer = tool_result(whole, [], call.app.settings.result_limit)
        ending = Ending("completed", _encoded(answer))
    except NotFound as pruned:
        ending = Ending("failed", message=str(pruned))
    await call.app.operations.end([task], ending)
    return await call.app.operations.reread(task, ending.state)


def _encoded(answer: WireResult) -> str:
    return json.dumps(answer, ensure_ascii=False)
