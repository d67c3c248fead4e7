"""Saved tools in the Python API."""

import builtins
from pathlib import Path
from typing import TYPE_CHECKING

from runwright.api.base import UserApi, logger, logging_notices
from runwright.errors import InvalidInput
from runwright.gate.results import ToolResult
from runwright.json_values import JsonObject
from runwright.saved.dry.results import DryRunResult
from runwright.saved.job_files.records import Applied, Exported
from runwright.saved.records import (
    Deleted,
    NewTool,
    PastRun,
    SavedTool,
    SaveResult,
    Upgraded,
)
from runwright.saved.reports.overview_records import ToolOverview
from runwright.tools.source import SAVED

if TYPE_CHECKING:
    from runwright.planner.saving.repair import Repaired


class SavedApi(UserApi):
    """Saves code as typed tools of the server `saved`, and runs them."""

    async def save(
        self,
        name: str,
        code: str | None = None,
        *,
        path: str | Path | None = None,
        notebook_id: str | None = None,
        description: str | None = None,
        example: JsonObject | None = None,
        uses: builtins.list[str] | None = None,
        keep_rules: bool = False,
        force: bool = False,
    ) -> SaveResult:
        """Save a module with a `main`, a file or a notebook. An `example` is dry-run first.

        `keep_rules` gives it the live version's rules. Only with `force` may it break a schedule or
        a calling tool.
        """
        if sum(each is not None for each in (code, path, notebook_id)) != 1:
            raise InvalidInput("Give one of code, path and notebook_id.")
        if path is not None:
            _, code = await self._app.saved.read_file(path)
        if notebook_id is not None:
            code = await self._app.saved.notebook_as_file(self._user, notebook_id)
        new = NewTool(name, str(code), description, example, uses)
        with logging_notices():
            return await self._app.saved.save(self._user, new, force=force, keep_rules=keep_rules)

    async def test(
        self,
        name: str,
        code: str | None = None,
        *,
        path: str | Path | None = None,
        arguments: JsonObject | None = None,
        against: int | None = None,
        schedule_id: str | None = None,
    ) -> DryRunResult:
        """Try a tool, or new code for it, with no write: now, or `against` so many past runs.

        With `schedule_id`, it is tried as that schedule's next firing.
        """
        if path is not None:
            if code is not None:
                raise InvalidInput("Give code or path, not both.")
            _, code = await self._app.saved.read_file(path)
        with logging_notices():
            return await self._app.saved.test(
                self._user,
                name,
                code=code,
                arguments=arguments,
                against=against,
                schedule_id=schedule_id,
            )

    async def restore(self, name: str, version: int, *, force: bool = False) -> SaveResult:
        """Make an earlier version the live one again, with its rules and locked packages."""
        return await self._app.saved.restore(self._user, name, version, force=force)

    async def repair(
        self, name: str, *, hint: str | None = None, max_usd: float = 0.5, max_tries: int = 4
    ) -> "Repaired":
        """Have the planner's model mend a tool. Its `proposal` is an approval, which waits."""
        return await self._app.planner.repair(
            self._user, name, hint=hint, max_usd=max_usd, max_tries=max_tries
        )

    async def overview(self, name: str, version: int | None = None) -> ToolOverview:
        """Return a tool's code, versions, state, schedules, incidents and last runs."""
        return await self._app.saved.overview(self._user, name, version)

    async def export(
        self, folder: str | Path, *, state: bool = False, prune: bool = False, force: bool = False
    ) -> Exported:
        """Write all tools, their packages, schedules and rules to a folder, as plain files."""
        return await self._app.job_files.export(
            self._user, folder, state=state, prune=prune, force=force
        )

    async def apply(
        self,
        folder: str | Path,
        *,
        dry_run: bool = False,
        widen: bool = False,
        prune: bool = False,
        state: bool = False,
        force: bool = False,
    ) -> Applied:
        """Make the tools, schedules and rules match a folder, all or nothing.

        Only with `widen` may a job do more than before, and only `prune` deletes anything.
        """
        plan = await self._app.job_files.plan(
            self._user, folder, state=state, prune=prune, force=force
        )
        return plan.preview if dry_run else await plan.apply(widen=widen)

    async def upgrade(
        self, name: str, *, keep_rules: bool = False, force: bool = False
    ) -> Upgraded:
        """Save a new version of a tool, locked to the newest packages that fit."""
        return await self._app.saved.upgrade(self._user, name, keep_rules=keep_rules, force=force)

    async def list(self) -> builtins.list[SavedTool]:
        """The latest version of each tool."""
        return await self._app.saved.latest(self._user)

    async def get(self, name: str, version: int | None = None) -> SavedTool:
        """Return a version of a tool, by default the latest. Its `code` can be saved again."""
        return await self._app.saved.get(self._user, name, version)

    async def versions(self, name: str, limit: int = 100) -> builtins.list[SavedTool]:
        """List a tool's versions, newest first."""
        return await self._app.saved.versions(self._user, name, limit)

    async def call(self, name: str, arguments: JsonObject | None = None) -> ToolResult:
        """Call a tool in this process, and return its result."""
        with logging_notices():
            return await self._app.tools.for_user(self._user).call(SAVED, name, arguments or {})

    async def start(
        self,
        name: str,
        arguments: JsonObject | None = None,
        *,
        version: int | None = None,
        max_usd: float | None = None,
    ) -> str:
        """Queue a run of a tool, which outlasts this process. Return the id for `runs.wait`."""
        return await self._app.saved.start(
            self._user, name, arguments or {}, version=version, max_usd=max_usd
        )

    async def history(self, name: str, limit: int = 50) -> builtins.list[PastRun]:
        """List a tool's runs, including scheduled ones, newest first."""
        return await self._app.saved.history(self._user, name, limit)

    async def state(self, name: str) -> JsonObject:
        """Return what the tool's code finds in `sandbox_py.state`."""
        return await self._app.saved.state(self._user, name)

    async def set_state(self, name: str, state: JsonObject) -> None:
        """Replace a tool's state."""
        await self._app.saved.set_state(self._user, name, state)

    async def delete(self, name: str) -> Deleted:
        """Delete a tool with its versions, state and schedules, and cancel its runs."""
        deleted = await self._app.saved.delete(self._user, name)
        for each in await self._app.incidents.open(self._user):
            if each.kind == "missing_tool":
                logger.warning("The job %s will fail. %s", each.tool, each.cause)
        return deleted
