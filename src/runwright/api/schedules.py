"""Schedules and their events in the Python API."""

import builtins
from pathlib import Path

from runwright.api.base import UserApi
from runwright.json_values import JsonObject
from runwright.saved.records import EventState, Schedule, ScheduleEvent


class SchedulesApi(UserApi):
    """Manages schedules. They fire in `runwright worker`, `serve` or `web`, not in this process."""

    async def create(
        self,
        tool: str,
        cron: str | None = None,
        arguments: JsonObject | None = None,
        *,
        webhook: str | None = None,
        watch: str | Path | None = None,
        secret: str | None = None,
        timezone: str | None = None,
        max_usd: float | None = None,
    ) -> Schedule:
        """Run a saved tool at each tick of `cron`, for each `webhook`, or for the files of `watch`.

        The time zone is this machine's, unless one is given. A webhook has a `url` and a `secret`.
        """
        return await self._app.schedules.create(
            self._user,
            tool,
            cron,
            arguments,
            timezone,
            webhook=webhook,
            watch=None if watch is None else str(watch),
            secret=secret,
            max_usd=max_usd,
        )

    async def list(self, tool: str | None = None) -> builtins.list[Schedule]:
        """List the schedules, oldest first."""
        return await self._app.schedules.all(self._user, tool)

    async def edit(
        self,
        schedule_id: str,
        *,
        cron: str | None = None,
        timezone: str | None = None,
        arguments: JsonObject | None = None,
        max_usd: float | None = None,
    ) -> Schedule:
        """Change the given fields of a schedule, and give it this client's rights."""
        return await self._app.schedules.edit(
            self._user,
            schedule_id,
            cron=cron,
            timezone=timezone,
            arguments=arguments,
            max_usd=max_usd,
        )

    async def pause(self, schedule_id: str) -> Schedule:
        """Pause a schedule. A firing that has begun goes on."""
        return await self._app.schedules.pause(self._user, schedule_id)

    async def resume(self, schedule_id: str) -> Schedule:
        """Resume a schedule, and try what has failed at once. Ticks in the pause are skipped."""
        return await self._app.schedules.resume(self._user, schedule_id)

    async def run(self, schedule_id: str) -> str:
        """Fire a schedule now, as a retry if it is failing. Return the id for `runs.wait`."""
        return await self._app.schedules.run_now(self._user, schedule_id)

    async def delete(self, schedule_id: str) -> None:
        """Delete a schedule, and cancel its unfinished firing."""
        await self._app.schedules.delete(self._user, schedule_id)

    async def secret(self, schedule_id: str) -> str:
        """Return a webhook's secret."""
        return await self._app.triggers.secret(self._user, schedule_id)

    async def set_secret(self, schedule_id: str, secret: str | None = None) -> str:
        """Store the secret that a webhook's sender has chosen, or else a new one, and return it."""
        return await self._app.triggers.set_secret(self._user, schedule_id, secret)

    async def events(
        self, schedule_id: str, state: EventState | None = None, limit: int = 50
    ) -> builtins.list[ScheduleEvent]:
        """List the events of a webhook or a watched folder, newest first."""
        return await self._app.triggers.events(self._user, schedule_id, state, limit)

    async def replay(self, event_id: str) -> ScheduleEvent:
        """Have an event handled again. If it was done, its writes are sent anew."""
        return await self._app.triggers.replay(self._user, event_id)

    async def skip(self, event_id: str) -> ScheduleEvent:
        """Give up an event that waits or has failed."""
        return await self._app.triggers.skip(self._user, event_id)
