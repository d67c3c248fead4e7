"""`tasks/*`: as in the 2025-11-25 core (legacy), and as in the later extension (modern)."""

from datetime import datetime
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp.server import CallNext, HandlerResult, Server

from runwright.errors import InvalidInput
from runwright.server.handlers.context import Context, Identify, is_modern, protocol_errors
from runwright.server.results import WireResult
from runwright.server.tasks.records import Task
from runwright.server.tasks.service import Tasks
from runwright.unicode import without_surrogates

EXTENSION = "io.modelcontextprotocol/tasks"
RELATED_TASK = "io.modelcontextprotocol/related-task"
LEGACY_VERSION = "2025-11-25"
POLL_INTERVAL_MS = 500
PAGE_SIZE = 100

TaskParams = types.GetTaskRequestParams


class TaskHandlers:
    def __init__(self, identify: Identify, tasks: Tasks) -> None:
        self._identify = identify
        self._tasks = tasks

    def serve(self, server: Server[Any]) -> None:
        server.add_request_handler("tasks/get", TaskParams, self._get)
        server.add_request_handler("tasks/cancel", TaskParams, self._cancel)
        server.add_request_handler("tasks/result", TaskParams, self._result)
        server.add_request_handler("tasks/list", types.PaginatedRequestParams, self._list)
        server.add_request_handler("tasks/update", TaskParams, self._update)
        server.extensions[EXTENSION] = {}
        server.middleware.append(_advertise_to_legacy_clients)

    async def _get(self, context: Context, params: TaskParams) -> WireResult:
        user = self._caller(context)
        with protocol_errors():
            task = await self._tasks.get(user, params.task_id)
            if not is_modern(context):
                return legacy_task(task)
            answer = modern_task(task)
            if task.state == "completed":
                answer["result"] = {**await self._tasks.result(task), "resultType": "complete"}
            elif task.state == "interrupted":
                answer["error"] = {"code": types.INTERNAL_ERROR, "message": task.message}
            return answer

    async def _cancel(self, context: Context, params: TaskParams) -> WireResult:
        user = self._caller(context)
        with protocol_errors():
            task, ended_now = await self._tasks.cancel(user, params.task_id)
            if is_modern(context):
                return {}
            if not ended_now:
                raise InvalidInput("The task can't be cancelled: it has already ended.")
            return legacy_task(task)

    async def _result(self, context: Context, params: TaskParams) -> WireResult:
        user = self._caller(context, modern=False)
        with protocol_errors():
            task = await self._tasks.wait(user, params.task_id)
            return {**await self._tasks.result(task), "_meta": {RELATED_TASK: {"taskId": task.id}}}

    async def _list(self, context: Context, params: types.PaginatedRequestParams) -> WireResult:
        user = self._caller(context, modern=False)
        with protocol_errors():
            found = await self._tasks.newest(user, params.cursor, PAGE_SIZE)
        more = {"nextCursor": found[-1].id} if len(found) == PAGE_SIZE else {}
        return {"tasks": [legacy_task(task) for task in found], **more}

    async def _update(self, context: Context, params: TaskParams) -> WireResult:
        """No task here asks for input, and answers to what was never asked are to be ignored."""
        user = self._caller(context, modern=True)
        with protocol_errors():
            await self._tasks.get(user, params.task_id)
        return {}

    def _caller(self, context: Context, *, modern: bool | None = None) -> str:
        """`modern` is for a method that only one generation has."""
        if modern is not None and modern != is_modern(context):
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found", context.method)
        if is_modern(context) and not takes_tasks(context):
            raise MCPError(
                types.MISSING_REQUIRED_CLIENT_CAPABILITY,
                f"Declare the extension {EXTENSION} in the request's client capabilities.",
                {"requiredCapabilities": {"extensions": {EXTENSION: {}}}},
            )
        return self._identify(context).user


def takes_tasks(context: Context) -> bool:
    """Whether this modern request declares the extension."""
    capabilities = context.session.client_capabilities if is_modern(context) else None
    return capabilities is not None and EXTENSION in (capabilities.extensions or {})


def legacy_task(task: Task) -> WireResult:
    """Here a call that was refused has failed."""
    was_refused = task.state == "completed" and task.message is not None
    return _describe(task, "ttl", "pollInterval") | ({"status": "failed"} if was_refused else {})


def modern_task(task: Task) -> WireResult:
    return _describe(task, "ttlMs", "pollIntervalMs")


def _describe(task: Task, lifetime_key: str, interval_key: str) -> WireResult:
    return {
        "taskId": task.id,
        "status": "failed" if task.state == "interrupted" else task.state,
        **({"statusMessage": without_surrogates(task.message)} if task.message else {}),
        "createdAt": _iso(task.created_at),
        "lastUpdatedAt": _iso(task.updated_at),
        lifetime_key: round(task.lifetime.total_seconds() * 1000),
        interval_key: POLL_INTERVAL_MS,
    }


def _iso(moment: datetime) -> str:
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


async def _advertise_to_legacy_clients(ctx: Context, call_next: CallNext) -> HandlerResult:
    result = await call_next(ctx)
    if ctx.method == "initialize" and isinstance(result, dict):
        result["capabilities"].pop("extensions", None)
        if result["protocolVersion"] == LEGACY_VERSION:
            requests: WireResult = {"tools": {"call": {}}}
            result["capabilities"]["tasks"] = {"list": {}, "cancel": {}, "requests": requests}
    return result
