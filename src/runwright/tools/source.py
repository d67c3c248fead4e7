"""What a source of tools is: one MCP server, or one Composio provider, for one user."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from runwright.gate.effect import Consent
from runwright.gate.results import Reply
from runwright.json_values import JsonObject

NO_REASON = "The tool failed, with no reason."
SAVED = "saved"
"""The server of a user's saved tools, and its kind."""
INSTRUCTIONS = "server_instructions"
"""The extra whose description is its server's instructions."""


@dataclass(frozen=True, eq=False)
class Tool:
    """A tool as its source describes it. All of that is untrusted text."""

    name: str
    description: str
    input_schema: JsonObject
    output_schema: JsonObject | None = None
    read_only: bool = False
    needs_task: bool = False
    """It answers only with a task, whose result is fetched later."""
    alias_of: str | None = None
    """It is another name for that tool: callable under the same policy, but not listed."""
    is_extra: bool = False
    """It stands for a server's resources, prompts or instructions, and isn't counted as a tool."""


AskPerson = Callable[[str, str, JsonObject, JsonObject | None], Awaitable[Consent]]
"""Takes a server, its tool, its question, and the schema of the reply."""


class ToolSource(Protocol):
    """Raises a `RunwrightError` if it can't answer. Unless it is `OutcomeUnknown`, none ran."""

    @property
    def kind(self) -> str:
        """How it is reached, such as `stdio`."""

    takes_any_slug: bool
    """It has no full list, so a name such as `GMAIL_LIST_LABELS` goes out unchecked."""

    async def tools(self, *, fresh: bool = False) -> tuple[Tool, ...]:
        """Its tools: the same object until they change. Unless `fresh`, a stored list will do."""

    async def prepare(self) -> tuple[Tool, ...]:
        """Get ready for a call, and give the tools that can be called now."""

    async def call(self, tool: Tool, arguments: JsonObject) -> Reply:
        """Run the tool, at most once."""

    async def aclose(self) -> None: ...


def reason_in(*places: object) -> str:
    """The first of `places` that says anything: text as it is, and other values as JSON."""
    for place in places:
        while isinstance(place, dict) and place.keys() in ({"error"}, {"message"}):
            (place,) = place.values()
        if isinstance(place, str) and place.strip():
            return place
        if place and not isinstance(place, str | bool):
            return json.dumps(place, ensure_ascii=False, default=str)
    return NO_REASON


def rpc_reason(message: object, data: object) -> str:
    """A JSON-RPC error in words. Its `message` is often only "Internal error"."""
    said, details = reason_in(message, data), reason_in(data, message)
    return said if details in said else f"{said}: {details}"
