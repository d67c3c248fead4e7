"""Describes schedules to users: when each fires, what it needs, and what keeps it from firing."""

import functools
import json
from collections.abc import Mapping
from typing import Any
from zoneinfo import ZoneInfo

from sqlalchemy import Connection, Row, select

from runwright.json_values import JsonObject
from runwright.rights import Rights
from runwright.runs import lifecycle
from runwright.runs.engine.routing import Offer, RunRouter, best_offer
from runwright.saved import storage, tool_run
from runwright.saved.grants import how_to_grant
from runwright.saved.records import SavedTool, Schedule
from runwright.saved.schedules import events
from runwright.saved.schedules.cron import Cron
from runwright.store.database import Database
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import schedules

GRANTS = ("mount", "pass_env", "allow_network", "allow_host", "secret")


class ScheduleListing:
    def __init__(self, db: Database, router: RunRouter, base_url: str) -> None:
        self._db = db
        self._router = router
        self._base_url = base_url

    async def load(
        self, user: str | None, *conditions: Any, with_secret: bool = False
    ) -> list[Schedule]:
        """Load the schedules that meet the conditions. With no user, load every user's."""
        query = (
            select(schedules, lifecycle.SHOWN_STATUS, runs.c.waiting_for, events.WAITING)
            .outerjoin(runs, runs.c.id == schedules.c.last_run_id)
            .where(*([schedules.c.owner == user] if user else []), *conditions)
            .order_by(schedules.c.created_at)
        )

        def read(connection: Connection) -> list[tuple[Row[Any], SavedTool]]:
            find = functools.cache(functools.partial(storage.find, connection))
            return [(row, find(row.owner, row.tool)) for row in connection.execute(query).all()]

        offers = await self._router.serving()
        found = await self._db.read(read)
        return [
            self._schedule(row, self._notice(row, tool, offers), with_secret) for row, tool in found
        ]

    def _notice(self, row: Row[Any], tool: SavedTool, offers: list[Offer]) -> str | None:
        """Explain why an active schedule can't fire, or will fire with fewer rights."""
        if row.is_paused:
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

    def _schedule(self, row: Row[Any], notice: str | None, with_secret: bool) -> Schedule:
        zone = ZoneInfo(row.timezone)
        derived = {
            "schedule_id": row.id,
            "arguments": json.loads(row.arguments),
            "cron": row.cron or None,
            "url": row.webhook and f"{self._base_url}/hooks/{row.id}",
            "secret": row.secret if with_secret else None,
            "meaning": _meaning(row._mapping),
            "state": "paused" if row.is_paused else "active",
            "next_run": row.due_at and row.due_at.astimezone(zone),
            "retry_at": row.retry_at and row.retry_at.astimezone(zone),
            "last_status": row.status,
            "problem": row.misfit or row.problem,
        }
        return Schedule(**row._asdict() | derived, notice=notice)


def describe_when(row: Mapping[Any, Any]) -> str:
    """Say when a schedule fires, for the person who approves it."""
    return f"{_meaning(row)} ({', '.join(filter(None, (row['cron'], row['timezone'])))})"


def first_steps(row: JsonObject, *, by_model: bool) -> list[str]:
    """Say what the maker of a schedule must know or do."""
    steps = [how_to_grant(row["missing_flags"], row["id"])] if row["missing_flags"] else []
    if count := len(row.get("files", ())):
        steps.append(
            f"The files that are there already ({count:,}) start no run, unless they change."
        )
    if not row["webhook"]:
        return steps
    command = f"runwright schedules secret {row['id']}"
    steps.append("Deliveries arrive while the service, `web` or `serve --http` is running.")
    if row["secret"] is None:
        steps.append(
            f"{row['webhook'].title()} chooses the secret. Store it with `{command} --set`."
        )
    elif by_model:
        steps.append(f"The sender needs its secret, which the user gets with `{command}`.")
    return steps


def _meaning(row: Mapping[Any, Any]) -> str:
    if row["cron"]:
        return Cron(row["cron"], row["timezone"]).meaning
    if row.get("webhook"):
        return f"On each delivery of a {row['webhook']} webhook"
    return f"When a file arrives or changes at {row['watch']}"
