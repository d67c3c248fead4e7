"""What the tools service answers."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from runwright.tools.source import JsonObject

Outcome = Literal["ok", "failed", "refused", "unknown"]
"""`refused`: it never went out. `unknown`: it went out, no answer came, and it may have run."""

Detail = Literal["names", "summary", "full"]


class ToolResult(TypedDict):
    """A dict, since guest code gets the very same."""

    successful: bool
    data: Any
    error: str | None
    outcome: Outcome
    content: list[JsonObject]
    """Images, audio and resources, as MCP content blocks."""
    provider: str
    """The server's name."""
    tool: str
    payload_keys: list[str]
    logs: list[str]


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)


class ToolInfo(_Model):
    server: str
    name: str
    signature: str
    """How code calls it, after `from sandbox_py.servers import MODULE`."""
    description: str
    read_only: bool
    input_schema: JsonObject | None = None
    output_schema: JsonObject | None = None


class ServerStatus(_Model):
    name: str
    kind: str
    state: Literal["ready", "starting", "signed_out", "failed"]
    tools: int
    problem: str | None = None
    """Cause and fix, unless it is ready."""


class SearchResult(_Model):
    tools: list[ToolInfo]
    servers: list[ServerStatus]
    """With a query, only those that could not be searched."""


class CallRecord(_Model):
    server: str
    tool: str
    started_at: datetime
    duration_ms: float | None
    """None while the call is under way, or if this process died during it."""
    outcome: Outcome
