"""`runwright connect`."""

import sys
import threading
import webbrowser
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.running import with_app

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def connect(
    app: App,
    provider: Annotated[str, typer.Argument(help="gmail, slack, or a toolkit switched on.")],
    browser: Annotated[bool, typer.Option(help="Open the page, besides printing it.")] = True,
) -> None:
    """Sign in to Slack, Gmail or another provider, through Composio."""
    providers, user = app.tools.providers, app.settings.user
    sign_in = await providers.start(user, provider)
    print("Sign in on this page. Waiting for you…", file=sys.stderr)
    print(sign_in.url, flush=True)
    if browser:
        # Some browsers block until they are closed.
        threading.Thread(target=webbrowser.open, args=(sign_in.url,), daemon=True).start()
    await providers.finish(user, provider, sign_in.account_id)
    print(f"Connected {provider} for {user}.")
