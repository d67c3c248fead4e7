"""`runwright serve`."""

import asyncio
import contextlib

import typer

from runwright.app import App
from runwright.cli.running import with_app

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def serve(app: App) -> None:
    """Run the MCP server, on standard input and output."""
    from runwright.server.stdio import serve_stdio
    from runwright.server.toolsets import load_toolsets

    with contextlib.suppress(asyncio.CancelledError):
        await serve_stdio(app, load_toolsets(app.settings.toolsets))
