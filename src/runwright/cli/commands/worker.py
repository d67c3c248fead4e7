"""`runwright worker`."""

import asyncio
import logging

import typer

from runwright.app import App
from runwright.cli.running import configure_logs, with_app
from runwright.errors import InvalidInput, Unavailable

command = typer.Typer(add_completion=False)

logger = logging.getLogger(__name__)


@command.command()
@with_app
async def worker(app: App) -> None:
    """Fire schedules, and serve queued runs and those of dead processes, until stopped.

    After SIGTERM a run goes on until its next write, for at most --drain-timeout. Then it is
    handed back to the queue.
    """
    if not app.settings.serve_runs:
        raise InvalidInput("A worker only serves runs. Unset RUNWRIGHT_SERVE_RUNS for it.")
    configure_logs(app.settings, service=True)
    try:
        app.models.provider.require()
    except Unavailable as error:
        logger.warning("Only saved tools can run here. %s", error)
    await app.runs.start("service")
    for notice in await app.schedules.notices():
        logger.warning("The schedule %s", notice)
    logger.info("Serving runs", extra={"slots": app.settings.max_parallel_runs})
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        app.tools.sends.close()
        logger.info("Draining")
        await app.runs.drain(app.settings.drain_timeout)
