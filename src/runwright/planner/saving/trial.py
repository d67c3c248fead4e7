"""Tries a new tool's code. Its reads are real, and the task's journal answers its writes."""

from dataclasses import dataclass, field
from typing import Any

from runwright.errors import NotFound
from runwright.gate.effect import Effect, Stage
from runwright.gate.results import ToolResult
from runwright.gate.run_journal import JournalEntry, RunJournal
from runwright.json_values import canonical
from runwright.names import python_name
from runwright.planner.samples import sample, to_json

ARGUMENT_BYTES = 400
LISTED = 3


@dataclass
class Trial:
    """A stage of the gate, after policy, that holds back writes and refuses calls that are new."""

    journal: RunJournal
    """The journal of the finished task."""
    unknown: set[str] = field(default_factory=set)
    """The tools that the code called and the task didn't. Those calls were refused."""
    _held_back: list[Effect] = field(default_factory=list)

    async def __call__(self, onward: Stage, effect: Effect) -> ToolResult:
        if effect.refusal:
            return await onward(effect)
        name = (python_name(effect.server), python_name(effect.tool))
        made = [
            each
            for each in self.journal.entries
            if each.outcome != "refused"
            and (python_name(each.provider), python_name(each.tool)) == name
            # One method may both read and write at a host, as POST does in GraphQL.
            and (effect.read_only or not each.read_only)
        ]
        if not made:
            self.unknown.add(f"{effect.server}.{effect.tool}"[:ARGUMENT_BYTES])
            return effect.refused(NotFound("The task made no such call, so the tool may not."))
        if effect.read_only:
            return await onward(effect)
        self._held_back.append(effect)
        best = max(made, key=lambda each: (_is_same(each, effect), each.outcome == "ok"))
        return await self.journal.result_of(best)

    def differences(self) -> list[str]:
        """Describes how the writes that the code would have made differ from the task's."""
        left = [each for each in self.journal.entries if each.may_have_acted and not each.repeats]
        others = []
        for call in self._held_back:
            if same := next((each for each in left if _is_same(each, call)), None):
                left.remove(same)
            else:
                others.append(call)
        extra = [_shown(f"{each.server}.{each.tool}", each.arguments) for each in others[:LISTED]]
        missing = [_shown(each.name, each.arguments) for each in left[:LISTED]]
        return [
            *(f"It would call {call}, which the task did not." for call in extra),
            *(f"It would not call {call}, which the task did." for call in missing),
        ]


def _is_same(entry: JournalEntry, call: Effect) -> bool:
    """Compares two calls. One that a person edited matches both as written and as sent."""
    is_tool = python_name(entry.tool) == python_name(call.tool)
    is_as_sent = is_tool and canonical(entry.arguments) == canonical(call.arguments)
    return is_as_sent or entry.fingerprint == call.fingerprint


def _shown(name: str, arguments: Any) -> str:
    return f"{name} {to_json(sample(arguments, ARGUMENT_BYTES))}"
