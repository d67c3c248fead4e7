"""Code mode: find tools, then call many of them from one small program."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from runwright.sandbox.output import clip
from runwright.server.toolset import Arguments, Call, Toolset
from runwright.tools.results import Detail, SearchResult

toolset = Toolset(
    instructions="To use the user's other MCP servers, find tools with tools_search, then call "
    "them from code_run or a cell, and return only what you need to read. In TS and JS: "
    "`import { callTool } from 'runwright'`, then `await callTool(server, tool, arguments)`."
)


class ToolQuery(Arguments):
    query: str | None = Field(None, description="What the tool should do")
    server: str | None = None
    limit: int = Field(8, ge=1, le=1000)
    detail: Detail = Field("summary", description="full adds whole descriptions and schemas")


class Plan(Arguments):
    code: str
    timeout: float | None = Field(None, gt=0, description="Seconds")


class PlanRun(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, defer_build=True)

    success: bool
    result: Any
    logs: str
    error: str | None
    timed_out: bool
    tool_calls: int
    execution_time: float
    """In milliseconds."""


@toolset.tool(read_only=True, open_world=True)
async def tools_search(call: Call, arguments: ToolQuery) -> SearchResult:
    """Find tools of the user's other servers, with their Python signatures. With no query: the
    servers and their tool counts, or the tools of `server`."""
    return await call.app.tools.for_user(call.user).search(
        arguments.query, server=arguments.server, limit=arguments.limit, detail=arguments.detail
    )


@toolset.tool(destructive=True, open_world=True, task=True)
async def code_run(call: Call, arguments: Plan) -> PlanRun:
    """Run the body of an async Python function in a fresh sandbox; `return` gives the result and
    prints are `logs`. For the signature `files.read(path)`: `from sandbox_py.servers import files`,
    then `await files.read("a")` gives {successful, data, error}. asyncio.gather overlaps calls."""
    broker, limit = call.app.broker(call.user), call.app.settings.result_output_limit
    ran = await call.app.sandbox.run_plan(arguments.code, broker=broker, timeout=arguments.timeout)
    return PlanRun(
        success=ran.success,
        result=_bounded(ran.result, limit),
        logs=clip(ran.logs, limit, "print less, or use a notebook, which keeps it all"),
        error=ran.error and clip(ran.error, limit),
        timed_out=ran.timed_out,
        tool_calls=ran.tool_calls,
        execution_time=round(ran.duration_ms, 2),
    )


def _bounded(result: Any, limit: int) -> Any:
    """A result that would flood the caller becomes text: the head and tail of its JSON."""
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
    return result if len(text) <= limit else clip(text, limit, "return a part or a summary")
