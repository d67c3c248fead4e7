"""Lists a saved tool's runs. Reading a page takes the same time however many there are."""

import functools
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from sqlalchemy import Connection, Integer, Select, bindparam, select, union_all

from runwright.runs import lifecycle
from runwright.saved.records import PastRun
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import saved_runs

Ending = Literal["unfinished", "completed", "failed", "canceled"]
NO_SCHEDULE = "none"
"""In place of a schedule's id, this selects the runs that belong to no schedule."""
END_OF_TIME = datetime(9999, 1, 1, tzinfo=UTC)

_R = saved_runs.c
_LIMIT = bindparam("most", type_=Integer)


@dataclass(frozen=True)
class RunFilter:
    schedule_id: str | None = None
    status: Ending | None = None
    before: datetime | None = None
    fold: bool = False
    """Whether the last of a schedule's empty firings in a row stands for the others."""


def past_runs(
    connection: Connection, user: str, tool: str, limit: int, wanted: RunFilter
) -> list[PastRun]:
    """Lists the runs of the tool with exactly this name, newest first."""
    has_schedule = None if wanted.schedule_id is None else wanted.schedule_id != NO_SCHEDULE
    values = {"user": user, "name": tool, "most": limit, "schedule": wanted.schedule_id}
    values["before"] = wanted.before or END_OF_TIME
    rows = connection.execute(_details(wanted.status, has_schedule, wanted.fold), values)
    return [PastRun(**row._mapping) for row in rows]


def recent_states(connection: Connection, user: str, tool: str, limit: int) -> list[str]:
    """Says how each of a tool's last runs ended, oldest first, with empty firings folded."""
    values = {"user": user, "name": tool, "most": limit, "before": END_OF_TIME}
    return [
        "denied" if code == "denied" else status
        for status, code in reversed(connection.execute(_states(), values).all())
    ]


@functools.cache
def _details(status: Ending | None, has_schedule: bool | None, fold: bool) -> Select[Any]:
    return (
        _newest(status, has_schedule, fold)
        .add_columns(*_R["run_id", "tool", "version", "schedule_id", "tick", "created_at"])
        .add_columns(*_R["started_by", "event_id"], runs.c.title.label("task"))
        .add_columns(*runs.c["summary", "error", "error_code", "finished_at"])
        .add_columns(*([lifecycle.FOLDED] if fold else []))
        .join(saved_runs)
    )


@functools.cache
def _states() -> Select[Any]:
    return _newest(None, None, True).add_columns(runs.c.error_code)


def _newest(status: Ending | None, has_schedule: bool | None, fold: bool) -> Select[Any]:
    """Selects the status of the newest runs, which it merges from one range of an index each."""
    endings = [status] if status else ["unfinished", "completed", "failed", "canceled"]
    endings += ["folded"] if "completed" in endings and not fold else []
    its = select(*_R["run_id", "created_at"]).where(
        _R.owner == bindparam("user"),
        _R.tool == bindparam("name"),
        _R.created_at < bindparam("before"),
    )
    if has_schedule is not None:
        its = its.where(_R.schedule_id == (bindparam("schedule") if has_schedule else None))
    its = its.order_by(_R.created_at.desc()).limit(_LIMIT)
    ranges = (its.where(_R.ending == (None if each == "unfinished" else each)) for each in endings)
    merged = union_all(*(select(each.subquery()) for each in ranges)).subquery()
    newest = select(merged).order_by(merged.c.created_at.desc()).limit(_LIMIT).subquery()
    return (
        select(lifecycle.SHOWN_STATUS)
        .select_from(newest.join(runs, runs.c.id == newest.c.run_id))
        .order_by(newest.c.created_at.desc())
    )
