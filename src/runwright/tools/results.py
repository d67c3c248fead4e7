"""What the tools service answers."""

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
    """How code calls it, after `from sandbox_py.servers import MODULE`."""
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
    """Cause and fix, unless it is ready."""
    extras: list[str] | None = OMIT_IF_NONE
    """The signatures that reach its resources and prompts, if it was asked for by name."""
    checked_at: datetime | None = Field(None, exclude=True)
    """When it last listed its tools or failed to, if that is known. It may have died since."""


class SearchResult(_Model):
    tools: list[ToolInfo]
    servers: list[ServerStatus]
    """With a query, only those that could not be searched."""
    instructions: dict[str, str] | None = OMIT_IF_NONE
    """What the servers of `tools` say about their use."""
