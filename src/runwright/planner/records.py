"""What a task did, as it is stored and as users see it."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel

from runwright.gate.run_journal import JournalEntry
from runwright.json_values import OMIT_IF_NONE, JsonObject
from runwright.models.accounts import Spend
from runwright.planner.budget import Budget, BudgetUsage, Limit
from runwright.runs.records import NodeStatus, RunStatus

KIND = "agent"

FROM_CODE = "-next"
"""The suffix of the id of a step that the model's code asked for, as with `finish(total)`."""

StepType = Literal[
    "search", "tool", "sandbox", "read", "question", "finish", "fail", "report", "invalid"
]
PlannerProtocol = Literal["tools", "code"]


class Step(BaseModel):
    """One function call by the model. The calls of one reply share a `number`."""

    id: str
    """Also the id of its node and its artifact in the run."""
    number: int
    type: StepType
    title: str
    model: str
    reasoning: str = ""
    """What the model wrote beside the call."""
    function: str | None = None
    command: JsonObject = {}
    """The function's arguments."""
    status: NodeStatus = "queued"
    success: bool = False
    output: JsonObject = {}
    """The result as it was shown to the model."""
    output_key: str | None = None
    """The key of the whole result in `raw_outputs`."""
    error: str | None = None
    limit: Limit | None = None
    """The limit that this step ran into."""
    tool_calls: list[JournalEntry] = []

    @property
    def is_finished(self) -> bool:
        return self.status not in ("queued", "running")


class Turn(BaseModel):
    """A reply of the model, and the steps that it asks for."""

    message: JsonObject
    """The reply in the form in which later prompts repeat it."""
    steps: list[Step]
    protocol: PlannerProtocol = "tools"
    """The protocol to use for the next reply."""


class TaskRecord(BaseModel):
    """What the user asked for, and how far the task got."""

    run_id: str
    task: str
    context: Any
    turns: list[Turn] = []
    ending: str = ""

    @property
    def steps(self) -> list[Step]:
        return [step for turn in self.turns for step in turn.steps]


class LogEntry(BaseModel):
    event: str
    message: str
    step: str | None
    time: str
    """In ISO 8601."""


class TaskResult(BaseModel):
    """All that a task has done so far."""

    success: bool
    status: RunStatus
    final_summary: str
    raw_outputs: JsonObject
    budget_usage: BudgetUsage
    cost: Spend
    logs: list[LogEntry]
    steps: list[Step]
    user_id: str
    run_id: str
    notebook_id: str | None
    """None until the task has started."""
    report: str | None = OMIT_IF_NONE
    """What a task that reached a limit found and did, and what is left."""
    error: str | None = OMIT_IF_NONE
    error_code: str | None = OMIT_IF_NONE


def tool_calls(steps: Sequence[Step]) -> int:
    return sum(len(step.tool_calls) for step in steps)


def code_runs(steps: Sequence[Step]) -> int:
    return sum(
        step.type == "sandbox"
        and step.status not in ("queued", "skipped")
        and step.limit != "max_code_runs"
        for step in steps
    )


def usage_of(budget: Budget, steps: Sequence[Step], usd: float, hit: Limit | None) -> BudgetUsage:
    """Counts what the steps used of the budget. `hit` is the limit that ended the task, if any."""
    used: dict[Limit, float] = {
        "max_steps": steps[-1].number if steps else 0,
        "max_tool_calls": tool_calls(steps),
        "max_code_runs": code_runs(steps),
        "max_llm_cost_usd": usd,
    }
    return BudgetUsage(
        steps_taken=used["max_steps"],
        tool_calls=used["max_tool_calls"],
        code_runs=used["max_code_runs"],
        estimated_llm_cost_usd=usd,
        exhausted={name: name == hit or used[name] >= getattr(budget, name) for name in used},
        **vars(budget),
    )
