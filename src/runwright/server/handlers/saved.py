"""Lists each of the caller's saved tools as an MCP tool of its own, for `--list-saved-tools`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import mcp_types as types
from mcp.server import Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from pydantic import ConfigDict, Field

from runwright.concurrency import alongside, cancel_and_wait
from runwright.errors import RunwrightError
from runwright.json_values import JsonObject
from runwright.sandbox.output import clip
from runwright.server.handlers.context import Context, Identify, is_modern
from runwright.server.toolset import Arguments, Call, DeclaredTool
from runwright.server.toolsets.code import clip_result
from runwright.server.toolsets.saved import FollowableResult, fields_in_time
from runwright.tools.portable import for_hosts
from runwright.tools.results import ToolInfo
from runwright.tools.source import SAVED

PREFIX = "saved_"


class AnyArguments(Arguments):
    """Accepts any arguments, since the saved tool checks them against its own schema."""

    model_config = ConfigDict(extra="allow")


class SavedToolResult(FollowableResult):
    data: Any = None
    logs: list[str] = Field(default_factory=list)


class SavedToolHandlers:
    def __init__(self, identify: Identify) -> None:
        self._identify = identify
        self._announcing: asyncio.Task[None] | None = None

    def serve(self, server: Server[Any]) -> None:
        params = types.SubscriptionsListenRequestParams
        server.add_request_handler("subscriptions/listen", params, self._listen)

    async def described(self, context: Context) -> list[types.Tool]:
        call = self._identify(context)
        tools = await _tools_of(call)
        # A legacy client is told of changes without subscribing. Over HTTP we have no stream for
        # that.
        if not (self._announcing or is_modern(context) or call.remote):
            tell = context.session.send_tool_list_changed
            self._announcing = asyncio.create_task(_announce(call, tools, tell))
        return [
            types.Tool(
                name=PREFIX + tool.name,
                description=tool.description or "A saved tool.",
                input_schema=for_hosts(tool.input_schema or {}),
                annotations=types.ToolAnnotations(read_only_hint=False, open_world_hint=True),
                execution=types.ToolExecution(task_support="optional"),
            )
            for tool in tools
        ]

    def find(self, name: str) -> DeclaredTool | None:
        """Declare the saved tool with this name. Only calling it shows whether it exists."""
        if not name.startswith(PREFIX):
            return None

        async def run(call: Call, arguments: AnyArguments) -> SavedToolResult:
            given = arguments.model_extra or {}
            return await fields_in_time(
                call, None, lambda: _call(call, tool, given), SavedToolResult
            )

        tool, run.__name__ = name.removeprefix(PREFIX), "saved_tool"  # One name in the metrics.
        hints = {"read_only": False, "destructive": True, "idempotent": False, "open_world": True}
        return DeclaredTool(run, **hints, task=True, starts_run=False)

    async def aclose(self) -> None:
        if self._announcing:
            await cancel_and_wait(self._announcing)

    async def _listen(
        self, context: Context, params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        call, bus = self._identify(context), InMemorySubscriptionBus()
        known = await _tools_of(call)
        async with alongside(_announce(call, known, lambda: bus.publish(ToolsListChanged()))):
            return await ListenHandler(bus)(context, params)


async def _tools_of(call: Call) -> list[ToolInfo]:
    toolbox = call.app.tools.for_user(call.user)
    return (await toolbox.list_tools(SAVED, detail="full")).tools if toolbox.is_saved(SAVED) else []


async def _announce(call: Call, known: list[ToolInfo], tell: Callable[[], Awaitable[None]]) -> None:
    async for _ in call.app.saved.changes(call.user):
        if (tools := await _tools_of(call)) != known:
            known = tools
            await tell()


async def _call(call: Call, name: str, arguments: JsonObject) -> JsonObject:
    toolbox, limit = call.app.tools.for_user(call.user), call.app.settings.result_output_limit
    if not toolbox.is_saved(SAVED):
        raise RunwrightError("A server of yours named saved, or a bad mcp.json, hides this tool.")
    result = await toolbox.call(SAVED, name, arguments)
    if not result["successful"]:
        raise RunwrightError(clip("\n".join([*result["logs"], str(result["error"])]), limit))
    return {"data": clip_result(call, result["data"], limit), "logs": result["logs"]}
