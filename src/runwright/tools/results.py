"""The results of listing and searching tools."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field

from runwright.json_values import OMIT_IF_NONE, FrozenModel, JsonObject

Detail = Literal["names", "summary", "full"]
Contact = Literal["none", "open", "silent", "ended"]
"""The state of this process's connection to an MCP server. A `silent` one is open, and hangs."""
FEW_WARNINGS = 3


class ToolInfo(FrozenModel):
    server: str
    name: str
    signature: str
    """How code calls the tool, after `from sandbox_py.servers import MODULE`."""
    description: str
    read_only: bool = Field(False, exclude_if=lambda value: not value)
    input_schema: JsonObject | None = OMIT_IF_NONE
    output_schema: JsonObject | None = OMIT_IF_NONE


class ServerStatus(FrozenModel):
    name: str
    kind: str
    state: Literal["ready", "starting", "not_answering", "signed_out", "failed"]
    tools: int
    problem: str | None = OMIT_IF_NONE
    """The cause and the fix, if the server is not ready."""
    warnings: list[str] | None = OMIT_IF_NONE
    """What is amiss though the server is ready, such as each operation that isn't offered."""
    extras: list[str] | None = OMIT_IF_NONE
    """The signatures for its resources and prompts, if the server was asked for by name."""
    checked_at: datetime | None = Field(None, exclude=True)
    """When the server last listed its tools or failed to. It may have died since."""
    contact: Contact | None = Field(None, exclude=True)
    """Without an open connection, `ready` means only that the server's tools are known."""
    is_checking: bool = Field(False, exclude=True)
    """Whether a check is under way, which may change the state."""
    skipped: list[str] = Field([], exclude=True)
    """Those of the warnings that name an operation which isn't offered."""

    def briefly(self) -> Self:
        """Returns the status with only its first few warnings."""
        if not self.warnings or len(self.warnings) <= FEW_WARNINGS:
            return self
        more = f"`runwright tools list` shows {len(self.warnings) - FEW_WARNINGS} more."
        return self.model_copy(update={"warnings": [*self.warnings[:FEW_WARNINGS], more]})


class SearchResult(FrozenModel):
    tools: list[ToolInfo]
    servers: list[ServerStatus]
    """The servers' states. With a query, only of those that could not be searched."""
    instructions: dict[str, str] | None = OMIT_IF_NONE
    """What the servers of `tools` say about their use."""
