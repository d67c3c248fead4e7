"""Users' accounts with Composio, which keeps their OAuth tokens and knows who is connected."""

import asyncio
import time
from dataclasses import dataclass

from sqlalchemy import Connection, delete, select

from runwright.errors import NotFound, Unavailable
from runwright.settings.tools import ToolSettings
from runwright.store.database import Database, upsert
from runwright.store.tables.tools import provider_accounts
from runwright.tools.composio.gateway import Gateway

TRUSTED_SECONDS = 30
"""How long an account's state is cached before Composio is asked again."""
POLL_SECONDS = 1
PENDING = ("INITIALIZING", "INITIATED")


@dataclass(frozen=True)
class SignIn:
    url: str
    """The page on which the user signs in."""
    account_id: str


class Accounts:
    def __init__(self, gateway: Gateway, settings: ToolSettings, db: Database) -> None:
        self.gateway = gateway
        self._settings = settings
        self._db = db
        self._known: dict[tuple[str, str], tuple[str | None, float]] = {}

    async def active(self, user: str, provider: str, *, fresh: bool = False) -> str | None:
        """Returns the active account for the user's calls: the bound one, or else the newest."""
        account_id, since = self._known.get((user, provider), (None, -float("inf")))
        if fresh or time.monotonic() - since > TRUSTED_SECONDS:
            accounts = await self.gateway.accounts(user, provider)
            active = [account.id for account in accounts if account.status == "ACTIVE"]
            bound = await self._db.read(_bound_account, user, provider)
            account_id = bound if bound in active else next(iter(active), None)
            self._known[user, provider] = (account_id, time.monotonic())
        return account_id

    async def start(
        self, user: str, provider: str, auth_config: str | None, redirect_uri: str | None
    ) -> SignIn:
        if not (auth_config := auth_config or await self.gateway.newest_auth_config(provider)):
            raise Unavailable(
                f"Your Composio project has no auth config for {provider}. "
                "Create one in Composio's dashboard, then try again."
            )
        account_id, url = await self.gateway.link(user, auth_config, redirect_uri)
        return SignIn(url, account_id)

    async def finish(self, user: str, provider: str, account_id: str) -> None:
        deadline = time.monotonic() + self._settings.sign_in_timeout
        while True:
            own = {account.id: account for account in await self.gateway.accounts(user, provider)}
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
        self._known.pop((user, provider), None)

    async def remove(self, user: str, provider: str) -> bool:
        accounts = await self.gateway.accounts(user, provider)
        try:
            for account in accounts:
                await self.gateway.delete(account.id)
        finally:
            self._known.pop((user, provider), None)
        await self._db.write(_bind, user, provider, None)
        return bool(accounts)


def _bound_account(connection: Connection, user: str, provider: str) -> str | None:
    query = select(provider_accounts.c.account_id).filter_by(owner=user, provider=provider)
    account_id: str | None = connection.scalar(query)
    return account_id


def _bind(connection: Connection, user: str, provider: str, account_id: str | None) -> None:
    if account_id is None:
        connection.execute(delete(provider_accounts).filter_by(owner=user, provider=provider))
        return
    connection.execute(
        upsert(connection, provider_accounts)
        .values(owner=user, provider=provider, account_id=account_id)
        .on_conflict_do_update(
            index_elements=["owner", "provider"], set_={"account_id": account_id}
        )
    )
