"""Saved tools and their schedules in the Python API."""

import asyncio
import builtins
from pathlib import Path
from typing import Any

from runwright.api.area import Area
from runwright.errors import InvalidInput
from runwright.gate.results import ToolResult
from runwright.saved.records import (
    Deleted,
    NewTool,
    PastRun,
    SavedTool,
    SaveResult,
    Schedule,
    Upgraded,
)
from runwright.tools.source import SAVED

Json = dict[str, Any]


class SavedApi(Area):
    """Code that is kept as a typed tool. It is on the server `saved`."""

    async def save(
        self,
        name: str,
        code: str | None = None,
        *,
        path: str | Path | None = None,
        notebook_id: str | None = None,
        description: str | None = None,
        example: Json | None = None,
        uses: builtins.list[str] | None = None,
    ) -> SaveResult:
        """Save a module with a `main`, a file or a notebook. With `example`, only if that runs."""
        from runwright.saved.files import read_tool_file

        if sum(each is not None for each in (code, path, notebook_id)) != 1:
            raise InvalidInput("Give one of code, path and notebook_id.")
        if path is not None:
            _, code = await asyncio.to_thread(read_tool_file, self._app.settings, path)
        if notebook_id is not None:
            code = await self._app.saved.notebook_as_file(self._user, notebook_id)
        new = NewTool(name, str(code), description, example, uses)
        return await self._app.saved.save(self._user, new)

    async def upgrade(self, name: str) -> Upgraded:
        """Lock its packages at the newest versions that fit, as a new version of the tool."""
        return await self._app.saved.upgrade(self._user, name)

    async def list(self) -> builtins.list[SavedTool]:
        """The latest version of each tool."""
        return await self._app.saved.latest(self._user)

    async def get(self, name: str, version: int | None = None) -> SavedTool:
        """Its `code` is the whole file, which saves again as the same tool."""
        return await self._app.saved.get(self._user, name, version)

    async def versions(self, name: str, limit: int = 100) -> builtins.list[SavedTool]:
        """Newest first."""
        return await self._app.saved.versions(self._user, name, limit)

    async def call(self, name: str, arguments: Json | None = None) -> ToolResult:
        """Call it in this process, like any other tool."""
        return await self._app.tools.for_user(self._user).call(SAVED, name, arguments or {})

    async def start(
        self,
        name: str,
        arguments: Json | None = None,
        *,
        version: int | None = None,
        max_usd: float | None = None,
    ) -> str:
        """Queue it as a run, which outlasts this process. Gives the id for `runs.wait`."""
        return await self._app.saved.start(
            self._user, name, arguments or {}, version=version, max_usd=max_usd
        )

    async def history(self, name: str, limit: int = 50) -> builtins.list[PastRun]:
        """Its runs, firings included, newest first."""
        return await self._app.saved.history(self._user, name, limit)

    async def state(self, name: str) -> Json:
        """What its code finds in `sandbox_py.state`."""
        return await self._app.saved.state(self._user, name)

    async def set_state(self, name: str, state: Json) -> None:
        """Replace its state."""
        await self._app.saved.set_state(self._user, name, state)

    async def delete(self, name: str) -> Deleted:
        """With its versions, state and schedules. Its unfinished runs are canceled."""
        return await self._app.saved.delete(self._user, name)


class SchedulesApi(Area):
    """They fire in `runwright worker`, `serve` or `web`, never in this process."""

    async def create(
        self,
        tool: str,
        cron: str,
        arguments: Json | None = None,
        *,
        timezone: str | None = None,
        max_usd: float | None = None,
    ) -> Schedule:
        """Run a saved tool at each tick. The time zone is this machine's, unless one is given."""
        return await self._app.schedules.create(
            self._user, tool, cron, arguments, timezone, max_usd=max_usd
        )

    async def list(self, tool: str | None = None) -> builtins.list[Schedule]:
        """Oldest first."""
        return await self._app.schedules.all(self._user, tool)

    async def edit(
        self,
        schedule_id: str,
        *,
        cron: str | None = None,
        timezone: str | None = None,
        arguments: Json | None = None,
        max_usd: float | None = None,
    ) -> Schedule:
        """Give it this client's rights, and change what is given."""
        return await self._app.schedules.edit(
            self._user,
            schedule_id,
            cron=cron,
            timezone=timezone,
            arguments=arguments,
            max_usd=max_usd,
        )

    async def pause(self, schedule_id: str) -> Schedule:
        """A firing that has begun goes on."""
        return await self._app.schedules.pause(self._user, schedule_id)

    async def resume(self, schedule_id: str) -> Schedule:
        """Ticks that fell into the pause are not made up for."""
        return await self._app.schedules.resume(self._user, schedule_id)

    async def run(self, schedule_id: str) -> str:
        """Fire it now. Gives the id for `runs.wait`."""
        return await self._app.schedules.run_now(self._user, schedule_id)

    async def delete(self, schedule_id: str) -> None:
        """A firing that hasn't ended is canceled."""
        await self._app.schedules.delete(self._user, schedule_id)
