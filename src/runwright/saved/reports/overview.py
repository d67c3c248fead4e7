"""Gathers all that it takes to understand and mend a tool, from what is stored."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from sqlalchemy import Connection, select

from runwright.gate.approvals.display import describe_rule
from runwright.gate.run_journal import read_entries
from runwright.saved import storage
from runwright.saved.dry.recording import RecordedCall, Recording, shown_data
from runwright.saved.records import PastRun, Schedule
from runwright.saved.reports.history import RunFilter, past_runs
from runwright.saved.reports.overview_records import (
    CallLine,
    IncidentLine,
    RunLine,
    ToolOverview,
    VersionLine,
)
from runwright.saved.versions import changes
from runwright.store.tables.recordings import recordings
from runwright.store.tables.runs import runs

MOST_LISTED = 10
MOST_CALLS = 6


def read_overview(
    connection: Connection,
    user: str,
    name: str,
    version: int | None,
    schedules: Sequence[Schedule],
    incidents: Sequence[BaseModel],
) -> ToolOverview:
    tool = storage.find(connection, user, name, version)
    versions = storage.versions(connection, user, name, MOST_LISTED)
    past = past_runs(connection, user, tool.name, MOST_LISTED, RunFilter(fold=True))
    failed = next((each for each in past if each.status == "failed"), None)
    return ToolOverview(
        **tool.model_dump(include={"name", "version", "signature", "uses", "code"}),
        live_version=versions[0].version,
        versions=[VersionLine(**dict(each)) for each in versions],
        state=storage.read_state(connection, user, tool.name),
        rules=list(map(describe_rule, changes.rules_inside(connection, user, tool))),
        schedules=list(schedules),
        incidents=[IncidentLine(**dict(each)) for each in incidents],
        runs=[_failure(connection, user, each) if each is failed else _line(each) for each in past],
    )


def _line(run: PastRun, **details: Any) -> RunLine:
    shown = run.model_dump(include={"run_id", "version", "status", "created_at", "summary"})
    return RunLine(**shown, **details)


def _failure(connection: Connection, user: str, run: PastRun) -> RunLine:
    data = connection.scalar(select(runs.c.data).filter_by(id=run.run_id)) or {}
    if text := connection.scalar(select(recordings.c.content).filter_by(run_id=run.run_id)):
        recorded: Recording = json.loads(text)
        calls = list(map(_recorded_call, recorded["calls"]))
    else:  # The journal has the calls without their results.
        entries = read_entries(connection, user, [run.run_id])
        calls = [CallLine(**dict(each), name=each.name) for each in entries]

    # The calls that failed matter most, then what each tool gave first, then the last calls.
    firsts = {(call.name, call.outcome): at for at, call in reversed(list(enumerate(calls)))}
    telling = sorted(firsts.values(), key=lambda at: calls[at].error is None)[: MOST_CALLS - 1]
    chosen = list(dict.fromkeys([*telling, *reversed(range(len(calls)))]))[:MOST_CALLS]
    details = {"arguments": data.get("arguments"), "logs": data.get("logs") or None}
    return _line(run, error=run.error, calls=[calls[at] for at in sorted(chosen)], **details)


def _recorded_call(call: RecordedCall) -> CallLine:
    if (result := call["result"]) is None:
        return CallLine(name=call["name"], arguments=call["arguments"], outcome=None)
    ending = {"outcome": result["outcome"], "error": result["error"], "result": shown_data(call)}
    return CallLine(name=call["name"], arguments=call["arguments"], **ending)
