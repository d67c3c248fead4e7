"""What code can ask of runwright: tools, HTTP requests, models and earlier results.

This file also works alone, outside the sandbox, once `register_tool_caller` has been called.
"""

from __future__ import annotations

import base64
import contextvars
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

__all__ = [
    "FetchError",
    "ToolError",
    "call_tool",
    "each",
    "fetch",
    "job",
    "once",
    "outputs",
    "register_tool_caller",
    "spawn",
    "state",
]

ToolResult = dict[str, Any]
ToolCaller = Callable[[str, str, dict[str, Any]], "ToolResult | Awaitable[ToolResult]"]

outputs: Mapping[str, Any] = {}
"""The whole results of a planner task's earlier steps, by key."""

state: dict[str, Any] = {}
"""A saved tool's JSON memory. Change it in place: it is kept if the run succeeds."""

_tool_caller: ToolCaller | None = None
_spawner: Callable[[str, dict[str, Any]], Awaitable[str]] | None = None
_ask_host: Callable[..., Awaitable[Any]] | None = None
_fetcher: Callable[..., Awaitable[Any]] | None = None
_notifier: Callable[[str], Awaitable[None]] | None = None
_each: Callable[..., Awaitable[list[Any]]] | None = None
_link: Any = None
_open_once = contextvars.ContextVar("once", default="")


class Headers(dict[str, str]):
    """HTTP headers. Names are stored in lower case, and are looked up in any case."""

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(name.lower())

    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


class JobEvent:
    """The webhook, or the files of a watched folder, that a firing is for."""

    def __init__(
        self, headers: Any = (), query: Any = (), body: str = "", paths: Iterable[str] = ()
    ) -> None:
        self.headers = Headers(headers)
        self.query: dict[str, str] = dict(query)
        self.body = base64.b64decode(body)
        self.paths = [Path(each) for each in paths]

    def json(self) -> Any:
        """Parses the body. From a form, as GitHub and Slack may send, it parses `payload`."""
        if self.body.startswith(b"payload="):
            from urllib.parse import parse_qs

            return json.loads(parse_qs(self.body.decode())["payload"][0])
        return json.loads(self.body)


class _Job:
    """Facts about the present run of a saved tool."""

    scheduled_at: datetime | None = None
    """The tick of this firing, or else the time when the call began. None outside a saved tool."""
    since: datetime | None = None
    """That time in the last firing of the same schedule that succeeded, if there was one."""
    dry_run: bool = False
    """Whether this is a test or a save's example, whose writes are held back."""
    event: Any = None
    """The `JobEvent` that started this firing. None if a tick or a call did."""

    async def notify(self, text: str) -> None:
        """Sends `text` to the person's --notify, with no approval. A retry doesn't repeat it."""
        if _notifier is None:
            raise RuntimeError("job.notify works only in runwright's sandbox.")
        await _notifier(text)


job = _Job()


class ToolError(RuntimeError):
    """A call failed and the code didn't check its result, or a call was never awaited.

    `outcome` is `refused` if nothing was sent, and `unknown` if a write may have taken effect.
    """

    __module__ = "sandbox_py"

    def __init__(self, message: str, outcome: str = "failed", error_code: str | None = None):
        super().__init__(message)
        self.outcome = outcome
        self.error_code = error_code


class FetchError(ToolError):
    """An HTTP request got no reply, or an error status that the code didn't check."""

    __module__ = "sandbox_py"


def register_tool_caller(caller: ToolCaller) -> None:
    """Send every tool call to `caller(server, tool, arguments)`, which may be async."""
    global _tool_caller
    _tool_caller = caller


async def call_tool(
    server: str, tool: str, arguments: Mapping[str, Any] | None = None
) -> ToolResult:
    """Call a tool by its exact names. The result has `successful`, `data` and `error`.

    In the sandbox, a failed result that the code doesn't check raises `ToolError`.
    """
    if _tool_caller is None:
        raise RuntimeError("No tool caller is registered. Call register_tool_caller first.")
    result = _tool_caller(server, tool, dict(arguments or {}))
    return await result if inspect.isawaitable(result) else result


async def fetch(url: str, **options: Any) -> Any:
    """An HTTP request to an allowed host. The reply has `status`, `headers`, `text` and `json()`.

    The options are `method`, `headers`, `params`, `auth`, `timeout`, `follow_redirects`, and one
    of `json`, `data` (a form) and `content`. With a body, the method defaults to POST.
    """
    if _fetcher is None:
        raise RuntimeError("fetch works only in runwright's cells and plans.")
    return await _fetcher(url, **options)


async def once(name: str, function: Callable[[], Any]) -> Any:
    """Call `function`, which may be async, and give its JSON result. A replay reuses the result."""
    if not callable(function):
        raise TypeError("once takes a function, as in `await once('now', time.time)`.")
    earlier = await _ask_host("recall", name=name) if _ask_host else {}
    if "value" in earlier:
        return earlier["value"]
    token = _open_once.set(earlier.get("key", ""))
    try:
        value = function()
        value = await value if inspect.isawaitable(value) else value
    finally:
        _open_once.reset(token)
    try:
        value = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise TypeError(f"once({name!r}) must give JSON data, such as text: {error}.") from None
    if _ask_host and "key" in earlier:
        await _ask_host("keep", key=earlier["key"], value=value)
    return value


async def each(
    items: Iterable[Any], function: Callable[[Any], Any], key: Callable[[Any], Any] | None = None
) -> list[Any]:
    """Calls `function` for each item that a saved tool hasn't handled yet, and gives the results.

    `key` names an item, the same in every run. An item that raises doesn't stop the others: the
    run fails at its end, and the next run tries that item again.
    """
    if _each is None:
        raise RuntimeError("each works only in runwright's sandbox.")
    return await _each(items, function, key)


async def spawn(task: str, mode: str = "single", **options: Any) -> str:
    """Run a task on one or more models, and give the merged answer."""
    if _spawner is None:
        raise RuntimeError("spawn works only in runwright's cells and plans.")
    return await _spawner(task, {"mode": mode, **options})
