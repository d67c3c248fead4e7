"""The `code` toolset: find tools, then call many of them from one small program."""

import dataclasses
import re
import time
from typing import Any

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from runwright.json_values import OMIT_IF_NONE, text_or_json
from runwright.notebooks.terminal import as_on_a_terminal
from runwright.sandbox.output import Output, clip
from runwright.server.results import IMAGE_SIGNATURES, attach_bundles
from runwright.server.toolset import Arguments, Call, Toolset
from runwright.server.waiting import (
    MayWait,
    State,
    Wait,
    answer_in_time,
    code_result,
    seconds_to_wait,
)
from runwright.tools.results import Detail, SearchResult

IMAGE_STARTS = ("iVBORw0K", "/9j/", "R0lGOD", "UklGR")
"""How PNG, JPEG, GIF and WebP files start in base64."""
DATA_URL = re.compile(r"^data:image/\w+;base64,")
FAILED_CALL_CHARACTERS = 300
MORE_LOGS = "print less, or use a notebook, which keeps it all"

toolset = Toolset(
    instructions="Use code_run to run code, call an API, or call the tools of the user's other MCP "
    "servers, which tools_search finds. Return only what you need to read. In TS and JS cells: "
    "`import { files } from 'runwright/servers'`, then `await files.read({ path })`. "
    "A failed call raises ToolError unless you check `successful`."
)


class SearchArguments(Arguments):
    query: str | None = Field(None, description="What the tool should do")
    server: str | None = None
    limit: int = Field(8, ge=1, le=1000)
    detail: Detail = Field("summary", description="full adds whole descriptions and schemas")


class CodeArguments(Arguments):
    code: str
    timeout: float | None = Field(None, gt=0, description="Seconds")
    wait: Wait = None


class CodeResult(MayWait):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, defer_build=True)

    success: bool
    result: Any
    logs: str
    error: str | None
    timed_out: bool
    tool_calls: int
    execution_time: float
    """In milliseconds."""
    failed_calls: list[str] | None = Field(None, exclude_if=lambda calls: not calls)
    """The first calls that did not succeed, also those that the code handled."""
    state: State | None = OMIT_IF_NONE
    """It is left out for an MCP task, which ends with its work."""
    execution_id: str | None = OMIT_IF_NONE


@toolset.tool(read_only=True, open_world=True)
async def tools_search(call: Call, arguments: SearchArguments) -> SearchResult:
    """Find tools of the user's other servers and APIs, with Python signatures to call. With no
    query: the servers, or the tools of `server`."""
    return await call.app.tools.for_user(call.user).search(
        arguments.query, server=arguments.server, limit=arguments.limit, detail=arguments.detail
    )


@toolset.tool(destructive=True, open_world=True, task=True)
async def code_run(call: Call, arguments: CodeArguments) -> CodeResult:
    """Run code in a fresh sandbox, as the body of an async Python function: `return` gives the
    result, prints are `logs`. Use this to call an API (`from sandbox_py import fetch`, on allowed
    hosts) or tools. For the signature `files.read(path)`: `from sandbox_py.servers import files`,
    then `await files.read("a")` gives {successful, data, error}. A failed call raises ToolError
    unless you check `successful` before you read `data` or write again. asyncio.gather overlaps
    calls."""
    from runwright.saved.uses import CallLog

    limit, started = call.app.settings.result_output_limit, time.perf_counter()
    output = Output(call.app.settings.kept_output_limit)
    can_wait = seconds_to_wait(call, arguments.wait) is not None

    async def work() -> CodeResult:
        broker = call.app.broker(call.user)
        log = CallLog(call.app.tools.for_user(call.user).gate)
        broker = dataclasses.replace(broker, gate=log)
        ran = await call.app.sandbox.run_plan(
            arguments.code, broker=broker, timeout=arguments.timeout, output=output
        )
        return CodeResult(
            success=ran.success,
            result=clip_result(call, ran.result, limit),
            logs=clip(as_on_a_terminal(ran.logs), limit, MORE_LOGS),
            error=ran.error and clip(ran.error, limit),
            timed_out=ran.timed_out,
            tool_calls=ran.tool_calls,
            execution_time=round(ran.duration_ms, 2),
            failed_calls=[clip(each, FAILED_CALL_CHARACTERS) for each in log.failures],
            state="finished" if can_wait else None,
        )

    def so_far(execution_id: str) -> CodeResult:
        return CodeResult(
            success=False,
            result=None,
            logs=clip(as_on_a_terminal(output.stdout.text()), limit, MORE_LOGS),
            error=None,
            timed_out=False,
            tool_calls=0,
            # Whole seconds, so that the stored progress doesn't change at every check.
            execution_time=round(time.perf_counter() - started) * 1000,
            state="running",
            execution_id=execution_id,
        )

    return await answer_in_time(call, arguments.wait, work, so_far)


toolset.tool(idempotent=True)(code_result)


def _send_images(call: Call, value: Any, limit: int) -> Any:
    """Attach the images in a result to the call, and put a note in the place of each.

    An image is a tool's content block, or a text in base64. A text of up to `limit` characters also
    stays in the result, since a program may have asked for it.
    """
    if isinstance(value, list):
        return [_send_images(call, item, limit) for item in value]
    if isinstance(value, dict):
        if value.get("type") == "image" and isinstance(value.get("data"), str):
            return value | {"data": _send_images(call, value["data"], 0)}
        return {key: _send_images(call, item, limit) for key, item in value.items()}
    if not (isinstance(value, str) and (data := DATA_URL.sub("", value)).startswith(IMAGE_STARTS)):
        return value
    sent = len(call.images)
    notice = attach_bundles(call, [dict.fromkeys(IMAGE_SIGNATURES, data)])
    note = f"(image {sent + 1} of this result)" if len(call.images) > sent else notice
    return note if note and len(value) > limit else value


def clip_result(call: Call, result: Any, limit: int) -> Any:
    """Give a result unchanged if it fits the limit, and otherwise the head and tail of its JSON."""
    text = text_or_json(result)
    if any(start in text for start in IMAGE_STARTS):  # Much quicker than a walk of a large result.
        result = _send_images(call, result, limit)
        text = text_or_json(result)
    return result if len(text) <= limit else clip(text, limit, "return a part or a summary")
