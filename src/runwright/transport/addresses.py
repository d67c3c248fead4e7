"""Decides which of a host's addresses a request may go to."""

import asyncio
import ipaddress
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from runwright.errors import InvalidInput, Unavailable
from runwright.settings.hosts import Address, HostPattern, as_address, join_host

Resolver = Callable[[str], Awaitable[list[str]]]

GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
NAT64 = ipaddress.ip_network("64:ff9b::/96")
# Clouds serve their machines' credentials here, though `ipaddress` may call them global.
CLOUD_SERVICES = [ipaddress.ip_network("192.0.0.0/24"), ipaddress.ip_network("168.63.129.16/32")]


class UnknownName(Unavailable):
    """A host name has no address."""


def is_public(address: Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        if address in NAT64:
            return is_public(ipaddress.IPv4Address(address.packed[-4:]))
        if carried := address.sixtofour:
            return is_public(carried)
        return address in GLOBAL_UNICAST and address.is_global and not address.teredo
    is_cloud_service = any(address in network for network in CLOUD_SERVICES)
    return address.is_global and not address.is_multicast and not is_cloud_service


async def resolve(name: str) -> list[str]:
    loop = asyncio.get_running_loop()
    return [str(each[4][0]) for each in await loop.getaddrinfo(name, 0, type=socket.SOCK_STREAM)]


@dataclass(frozen=True)
class AddressRule:
    listed: Sequence[HostPattern]
    """The allowed hosts. A private address is permitted only if it is listed itself."""
    own_host: str
    own_port: int
    allows_private: bool = False
    resolver: Resolver = resolve

    async def addresses(self, host: str, port: int) -> list[Address]:
        """Resolves a host, and returns its permitted addresses. Raises if there is none.

        Connect to one of these and not to the name, since a second look-up could give another
        address.
        """
        literal = as_address(host)
        found = [literal] if literal else await self._look_up(host)
        others = [each for each in found if not self._is_own_server(each, port)]
        if not others:
            raise InvalidInput(
                f"{join_host(host, port)} is runwright's own server, which code can never reach."
            )
        if permitted := [each for each in others if self._permits(each, port)]:
            return permitted
        private = min(others, key=lambda each: each.version)
        subject = f"{host} is" if literal else f"{host} resolves to {private}, which is"
        raise InvalidInput(
            f"{subject} a private address. The operator can allow it with "
            f"--allow-host {join_host(str(private), port)}."
        )

    def lists(self, address: Address, port: int) -> bool:
        return any(each.host == str(address) and each.port in (None, port) for each in self.listed)

    async def _look_up(self, name: str) -> list[Address]:
        try:
            found = await self.resolver(name)
        except (OSError, UnicodeError):
            found = []
        if not found:
            raise UnknownName(f"{name} has no address. Check its spelling, and the server's DNS.")
        return list(dict.fromkeys(map(ipaddress.ip_address, found)))

    def _permits(self, address: Address, port: int) -> bool:
        return self.lists(address, port) or self.allows_private or is_public(address)

    def _is_own_server(self, address: Address, port: int) -> bool:
        """Recognises this server's address. On other routes it refuses guests by a header."""
        address = getattr(address, "ipv4_mapped", None) or address
        is_here = address.is_loopback or address.is_unspecified or str(address) == self.own_host
        return is_here and port == self.own_port
