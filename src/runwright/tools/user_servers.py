"""The servers that one user may use, kept in step with the config file."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from runwright.concurrency import TaskSet
from runwright.errors import DatabaseDown, NotFound, Unavailable
from runwright.names import python_names
from runwright.rights import TOOL_CONFIG, Rights
from runwright.settings.approvals import GateSettings
from runwright.tools.server import Server, suggestion
from runwright.tools.source import SAVED, AskPerson, ToolSource

if TYPE_CHECKING:
    from runwright.tools.composio.providers import Providers
    from runwright.tools.upstream.config.entry import ServerEntry
    from runwright.tools.upstream.config.file import ConfigFile

RETIRE_POLL_SECONDS = 0.1


class UserServers:
    def __init__(
        self,
        user: str,
        settings: GateSettings,
        rights: Rights,
        config: Callable[[], ConfigFile],
        providers: Callable[[], Providers],
        saved: Callable[[], ToolSource],
        ask: AskPerson,
    ) -> None:
        self._rights = rights
        self._user = user
        self._settings = settings
        self._config = config
        self._providers = providers
        self._saved = saved
        self._ask = ask
        self._entries: dict[str, ServerEntry] | None = None
        self._servers: dict[str, Server] = {}
        self._closing = TaskSet()
        self._closed = False

    @cached_property
    def saved(self) -> Server:
        return Server(SAVED, SAVED, self._saved(), self._rights)

    async def servers(self) -> list[Server]:
        """Lists the servers. `saved` is among them once it has a tool."""
        servers = list(self._current().values())
        with contextlib.suppress(DatabaseDown):
            if self.server(SAVED) is self.saved and (await self.saved.tool_list()).tools:
                servers.append(self.saved)
        return servers

    def server(self, name: str, *, as_module: bool = False) -> Server:
        """Finds a server by its name or its module's. Raises `NotFound` with advice otherwise."""
        servers = self._current()
        if not as_module and name in servers:
            return servers[name]
        for server in servers.values():
            if server.module == name:
                return server
        if name == SAVED:
            return self.saved
        self._providers().explain_absence(name)
        known = [server.module if as_module else server.name for server in servers.values()]
        choice = suggestion(name, known) or (f" There are: {', '.join(known)}." if known else "")
        raise NotFound(
            f"There is no server {name[:100]!r}.{choice} "
            "To add one, list it in the home's mcp.json, or name a file with --mcp-config."
        )

    def check_source(self, server: Server, rights: Rights) -> None:
        """Raises if the server comes from a config file or provider that the work wasn't given."""
        if rights is self._rights:
            return
        changed = set(self._rights.differs_from(rights))
        if server.name in (self._entries or {}):
            changed &= {"mcp_config"}
        elif server is self.saved:
            return
        else:
            lost_toolkits = {*self._rights.composio_toolkits} - {*rights.composio_toolkits}
            changed &= {*TOOL_CONFIG} - {"mcp_config"}
            changed |= {"composio_toolkits"} if server.name in lost_toolkits else set()
        if changed:
            setting = self._rights.describe(min(changed))
            raise NotFound(f"{server.name} comes with {setting}, which this work was not given.")

    async def aclose(self) -> None:
        self._closed = True
        await asyncio.gather(
            self._closing.wait(), *(each.aclose() for each in self._servers.values())
        )

    def _current(self) -> dict[str, Server]:
        if self._closed:
            raise Unavailable("runwright is shutting down.")
        # They also change with the home's secrets, one of which may be Composio's key.
        if (entries := self._config().entries()) is not self._entries:
            self._update(entries)
        return self._servers

    def _update(self, entries: dict[str, ServerEntry]) -> None:
        providers = self._providers().names(self._user)
        earlier, self._entries = self._entries or {}, entries
        mine = {name: entry for name, entry in entries.items() if entry.admits(self._user)}
        names = [*mine, *(name for name in providers if name not in mine)]
        retired, self._servers = self._servers, {}
        for name, module in python_names(names).items():
            unchanged = name in retired and retired[name].module == module
            if unchanged and earlier.get(name) == entries.get(name):
                self._servers[name] = retired.pop(name)
            else:
                self._servers[name] = self._build(name, module, mine.get(name))
        for server in retired.values():
            self._closing.start(self._retire(server))

    async def _retire(self, server: Server) -> None:
        """Closes a server whose entry or key has changed, once its calls have been answered."""
        while getattr(server.source, "is_busy", False) and not self._closed:
            await asyncio.sleep(RETIRE_POLL_SECONDS)
        await server.aclose()

    def _build(self, name: str, module: str, entry: ServerEntry | None) -> Server:
        settings = self._settings
        if entry is None:
            return Server(name, module, self._providers().source(self._user, name), self._rights)
        access = entry.access
        own = Rights(
            allow_tools=() if access.allow_tools is None else (tuple(access.allow_tools),),
            deny_tools=tuple(access.deny_tools),
            read_only_tools=tuple(access.read_only_tools),
            confirm_tools=tuple(access.confirm_tools),
        )
        if entry.address and entry.address.openapi:
            from runwright.tools.openapi.address import ApiAddress
            from runwright.tools.openapi.source import OpenApiSource

            address = ApiAddress(entry, entry.address, self._rights)
            api = OpenApiSource(address, settings, self._config().read_text)
            return Server(name, module, api, self._rights, own)
        from runwright.tools.upstream.source import McpSource

        # If no call ever waits, nobody looks for questions, so a server's question would hang.
        is_attended = settings.confirm != "off" or settings.confirm_tools or access.confirm_tools
        source = McpSource(entry, self._user, settings, self._ask if is_attended else None)
        return Server(name, module, source, self._rights, own)
