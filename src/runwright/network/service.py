"""The network service, which offers guests `fetch` and the proxy."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ByteSize

from runwright.json_values import JsonObject
from runwright.network.requester import RequestConfig, Requester
from runwright.network.secrets import Secrets
from runwright.rights import Rights
from runwright.sandbox.broker import Broker
from runwright.settings.network import NetworkSettings
from runwright.transport.bodies import BodyLimits

if TYPE_CHECKING:
    from runwright.network.fetch import Fetcher
    from runwright.network.proxy import HttpProxy


class Network:
    def __init__(
        self,
        settings: NetworkSettings,
        rights: Rights,
        *,
        home: Path,
        own_address: tuple[str, int],
        max_body_seconds: float,
        fetch_limit: ByteSize,
    ) -> None:
        self._settings = settings
        self._fetch_limit = fetch_limit
        limits = BodyLimits(settings.http_size_limit, max_body_seconds)
        secrets = Secrets(home, settings.secret)
        self._config = RequestConfig(
            rights, secrets, limits, settings.http_timeout, home, own_address
        )
        self._requesters: dict[str, Requester] = {}

    @cached_property
    def proxy(self) -> HttpProxy:
        from runwright.network.proxy import HttpProxy

        return HttpProxy(self._settings, self._requester)

    @cached_property
    def _fetcher(self) -> Fetcher:
        from runwright.network.fetch import Fetcher

        return Fetcher(self._fetch_limit)

    async def fetch(self, broker: Broker, asked: JsonObject) -> JsonObject:
        return await self._fetcher.fetch(self._requester(broker.user), broker, asked)

    async def aclose(self) -> None:
        if "proxy" in vars(self):
            await self.proxy.aclose()
        for requester in self._requesters.values():
            requester.close()

    def _requester(self, user: str) -> Requester:
        """Returns a user's requester. Each has its own, so that users share no connection."""
        if user not in self._requesters:
            self._requesters[user] = Requester(self._config, user)
        return self._requesters[user]
