"""Schedules: a saved tool, its arguments and when it fires, with their maker's rights."""

import asyncio
import contextlib
import functools
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sqlalchemy import Connection, Row, func, insert, select

from runwright.clock import now
from runwright.errors import InvalidInput, LimitExceeded, NotFound
from runwright.json_values import JsonObject
from runwright.models.prices import format_usd
from runwright.rights import Rights
from runwright.runs.engine.queue import QueueWriter
from runwright.runs.records import Run
from runwright.runs.service import Runs
from runwright.sandbox.broker import Broker
from runwright.saved import storage, tool_run
from runwright.saved.consent import through_gate
from runwright.saved.grants import missing_grants
from runwright.saved.records import NewSchedule, SavedTool, Schedule
from runwright.saved.schedules import ticks, watcher, webhooks
from runwright.saved.schedules.cron import Cron
from runwright.saved.schedules.folders import Watch
from runwright.saved.schedules.listing import ScheduleListing, describe_when, first_steps
from runwright.saved.schedules.zones import zone_name
from runwright.settings.saved import SavedSettings
from runwright.store.database import Database
from runwright.store.notifications import notify
from runwright.store.tables.saved import WATCH_TOPIC, schedules
from runwright.tools.service import Tools
from runwright.work import current_rights

T = TypeVar("T")

NEEDS_PROCESS = "It fires only while runwright is running. To keep it running: "
ASK_THE_USER = "Have the user change it with `runwright schedules`."


class Schedules:
    """Manages each user's schedules. Another user's schedule looks like one that doesn't exist."""

    def __init__(
        self,
        settings: SavedSettings,
        base_url: str,
        db: Database,
        tools: Tools,
        runs: Runs,
        broker_for: Callable[[str], Broker],
    ) -> None:
        self._settings = settings
        self._db = db
        self._tools = tools
        self._runs = runs
        self._broker_for = broker_for
        self._router = runs.router
        self._listing = ScheduleListing(db, runs.router, base_url)

    async def create(
        self,
        user: str,
        tool: str,
        cron: str | None = None,
        arguments: JsonObject | None = None,
        timezone: str | None = None,
        *,
        webhook: str | None = None,
        watch: str | None = None,
        secret: str | None = None,
        max_usd: float | None = None,
        by_model: bool = False,
        will_serve: bool = False,
    ) -> Schedule:
        """Schedule a saved tool, with the caller's rights.

        A request `by_model` passes the gate. `will_serve` says that this process serves the queue
        or is about to, so the schedule needs no warning that nothing can fire it.
        """
        saved = await self._db.read(storage.find, user, tool)
        new = NewSchedule(cron, arguments, timezone, webhook, watch, max_usd, secret)
        row = await self.prepare(user, saved, new)

        async def store() -> Schedule:
            await self._runs.write_queue(lambda queue: self.add(queue, row))
            return await self.introduce(row, by_model=by_model, will_serve=will_serve)

        if not by_model:
            return await store()
        await self._db.read(self._check_room, row)
        shown = {
            "tool": saved.name,
            "version": saved.version,
            "when": describe_when(row),
            "arguments": json.loads(row["arguments"]),
            "uses": saved.uses,
            "code": saved.code,
        }
        return await through_gate(self._broker_for(user), "schedule_create", shown, store, Schedule)

    async def prepare(self, user: str, tool: SavedTool, new: NewSchedule) -> JsonObject:
        """Check a new schedule, and return the row for `add`. The tool need not be saved yet."""
        if sum(each is not None for each in (new.cron, new.webhook, new.watch)) != 1:
            raise InvalidInput("Give one of cron, webhook and watch.")
        if new.secret is not None and new.webhook is None:
            raise InvalidInput("Only a webhook has a secret.")
        await self._tools.for_user(user).check_saved(tool.name, tool.as_tool())
        rights, home = current_rights(self._router.rights), self._settings.home
        row: JsonObject = {"id": secrets.token_hex(6), "owner": user, "tool": tool.name}
        row |= {"rights": rights.to_json(), "max_usd": self._budget(new.max_usd)}
        row |= {"cron": "", "firings_per_day": 0, "webhook": None, "watch": None}
        row["missing_flags"] = list(missing_grants(tool, rights, user).values())
        if new.cron is not None:
            row |= _times(Cron.parse(new.cron, new.timezone))
        else:
            row["timezone"] = zone_name(new.timezone)
        if new.webhook is not None:
            row["webhook"] = kind = webhooks.checked_kind(new.webhook)
            # A secret of ours would make it look ready, while it refuses every delivery.
            is_awaited = new.secret is None and kind in webhooks.CHOOSE_THEIR_SECRET
            row["secret"] = None if is_awaited else webhooks.checked_secret(kind, new.secret)
        if new.watch is not None:
            its_rights = rights.inside_tool(tool.name, tool.uses, tool.mounts)
            watch = await asyncio.to_thread(Watch.checked, new.watch, its_rights, home)
            try:
                row |= {"watch": str(watch), "files": await asyncio.to_thread(watch.files, home)}
            except OSError as error:
                raise InvalidInput(f"Can't read {watch.folder}: {error.strerror}.") from None
        return row | self._arguments(tool, new.arguments or {})

    def add(self, queue: QueueWriter, row: JsonObject) -> str:
        """Store a prepared schedule inside the caller's transaction, and return its id."""
        connection, user = queue.connection, row["owner"]
        storage.lock(connection, user)
        storage.find(connection, user, row["tool"])
        self._check_room(connection, row)
        initial = {"created_at": now(), "last_run_counted": True, "failures": 0, "skipped": 0}
        connection.execute(insert(schedules), row | initial)
        watcher.remember(connection, user, row["id"], row.get("files", ()))
        self.change_within(queue, user, row["id"], lambda schedule: schedule.set_next_tick(now()))
        if not row["cron"]:
            notify(connection, WATCH_TOPIC)
        return str(row["id"])

    async def introduce(self, row: JsonObject, *, by_model: bool, will_serve: bool) -> Schedule:
        """Return a new schedule, with what its maker must know as its notice."""
        made = await self.get(row["owner"], row["id"], with_secret=not by_model)
        notice = made.notice
        has_service = any(each.role == "service" for each in await self._router.serving())
        if not has_service and (notice is None or will_serve):
            command = Rights.from_json(row["rights"]).worker_command()
            notice = NEEDS_PROCESS + command.replace("worker", "service install", 1)
        lines = filter(None, [*first_steps(row, by_model=by_model), notice])
        return made.model_copy(update={"notice": "\n".join(lines) or None})

    async def all(self, user: str, tool: str | None = None) -> list[Schedule]:
        """List the user's schedules, or those of one tool, oldest first."""
        name = tool and (await self._db.read(storage.find, user, tool)).name
        return await self._listing.load(user, *([schedules.c.tool == name] if name else []))

    async def get(self, user: str, schedule_id: str, *, with_secret: bool = False) -> Schedule:
        this = schedules.c.id == _normalized_id(schedule_id)
        if found := await self._listing.load(user, this, with_secret=with_secret):
            return found[0]
        raise await self._db.read(ticks.not_found, user, schedule_id)

    async def named(self, user: str, ids: Sequence[str]) -> list[Schedule]:
        """List those of the user's schedules that have these ids, oldest first."""
        return await self._listing.load(user, schedules.c.id.in_(ids))

    async def notices(self) -> list[str]:
        """Describe each active schedule, of any user, that can't fire with all of its rights."""
        active = await self._listing.load(None, ~schedules.c.is_paused)
        return [
            f"{each.schedule_id} ({each.tool}): {each.notice}" for each in active if each.notice
        ]

    async def edit(
        self,
        user: str,
        schedule_id: str,
        *,
        cron: str | None = None,
        timezone: str | None = None,
        arguments: JsonObject | None = None,
        max_usd: float | None = None,
        keep_rights: bool = False,
    ) -> Schedule:
        """Change the given fields, and give the schedule this process's rights. Not for models."""
        found = await self.get(user, schedule_id)
        changes = await self._changes(user, found, cron, timezone, arguments)
        if not keep_rights:
            changes["rights"] = self._router.rights.to_json()
        if max_usd is not None:
            changes["max_usd"] = self._budget(max_usd)
        await self.change(user, schedule_id, functools.partial(self.store_edit, changes=changes))
        return await self.get(user, schedule_id, with_secret=True)

    async def update(
        self,
        user: str,
        schedule_id: str,
        *,
        cron: str | None = None,
        timezone: str | None = None,
        arguments: JsonObject | None = None,
        paused: bool | None = None,
        run_now: bool = False,
    ) -> Schedule:
        """Change a schedule for a model, through the gate, whole or not at all. Its rights stay."""
        found, ours = await self.get(user, schedule_id), current_rights(self._router.rights)
        changes = await self._changes(user, found, cron, timezone, arguments)
        if not (changes or run_now or paused is not None):
            raise InvalidInput("Give one of cron, timezone, arguments, paused and run_now.")
        if changes or run_now or not paused:
            rows = await self._db.read(ticks.schedules_of_tool, user, found.tool)
            this = [row for row in rows if row.id == found.schedule_id]
            ticks.check_rights(this, ours, ASK_THE_USER)

        def change(schedule: ticks.LockedSchedule) -> None:
            if changes or run_now or not paused:  # A person may have edited it during the wait.
                ticks.check_rights([schedule.row], ours, ASK_THE_USER)
            if changes:
                self.store_edit(schedule, changes)
            if paused:
                schedule.pause()
            elif paused is not None:
                schedule.resume()
            if run_now:
                schedule.fire_now()

        async def store() -> Schedule:
            await self.change(user, schedule_id, change)
            return await self.get(user, schedule_id)

        shown = found.model_dump(include={"schedule_id", "tool", "meaning", "arguments"})
        asked = {
            "new_time": describe_when(found.model_dump() | changes) if cron or timezone else None,
            "new_arguments": arguments,
            "paused": paused,
            "run_now": run_now or None,
        }
        shown |= {name: value for name, value in asked.items() if value is not None}
        return await through_gate(self._broker_for(user), "schedule_update", shown, store, Schedule)

    async def pause(self, user: str, schedule_id: str) -> Schedule:
        """Pause a schedule. A firing that has begun goes on."""
        await self.change(user, schedule_id, ticks.LockedSchedule.pause)
        return await self.get(user, schedule_id)

    async def resume(self, user: str, schedule_id: str) -> Schedule:
        await self.change(user, schedule_id, ticks.LockedSchedule.resume)
        return await self.get(user, schedule_id)

    async def run_now(self, user: str, schedule_id: str) -> str:
        """Fire a schedule now, even if it is paused. Return the run's id."""
        return await self.change(user, schedule_id, ticks.LockedSchedule.fire_now)

    async def delete(self, user: str, schedule_id: str, *, by_model: bool = False) -> Schedule:
        """Delete a schedule and cancel its unfinished firing. Return the deleted schedule."""
        found = await self.get(user, schedule_id)

        async def store() -> Schedule:
            await self.change(user, schedule_id, ticks.LockedSchedule.delete)
            return found

        if not by_model:
            return await store()
        shown = found.model_dump(include={"schedule_id", "tool", "meaning", "arguments"})
        shown |= {"drops_waiting_events": count} if (count := found.waiting_events) else {}
        return await through_gate(self._broker_for(user), "schedule_delete", shown, store, Schedule)

    async def on_tick(self, user: str, schedule_id: str) -> None:
        """Record a schedule's ended firing, and fire it if it is due. Ignore a deleted schedule."""
        with contextlib.suppress(NotFound):
            await self.fire_with(user, schedule_id, ticks.LockedSchedule.advance)

    async def watch_folders(self) -> None:
        rights, home = self._router.rights, self._settings.home
        await watcher.FolderWatcher(self._db, rights, home, self.fire_with).run()

    async def on_firing_end(self, run: Run) -> None:
        """Record the firing's result and start any overdue one, without waiting for a tick."""
        await self.on_tick(run.user, run.spec["schedule_id"])

    def _budget(self, max_usd: float | None) -> float:
        ceiling = self._settings.max_usd_per_run
        if max_usd is not None and not 0 <= max_usd <= ceiling:
            raise InvalidInput(
                f"max_usd must be from 0 to {format_usd(ceiling)} (MAX_USD_PER_RUN)."
            )
        return min(self._settings.max_usd_per_firing, ceiling) if max_usd is None else max_usd

    def _check_room(self, connection: Connection, row: JsonObject) -> None:
        usage = select(func.count(), func.coalesce(func.sum(schedules.c.firings_per_day), 0))
        others = usage.where(schedules.c.owner == row["owner"], schedules.c.id != row["id"])
        count, firings = connection.execute(others).one()
        if count >= self._settings.max_schedules:
            raise LimitExceeded(
                f"You have {count:,} schedules, which is the limit (--max-schedules). Delete one."
            )
        total, most = firings + row["firings_per_day"], self._settings.max_firings_per_day
        if total > most:
            raise LimitExceeded(
                f"Your schedules would fire {total:,} times a day, and the limit is {most:,} "
                "(--max-firings-per-day). Let this one fire less often, or delete another."
            )

    def _arguments(self, tool: SavedTool, arguments: JsonObject) -> JsonObject:
        given = tool_run.checked_arguments(self._settings, tool, arguments)
        return {"arguments": json.dumps(given, sort_keys=True)}

    async def _changes(
        self,
        user: str,
        found: Schedule,
        cron: str | None,
        timezone: str | None,
        arguments: JsonObject | None,
    ) -> JsonObject:
        """Check the fields that are given, and return them as columns."""
        changes: JsonObject = {}
        if found.cron and (cron is not None or timezone is not None):
            changes = _times(Cron.parse(cron or found.cron, timezone or found.timezone))
        elif cron is not None:
            raise InvalidInput("This schedule fires for events. Add another for set times.")
        elif timezone is not None:
            changes = {"timezone": zone_name(timezone)}
        if arguments is not None:
            saved = await self._db.read(storage.find, user, found.tool)
            changes |= self._arguments(saved, arguments)
        return changes

    def store_edit(self, schedule: ticks.LockedSchedule, changes: JsonObject) -> None:
        self._check_room(schedule.connection, schedule.row._asdict() | changes)
        schedule.edit(changes)

    async def change(
        self,
        user: str,
        schedule_id: str,
        change: Callable[[ticks.LockedSchedule], T],
        *,
        is_tick: bool = False,
    ) -> T:
        """Call `change` with the locked schedule, and store what it has changed."""

        return await self._runs.write_queue(
            lambda queue: self.change_within(queue, user, schedule_id, change), is_tick=is_tick
        )

    def change_within(
        self,
        queue: QueueWriter,
        user: str,
        schedule_id: str,
        change: Callable[[ticks.LockedSchedule], T],
    ) -> T:
        """Do as `change` does, inside the caller's transaction."""
        schedule = ticks.lock(queue, self._settings, user, _normalized_id(schedule_id))
        result = change(schedule)
        schedule.save()
        return result

    async def fire_with(
        self, user: str, schedule_id: str, change: Callable[[ticks.LockedSchedule], T]
    ) -> T:
        """Make a change that no person waits for. A run that it starts goes to a service."""
        return await self.change(user, schedule_id, change, is_tick=True)


def is_same_schedule(stored: Row[Any], row: JsonObject) -> bool:
    """Say whether a prepared schedule would fire at the same times, with the same arguments."""
    names = ("cron", "webhook", "watch", "timezone", "arguments")
    return all(getattr(stored, name) == row[name] for name in names)


def _times(when: Cron) -> JsonObject:
    return {
        "cron": when.expression,
        "timezone": when.timezone,
        "firings_per_day": when.ticks_per_day,
    }


def _normalized_id(schedule_id: str) -> str:
    return schedule_id.strip().lower()
