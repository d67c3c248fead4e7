"""Reads runs for their owner. Another user's run looks like one that doesn't exist."""

import json
from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, Select, bindparam, func, select

from runwright.errors import NotFound
from runwright.json_values import text_or_json
from runwright.models.accounts import Spend
from runwright.models.spending import balances, spend_by_label
from runwright.operations.states import UNFINISHED
from runwright.runs.lifecycle import FOLDED, IS_LISTED, SHOWN_STATUS
from runwright.runs.records import (
    ANSWER,
    HIDDEN,
    Artifact,
    ArtifactMetadata,
    Event,
    ListedArtifact,
    ListedRun,
    Node,
    Progress,
    RawOutput,
    Run,
    RunDetail,
    RunProgress,
    RunResult,
    RunStatus,
    SentCall,
)
from runwright.store.artifacts import local_copy, read_artifact, read_content
from runwright.store.search import runs_with
from runwright.store.tables.runs import NEWEST_FIRST, artifacts, events, nodes, runs
from runwright.store.tables.tools import tool_calls
from runwright.unicode import without_surrogates

# How many writes are listed, and how many characters of each. An agent reads the result.
SENT_IN_RESULT, SENT_IN_DETAIL = (20, 300), (200, 2000)

_RUN = bindparam("run", type_=runs.c.id.type)
_OWN = (runs.c.id == _RUN, runs.c.owner == bindparam("user"))
_STATE = select(SHOWN_STATUS, *runs.c["updated_at", "error", "waiting_for"]).where(*_OWN)
_PLACEMENT = select(SHOWN_STATUS, *runs.c["parent_id", "queue", "rights", "needs"]).where(*_OWN)
_ENDING = select(
    SHOWN_STATUS, *runs.c["summary", "error", "error_code", "data", "waiting_for"]
).where(*_OWN)
_WHOLE = select(
    SHOWN_STATUS, *(each for each in runs.c if each.name not in ("spec", "status"))
).where(*_OWN)
_SHOWN = (nodes.c.run_id == _RUN, nodes.c.kind != HIDDEN)
_NODE_COUNTS = select(nodes.c.status, func.count()).where(*_SHOWN).group_by(nodes.c.status)
_NODES = (
    select(*(column for column in nodes.c if column.name != "result"))
    .where(*_SHOWN)
    .order_by(nodes.c.position)
)
_LAST_EVENT = (
    select(events.c.message).where(events.c.run_id == _RUN).order_by(events.c.id.desc()).limit(1)
)
_STORED = select(runs).where(*_OWN)
_ARTIFACTS: Select[Any] = (
    select(*artifacts.c["run_id", "node_id", "type", "sha256"], nodes.c.model, nodes.c.status)
    .outerjoin(nodes, (nodes.c.run_id == artifacts.c.run_id) & (nodes.c.id == artifacts.c.node_id))
    .where(artifacts.c.run_id == _RUN)
    .order_by(artifacts.c.created_at)
)
_WAS_SENT = (
    tool_calls.c.run_id == _RUN,
    ~tool_calls.c.read_only,
    tool_calls.c.repeats.is_(None),
    tool_calls.c.outcome != "refused",
)
_SENT = (
    select(*tool_calls.c["server", "tool", "outcome", "started_at", "detail"])
    .where(*_WAS_SENT)
    .order_by(tool_calls.c.number.desc())
    .limit(bindparam("most"))
)
_SENT_COUNT = select(func.count()).where(*_WAS_SENT)


def placement_of(connection: Connection, user: str, run_id: str) -> Row[Any]:
    """Reads a run's status, and the columns that decide which process may take it."""
    return _own(connection, _PLACEMENT, user, run_id)


def record_of(connection: Connection, user: str, run_id: str) -> Run:
    return Run.model_validate(_own(connection, _STORED, user, run_id)._mapping)


def continuation_of(connection: Connection, user: str, run_id: str) -> str | None:
    """Finds the first run that continues this one: its spec's `continues` ends with this id."""
    run = record_of(connection, user, run_id)
    is_next = runs.c.spec["continues", len(run.spec.get("continues", []))].as_string() == run_id
    later = (runs.c.owner == user, runs.c.parent_id.is_(None), runs.c.created_at > run.created_at)
    query = select(runs.c.id).where(*later, runs.c.kind == run.kind, is_next)
    found: str | None = connection.scalar(query.order_by(runs.c.created_at).limit(1))
    return found


def status_of(connection: Connection, user: str, run_id: str) -> RunStatus:
    status: RunStatus = placement_of(connection, user, run_id).status
    return status


def progress_of(connection: Connection, user: str, run_id: str) -> RunProgress:
    run = _own(connection, _STATE, user, run_id)
    counts = {row[0]: row[1] for row in connection.execute(_NODE_COUNTS, {"run": run_id})}
    return RunProgress(
        run_id=run_id,
        progress=_progress(run.status, counts),
        last_event=connection.scalar(_LAST_EVENT, {"run": run_id}),
        **run._mapping,
    )


def result_of(
    connection: Connection, home: Path, user: str, run_id: str, include_raw: bool
) -> RunResult:
    run = _own(connection, _ENDING, user, run_id)
    stored = connection.execute(_ARTIFACTS, {"run": run_id}).all()
    raw = [_raw_output(connection, row) for row in stored if include_raw and row.type == "raw"]
    return RunResult(
        run_id=run_id,
        status=run.status,
        merged_output=read_content(connection, run_id, ANSWER),
        summary=run.summary or run.error or f"The run is {run.status}.",
        artifacts=[
            ListedArtifact(
                node_id=row.node_id,
                path=str(local_copy(connection, home, row)),
                model=row.model,
                status=row.status or "completed",
                type=row.type,
            )
            for row in stored
        ],
        cost=balances(connection, [run_id])[run_id],
        data=run.data,
        waiting_for=run.waiting_for,
        error=run.error,
        error_code=run.error_code,
        raw_outputs=raw if include_raw else None,
        **_sent(connection, run_id, *SENT_IN_RESULT),
    )


def detail_of(connection: Connection, user: str, run_id: str) -> RunDetail:
    run = _own(connection, _WHOLE, user, run_id)
    costs = spend_by_label(connection, run_id)
    found = [
        Node(**row._mapping, cost=costs.get(row.id, Spend()))
        for row in connection.execute(_NODES, {"run": run_id})
    ]
    return RunDetail(
        run_id=run_id,
        cost=balances(connection, [run_id])[run_id],
        progress=_progress(run.status, Counter(node.status for node in found)),
        nodes=found,
        merged_output=read_content(connection, run_id, ANSWER),
        **_sent(connection, run_id, *SENT_IN_DETAIL),
        **run._mapping,
    )


def events_of(
    connection: Connection, user: str, run_id: str, after: int, last: int | None
) -> list[Event]:
    status_of(connection, user, run_id)
    query = select(events).where(events.c.run_id == run_id, events.c.id > after)
    newest_first = connection.execute(query.order_by(events.c.id.desc()).limit(last)).all()
    return [Event(**row._mapping) for row in reversed(newest_first)]


def artifact_of(
    connection: Connection, home: Path, user: str, run_id: str, node_id: str
) -> Artifact:
    status = status_of(connection, user, run_id)
    if row := read_artifact(connection, run_id, node_id):
        metadata = ArtifactMetadata(**row._mapping, path=str(local_copy(connection, home, row)))
        return Artifact(artifact_type=row.type, content=row.content, metadata=metadata)
    known = [row.node_id for row in connection.execute(_ARTIFACTS.limit(20), {"run": run_id})]
    raise NotFound(
        f"This run is {status} and has no artifact {node_id[:100]!r}. "
        f"It has: {', '.join(known) or 'none'}."
    )


def list_runs(
    connection: Connection,
    user: str,
    *,
    status: RunStatus | None,
    limit: int,
    search: str | None,
    words: str,
    before: datetime | None,
    parent_id: str | None,
    fold: bool,
    asking: bool | None,
) -> list[ListedRun]:
    query = select(
        runs.c.id.label("run_id"),
        runs.c.title.label("task"),
        SHOWN_STATUS,
        *runs.c["kind", "mode", "created_at", "updated_at", "error_code", "question"],
    ).where(runs.c.owner == user, runs.c.parent_id == parent_id)
    if fold:
        query = query.add_columns(FOLDED).where(IS_LISTED)
    if status:
        query = query.where(runs.c.status.in_([status, "running"]), SHOWN_STATUS.in_([status]))
    if asking:
        query = query.add_columns(runs.c.error).where(runs.c.question == "open")
    elif asking is False:
        query = query.where(runs.c.question.is_(None))
    if search:
        query = query.where(runs.c.title.icontains(search, autoescape=True))
    if words:
        query = runs_with(connection, user, words, query, before)
    else:
        query = query.where(runs.c.created_at < before) if before else query
        query = query.order_by(*NEWEST_FIRST)
    rows = connection.execute(query.limit(limit)).all()
    costs = balances(connection, [row.run_id for row in rows])
    return [
        ListedRun(**row._mapping, **costs.get(row.run_id, Spend()).model_dump()) for row in rows
    ]


def _sent(connection: Connection, run_id: str, most: int, length: int) -> dict[str, Any]:
    """Reads the fields of `WithSent`."""
    calls = []
    for row in connection.execute(_SENT, {"run": run_id, "most": most}):
        detail = json.loads(row.detail)
        arguments, error = detail["arguments"], detail["error"]
        text = text_or_json(arguments)
        if len(text) > length or without_surrogates(text) != text:
            arguments = without_surrogates(text[:length]) + "…" * (len(text) > length)
        error = error and without_surrogates(error[:length])
        calls.append(SentCall(**row._mapping, arguments=arguments, error=error))
    total = connection.scalar(_SENT_COUNT, {"run": run_id}) if len(calls) == most else len(calls)
    return {"sent": calls[::-1], "sent_earlier": (total or 0) - len(calls)}


def _own(connection: Connection, query: Select[Any], user: str, run_id: str) -> Row[Any]:
    row = connection.execute(query, {"run": run_id, "user": user}).first()
    if row is None:
        raise NotFound(
            f"No run has the id {run_id[:100]!r}. smartspawn_run_list and `runwright runs list` "
            "show yours."
        )
    return row


def _progress(status: RunStatus, counts: Mapping[Any, int]) -> Progress:
    total = sum(counts.values())
    done, failed = counts.get("completed", 0) + counts.get("skipped", 0), counts.get("failed", 0)
    percent = 100 * (done + failed) // total if total else 0
    return Progress(
        total_nodes=total,
        done_nodes=done,
        running_nodes=counts.get("running", 0),
        failed_nodes=failed,
        percent=100 if status == "completed" else min(percent, 99 if status in UNFINISHED else 100),
    )


def _raw_output(connection: Connection, artifact: Row[Any]) -> RawOutput:
    content = read_content(connection, artifact.run_id, artifact.node_id) or "{}"
    output = json.loads(content).get("output", "")
    text = output if isinstance(output, str) else json.dumps(output)
    return RawOutput(node_id=artifact.node_id, output=text)
