"""Ends `serve` on stdio, or `web`, without cutting off a write."""

from runwright.app import App

LAST_STEP_SECONDS = 1
"""How long a run gets to store what its last write has done."""


async def finish_writes(app: App) -> None:
    """Starts no new write, and waits at most `drain_timeout` for those in flight."""
    await app.tools.sends.finish(timeout := app.settings.drain_timeout)
    if "runs" in vars(app):
        await app.runs.drain(min(LAST_STEP_SECONDS, timeout))
