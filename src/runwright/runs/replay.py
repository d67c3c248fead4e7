"""Builds the broker for code that a run may replay, after a long wait or a crash."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from runwright.errors import InvalidInput
from runwright.gate.run_journal import RunJournal
from runwright.gate.stages import Gate, RunStep
from runwright.json_values import JsonObject, canonical
from runwright.runs.context import RunContext
from runwright.sandbox.broker import Broker, Change
from runwright.work import current_part


@contextlib.asynccontextmanager
async def replayed(
    context: RunContext, gate: Gate, journal: RunJournal, name: str, stall_seconds: float | None
) -> AsyncIterator[tuple[Broker, RunStep]]:
    """Gives the broker for the code of the step `name`. Use it inside a checkpoint.

    The journal answers the calls that earlier attempts made, and `once` and `spawn` return what
    they returned then. If `stall_seconds` is None, the step is never replayed, so nothing is stored
    for that.
    """
    values, broker = _StoredValues(context, name), context.broker
    if stall_seconds is None or not context.run.resumable:
        step = RunStep(journal, name)
        yield replace(broker, gate=gate.for_step(step), spawn=values.spawn_anew), step
        return
    async with gate.replaying(journal, name, stall_seconds) as step:
        # The planner's model is told of an unknown outcome. A saved tool has only a person to ask.
        is_unattended, spec = context.run.kind == "tool", context.run.spec
        job = spec.get("carried_job") or f"{context.run.id}/{name}"
        scope = f"saved:{spec['tool']}@{spec['version']}" if is_unattended else None
        carried = await gate.carried_writes(
            job, stall_seconds, asks_about_unknown=is_unattended, scope=scope
        )
        its_gate = carried.around(gate.for_step(step))
        yield (
            replace(broker, gate=its_gate, spawn=values.spawn, memory=values, carried=carried),
            step,
        )
        if any(entry.outcome == "unknown" for entry in journal.entries):
            await carried.ask_about_unknown()


class _StoredValues:
    """Stores the results of `once` and `spawn` as checkpoints, by part, arguments and count."""

    def __init__(self, context: RunContext, step: str) -> None:
        self._context = context
        self._step = step
        self._counts: Counter[str] = Counter()
        self._open: set[str] = set()

    async def recall(self, name: str) -> JsonObject:
        """Returns the stored value of `once(name)`, or else a key under which to `keep` it."""
        key = self._next_key(once=name)
        if self._context.has_step(key):
            return {"value": await self._keep(key, None)}
        self._open.add(key)
        return {"key": key}

    async def keep(self, key: str, value: Any, also: Change | None = None) -> None:
        if key not in self._open:
            raise InvalidInput("That key was not given out by once(), or has been used already.")
        self._open.remove(key)
        await self._keep(key, value, also)

    async def spawn(self, task: str, options: JsonObject) -> str:
        key = self._next_key(spawn=task, options=options)
        return await self._context.step(key, lambda: self.spawn_anew(task, options), str)

    async def spawn_anew(self, task: str, options: JsonObject) -> str:
        return await self._context.spawn(task, options, self._step)

    async def _keep(self, key: str, value: Any, also: Change | None = None) -> Any:
        async def given() -> Any:
            return value

        return await self._context.step(key, given, Any, also)

    def _next_key(self, **asked: Any) -> str:
        digest = hashlib.sha256((current_part() + canonical(asked)).encode()).hexdigest()[:32]
        self._counts[digest] += 1
        return f"{self._step} {digest} {self._counts[digest]}"
