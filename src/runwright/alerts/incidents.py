"""Answers "is everything all right?". It works with no other process running."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, bindparam, false, func, select, update
from sqlalchemy.exc import DBAPIError

from runwright.alerts.causes import CauseFinder
from runwright.alerts.records import Cause, HomeStatus, Incident, JobHealth, StoredRow
from runwright.alerts.unfired import served_by
from runwright.clock import now
from runwright.errors import Unavailable
from runwright.settings.core import CoreSettings
from runwright.settings.hosts import SecretGrant
from runwright.store.database import Database
from runwright.store.files import try_writing
from runwright.store.presence import Presence
from runwright.store.tables.alerts import incidents
from runwright.store.tables.operations import processes
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import saved_runs, schedules
from runwright.store.tables.tools import tool_calls

CALLS_SEARCHED = 10_000
MEND_STORAGE = "Free some space, or start the database. Then check with `runwright doctor`."

_SUCCESSES = (
    select(runs.c.finished_at)
    .join(saved_runs)
    .where(saved_runs.c.owner == schedules.c.owner, saved_runs.c.tool == schedules.c.tool)
    .where(saved_runs.c.schedule_id == schedules.c.id, saved_runs.c.ending == "completed")
    .where(runs.c.finished_at <= bindparam("now", callable_=now))  # The clock may be set back.
    .order_by(saved_runs.c.created_at.desc())
)
# Once that run has been pruned, its tick is all that is known.
_LAST_SUCCESS = func.coalesce(
    _SUCCESSES.limit(1).scalar_subquery(), schedules.c.succeeded_tick
).label("last_success")


class Incidents:
    def __init__(
        self, settings: CoreSettings, db: Callable[[], Database], presence: Callable[[], Presence]
    ) -> None:
        """`db` opens the database on first use, so that a failure to open it is an incident too."""
        self.finder = CauseFinder()
        self._settings = settings
        self._db = db
        self._presence = presence

    async def open(self, user: str) -> list[Incident]:
        """Lists the user's open incidents."""
        return (await self._look(user, is_whole=False)).incidents

    async def status(self, user: str) -> HomeStatus:
        """Returns the open incidents and each job's health. It also tries a database write."""
        return await self._look(user, is_whole=True)

    async def counts(self) -> Counter[str]:
        """Counts the open incidents of all users, by kind."""
        return Counter(each.kind for each in (await self._look(None, is_whole=False)).incidents)

    async def last_request(self, user: str, grant: SecretGrant) -> StoredRow | None:
        """Returns the `server`, `status` and `started_at` of a secret's host's last reply."""
        calls = tool_calls.c
        query = select(*calls["server", "status", "started_at"]).where(calls.owner == user)
        query = query.order_by(calls.started_at.desc()).limit(CALLS_SEARCHED)
        rows = await self._db().read(lambda connection: connection.execute(query).all())
        replies = (row for row in rows if row.status)
        return next((row for row in replies if grant.pattern.matches_server(row.server)), None)

    async def drop_dead_processes(self) -> None:
        query = select(processes.c.id)
        if ids := await self._db().read(lambda connection: connection.scalars(query).all()):
            await self._presence().dead_among(ids)

    def storage_cause(self, error: Exception | None) -> Cause | None:
        """Explains an error of the database, or else tries whether the home can be written."""
        detail = str(error) if error else None
        if isinstance(error, DBAPIError):
            detail = f"The database can't be written: {str(error.orig).splitlines()[0]}."
        try:
            try_writing(self._settings.home)
        except OSError as fault:
            detail = f"The home can't be written: {fault.strerror}. Is its disk full?"
        if detail is None:
            return None
        return Cause(self._settings.user, "storage", "storage", None, detail, MEND_STORAGE, now())

    async def _look(self, user: str | None, *, is_whole: bool) -> HomeStatus:
        found, error = HomeStatus(ok=False, incidents=[], jobs=[], served_by=None), None
        try:
            await self.drop_dead_processes()
            found = await self._db().read(self._read, user, is_whole)
            if is_whole:
                await asyncio.to_thread(self._change_nothing)
        except (Unavailable, DBAPIError, OSError) as fault:
            error = fault
        if cause := self.storage_cause(error):
            listed = [cause.as_incident(), *found.incidents]
            return found.model_copy(update={"ok": False, "incidents": listed})
        return found

    def _change_nothing(self) -> None:
        with self._db().writing() as connection:  # Unlike `write`, this starts no pruning.
            connection.execute(update(incidents).where(false()).values(event=None))

    def _read(self, connection: Connection, user: str | None, is_whole: bool) -> HomeStatus:
        causes, opened = self.finder.find(connection, user), {}
        if causes:
            query = select(*incidents.c["subject", "opened_at"])
            rows = connection.execute(query.filter_by(owner=user, closed_at=None))
            opened = {row.subject: row.opened_at for row in rows}
        listed = [each.as_incident(opened.get(each.subject)) for each in causes]
        server = served_by(connection)
        jobs = _jobs(connection, user, causes, server is not None) if is_whole else []
        return HomeStatus(ok=not listed, incidents=listed, jobs=jobs, served_by=server)


def _jobs(
    connection: Connection, user: str | None, causes: list[Cause], is_served: bool
) -> list[JobHealth]:
    # A cause names its schedule, or else it holds for each schedule of its tool.
    kinds = {each.schedule_id or each.job: each.kind for each in reversed(causes)}
    query = select(*schedules.c["id", "tool", "is_paused", "due_at"], _LAST_SUCCESS)
    jobs = []
    for row in connection.execute(query.filter_by(owner=user).order_by(schedules.c.created_at)):
        working = "stopped" if not is_served else "ok" if row.last_success else "new"
        health: Any = kinds.get(row.id) or kinds.get(row.tool)
        health = health or ("paused" if row.is_paused else working)
        times = {"last_success": row.last_success, "next_run": row.due_at}
        jobs.append(JobHealth(tool=row.tool, schedule_id=row.id, health=health, **times))
    return jobs
