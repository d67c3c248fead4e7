"""Matches the schedules in a tool's file to the stored ones, and plans their changes."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sqlalchemy import Row, select

from runwright.errors import Conflict, InvalidInput
from runwright.json_values import JsonObject, canonical
from runwright.rights import Rights
from runwright.runs.engine.queue import QueueWriter
from runwright.saved.job_files.formats import blaming
from runwright.saved.job_files.hiding import SecretHider, has_mark
from runwright.saved.job_files.plan import ApplyPlan
from runwright.saved.job_files.records import JobChange, ScheduleEntry, ScheduleLimits, ToolFiles
from runwright.saved.job_files.stored import schedule_entry
from runwright.saved.records import NewSchedule, SavedTool
from runwright.saved.schedules import ticks
from runwright.saved.schedules.listing import describe_when, first_steps
from runwright.saved.schedules.service import Schedules, is_same_schedule
from runwright.store.database import Database
from runwright.store.tables.saved import schedules

PRUNE = "is not in the folder, and stays. --prune deletes it."
FILL_IN = "It has [redacted] in the place of a secret. Fill that in, or remove the entry."


@dataclass
class SchedulePlanner:
    db: Database
    service: Schedules
    rights: Rights
    hider: SecretHider
    plan: ApplyPlan
    rows: Sequence[Row[Any]]
    """The user's stored schedules."""
    prune: bool
    _touched: set[str] = field(default_factory=set)
    """The ids of the schedules that are added, deleted or given new arguments."""

    def untouched(self, name: str) -> dict[str, JsonObject]:
        """Returns the arguments that no plan has checked against the tool, by schedule."""
        rows = (row for row in self.rows if row.tool == name and row.id not in self._touched)
        return {row.id: json.loads(row.arguments) for row in rows}

    async def plan_tool(self, path: Path, files: ToolFiles, tool: SavedTool) -> dict[str, str]:
        """Returns the id that each schedule will have, by its id in the file."""
        left = {row.id: row for row in self.rows if row.tool == tool.name}
        ids: dict[str, str] = {}
        unknown = []
        for at, entry in enumerate(files.job.schedules):
            with blaming(path, "schedules", at):
                if entry.id in ids:
                    raise InvalidInput(f"The id {entry.id} is there twice. Change or remove one.")
                found = next(filter(left.__contains__, self._possible_ids(tool, entry)), None)
                if entry.id:
                    ids[entry.id] = found or ""
                if found:
                    await self._plan_edit(left.pop(found), entry, tool)
                else:
                    unknown.append((at, entry, await self._prepare(tool, entry)))
        new = []
        for at, entry, row in unknown:
            if same := next((x for x in left.values() if is_same_schedule(x, row)), None):
                with blaming(path, "schedules", at):
                    await self._plan_edit(left.pop(same.id), entry, tool)
                ids[entry.id or same.id] = same.id
            else:
                new.append((at, entry, row))
        for stored in left.values():
            self._plan_absent(stored)
        for at, entry, row in new:
            if left and not (entry.id or self.prune):
                with blaming(path, "schedules", at):
                    raise Conflict(
                        f"If this is the schedule {min(left)} with a change, add "
                        f'id = "{min(left)}". If it is another, give it a new id.'
                    )
            row["id"] = await self._free_id(tool, entry) or row["id"]
            ids[entry.id or row["id"]] = row["id"]
            self._plan_new(row, entry)
        return ids

    def _possible_ids(self, tool: SavedTool, entry: ScheduleEntry) -> list[str]:
        """Lists the ids that an entry may get: its own, or a hash if that one is taken."""
        own = hashlib.sha256(json.dumps([self.plan.user, tool.name, entry.id]).encode())
        return [entry.id, own.hexdigest()[:12]] if entry.id else []

    async def _free_id(self, tool: SavedTool, entry: ScheduleEntry) -> str | None:
        possible = self._possible_ids(tool, entry)
        query = select(schedules.c.id).where(schedules.c.id.in_(possible))
        taken = await self.db.read(lambda connection: set(connection.scalars(query)))
        return next((each for each in possible if each not in taken | self._touched), None)

    async def _prepare(self, tool: SavedTool, entry: ScheduleEntry) -> JsonObject:
        if has_mark(entry):
            raise InvalidInput(FILL_IN)
        fields = entry.model_dump(exclude={"id", "paused", "limits"})
        row = await self.service.prepare(self.plan.user, tool, NewSchedule(**fields))
        return row | {"rights": entry.limits.narrow(self.rights).to_json()}

    def _plan_new(self, row: JsonObject, entry: ScheduleEntry) -> None:
        def add(queue: QueueWriter) -> None:
            self.service.add(queue, row)
            if entry.paused:
                self._changing(row["id"], ticks.LockedSchedule.pause)(queue)

        arguments = self.hider.hidden(entry).arguments
        said = f"{row['id']}: {describe_when(row)}" + (", paused" if entry.paused else "")
        said += f", with {json.dumps(arguments, ensure_ascii=False)}" if arguments else ""
        self._touched.add(row["id"])
        # Otherwise a schedule could shed its limits by being given another id.
        given = Rights.from_json(row["rights"])
        limits = [schedule_entry(each).limits for each in self.rows if each.tool == row["tool"]]
        widens = bool(limits) and all(each.narrow(given) != given for each in limits)
        facts = {"tool": row["tool"], "summary": said, "widens": widens}
        self.plan.add(JobChange(action="add", kind="schedule", **facts), add)
        self.plan.notes += [f"{row['id']}: {each}" for each in first_steps(row, by_model=True)]

    def _plan_absent(self, row: Row[Any]) -> None:
        if not self.prune:
            self.plan.notes.append(f"The schedule {row.id} of {row.tool} {PRUNE}")
            return
        self._touched.add(row.id)
        said = f"{row.id}: {describe_when(row._mapping)}"
        change = JobChange(action="delete", kind="schedule", tool=row.tool, summary=said)
        self.plan.add(change, self._changing(row.id, ticks.LockedSchedule.delete))

    async def _plan_edit(self, row: Row[Any], entry: ScheduleEntry, tool: SavedTool) -> None:
        old, given = schedule_entry(row), Rights.from_json(row.rights)
        rights, ours = entry.limits.narrow(given), entry.limits.narrow(self.rights)
        filled = {
            "id": row.id,
            "timezone": entry.timezone or old.timezone,
            "max_usd": old.max_usd if entry.max_usd is None else entry.max_usd,
            "limits": ScheduleLimits.of(rights),
        }
        if ScheduleLimits.of(rights & ours) != ScheduleLimits.of(ours):
            self.plan.notes.append(
                f"The schedule {row.id} keeps limits that its file lacks. To give it this "
                f"command's rights: runwright schedules edit {row.id}"
            )
        if canonical(entry.arguments) == canonical(self.hider.hidden(old).arguments):
            filled["arguments"] = old.arguments
        new = entry.model_copy(update=filled)
        columns: JsonObject = {"rights": rights.to_json()} if rights != given else {}
        if _differences(old, new).keys() - {"limits", "paused"}:
            checked = await self._prepare(tool, new)
            if (checked["webhook"], checked["watch"]) != (old.webhook, old.watch):
                raise InvalidInput(
                    "A schedule's webhook or watch can't change. Give this one a new id, and have "
                    "--prune delete the old one with its events."
                )
            names = ["timezone", "max_usd", "arguments"]
            if (checked["cron"], checked["timezone"]) != (row.cron, row.timezone):
                names += ["cron", "firings_per_day"]
            columns |= {name: checked[name] for name in names}
            spelled = {
                name: checked[name] or None for name in ("cron", "webhook", "watch", "timezone")
            }
            new = new.model_copy(update=spelled | {"arguments": json.loads(checked["arguments"])})
            self._touched.add(row.id)
        if _differences(old, new):
            self._plan_change(row, old, new, columns)

    def _plan_change(
        self, row: Row[Any], old: ScheduleEntry, new: ScheduleEntry, columns: JsonObject
    ) -> None:
        def edit(schedule: ticks.LockedSchedule) -> None:
            if columns:
                self.service.store_edit(schedule, columns)
            if new.paused and not old.paused:
                schedule.pause()
            elif old.paused and not new.paused:
                schedule.resume()

        shown = _differences(self.hider.hidden(old), self.hider.hidden(new))
        said = "; ".join(f"{name} {change}" for name, change in shown.items()) or "a secret changes"
        widens = (old.paused and not new.paused) or (new.max_usd or 0) > row.max_usd
        facts = {"tool": row.tool, "summary": f"{row.id}: {said}", "widens": widens}
        self.plan.add(
            JobChange(action="change", kind="schedule", **facts), self._changing(row.id, edit)
        )

    def _changing(
        self, schedule_id: str, change: Callable[[ticks.LockedSchedule], None]
    ) -> Callable[[QueueWriter], None]:
        return lambda queue: self.service.change_within(queue, self.plan.user, schedule_id, change)


def _differences(old: ScheduleEntry, new: ScheduleEntry) -> dict[str, str]:
    before, after = (
        {k: json.dumps(v, sort_keys=True, ensure_ascii=False) for k, v in each.model_dump().items()}
        for each in (old, new)
    )
    return {
        name: f"{before[name]} -> {text}" for name, text in after.items() if text != before[name]
    }
