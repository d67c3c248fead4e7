"""Lists the Composio providers, and signs users in to them."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from runwright.errors import NotFound, Unavailable
from runwright.gate.results import SignInRequired
from runwright.settings.tools import ToolSettings
from runwright.store.database import Database
from runwright.tools.composio.wrapper import SchemaCheck, wrapped_providers, wrappers_of
from runwright.tools.source import ToolSource

if TYPE_CHECKING:
    from runwright.tools.composio.accounts import Accounts, SignIn


class Providers:
    def __init__(self, settings: ToolSettings, db: Database) -> None:
        self._settings = settings
        self._db = db
        named = (text.partition("=") for text in settings.composio_toolkits)
        self._toolkits = {name.strip().lower(): config.strip() for name, _, config in named}
        self._known = list(dict.fromkeys([*wrapped_providers(), *self._toolkits]))
        self._fakes: dict[str, dict[str, Any]] = {}

    async def start(self, user: str, provider: str, redirect_uri: str | None = None) -> SignIn:
        """Begin a sign-in. After it, Composio sends the browser to `redirect_uri`."""
        provider = self._checked(provider)
        auth_config = self._toolkits.get(provider) or getattr(
            self._settings, f"composio_{provider}_auth_config_id", None
        )
        return await self._accounts.start(user, provider, auth_config, redirect_uri)

    async def finish(self, user: str, provider: str, account_id: str) -> None:
        """Wait until the account is active, and use it from now on. It must be this user's."""
        provider = self._checked(provider)
        await self._accounts.finish(user, provider, account_id)

    async def is_connected(self, user: str, provider: str) -> bool:
        provider = provider.strip().lower()
        if provider in self._fake_clients(user):
            return True
        if provider not in self._known or not self._settings.composio_api_key:
            return False
        return await self._accounts.active(user, provider, fresh=True) is not None

    async def disconnect(self, user: str, provider: str) -> bool:
        """Delete the user's accounts with this provider at Composio. False if there were none."""
        provider = self._checked(provider)
        return await self._accounts.remove(user, provider)

    async def compare_wrappers(self, provider: str) -> list[SchemaCheck]:
        """Checks a provider's wrappers against Composio's current schemas. No tool is run."""
        tools = await self._accounts.gateway.tools(provider)
        schemas = {tool.name: tool.input_schema for tool in tools}
        return [wrapper.compare(schemas) for wrapper in wrappers_of(provider)]

    def names(self, user: str) -> list[str]:
        """Names the providers that this user could be connected to."""
        real = self._known if self._settings.composio_api_key else []
        return list(dict.fromkeys([*real, *self._fake_clients(user)]))

    def source(self, user: str, provider: str) -> ToolSource:
        from runwright.tools.composio.source import ComposioSource, FakeSource

        if provider in (fakes := self._fake_clients(user)):
            return FakeSource(fakes[provider], provider)
        return ComposioSource(self._accounts, user, provider, whole=provider in self._toolkits)

    def explain_absence(self, name: str) -> None:
        """Raises `SignInRequired` if the name is a provider that lacks only the Composio key."""
        if name in self._known:
            raise SignInRequired(
                f"{name} is not connected. Set COMPOSIO_API_KEY, "
                f"then run `runwright connect {name}`."
            )

    def close(self) -> None:
        if "_accounts" in vars(self):
            self._accounts.gateway.close()

    @cached_property
    def _accounts(self) -> Accounts:
        if not (key := self._settings.composio_api_key):
            raise Unavailable("No Composio key. Set COMPOSIO_API_KEY to your project's API key.")
        from runwright.tools.composio.accounts import Accounts
        from runwright.tools.composio.gateway import Gateway

        gateway = Gateway(key.get_secret_value().strip(), self._settings)
        return Accounts(gateway, self._settings, self._db)

    def _checked(self, provider: str) -> str:
        if (name := provider.strip().lower()) not in self._known:
            raise NotFound(
                f"There is no provider {provider!r}. There are: {', '.join(self._known)}. "
                "Switch on another Composio toolkit with RUNWRIGHT_COMPOSIO_TOOLKITS."
            )
        return name

    def _fake_clients(self, user: str) -> dict[str, Any]:
        if (factory := self._settings.fake_client_factory) and user not in self._fakes:
            from runwright.tools.composio.source import fake_clients

            self._fakes[user] = fake_clients(factory, user)
        return self._fakes.get(user, {})
