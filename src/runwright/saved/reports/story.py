"""Tells what a saved tool's run did, from its journal, its recording and its items."""

import json
import re
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Row, func, select

from runwright.gate.carried import NOT_SENT_AGAIN, SKIPPED
from runwright.gate.redaction import Redactor
from runwright.gate.results import Outcome
from runwright.json_values import FrozenModel, JsonObject
from runwright.runs import queries
from runwright.saved import storage
from runwright.saved.dry.recording import RecordedCall, Recording, shown_data
from runwright.saved.records import SavedTool, StartedBy
from runwright.store.tables.approvals import approvals
from runwright.store.tables.recordings import recordings
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import saved_items, saved_runs
from runwright.store.tables.tools import carried_writes, tool_calls

CALLS_AT_ONCE = 100
MOST_ITEMS = 100
LINES_AROUND = 3
FRAME = re.compile(r'^[ |]*File "(?:[^"]*/)?([^"/]+)", line (\d+)', re.MULTILINE)

_CALL = tool_calls.c


class StoryCall(FrozenModel):
    """One call that the code made. Its arguments and result are redacted."""

    name: str
    is_write: bool
    arguments: Any
    outcome: Outcome
    error: str | None
    error_code: str | None
    result: Any = None
    """None unless the recording has it."""
    is_under_way: bool = False
    was_carried: bool = False
    """Whether an earlier call answered it, so that nothing was sent."""
    is_on_record: bool = False
    """Whether it is still carried, so that the job won't send it again."""
    approval_id: str | None = None
    approved_by: str | None = None
    approved_via: str | None = None
    was_edited: bool = False


class FailedLine(FrozenModel):
    number: int
    around: dict[int, str]
    """It and its neighbours, by their numbers."""


class RunStory(FrozenModel):
    tool: str
    version: int
    live_version: int | None
    """None if the tool has been deleted."""
    arguments: JsonObject
    started_by: StartedBy | None
    schedule_id: str | None
    event_id: str | None
    tick: datetime | None
    calls: list[StoryCall]
    call_count: int
    """How many calls the journal has. `calls` is a stretch of those, with the carried ones."""
    has_lost_calls: bool
    is_recorded: bool
    items: list[str]
    """The keys of the first items that it handled."""
    failed_line: FailedLine | None


def read_story(connection: Connection, user: str, run_id: str, after: int) -> RunStory:
    """Reads a run's story, with the calls that follow the first `after`."""
    run = queries.record_of(connection, user, run_id)
    spec, redact = run.spec, Redactor(run.rights.pass_env if run.rights else ())
    query = select(*runs.c["error", "has_lost_calls"], *saved_runs.c["tick", "started_by"])
    facts = connection.execute(query.outerjoin(saved_runs).where(runs.c.id == run_id)).one()
    # A deleted tool's runs leave `saved_runs`, and a new tool may have taken its name.
    live = storage.live(connection, user, spec["tool"]) if facts.started_by else None
    tool = live and storage.find(connection, user, live.name, spec["version"])
    text = connection.scalar(select(recordings.c.content).filter_by(run_id=run_id))
    recorded: Recording | None = json.loads(text or "null")
    items = select(saved_items.c.key).filter_by(owner=user, tool=spec["tool"], run_id=run_id)
    ended = select(runs.c.finished_at).filter_by(id=run_id).scalar_subquery()
    in_its_time = saved_items.c.handled_at.between(
        run.created_at, func.coalesce(ended, saved_items.c.handled_at)
    )
    items = items.where(in_its_time).order_by(saved_items.c.handled_at).limit(MOST_ITEMS)
    count = select(func.count()).where(_CALL.run_id == run_id)
    return RunStory(
        tool=spec["tool"],
        version=spec["version"],
        live_version=live.version if live else None,
        arguments=redact(spec["arguments"]),
        started_by=facts.started_by,
        schedule_id=spec.get("schedule_id"),
        event_id=spec.get("event_id"),
        tick=facts.tick,
        calls=_calls(connection, run_id, recorded["calls"] if recorded else [], after),
        call_count=connection.execute(count).scalar_one(),
        has_lost_calls=facts.has_lost_calls,
        is_recorded=recorded is not None,
        items=list(connection.scalars(items)),
        failed_line=_failed_line(tool, facts.error) if tool and facts.error else None,
    )


def _calls(
    connection: Connection, run_id: str, recorded: list[RecordedCall], after: int
) -> list[StoryCall]:
    """Puts each carried write, which only the recording has, behind the call that came before."""
    query = (
        select(*(each for each in _CALL if each.name != "result"))
        .add_columns(approvals.c.edited.is_not(None).label("was_edited"))
        .add_columns(carried_writes.c.id.is_not(None).label("is_on_record"))
        .outerjoin(approvals, approvals.c.id == _CALL.approval_id)
        .outerjoin(carried_writes, carried_writes.c.id == _CALL.id)
        .where(_CALL.run_id == run_id, _CALL.number > after, _CALL.number <= after + CALLS_AT_ONCE)
        .order_by(_CALL.number)
    )
    numbered = {call["number"]: call for call in recorded if "number" in call}
    placed = [
        (row.number, _journaled(row, numbered.get(row.number))) for row in connection.execute(query)
    ]
    last = 0
    for call in recorded:
        last, result = max(last, call.get("number", 0)), call["result"]
        is_carried = result and not {NOT_SENT_AGAIN, SKIPPED}.isdisjoint(result["logs"])
        is_here = after < max(last, 1) <= after + CALLS_AT_ONCE
        if result and is_carried and is_here and "number" not in call:
            facts = {name: dict(result)[name] for name in ("outcome", "error", "error_code")}
            shown = {"name": call["name"], "arguments": call["arguments"], "is_write": True}
            placed.append((last, StoryCall.model_validate(facts | shown | {"was_carried": True})))
    return [call for _, call in sorted(placed, key=lambda each: each[0])]


def _journaled(row: Row[Any], recorded: RecordedCall | None) -> StoryCall:
    detail = json.loads(row.detail)
    return StoryCall(
        **row._mapping,
        name=f"{row.server}.{row.tool}",
        is_write=not row.read_only,
        arguments=detail["arguments"],
        error=detail["error"],
        result=recorded and shown_data(recorded),
        is_under_way=row.duration_ms is None and row.outcome == "unknown",
        was_carried=row.repeats is not None,
    )


def _failed_line(tool: SavedTool, error: str) -> FailedLine | None:
    """Finds the last line of the tool's own file in a traceback."""
    lines = tool.code.split("\n")
    numbers = [int(at) for file, at in FRAME.findall(error) if file == tool.filename and not at[9:]]
    if not (numbers and 0 < numbers[-1] <= len(lines)):
        return None
    near = range(numbers[-1] - LINES_AROUND, numbers[-1] + LINES_AROUND + 1)
    around = {at: line for at, line in enumerate(lines, 1) if at in near}
    return FailedLine(number=numbers[-1], around=around)
