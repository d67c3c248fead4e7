"""Every tool call of a task is counted and written down before it goes out.

A call that may change something is not sent a second time by accident. If the same call's outcome
is unknown, it is held back for the rest of the task. If it succeeded in code that then failed, the
next one gets that result, so the model can mend the code and run it again.
"""

import contextlib
import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, select

from runwright.planner.budget import Budget
from runwright.planner.records import Call, Step
from runwright.planner.samples import fitted, sample, to_json
from runwright.runs import lifecycle
from runwright.runs.records import Run
from runwright.sandbox.broker import JsonObject
from runwright.store.database import Database, replacing_insert
from runwright.store.tables.planner import planner_calls
from runwright.tools.composio.wrapper import wrappers_of
from runwright.tools.python.names import python_name
from runwright.tools.results import Outcome, ToolResult
from runwright.tools.toolbox import Toolbox

KEPT_BYTES = 2000
NAME_LENGTH = 200
INTERRUPTED = (
    "Outcome unknown: the call went out, and no answer was recorded. It may have taken effect, so "
    "it is not sent again."
)


class Journal:
    def __init__(
        self,
        db: Database,
        run: Run,
        toolbox: Toolbox,
        budget: Budget,
        calls: Sequence[Call],
    ) -> None:
        """`calls` are those of earlier attempts at the run."""
        self.toolbox = toolbox
        self._db = db
        self._run = run
        self._budget = budget
        self._count = max((call.number for call in calls), default=0)
        self._earlier = calls
        self._unknown: dict[str, int] = {}
        self._unused: defaultdict[str, deque[int]] = defaultdict(deque)

    def calls_of(self, step_id: str) -> list[Call]:
        calls = [call for call in self._earlier if call.step == step_id]
        for call in calls:
            if call.repeats and call.repeats in self._unused[call.fingerprint]:
                self._unused[call.fingerprint].remove(call.repeats)
        return calls

    async def call(self, step: Step, server: str, tool: str, arguments: JsonObject) -> ToolResult:
        # Nothing is awaited until the call is counted, so calls made at once can't overshoot.
        if self._count >= self._budget.max_tool_calls:
            step.limit = "max_tool_calls"
            return _unsent(server, tool, "refused", self._budget.exceeded(step.limit))
        call = self._enter(step, server, tool, arguments)
        await self._db.retrying(self._db.write)(_put_call, self._run, call, None)
        if call.repeats is None:
            result = await self.toolbox.call(server, tool, arguments)
            call.read_only = self.toolbox.is_read_only(server, tool)
        else:
            result = await self.recorded(call)
            result["logs"] = [f"Not sent again: this is the outcome of call {call.repeats}."]
        call.outcome = result["outcome"]
        call.error = result["error"] and fitted(result["error"], KEPT_BYTES)
        self._hold_if_unknown(call)
        await self._db.retrying(self._db.write)(_put_call, self._run, call, result)
        return result

    async def recorded(self, call: Call) -> ToolResult:
        number = call.repeats or call.number
        query = select(planner_calls.c.result).where(
            planner_calls.c.run_id == self._run.id, planner_calls.c.position == number
        )
        stored = await self._db.read(lambda connection: connection.scalar(query))
        result: ToolResult | None = json.loads(stored or "null")
        return result or _unsent(call.provider, call.tool, "unknown", INTERRUPTED)

    def close(self, step: Step) -> None:
        """Takes note of what a finished step has left in doubt, or done in vain."""
        for call in reversed(step.tool_calls):
            self._hold_if_unknown(call)
            if call.may_have_acted and call.outcome == "ok" and not step.success:
                self._unused[call.fingerprint].appendleft(call.repeats or call.number)

    def _enter(self, step: Step, server: str, tool: str, arguments: JsonObject) -> Call:
        fingerprint = _fingerprint(server, tool, arguments)
        read_only = self.toolbox.is_read_only(server, tool)
        unused = self._unused[fingerprint]
        earlier = unused.popleft() if unused else self._unknown.get(fingerprint)
        self._count += 1
        call = Call(
            number=self._count,
            step=step.id,
            provider=server[:NAME_LENGTH],
            tool=tool[:NAME_LENGTH],
            arguments=sample(arguments, KEPT_BYTES),
            fingerprint=fingerprint,
            read_only=read_only,
            repeats=None if read_only else earlier,
        )
        step.tool_calls.append(call)
        return call

    def _hold_if_unknown(self, call: Call) -> None:
        if call.may_have_acted and call.outcome == "unknown":
            self._unknown.setdefault(call.fingerprint, call.repeats or call.number)


@dataclass(frozen=True)
class JournaledTools:
    """The tools that one step's code gets."""

    journal: Journal
    step: Step

    async def call(self, server: str, tool: str, arguments: JsonObject) -> ToolResult:
        return await self.journal.call(self.step, server, tool, arguments)

    async def module_names(self) -> list[str]:
        return await self.journal.toolbox.module_names()

    async def module_source(self, module: str) -> str:
        return await self.journal.toolbox.module_source(module)


def read_calls(connection: Connection, run_id: str) -> list[Call]:
    query = select(planner_calls.c.record).where(planner_calls.c.run_id == run_id)
    records = connection.scalars(query.order_by(planner_calls.c.position))
    return [Call(**json.loads(record)) for record in records]


def _put_call(connection: Connection, run: Run, call: Call, result: ToolResult | None) -> None:
    if result is None:  # A cancelled or adopted run must send nothing.
        lifecycle.touch(connection, run)
    row = {"run_id": run.id, "position": call.number, "owner": run.user}
    row |= {"record": to_json(vars(call)), "result": result and to_json(result)}
    connection.execute(replacing_insert(connection.dialect.name, planner_calls), row)


def _fingerprint(server: str, tool: str, arguments: JsonObject) -> str:
    given = {name: value for name, value in arguments.items() if value is not None}
    tool, given = _as_sent(server, tool, given)
    text = json.dumps([python_name(server), python_name(tool), given], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _as_sent(server: str, tool: str, arguments: JsonObject) -> tuple[str, JsonObject]:
    """One mail has many spellings: by wrapper or slug, with defaults written out or left out."""
    for wrapper in wrappers_of(server):
        # Arguments that the wrapper can't take are refused later, or are for an MCP server.
        with contextlib.suppress(TypeError, AttributeError, ValueError):
            if tool in (wrapper.slug, wrapper.build.__name__):
                payload = arguments if tool == wrapper.slug else wrapper.payload(arguments)
                return wrapper.slug, {name: value for name, value in payload.items() if value}
    return tool, arguments


def _unsent(server: str, tool: str, outcome: Outcome, error: str) -> ToolResult:
    return ToolResult(
        successful=False,
        data=None,
        error=error,
        error_code="no_answer" if outcome == "unknown" else "unavailable",
        outcome=outcome,
        content=[],
        provider=server,
        tool=tool,
        payload_keys=[],
        logs=[],
    )
