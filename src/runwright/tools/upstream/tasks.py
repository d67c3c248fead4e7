"""Calls a tool that answers with a task, and waits for the result, in both protocol versions."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, Literal

import anyio
from mcp import ClientSession, MCPError
from mcp.client.extension import ClaimContext, ClientExtension, ResultClaim
from mcp_types import (
    CallToolRequest,
    CallToolRequestParams,
    CallToolResult,
    CreateTaskResult,
    ElicitRequest,
    GetTaskRequestParams,
    InputRequests,
    InputResponses,
    Request,
    Result,
    TaskMetadata,
)

from runwright.gate.results import OutcomeUnknown
from runwright.json_values import JsonObject
from runwright.tools.source import rpc_reason
from runwright.tools.upstream.questions import Questions
from runwright.tools.upstream.replies import RAW

POLL_RANGE_MS = (50, 5000)
CANCEL_WAIT_SECONDS = 1


class _TaskRequest(Request[GetTaskRequestParams, str]):
    name_param = "taskId"


class _UpdateParams(GetTaskRequestParams):
    input_responses: InputResponses


class _TaskUpdate(Request[_UpdateParams, str]):
    name_param = "taskId"


class _TaskState(Result):
    status: str
    status_message: str | None = None
    poll_interval_ms: float | None = None
    result: JsonObject | None = None
    error: JsonObject | None = None
    input_requests: InputRequests | None = None


class _TaskCreated(Result):
    result_type: Literal["task"]
    task_id: str


class TasksExtension(ClientExtension):
    """The tasks extension of the newer protocol, in which any call may answer with a task."""

    identifier = "io.modelcontextprotocol/tasks"

    def __init__(self, questions: Questions | None) -> None:
        self._questions = questions

    def claims(self) -> Sequence[ResultClaim[Any]]:
        poll = partial(_poll, self._questions)
        return [ResultClaim(result_type="task", model=_TaskCreated, resolve=poll)]


async def call_as_task(session: ClientSession, name: str, arguments: JsonObject) -> CallToolResult:
    """Calls a tool as a task of the older protocol, and waits with `tasks/result`."""
    parameters = CallToolRequestParams(name=name, arguments=arguments, task=TaskMetadata())
    created = await session.send_request(CallToolRequest(params=parameters), CreateTaskResult)
    # The error of `tasks/result` is the tool's own.
    async with _following(session, created.task.task_id, tools_own=MCPError):
        request = _request("tasks/result", created.task.task_id)
        return await session.send_request(request, CallToolResult)


async def _poll(
    questions: Questions | None, created: _TaskCreated, context: ClaimContext
) -> CallToolResult:
    session, pause_ms, answered = context.session, POLL_RANGE_MS[0], set[str]()
    async with _following(session, created.task_id):
        while True:
            state = await session.send_request(_request("tasks/get", created.task_id), _TaskState)
            asked = state.input_requests or {}
            forms = {key: each for key, each in asked.items() if isinstance(each, ElicitRequest)}
            if state.status == "input_required" and questions and forms and forms == asked:
                for key in forms.keys() - answered:  # It may still list one that has its answer.
                    reply = await questions.answer(None, forms[key].params)
                    params = _UpdateParams(task_id=created.task_id, input_responses={key: reply})
                    update = _TaskUpdate(method="tasks/update", params=params)
                    await session.send_request(update, Result)
                    answered.add(key)
            elif state.status != "working":
                break
            # Quick tasks end quickly; longer ones are polled as the server asks.
            pause_ms = min(2 * pause_ms, int(state.poll_interval_ms or 1000), POLL_RANGE_MS[1])
            await asyncio.sleep(max(pause_ms, POLL_RANGE_MS[0]) / 1000)
    if state.result is not None:
        return CallToolResult(content=[], _meta={RAW: state.result})
    if state.status == "input_required":
        await _cancel(session, created.task_id)
        cause = "it asks for a person's input, which code can't give"
    else:
        error = state.error or {}
        message = error.get("message") or state.status_message or state.status
        cause = rpc_reason(message, error.get("data"))
    failure = {"isError": True, "content": [f"The tool's task did not finish: {cause}"]}
    return CallToolResult(content=[], _meta={RAW: failure})


@contextlib.asynccontextmanager
async def _following(
    session: ClientSession, task_id: str, tools_own: type[Exception] | None = None
) -> AsyncIterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        await _cancel(session, task_id)
        raise
    except Exception as error:
        if type(error) is tools_own:
            raise
        # The task exists, so even a request that never went out must not make the call repeat.
        raise OutcomeUnknown("the tool's task began, but its result can't be fetched.") from error


async def _cancel(session: ClientSession, task_id: str) -> None:
    with contextlib.suppress(Exception), anyio.move_on_after(CANCEL_WAIT_SECONDS, shield=True):
        await session.send_request(_request("tasks/cancel", task_id), Result)


def _request(method: str, task_id: str) -> _TaskRequest:
    return _TaskRequest(method=method, params=GetTaskRequestParams(task_id=task_id))
