"""One user's tools. Every door and all guest code go through here."""

from __future__ import annotations

import asyncio
import json
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, get_args

import pydantic_core

from runwright.errors import InvalidInput, LimitExceeded, NotFound, RunwrightError
from runwright.settings import Settings
from runwright.tools.record import CallLog
from runwright.tools.results import (
    CallRecord,
    Detail,
    ErrorCode,
    Outcome,
    SearchResult,
    ServerStatus,
    ToolResult,
)
from runwright.tools.roster import Roster
from runwright.tools.server import Offer, Server
from runwright.tools.source import JsonObject, OutcomeUnknown, Reply, SignInRequired

if TYPE_CHECKING:
    from runwright.tools.search.index import ToolSearch
    from runwright.tools.service import Tools

MAX_QUERY_LENGTH = 10_000
REFUSALS: dict[type[RunwrightError], ErrorCode] = {
    NotFound: "not_found",
    InvalidInput: "invalid_input",
    SignInRequired: "sign_in_required",
    RunwrightError: "unavailable",
}


class Toolbox:
    def __init__(self, user: str, settings: Settings, service: Tools, log: CallLog) -> None:
        self.user = user
        self._settings = settings
        self._service = service
        self._log = log
        self._roster = Roster(user, settings, service)

    async def call(self, server: str, tool: str, arguments: JsonObject) -> ToolResult:
        """Call a tool, at most once. Every failure is a result, whose `outcome` says which kind."""
        return await self._log.recorded(
            self.user, server, tool, self._call(server, tool, arguments)
        )

    async def search(
        self,
        query: str | None = None,
        *,
        server: str | None = None,
        limit: int = 10,
        detail: Detail = "summary",
    ) -> SearchResult:
        """The tools that fit best. With no query: the servers, and a named one's tools."""
        query = (query or "").strip()
        _check_search(query, limit, detail)
        offers, statuses = await self._survey(server)
        if query:
            found = await self._search.best(offers, query, limit)
            statuses = [status for status in statuses if status.state != "ready"]
        else:
            found = [(offer, tool) for offer in offers if server for tool in offer.tools[:limit]]
        tools = [offer.describe(tool, detail) for offer, tool in found]
        return SearchResult(tools=tools, servers=statuses)

    async def list_tools(
        self, server: str | None = None, *, detail: Detail = "summary", fresh: bool = False
    ) -> SearchResult:
        """Every tool on offer, and every server's state."""
        offers, statuses = await self._survey(server, fresh=fresh)
        tools = [offer.describe(tool, detail) for offer in offers for tool in offer.tools]
        return SearchResult(tools=tools, servers=statuses)

    async def servers(self, *, fresh: bool = False) -> list[ServerStatus]:
        """Each server's state. `fresh` trusts no stored list, and waits for each server in full."""
        _, statuses = await self._survey(None, fresh=fresh)
        return statuses

    async def calls(self, limit: int = 100, before: datetime | None = None) -> list[CallRecord]:
        """The record of calls, newest first."""
        return await self._log.latest(self.user, limit, before)

    async def module_names(self) -> list[str]:
        """The modules under `sandbox_py.servers`. No MCP server is started for this."""
        servers = self._roster.servers()
        providers = [server for server in servers if server.source.kind == "composio"]
        listed = await asyncio.gather(*(asyncio.shield(p.listing(fresh=False)) for p in providers))
        connected = {offer.server for offer in listed if isinstance(offer, Offer)}
        return [each.module for each in servers if each not in providers or each.name in connected]

    async def module_source(self, module: str) -> str:
        return (await self._roster.server(module, as_module=True).offer()).module_source

    async def modules(self) -> dict[str, str]:
        """The source of each, by name, for the servers that can be reached."""
        offers, _ = await self._survey(None)
        return {offer.module: offer.module_source for offer in offers}

    def is_read_only(self, server: str, tool: str) -> bool:
        """As the server last listed it; False if it hasn't. This starts nothing."""
        try:
            found = self._roster.server(server).last_offer.find(tool)
        except RunwrightError:
            return False
        return found is not None and found.read_only

    async def aclose(self) -> None:
        if "_search" in vars(self):
            await self._search.aclose()
        await self._roster.aclose()

    @cached_property
    def _search(self) -> ToolSearch:
        from runwright.tools.search.index import ToolSearch

        return ToolSearch(self._service.embedder)

    async def _call(self, server: str, tool: str, arguments: JsonObject) -> ToolResult:
        outcome: Outcome
        code: ErrorCode | None
        try:
            _check_json(arguments)
            reply = self._limited(await self._roster.server(server).call(tool, arguments))
            outcome, code = ("ok", None) if reply.error is None else ("failed", "tool_error")
        except OutcomeUnknown as error:
            advice = "The call may have taken effect, so it was not sent again."
            reply = Reply(error=f"Outcome unknown: {error} {advice}")
            outcome, code = "unknown", "no_answer"
        except RunwrightError as error:
            reply, outcome = Reply(error=str(error)), "refused"
            code = next(code for kind, code in REFUSALS.items() if isinstance(error, kind))
        return ToolResult(
            successful=outcome == "ok",
            data=reply.data,
            error=reply.error,
            error_code=code,
            outcome=outcome,
            content=reply.content,
            provider=server,
            tool=tool,
            payload_keys=sorted(map(str, arguments)) if isinstance(arguments, dict) else [],
            logs=[],
        )

    def _limited(self, reply: Reply) -> Reply:
        parts = [reply.data, reply.error, reply.content]
        try:
            size = len(pydantic_core.to_json(parts))
        except pydantic_core.PydanticSerializationError:
            # JSON can carry half a surrogate pair, as in a cut-off emoji. UTF-8 can't.
            data = json.dumps(parts, ensure_ascii=False).encode(errors="replace")
            reply, size = Reply(*json.loads(data)), len(data)
        if size <= self._settings.tool_result_limit:
            return reply
        return Reply(
            error=f"The tool ran, but its result of {size:,} bytes is over the limit of "
            f"{self._settings.tool_result_limit:,}. Ask it for less, or raise "
            "RUNWRIGHT_TOOL_RESULT_LIMIT."
        )

    async def _survey(
        self, name: str | None, *, fresh: bool = False
    ) -> tuple[list[Offer], list[ServerStatus]]:
        """List the tools of one server or of all, without letting a slow one hold up the rest."""
        servers = [self._roster.server(name)] if name else self._roster.servers()
        listings = {server: server.listing(fresh=fresh) for server in servers}
        while waiting := [server for server, task in listings.items() if not task.done()]:
            patience = None
            if not fresh and any(isinstance(_listed(task), Offer) for task in listings.values()):
                patience = max(
                    each.patience_left(self._settings.tool_list_wait) for each in waiting
                )
                if patience == 0:
                    break
            pending = [listings[server] for server in waiting]
            await asyncio.wait(pending, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        listed: dict[Server, Offer | RunwrightError | None] = {
            server: _listed(task) for server, task in listings.items()
        }
        offers = [offer for offer in listed.values() if isinstance(offer, Offer)]
        return offers, [server.status(result) for server, result in listed.items()]


def _listed(task: asyncio.Task[Offer | RunwrightError]) -> Offer | RunwrightError | None:
    return task.result() if task.done() and not task.cancelled() else None


def _check_json(arguments: JsonObject) -> None:
    if not isinstance(arguments, dict) or not all(isinstance(name, str) for name in arguments):
        raise InvalidInput('A tool\'s arguments must be an object, such as {"path": "a.txt"}.')
    try:
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidInput(f"A tool's arguments must be JSON: {error}.") from None


def _check_search(query: str, limit: int, detail: str) -> None:
    if len(query) > MAX_QUERY_LENGTH:
        raise LimitExceeded(f"A query has at most {MAX_QUERY_LENGTH:,} characters. Shorten it.")
    if limit < 1:
        raise InvalidInput("The limit must be 1 or more.")
    if detail not in get_args(Detail):
        raise InvalidInput(f"The detail must be one of {', '.join(get_args(Detail))}.")
