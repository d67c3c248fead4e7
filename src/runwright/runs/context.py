"""What a kind of run works with."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import Connection

from runwright.models.chat import Notify, Prompt, Reply
from runwright.runs import lifecycle, nodes
from runwright.runs.nodes import NodeEnd
from runwright.runs.records import NodeSpec, Outcome, Run, RunResult
from runwright.runs.request import RunRequest
from runwright.sandbox.broker import Broker, JsonObject
from runwright.store.artifacts import put_artifact
from runwright.store.patience import write_patiently
from runwright.store.quick import QuickDatabase

if TYPE_CHECKING:
    from runwright.models.service import Models
    from runwright.runs.durable import Checkpoints
    from runwright.runs.service import Runs

P = ParamSpec("P")
T = TypeVar("T")

NODES_AT_ONCE = 200

logger = logging.getLogger(__name__)

_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class RunKind(Protocol):
    uses_steps: bool
    """False if its nodes are all that it needs to resume. DBOS is then not loaded for it."""

    async def can_serve(self, run: Run) -> bool:
        """Whether this process has what the run needs. If not, it stays queued for another."""

    async def execute(self, context: RunContext) -> Outcome:
        """Does the work. After a crash it is called again, from the top, in another process.

        Cancellation and the run's timeout arrive as `CancelledError`. `BudgetExceeded` ends the
        run as canceled, and any other `RunwrightError` as failed.
        """


class RunContext:
    """One attempt at a run. Any task on the app's loop may use it."""

    def __init__(
        self,
        run: Run,
        checkpoints: Checkpoints | None,
        *,
        db: QuickDatabase,
        models: Models,
        runs: Runs,
        broker_for: Callable[[str], Broker],
        parallel_spawns: int,
    ) -> None:
        self.run = run
        self._checkpoints = checkpoints
        self._db = db
        self._models = models
        self._runs = runs
        self._broker_for = broker_for
        self._spawn_slots = asyncio.Semaphore(parallel_spawns)

    async def step(self, name: str, work: Callable[[], Awaitable[T]], result_type: Any) -> T:
        """Does `work` once in the run's life; a resumed run gets the stored result.

        `name` is unique within the run, and `result_type` is any type that pydantic can write as
        JSON. Work that raises, or that a crash interrupts, has not finished and is done again.
        """
        if self._checkpoints is None:
            return await work()
        adapter = _adapter(result_type)

        async def as_json() -> str:
            return json.dumps(adapter.dump_python(await work(), mode="json", by_alias=True))

        stored = await self._checkpoints.step(name, as_json)
        result: T = adapter.validate_python(json.loads(stored))
        return result

    async def complete(self, node_id: str, models: Sequence[str], prompt: Prompt) -> Reply:
        """A model call on the run's budget, shown as the node's cost. Make it within a step."""
        return await self._models.complete(
            self.run.account, models, prompt, label=node_id, notify=self.notifier(node_id)
        )

    async def child(self, key: str, request: RunRequest, node_id: str | None = None) -> RunResult:
        """A multi-model run on this one's budget. After a crash, `key` finds the same run again.

        It starts at once, so the caller limits how many run together.
        """
        return await self._runs.run_child(self.run, key, request, node_id)

    async def spawn(self, task: str, options: JsonObject, node_id: str | None = None) -> str:
        """Serves guest code's `spawn`, on this run's budget and under the depth limit."""
        async with self._spawn_slots:
            return await self._runs.spawn(self.run.user, task, options, self.run, node_id)

    @functools.cached_property
    def broker(self) -> Broker:
        """The user's broker, with this run's `spawn`."""
        return dataclasses.replace(self._broker_for(self.run.user), spawn=self.spawn)

    async def add_nodes(self, specs: Sequence[NodeSpec], plan: str | None = None) -> None:
        """Shows new nodes as queued. `plan` becomes the artifact of that name."""
        for at in range(0, len(specs) or 1, NODES_AT_ONCE):
            if at:
                await asyncio.sleep(0)  # The write may be on the loop, and an eval has thousands.
            await self._write(nodes.add_nodes, specs[at : at + NODES_AT_ONCE], plan)

    async def start_node(self, node: NodeSpec | str) -> None:
        """Takes a new node, or the id of one that was added. A finished one stays finished."""
        await self._write(nodes.start_node, node)

    async def finish_node(self, node_id: str, end: NodeEnd) -> None:
        """Only a node's first ending counts."""
        await self._write(nodes.finish_node, node_id, end)

    async def event(self, type: str, message: str, node_id: str | None = None) -> None:
        def add(connection: Connection, run: Run) -> None:
            lifecycle.touch(connection, run)
            lifecycle.add_event(connection, run.id, run.user, type, message, node_id)

        logger.debug("run event", extra={**self.run.log_fields, "event": type, "node": node_id})
        await self._write(add)

    def notifier(self, node_id: str | None = None) -> Notify:
        return functools.partial(self.event, node_id=node_id)

    async def put_artifact(self, node_id: str, type: str, content: str) -> None:
        def put(connection: Connection, run: Run) -> None:
            lifecycle.touch(connection, run)
            put_artifact(connection, run.user, run.id, node_id, type, content)

        await self._write(put)

    async def save(self, data: dict[str, Any]) -> None:
        """Replaces the run's `data` now, so that a cancelled or timed-out run keeps it."""
        await self._write(lifecycle.touch, data=data)

    async def _write(
        self,
        change: Callable[Concatenate[Connection, Run, P], None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        await write_patiently(self._db, change, self.run, *args, **kwargs)
