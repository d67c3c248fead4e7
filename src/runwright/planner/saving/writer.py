"""The run in which a model writes a tool, and corrects it if a check finds a fault."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from runwright.errors import InvalidInput, RunwrightError
from runwright.gate.effect import Stage
from runwright.gate.policy import is_in_uses
from runwright.gate.run_journal import RunJournal
from runwright.gate.stages import RunStep
from runwright.names import python_name
from runwright.planner.actions import CallBudget
from runwright.planner.budget import Budget
from runwright.planner.instructions import TaskSetup
from runwright.planner.records import Step, TaskRecord
from runwright.planner.samples import fitted, sample
from runwright.planner.saving import prompt
from runwright.planner.saving.literals import written_out
from runwright.planner.saving.loop import SHOWN_BYTES, Findings, WritingLoop
from runwright.planner.saving.trial import Trial
from runwright.rights import HOST, Rights
from runwright.runs.context import RunContext
from runwright.runs.records import Outcome
from runwright.saved import code as tool_code
from runwright.saved import uses
from runwright.saved.records import NewTool
from runwright.saved.service import SavedTools
from runwright.tools.toolbox import Toolbox

MAX_REPLIES = 3


class Checked(Findings):
    """What the checks found out about code that may be saved."""

    uses: list[str]
    not_tried: str | None = None
    """Why the code had no trial, if it had none."""
    result: Any = None

    @property
    def notes(self) -> list[str]:
        advice = f"It was not tried, since {self.not_tried}. Try it with `runwright tools test`."
        return [*self.doubts, advice] if self.not_tried else self.doubts


@dataclass
class ToolWriter:
    rights: Rights
    packages: Sequence[str]
    """The packages that the task's code had."""
    context: RunContext
    saved: SavedTools
    toolbox: Toolbox
    setup: TaskSetup
    tasks: Sequence[TaskRecord]
    task_journal: RunJournal
    journal: RunJournal

    async def run(self) -> Outcome:
        signatures = await signatures_of(self.toolbox, uses.of_calls(self.task_journal.entries))
        messages = prompt.opening(
            self.tasks, signatures, self.setup.world, self.setup.history_limit
        )
        loop = WritingLoop(self.context, self.setup.models, "Write the tool", self._check)
        return await loop.run(messages, MAX_REPLIES)

    async def _check(self, step: Step) -> Checked:
        """Checks and tries the code. Raises `InvalidInput` with what the model must fix."""
        code, user = step.command["code"], self.context.run.user
        numbers = written_out(tool_code.check_code(code), self.tasks)
        if numbers.results:
            raise InvalidInput(
                f"The code has {', '.join(numbers.results)} written out, which the task got from "
                "its data. Compute it, so that the tool is right on new data."
            )
        self._check_packages(code)
        definition = await self.saved.inspect(user, NewTool("draft", code))
        if required := definition.input_schema.get("required"):
            raise InvalidInput(f"Give {', '.join(required)} this task's value as a default.")
        doubts = [
            f"It has {each} written out, so that won't follow new data."
            for each in numbers.doubtful
        ]
        if reason := self._why_no_trial(code):
            return Checked(uses=self._uses(code, []), doubts=doubts, not_tried=reason)

        budget = Budget(**self.context.run.spec["budget"])
        calls_left = budget.max_tool_calls // MAX_REPLIES
        trial = Trial(self.task_journal)

        def counted_reads(onward: Stage) -> Stage:
            return functools.partial(trial, CallBudget(step, budget, calls_left, None, onward))

        gate = self.toolbox.gate.for_step(RunStep(self.journal, step.id), counted_reads)
        spawn = functools.partial(self.context.spawn, node_id=step.id)
        broker = dataclasses.replace(self.context.broker, gate=gate, spawn=spawn)
        ran = await self.saved.trial(user, code, {}, broker)
        if trial.unknown:
            names = ", ".join(sorted(trial.unknown))
            raise InvalidInput(f"It calls {names}, which the task did not. Do without.")
        if step.limit:
            raise InvalidInput("It makes more calls than the task was allowed. Make fewer.")
        if not ran.success:
            raise InvalidInput(f"A trial with its defaults failed.\n{ran.error}")
        return Checked(
            uses=self._uses(code, ran.called),
            doubts=doubts + trial.differences(),
            result=sample(ran.result, SHOWN_BYTES),
        )

    def _why_no_trial(self, code: str) -> str | None:
        if self.rights.allow_network or any(self.rights.folders.values()):
            return "it could change files or reach the network without passing the journal"
        if self._saved_tools_in(code):
            return "the saved tools that it calls would move their state on"
        return None

    def _saved_tools_in(self, code: str) -> list[str]:
        """Lists the saved tools that both the code and the task call.

        They are found in the task's commands, since the journal has only the calls made inside
        them.
        """
        commands = [step.command for task in self.tasks for step in task.steps if step.output_key]
        named = uses.tools_in(uses.named_in(code, tool_code.parse(code)))
        words = set(re.findall(r"[\w-]+", str(commands)))
        words |= set(map(python_name, words))
        return [
            f"{server}.{tool}"
            for server, tool in named
            if self.toolbox.is_saved(server) and tool in words
        ]

    def _check_packages(self, code: str) -> None:
        """Refuses packages that the task didn't have, before anything is installed."""
        names = {canonicalize_name(Requirement(each).name) for each in self.packages}
        for each in tool_code.read_block(code)[0]:
            if canonicalize_name(Requirement(each).name) not in names:
                raise InvalidInput(f"The task didn't have the package {each}. Do without it.")

    def _uses(self, code: str, called: list[str]) -> list[str]:
        """Lists those of the task's tools and hosts that the code names or has called."""

        def is_named(entry: str) -> bool:
            if entry.startswith(HOST):
                return re.sub(":(80|443)$", "", entry.removeprefix(HOST)) in code
            tool = entry.partition(".")[2]
            return tool in code or python_name(tool) in code

        used = uses.of_calls(self.task_journal.entries)
        needed = [entry for entry in used if is_named(entry) or uses.covers(called, entry)]
        return needed + self._saved_tools_in(code)


async def signatures_of(toolbox: Toolbox, used: Sequence[str]) -> list[str]:
    """Lists the signatures of the tools that some entries of `uses` cover."""
    signatures = []
    for server in sorted({server for server, _ in uses.tools_in(used)}):
        with contextlib.suppress(RunwrightError):  # A trial reports a server that is gone.
            tools = (await toolbox.list_tools(server)).tools
            signatures += [each.signature for each in tools if is_in_uses(used, server, each.name)]
    return [fitted(each, SHOWN_BYTES) for each in signatures]
