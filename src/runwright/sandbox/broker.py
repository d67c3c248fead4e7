"""What guest code may ask of the host. The caller of the sandbox supplies the answers."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from pydantic import JsonValue

from runwright.errors import Unavailable
from runwright.gate.effect import Effect, Stage
from runwright.gate.results import ToolResult
from runwright.json_values import JsonObject

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from runwright.gate.carried import CarriedWrites

Change = Callable[["Connection"], None]


class ToolCatalog(Protocol):
    """One user's tools. A `RunwrightError` is raised again in the guest."""

    async def module_names(self) -> list[str]:
        """Returns the names of the modules under `sandbox_py.servers`."""

    async def module_prelude(self, module: str) -> str:
        """Returns the Python source that a module's functions need, before any of them."""

    async def function_names(self, module: str) -> list[str]: ...

    async def function_source(self, module: str, name: str, *, fresh: bool) -> str:
        """Returns one function's Python source. `fresh` asks the server for its tools anew."""

    async def bind(
        self, module: str, name: str, arguments: JsonObject
    ) -> tuple[str, str, JsonObject]:
        """Returns the server, tool and arguments of a function's call from JavaScript."""

    async def only_reads(self, server: str, tool: str) -> bool:
        """Whether a tool only reads. It raises, with the reason, if the tool is not offered."""

    def effect(self, server: str, tool: str, arguments: JsonObject) -> Effect: ...


class ReplayMemory(Protocol):
    """Serves `once` for code that may be replayed."""

    async def recall(self, name: str) -> JsonObject:
        """Returns the `value` from an earlier attempt, or else a `key` to keep a new one under."""

    async def keep(self, key: str, value: JsonValue, also: Change | None = None) -> None:
        """Stores the value, and commits `also` in the same transaction."""


class ItemStore(Protocol):
    """Serves `each` for a saved tool. `runwright.saved.job.Job` describes the methods."""

    async def unhandled(self, handler: str, keys: Sequence[str]) -> list[bool]: ...

    async def begin_item(self, handler: str, key: str) -> JsonObject: ...

    async def end_item(self, ending: JsonObject) -> None: ...

    async def fail_item(self, error: str) -> None: ...

    def begin_call(self, depth: int) -> None: ...

    def part(self, depth: int) -> str: ...


@dataclass(frozen=True)
class Broker:
    """The user and the services of one execution, which nothing that the guest sends can change.

    To add a budget or a journal, wrap the gate and use `dataclasses.replace`.
    """

    user: str
    tools: ToolCatalog | None = None
    gate: Stage | None = None
    """Every tool call and HTTP request goes through it."""
    spawn: Callable[[str, JsonObject], Awaitable[str]] | None = None
    """Runs a task, with `run_create`'s other arguments, and gives the merged text."""
    outputs: Mapping[str, object] = field(default_factory=dict)
    """What the guest reads, one key at a time, as `sandbox_py.outputs`."""
    install: Callable[[list[str]], Awaitable[str]] | None = None
    """Serves `%pip install`, and gives the text to print."""
    memory: ReplayMemory | None = None
    carried: "CarriedWrites | None" = None
    """The writes that `gate` carries to the next run, which a saved tool builds on."""
    items: ItemStore | None = None
    fetch: Callable[["Broker", JsonObject], Awaitable[JsonObject]] | None = None
    """Makes an HTTP request. If it is None, the jail's proxy refuses requests too."""
    notify: Callable[["Broker", str], Awaitable[None]] | None = None
    """Serves `job.notify`."""
    note_file_change: Callable[[str], Awaitable[None]] | None = None
    """Is told before a saved tool's change to a mounted file that a second run would repeat."""

    async def call_tool(self, server: str, tool: str, arguments: JsonObject) -> ToolResult:
        """Calls a tool through the gate. A saved tool finds this broker in `calling_broker`."""
        if self.tools is None or self.gate is None:
            raise Unavailable("Tools are not offered to this code.")
        token = calling_broker.set(self)
        try:
            return await self.gate(self.tools.effect(server, tool, arguments))
        finally:
            calling_broker.reset(token)


calling_broker: ContextVar[Broker | None] = ContextVar("calling_broker", default=None)
