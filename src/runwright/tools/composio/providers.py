"""Lists the Composio providers, and signs users in to them."""

import asyncio
import time
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from sqlalchemy import Connection, delete, select

from runwright.errors import NotFound, Unavailable
from runwright.gate.results import SignInRequired
from runwright.settings.tools import ToolSettings
from runwright.store.database import Database, replacing_insert
from runwright.store.tables.tools import provider_accounts
from runwright.tools.composio.gateway import Gateway
from runwright.tools.composio.source import ComposioSource, FakeSource, fake_clients
from runwright.tools.composio.wrapper import SchemaCheck, wrapped_providers, wrappers_of
from runwright.tools.source import ToolSource

TRUSTED_SECONDS = 30
"""How long an account's state is cached before Composio is asked again."""
POLL_SECONDS = 1
PENDING = ("INITIALIZING", "INITIATED")


@dataclass(frozen=True)
class SignInLink:
    url: str
    """The page on which the user signs in."""
    account_id: str


class Providers:
    """Composio keeps the OAuth tokens. This stores only which account each user has chosen."""

    def __init__(self, settings: ToolSettings, db: Database) -> None:
        self._settings = settings
        self._db = db
        named = (text.partition("=") for text in settings.composio_toolkits)
        self._toolkits = {name.strip().lower(): config.strip() for name, _, config in named}
        self._known = list(dict.fromkeys([*wrapped_providers(), *self._toolkits]))
        self._fakes: dict[str, dict[str, Any]] = {}
        self._active: dict[tuple[str, str], tuple[str | None, float]] = {}

    async def start(self, user: str, provider: str, redirect_uri: str | None = None) -> SignInLink:
        """Begin a sign-in. After it, Composio sends the browser to `redirect_uri`."""
        provider = self._checked(provider)
        auth_config = self._toolkits.get(provider) or getattr(
            self._settings, f"composio_{provider}_auth_config_id", None
        )
        if not (auth_config := auth_config or await self._gateway.newest_auth_config(provider)):
            raise Unavailable(
                f"Your Composio project has no auth config for {provider}. "
                "Create one in Composio's dashboard, then try again."
            )
        account_id, url = await self._gateway.link(user, auth_config, redirect_uri)
        return SignInLink(url, account_id)

    async def finish(self, user: str, provider: str, account_id: str) -> None:
        """Wait until the account is active, and use it from now on. It must be this user's."""
        provider = self._checked(provider)
        deadline = time.monotonic() + self._settings.sign_in_timeout
        while True:
            own = {account.id: account for account in await self._gateway.accounts(user, provider)}
            if (account := own.get(account_id)) is None:
                raise NotFound(f"{user} has no {provider} account {account_id!r}. Sign in again.")
            if account.status == "ACTIVE":
                break
            if account.status not in PENDING or time.monotonic() > deadline:
                ending = "not finished in time" if account.status in PENDING else account.status
                raise Unavailable(
                    f"The sign-in to {provider} ended as {ending.lower()}"
                    f"{f' ({account.problem})' if account.problem else ''}. Sign in again."
                )
            await asyncio.sleep(POLL_SECONDS)
        await self._db.write(_bind, user, provider, account_id)
        self._active.pop((user, provider), None)

    async def is_connected(self, user: str, provider: str) -> bool:
        provider = provider.strip().lower()
        if provider in self._fake_clients(user):
            return True
        if provider not in self._known or not self.has_key:
            return False
        return await self._active_account(user, provider, fresh=True) is not None

    async def disconnect(self, user: str, provider: str) -> bool:
        """Delete the user's accounts with this provider at Composio. False if there were none."""
        provider = self._checked(provider)
        accounts = await self._gateway.accounts(user, provider)
        try:
            for account in accounts:
                await self._gateway.delete(account.id)
        finally:
            self._active.pop((user, provider), None)
        await self._db.write(_bind, user, provider, None)
        return bool(accounts)

    async def compare_wrappers(self, provider: str) -> list[SchemaCheck]:
        """Checks a provider's wrappers against Composio's current schemas. No tool is run."""
        tools = await self._gateway.tools(provider)
        schemas = {tool.name: tool.input_schema for tool in tools}
        return [wrapper.compare(schemas) for wrapper in wrappers_of(provider)]

    @property
    def has_key(self) -> bool:
        return bool(self._settings.with_secrets().composio_api_key)

    def names(self, user: str) -> list[str]:
        """Names the providers that this user could be connected to."""
        real = self._known if self.has_key else []
        return list(dict.fromkeys([*real, *self._fake_clients(user)]))

    def source(self, user: str, provider: str) -> ToolSource:
        if provider in (fakes := self._fake_clients(user)):
            return FakeSource(fakes[provider], provider)
        active = partial(self._active_account, user, provider)
        return ComposioSource(self._gateway, active, user, provider, provider in self._toolkits)

    def explain_absence(self, name: str) -> None:
        """Raises `SignInRequired` if the name is a provider that lacks only the Composio key."""
        if name in self._known:
            raise SignInRequired(
                f"{name} is not connected. Set COMPOSIO_API_KEY, "
                f"then run `runwright connect {name}`."
            )

    def close(self) -> None:
        if "_gateway" in vars(self):
            self._gateway.close()

    @cached_property
    def _gateway(self) -> Gateway:
        return Gateway(self._settings)

    async def _active_account(self, user: str, provider: str, fresh: bool) -> str | None:
        """Returns the active account for the user's calls: the bound one, or else the newest."""
        account_id, since = self._active.get((user, provider), (None, -float("inf")))
        if fresh or time.monotonic() - since > TRUSTED_SECONDS:
            accounts = await self._gateway.accounts(user, provider)
            active = [account.id for account in accounts if account.status == "ACTIVE"]
            bound = await self._db.read(_bound_account, user, provider)
            account_id = bound if bound in active else next(iter(active), None)
            self._active[user, provider] = (account_id, time.monotonic())
        return account_id

    def _checked(self, provider: str) -> str:
        if (name := provider.strip().lower()) not in self._known:
            raise NotFound(
                f"There is no provider {provider!r}. There are: {', '.join(self._known)}. "
                "Switch on another Composio toolkit with RUNWRIGHT_COMPOSIO_TOOLKITS."
            )
        return name

    def _fake_clients(self, user: str) -> dict[str, Any]:
        if (factory := self._settings.fake_client_factory) and user not in self._fakes:
            self._fakes[user] = fake_clients(factory, user)
        return self._fakes.get(user, {})


def _bound_account(connection: Connection, user: str, provider: str) -> str | None:
    query = select(provider_accounts.c.account_id).filter_by(owner=user, provider=provider)
    account_id: str | None = connection.scalar(query)
    return account_id


def _bind(connection: Connection, user: str, provider: str, account_id: str | None) -> None:
    if account_id is None:
        connection.execute(delete(provider_accounts).filter_by(owner=user, provider=provider))
    else:
        row = {"owner": user, "provider": provider, "account_id": account_id}
        connection.execute(replacing_insert(connection.dialect.name, provider_accounts), row)
