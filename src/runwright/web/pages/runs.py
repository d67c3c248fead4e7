"""Runs of every kind: the list, one run, and the form that starts one."""

from itertools import islice
from typing import Any

from pydantic import BaseModel
from starlette.responses import PlainTextResponse, Response

from runwright.errors import InvalidInput, RunwrightError
from runwright.planner.budget import Budget
from runwright.runs.records import UNFINISHED, CreatedRun, RunDetail, RunStatus
from runwright.runs.request import parse_request
from runwright.web.site import Moment, Routes, Visit, see_other
from runwright.web.views.graph import draw

PAGE_SIZE = 50
MOST_ROWS = 200
"""Of a run's events, of the runs that it started, and of an eval's cases."""
PLANNER = "agent"


class Listing(BaseModel):
    q: str = ""
    status: RunStatus | None = None
    before: Moment | None = None


class Order(BaseModel):
    """As it was typed, so that a refused form comes back unchanged."""

    task: str = ""
    mode: str = "single"
    budget: str = "medium"
    models: str = ""
    max_usd: str = ""


async def show_list(visit: Visit) -> Response:
    wanted = visit.query(Listing)
    runs = await visit.app.runs.recent(
        visit.user,
        limit=PAGE_SIZE + 1,
        words=wanted.q.strip(),
        status=wanted.status,
        before=wanted.before,
    )
    return await visit.page(
        "runs.html", runs=runs[:PAGE_SIZE], has_more=len(runs) > PAGE_SIZE, **dict(wanted)
    )


async def show_form(visit: Visit) -> Response:
    problem = None
    try:
        if visit.app.settings.serve_runs:  # Otherwise only the workers need a key.
            visit.app.models.provider.require()
    except RunwrightError as error:
        problem = str(error)
    return await visit.page("new_run.html", order=Order(), problem=problem)


async def create(visit: Visit) -> Response:
    created = await _start(visit, await visit.form(Order))
    return see_other(f"/runs/{created.run_id}")


async def show(visit: Visit) -> Response:
    run = await visit.app.runs.detail(visit.user, visit["id"])
    events = await visit.app.runs.events(visit.user, run.run_id, last=MOST_ROWS + 1)
    template, particulars = {
        PLANNER: ("run_planner.html", _of_planner),
        "eval": ("run_eval.html", _of_eval),
        "tool": ("run_tool.html", _of_tool),
    }.get(run.kind, ("run_models.html", _of_models))
    return await visit.page(
        template,
        run=run,
        is_live=run.status in UNFINISHED,
        events=events[-MOST_ROWS:],
        has_earlier_events=len(events) > MOST_ROWS,
        **await particulars(visit, run),
    )


async def artifact(visit: Visit) -> Response:
    found = await visit.app.runs.artifact(visit.user, visit["id"], visit["node"])
    return PlainTextResponse(found.content)


async def cancel(visit: Visit) -> Response:
    run = await visit.app.runs.cancel(visit.user, visit["id"])
    return see_other(f"/runs/{run.run_id}")


async def _start(visit: Visit, order: Order) -> CreatedRun:
    options = order.model_dump(exclude={"task"}, exclude_defaults=True)
    if order.mode != PLANNER:
        return await visit.app.runs.create(visit.user, parse_request(order.task, options))
    try:
        budget = Budget(max_llm_cost_usd=float(order.max_usd)) if order.max_usd else Budget()
    except ValueError:
        raise InvalidInput("Give the ceiling in USD, as a number such as 0.50.") from None
    return await visit.app.planner.submit(visit.user, order.task, budget)


async def _of_models(visit: Visit, run: RunDetail) -> dict[str, Any]:
    result = await visit.app.runs.result(visit.user, run.run_id, include_raw=True)
    answers = {raw.node_id: raw.output for raw in result.raw_outputs or []}
    return {"drawing": draw(run.nodes), "answers": answers}


async def _of_planner(visit: Visit, run: RunDetail) -> dict[str, Any]:
    return {
        "task": await visit.app.planner.result(visit.user, run.run_id, outputs=False),
        "nodes": {node.id: node for node in run.nodes},
        "children": await visit.app.runs.recent(visit.user, limit=MOST_ROWS, parent_id=run.run_id),
    }


async def _of_tool(visit: Visit, run: RunDetail) -> dict[str, Any]:
    return {"tool": run.task.split()[0].partition(".")[2]}


async def _of_eval(visit: Visit, run: RunDetail) -> dict[str, Any]:
    from runwright.evals.table import remarks, table

    report = await visit.app.evals.report(visit.user, run.run_id)
    misses = list(islice((case for case in report.cases if not case.passed), MOST_ROWS))
    return {"report": report, "table": table(report), "remarks": remarks(report), "misses": misses}


routes: Routes = {
    "GET /runs": show_list,
    "POST /runs": create,
    "GET /runs/new": show_form,
    "GET /runs/{id}": show,
    "GET /runs/{id}/artifacts/{node}": artifact,
    "POST /runs/{id}/cancel": cancel,
}
