"""`runwright worker`."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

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
    async with serving_runs(app):
        await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def serving_runs(app: App) -> AsyncIterator[None]:
    """Serve runs until the block ends or is cancelled, and then drain them."""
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
    with contextlib.suppress(asyncio.CancelledError):  # A signal is the normal way to stop.
        yield
    app.tools.sends.close()
    logger.info("Draining")
    await app.runs.drain(app.settings.drain_timeout)
