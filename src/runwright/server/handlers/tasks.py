"""`tasks/*`: as in the 2025-11-25 core (legacy), and as in the later extension (modern)."""

import asyncio
from datetime import datetime
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp.server import CallNext, HandlerResult, Server

from runwright.errors import InvalidInput
from runwright.gate.approvals.display import summary
from runwright.server.approvals import dialogs
from runwright.server.approvals.forms import form_for
from runwright.server.approvals.waiting import MOST_READ, how_to_answer
from runwright.server.handlers.context import (
    Context,
    Identify,
    has_dialogs,
    is_modern,
    protocol_errors,
)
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


class TaskUpdate(types.GetTaskRequestParams):
    input_responses: types.InputResponses | None = None


class TaskHandlers:
    def __init__(self, identify: Identify, tasks: Tasks) -> None:
        self._identify = identify
        self._tasks = tasks

    def serve(self, server: Server[Any]) -> None:
        server.add_request_handler("tasks/get", TaskParams, self._get)
        server.add_request_handler("tasks/cancel", TaskParams, self._cancel)
        server.add_request_handler("tasks/result", TaskParams, self._result)
        server.add_request_handler("tasks/list", types.PaginatedRequestParams, self._list)
        server.add_request_handler("tasks/update", TaskUpdate, self._update)
        server.extensions[EXTENSION] = {}
        server.middleware.append(_advertise_to_legacy_clients)

    async def _get(self, context: Context, params: TaskParams) -> WireResult:
        user = self._caller(context)
        with protocol_errors():
            task = await self._tasks.get(user, params.task_id)
            answer = modern_task(task) if is_modern(context) else legacy_task(task)
            if task.state == "working":
                return answer | await self._waiting(context, task)
            if not is_modern(context):
                return answer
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
            task = await self._tasks.get(user, params.task_id)
            asking = asyncio.create_task(self._keep_asking(context, task))
            try:
                task = await self._tasks.wait(user, params.task_id)
            finally:
                asking.cancel()
            return {**await self._tasks.result(task), "_meta": {RELATED_TASK: {"taskId": task.id}}}

    async def _list(self, context: Context, params: types.PaginatedRequestParams) -> WireResult:
        user = self._caller(context, modern=False)
        with protocol_errors():
            found = await self._tasks.newest(user, params.cursor, PAGE_SIZE)
        more = {"nextCursor": found[-1].id} if len(found) == PAGE_SIZE else {}
        return {"tasks": [legacy_task(task) for task in found], **more}

    async def _update(self, context: Context, params: TaskUpdate) -> WireResult:
        """Answers to what was never asked, or has been answered, are ignored."""
        user = self._caller(context, modern=True)
        with protocol_errors():
            await self._tasks.get(user, params.task_id)
            responses = params.input_responses or {}
            await dialogs.take_answers(context, self._identify(context), responses)
        return {}

    async def _waiting(self, context: Context, task: Task) -> WireResult:
        """What changes in a working task while calls of it wait for a person."""
        call = self._identify(context)
        ids = await call.app.approvals.pending_ids(call.user, task.scope)
        if not (waiting := await call.app.approvals.named(call.user, ids[:MOST_READ])):
            return {}
        told = {"statusMessage": f"{summary(waiting)}. To answer, {how_to_answer(call)}."}
        form = form_for([each for each in waiting if not each.was_shown])
        if form is None or not has_dialogs(context, call):
            return told
        if not is_modern(context):
            return told | {"status": "input_required"}
        # Every poll repeats the request, but the dialog opened with the first.
        if any(each.dialog_at is None for each in waiting if each.id in form.ids):
            await call.app.approvals.mark_in_dialog(call.user, form.ids)
        return told | {"status": "input_required", **dialogs.input_requests(form)}

    async def _keep_asking(self, context: Context, task: Task) -> None:
        """A legacy client is asked while it waits for the task's result."""
        call, meta = self._identify(context), {RELATED_TASK: {"taskId": task.id}}
        while has_dialogs(context, call):
            ids = await call.app.approvals.gathered(call.user, task.scope, unshown=True)
            waiting = await call.app.approvals.named(call.user, ids[:MOST_READ])
            await dialogs.ask_during_call(context, call, waiting, meta)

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
