"""One user's tools. Every door and all guest code go through here."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, get_args

from runwright.errors import InvalidInput, LimitExceeded, RunwrightError
from runwright.settings import Settings
from runwright.tools.calls import CallRequest, Consent, check_json, refuse, send
from runwright.tools.gate import Gate, Ruling, RunStep
from runwright.tools.journal import Fence, Journal, RunJournal, Send, read_entries
from runwright.tools.policy import Confirmation
from runwright.tools.replay import Replay
from runwright.tools.results import CallRecord, Detail, SearchResult, ServerStatus, ToolResult
from runwright.tools.server import Server, ToolList
from runwright.tools.source import SAVED, JsonObject, Tool
from runwright.tools.user_servers import UserServers

if TYPE_CHECKING:
    from runwright.tools.approvals.asker import Asker
    from runwright.tools.search.embedder import Embedder
    from runwright.tools.search.index import ToolSearch

MAX_QUERY_LENGTH = 10_000
INSTRUCTIONS_OF_ONE = 8000
INSTRUCTIONS_OF_EACH = 500


class Toolbox:
    def __init__(
        self,
        settings: Settings,
        servers: UserServers,
        journal: Journal,
        embedder: Callable[[], Embedder | None],
        asker: Callable[[], Asker],
    ) -> None:
        self._gate = Gate(journal, asker)
        self._asker = asker
        self._settings = settings
        self._servers = servers
        self._journal = journal
        self._embedder = embedder

    async def call(
        self,
        server: str,
        tool: str,
        arguments: JsonObject,
        step: RunStep | None = None,
        *,
        typed_by_person: bool = False,
    ) -> ToolResult:
        """Call a tool, at most once. Every failure is a result, whose `outcome` says which kind.

        A call that the person typed out in full needs no approval. The calls in a saved tool do.
        """
        if step and self.is_saved(server):
            step = None  # A replay runs its code again, and the journal answers the calls in that.
        consent = Consent(approved_by=self._journal.user, via="typed") if typed_by_person else None
        call = CallRequest(server, tool, arguments)
        return await self._gate.admit(call, self._judge, step, consent)

    async def only_reads(self, server: str, tool: str) -> bool:
        """Whether a call of the tool changes nothing. Raises if the tool is not offered."""
        found = self._servers.server(server)
        if (listed := (await found.tool_list()).find(tool)) is None:
            raise found.not_offered(tool)
        if listed.read_only or found.marks_reads:
            return listed.read_only
        return await self._asker().only_reads(found.name, listed.name)

    def is_saved(self, server: str) -> bool:
        """Whether that name means the user's saved tools, and no server of their own."""
        with contextlib.suppress(RunwrightError):
            return server == SAVED and self._servers.server(SAVED) is self._servers.saved
        return False

    async def check_saved(self, name: str) -> None:
        """Raises unless policy offers that saved tool."""
        if (await self._servers.saved.tool_list()).find(name) is None:
            raise self._servers.saved.not_offered(name)

    def server_name(self, name: str) -> str:
        """From its name or its module's. Raises if the user has no such server."""
        return self._servers.server(name).name

    async def pass_gate(
        self, call: CallRequest, send: Send, step: RunStep | None = None
    ) -> ToolResult:
        """For an effect that is no tool's, such as an HTTP request: approval, journal and `send`.

        The caller has applied its own policy. A person sees the arguments, and can't edit them.
        """
        as_tool = Tool(call.tool, "", {}, read_only=call.read_only)
        ruling = Ruling(call, send, self._servers.policy.confirmation(call.server, as_tool))

        async def judge(_call: CallRequest) -> Ruling:
            return ruling

        return await self._gate.admit(call, judge, step)

    async def open_journal(
        self, run_ids: Sequence[str], *, shorten: Callable[[Any], Any], fence: Fence | None = None
    ) -> RunJournal:
        """The journal of the last of `run_ids`, which continues the others.

        `shorten` makes arguments and errors small enough to keep. `fence` runs in the transaction
        of each entry, and raises to keep the call from going out.
        """
        db = self._journal.db
        entries = await db.retrying(db.read)(read_entries, self._journal.user, run_ids)
        return RunJournal(self._journal, run_ids[-1], entries, fence, shorten)

    def for_step(self, journal: RunJournal, step: str) -> StepTools:
        return StepTools(self, RunStep(journal, step))

    @contextlib.asynccontextmanager
    async def replaying(self, journal: RunJournal, step: str) -> AsyncIterator[StepTools]:
        """The tools of a step whose code may be run again. Its approvals outlive this process.

        Raises `Diverged` at the end, unless the code has made all the writes that it made before.
        """
        asked = await self._asker().open_in_step(journal.run_id, step)
        replay = Replay(journal.entries_of(step), asked, self._settings.replay_wait)
        yield StepTools(self, RunStep(journal, step, replay))
        await self._asker().withdraw_step(journal.run_id, step)
        replay.check()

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
        tool_lists, statuses = await self._list_servers(server)
        if query:
            found = await self._search.best(tool_lists, query, limit)
            about = [each for each, _ in found if detail != "names"]
            return SearchResult(
                tools=[each.describe(tool, detail) for each, tool in found],
                servers=[status for status in statuses if status.state != "ready"],
                instructions=_instructions(about, INSTRUCTIONS_OF_EACH),
            )
        if not (server and tool_lists):
            return SearchResult(tools=[], servers=statuses)
        (named,), (status,) = tool_lists, statuses
        extras = [named.describe(tool, "summary").signature for tool in named.extras]
        return SearchResult(
            tools=[named.describe(tool, detail) for tool in named.tools[:limit]],
            servers=[status.model_copy(update={"extras": extras or None})],
            instructions=_instructions(tool_lists, INSTRUCTIONS_OF_ONE),
        )

    async def list_tools(
        self, server: str | None = None, *, detail: Detail = "summary", fresh: bool = False
    ) -> SearchResult:
        """Every tool on offer, and every server's state."""
        tool_lists, statuses = await self._list_servers(server, fresh=fresh)
        tools = [
            tool_list.describe(tool, detail) for tool_list in tool_lists for tool in tool_list.tools
        ]
        return SearchResult(tools=tools, servers=statuses)

    async def servers(self, *, fresh: bool = False) -> list[ServerStatus]:
        """Each server's state. `fresh` trusts no stored list, and waits for each server in full."""
        _, statuses = await self._list_servers(None, fresh=fresh)
        return statuses

    async def servers_within(self, seconds: float) -> list[ServerStatus]:
        """Each server's state by then, also if none is ready."""
        listings = {each: each.listing(fresh=False) for each in await self._servers.servers()}
        if listings:
            await asyncio.wait(listings.values(), timeout=seconds)
        return [server.status(_listed(task)) for server, task in listings.items()]

    async def unasked_writes(self) -> list[str]:
        """The names of the tools that may write, and whose calls wait for nobody."""
        tool_lists, _ = await self._list_servers(None)
        return [
            f"{each.server}.{tool.name}"
            for each in tool_lists
            if not self.is_saved(each.server)  # It is the calls in those that write.
            for tool in each.tools
            if not (tool.read_only or self._servers.server(each.server).confirmation(tool))
        ]

    async def calls(self, limit: int = 100, before: datetime | None = None) -> list[CallRecord]:
        """The record of calls, newest first."""
        return await self._journal.latest(limit, before)

    async def module_names(self) -> list[str]:
        """The modules under `sandbox_py.servers`. No MCP server is started for this."""
        servers = await self._servers.servers()
        providers = [server for server in servers if server.source.kind == "composio"]
        listed = await asyncio.gather(*(asyncio.shield(p.listing(fresh=False)) for p in providers))
        connected = {tool_list.server for tool_list in listed if isinstance(tool_list, ToolList)}
        return [each.module for each in servers if each not in providers or each.name in connected]

    async def module_source(self, module: str) -> str:
        return (await self._servers.server(module, as_module=True).tool_list()).module_source

    async def modules(self) -> dict[str, str]:
        """The source of each, by name, for the servers that can be reached."""
        tool_lists, _ = await self._list_servers(None)
        return {tool_list.module: tool_list.module_source for tool_list in tool_lists}

    async def aclose(self) -> None:
        if "_search" in vars(self):
            await self._search.aclose()
        await self._servers.aclose()
        await self._journal.aclose()

    @cached_property
    def _search(self) -> ToolSearch:
        from runwright.tools.search.index import ToolSearch

        return ToolSearch(self._embedder())

    async def _judge(self, call: CallRequest) -> Ruling:
        try:
            check_json(call.arguments)
            server = self._servers.server(call.server)
            tool, arguments = await server.permit(call.tool, call.arguments)
        except RunwrightError as error:
            call = replace(call, is_permitted=False)
            return Ruling(call, partial(refuse, call, error))
        # A saved tool's writes are entered one by one, as it makes them.
        read_only = tool.read_only or server.source.kind == SAVED
        is_unmarked = not (read_only or server.marks_reads)
        if is_unmarked and await self._asker().only_reads(server.name, tool.name):
            read_only = True
        call = replace(call, is_permitted=True, read_only=read_only)
        confirmation = server.confirmation(replace(tool, read_only=read_only))
        deliver = partial(server.source.call, tool, arguments)
        return Ruling(
            call,
            partial(send, call, deliver, self._settings.tool_result_limit),
            confirmation,
            CallRequest(server.name, tool.name, arguments),
            tool.input_schema,
            may_only_read=is_unmarked and confirmation == Confirmation.AS_WRITE,
        )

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
        listed: dict[Server, ToolList | RunwrightError | None] = {
            server: _listed(task) for server, task in listings.items()
        }
        tool_lists = [tool_list for tool_list in listed.values() if isinstance(tool_list, ToolList)]
        return tool_lists, [server.status(result) for server, result in listed.items()]


@dataclass(frozen=True)
class StepTools:
    """The tools that the code of a run's step gets."""

    toolbox: Toolbox
    step: RunStep

    async def call(self, server: str, tool: str, arguments: JsonObject) -> ToolResult:
        return await self.toolbox.call(server, tool, arguments, self.step)

    async def pass_gate(self, call: CallRequest, send: Send) -> ToolResult:
        return await self.toolbox.pass_gate(call, send, self.step)

    def has_answer(self, call: CallRequest) -> bool:
        """Whether an earlier attempt made this call, so that it won't be made again."""
        return self.step.replay is not None and self.step.replay.has_answer(call)

    async def module_names(self) -> list[str]:
        return await self.toolbox.module_names()

    async def module_source(self, module: str) -> str:
        return await self.toolbox.module_source(module)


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
