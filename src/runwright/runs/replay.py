"""The broker of code that a run may start again: after a long wait, or the death of its process."""

import contextlib
import dataclasses
import hashlib
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from runwright.errors import InvalidInput
from runwright.runs.context import RunContext
from runwright.sandbox.broker import Broker, JsonObject
from runwright.tools.calls import canonical
from runwright.tools.journal import RunJournal
from runwright.tools.toolbox import Toolbox


@contextlib.asynccontextmanager
async def replayed(
    context: RunContext, toolbox: Toolbox, journal: RunJournal, step: str, *, is_wanted: bool = True
) -> AsyncIterator[Broker]:
    """Run a step's code inside, and that inside a checkpoint. Leaving may raise `Diverged`.

    The journal answers the calls of earlier attempts, and `once` and `spawn` give what they gave.
    """
    values = _Remembered(context, step)
    if not (is_wanted and context.run.resumable):
        tools = toolbox.for_step(journal, step)
        yield dataclasses.replace(context.broker, tools=tools, spawn=values.spawn_anew)
        return
    async with toolbox.replaying(journal, step) as tools:
        yield dataclasses.replace(context.broker, tools=tools, spawn=values.spawn, memory=values)


class _Remembered:
    """Values as checkpoints. Like calls, they are matched by what is asked and by count."""

    def __init__(self, context: RunContext, step: str) -> None:
        self._context = context
        self._step = step
        self._counts: Counter[str] = Counter()
        self._open: set[str] = set()

    async def recall(self, name: str) -> JsonObject:
        key = self._next_key(once=name)
        if self._context.has_step(key):
            return {"value": await self._keep(key, None)}
        self._open.add(key)
        return {"key": key}

    async def keep(self, key: str, value: Any) -> None:
        if key not in self._open:
            raise InvalidInput("That key was not given out.")
        self._open.remove(key)
        await self._keep(key, value)

    async def spawn(self, task: str, options: JsonObject) -> str:
        key = self._next_key(spawn=task, options=options)
        return await self._context.step(key, lambda: self.spawn_anew(task, options), str)

    async def spawn_anew(self, task: str, options: JsonObject) -> str:
        return await self._context.spawn(task, options, self._step)

    async def _keep(self, key: str, value: Any) -> Any:
        async def given() -> Any:
            return value

        return await self._context.step(key, given, Any)

    def _next_key(self, **asked: Any) -> str:
        digest = hashlib.sha256(canonical(asked).encode()).hexdigest()[:32]
        self._counts[digest] += 1
        return f"{self._step} {digest} {self._counts[digest]}"
