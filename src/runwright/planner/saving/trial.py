"""The tools of a trial run. Reads are real. A write is not sent: the task's journal answers it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runwright.errors import NotFound
from runwright.planner.samples import sample, to_json
from runwright.sandbox.broker import JsonObject, ToolAccess
from runwright.tools.calls import CallRequest, canonical
from runwright.tools.journal import JournalEntry, RunJournal, Send, fingerprint
from runwright.tools.python.names import python_name
from runwright.tools.results import ToolResult

ARGUMENT_BYTES = 400
LISTED = 3


@dataclass
class TrialTools:
    tools: ToolAccess
    journal: RunJournal
    """The finished task's."""
    unknown: set[str] = field(default_factory=set)
    """What the code called, and the task didn't. Such calls are refused."""
    _held_back: list[CallRequest] = field(default_factory=list)

    async def call(self, server: str, tool: str, arguments: JsonObject) -> Mapping[str, Any]:
        answer = await self._answer(CallRequest(server, tool, arguments))
        return answer or await self.tools.call(server, tool, arguments)

    async def pass_gate(self, call: CallRequest, send: Send) -> Any:
        answer = await self._answer(call) if call.is_permitted else None
        return answer or await self.tools.pass_gate(call, send)

    async def module_names(self) -> list[str]:
        return await self.tools.module_names()

    async def module_source(self, module: str) -> str:
        return await self.tools.module_source(module)

    def differences(self) -> list[str]:
        """Between the writes that the code would have made, and those of the task."""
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

    async def _answer(self, call: CallRequest) -> ToolResult | None:
        """None for a call that may go out."""
        name = (python_name(call.server), python_name(call.tool))
        made = [
            each
            for each in self.journal.entries
            if each.outcome != "refused"
            and (python_name(each.provider), python_name(each.tool)) == name
            # One method may both read and write at a host, as POST does in GraphQL.
            and (call.identity is None or each.read_only == call.read_only)
        ]
        if not made:
            self.unknown.add(f"{call.server}.{call.tool}"[:ARGUMENT_BYTES])
            return call.refused(NotFound("The task made no such call, so the tool may not."))
        if not (writes := [each for each in made if not each.read_only]):
            return None
        self._held_back.append(call)
        best = max(writes, key=lambda each: (_is_same(each, call), each.outcome == "ok"))
        return await self.journal.result_of(best)


def _is_same(entry: JournalEntry, call: CallRequest) -> bool:
    """A call that a person edited keeps the fingerprint of what the model wrote."""
    is_tool = python_name(entry.tool) == python_name(call.tool)
    is_as_sent = is_tool and canonical(entry.arguments) == canonical(call.arguments)
    return is_as_sent or entry.fingerprint == fingerprint(call)


def _shown(name: str, arguments: Any) -> str:
    return f"{name} {to_json(sample(arguments, ARGUMENT_BYTES))}"
