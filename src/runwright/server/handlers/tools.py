"""Handles `tools/*`. A call is answered directly, or with a task if the client can take one."""

import asyncio
from collections.abc import Coroutine, Sequence
from functools import cached_property, partial
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp.server import CallNext, HandlerResult, Server

from runwright.errors import NotFound, RunwrightError, explain
from runwright.operations.records import Operation
from runwright.server import tasks
from runwright.server.approvals import dialogs
from runwright.server.calls import Observer, run_tool, run_with_progress
from runwright.server.handlers.context import (
    Context,
    Identify,
    client_name,
    has_dialogs,
    is_modern,
    protocol_errors,
)
from runwright.server.handlers.saved import SavedToolHandlers
from runwright.server.handlers.tasks import legacy_task, modern_task, takes_tasks
from runwright.server.results import WireResult, drops_images, refusal, refusal_message
from runwright.server.schemas import input_schema, output_schema
from runwright.server.toolset import Call, DeclaredTool, Toolset
from runwright.work import WorkContext

MISSES_INSTRUCTIONS = "gemini-cli"
"""In a terminal, this host writes its model's context before its servers have started."""


class ToolHandlers:
    def __init__(
        self,
        toolsets: Sequence[Toolset],
        identify: Identify,
        observe: Observer | None,
        saved: SavedToolHandlers | None,
    ) -> None:
        self._tools = {tool.name: tool for toolset in toolsets for tool in toolset.tools}
        self._identify = identify
        self._observe = observe
        self._saved = saved
        self._instructions = ""

    def serve(self, server: Server[Any]) -> None:
        self._instructions = server.instructions or ""
        server.add_request_handler("tools/list", types.PaginatedRequestParams, self._list)
        server.add_request_handler("tools/call", types.CallToolRequestParams, self._call)
        server.middleware.append(self._catch_legacy_task)
        if self._saved:
            self._saved.serve(server)

    @cached_property
    def _described(self) -> list[types.Tool]:
        return [_describe(tool) for tool in self._tools.values()]

    async def _list(self, context: Context, _params: object) -> types.ListToolsResult:
        tools = self._described
        if not self._is_structured(context):
            # A client refuses a result with no structured content from a tool that has a schema.
            tools = [tool.model_copy(update={"output_schema": None}) for tool in tools]
        if MISSES_INSTRUCTIONS in client_name(context):
            tools = _with_instructions(tools, self._instructions)
        saved = await self._saved.described(context) if self._saved else []
        return types.ListToolsResult(tools=[*tools, *saved])

    def _find(self, name: str) -> DeclaredTool | None:
        return self._tools.get(name) or (self._saved.find(name) if self._saved else None)

    def _is_structured(self, context: Context) -> bool:
        wanted = self._identify(context).app.settings.structured_results
        return not drops_images(client_name(context)) if wanted == "auto" else wanted == "on"

    async def _call(self, context: Context, params: types.CallToolRequestParams) -> WireResult:
        tool = self._find(params.name)
        answer: Operation | WireResult
        try:
            if tool is None:
                raise NotFound(f"Unknown tool. This server has: {', '.join(self._tools)}.")
            answer = await self._run_and_ask(context, tool, params)
        except RunwrightError as error:
            answer = refusal(explain(error))
        if isinstance(answer, Operation):
            return {**modern_task(answer), "resultType": "task"}
        if not self._is_structured(context):
            answer = {key: value for key, value in answer.items() if key != "structuredContent"}
        return {"resultType": "complete", **answer}

    async def _catch_legacy_task(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Answer a legacy call with a task. The SDK would refuse that answer from a handler."""
        if ctx.method != "tools/call" or is_modern(ctx) or (ctx.params or {}).get("task") is None:
            return await call_next(ctx)
        params = types.CallToolRequestParams.model_validate(ctx.params)
        tool = self._find(params.name)
        if tool is None or not tool.task:
            able = ", ".join(name for name, each in self._tools.items() if each.task) or "none"
            raise MCPError(types.METHOD_NOT_FOUND, f"The tools that run as a task are: {able}.")
        with protocol_errors():
            task = await self._start_task(ctx, self._identify(ctx), tool, params)
        assert isinstance(task, Operation)
        return {"task": legacy_task(task)}

    async def _run_and_ask(
        self, context: Context, tool: DeclaredTool, params: types.CallToolRequestParams
    ) -> Operation | WireResult:
        """Run a call, and ask for its approvals in a dialog where the client has dialogs."""
        call = self._identify(context)
        last = None if params.request_state is None else await dialogs.resume(context, call, params)
        if is_modern(context):
            call.asks_in_result = has_dialogs(context, call)
        elif has_dialogs(context, call):
            call.dialog = partial(dialogs.ask_during_call, context, call)

        async def send(seconds: float, message: str) -> None:
            await context.session.report_progress(seconds, message=message)

        work: Coroutine[Any, Any, Operation | WireResult]
        if tool.task and takes_tasks(context):
            work = self._start_task(context, call, tool, params)
        else:
            work = run_tool(tool, call, params.arguments, self._observe)
        wants_progress = (context.meta or {}).get("progress_token") is not None
        answer = await run_with_progress(work, call, send if wants_progress else None)
        if call.waiting and not isinstance(answer, Operation):
            return await dialogs.request_input(context, call, last) or answer
        return answer

    async def _start_task(
        self,
        context: Context,
        call: Call,
        tool: DeclaredTool,
        params: types.CallToolRequestParams,
    ) -> Operation | WireResult:
        """Start a call as a task.

        Hosts move a task to the background, which costs their model a turn. So a modern client's
        call is a plain one at first, and stays so if it ends or needs a person in time. The same
        holds for its repeat after a dialog.
        """
        settings = call.app.settings
        keep = settings.task_ttl
        if params.task and params.task.ttl is not None:
            keep = max(0, min(params.task.ttl, keep * 1000)) / 1000
        if tool.starts_run:
            started = await run_tool(tool, call, params.arguments, self._observe)
            if started["isError"] and is_modern(context):
                return started
            return await tasks.create_for_run(call, started, keep)

        async def work() -> WireResult:
            result = await run_tool(tool, call, params.arguments, self._observe)
            if message := refusal_message(result):
                raise RunwrightError(message)
            return result

        operations, task = call.app.operations, tasks.create(call, keep, dict)
        plain_for = min(settings.task_after, settings.max_wait) if is_modern(context) else 0
        call.is_task, call.may_become_task = not plain_for, True
        if call.is_task:  # The call must be refused before it begins, if it can't be stored.
            try:
                await operations.store(task)
            except BaseException:
                await operations.discard(task)
                raise
        with WorkContext(tasks.scope_of(task)).entered():
            operations.start(task, work)
        if plain_for:
            await operations.wait_or_detach(task, _until_done_or_task(call, task.task, plain_for))
        if task.has_row:  # The client is told of the task as it began, and reads its end later.
            return Operation(**task.row(state="running"))
        try:
            return dict(await task.result())
        except RunwrightError as error:  # A refusal may come with a dialog too.
            return refusal(explain(error))


async def _until_done_or_task(call: Call, work: asyncio.Task[Any], seconds: float) -> None:
    """Wait for a call's answer, or make the call a task if it still may be one after `seconds`."""
    await asyncio.wait([work], timeout=seconds)
    call.is_task = call.may_become_task and not work.done()
    if not call.is_task:
        await asyncio.wait([work])


def _with_instructions(tools: list[types.Tool], instructions: str) -> list[types.Tool]:
    """Add the server's instructions to the description of the first tool that runs code."""
    first = next((each for each in tools if each.name in ("code_run", "cell_create")), None)
    return [
        each.model_copy(update={"description": f"{each.description}\n{instructions}"})
        if each is first
        else each
        for each in tools
    ]


def _describe(tool: DeclaredTool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=input_schema(tool.arguments_type),
        output_schema=output_schema(tool.result_type),
        annotations=types.ToolAnnotations(
            read_only_hint=tool.read_only,
            destructive_hint=tool.destructive,
            idempotent_hint=tool.idempotent,
            open_world_hint=tool.open_world,
        ),
        execution=types.ToolExecution(task_support="optional") if tool.task else None,
    )
