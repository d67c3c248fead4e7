"""Runs one task: asks the model, carries out its calls, and repeats until something ends it.

Each reply and each step is a checkpoint, so a resumed task simply runs again from the top.
"""

import asyncio
import contextlib
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from runwright.errors import RunwrightError
from runwright.models.chat import (
    BudgetExceeded,
    ContextExceeded,
    ModelFailed,
    ModelReply,
    ToolsRefused,
)
from runwright.planner import functions, report, results
from runwright.planner.actions import Actions
from runwright.planner.budget import Limit
from runwright.planner.instructions import TaskSetup
from runwright.planner.notebook import TaskNotebook
from runwright.planner.records import Step, Turn
from runwright.planner.samples import fitted, one_line, size_of
from runwright.runs.nodes import start_node
from runwright.runs.records import NodeEnd, NodeSpec
from runwright.store.database import Database

SLOW_STEPS = ("search", "tool", "sandbox")
MIN_RESULT_BYTES = 400
SUGGESTED_TOOLS = 5
SIGNATURE_BYTES = 600
DESCRIPTION_WIDTH = 100


@dataclass(frozen=True)
class TaskEnding:
    """How a task ended."""

    text: str
    """The summary, or what went wrong."""
    error_code: str | None = None
    limit: Limit | None = None


class TaskLoop:
    def __init__(
        self,
        db: Database,
        setup: TaskSetup,
        actions: Actions,
        notebook: TaskNotebook,
        calls_per_reply: int,
    ) -> None:
        self.db = db
        self.setup = setup
        self.actions = actions
        self.notebook = notebook
        self.calls_per_reply = calls_per_reply
        self.context = actions.context
        self.budget = actions.budget
        self.conversation = actions.conversation
        self.steps = actions.steps
        self.limit: Limit | None = None
        """The limit that was reached. The model then gets one more reply, for its report."""
        self.has_called_natively = False
        self.started: list[NodeSpec] = []
        """The step, if any, that was started as the last reply was stored."""

    async def run(self) -> TaskEnding:
        if self.setup.protocol == "code":
            await self._switch_to_code()
        for number in range(1, self.budget.max_steps + 1):
            try:
                turn = await self._next_turn(number)
            except BudgetExceeded as refusal:
                return self._ending_at(self.limit or "max_llm_cost_usd", refusal)
            except ModelFailed as failure:
                if self.limit:
                    return self._ending_at(self.limit)
                return TaskEnding(str(failure), "model_failed")
            if ending := await self._take_steps(turn):
                return ending
            self.conversation.add(turn)
            self.has_called_natively |= "tool_calls" in turn.message
            if turn.protocol != self.conversation.protocol:
                await self._switch_to_code()
        return self._ending_at(self.limit or "max_steps")

    async def _next_turn(self, number: int) -> Turn:
        """Returns a reply. The transaction that stores a new one also starts its first step."""

        async def ask() -> Turn:
            turn = await self._ask(number)
            self.started = [self._node(step) for step in turn.steps[:1] if step.type in SLOW_STEPS]
            return turn

        def start(connection: Connection) -> None:
            for node in self.started:
                start_node(connection, self.context.run, node)

        return await self.context.step(f"reply {number}", ask, Turn, start)

    async def _take_steps(self, turn: Turn) -> TaskEnding | None:
        """Carries out a reply's steps in order, and returns the ending if one ends the task.

        The steps share the room for results, since all of those must fit in the next prompt.
        """
        room = self.setup.history_limit * 2 // 3
        for index, planned in enumerate(turn.steps):
            kept_back = (len(turn.steps) - index - 1) * MIN_RESULT_BYTES
            share = max(MIN_RESULT_BYTES, min(self.setup.result_limit, room - kept_back))
            step = turn.steps[index] = await self._take(planned, share)
            room -= size_of(step.output)
            if step.type == "report" and step.limit:
                return self._ending_at(step.limit)
            if step.limit:
                self.limit = step.limit
                break
            if ending := _ending_of(step):
                return ending
            if step.type == "sandbox" and step.output_key and "tool_calls" not in turn.message:
                returned = self.actions.outputs[step.output_key]
                turn.steps += functions.steps_from_code(step, returned)
        return None

    async def _take(self, step: Step, room: int) -> Step:
        """Carries out a step, unless an earlier attempt at the task did."""

        async def work() -> NodeEnd[Step]:
            end = await self.actions.carry_out(step, room)
            calls = {"tool_calls": self.actions.journal.entries_of(step.id)}
            return replace(end, also=self.notebook.adding(step.model_copy(update=calls)))

        node = self._node(step)
        show_start = step.type in SLOW_STEPS and node not in self.started
        try:
            done = await self.context.node(node, work, Step, show_start=show_start)
        except asyncio.CancelledError:
            await self.notebook.add_stopped_step(step, self.actions.journal.entries_of(step.id))
            raise
        done.tool_calls = self.actions.journal.entries_of(step.id)
        self.actions.journal.end_step(step.id, ok=done.success)
        self.steps.append(done)
        if self.context.run.attempt > 1:  # This replaces the cell of a step that was stopped.
            await self.notebook.add_step(done)
        return done

    def _node(self, step: Step) -> NodeSpec:
        after = [earlier.id for earlier in self.steps[-1:]]
        return NodeSpec(
            id=step.id, kind=step.type, title=step.title, model=step.model, depends_on=after
        )

    async def _ask(self, number: int) -> Turn:
        """Asks the model for its next reply. At a limit, it asks for a report instead."""
        is_last = number == self.budget.max_steps
        note = report.AT_LIMIT if self.limit else report.AT_LAST_STEP if is_last else None
        try:
            reply = await self._complete(number, note)
        except BudgetExceeded:
            if not (reply_at_limit := await self._report_cheaply(number)):
                raise
            reply, self.limit = reply_at_limit, self.limit or "max_llm_cost_usd"
        protocol = "code" if self._needs_code(reply) else self.conversation.protocol
        return Turn(message=reply.message, protocol=protocol, steps=self._read(reply, number))

    async def _complete(self, number: int, note: str | None) -> ModelReply:
        """Calls the model, and retries if it refuses functions or the prompt is too long."""
        while True:
            prompt = self.conversation.prompt(note)
            try:
                return await self.context.complete(f"step-{number}", self.setup.models, prompt)
            except ToolsRefused:
                if not (prompt.tools and self.setup.may_change_protocol):
                    raise
                await self._switch_to_code()
            except ContextExceeded:
                if not self.conversation.halve():
                    raise

    async def _report_cheaply(self, number: int) -> ModelReply | None:
        """Asks for the report with a short prompt, if the money that is left pays for one."""
        run = self.context.run
        left = run.max_usd - (await self.db.read(results.read_cost, run.id)).usd_estimate
        if prompt := report.cheap_prompt(run.task, self.steps, self.setup.price, left):
            with contextlib.suppress(BudgetExceeded, ModelFailed):
                return await self.context.complete(f"step-{number}", self.setup.models, prompt)
        return None

    def _read(self, reply: ModelReply, number: int) -> list[Step]:
        """Returns the steps that a reply asks for."""
        calls = reply.tool_calls
        if not calls and self.conversation.protocol == "code":
            calls = functions.calls_in_code(reply, self.setup.modules)
        elif not calls and self._needs_code(reply):
            # Carry out a call that is written as text, but no code: that may be only an example.
            calls = functions.calls_in_text(reply)
        if self.limit:
            return [functions.report_step(reply, calls, number, self.limit)]
        if not calls and self._is_answer(reply):
            calls = [functions.finish_call(reply.text)]
        if not calls and number == self.budget.max_steps:
            return [functions.report_step(reply, calls, number, "max_steps")]
        protocol = self.conversation.protocol
        return functions.steps_of(reply, calls, number, protocol, self.calls_per_reply)

    def _is_answer(self, reply: ModelReply) -> bool:
        """Says whether plain text is the final answer, as it is right after a result."""
        return (
            self.conversation.protocol == "code"
            and any(step.success and step.type != "search" for step in self.steps[-1:])
            and not (reply.cut_off or reply.text.lstrip().startswith(report.NOT_FINISHED))
        )

    def _needs_code(self, reply: ModelReply) -> bool:
        """Says whether a reply shows that the model can't call the functions that it is offered."""
        if not self.setup.may_change_protocol or self.has_called_natively or reply.tool_calls:
            return False
        return bool(self.steps or "```" in reply.text or functions.calls_in_text(reply))

    async def _switch_to_code(self) -> None:
        self.conversation.use_code(await self.context.step("tools at hand", self._find_tools, str))

    async def _find_tools(self) -> str:
        """Lists tools that fit the task, since models that write code seldom search for them."""
        try:
            query = one_line(self.context.run.task, 1000)
            found = await self.actions.toolbox.search(query, limit=SUGGESTED_TOOLS)
        except RunwrightError:
            return ""
        lines = [
            f"- {fitted(tool.signature, SIGNATURE_BYTES)}: "
            f"{one_line(tool.description, DESCRIPTION_WIDTH)}"
            for tool in found.tools
        ]
        return "\n".join(["Some of the tools:", *lines]) if lines else ""

    def _ending_at(self, limit: Limit, refusal: BudgetExceeded | None = None) -> TaskEnding:
        is_refusal = refusal and limit == "max_llm_cost_usd"
        text = f"Budget exceeded: {limit}. {refusal}" if is_refusal else self.budget.exceeded(limit)
        return TaskEnding(text, "budget_exceeded", limit)


def _ending_of(step: Step) -> TaskEnding | None:
    match step.type:
        case "finish" if step.success:
            return TaskEnding(step.command["summary"])
        case "question":
            return TaskEnding(step.command["question"], "needs_input")
        case "fail":
            return TaskEnding(step.command["reason"], "planner_fail_action")
    return None
