"""Has a model write code, and correct it for as long as a check finds a fault."""

import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from pydantic import BaseModel

from runwright.errors import InvalidInput
from runwright.models.chat import Message, Prompt
from runwright.planner.records import Step, Turn
from runwright.planner.samples import fitted
from runwright.planner.saving import prompt
from runwright.runs.answers import take_code
from runwright.runs.context import RunContext
from runwright.runs.records import NodeEnd, NodeSpec, Outcome
from runwright.saved.code import tidied

SHOWN_BYTES = 2000


class Findings(BaseModel):
    """What a check says about code that has no fault."""

    doubts: list[str]


@dataclass
class WritingLoop:
    context: RunContext
    models: Sequence[str]
    title: str
    check: Callable[[Step], Awaitable[Findings]]
    """Raises `InvalidInput` with what the model must fix."""
    _questioned: set[str] = field(default_factory=set)
    """The doubts that the model was asked about. If it keeps the code, the user sees them."""

    async def run(self, messages: list[Message], most_replies: int) -> Outcome:
        for number in range(1, most_replies + 1):
            ask = functools.partial(self._ask, messages, number)
            turn = await self.context.step(f"reply {number}", ask, Turn)
            (step,) = turn.steps
            node = NodeSpec(id=step.id, kind=step.type, title=step.title, model=step.model)
            step = await self.context.node(node, functools.partial(self._take, step), Step)
            if step.success:
                return Outcome(output=step.command["code"], summary="The code passed its checks.")
            correction = prompt.CONFIRM if "doubts" in step.output else prompt.FIX
            messages += [turn.message, {"role": "user", "content": correction.format(step.error)}]
        error = f"The model's code failed its checks {most_replies} times. The last: {step.error}"
        return Outcome("failed", step.command["code"], error=error, error_code="check_failed")

    async def _ask(self, messages: list[Message], number: int) -> Turn:
        step_id = f"step-{number}"
        reply = await self.context.complete(step_id, self.models, Prompt(messages))
        step = Step(
            id=step_id,
            number=number,
            type="sandbox",
            title=self.title,
            model=reply.model,
            command={"code": tidied(take_code(reply.text))},
            error="The reply was cut off. Write less." if reply.cut_off else None,
        )
        return Turn(message=reply.message, steps=[step])

    async def _take(self, step: Step) -> NodeEnd[Step]:
        """Checks the code of one reply. The step fails for a fault, or for a doubt that is new."""
        try:
            if step.error:
                raise InvalidInput(step.error)
            checked = await self.check(step)
        except InvalidInput as problem:
            step.error = fitted(str(problem), SHOWN_BYTES)
        else:
            step.output = checked.model_dump()
            if not self._questioned.issuperset(checked.doubts):
                self._questioned.update(checked.doubts)
                step.error = "\n".join(checked.doubts)
        step.success = step.error is None
        step.status = "completed" if step.success else "failed"
        return NodeEnd(step, step.status, error=step.error)
