"""`runwright serve`."""

import asyncio
import contextlib
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.running import configure_logs, loading, with_app

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def serve(
    app: App,
    http: Annotated[
        bool, typer.Option("--http", help="Serve many users over HTTP, each with a token.")
    ] = False,
) -> None:
    """Run the MCP server, on standard input and output unless --http is given.

    With --http it serves /mcp, the web page at /, /healthz and /metrics.
    """
    with loading():
        if http:
            from runwright.server.http.serving import for_many_users, serve_http

            app.settings = for_many_users(app.settings)
        app.sandbox.prepare()
        from runwright.server.stdio import serve_stdio
        from runwright.server.toolsets import load_toolsets

        toolsets = load_toolsets(app.settings.toolsets)
    with contextlib.suppress(asyncio.CancelledError):  # A signal is the normal way to stop.
        if http:
            configure_logs(app.settings, service=True)
            await serve_http(app, toolsets)
        else:
            await serve_stdio(app, toolsets)
