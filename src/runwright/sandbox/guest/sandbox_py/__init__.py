"""What code can ask of runwright: tools, models and earlier results.

This file also works alone, outside the sandbox, once `register_tool_caller` has been called.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

__all__ = ["call_tool", "outputs", "register_tool_caller", "spawn"]

ToolResult = dict[str, Any]
ToolCaller = Callable[[str, str, dict[str, Any]], "ToolResult | Awaitable[ToolResult]"]

outputs: Mapping[str, Any] = {}
"""The whole results of a planner task's earlier steps, by key."""

_tool_caller: ToolCaller | None = None
_spawner: Callable[[str, dict[str, Any]], Awaitable[str]] | None = None


def register_tool_caller(caller: ToolCaller) -> None:
    """Send every tool call to `caller(server, tool, arguments)`, which may be async."""
    global _tool_caller
    _tool_caller = caller


async def call_tool(
    server: str, tool: str, arguments: Mapping[str, Any] | None = None
) -> ToolResult:
    """Call a tool by its exact names. The result has `successful`, `data` and `error`."""
    if _tool_caller is None:
        raise RuntimeError("No tool caller is registered. Call register_tool_caller first.")
    result = _tool_caller(server, tool, dict(arguments or {}))
    return await result if inspect.isawaitable(result) else result


async def spawn(task: str, mode: str = "single", **options: Any) -> str:
    """Run a task on one or more models, and give the merged answer."""
    if _spawner is None:
        raise RuntimeError("spawn works only in runwright's cells and plans.")
    return await _spawner(task, {"mode": mode, **options})
