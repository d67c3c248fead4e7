"""Runs of every kind: the list, and one run."""

import contextlib
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any

from pydantic import BaseModel, Field
from starlette.responses import PlainTextResponse, Response

from runwright.clock import now
from runwright.errors import NotFound
from runwright.operations.states import UNFINISHED
from runwright.planner.records import KIND as PLANNER
from runwright.runs.records import Event, RunDetail, RunStatus
from runwright.runs.request import KIND as MODELS
from runwright.web.pages.new_run import form_of, is_repeatable, with_earlier
from runwright.web.site import Moment, Routes, Visit, see_other
from runwright.web.views.graph import draw

PAGE_SIZE = 50
MAX_ROWS = 200
"""The most events, child runs or eval cases that a run's page shows."""
SETTLING_TIME = timedelta(minutes=10)
CALL_EVENTS = ("retry", "fallback", "node_")


class RunQuery(BaseModel):
    q: str = ""
    status: RunStatus | None = None
    before: Moment | None = None
    fold: bool = True


class StoryQuery(BaseModel):
    after: int = Field(0, ge=0, le=1_000_000_000)


async def show_list(visit: Visit) -> Response:
    wanted = visit.query(RunQuery)
    recent = partial(
        visit.app.runs.recent,
        visit.user,
        limit=PAGE_SIZE + 1,
        words=wanted.q.strip(),
        before=wanted.before,
    )
    # A task that ends with a question is stored as failed, but it waits for the person.
    asking = False if wanted.status == "failed" else None
    runs = await recent(status=wanted.status, fold=wanted.fold, asking=asking)
    if wanted.status == "waiting":
        runs += await recent(asking=True)
        runs.sort(key=lambda run: run.created_at, reverse=True)
    return await visit.page(
        "runs.html", runs=runs[:PAGE_SIZE], has_more=len(runs) > PAGE_SIZE, **dict(wanted)
    )


async def show(visit: Visit) -> Response:
    run = await visit.app.runs.detail(visit.user, visit["id"])
    events = await visit.app.runs.events(visit.user, run.run_id, last=MAX_ROWS + 1)
    template, details_of = {
        PLANNER: ("run_planner.html", _of_planner),
        "eval": ("run_eval.html", _of_eval),
        "tool": ("run_tool.html", _of_tool),
    }.get(run.kind, ("run_models.html", _of_models))
    return await visit.page(
        template,
        run=run,
        is_live=run.status in UNFINISHED,
        is_settling=_is_settling(run),
        node_ids=[node.id for node in run.nodes],
        events=events[-MAX_ROWS:],
        setbacks=_setbacks(events),
        has_earlier_events=len(events) > MAX_ROWS,
        **await details_of(visit, run),
    )


def _setbacks(events: list[Event]) -> list[Event]:
    """List the latest retry or fallback of each model call that has not ended."""
    latest = {each.node_id: each for each in events if each.type.startswith(CALL_EVENTS)}
    return [each for each in latest.values() if not each.type.startswith("node_")]


def _is_settling(run: RunDetail) -> bool:
    """Say whether the provider may still report the cost of an ended run's stopped calls."""
    is_recent = run.finished_at and now() - run.finished_at < SETTLING_TIME
    return bool(run.cost.unconfirmed and is_recent)


async def artifact(visit: Visit) -> Response:
    found = await visit.app.runs.artifact(visit.user, visit["id"], visit["node"])
    return PlainTextResponse(found.content)


async def cancel(visit: Visit) -> Response:
    run = await visit.app.runs.cancel(visit.user, visit["id"])
    return see_other(f"/runs/{run.run_id}")


async def dismiss(visit: Visit) -> Response:
    await visit.app.runs.dismiss_question(visit.user, visit["id"])
    return see_other(f"/runs/{visit['id']}")


async def _of_models(visit: Visit, run: RunDetail) -> dict[str, Any]:
    result = await visit.app.runs.result(visit.user, run.run_id, include_raw=True)
    answers = {raw.node_id: raw.output for raw in result.raw_outputs or []}
    return {"drawing": draw(run.nodes), "answers": answers, "is_repeatable": run.kind == MODELS}


async def _of_planner(visit: Visit, run: RunDetail) -> dict[str, Any]:
    task = await visit.app.planner.result(visit.user, run.run_id, outputs=False)
    record = await visit.app.runs.record(visit.user, run.run_id)
    return {
        "task": task,
        "is_repeatable": is_repeatable(record),
        "first_task": (await with_earlier(visit, record))[0].task,
        "has_notebook": task.notebook_id and await _notebook_exists(visit, task.notebook_id),
        "order": form_of(record),
        "continues": record.spec.get("continues", [None])[-1],
        "continued_in": await visit.app.runs.continuation(visit.user, run.run_id),
        "nodes": {node.id: node for node in run.nodes},
        "children": await visit.app.runs.recent(visit.user, limit=MAX_ROWS, parent_id=run.run_id),
    }


async def _notebook_exists(visit: Visit, notebook_id: str) -> bool:
    try:
        await visit.app.notebooks.get(visit.user, notebook_id)
    except NotFound:
        return False
    return True


async def _of_tool(visit: Visit, run: RunDetail) -> dict[str, Any]:
    """Gather the values for the template of a saved tool's run."""
    from runwright.saved.reports.story import CALLS_AT_ONCE

    app, user, after = visit.app, visit.user, visit.query(StoryQuery).after
    story = await app.inspector.story(user, run.run_id, after)
    schedule = event = None
    with contextlib.suppress(NotFound):  # It may have been deleted.
        schedule = story.schedule_id and await app.schedules.get(user, story.schedule_id)
        event = story.event_id and await app.inspector.event(user, story.event_id)
    is_waiting = run.status == "waiting"
    return {
        "story": story,
        "after": after,
        "at_once": CALLS_AT_ONCE,
        "schedule": schedule,
        "event": event,
        "asked": await app.approvals.pending_ids(user, f"run:{run.run_id}") if is_waiting else [],
    }


async def _of_eval(visit: Visit, run: RunDetail) -> dict[str, Any]:
    from runwright.evals.table import remarks, table

    report = await visit.app.evals.report(visit.user, run.run_id)
    misses = list(islice((case for case in report.cases if not case.passed), MAX_ROWS))
    return {"report": report, "table": table(report), "remarks": remarks(report), "misses": misses}


routes: Routes = {
    "GET /runs": show_list,
    "GET /runs/{id}": show,
    "GET /runs/{id}/artifacts/{node}": artifact,
    "POST /runs/{id}/cancel": cancel,
    "POST /runs/{id}/dismiss": dismiss,
}
