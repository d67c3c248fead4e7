"""The service's process. It ends when it is out of date, so that its manager starts a new one."""

import asyncio
import contextlib
import logging
import os
import sys

from sqlalchemy import text

import runwright
from runwright.alerts.channels import apprise_channels
from runwright.alerts.outage import StorageOutage
from runwright.app import App
from runwright.cli.commands.worker import serving_runs
from runwright.cli.running import configure_logs
from runwright.cli.service import record
from runwright.clock import now, pause_until
from runwright.errors import RunwrightError, Unavailable
from runwright.server.http.listener import listening
from runwright.settings import Settings, load_settings
from runwright.settings.file import FILE_NAME
from runwright.settings.secrets import SECRETS_FILE
from runwright.web.application import web_page
from runwright.web.site import Site

CHECK_SECONDS = 2

logger = logging.getLogger(__name__)


async def run_service(app: App) -> None:
    """Serves runs, the page and webhooks. The runs go on while another program has the port."""
    settings, changes = app.settings, ChangeWatch(app)
    configure_logs(settings, service=True)
    if reason := await _wait_for_database(app, changes):
        logger.info("Restarting, since %s", reason)
        return
    page, url, last_problem = web_page(Site(app, is_local=True)), None, None
    is_announced = False
    async with serving_runs(app), contextlib.AsyncExitStack() as stack:
        while reason is None:
            try:
                if url is None:
                    url = await stack.enter_async_context(listening(page, settings))
                if not is_announced:  # That fails while the disk is full or the database is down.
                    await app.presence.announce_webhooks()
                    facts = {"user": settings.user, "version": runwright.__version__}
                    ours = record.RunningService(pid=os.getpid(), url=url, since=now(), **facts)
                    stack.enter_context(record.announcing(settings.home, ours))
                    is_announced = True
                    logger.info("Serving the page and webhooks at %s", url, extra={"url": url})
                record.rotate_log(settings.home)
            except (RunwrightError, OSError) as error:
                if str(error) != last_problem:
                    logger.error("Jobs still run. %s", error)
                last_problem = str(error)
            await asyncio.sleep(CHECK_SECONDS)
            reason = await changes.reason_to_restart()
        logger.info("Restarting, since %s", reason)


async def _wait_for_database(app: App, changes: "ChangeWatch") -> str | None:
    """Tells a person of a database that can't be opened, and waits for it or a reason to restart.

    With nobody to tell, it raises the database's error.
    """
    with contextlib.closing(StorageOutage(app.settings.home)) as outage:
        while (reason := await changes.reason_to_restart()) is None:
            listeners = apprise_channels(app.settings.with_secrets(), app.settings.base_url)
            try:
                await app.db.read(lambda _connection: None)
            except Unavailable as error:
                if not listeners:
                    raise
                await outage.note(app.incidents.storage_cause(error), listeners)
                await asyncio.sleep(pause_until(None, CHECK_SECONDS))
            else:
                await outage.note(None, listeners)
                break
    return reason


class ChangeWatch:
    """Notices a new release, a newer database and new settings."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._package = _versions(runwright.__file__, sys.argv[0])
        self._schema: str | None = None
        self._files: object = None

    async def reason_to_restart(self) -> str | None:
        if _versions(runwright.__file__, sys.argv[0]) != self._package:
            return "runwright was upgraded or removed"
        with contextlib.suppress(Unavailable):
            query = text("SELECT version_num FROM alembic_version")
            schema = await self._app.db.read(lambda connection: connection.scalar(query))
            if self._schema not in (None, schema):
                return "a newer runwright has migrated the database"
            self._schema = schema
        home = self._app.settings.home
        if self._files != (files := _versions(home / FILE_NAME, home / SECRETS_FILE)):
            self._files = files
            if changed := self._changed_settings():
                return f"settings have changed: {', '.join(changed)}"
        return None

    def _changed_settings(self) -> list[str]:
        """Names the settings that differ now, but for the secrets, which need no restart."""
        ours, fields = self._app.settings, Settings.model_fields
        flags = {name: getattr(ours, name) for name in fields if ours.source_of(name) == "flag"}
        try:
            new, live = load_settings(**flags), ours.with_secrets()
        except RunwrightError as error:
            logger.error("The service keeps its old settings until it is restarted. %s", error)
            return []
        in_use = vars(live) | {"database_url": ours.database_url}
        return [name for name in fields if getattr(new, name) != in_use[name]]


def _versions(*paths: str | os.PathLike[str]) -> list[tuple[int, int, int] | None]:
    """Returns something for each file that changes when the file is edited or replaced."""
    found: list[tuple[int, int, int] | None] = []
    for path in paths:
        try:
            status = os.stat(path)
            found.append((status.st_ino, status.st_mtime_ns, status.st_size))
        except OSError:
            found.append(None)
    return found
