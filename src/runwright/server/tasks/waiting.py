"""`wait`: a call answers in time with what it has, goes on as a task, and is followed later."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, RootModel

from runwright.errors import InvalidInput, RunwrightError
from runwright.server.hosts import result_limit
from runwright.server.results import refusal_message, tool_result
from runwright.server.tasks.records import Task
from runwright.server.tasks.service import Tasks
from runwright.server.toolset import Arguments, Call, Image

Result = TypeVar("Result", bound=BaseModel)
State = Literal["running", "finished"]
Wait = Annotated[
    float | None, Field(ge=0, description="Answer within these seconds, and keep running")
]
# Long enough for a bad call to be refused, which is clearer than to find that out later.
SHORTEST_WAIT = 0.25


def seconds_to_wait(call: Call, wait: float | None) -> float | None:
    """For a call that starts work. None is until that ends."""
    wait = call.app.settings.max_wait if wait is None else wait
    return None if wait is None else max(wait, SHORTEST_WAIT)


async def answer_in_time(
    call: Call,
    wait: float | None,
    work: Callable[[], Awaitable[Result]],
    so_far: Callable[[str], Result],
) -> Result:
    """The work's result, or else `so_far` of the id by which `code_result` follows it."""
    if (seconds := seconds_to_wait(call, wait)) is None:
        return await work()
    settings = call.app.settings
    answer = await Tasks(call.app).start(
        call,
        work,
        settings.task_ttl,
        answer_within=seconds,
        to_wire=lambda result: tool_result(result, call.images, result_limit(settings)),
        so_far=lambda task_id: so_far(task_id).model_dump(mode="json", by_alias=True),
    )
    return so_far(answer.id) if isinstance(answer, Task) else answer


class Follow(Arguments):
    execution_id: str = Field(alias="executionId")
    wait: float | None = Field(None, ge=0, description="Seconds to wait for its end")
    stop: bool = False


async def code_result(call: Call, arguments: Follow) -> RootModel[dict[str, Any]]:
    """Follow or stop a call that answered with state=running and an executionId. Gives that
    tool's result."""
    tasks, ids = Tasks(call.app), (call.user, arguments.execution_id)
    if (await tasks.get(*ids)).run_id:
        raise InvalidInput("That task follows a run. Use smartspawn_run_result.")
    if arguments.stop:
        await tasks.cancel(*ids)
    if wait := call.app.settings.max_wait if arguments.wait is None else arguments.wait:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(tasks.wait(*ids), wait)
    task = await tasks.get(*ids)
    if task.state == "completed":
        result = await tasks.result(task)
        if message := refusal_message(result):
            raise RunwrightError(message)
        call.images += (Image(block["data"], block["mimeType"]) for block in result["content"][1:])
        return RootModel(result["structuredContent"])
    answer = await tasks.progress(task)
    if task.state != "working":
        answer |= {"success": False, "state": "finished", "error": task.message}
    return RootModel(answer)
