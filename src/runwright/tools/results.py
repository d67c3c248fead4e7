"""What the tools service answers."""

from datetime import datetime
from typing import Any, Literal, NotRequired

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from runwright.tools.source import JsonObject

Outcome = Literal["ok", "failed", "refused", "unknown"]
"""`refused`: it never went out. `unknown`: it went out, no answer came, and it may have run."""

ErrorCode = Literal[
    "not_found",
    "invalid_input",
    "sign_in_required",
    "unavailable",
    "tool_error",
    "no_answer",
    "denied",
]
Detail = Literal["names", "summary", "full"]


class ToolResult(TypedDict):
    """A dict, since guest code gets the very same."""

    successful: bool
    data: Any
    error: str | None
    error_code: ErrorCode | None
    outcome: Outcome
    content: list[JsonObject]
    """Images, audio and resources, as MCP content blocks."""
    provider: str
    """The server's name."""
    tool: str
    payload_keys: list[str]
    logs: list[str]
    parts: NotRequired[list[Any]]
    """Only if `data` joins several blocks of text: each one, parsed if it is JSON."""
    edited_arguments: NotRequired[JsonObject]
    """Only if the person who approved the call changed them: what was sent."""
    status: NotRequired[int]
    """Only for an HTTP request."""


def _unless_none() -> Any:
    """An agent pays for each character that it reads."""
    return Field(None, exclude_if=lambda value: value is None)


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)


class ToolInfo(_Model):
    server: str
    name: str
    signature: str
    """How code calls it, after `from sandbox_py.servers import MODULE`."""
    description: str
    read_only: bool = Field(False, exclude_if=lambda value: not value)
    input_schema: JsonObject | None = _unless_none()
    output_schema: JsonObject | None = _unless_none()


class ServerStatus(_Model):
    name: str
    kind: str
    state: Literal["ready", "starting", "signed_out", "failed"]
    tools: int
    problem: str | None = _unless_none()
    """Cause and fix, unless it is ready."""
    extras: list[str] | None = _unless_none()
    """The signatures that reach its resources and prompts, if it was asked for by name."""
    checked_at: datetime | None = Field(None, exclude=True)
    """When it last listed its tools or failed to, if that is known. It may have died since."""


class SearchResult(_Model):
    tools: list[ToolInfo]
    servers: list[ServerStatus]
    """With a query, only those that could not be searched."""
    instructions: dict[str, str] | None = _unless_none()
    """What the servers of `tools` say about their use."""


class CallRecord(_Model):
    server: str
    tool: str
    started_at: datetime
    duration_ms: float | None
    """None while the call is in progress, or if this process died during it."""
    outcome: Outcome
    error_code: str | None = _unless_none()
    run_id: str | None = _unless_none()
    status: int | None = _unless_none()
    """Of an HTTP request."""
    approval_id: str | None = _unless_none()
    """The approval that has its arguments, and the answer."""
    approved_by: str | None = _unless_none()
    approved_via: str | None = _unless_none()
    """Such as `page`, `command` or `rule ID`."""
