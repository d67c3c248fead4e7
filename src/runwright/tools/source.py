"""The protocol for a source of tools: one MCP server or one Composio provider, for one user."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from runwright.gate.effect import Consent
from runwright.gate.results import Reply
from runwright.json_values import JsonObject

NO_REASON = "The tool failed, with no reason."
SAVED = "saved"
"""The name and the kind of the server that offers a user's saved tools."""
INSTRUCTIONS = "server_instructions"
"""The name of the extra tool whose description holds its server's instructions."""
DESCRIPTION = "server_description"
"""The name of the entry in a list of tools that says what the server is for. It is no tool."""


@dataclass(frozen=True, eq=False)
class Tool:
    """A tool as its source describes it. All of that is untrusted text."""

    name: str
    description: str
    input_schema: JsonObject
    output_schema: JsonObject | None = None
    read_only: bool = False
    needs_task: bool = False
    """Whether the tool answers only with a task, whose result is fetched later."""
    alias_of: str | None = None
    """If set, this is an unlisted second name for that tool, under the same policy."""
    is_extra: bool = False
    """Whether it gives access to the server's resources, prompts or instructions."""
    tags: tuple[str, ...] = ()
    """The subjects under which its source files it, such as an OpenAPI operation's tags."""

    def check(self, arguments: JsonObject) -> None:
        """Raises `InvalidInput` if arguments that fit the schema still can't be sent."""


def server_description(text: str) -> Tool:
    """Builds the entry that a source lists among its tools, to say what the server is for."""
    return Tool(DESCRIPTION, text, {}, is_extra=True)


AskPerson = Callable[[str, str, JsonObject, JsonObject | None], Awaitable[Consent]]
"""Asks the person a server's question, given the server, tool, question and reply schema."""


class ToolSource(Protocol):
    """Lists and calls tools. Any `RunwrightError` but `OutcomeUnknown` means that no tool ran."""

    @property
    def kind(self) -> str:
        """How the source is reached, such as `stdio`."""

    takes_any_slug: bool
    """Whether an unlisted name such as `GMAIL_LIST_LABELS` is sent unchecked."""

    async def tools(self, *, fresh: bool = False) -> tuple[Tool, ...]:
        """Lists the tools, as the same object until they change. `fresh` skips a stored list."""

    async def prepare(self) -> tuple[Tool, ...]:
        """Get ready for a call, and give the tools that can be called now."""

    async def call(self, tool: Tool, arguments: JsonObject) -> Reply:
        """Run the tool, at most once."""

    async def aclose(self) -> None: ...


def reason_in(*places: object) -> str:
    """Returns a failure's reason from the first place that has one, as text or else as JSON."""
    for place in places:
        while isinstance(place, dict) and place.keys() in ({"error"}, {"message"}):
            (place,) = place.values()
        if isinstance(place, str) and place.strip():
            return place
        if place and not isinstance(place, str | bool):
            return json.dumps(place, ensure_ascii=False, default=str)
    return NO_REASON


def rpc_reason(message: object, data: object) -> str:
    """Describes a JSON-RPC error, with its data, since `message` is often "Internal error"."""
    said, details = reason_in(message, data), reason_in(data, message)
    return said if details in said else f"{said}: {details}"
