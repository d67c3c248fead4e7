"""`runwright disconnect`."""

import typer

from runwright.app import App
from runwright.cli.running import with_app

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def disconnect(app: App, provider: str) -> None:
    """Revoke Composio's access to your account with Slack, Gmail or another provider."""
    user = app.settings.user
    removed = await app.tools.providers.disconnect(user, provider)
    print(f"Disconnected {provider} for {user}." if removed else f"{provider} was not connected.")
