"""The user's other MCP servers, Slack and Gmail, and code that calls them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from runwright.api.base import UserApi, logging_notices

if TYPE_CHECKING:
    from datetime import datetime

    from runwright.gate.journal import CallRecord
    from runwright.gate.results import ToolResult
    from runwright.sandbox.results import PlanResult
    from runwright.tools.composio.providers import SignInLink
    from runwright.tools.results import Detail, ServerStatus, ToolInfo


class ToolsApi(UserApi):
    async def servers(self, *, fresh: bool = False) -> list[ServerStatus]:
        """List each server's state and number of tools. `fresh` starts each server to check."""
        return await self._app.tools.for_user(self._user).servers(fresh=fresh)

    async def search(
        self,
        query: str | None = None,
        *,
        server: str | None = None,
        limit: int = 10,
        detail: Detail = "summary",
    ) -> list[ToolInfo]:
        """Return the tools that best fit the query, or without one the first `limit` tools."""
        toolbox = self._app.tools.for_user(self._user)
        if not query or not query.strip():
            return (await toolbox.list_tools(server, detail=detail)).tools[:limit]
        return (await toolbox.search(query, server=server, limit=limit, detail=detail)).tools

    async def call(
        self, server: str, tool: str, arguments: dict[str, Any] | None = None
    ) -> ToolResult:
        """Call one tool. A failure is a result too: see its `successful`, `error` and `outcome`."""
        with logging_notices():
            return await self._app.tools.for_user(self._user).call(server, tool, arguments or {})

    async def run(self, code: str, *, timeout: float | None = None) -> PlanResult:
        """Run the body of an async function in a fresh sandbox, as `code_run` does."""
        broker = self._app.broker(self._user)
        with logging_notices():
            return await self._app.sandbox.run_plan(code, broker=broker, timeout=timeout)

    async def calls(self, limit: int = 100, before: datetime | None = None) -> list[CallRecord]:
        """The record of calls, newest first."""
        await self._app.approvals.close_orphans(self._user)
        return await self._app.tools.for_user(self._user).calls(limit, before)

    async def modules(self) -> dict[str, str]:
        """Return the source of each reachable server's module in `sandbox_py.servers`."""
        return await self._app.tools.for_user(self._user).modules()

    async def declarations(self, server: str | None = None) -> str:
        """Return a `.d.ts` file for `runwright/servers`, with one server or each reachable one."""
        text, _ = await self._app.tools.for_user(self._user).declarations(server)
        return text

    async def is_connected(self, provider: str) -> bool:
        """Whether the user has an active account with Slack, Gmail or another provider."""
        return await self._app.tools.providers.is_connected(self._user, provider)

    async def start_connecting(self, provider: str, redirect_uri: str | None = None) -> SignInLink:
        """Begin a sign-in to Slack, Gmail or another provider. Send the user to its `url`."""
        return await self._app.tools.providers.start(self._user, provider, redirect_uri)

    async def finish_connecting(self, provider: str, account_id: str) -> None:
        """Wait for a sign-in that `start_connecting` began, and use its account from now on."""
        await self._app.tools.providers.finish(self._user, provider, account_id)

    async def disconnect(self, provider: str) -> bool:
        """Delete the user's accounts with a provider. False if there were none."""
        return await self._app.tools.providers.disconnect(self._user, provider)
