"""Wraps a source of tools for one user: applies policy, and gives the tools Python names."""

from __future__ import annotations

import asyncio
import difflib
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from textwrap import shorten
from typing import TYPE_CHECKING

from runwright.concurrency import cancel_and_wait
from runwright.errors import InvalidInput, NotFound, RunwrightError
from runwright.gate import policy
from runwright.gate.effect import Target
from runwright.gate.results import SignInRequired
from runwright.json_values import JsonObject
from runwright.names import python_name, python_names
from runwright.rights import Rights
from runwright.settings import flag_name
from runwright.tools.python.modules import RESERVED_NAMES, docstring, function_source, module_source
from runwright.tools.python.signatures import fields_of, is_open, signature, stated_result
from runwright.tools.results import Detail, ServerStatus, ToolInfo
from runwright.tools.source import DESCRIPTION, INSTRUCTIONS, SAVED, Tool, ToolSource

if TYPE_CHECKING:
    from runwright.gate.arguments import ArgumentCheck

SUMMARY_WIDTH = 240
RETRY_WAIT_SECONDS = 1
"""How long a search waits for a server that failed the last time."""
VAGUE_TYPES = {"Any", "dict", "list[Any]", "list[dict]"}
NO_ENTRY = Rights()
ENTRY_KEYS = {"deny_tools": "denyTools in mcp.json", "allow_tools": "allowTools in mcp.json"}


class ToolList:
    """The tools that a server offers at one time."""

    def __init__(
        self, server: str, module: str, tools: Sequence[Tool], description: str = ""
    ) -> None:
        self.server = server
        self.module = module
        self.description = description
        self._by_name = {tool.name: tool for tool in tools}
        listed = [tool for tool in self._by_name.values() if not tool.alias_of]
        self.tools = [tool for tool in listed if not tool.is_extra]
        self.extras = [tool for tool in listed if tool.is_extra and tool.name != INSTRUCTIONS]
        self.searchable = self.tools + self.extras
        described = (tool for tool in listed if tool.is_extra and tool.name == INSTRUCTIONS)
        self.instructions = next((tool.description for tool in described), "")
        self._function_names = python_names(self._by_name, RESERVED_NAMES)
        self.functions = {self._function_names[tool.name]: tool for tool in listed}
        """The tools, by the names of their functions."""
        self._sources: dict[str, str] = {}
        self._described: dict[tuple[Tool, Detail], ToolInfo] = {}
        self._is_vague: dict[Tool, bool] = {}
        self._checks: dict[Tool, ArgumentCheck] = {}

    @cached_property
    def module_source(self) -> str:
        return module_source(self.server, self.functions)

    def function_source(self, function: str) -> str:
        if function not in self._sources:
            self._sources[function] = function_source(function, self.functions[function])
        return self._sources[function]

    def find(self, name: str) -> Tool | None:
        return self._by_name.get(name) or self.functions.get(name)

    def describe(self, tool: Tool, detail: Detail) -> ToolInfo:
        if (tool, detail) not in self._described:
            self._described[tool, detail] = self._describe(tool, detail)
        return self._described[tool, detail]

    def lacks_shape(self, tool: Tool) -> bool:
        """Says whether a tool's result is worth learning, since it states no useful type."""
        if tool not in self._is_vague:
            is_own = tool.is_extra or self.server == SAVED
            self._is_vague[tool] = not is_own and stated_result(tool) in VAGUE_TYPES
        return self._is_vague[tool]

    def bind(self, tool: Tool, arguments: JsonObject) -> JsonObject:
        """Gives a function's arguments their exact names. Raises for one that it doesn't take."""
        properties, _ = fields_of(tool.input_schema)
        if arguments.keys() <= properties.keys():
            return arguments
        exact = {identifier: name for name, identifier in python_names(properties).items()}
        arguments = {exact.get(key, key): value for key, value in arguments.items()}
        if (unknown := arguments.keys() - properties.keys()) and not is_open(tool.input_schema):
            shown = self.describe(tool, "summary").signature
            raise InvalidInput(f"There is no argument {min(unknown)[:100]!r}. Signature: {shown}")
        return arguments

    def _describe(self, tool: Tool, detail: Detail) -> ToolInfo:
        full = detail == "full"
        function = f"{self.module}.{self._function_names[tool.name]}"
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
            from runwright.gate.arguments import ArgumentCheck

            self._checks[tool] = ArgumentCheck(tool.input_schema)
        try:
            arguments = self._checks[tool](arguments)
            tool.check(arguments)
            return arguments
        except InvalidInput as error:
            shown = self.describe(tool, "summary").signature
            raise InvalidInput(f"Bad arguments: {error}. Signature: {shown}") from None


class Server:
    def __init__(
        self, name: str, module: str, source: ToolSource, rights: Rights, entry: Rights = NO_ENTRY
    ) -> None:
        """`rights` are the process's, and `entry` has the policy of its entry in `mcp.json`."""
        self.name = name
        self.module = module
        self.source = source
        self.marks_reads = False
        """Whether the server itself says of any tool that it only reads."""
        self._rights = rights
        self._entry = entry
        self._own_reads: set[str] = set()
        self._listed: tuple[Tool, ...] | None = None
        self._permitted_list = ToolList(name, module, ())
        self._listing: asyncio.Task[ToolList | RunwrightError] | None = None
        self._failure: RunwrightError | None = None
        self._listing_since = 0.0
        self._is_fresh = False

    async def tool_list(self, *, fresh: bool = False) -> ToolList:
        return self._permitted(await self.source.tools(fresh=fresh))

    async def latest_list(self, *, fresh: bool = False) -> ToolList | None:
        """Lists the tools. If the server is down, returns its last list, or None if it had none."""
        try:
            return await self.tool_list(fresh=fresh)
        except RunwrightError:
            return None if self._listed is None else self._permitted_list

    @property
    def is_idle(self) -> bool:
        """Whether a check would start nothing, and wait for no call."""
        is_open = getattr(self.source, "contact", None) == "open"
        return is_open and not getattr(self.source, "is_busy", False)

    async def has_dropped(self, name: str) -> bool:
        """Says whether an MCP server's last list lacks a tool. The server is not started."""
        known_tools = getattr(self.source, "known_tools", None)
        listed = await known_tools() if known_tools else None
        return listed is not None and all(tool.name != name for tool in listed)

    def tool_to_learn(self, name: str) -> Tool | None:
        """Returns the listed tool of that name, if its result's shape is to be learned."""
        tool = self._permitted_list.find(name)
        return tool if tool and self._permitted_list.lacks_shape(tool) else None

    async def resolve(
        self, name: str, arguments: JsonObject, rights: Rights, *, connects: bool = True
    ) -> Target:
        """Builds the target of a call. Raises unless `rights` and the tool's schema allow it."""
        listing = self.source.prepare() if connects else self.source.tools()
        tool_list = self._permitted(await listing)
        if tool_list.find(name) is None and self._is_new_slug(name):
            return self.target(Tool(name, "", {}), arguments, rights)
        if tool_list.find(name) is None and connects:
            # Not every server announces a new tool.
            tool_list = await self.tool_list(fresh=True)
        if (tool := tool_list.find(name)) is None:
            raise self.not_offered(name)
        return self.target(tool, tool_list.checked(tool, arguments), rights)

    def target(self, tool: Tool, arguments: JsonObject, rights: Rights) -> Target:
        """Builds the target for a listed tool. Raises if `rights` forbid that tool."""
        if setting := self._refused_by(tool, rights):
            raise NotFound(f"{self.name}.{tool.name[:100]} is refused by {setting}.")
        read_only = self._only_reads(tool, rights)
        known_as = (self.name, tool.alias_of or tool.name)
        return Target(
            *(self.name, tool.name, arguments, partial(self.source.call, tool, arguments)),
            read_only=read_only,
            input_schema=tool.input_schema,
            alias_of=tool.alias_of,
            is_always_confirmed=policy.matches(self._entry.confirm_tools, *known_as),
            may_only_read=not (read_only or self.marks_reads),
        )

    def not_offered(self, name: str) -> NotFound:
        """Builds the error that names the setting that forbids a tool, or says it is unknown."""
        listed = (t for t in self._listed or () if name in (t.name, python_name(t.name)))
        tool = next(listed, Tool(name, "", {}) if self._is_slug(name) else None)
        if tool and (setting := self._refused_by(tool, self._rights)):
            return NotFound(f"{self.name}.{name[:100]} is refused by {setting}.")
        for skipped, reason in self._skipped.items():
            if name in (skipped, python_name(skipped)):
                return NotFound(reason)
        close = suggestion(name, [tool.name for tool in self._permitted_list.tools])
        return NotFound(f"{self.name!r} offers no tool {name[:100]!r}.{close}")

    def listing(self, *, fresh: bool) -> asyncio.Task[ToolList | RunwrightError]:
        """Lists the tools in a task, so that a slow server keeps starting when nobody waits."""
        if self._listing is None or self._listing.done():
            self._listing_since, self._is_fresh = time.monotonic(), fresh
            self._listing = asyncio.create_task(self._list(fresh))
        return self._listing

    def wait_left(self, timeout: float) -> float:
        allowed = min(timeout, RETRY_WAIT_SECONDS) if self._failure else timeout
        return max(0, self._listing_since + allowed - time.monotonic())

    def status(self, listed: ToolList | RunwrightError | None) -> ServerStatus:
        """Describes the server's state. `listed` is None while the listing is in progress."""
        checked_at = getattr(self.source, "checked_at", None)  # Only an MCP server can die unseen.
        contact, is_checking = getattr(self.source, "contact", None), not listed and self._is_fresh
        facts = {"name": self.name, "kind": self.source.kind, "tools": 0}
        status = partial(ServerStatus, **facts, contact=contact, is_checking=is_checking)
        if contact == "silent":
            problem = (
                f"{self.name!r} didn't list its tools in time. If it has no call to finish and "
                "fails another check, it is connected anew."
            )
            return status(state="not_answering", problem=problem, checked_at=checked_at)
        if isinstance(listed, ToolList):
            skipped = [*self._skipped.values()]
            warnings = [*filter(None, [getattr(self.source, "warning", None)]), *skipped]
            ready = partial(status, state="ready", tools=len(listed.tools), checked_at=checked_at)
            return ready(warnings=warnings or None, skipped=skipped)
        if (failure := listed or self._failure) is None:
            problem = f"{self.name!r} is still starting. Try again, or ask for this server alone."
            return status(state="starting", problem=problem)
        if isinstance(failure, SignInRequired):
            return status(state="signed_out", problem=str(failure), checked_at=checked_at)
        return status(state="failed", problem=str(failure), checked_at=checked_at)

    async def aclose(self) -> None:
        if self._listing:
            await cancel_and_wait(self._listing)
        await self.source.aclose()

    @property
    def _skipped(self) -> dict[str, str]:
        """Why each of an OpenAPI spec's operations that isn't offered is not, by its name."""
        return getattr(self.source, "skipped", {})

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
        return self._is_slug(name) and not any(tool.name == name for tool in self._listed or ())

    def _only_reads(self, tool: Tool, rights: Rights) -> bool:
        """Says whether the tool counts as a read. A saved tool does: its own calls are gated."""
        if self.source.kind == SAVED or tool.name in self._own_reads:
            return True
        named = (*rights.read_only_tools, *self._entry.read_only_tools)
        return policy.matches(named, self.name, tool.alias_of or tool.name)

    def _refused_by(self, tool: Tool, rights: Rights) -> str | None:
        """Names the setting that forbids a tool, if one does."""
        known_as = (self.name, tool.alias_of or tool.name)
        read_only = self._only_reads(tool, rights)
        if setting := policy.refused_by(rights, *known_as, read_only=read_only):
            why = ", since it is not known to only read" if setting == "read_only" else ""
            return flag_name(setting) + why
        return ENTRY_KEYS.get(policy.refused_by(self._entry, *known_as, read_only=True) or "")

    def _permitted(self, listed: tuple[Tool, ...]) -> ToolList:
        if listed is not self._listed:
            self._own_reads = {tool.name for tool in listed if tool.read_only}
            self.marks_reads = any(tool.read_only and not tool.is_extra for tool in listed)
            about = next((t for t in listed if t.is_extra and t.name == DESCRIPTION), None)
            permitted = [
                tool
                for tool in listed
                if tool is not about and not self._refused_by(tool, self._rights)
            ]
            if self.source.kind != SAVED:  # A saved tool is not shown as a read.
                permitted = [
                    replace(tool, read_only=self._only_reads(tool, self._rights))
                    for tool in permitted
                ]
            description = about.description if about else ""
            self._permitted_list = ToolList(self.name, self.module, permitted, description)
            self._listed = listed
        return self._permitted_list


def suggestion(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name[:100], known, n=3)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def _summary(tool: Tool) -> str:
    start = tool.description[: 2 * SUMMARY_WIDTH]
    summary = shorten(start, SUMMARY_WIDTH, placeholder="…")
    # Some scripts have no spaces to cut at.
    return summary if summary != "…" else f"{start[:SUMMARY_WIDTH]}…"
