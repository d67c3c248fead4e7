"""What guest code may ask of the host. The caller of the sandbox supplies the answers."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from runwright.errors import Unavailable

JsonObject = dict[str, Any]


class ToolAccess(Protocol):
    """One user's tools, with policy applied. A `RunwrightError` is raised again in the guest."""

    async def module_names(self) -> list[str]:
        """The modules under `sandbox_py.servers`."""

    async def module_source(self, module: str) -> str:
        """Python source for one of them. It may use `from sandbox_py import call_tool`."""

    async def call(self, server: str, tool: str, arguments: JsonObject) -> Mapping[str, Any]:
        """Call a tool by its exact names. The result is JSON: `successful`, `data`, `error`..."""

    async def pass_gate(self, call: Any, send: Any) -> Any:
        """Approval and journal for an HTTP request: see `Toolbox.pass_gate`."""


class ReplayMemory(Protocol):
    """Serves `once` for code that may be replayed."""

    async def recall(self, name: str) -> JsonObject:
        """The `value` of an earlier attempt, or else a `key` to keep a new one under."""

    async def keep(self, key: str, value: Any) -> None: ...


@dataclass(frozen=True)
class Broker:
    """Fixed on the host for one execution, so nothing that the guest says changes the user.

    To add a budget or a journal, wrap a member and use `dataclasses.replace`.
    """

    user: str
    tools: ToolAccess | None = None
    only_reads: Callable[[str, str], Awaitable[bool]] | None = None
    """Whether a server's tool only reads. It raises, with the reason, if that is not offered."""
    spawn: Callable[[str, JsonObject], Awaitable[str]] | None = None
    """Runs a task, with `run_create`'s other arguments, and gives the merged text."""
    outputs: Mapping[str, Any] = field(default_factory=dict)
    """What the guest reads, one key at a time, as `sandbox_py.outputs`."""
    install: Callable[[list[str]], Awaitable[str]] | None = None
    """Serves `%pip install`, and gives the text to print."""
    memory: ReplayMemory | None = None
    fetch: Callable[["Broker", JsonObject], Awaitable[JsonObject]] | None = None
    """Makes an HTTP request, through the gate of `tools`. Without it, the proxy refuses too."""
    only_hosts: Sequence[str] | None = None
    """Narrows the operator's hosts to those that also fit one of these, as `HOST[:PORT]`."""
    hosts_used: set[str] = field(default_factory=set)
    """Gets each host that policy let a request through to. `replace` keeps the same set."""

    async def call_tool(self, server: str, tool: str, arguments: JsonObject) -> Mapping[str, Any]:
        """If it is a saved tool, that runs with this broker, and so with no more rights."""
        if self.tools is None:
            raise Unavailable("Tools are not offered to this code.")
        token = calling_broker.set(self)
        try:
            return await self.tools.call(server, tool, arguments)
        finally:
            calling_broker.reset(token)


calling_broker: ContextVar[Broker | None] = ContextVar("calling_broker", default=None)
