"""`wait`: a call answers in time with what it has, its work goes on, and it is followed later."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, RootModel

from runwright.concurrency import alongside
from runwright.errors import InvalidInput, RunwrightError
from runwright.operations.records import Operation
from runwright.operations.service import ActiveOperation
from runwright.server import tasks
from runwright.server.approvals.waiting import Scopes, report, wait_for_work
from runwright.server.results import json_text, tool_result
from runwright.server.toolset import Arguments, Call, Image
from runwright.work import Work

Result = TypeVar("Result", bound=BaseModel)
State = Literal["running", "waiting", "finished"]
Wait = Annotated[
    float | None, Field(ge=0, description="Answer within these seconds, and keep running")
]
# Long enough for a bad call to be refused, which is clearer than to find that out later.
SHORTEST_WAIT = 0.25
FOLLOW_WITH = "code_result and a wait"


def seconds_to_wait(call: Call, wait: float | None) -> float | None:
    """How long a call that starts work waits for it. None waits for the end, as a task does."""
    if wait is None and call.is_task:
        return None
    return max(call.app.settings.max_wait if wait is None else wait, SHORTEST_WAIT)


async def wait_or_go_on(
    call: Call, operation: ActiveOperation[Any], seconds: float, scopes: Scopes
) -> None:
    """Wait for an operation that this call has started, and let it go on if it lasts longer.

    The wait also ends when work in those scopes needs a person.
    """
    waiting = wait_for_work(call, operation.task, seconds, scopes)
    await call.app.operations.wait_or_detach(operation, waiting, lambda: call.is_overdue)


async def follow(
    call: Call,
    until_ended: Callable[[], Coroutine[Any, Any, Any]],
    wait: float | None,
    scopes: Scopes,
    stop: Callable[[], Awaitable[object]] | None = None,
) -> None:
    """Wait for work that an earlier call has started, as long as `wait_or_go_on` would.

    A `wait` lasts through approvals that the agent has been told of. With none, any approval
    ends the wait, and so does `max_wait`.

    A client repeats the starting call after a dialog. Cancelling that repeat calls `stop`, since
    cancelling the first call would have stopped the work too.
    """
    seconds = call.app.settings.max_wait if wait is None else wait
    if not (seconds or call.dialog):
        return
    try:
        async with alongside(until_ended()) as ending:
            await wait_for_work(call, ending, seconds, scopes, is_follow_up=wait is not None)
            if ending.done():
                ending.result()
    except asyncio.CancelledError:
        if stop and call.resumed is not None and not call.is_overdue:
            await stop()
        raise


async def answer_in_time(
    call: Call,
    wait: float | None,
    work: Callable[[], Awaitable[Result]],
    so_far: Callable[[str], Result],
    behind: Sequence[str] = (),
) -> Result:
    """Give the work's result, or else `so_far` of the id by which `code_result` follows it.

    It also answers once the work waits for a person, or work in the scopes that it is `behind`.
    """
    if (seconds := seconds_to_wait(call, wait)) is None:
        return await work()
    if call.resumed is not None:
        task = await _follow_task(call, await tasks.get(call, call.resumed), seconds, behind)
        if task.state in tasks.CUT_SHORT:
            raise RunwrightError(tasks.message_of(task))
        return type(so_far(task.id)).model_validate(await _answer(call, task, behind))

    settings = call.app.settings
    operation: ActiveOperation[Result] = tasks.create(
        call,
        settings.task_ttl,
        lambda result: tool_result(result, call.images, settings.result_limit),
    )
    operation.progress = lambda: json_text(so_far(operation.id))
    scopes = [tasks.scope_of(operation), *behind]
    with Work(scopes[0]).entered():
        call.app.operations.start(operation, work)
    await wait_or_go_on(call, operation, seconds, scopes)
    if operation.task.done() or not operation.has_row:  # With no row, nobody could follow it.
        return await operation.result()
    call.work_id = operation.id
    return so_far(operation.id).model_copy(update=await report(call, scopes, FOLLOW_WITH))


class Follow(Arguments):
    execution_id: str = Field(alias="executionId")
    wait: float | None = Field(None, ge=0, description="Seconds to wait for its end")
    stop: bool = False


async def code_result(call: Call, arguments: Follow) -> RootModel[dict[str, Any]]:
    """Follow or stop a call that answered with state=running or waiting and an executionId.
    Gives that tool's result."""
    task = await tasks.get(call, arguments.execution_id)
    if task.subject:
        raise InvalidInput("That task follows a run. Use smartspawn_run_result.")
    if arguments.stop:
        await tasks.cancel(call, task.id)
    task = await _follow_task(call, task, arguments.wait, can_stop=False)
    return RootModel(await _answer(call, task))


async def _follow_task(
    call: Call,
    task: Operation,
    wait: float | None,
    behind: Sequence[str] = (),
    can_stop: bool = True,
) -> Operation:
    async def until_ended_or_printing() -> None:
        async for seen in call.app.operations.watch(call.user, task.id, task.kind):
            if seen.has_ended or (wait is None and (await tasks.stored(call, seen)).get("logs")):
                break

    call.work_id = task.id
    stop = partial(tasks.cancel, call, task.id) if can_stop else None
    await follow(call, until_ended_or_printing, wait, [tasks.scope_of(task), *behind], stop)
    return await tasks.get(call, task.id)


async def _answer(call: Call, task: Operation, behind: Sequence[str] = ()) -> dict[str, Any]:
    """Give the fields of the tool's result, or of what it has so far."""
    answer = await tasks.stored(call, task)
    if not task.has_ended:
        if (task := await tasks.get(call, task.id)).has_ended:  # That may have been its result.
            return await _answer(call, task)
        return answer | await report(call, [tasks.scope_of(task), *behind], FOLLOW_WITH)
    if task.state in tasks.CUT_SHORT:
        return answer | {"success": False, "state": "finished", "error": tasks.message_of(task)}
    if task.state == "failed" or not answer:
        raise RunwrightError(task.message or "The task has expired.")
    call.images += (Image(block["data"], block["mimeType"]) for block in answer["content"][1:])
    return dict(answer["structuredContent"])
