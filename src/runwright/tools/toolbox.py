"""One user's tools. Every interface, and all guest code, calls and searches them through here."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Literal, get_args

import pydantic_core

from runwright.errors import InvalidInput, LimitExceeded, NotFound, RunwrightError
from runwright.gate.effect import Consent, Effect, Kind, Target
from runwright.gate.journal import CallRecord
from runwright.gate.results import OutcomeUnknown, Reply, ToolResult
from runwright.gate.stages import Gate, confirmation
from runwright.json_values import JsonObject, check_json
from runwright.rights import Rights
from runwright.settings.tools import ToolSettings
from runwright.tools.composio.wrapper import as_sent
from runwright.tools.learned.results import LearnedResults
from runwright.tools.python.modules import prelude
from runwright.tools.results import Detail, SearchResult, ServerStatus, ToolInfo
from runwright.tools.server import ToolList
from runwright.tools.source import SAVED, Tool
from runwright.tools.user_servers import UserServers
from runwright.unicode import utf8_json
from runwright.work import current_rights

if TYPE_CHECKING:
    from runwright.tools.search.embedder import Embedder
    from runwright.tools.search.index import ToolSearch

MAX_QUERY_LENGTH = 10_000
INSTRUCTIONS_OF_ONE = 8000
INSTRUCTIONS_OF_EACH = 500


class Toolbox:
    def __init__(
        self,
        settings: ToolSettings,
        servers: UserServers,
        gate: Gate,
        embedder: Callable[[], Embedder | None],
        learned: LearnedResults,
    ) -> None:
        self.gate = gate
        self._settings = settings
        self._servers = servers
        self._embedder = embedder
        self._learned = learned

    async def call(
        self, server: str, tool: str, arguments: JsonObject, *, typed_by_person: bool = False
    ) -> ToolResult:
        """Call a tool, at most once. Every failure is a result, whose `outcome` says which kind.

        A call that the person typed out in full needs no approval. The calls in a saved tool do.
        """
        effect = self.effect(server, tool, arguments)
        if typed_by_person:
            effect = replace(effect, consent=Consent(None, self.gate.journal.user, "typed"))
        return await self.gate(effect)

    def effect(self, server: str, tool: str, arguments: JsonObject) -> Effect:
        """Builds the effect of a call, for the gate."""
        kind: Kind = "saved_tool" if self.is_saved(server) else "tool"
        identify = partial(as_sent, server, tool, arguments)
        return Effect(kind, server, tool, arguments, self._resolve, identify)

    async def only_reads(self, server: str, tool: str) -> bool:
        """Whether a call of the tool changes nothing. Raises if the tool is not offered."""
        found = self._servers.server(server)
        if (listed := (await found.tool_list()).find(tool)) is None:
            raise found.not_offered(tool)
        if listed.read_only or found.marks_reads:
            return listed.read_only
        return await self.gate.policy.approvals().only_reads(found.name, listed.name)

    async def tool_list(self, server: str) -> ToolList:
        """Returns a server's tools. If their list is stored, the server isn't started."""
        return await self._servers.server(server).tool_list()

    async def resolve_as_listed(self, effect: Effect, rights: Rights) -> Target:
        """Checks a call that will not be sent, by the stored list of its server's tools."""
        check_json(effect.arguments)
        server = self._servers.server(effect.server)
        self._servers.check_source(server, rights)
        return await server.resolve(effect.tool, effect.arguments, rights, connects=False)

    def is_saved(self, server: str) -> bool:
        """Says whether the name means the user's saved tools, which a real server can shadow."""
        with contextlib.suppress(RunwrightError):
            return server == SAVED and self._servers.server(SAVED) is self._servers.saved
        return False

    async def check_saved(self, name: str, unsaved: Tool | None = None) -> None:
        """Raises unless policy offers that saved tool, or would offer `unsaved` in its place."""
        saved = self._servers.saved
        if (tool := unsaved or (await saved.tool_list()).find(name)) is None:
            raise saved.not_offered(name)
        saved.target(tool, {}, current_rights(self.gate.policy.process_rights))

    def server_name(self, name: str) -> str:
        """Returns a server's name, given that or its module's. Raises if there is none."""
        return self._servers.server(name).name

    async def search(
        self,
        query: str | None = None,
        *,
        server: str | None = None,
        limit: int = 10,
        detail: Detail = "summary",
    ) -> SearchResult:
        """Finds the tools that fit best. With no query, lists servers, or one server's tools."""
        query = (query or "").strip()
        _check_search(query, limit, detail)
        tool_lists, statuses = await self._list_servers(server)
        if query:
            found = await self._search.best(tool_lists, query, limit)
            about = [each for each, _ in found if detail != "names"]
            return SearchResult(
                tools=await self._described(found, detail),
                servers=[status for status in statuses if status.state != "ready"],
                instructions=_instructions(about, INSTRUCTIONS_OF_EACH),
            )
        statuses = [status.briefly() for status in statuses]
        if not (server and tool_lists):
            return SearchResult(tools=[], servers=statuses)
        (named,), (status,) = tool_lists, statuses
        extras = [named.describe(tool, "summary").signature for tool in named.extras]
        return SearchResult(
            tools=await self._described([(named, tool) for tool in named.tools[:limit]], detail),
            servers=[status.model_copy(update={"extras": extras or None})],
            instructions=_instructions(tool_lists, INSTRUCTIONS_OF_ONE),
        )

    async def list_tools(
        self, server: str | None = None, *, detail: Detail = "summary", fresh: bool = False
    ) -> SearchResult:
        """Lists every tool on offer, and every server's state."""
        tool_lists, statuses = await self._list_servers(server, fresh=fresh)
        tools = [(tool_list, tool) for tool_list in tool_lists for tool in tool_list.tools]
        return SearchResult(tools=await self._described(tools, detail), servers=statuses)

    async def servers(self, *, fresh: bool = False) -> list[ServerStatus]:
        """Returns each server's state. `fresh` ignores stored lists, and waits for every server."""
        _, statuses = await self._list_servers(None, fresh=fresh)
        return statuses

    async def servers_within(
        self, seconds: float, check: Literal["none", "connected", "all"] = "none"
    ) -> list[ServerStatus]:
        """Returns each server's state after at most `seconds`. `check` says which to ask anew."""
        listings = {
            each: each.listing(fresh=check == "all" or (check == "connected" and each.is_idle))
            for each in await self._servers.servers()
        }
        if listings:
            await asyncio.wait(listings.values(), timeout=seconds)
        return [server.status(_listed(task)) for server, task in listings.items()]

    async def lacks(self, server: str, tool: str) -> bool:
        """Says whether a tool is known to be gone, or its server. No server is started for this."""
        try:
            return await self._servers.server(server).has_dropped(tool)
        except RunwrightError as error:
            return isinstance(error, NotFound)

    async def unasked_writes(self) -> list[str]:
        """Names the tools that may write and need no approval."""
        tool_lists, _ = await self._list_servers(None)
        rights = self.gate.policy.process_rights
        targets = (
            self._servers.server(each.server).target(tool, {}, rights)
            for each in tool_lists
            for tool in each.tools
        )
        return [
            f"{each.server}.{each.tool}"
            for each in targets
            if not (each.read_only or confirmation(rights, "tool", each))
        ]

    async def calls(self, limit: int = 100, before: datetime | None = None) -> list[CallRecord]:
        """The record of calls, newest first."""
        return await self.gate.journal.latest(limit, before)

    async def module_names(self) -> list[str]:
        """The modules under `sandbox_py.servers`. No MCP server is started for this."""
        servers = await self._servers.servers()
        providers = [server for server in servers if server.source.kind == "composio"]
        listed = await asyncio.gather(*(asyncio.shield(p.listing(fresh=False)) for p in providers))
        connected = {tool_list.server for tool_list in listed if isinstance(tool_list, ToolList)}
        return [each.module for each in servers if each not in providers or each.name in connected]

    async def module_prelude(self, module: str) -> str:
        """Returns the start of a module's source. Raises if its server can't list its tools."""
        return prelude((await self._servers.server(module, as_module=True).tool_list()).server)

    async def function_names(self, module: str) -> list[str]:
        return list((await self._servers.server(module, as_module=True).tool_list()).functions)

    async def function_source(self, module: str, name: str, *, fresh: bool) -> str:
        server = self._servers.server(module, as_module=True)
        tool_list = await server.latest_list(fresh=fresh) or await server.tool_list()
        if name not in tool_list.functions:
            raise server.not_offered(name)
        return tool_list.function_source(name)

    async def bind(
        self, module: str, name: str, arguments: JsonObject
    ) -> tuple[str, str, JsonObject]:
        """Returns the server, tool and arguments that a call of a module's function stands for.

        Raises if there is no such function, or if it doesn't take one of the arguments.
        """
        server = self._servers.server(module, as_module=True)
        if (tool_list := await server.latest_list()) is None:
            return server.name, name, arguments  # The call's result will say why it is down.
        with contextlib.suppress(InvalidInput):
            if tool := tool_list.find(name):
                return server.name, tool.name, tool_list.bind(tool, arguments)
        # Not every server announces a change.
        tool_list = await server.latest_list(fresh=True) or tool_list
        if (tool := tool_list.find(name)) is None:
            raise server.not_offered(name)
        return server.name, tool.name, tool_list.bind(tool, arguments)

    async def declarations(self, server: str | None = None) -> tuple[str, list[ServerStatus]]:
        """Returns the TypeScript declarations of each reachable server, and the servers' states."""
        from runwright.tools.typescript import declarations

        tool_lists, statuses = await self._list_servers(server)
        modules = {each.module: each.functions for each in tool_lists}
        return await asyncio.to_thread(declarations, modules), statuses

    async def modules(self) -> dict[str, str]:
        """Returns the source of each reachable server's module, by the module's name."""
        tool_lists, _ = await self._list_servers(None)
        return {tool_list.module: tool_list.module_source for tool_list in tool_lists}

    async def aclose(self) -> None:
        if "_search" in vars(self):
            await self._search.aclose()
        await self._servers.aclose()
        await self._learned.aclose()
        await self.gate.journal.aclose()

    @cached_property
    def _search(self) -> ToolSearch:
        from runwright.tools.search.index import ToolSearch

        return ToolSearch(self._embedder())

    async def _described(
        self, tools: list[tuple[ToolList, Tool]], detail: Detail
    ) -> list[ToolInfo]:
        described = [tool_list.describe(tool, detail) for tool_list, tool in tools]
        if detail == "names":
            return described
        wanted = {(each.server, tool.name) for each, tool in tools if each.lacks_shape(tool)}
        return await self._learned.shown(described, wanted, detail) if wanted else described

    async def _resolve(self, effect: Effect, rights: Rights) -> Target:
        check_json(effect.arguments)
        server = self._servers.server(effect.server)
        self._servers.check_source(server, rights)
        target = await server.resolve(effect.tool, effect.arguments, rights)

        async def send() -> Reply:
            reply = _deliverable(self._settings.tool_result_limit, await target.send(), target)
            # Only a real result comes this way: none that a dry run made up, or a replay recalled.
            if (
                reply.error is None
                and not reply.logs
                and (tool := server.tool_to_learn(target.tool))
            ):
                self._learned.note(server.name, tool, target.arguments, reply.data)
            return reply

        return replace(target, send=send)

    async def _list_servers(
        self, name: str | None, *, fresh: bool = False
    ) -> tuple[list[ToolList], list[ServerStatus]]:
        """List the tools of one server or of all, without letting a slow one hold up the rest."""
        servers = [self._servers.server(name)] if name else await self._servers.servers()
        listings = {server: server.listing(fresh=fresh) for server in servers}
        while waiting := [server for server, task in listings.items() if not task.done()]:
            timeout = None
            if not fresh and any(isinstance(_listed(task), ToolList) for task in listings.values()):
                timeout = max(each.wait_left(self._settings.tool_list_wait) for each in waiting)
                if timeout == 0:
                    break
            pending = [listings[server] for server in waiting]
            await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        listed = {server: _listed(task) for server, task in listings.items()}
        tool_lists = [tool_list for tool_list in listed.values() if isinstance(tool_list, ToolList)]
        return tool_lists, [server.status(result) for server, result in listed.items()]


def _deliverable(limit: int, reply: Reply, target: Target) -> Reply:
    """Returns a reply that JSON can hold, and that is within the size limit."""
    parts = [reply.data, reply.error, reply.content]
    try:
        data = pydantic_core.to_json(parts)
    except pydantic_core.PydanticSerializationError:
        data = utf8_json(parts)
        reply = replace(Reply(*json.loads(data)), status=reply.status, headers=reply.headers)
    if b"Infinity" in data or b"NaN" in data:  # 1e999 is valid JSON, but can't be written again.
        values = json.loads(json.dumps([reply.data, reply.parts]), parse_constant=lambda _: None)
        reply = replace(reply, data=values[0], parts=values[1])
    if (size := len(data)) <= limit:
        return reply
    lost = (
        f"The tool ran, but its result of {size:,} bytes is over the limit of {limit:,}. "
        "Ask it for less, or raise RUNWRIGHT_TOOL_RESULT_LIMIT."
    )
    if reply.error is None and not target.read_only:
        # A write that was done must not count as failed, or a job would send it again.
        if reply.status:
            return Reply(status=reply.status, headers=reply.headers, logs=[lost])
        raise OutcomeUnknown(lost)  # It may be an unmarked read, whose code needs the data.
    return Reply(error=lost, status=reply.status, headers=reply.headers)


def _instructions(tool_lists: list[ToolList], width: int) -> dict[str, str] | None:
    texts = {each.server: each.instructions for each in tool_lists if each.instructions}
    return {name: text[:width] + (text[width:] and "…") for name, text in texts.items()} or None


def _listed(task: asyncio.Task[ToolList | RunwrightError]) -> ToolList | RunwrightError | None:
    return task.result() if task.done() and not task.cancelled() else None


def _check_search(query: str, limit: int, detail: str) -> None:
    if len(query) > MAX_QUERY_LENGTH:
        raise LimitExceeded(f"A query has at most {MAX_QUERY_LENGTH:,} characters. Shorten it.")
    if limit < 1:
        raise InvalidInput("The limit must be 1 or more.")
    if detail not in get_args(Detail):
        raise InvalidInput(f"The detail must be one of {', '.join(get_args(Detail))}.")
