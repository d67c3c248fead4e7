"""The results of listing and searching tools."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from runwright.gate.results import OMIT_IF_NONE
from runwright.json_values import JsonObject

Detail = Literal["names", "summary", "full"]


class _Model(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)


class ToolInfo(_Model):
    server: str
    name: str
    signature: str
    """How code calls the tool, after `from sandbox_py.servers import MODULE`."""
    description: str
    read_only: bool = Field(False, exclude_if=lambda value: not value)
    input_schema: JsonObject | None = OMIT_IF_NONE
    output_schema: JsonObject | None = OMIT_IF_NONE


class ServerStatus(_Model):
    name: str
    kind: str
    state: Literal["ready", "starting", "signed_out", "failed"]
    tools: int
    problem: str | None = OMIT_IF_NONE
    """The cause and the fix, if the server is not ready."""
    extras: list[str] | None = OMIT_IF_NONE
    """The signatures for its resources and prompts, if the server was asked for by name."""
    checked_at: datetime | None = Field(None, exclude=True)
    """When the server last listed its tools or failed to. It may have died since."""


class SearchResult(_Model):
    tools: list[ToolInfo]
    servers: list[ServerStatus]
    """The servers' states. With a query, only of those that could not be searched."""
    instructions: dict[str, str] | None = OMIT_IF_NONE
    """What the servers of `tools` say about their use."""
