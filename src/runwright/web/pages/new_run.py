"""The forms that start a run: a new one, an earlier one again, or a planner task's continuation."""

import contextlib
from dataclasses import replace
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field
from starlette.responses import Response

from runwright.errors import Conflict, InvalidInput, NotFound, RunwrightError
from runwright.planner.budget import Budget
from runwright.planner.records import KIND as PLANNER
from runwright.runs.records import CreatedRun, Run
from runwright.runs.request import KIND as MODELS
from runwright.runs.request import MAX_MEMBERS, parse_request
from runwright.settings.group import CommaList
from runwright.settings.models import MIN_OUTPUT_TOKENS, Effort
from runwright.web.site import Routes, Visit, see_other

MODEL_OPTIONS = {"mode", "budget", "models", "max_usd", "max_tokens", "reasoning_effort"}


class PlannerForm(BaseModel):
    task: str = Field("", title="Task")
    max_usd: float | None = Field(None, ge=0, allow_inf_nan=False, title="Ceiling in USD")
    max_steps: int = Field(Budget.max_steps, ge=0, le=10**6, title="Steps")
    max_tool_calls: int = Field(Budget.max_tool_calls, ge=0, le=10**6, title="Tool calls")
    max_code_runs: int = Field(Budget.max_code_runs, ge=0, le=10**6, title="Code runs")

    @property
    def limits(self) -> Budget:
        usd = Budget.max_llm_cost_usd if self.max_usd is None else self.max_usd
        return Budget(self.max_steps, self.max_tool_calls, self.max_code_runs, usd)


class RunForm(PlannerForm):
    mode: Literal["single", "collective", "cascade", "plan", "swarm", "agent"] = "single"
    budget: Literal["low", "medium", "high", "any"] = Field("medium", title="Price band")
    models: CommaList = Field([], max_length=MAX_MEMBERS, title="Models")
    max_tokens: int | None = Field(None, ge=MIN_OUTPUT_TOKENS, le=10**7, title="Tokens in a reply")
    reasoning_effort: Effort | None = Field(None, title="Reasoning effort")
    again: str = ""
    """An earlier run. What it was given besides these fields, such as a check, is given again."""


def form_of(run: Run) -> RunForm:
    """Fill in the form from a run. A run of models shows a ceiling only if it was given one."""
    options = run.spec["budget"] | {"max_usd": run.max_usd} if run.kind == PLANNER else run.spec
    known = {"task": run.task, "mode": run.mode, "again": run.id}
    return RunForm.model_construct(**(options | known))


def is_repeatable(run: Run) -> bool:
    """Say whether the form can start such a run. It can't have a tool written or mended."""
    return run.kind in (MODELS, PLANNER) and not run.spec.keys() & {"saves", "repairs"}


async def with_earlier(visit: Visit, run: Run) -> list[Run]:
    """List the tasks that a run continues, as far as they are still stored, and then the run."""
    chain = []
    for run_id in run.spec.get("continues", []):
        with contextlib.suppress(NotFound):
            chain.append(await visit.app.runs.record(visit.user, run_id))
    return [*chain, run]


async def show(visit: Visit) -> Response:
    problem = None
    try:
        if visit.app.settings.serve_runs:  # Otherwise only the workers need a key.
            visit.app.models.provider.require()
    except RunwrightError as error:
        problem = str(error)
    earlier = await _earlier(visit, visit.request.query_params.get("again", ""))
    order = form_of(earlier) if earlier else RunForm()
    choices = {"efforts": get_args(Effort), "least_tokens": MIN_OUTPUT_TOKENS}
    return await visit.page("new_run.html", order=order, problem=problem, **choices)


async def create(visit: Visit) -> Response:
    order = await visit.form(RunForm)
    earlier = await _earlier(visit, order.again)
    is_alike = earlier and (earlier.kind == PLANNER) == (order.mode == PLANNER)
    start = _start_planner if order.mode == PLANNER else _start_models
    created = await start(visit, order, earlier.spec if earlier and is_alike else {})
    return see_other(f"/runs/{created.run_id}")


async def continue_task(visit: Visit) -> Response:
    # Two continuations would each miss what the other has sent.
    if await visit.app.runs.continuation(visit.user, visit["id"]):
        raise Conflict("This task has been continued already. Reload the page to see where.")
    order = await visit.form(PlannerForm)
    created = await _start_planner(visit, order, {}, continues=visit["id"])
    return see_other(f"/runs/{created.run_id}")


async def _earlier(visit: Visit, run_id: str) -> Run | None:
    """Read the run to repeat. A continued task is given whole: its start, and then each reply."""
    if not run_id:
        return None
    run = await visit.app.runs.record(visit.user, run_id)
    if not is_repeatable(run):
        raise InvalidInput("Only a run of models or of the planner can be started again here.")
    chain = await with_earlier(visit, run)
    run.task = "\n\n".join(each.task for each in chain)
    if run.kind == PLANNER:
        run.spec["context"] = chain[0].spec["context"]
    return run


async def _start_planner(
    visit: Visit, order: PlannerForm, spec: dict[str, Any], continues: str | None = None
) -> CreatedRun:
    given = (order.task, order.limits, spec.get("context"))
    return await visit.app.planner.submit(
        visit.user, *given, can_ask=True, continue_run_id=continues
    )


async def _start_models(visit: Visit, order: RunForm, spec: dict[str, Any]) -> CreatedRun:
    from runwright.runs.modes.multi_model import FILE_TEXTS

    files = {FILE_TEXTS: spec[FILE_TEXTS]} if FILE_TEXTS in spec else {}
    options = {name: spec[name] for name in spec.keys() - files}
    options |= order.model_dump(include=MODEL_OPTIONS)
    new = await visit.app.runs.prepare(parse_request(order.task, options))
    return await visit.app.runs.submit(visit.user, replace(new, spec=new.spec | files))


routes: Routes = {
    "GET /runs/new": show,
    "POST /runs": create,
    "POST /runs/{id}/continue": continue_task,
}
