"""Runs one tool call: errors become refusals, and a waiting client is kept informed."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import anyio
from pydantic import BaseModel

from runwright.server.results import WireResult, explain, refusal, sendable, tool_result
from runwright.server.toolset import Call, Tool

T = TypeVar("T")
SendProgress = Callable[[float, str], Awaitable[None]]


async def run_tool(tool: Tool, call: Call, arguments: BaseModel) -> WireResult:
    try:
        return tool_result(await tool.run(call, arguments), call.images)
    except Exception as error:
        return refusal(explain(error))


async def attend(work: Coroutine[Any, Any, T], call: Call, send: SendProgress | None) -> T:
    """Wait for `work`, and send the seconds spent whenever it has news or has long been silent.

    It runs as a task of its own, which is cancelled once. Under the SDK's cancel scope, every
    await of its clean-up would be cancelled too.
    """
    task = asyncio.create_task(work)
    try:
        if send is not None:
            await _report_until_done(task, call, send)
        return await asyncio.shield(task)
    finally:
        if task.cancel():
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])


async def _report_until_done(task: asyncio.Task[Any], call: Call, send: SendProgress) -> None:
    started = time.perf_counter()
    latest = "Working"
    woken = asyncio.Event()

    def note(message: str) -> None:
        nonlocal latest
        latest = message
        woken.set()

    call.progress = note
    task.add_done_callback(lambda _: woken.set())
    while not task.done():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(call.app.settings.progress_interval):
                await woken.wait()
        woken.clear()
        if not task.done():
            await send(time.perf_counter() - started, sendable(latest))
