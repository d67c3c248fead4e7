"""One source as one user sees it: with policy applied, and Python names given."""

from __future__ import annotations

import asyncio
import difflib
import time
from collections.abc import Sequence
from functools import cached_property
from textwrap import shorten
from typing import TYPE_CHECKING

from runwright.errors import InvalidInput, NotFound, RunwrightError
from runwright.tools.policy import Confirmation, Policy
from runwright.tools.python.modules import RESERVED_NAMES, docstring, module_source
from runwright.tools.python.names import python_name, python_names
from runwright.tools.python.signatures import signature
from runwright.tools.results import Detail, ServerStatus, ToolInfo
from runwright.tools.source import INSTRUCTIONS, JsonObject, SignInRequired, Tool, ToolSource

if TYPE_CHECKING:
    from runwright.tools.arguments import ArgumentCheck

SUMMARY_WIDTH = 240
RETRY_WAIT_SECONDS = 1
"""How long others wait for a server that failed the last time."""


class ToolList:
    """The tools that a server offers at one time."""

    def __init__(self, server: str, module: str, tools: Sequence[Tool]) -> None:
        self.server = server
        self.module = module
        self._by_name = {tool.name: tool for tool in tools}
        listed = [tool for tool in self._by_name.values() if not tool.alias_of]
        self.tools = [tool for tool in listed if not tool.is_extra]
        self.extras = [tool for tool in listed if tool.is_extra and tool.name != INSTRUCTIONS]
        self.searchable = self.tools + self.extras
        described = (tool for tool in listed if tool.is_extra and tool.name == INSTRUCTIONS)
        self.instructions = next((tool.description for tool in described), "")
        self._functions = python_names(self._by_name, RESERVED_NAMES)
        self._by_function = {self._functions[tool.name]: tool for tool in listed}
        self._checks: dict[Tool, ArgumentCheck] = {}

    @cached_property
    def module_source(self) -> str:
        return module_source(self.server, self._by_function)

    def find(self, name: str) -> Tool | None:
        return self._by_name.get(name) or self._by_function.get(name)

    def describe(self, tool: Tool, detail: Detail) -> ToolInfo:
        full = detail == "full"
        function = f"{self.module}.{self._functions[tool.name]}"
        return ToolInfo(
            server=self.server,
            name=tool.name,
            signature=function if detail == "names" else signature(function, tool),
            description="" if detail == "names" else docstring(tool) if full else _summary(tool),
            read_only=tool.read_only,
            input_schema=tool.input_schema if full else None,
            output_schema=tool.output_schema if full else None,
        )

    def checked(self, tool: Tool, arguments: JsonObject) -> JsonObject:
        if tool not in self._checks:
            from runwright.tools.arguments import ArgumentCheck

            self._checks[tool] = ArgumentCheck(tool.input_schema)
        try:
            return self._checks[tool](arguments)
        except InvalidInput as error:
            shown = self.describe(tool, "summary").signature
            raise InvalidInput(f"Bad arguments: {error}. Signature: {shown}") from None


class Server:
    def __init__(self, name: str, module: str, source: ToolSource, policies: list[Policy]) -> None:
        self.name = name
        self.module = module
        self.source = source
        self.marks_reads = False
        """Whether the server itself says of any tool that it only reads."""
        self._policies = policies
        self._listed: tuple[Tool, ...] | None = None
        self._permitted_list = ToolList(name, module, ())
        self._listing: asyncio.Task[ToolList | RunwrightError] | None = None
        self._failure: RunwrightError | None = None
        self._listing_since = 0.0

    async def tool_list(self, *, fresh: bool = False) -> ToolList:
        return self._permitted(await self.source.tools(fresh=fresh))

    async def permit(self, name: str, arguments: JsonObject) -> tuple[Tool, JsonObject]:
        """The tool and the arguments to send. Raises unless policy and its schema allow them."""
        tool_list = self._permitted(await self.source.prepare())
        if tool_list.find(name) is None and self._is_new_slug(name):
            return Tool(name, "", {}), arguments
        if tool_list.find(name) is None:
            # Not every server announces a new tool.
            tool_list = await self.tool_list(fresh=True)
        if (tool := tool_list.find(name)) is None:
            raise self.not_offered(name)
        return tool, tool_list.checked(tool, arguments)

    def not_offered(self, name: str) -> NotFound:
        """Says which setting refuses the tool, or that the server has none of that name."""
        listed = (
            tool for tool in self._listed or () if name in (tool.name, python_name(tool.name))
        )
        tool = next(listed, Tool(name, "", {}) if self._is_slug(name) else None)
        if tool and (setting := self._refused_by(self._marked(tool))):
            return NotFound(f"{self.name}.{name[:100]} is refused by {setting}.")
        close = suggestion(name, [tool.name for tool in self._permitted_list.tools])
        return NotFound(f"{self.name!r} offers no tool {name[:100]!r}.{close}")

    def confirmation(self, tool: Tool) -> Confirmation:
        return max(policy.confirmation(self.name, tool) for policy in self._policies)

    def listing(self, *, fresh: bool) -> asyncio.Task[ToolList | RunwrightError]:
        """Lists in the background, so that a slow server goes on starting when nobody waits."""
        if self._listing is None or self._listing.done():
            self._listing_since = time.monotonic()
            self._listing = asyncio.create_task(self._list(fresh))
        return self._listing

    def wait_left(self, timeout: float) -> float:
        allowed = min(timeout, RETRY_WAIT_SECONDS) if self._failure else timeout
        return max(0, self._listing_since + allowed - time.monotonic())

    def status(self, listed: ToolList | RunwrightError | None) -> ServerStatus:
        """`listed` is None while the listing is in progress."""
        name, kind = self.name, self.source.kind
        checked_at = getattr(self.source, "checked_at", None)  # Only an MCP server can die unseen.
        if isinstance(listed, ToolList):
            count = len(listed.tools)
            return ServerStatus(
                name=name, kind=kind, state="ready", tools=count, checked_at=checked_at
            )
        if (failure := listed or self._failure) is None:
            problem = f"{name!r} is still starting. Try again, or ask for this server alone."
            return ServerStatus(name=name, kind=kind, state="starting", tools=0, problem=problem)
        return ServerStatus(
            name=name,
            kind=kind,
            state="signed_out" if isinstance(failure, SignInRequired) else "failed",
            tools=0,
            problem=str(failure),
            checked_at=checked_at,
        )

    async def aclose(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])
        await self.source.aclose()

    async def _list(self, fresh: bool) -> ToolList | RunwrightError:
        try:
            tool_list = await self.tool_list(fresh=fresh)
        except RunwrightError as error:
            self._failure = error
            return error
        self._failure = None
        return tool_list

    def _is_slug(self, name: str) -> bool:
        return self.source.takes_any_slug and name.isupper()

    def _is_new_slug(self, name: str) -> bool:
        listed = any(tool.name == name for tool in self._listed or ())
        return self._is_slug(name) and not listed and not self._refused_by(Tool(name, "", {}))

    def _marked(self, tool: Tool) -> Tool:
        for policy in self._policies:
            tool = policy.marked(self.name, tool)
        return tool

    def _refused_by(self, tool: Tool) -> str | None:
        settings = (policy.refused_by(self.name, tool) for policy in self._policies)
        return next(filter(None, settings), None)

    def _permitted(self, listed: tuple[Tool, ...]) -> ToolList:
        if listed is not self._listed:
            permitted = [tool for tool in map(self._marked, listed) if not self._refused_by(tool)]
            self._listed, self._permitted_list = listed, ToolList(self.name, self.module, permitted)
            self.marks_reads = any(tool.read_only and not tool.is_extra for tool in listed)
        return self._permitted_list


def suggestion(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name[:100], known, n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def _summary(tool: Tool) -> str:
    start = tool.description[: 2 * SUMMARY_WIDTH]
    summary = shorten(start, SUMMARY_WIDTH, placeholder="…")
    # Some scripts have no spaces to cut at.
    return summary if summary != "…" else f"{start[:SUMMARY_WIDTH]}…"
