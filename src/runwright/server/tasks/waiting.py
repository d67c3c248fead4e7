"""`wait`: a call answers in time with what it has, goes on as a task, and is followed later."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, RootModel

from runwright.errors import InvalidInput, RunwrightError
from runwright.server.approvals.waiting import follow, report
from runwright.server.results import refusal_message, tool_result
from runwright.server.tasks.records import Json, Task, scope_of
from runwright.server.tasks.service import Tasks
from runwright.server.toolset import Arguments, Call, Image

Result = TypeVar("Result", bound=BaseModel)
State = Literal["running", "waiting", "finished"]
Wait = Annotated[
    float | None, Field(ge=0, description="Answer within these seconds, and keep running")
]
# Long enough for a bad call to be refused, which is clearer than to find that out later.
SHORTEST_WAIT = 0.25
CUT_SHORT = ("cancelled", "interrupted")
FOLLOW_WITH = "code_result and a wait"


def seconds_to_wait(call: Call, wait: float | None) -> float | None:
    """How long a call that starts work waits for it. None waits for the end, as a task does."""
    if wait is None and call.is_task:
        return None
    return max(call.app.settings.max_wait if wait is None else wait, SHORTEST_WAIT)


async def answer_in_time(
    call: Call,
    wait: float | None,
    work: Callable[[], Awaitable[Result]],
    so_far: Callable[[str], Result],
    behind: Sequence[str] = (),
) -> Result:
    """The work's result, or else `so_far` of the id by which `code_result` follows it.

    It also answers once the work waits for a person, or work in the scopes that it is `behind`.
    """
    if (seconds := seconds_to_wait(call, wait)) is None:
        return await work()
    if call.resumed is not None:
        shape = type(so_far(call.resumed))
        return shape.model_validate(await _resume(call, call.resumed, seconds, behind))
    settings = call.app.settings
    answer = await Tasks(call.app).start(
        call,
        work,
        settings.task_ttl,
        answer_within=seconds,
        to_wire=lambda result: tool_result(result, call.images, settings.result_limit),
        so_far=lambda task_id: so_far(task_id).model_dump(mode="json", by_alias=True),
        behind=behind,
    )
    if not isinstance(answer, Task):
        return answer
    call.work_id = answer.id
    waiting = await report(call, [answer.scope, *behind], FOLLOW_WITH)
    return so_far(answer.id).model_copy(update=waiting)


async def _resume(call: Call, task_id: str, seconds: float, behind: Sequence[str]) -> Json:
    """Cancelling the repeated call stops the work, as cancelling the first would have."""
    try:
        answer = await _follow(call, task_id, seconds, behind)
    except asyncio.CancelledError:
        if not call.is_overdue:
            await Tasks(call.app).cancel(call.user, task_id)
        raise
    if (task := await Tasks(call.app).get(call.user, task_id)).state in CUT_SHORT:
        raise RunwrightError(task.message)
    return answer


class Follow(Arguments):
    execution_id: str = Field(alias="executionId")
    wait: float | None = Field(None, ge=0, description="Seconds to wait for its end")
    stop: bool = False


async def code_result(call: Call, arguments: Follow) -> RootModel[dict[str, Any]]:
    """Follow or stop a call that answered with state=running or waiting and an executionId.
    Gives that tool's result."""
    tasks, ids = Tasks(call.app), (call.user, arguments.execution_id)
    if (await tasks.get(*ids)).run_id:
        raise InvalidInput("That task follows a run. Use smartspawn_run_result.")
    if arguments.stop:
        await tasks.cancel(*ids)
    wait = call.app.settings.max_wait if arguments.wait is None else arguments.wait
    return RootModel(await _follow(call, arguments.execution_id, wait))


async def _follow(call: Call, task_id: str, seconds: float, behind: Sequence[str] = ()) -> Json:
    tasks, ids, scopes = Tasks(call.app), (call.user, task_id), [scope_of(task_id), *behind]
    call.work_id = task_id
    await follow(call, lambda: tasks.wait(*ids), seconds, scopes)
    task = await tasks.get(*ids)
    if task.state == "completed":
        result = await tasks.result(task)
        if message := refusal_message(result):
            raise RunwrightError(message)
        call.images += (Image(block["data"], block["mimeType"]) for block in result["content"][1:])
        return dict(result["structuredContent"])
    answer = await tasks.progress(task)
    if task.state != "working":
        return answer | {"success": False, "state": "finished", "error": task.message}
    return answer | await report(call, scopes, FOLLOW_WITH)
