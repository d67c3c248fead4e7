"""Handles `tasks/*`, which is in the core of 2025-11-25 (legacy) and a later extension (modern)."""

from datetime import datetime, timedelta
from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp.server import CallNext, HandlerResult, Server

from runwright.clock import now
from runwright.concurrency import alongside
from runwright.errors import InvalidInput
from runwright.operations.records import Operation
from runwright.server import tasks
from runwright.server.approvals import dialogs
from runwright.server.approvals.forms import form_for
from runwright.server.handlers.context import (
    Context,
    Identify,
    has_dialogs,
    is_modern,
    is_terminal,
    protocol_errors,
)
from runwright.server.results import WireResult
from runwright.server.toolset import Call
from runwright.server.waiting import MAX_APPROVALS_READ, pending_approvals, waiting_status
from runwright.unicode import without_surrogates

EXTENSION = "io.modelcontextprotocol/tasks"
RELATED_TASK = "io.modelcontextprotocol/related-task"
LEGACY_VERSION = "2025-11-25"
POLL_INTERVAL_MS = 500
PAGE_SIZE = 100
STATUSES = {"canceled": "cancelled", "interrupted": "failed"}
"""MCP's names for the ends of an operation, where they differ from ours."""

TaskParams = types.GetTaskRequestParams


class TaskUpdate(types.GetTaskRequestParams):
    input_responses: types.InputResponses | None = None


class TaskHandlers:
    def __init__(self, identify: Identify) -> None:
        self._identify = identify

    def serve(self, server: Server[Any]) -> None:
        server.add_request_handler("tasks/get", TaskParams, self._get)
        server.add_request_handler("tasks/cancel", TaskParams, self._cancel)
        server.add_request_handler("tasks/result", TaskParams, self._result)
        server.add_request_handler("tasks/list", types.PaginatedRequestParams, self._list)
        server.add_request_handler("tasks/update", TaskUpdate, self._update)
        server.extensions[EXTENSION] = {}
        server.middleware.append(_advertise_to_legacy_clients)

    async def _get(self, context: Context, params: TaskParams) -> WireResult:
        call = self._caller(context)
        with protocol_errors():
            task = await tasks.get(call, params.task_id)
            answer = modern_task(task) if is_modern(context) else legacy_task(task)
            if not task.has_ended:
                return answer | await self._waiting(context, task)
            if not is_modern(context):
                return answer
            if task.state in ("completed", "failed"):
                answer["result"] = {**await tasks.result(call, task), "resultType": "complete"}
            elif task.state == "interrupted":
                answer["error"] = {"code": types.INTERNAL_ERROR, "message": tasks.message_of(task)}
            return answer

    async def _cancel(self, context: Context, params: TaskParams) -> WireResult:
        call = self._caller(context)
        with protocol_errors():
            task, ended_now = await tasks.cancel(call, params.task_id)
            if is_modern(context):
                return {}
            if not ended_now:
                raise InvalidInput("The task can't be cancelled: it has already ended.")
            return legacy_task(task)

    async def _result(self, context: Context, params: TaskParams) -> WireResult:
        call = self._caller(context, modern=False)
        with protocol_errors():
            task = await tasks.get(call, params.task_id)
            async with alongside(self._keep_asking(context, task)):
                task = await tasks.wait(call, params.task_id)
            return {**await tasks.result(call, task), "_meta": {RELATED_TASK: {"taskId": task.id}}}

    async def _list(self, context: Context, params: types.PaginatedRequestParams) -> WireResult:
        call = self._caller(context, modern=False)
        with protocol_errors():
            found = await tasks.newest(call, params.cursor, PAGE_SIZE)
        more = {"nextCursor": found[-1].id} if len(found) == PAGE_SIZE else {}
        return {"tasks": [legacy_task(task) for task in found], **more}

    async def _update(self, context: Context, params: TaskUpdate) -> WireResult:
        """Take a modern client's answers. Those to unknown or closed approvals are ignored."""
        call = self._caller(context, modern=True)
        with protocol_errors():
            await tasks.get(call, params.task_id)
            responses = params.input_responses or {}
            await dialogs.take_answers(context, call, responses)
        return {}

    async def _waiting(self, context: Context, task: Operation) -> WireResult:
        """Give the fields that change in a working task while it waits for approvals."""
        call = self._identify(context)
        if not (waiting := await pending_approvals(call, await tasks.scopes_of(call, task))):
            return {}
        status = {"statusMessage": waiting_status(call, waiting)}
        new = [each for each in waiting if not each.was_shown]
        form = form_for(new, is_terminal=is_terminal(context), can_ask_again=False)
        if form is None or not has_dialogs(context, call):
            return status
        if not is_modern(context):
            return status | {"status": "input_required"}
        # Every poll repeats the request, but the dialog opened with the first.
        if any(each.dialog_at is None for each in waiting if each.id in form.ids):
            await call.app.approvals.mark_in_dialog(call.user, form.ids)
        return status | {"status": "input_required", **dialogs.input_requests(form)}

    async def _keep_asking(self, context: Context, task: Operation) -> None:
        """Send dialogs to a legacy client for as long as it waits for the task's result."""
        call, meta = self._identify(context), {RELATED_TASK: {"taskId": task.id}}
        while has_dialogs(context, call):
            ids = await call.app.approvals.gathered(call.user, tasks.scope_of(task), unshown=True)
            waiting = await call.app.approvals.named(call.user, ids[:MAX_APPROVALS_READ])
            await dialogs.ask_during_call(context, call, waiting, meta)

    def _caller(self, context: Context, *, modern: bool | None = None) -> Call:
        """Identify the caller. Give `modern` for a method that only one protocol has."""
        if modern is not None and modern != is_modern(context):
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found", context.method)
        if is_modern(context) and not takes_tasks(context):
            raise MCPError(
                types.MISSING_REQUIRED_CLIENT_CAPABILITY,
                f"Declare the extension {EXTENSION} in the request's client capabilities.",
                {"requiredCapabilities": {"extensions": {EXTENSION: {}}}},
            )
        return self._identify(context)


def takes_tasks(context: Context) -> bool:
    """Whether this modern request declares the extension."""
    capabilities = context.session.client_capabilities if is_modern(context) else None
    return capabilities is not None and EXTENSION in (capabilities.extensions or {})


def legacy_task(task: Operation) -> WireResult:
    return _describe(task, "ttl", "pollInterval")


def modern_task(task: Operation) -> WireResult:
    """Describe a task to a modern client, where a refused call counts as completed."""
    refused = {"status": "completed"} if task.state == "failed" else {}
    return _describe(task, "ttlMs", "pollIntervalMs") | refused


def _describe(task: Operation, lifetime_key: str, interval_key: str) -> WireResult:
    message = tasks.message_of(task)
    expiry = task.expires_at or now() + timedelta(seconds=task.keep_seconds)
    return {
        "taskId": task.id,
        "status": STATUSES.get(task.state, task.state) if task.has_ended else "working",
        **({"statusMessage": without_surrogates(message)} if message else {}),
        "createdAt": _iso(task.created_at),
        "lastUpdatedAt": _iso(task.updated_at),
        lifetime_key: round((expiry - task.created_at).total_seconds() * 1000),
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
