"""Exports a user's jobs to a folder, and plans how to apply one."""

import asyncio
from functools import partial
from pathlib import Path

from sqlalchemy import Connection, select

from runwright.notebooks.formats.files import full_path
from runwright.runs.service import Runs
from runwright.saved import storage
from runwright.saved.job_files import formats, stored
from runwright.saved.job_files.applying import FolderPlanner
from runwright.saved.job_files.exporting import FolderExport, SeenFiles
from runwright.saved.job_files.hiding import SecretHider
from runwright.saved.job_files.plan import ApplyPlan
from runwright.saved.job_files.records import Exported
from runwright.saved.job_files.schedules import SchedulePlanner
from runwright.saved.schedules.service import Schedules
from runwright.saved.versions.drafts import Drafts
from runwright.settings.saved import SavedSettings
from runwright.store.database import Database
from runwright.store.tables.saved import schedules


class JobFiles:
    """Exports and applies folders of jobs. Only a person does that, so it needs no approval."""

    def __init__(
        self,
        settings: SavedSettings,
        db: Database,
        runs: Runs,
        drafts: Drafts,
        schedules: Schedules,
    ) -> None:
        self._settings = settings
        self._db = db
        self._runs = runs
        self._drafts = drafts
        self._schedules = schedules

    async def export(
        self, user: str, folder: str | Path, *, state: bool, prune: bool, force: bool
    ) -> Exported:
        path, rights = full_path(folder), self._runs.router.rights

        def export(connection: Connection) -> Exported:
            writer = FolderExport(connection, self._settings, rights, user, path, force)
            return writer.run(with_state=state, prune=prune)

        return await self._db.read(export)

    async def plan(
        self, user: str, folder: str | Path, *, state: bool, prune: bool, force: bool
    ) -> ApplyPlan:
        """Checks all files, and works out what would change. A tool that changes is imported."""
        settings, path, rights = self._settings, full_path(folder), self._runs.router.rights
        jobs = await asyncio.to_thread(formats.read_folder, settings, path, with_state=state)

        def read(connection: Connection) -> FolderPlanner:
            # This is read first, so that any later change makes the plan's transaction refuse.
            before = stored.read_jobs(connection, user, state)
            note = partial(SeenFiles(settings.home, user).add, jobs.contents())
            plan = ApplyPlan(self._runs, user, before, state, note, notes=jobs.notes)
            hider = SecretHider(connection, settings.home, rights, user)
            rows = connection.execute(select(schedules).filter_by(owner=user)).all()
            timing = SchedulePlanner(self._db, self._schedules, rights, hider, plan, rows, prune)
            live = {tool.name: tool for tool in storage.latest(connection, user)}
            facts = (path, live, stored.read_rules(connection, user), prune, force)
            return FolderPlanner(settings, rights, self._drafts, hider, timing, plan, *facts)

        planner = await self._db.read(read)
        await planner.run(jobs)
        return planner.plan
