"""The interface between the engine and a kind of run: checkpoints, model calls and child runs."""

import asyncio
import dataclasses
import functools
import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import Connection

from runwright.json_values import JsonObject
from runwright.models.chat import ModelReply, Notify, Prompt
from runwright.models.service import Models
from runwright.runs import lifecycle, nodes
from runwright.runs.records import NodeEnd, NodeSpec, Outcome, Run, RunResult
from runwright.runs.request import RunRequest
from runwright.sandbox.broker import Broker, Change
from runwright.store.database import Database
from runwright.work import WorkContext

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger(__name__)

_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class RunKind(Protocol):
    async def check_means(self, run: Run) -> None:
        """Raises if this process lacks something that the run needs, such as a key or a jail.

        The run then stays queued for another process, and its status says why.
        """

    async def execute(self, context: "RunContext") -> Outcome:
        """Does the work. After a crash or a wait, any process may call it again from the top.

        Cancellation and the run's timeout arrive as `CancelledError`. `BudgetExceeded` ends the run
        as canceled, and any other `RunwrightError` as failed.
        """


class ChildRuns(Protocol):
    """The part of `Runs` that starts a run from within another."""

    async def run_child(
        self, parent: Run, key: str, request: RunRequest, node_id: str | None
    ) -> RunResult: ...

    async def spawn(
        self, user: str, task: str, options: JsonObject, parent: Run, node_id: str | None
    ) -> str: ...


class RunContext:
    """One attempt at a run. Any task on the app's loop may use it.

    A checkpoint's `result_type` is any type that pydantic can write as JSON. Work that raises, or
    that a crash interrupts, stores nothing and is done again.
    """

    def __init__(
        self,
        run: Run,
        results: dict[str, str],
        *,
        db: Database,
        models: Models,
        children: ChildRuns,
        broker_for: Callable[[str], Broker],
        parallel_spawns: int,
    ) -> None:
        """`results` are the checkpoints of earlier attempts."""
        self.run = run
        self._attempt = asyncio.current_task()
        self._results = results
        self._db = db
        self._models = models
        self._children = children
        self._broker_for = broker_for
        self._spawn_slots = asyncio.Semaphore(parallel_spawns)

    async def node(
        self,
        node: NodeSpec | str,
        work: Callable[[], Awaitable[NodeEnd[T]]],
        result_type: Any,
        *,
        show_start: bool = True,
    ) -> T:
        """Returns a node's stored result, or else does `work` and stores how it ended.

        `node` is a new node, or the id of one that was added. Quick work can turn off `show_start`
        to save the transaction that shows the node as running.
        """
        node_id = node if isinstance(node, str) else node.id
        if node_id not in self._results:
            if show_start:
                await self._write(nodes.start_node, node)
                node = node_id  # It has been added now.
            end = await work()
            stored = _to_json(end.result, result_type)
            await self._write(nodes.finish_node, node, end, stored)
            self._results[node_id] = stored
        result: T = _from_json(self._results[node_id], result_type)
        return result

    async def step(
        self,
        name: str,
        work: Callable[[], Awaitable[T]],
        result_type: Any,
        also: Change | None = None,
    ) -> T:
        """Returns a hidden checkpoint's stored result, or else does `work` and stores that."""
        if not self.has_step(name):
            stored = _to_json(await work(), result_type)
            await self._write(nodes.finish_step, name, stored, also)
            self._results[nodes.step_id(name)] = stored
        result: T = _from_json(self._results[nodes.step_id(name)], result_type)
        return result

    def has_step(self, name: str) -> bool:
        return nodes.step_id(name) in self._results

    async def add_nodes(self, specs: Sequence[NodeSpec], plan: str | None = None) -> None:
        """Shows new nodes as queued. `plan` becomes the artifact of that name."""
        await self._write(nodes.add_nodes, specs, plan)

    async def skip(self, node_id: str, reason: str) -> None:
        end = NodeEnd(None, "skipped", detail={"reason": reason})
        await self._write(nodes.finish_node, node_id, end, None)

    async def show_partial(self, node_id: str, text: str) -> None:
        """Shows what a running node has written so far."""
        await self._write(nodes.show_progress, node_id, partial=text)

    async def show_model(self, node_id: str, model: str) -> None:
        """Shows that a running node has gone on to another model."""
        await self._write(nodes.show_progress, node_id, model=model, partial=None)

    async def complete(
        self, node_id: str, models: Sequence[str], prompt: Prompt, **options: Any
    ) -> ModelReply:
        """Calls a model on the run's budget, as a cost of the node. Call this in a checkpoint."""
        notify = self.notifier(node_id)
        return await self._models.complete(
            self.run.account, models, prompt, label=node_id, notify=notify, **options
        )

    async def child(self, key: str, request: RunRequest, node_id: str | None = None) -> RunResult:
        """Runs a multi-model run on this run's budget. After a crash, `key` finds it again.

        The child starts at once, so the caller must limit how many run together.
        """
        return await self._children.run_child(self.run, key, request, node_id)

    async def spawn(self, task: str, options: JsonObject, node_id: str | None = None) -> str:
        """Serves guest code's `spawn`, on this run's budget and under the depth limit."""
        async with self._spawn_slots:
            with WorkContext().pinned():  # Suspending this run now would waste the child's cost.
                return await self._children.spawn(self.run.user, task, options, self.run, node_id)

    @functools.cached_property
    def broker(self) -> Broker:
        """The user's broker, with this run's `spawn`."""
        return dataclasses.replace(self._broker_for(self.run.user), spawn=self.spawn)

    async def event(self, type: str, message: str, node_id: str | None = None) -> None:
        def add(connection: Connection, run: Run) -> None:
            lifecycle.touch(connection, run)
            lifecycle.add_event(connection, run.id, run.user, type, message, node_id)

        logger.debug("run event", extra={**self.run.log_fields, "event": type, "node": node_id})
        await self._write(add)

    def notifier(self, node_id: str | None = None) -> Notify:
        return functools.partial(self.event, node_id=node_id)

    async def save(self, data: JsonObject) -> None:
        """Replaces the run's `data` now, so that a cancelled or timed-out run keeps it."""
        await self._write(lifecycle.touch, data=data)

    def fence(self, connection: Connection) -> None:
        """Raises `Superseded` unless this attempt has the run. Call it first in a transaction."""
        if self._attempt and self._attempt.cancelling():  # Its code may take a moment to end.
            raise lifecycle.Superseded("This attempt at the run has been stopped.")
        lifecycle.touch(connection, self.run)

    async def _write(
        self,
        change: Callable[Concatenate[Connection, Run, P], None],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        await self._db.retrying(self._db.write)(change, self.run, *args, **kwargs)


def _to_json(result: object, result_type: Any) -> str:
    # `json` keeps lone surrogates, which pydantic's own writer doesn't.
    return json.dumps(_adapter(result_type).dump_python(result, mode="json", by_alias=True))


def _from_json(stored: str, result_type: Any) -> Any:
    return _adapter(result_type).validate_python(json.loads(stored))
