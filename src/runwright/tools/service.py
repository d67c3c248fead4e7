"""The tools service. Every cell asks it for a toolbox, so its other parts load on first use."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING

from runwright.errors import RunwrightError
from runwright.gate.journal import Journal
from runwright.gate.redaction import Redactor
from runwright.gate.sends import Sends
from runwright.gate.stages import Gate
from runwright.rights import Rights
from runwright.settings.approvals import GateSettings
from runwright.store.database import Database
from runwright.tools.learned.results import LearnedResults
from runwright.tools.toolbox import Toolbox
from runwright.tools.user_servers import UserServers
from runwright.work import current_rights

if TYPE_CHECKING:
    from runwright.gate.approvals.records import Approval
    from runwright.gate.approvals.requests import ApprovalCallback, ApprovalRequests
    from runwright.store.presence import Presence
    from runwright.tools.composio.providers import Providers
    from runwright.tools.search.embedder import Embedder
    from runwright.tools.source import ToolSource
    from runwright.tools.upstream.config.file import ConfigFile, Reader


class Tools:
    def __init__(
        self,
        settings: GateSettings,
        rights: Rights,
        db: Database,
        presence: Presence,
        start_alerts: Callable[[], None],
        saved: Callable[[str], ToolSource],
        read_config: Reader,
        on_approval: ApprovalCallback | None = None,
    ) -> None:
        self.sends = Sends()
        self._read_config = read_config
        self._on_approval = on_approval
        self._presence = presence
        self._start_alerts = start_alerts
        self._saved = saved
        self._approvals: dict[str, ApprovalRequests] = {}
        self._settings = settings
        self._rights = rights
        self._db = db
        self._toolboxes: dict[str, Toolbox] = {}

    def for_user(self, user: str) -> Toolbox:
        """Returns the user's toolbox. Each user has separate connections, made on first use."""
        if user not in self._toolboxes:
            settings, approvals = self._settings, partial(self._approvals_of, user)
            sources = (lambda: self.config, lambda: self.providers, partial(self._saved, user))
            servers = UserServers(
                user, settings, self._rights, *sources, lambda *asked: approvals().reply_to(*asked)
            )
            keep = timedelta(days=settings.tool_record_days)
            journal = Journal(self._db, user, keep, Redactor(self._rights.pass_env))
            gate = Gate(self._rights, journal, self.sends, approvals)
            learned = LearnedResults(self._db, user)
            self._toolboxes[user] = Toolbox(settings, servers, gate, lambda: self.embedder, learned)
        return self._toolboxes[user]

    @property
    def may_ask(self) -> bool:
        """Whether any call could wait for a person here."""
        rights = current_rights(self._rights)
        if rights.confirm != "off" or rights.confirm_tools:
            return True
        try:
            return any(entry.access.confirm_tools for entry in self.config.entries().values())
        except RunwrightError:  # A broken config offers no tools that could wait.
            return False

    def is_asking(self, approval: Approval) -> bool:
        """Says whether the approval's call waits in this process."""
        return self._approvals_of(approval.user).is_waiting_for(approval.id)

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

        return ConfigFile(self._settings, self._read_config)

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
        for approvals in self._approvals.values():
            approvals.close()
        if "providers" in vars(self):
            self.providers.close()

    def _approvals_of(self, user: str) -> ApprovalRequests:
        if user not in self._approvals:
            from runwright.gate.approvals.requests import ApprovalRequests

            shared = (self._settings, self._db, self._presence, self._start_alerts)
            self._approvals[user] = ApprovalRequests(user, *shared, self._on_approval)
        return self._approvals[user]
