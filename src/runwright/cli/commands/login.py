"""`runwright login`."""

from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.running import with_app

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def login(
    app: App,
    server: Annotated[str, typer.Argument(help="Its name in the MCP config.")],
    scope: Annotated[list[str] | None, typer.Option(help="Ask for this scope too.")] = None,
    forget: Annotated[bool, typer.Option("--forget", help="Sign out instead.")] = False,
) -> None:
    """Sign in to an MCP server with OAuth, in your browser."""
    if forget:
        await app.tools.logout(app.settings.user, server)
        print(f"Signed out of {server}.")
        return
    count = await app.tools.login(app.settings.user, server, scopes=scope or ())
    print(f"Signed in to {server}. Tools that it lists: {count}.")
