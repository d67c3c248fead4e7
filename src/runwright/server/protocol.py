"""Builds the MCP server from toolsets. The SDK speaks both the legacy and the modern protocol."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any, Literal

from mcp.server import CallNext, HandlerResult, Server

from runwright import __version__
from runwright.app import App
from runwright.errors import explain
from runwright.server.calls import Observer
from runwright.server.handlers.context import Context, Identify
from runwright.server.handlers.resources import serve_prompts, serve_resources
from runwright.server.handlers.saved import SavedToolHandlers
from runwright.server.handlers.tasks import TaskHandlers
from runwright.server.handlers.tools import ToolHandlers
from runwright.server.instructions import open_incidents
from runwright.server.toolset import Toolset

# A client's first calls come at once, and should not wait behind the imports that runs need.
RUNS_DELAY_SECONDS = 2

logger = logging.getLogger(__name__)


def build_server(
    toolsets: Sequence[Toolset],
    instructions: str,
    identify: Identify,
    saved: SavedToolHandlers | None,
    observe: Observer | None = None,
) -> Server[Any]:
    server: Server[Any] = Server(
        "runwright",
        version=__version__,
        instructions=instructions or None,
        # No argument is mirrored in a header. Without this, each HTTP call lists all tools.
        get_tool_input_schema=lambda _name: None,
    )

    async def tell_of_incidents(ctx: Context, call_next: CallNext) -> HandlerResult:
        result = await call_next(ctx)
        if ctx.method in ("initialize", "server/discover") and isinstance(result, dict):
            call = identify(ctx)
            # They come first, since hosts cut long instructions.
            if told := await open_incidents(call.app, call.user):
                return result | {"instructions": told + instructions}
        return result

    server.middleware.append(tell_of_incidents)
    ToolHandlers(toolsets, identify, observe, saved).serve(server)
    TaskHandlers(identify).serve(server)
    serve_resources(server, toolsets, identify)
    serve_prompts(server, toolsets, identify)
    return server


async def serve_runs(app: App, role: Literal["service", "server"]) -> None:
    """Start to work on queued and orphaned runs, beside answering requests."""
    await asyncio.sleep(RUNS_DELAY_SECONDS)
    try:
        await app.runs.start(role)
    except Exception as error:
        logger.warning("Runs left by other processes are not served. %s", explain(error))
