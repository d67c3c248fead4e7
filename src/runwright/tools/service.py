"""The tools service. Every cell asks it for a toolbox, so all else is imported on first use."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING

from runwright.settings import Settings
from runwright.store.database import Database
from runwright.tools.journal import Journal
from runwright.tools.toolbox import Toolbox
from runwright.tools.user_servers import UserServers

if TYPE_CHECKING:
    from runwright.tools.composio.providers import Providers
    from runwright.tools.search.embedder import Embedder
    from runwright.tools.upstream.config.file import ConfigFile


class Tools:
    def __init__(self, settings: Settings, db: Database) -> None:
        self._settings = settings
        self._db = db
        self._toolboxes: dict[str, Toolbox] = {}

    def for_user(self, user: str) -> Toolbox:
        """Each user has connections of their own, made on first use."""
        if user not in self._toolboxes:
            settings = self._settings
            servers = UserServers(user, settings, lambda: self.config, lambda: self.providers)
            journal = Journal(self._db, user, timedelta(days=settings.tool_record_days))
            self._toolboxes[user] = Toolbox(settings, servers, journal, lambda: self.embedder)
        return self._toolboxes[user]

    async def login(
        self,
        user: str,
        server: str,
        *,
        scopes: Sequence[str] = (),
        open_url: Callable[[str], Awaitable[object]] | None = None,
    ) -> int:
        """Sign in to an MCP server in the browser. Gives the number of tools that it lists."""
        from runwright.tools.upstream.login import login

        return await login(self.config.entry(user, server), user, self._settings, scopes, open_url)

    async def logout(self, user: str, server: str) -> None:
        """Delete the user's tokens for an MCP server, and revoke them if it can."""
        from runwright.tools.upstream.login import logout

        await logout(self.config.entry(user, server), user, self._settings)

    @cached_property
    def config(self) -> ConfigFile:
        from runwright.tools.upstream.config.file import ConfigFile

        return ConfigFile(self._settings)

    @cached_property
    def providers(self) -> Providers:
        """Slack, Gmail and other Composio toolkits, and signing in to them."""
        from runwright.tools.composio.providers import Providers

        return Providers(self._settings, self._db)

    @cached_property
    def embedder(self) -> Embedder | None:
        from runwright.tools.search.embedder import choose_embedder

        return choose_embedder(self._settings)

    async def aclose(self) -> None:
        await asyncio.gather(*(toolbox.aclose() for toolbox in self._toolboxes.values()))
        if "providers" in vars(self):
            self.providers.close()
