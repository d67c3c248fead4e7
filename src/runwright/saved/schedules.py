"""Schedules: a saved tool, its arguments and a cron expression, with their maker's profile."""

import json
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection, Row, delete, func, insert, select

from runwright.errors import InvalidInput, LimitExceeded
from runwright.models.prices import format_usd
from runwright.runs import lifecycle
from runwright.runs.engine.queue import QueueWriter
from runwright.runs.records import Run
from runwright.runs.service import Runs
from runwright.sandbox.broker import Broker
from runwright.saved import storage, ticks, tool_run
from runwright.saved.consent import through_gate
from runwright.saved.cron import Cron
from runwright.saved.records import Schedule
from runwright.settings import Settings
from runwright.settings.profile import Profile
from runwright.store.database import Database
from runwright.store.schema import now
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import schedules
from runwright.tools.service import Tools
from runwright.tools.source import JsonObject
from runwright.webhook import Webhook

T = TypeVar("T")

NEEDS_PROCESS = "It fires only while runwright is running. To keep it running, make a service of: "
NO_PROCESS = "No running process can fire it, so it won't fire until you start one: "


class Schedules:
    """Another user's schedule looks like one that doesn't exist."""

    def __init__(
        self,
        settings: Settings,
        db: Database,
        tools: Tools,
        runs: Runs,
        webhook: Webhook,
        broker_for: Callable[[str], Broker],
    ) -> None:
        self._settings = settings
        self._db = db
        self._tools = tools
        self._runs = runs
        self._webhook = webhook
        self._broker_for = broker_for
        self._profile = Profile.of(settings)

    async def create(
        self,
        user: str,
        tool: str,
        cron: str,
        arguments: JsonObject | None = None,
        timezone: str | None = None,
        *,
        max_usd: float | None = None,
        by_model: bool = False,
        will_serve: bool = False,
    ) -> Schedule:
        """`will_serve` says that this process serves the queue, or is about to."""
        when = Cron.parse(cron, timezone)
        saved = await self._db.read(storage.find, user, tool)
        await self._tools.for_user(user).check_saved(saved.name)
        given = tool_run.checked_arguments(self._settings, saved, arguments or {})
        row = {
            "id": secrets.token_hex(6),
            "owner": user,
            "tool": saved.name,
            "arguments": json.dumps(given, sort_keys=True),
            "cron": when.expression,
            "timezone": when.timezone,
            "firings_per_day": when.ticks_per_day,
            "max_usd": self._budget(max_usd),
            "profile": self._profile.digest,
            "profile_parts": self._profile.parts,
        }

        async def store() -> Schedule:
            made = await self.get(user, await self._runs.write_queue(lambda q: self._add(q, row)))
            if made.notice is None or will_serve:
                return made.model_copy(update={"notice": NEEDS_PROCESS + self._profile.command()})
            return made

        if not by_model:
            return await store()
        await self._db.read(self._check_room, row)
        shown = {
            "tool": saved.name,
            "version": saved.version,
            "when": f"{when.meaning} ({when.expression}, {when.timezone})",
            "arguments": given,
            "uses": saved.uses,
            "code": saved.code,
        }
        return await through_gate(self._broker_for(user), "schedule_create", shown, store, Schedule)

    async def all(self, user: str, tool: str | None = None) -> list[Schedule]:
        """Oldest first."""
        name = tool and (await self._db.read(storage.find, user, tool)).name
        return await self._described(user, *([schedules.c.tool == name] if name else []))

    async def get(self, user: str, schedule_id: str) -> Schedule:
        if found := await self._described(user, schedules.c.id == _cleaned(schedule_id)):
            return found[0]
        raise ticks.not_found(schedule_id)

    async def missing_workers(self) -> list[str]:
        """The commands to start, so that every user's active schedules fire."""
        query = select(schedules.c.profile, schedules.c.profile_parts).where(
            schedules.c.next_run.is_not(None)
        )
        rows = await self._db.read(lambda connection: connection.execute(query).all())
        profiles = {row.profile: row.profile_parts for row in rows}
        return [
            self._worker_command(parts)
            for digest, parts in profiles.items()
            if not await self._runs.is_served(digest)
        ]

    async def pause(self, user: str, schedule_id: str) -> Schedule:
        """A firing that has begun goes on."""
        await self._change(user, schedule_id, ticks.LockedSchedule.pause)
        return await self.get(user, schedule_id)

    async def resume(self, user: str, schedule_id: str) -> Schedule:
        await self._change(user, schedule_id, ticks.LockedSchedule.resume)
        return await self.get(user, schedule_id)

    async def run_now(self, user: str, schedule_id: str) -> str:
        """Fires it besides its ticks, also if it is paused. Gives the run's id."""
        return await self._change(user, schedule_id, ticks.LockedSchedule.fire_now)

    async def delete(self, user: str, schedule_id: str, *, by_model: bool = False) -> Schedule:
        """Gives it as it was. A firing that hasn't ended is canceled."""
        found = await self.get(user, schedule_id)

        def remove(schedule: ticks.LockedSchedule) -> None:
            connection, row = schedule.queue.connection, schedule.row
            if row.last_run_id:
                lifecycle.cancel(connection, user, row.last_run_id, "Its schedule was deleted.")
            schedule.pause()
            connection.execute(delete(schedules).where(schedules.c.id == row.id))

        async def store() -> Schedule:
            await self._change(user, schedule_id, remove)
            return found

        if not by_model:
            return await store()
        shown = found.model_dump(include={"schedule_id", "tool", "meaning", "arguments"})
        return await through_gate(self._broker_for(user), "schedule_delete", shown, store, Schedule)

    async def on_timer(self, timer: str) -> None:
        write = self._runs.write_queue
        self._announce(await write(lambda queue: ticks.take_timer(queue, self._settings, timer)))

    async def on_run_end(self, run: Run) -> None:
        """Only to act sooner: the next timer does the same."""
        if schedule_id := run.spec["schedule_id"]:
            write, ids = self._runs.write_queue, (run.user, schedule_id)
            self._announce(await write(lambda queue: ticks.end_firing(queue, self._settings, *ids)))

    def _budget(self, max_usd: float | None) -> float:
        ceiling = self._settings.max_usd_per_run
        if max_usd is not None and not 0 <= max_usd <= ceiling:
            raise InvalidInput(
                f"max_usd must be from 0 to {format_usd(ceiling)} (MAX_USD_PER_RUN)."
            )
        return min(self._settings.max_usd_per_firing, ceiling) if max_usd is None else max_usd

    def _check_room(self, connection: Connection, row: JsonObject) -> None:
        usage = select(func.count(), func.coalesce(func.sum(schedules.c.firings_per_day), 0))
        count, firings = connection.execute(usage.where(schedules.c.owner == row["owner"])).one()
        if count >= self._settings.max_schedules:
            raise LimitExceeded(
                f"You have {count:,} schedules, which is the limit (--max-schedules). Delete one."
            )
        if (total := firings + row["firings_per_day"]) > (
            most := self._settings.max_firings_per_day
        ):
            raise LimitExceeded(
                f"Your schedules would fire {total:,} times a day, and the limit is {most:,} "
                "(--max-firings-per-day). Let this one fire less often, or delete another."
            )

    def _add(self, queue: QueueWriter, row: JsonObject) -> str:
        connection, user = queue.connection, row["owner"]
        storage.lock(connection, user)
        storage.find(connection, user, row["tool"])
        self._check_room(connection, row)
        unused = {"created_at": now(), "last_run_counted": True, "failures": 0, "skipped": 0}
        connection.execute(insert(schedules), row | unused)
        schedule = ticks.lock(queue, self._settings, user, row["id"])
        schedule.arm(now())
        schedule.save()
        return str(row["id"])

    async def _change(
        self, user: str, schedule_id: str, change: Callable[[ticks.LockedSchedule], T]
    ) -> T:
        def write(queue: QueueWriter) -> tuple[T, ticks.LockedSchedule]:
            schedule = ticks.lock(queue, self._settings, user, _cleaned(schedule_id))
            result = change(schedule)
            schedule.save()
            return result, schedule

        result, schedule = await self._runs.write_queue(write)
        self._announce(schedule.paused)
        if schedule.row.timer and schedule["timer"] != schedule.row.timer:
            await self._runs.drop_timers([schedule.row.timer])
        return result

    def _announce(self, paused: ticks.Paused | None) -> None:
        """An error's text may hold data, so the webhook gets only its code."""
        if paused:
            fields = {name: value for name, value in vars(paused).items() if name != "user"}
            text = f"runwright: a schedule of {paused.tool} keeps failing, and is paused."
            self._webhook.send("schedule_paused", paused.user, text, **fields)

    async def _described(self, user: str, *conditions: Any) -> list[Schedule]:
        query = (
            select(schedules, lifecycle.SHOWN_STATUS)
            .outerjoin(runs, runs.c.id == schedules.c.last_run_id)
            .where(schedules.c.owner == user, *conditions)
            .order_by(schedules.c.created_at)
        )
        rows = await self._db.read(lambda connection: connection.execute(query).all())
        profiles = {row.profile for row in rows if row.next_run}
        unserved = {each for each in profiles if not await self._runs.is_served(each)}
        return [self._schedule(row, row.profile in unserved) for row in rows]

    def _worker_command(self, parts: JsonObject) -> str:
        return Profile(parts=parts).command(beside=self._profile)

    def _schedule(self, row: Row[Any], is_unserved: bool) -> Schedule:
        cron, notice = Cron(row.cron, row.timezone), None
        if is_unserved and row.next_run:
            notice = NO_PROCESS + self._worker_command(row.profile_parts)
        derived = {
            "schedule_id": row.id,
            "arguments": json.loads(row.arguments),
            "meaning": cron.meaning,
            "state": "active" if row.next_run else "paused",
            "next_run": row.next_run and cron.local(row.next_run),
            "last_status": row.status,
        }
        return Schedule(**row._asdict() | derived, notice=notice)


def _cleaned(schedule_id: str) -> str:
    return schedule_id.strip().lower()
