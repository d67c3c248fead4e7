"""Schedules: a saved tool, its arguments and a cron expression, with their maker's rights."""

import functools
import json
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection, Row, delete, func, insert, select

from runwright.clock import now
from runwright.errors import InvalidInput, LimitExceeded
from runwright.json_values import JsonObject
from runwright.models.prices import format_usd
from runwright.rights import Rights
from runwright.runs import lifecycle
from runwright.runs.engine.queue import QueueWriter
from runwright.runs.engine.routing import Offer, best_offer
from runwright.runs.records import Run
from runwright.runs.service import Runs
from runwright.sandbox.broker import Broker
from runwright.saved import storage, ticks, tool_run
from runwright.saved.consent import through_gate
from runwright.saved.cron import Cron
from runwright.saved.records import SavedTool, Schedule
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import schedules
from runwright.tools.service import Tools
from runwright.webhook import Webhook
from runwright.work import current_rights

T = TypeVar("T")

NEEDS_PROCESS = "It fires only while runwright is running. To keep it running, make a service of: "
GRANTS = ("mount", "pass_env", "allow_network", "allow_host", "secret")


class Schedules:
    """Manages each user's schedules. Another user's schedule looks like one that doesn't exist."""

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
        self._router = runs.router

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
        """Schedule a saved tool, with the caller's rights.

        A request `by_model` passes the gate. `will_serve` says that this process serves the queue
        or is about to, so the schedule needs no warning that nothing can fire it.
        """
        when = Cron.parse(cron, timezone)
        saved = await self._db.read(storage.find, user, tool)
        await self._tools.for_user(user).check_saved(saved.name)
        given = tool_run.checked_arguments(self._settings, saved, arguments or {})
        rights = current_rights(self._router.rights)
        row = {
            "id": secrets.token_hex(6),
            "owner": user,
            "tool": saved.name,
            "arguments": json.dumps(given, sort_keys=True),
            "cron": when.expression,
            "timezone": when.timezone,
            "firings_per_day": when.ticks_per_day,
            "max_usd": self._budget(max_usd),
            "rights": rights.to_json(),
        }

        async def store() -> Schedule:
            made = await self.get(user, await self._runs.write_queue(lambda q: self._add(q, row)))
            if made.notice is None or will_serve:
                return made.model_copy(update={"notice": NEEDS_PROCESS + rights.worker_command()})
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
        """List the user's schedules, or those of one tool, oldest first."""
        name = tool and (await self._db.read(storage.find, user, tool)).name
        return await self._load(user, *([schedules.c.tool == name] if name else []))

    async def get(self, user: str, schedule_id: str) -> Schedule:
        if found := await self._load(user, schedules.c.id == _normalized_id(schedule_id)):
            return found[0]
        raise ticks.not_found(schedule_id)

    async def notices(self) -> list[str]:
        """Describe each active schedule, of any user, that can't fire with all of its rights."""
        active = await self._load(None, schedules.c.next_run.is_not(None))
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
    ) -> Schedule:
        """Change the given fields, and give the schedule this process's rights. Not for models."""
        found = await self.get(user, schedule_id)
        changes: JsonObject = {"rights": self._router.rights.to_json()}
        if cron is not None or timezone is not None:
            when = Cron.parse(cron or found.cron, timezone or found.timezone)
            changes |= {"cron": when.expression, "timezone": when.timezone}
            changes["firings_per_day"] = when.ticks_per_day
        if arguments is not None:
            saved = await self._db.read(storage.find, user, found.tool)
            given = tool_run.checked_arguments(self._settings, saved, arguments)
            changes["arguments"] = json.dumps(given, sort_keys=True)
        if max_usd is not None:
            changes["max_usd"] = self._budget(max_usd)

        def change(schedule: ticks.LockedSchedule) -> None:
            self._check_room(schedule.queue.connection, schedule.row._asdict() | changes)
            schedule.edit(changes)

        await self._change(user, schedule_id, change)
        return await self.get(user, schedule_id)

    async def pause(self, user: str, schedule_id: str) -> Schedule:
        """Pause a schedule. A firing that has begun goes on."""
        await self._change(user, schedule_id, ticks.LockedSchedule.pause)
        return await self.get(user, schedule_id)

    async def resume(self, user: str, schedule_id: str) -> Schedule:
        await self._change(user, schedule_id, ticks.LockedSchedule.resume)
        return await self.get(user, schedule_id)

    async def run_now(self, user: str, schedule_id: str) -> str:
        """Fire a schedule now, even if it is paused. Return the run's id."""
        return await self._change(user, schedule_id, ticks.LockedSchedule.fire_now)

    async def delete(self, user: str, schedule_id: str, *, by_model: bool = False) -> Schedule:
        """Delete a schedule and cancel its unfinished firing. Return the deleted schedule."""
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

    async def on_tick(self, user: str, schedule_id: str) -> None:
        def advance(queue: QueueWriter) -> ticks.FailureAlert | None:
            return ticks.advance(queue, self._settings, user, schedule_id)

        self._send_alert(await self._runs.write_queue(advance, is_tick=True))

    async def on_firing_end(self, run: Run) -> None:
        """Record the firing's result and start any overdue one, without waiting for a tick."""
        await self.on_tick(run.user, run.spec["schedule_id"])

    def on_firing_stranded(self, run: Run) -> None:
        """Tell the webhook that no process can run a firing that is due."""
        fields = {
            "schedule_id": run.spec["schedule_id"],
            "tool": run.spec["tool"],
            "run_id": run.id,
        }
        text = f"runwright: a schedule of {run.spec['tool']} is due, and no process can run it."
        self._webhook.send("schedule_unserved", run.user, text, **fields)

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

    def _add(self, queue: QueueWriter, row: JsonObject) -> str:
        connection, user = queue.connection, row["owner"]
        storage.lock(connection, user)
        storage.find(connection, user, row["tool"])
        self._check_room(connection, row)
        initial = {"created_at": now(), "last_run_counted": True, "failures": 0, "skipped": 0}
        connection.execute(insert(schedules), row | initial)
        schedule = ticks.lock(queue, self._settings, user, row["id"])
        schedule.set_next_tick(now())
        schedule.save()
        return str(row["id"])

    async def _change(
        self, user: str, schedule_id: str, change: Callable[[ticks.LockedSchedule], T]
    ) -> T:
        def write(queue: QueueWriter) -> tuple[T, ticks.LockedSchedule]:
            schedule = ticks.lock(queue, self._settings, user, _normalized_id(schedule_id))
            result = change(schedule)
            schedule.save()
            return result, schedule

        result, schedule = await self._runs.write_queue(write)
        self._send_alert(schedule.alert)
        return result

    def _send_alert(self, alert: ticks.FailureAlert | None) -> None:
        """Tell the webhook that a schedule keeps failing. The error's text may be private."""
        if alert:
            fields = {k: v for k, v in vars(alert).items() if k not in ("user", "is_paused")}
            text = f"runwright: a schedule of {alert.tool} keeps failing"
            text += ", and is paused." if alert.is_paused else "."
            event = "schedule_paused" if alert.is_paused else "schedule_failing"
            self._webhook.send(event, alert.user, text, **fields)

    async def _load(self, user: str | None, *conditions: Any) -> list[Schedule]:
        """Load the schedules that meet the conditions. With no user, load every user's."""
        query = (
            select(schedules, lifecycle.SHOWN_STATUS, runs.c.waiting_for)
            .outerjoin(runs, runs.c.id == schedules.c.last_run_id)
            .where(*([schedules.c.owner == user] if user else []), *conditions)
            .order_by(schedules.c.created_at)
        )

        def read(connection: Connection) -> list[tuple[Row[Any], SavedTool]]:
            find = functools.cache(functools.partial(storage.find, connection))
            return [(row, find(row.owner, row.tool)) for row in connection.execute(query).all()]

        offers = await self._router.serving()
        found = await self._db.read(read)
        return [self._schedule(row, self._notice(row, tool, offers)) for row, tool in found]

    def _notice(self, row: Row[Any], tool: SavedTool, offers: list[Offer]) -> str | None:
        """Explain why an active schedule can't fire, or will fire with fewer rights."""
        if row.next_run is None:
            return None
        given = Rights.from_json(row.rights)
        rights = given.inside_tool(tool.name, tool.uses, None)
        needs = tool_run.needs_of(tool, given)
        edit = f"To give it this command's rights: runwright schedules edit {row.id}"
        if (best := best_offer(offers, rights, needs)) is None:
            problem = f"It won't fire. {self._router.explain_no_process(given, needs)}"
            return problem if given == self._router.rights else f"{problem}\n{edit}"
        if row.status == "queued" and row.waiting_for:
            return str(row.waiting_for)
        if lost := [name for name in best.withheld(rights, needs) if name in GRANTS]:
            had = ", ".join(map(given.describe, lost))
            return f"It was made with {had}, and no running process has all of that. {edit}"
        return None

    def _schedule(self, row: Row[Any], notice: str | None) -> Schedule:
        cron = Cron(row.cron, row.timezone)
        derived = {
            "schedule_id": row.id,
            "arguments": json.loads(row.arguments),
            "meaning": cron.meaning,
            "state": "active" if row.next_run else "paused",
            "next_run": row.next_run and cron.local(row.next_run),
            "last_status": row.status,
        }
        return Schedule(**row._asdict() | derived, notice=notice)


def _normalized_id(schedule_id: str) -> str:
    return schedule_id.strip().lower()
