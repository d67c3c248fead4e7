"""One provider as a source of tools for one user."""

import asyncio
import inspect
import pkgutil
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic_core import to_jsonable_python

from runwright.errors import InvalidInput, RunwrightError
from runwright.gate.results import OutcomeUnknown, Reply, SignInRequired
from runwright.json_values import JsonObject
from runwright.tools.composio.gateway import Gateway, reply_of
from runwright.tools.composio.wrapper import wrappers_of
from runwright.tools.source import Tool

KIND = "composio"

FindAccount = Callable[[bool], Awaitable[str | None]]
"""Returns the id of the user's active account. True asks Composio, and skips the cache."""


class ProviderTools:
    """A provider's wrappers, and Composio's own tools under their slugs in lower case."""

    def __init__(self, provider: str, toolkit: list[Tool]) -> None:
        self._wrappers = {wrapper.build.__name__: wrapper for wrapper in wrappers_of(provider)}
        self._slugs: dict[str, str] = {}
        tools = []
        for wrapper in self._wrappers.values():
            tools += self._named(wrapper.tool(), wrapper.slug, {})
        for tool in toolkit:
            if tool.name not in self._slugs and tool.name.lower() not in self._slugs:
                lowered = replace(tool, name=tool.name.lower())
                tools += self._named(lowered, tool.name, tool.input_schema)
        self.tools = tuple(tools)

    def request(self, tool: Tool, arguments: JsonObject) -> tuple[str, JsonObject]:
        """Returns Composio's slug and payload for a call."""
        if wrapper := self._wrappers.get(tool.name):
            return wrapper.request(arguments)
        return self._slugs.get(tool.name, tool.name), dict(arguments)

    def _named(self, tool: Tool, slug: str, schema: JsonObject) -> list[Tool]:
        """Returns the tool and its alias, by which a program can send Composio's own payload."""
        self._slugs[slug] = self._slugs[tool.name] = slug
        return [replace(tool, name=slug, input_schema=schema, alias_of=tool.name), tool]


class ComposioSource:
    kind = KIND
    takes_any_slug = False

    def __init__(
        self, gateway: Gateway, find_account: FindAccount, user: str, provider: str, lists_all: bool
    ) -> None:
        self._gateway = gateway
        self._find_account = find_account
        self._user = user
        self._provider = provider
        self._lists_all = lists_all
        self._offered: ProviderTools | None = None

    async def tools(self, *, fresh: bool = False) -> tuple[Tool, ...]:
        await self._account(fresh=fresh)
        return (await self._listed()).tools

    async def prepare(self) -> tuple[Tool, ...]:
        try:
            return await self.tools()
        except SignInRequired:
            # The user may have connected a moment ago, in another process.
            return await self.tools(fresh=True)

    async def call(self, tool: Tool, arguments: JsonObject) -> Reply:
        slug, payload = (await self._listed()).request(tool, arguments)
        account_id = await self._account(fresh=False)
        try:
            return await self._gateway.execute(self._user, account_id, slug, payload)
        except OutcomeUnknown:
            raise
        except RunwrightError:
            await self._account(fresh=True)  # If the account is gone, that says what to do.
            raise

    async def aclose(self) -> None:
        pass

    async def _account(self, *, fresh: bool) -> str:
        if account_id := await self._find_account(fresh):
            return account_id
        raise SignInRequired(
            f"{self._provider} is not connected. Run `runwright connect {self._provider}` "
            f"as the user {self._user}."
        )

    async def _listed(self) -> ProviderTools:
        if self._offered is None:
            toolkit = await self._gateway.tools(self._provider) if self._lists_all else []
            self._offered = ProviderTools(self._provider, toolkit)
        return self._offered


class FakeSource:
    """A provider whose calls go to a user's test client, from MCP_FAKE_CLIENT_FACTORY."""

    kind = KIND
    takes_any_slug = True

    def __init__(self, client: Any, provider: str) -> None:
        self._client = client
        self._offered = ProviderTools(provider, [])

    async def tools(self, *, fresh: bool = False) -> tuple[Tool, ...]:
        return self._offered.tools

    async def prepare(self) -> tuple[Tool, ...]:
        return self._offered.tools

    async def call(self, tool: Tool, arguments: JsonObject) -> Reply:
        slug, payload = self._offered.request(tool, arguments)
        try:
            if inspect.iscoroutinefunction(getattr(self._client, "acall", None)):
                answer = await self._client.acall(slug, payload)
            else:
                answer = await asyncio.to_thread(self._client.call, slug, payload)
            return reply_of(to_jsonable_python(answer))
        except Exception as error:
            return Reply(error=f"The fake client failed with {type(error).__name__}: {error}")

    async def aclose(self) -> None:
        pass


def fake_clients(factory: str, user: str) -> dict[str, Any]:
    try:
        clients = pkgutil.resolve_name(factory)(user)
    except Exception as error:
        raise InvalidInput(
            f"MCP_FAKE_CLIENT_FACTORY={factory} failed with {type(error).__name__}: {error}. "
            "It must name a function of a user id, in a module that Python can import."
        ) from None
    if not isinstance(clients, Mapping):
        raise InvalidInput(f"MCP_FAKE_CLIENT_FACTORY={factory} must return {{provider: client}}.")
    return dict(clients)
