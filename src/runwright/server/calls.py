"""Runs one tool call: turns errors into refusals, logs the outcome, and reports progress."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from runwright.concurrency import alongside, wait_until_set
from runwright.errors import InvalidInput, explain
from runwright.server.results import WireResult, refusal, tool_result
from runwright.server.schemas import parse_arguments
from runwright.server.toolset import Call, DeclaredTool
from runwright.unicode import without_surrogates

T = TypeVar("T")
SendProgress = Callable[[float, str], Awaitable[None]]
Observer = Callable[[str, str, float], None]
"""Receives each call's tool name, outcome and duration in seconds."""

LOGGED_IDS = {"run_id": "run_id", "sessionId": "notebook_id"}
MAX_ID_LOGGED = 64
WORKING = "Working"

logger = logging.getLogger(__name__)


async def run_tool(
    tool: DeclaredTool, call: Call, sent: Mapping[str, Any] | None, observe: Observer | None
) -> WireResult:
    started = time.perf_counter()
    outcome, known = "cancelled", dict(sent or {})
    try:
        arguments = parse_arguments(tool.arguments_type, sent)
        result = tool_result(
            await tool.run(call, arguments), call.images, call.app.settings.result_limit
        )
        known |= result["structuredContent"]
        outcome = "ok"
        return result
    except Exception as error:
        outcome = "refused" if isinstance(error, InvalidInput) else "error"
        return refusal(explain(error))
    finally:
        seconds = time.perf_counter() - started
        ids = {
            name: str(known[key])[:MAX_ID_LOGGED]
            for key, name in LOGGED_IDS.items()
            if key in known
        }
        facts = {"user": call.user, "tool": tool.name, "outcome": outcome, **ids}
        logger.info("%s: %s", tool.name, outcome, extra=facts | {"ms": round(seconds * 1000, 1)})
        if observe:
            observe(tool.name, outcome, seconds)


async def run_with_progress(
    work: Coroutine[Any, Any, T], call: Call, send: SendProgress | None
) -> T:
    """Await `work`, and send progress when it has news or has been silent for too long.

    The work runs as a task of its own, which is cancelled only once. Under the SDK's cancel scope,
    every await of its clean-up would be cancelled too.
    """
    async with alongside(work) as task:
        if send is not None:
            await _report_until_done(task, call, send)
        return await asyncio.shield(task)


async def _report_until_done(task: asyncio.Task[Any], call: Call, send: SendProgress) -> None:
    started = time.perf_counter()
    latest, tenths = WORKING, 0
    woken = asyncio.Event()

    def note(message: str) -> None:
        nonlocal latest
        latest = message
        woken.set()

    call.progress = note
    task.add_done_callback(lambda _: woken.set())
    while not task.done():
        await wait_until_set(woken, call.app.settings.progress_interval)
        woken.clear()
        if not task.done():
            # Progress must grow with each message, and Gemini CLI shows all of its digits.
            tenths = max(tenths + 1, round((time.perf_counter() - started) * 10))
            await send(tenths / 10, without_surrogates(latest))
