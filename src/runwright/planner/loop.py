"""The loop: ask the model, carry out its calls, and store each, until something ends the task."""

from collections.abc import Sequence
from dataclasses import dataclass

from runwright.models.chat import BudgetExceeded, ModelFailed
from runwright.planner import storage
from runwright.planner.actions import Actions
from runwright.planner.budget import Budget, Limit
from runwright.planner.functions import steps_of
from runwright.planner.prompt import Conversation
from runwright.planner.records import Step, steps_taken
from runwright.runs.context import RunContext
from runwright.store.database import Database
from runwright.store.patience import write_patiently


@dataclass(frozen=True)
class Ending:
    text: str
    """The summary, or what went wrong."""
    error_code: str | None = None
    limit: Limit | None = None


@dataclass
class Loop:
    context: RunContext
    db: Database
    models: Sequence[str]
    conversation: Conversation
    actions: Actions
    budget: Budget
    calls_per_reply: int
    steps: list[Step]
    """A resumed task starts with those that were stored."""

    async def run(self) -> Ending:
        position = sum(step.is_finished for step in self.steps)
        while not (ending := self._ending_after(position)):
            if position == len(self.steps) and (ending := await self._ask()):
                break
            await self._take(position)
            position += 1
        return ending

    async def _ask(self) -> Ending | None:
        number = steps_taken(self.steps) + 1
        if number > self.budget.max_steps:
            return self._over("max_steps")
        prompt = self.conversation.prompt(self.steps)
        try:
            reply = await self.context.complete(f"step-{number}", self.models, prompt)
        except BudgetExceeded as refusal:
            return self._over("max_llm_cost_usd", f" {refusal}")
        except ModelFailed as failure:
            return Ending(str(failure), "model_failed")
        self.steps += steps_of(reply, number, self.calls_per_reply)
        return None

    async def _take(self, position: int) -> None:
        step, run = self.steps[position], self.context.run
        step.status = "running"
        await write_patiently(self.db, storage.start_step, run, self.steps, position)
        whole = await self.actions.take(step)
        await write_patiently(self.db, storage.finish_step, run, step, position, whole)

    def _ending_after(self, count: int) -> Ending | None:
        match self.steps[count - 1] if count else None:
            case Step(limit=limit) if limit:
                return self._over(limit)
            case Step(type="finish", success=True, command=command):
                return Ending(command["summary"])
            case Step(type="fail", command=command):
                return Ending(command["reason"], "planner_fail_action")
        return None

    def _over(self, limit: Limit, details: str = "") -> Ending:
        return Ending(self.budget.exceeded(limit) + details, "budget_exceeded", limit)
