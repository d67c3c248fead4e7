"""Saved tools in the Python API."""

import builtins
from pathlib import Path

from runwright.api.base import UserApi, logger, logging_notices
from runwright.errors import InvalidInput
from runwright.gate.results import ToolResult
from runwright.json_values import JsonObject
from runwright.saved.dry.results import DryRunResult
from runwright.saved.records import (
    Deleted,
    NewTool,
    PastRun,
    SavedTool,
    SaveResult,
    Upgraded,
)
from runwright.tools.source import SAVED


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
    ) -> SaveResult:
        """Save a module with a `main`, a file or a notebook. An `example` is dry-run first."""
        if sum(each is not None for each in (code, path, notebook_id)) != 1:
            raise InvalidInput("Give one of code, path and notebook_id.")
        if path is not None:
            _, code = await self._app.saved.read_file(path)
        if notebook_id is not None:
            code = await self._app.saved.notebook_as_file(self._user, notebook_id)
        new = NewTool(name, str(code), description, example, uses)
        with logging_notices():
            return await self._app.saved.save(self._user, new)

    async def test(
        self,
        name: str,
        code: str | None = None,
        *,
        path: str | Path | None = None,
        arguments: JsonObject | None = None,
        against: int | None = None,
    ) -> DryRunResult:
        """Try a tool, or new code for it, with no write: now, or `against` so many past runs."""
        if path is not None:
            if code is not None:
                raise InvalidInput("Give code or path, not both.")
            _, code = await self._app.saved.read_file(path)
        with logging_notices():
            return await self._app.saved.test(
                self._user, name, code=code, arguments=arguments, against=against
            )

    async def upgrade(self, name: str) -> Upgraded:
        """Save a new version of a tool, locked to the newest packages that fit."""
        return await self._app.saved.upgrade(self._user, name)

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
