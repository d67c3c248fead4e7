"""The loop: ask the model, carry out its calls, and store each, until something ends the task."""

from collections.abc import Sequence
from dataclasses import dataclass

from runwright.models.chat import BudgetExceeded, ModelFailed
from runwright.planner.actions import Actions
from runwright.planner.budget import Budget, Limit
from runwright.planner.functions import steps_of
from runwright.planner.prompt import Conversation
from runwright.planner.recorder import Recorder
from runwright.planner.records import Step, steps_taken
from runwright.runs.context import RunContext


@dataclass(frozen=True)
class Ending:
    text: str
    """The summary, or what went wrong."""
    error_code: str | None = None
    limit: Limit | None = None


@dataclass
class Loop:
    context: RunContext
    recorder: Recorder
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
            await self.recorder.record(position, self.actions.take)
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
            limit: Limit = "max_llm_cost_usd"
            return Ending(f"Budget exceeded: {limit}. {refusal}", "budget_exceeded", limit)
        except ModelFailed as failure:
            return Ending(str(failure), "model_failed")
        self.steps += steps_of(reply, number, self.calls_per_reply)
        return None

    def _ending_after(self, count: int) -> Ending | None:
        match self.steps[count - 1] if count else None:
            case Step(limit=limit) if limit:
                return self._over(limit)
            case Step(type="finish", success=True, command=command):
                return Ending(command["summary"])
            case Step(type="fail", command=command):
                return Ending(command["reason"], "planner_fail_action")
        return None

    def _over(self, limit: Limit) -> Ending:
        return Ending(self.budget.exceeded(limit), "budget_exceeded", limit)
