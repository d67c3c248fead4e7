"""Parses hosts into one canonical spelling, and the grants of `--allow-host` and `--secret`."""

import hashlib
import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from runwright.errors import InvalidInput

DEFAULT_PORTS = {"http": 80, "https": 443}
GUEST_HEADER = "Runwright-Guest"
"""Marks each request of guest code, so that runwright's servers can refuse it by any route."""
MAX_NAME_LENGTH = 253
PLACEHOLDER_PREFIX = "RUNWRIGHT_SECRET_"
NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
HOST_AND_PORT = re.compile(r"(?:\[([^\[\]]+)\]|([^:\[\]]+))(?::([0-9]{1,5}))?")
SECRET = re.compile(r"([A-Za-z_][A-Za-z0-9_]{0,199})@(\S+)(?:\s+(?i:for)((?:\s+\S+)+))?")

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


@lru_cache(1024)
def as_address(host: str) -> Address | None:
    """Parses an IP address. Returns None for a host name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def split_host(text: str) -> tuple[str, int | None]:
    """Splits `HOST[:PORT]`. The host is in lower-case ASCII, without brackets or a final dot."""
    parts = HOST_AND_PORT.fullmatch(text) if len(text) <= 2 * MAX_NAME_LENGTH else None
    host = (parts[1] or parts[2]).lower().removesuffix(".") if parts else ""
    port = int(parts[3]) if parts and parts[3] else None
    if not host.isascii():
        host = _in_ascii(host)
    address = None if "%" in host else as_address(host)
    is_name = parts and not parts[1] and len(host) <= MAX_NAME_LENGTH and NAME.fullmatch(host)
    if not (address or is_name) or not (port is None or 0 < port < 65536):
        raise InvalidInput("a host is written as api.example.com, 10.0.0.5:8080 or [::1]:8080")
    return str(address or host), port


def join_host(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


def _in_ascii(name: str) -> str:
    import idna

    try:
        return idna.encode(name, uts46=True).decode()
    except UnicodeError:
        return ""


@dataclass(frozen=True)
class HostPattern:
    host: str
    """A name, an address, `*.NAME` for its subdomains, or `*`."""
    port: int | None = None
    """None matches any port."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses a pattern or a URL with no path. Errors omit the text, which may be secret."""
        scheme, _, rest = text.strip().lower().rpartition("://")
        rest, _, path = rest.partition("/")
        if path or (scheme and scheme not in DEFAULT_PORTS):
            raise InvalidInput("a host is allowed whole, for HTTP and HTTPS: write HOST[:PORT]")
        if rest == "*" or rest.startswith("*:"):
            return cls("*", split_host(f"any{rest[1:]}")[1])
        wildcard = "*." if rest.startswith("*.") else ""
        rest = rest.removeprefix(wildcard)
        host, port = split_host(f"[{rest}]" if ":" in rest and as_address(rest) else rest)
        if wildcard and as_address(host):
            raise InvalidInput("*. goes before a name, as in *.example.com")
        return cls(wildcard + host, port or DEFAULT_PORTS.get(scheme))

    def matches(self, host: str, port: int | None) -> bool:
        if self.port not in (None, port):
            return False
        if self.host.startswith("*."):
            return host.endswith(self.host[1:]) and not as_address(host)
        return self.host in ("*", host)

    def matches_server(self, server: str) -> bool:
        """Matches a request's `server` in the journal, where a default port is left out."""
        host, port = split_host(server)
        ports = [port] if port else DEFAULT_PORTS.values()
        return any(self.matches(host, each) for each in ports)

    def overlaps(self, other: "HostPattern") -> bool:
        port = self.port or other.port
        fits = self.matches(other.host, port) or other.matches(self.host, port)
        return fits and other.port in (None, port)

    def shared_with(self, other: "HostPattern") -> "HostPattern | None":
        """Returns the pattern that both allow. `*` doesn't cover an IP address here."""
        port = self.port or other.port
        for wide, narrow in ((self, other), (other, self)):
            is_opened = wide.host == narrow.host or not as_address(narrow.host)
            if is_opened and wide.matches(narrow.host, port) and narrow.port in (None, port):
                return HostPattern(narrow.host, port)
        return None

    def __str__(self) -> str:
        return join_host(self.host, self.port)


def any_matches(patterns: Iterable[HostPattern], host: str, port: int) -> bool:
    return any(pattern.matches(host, port) for pattern in patterns)


@dataclass(frozen=True)
class SecretGrant:
    name: str
    """The environment variable that holds the secret."""
    pattern: HostPattern
    users: tuple[str, ...] = ()
    """The users who may send the secret. If empty, all may."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses `NAME@HOST [for USER...]`. Errors omit the text, which may be the secret."""
        if not (parts := SECRET.fullmatch(text.strip())):
            raise InvalidInput(
                "write NAME@HOST[:PORT], where NAME is the variable that holds the secret. "
                "To limit it, add users with no commas: 'API_KEY@api.example.com for ada grace'"
            )
        pattern = HostPattern.parse(parts[2])
        if pattern.host == "*":
            raise InvalidInput("a secret that may go to any host is not hidden: name its host")
        return cls(parts[1], pattern, tuple(sorted(set((parts[3] or "").lower().split()))))

    @property
    def placeholder(self) -> str:
        """The text that guest code sees in place of the secret. Knowing it gives no right.

        It is the same in every process, so it stays valid in restored variables and in replays. The
        digest only keeps one placeholder from being a prefix of another.
        """
        digest = hashlib.sha256(self.name.encode()).hexdigest()[:8]
        return f"{PLACEHOLDER_PREFIX}{self.name}_{digest}"

    def admits(self, user: str | None) -> bool:
        return not self.users or user in self.users

    def shared_with(self, other: "SecretGrant") -> "SecretGrant | None":
        """Returns the grant that both allow, if there is one."""
        pattern, listed = self.pattern.shared_with(other.pattern), {*self.users, *other.users}
        users = tuple(sorted(user for user in listed if self.admits(user) and other.admits(user)))
        is_shared = self.name == other.name and (users or not listed)
        return SecretGrant(self.name, pattern, users) if pattern and is_shared else None

    def __str__(self) -> str:
        users = f" for {' '.join(self.users)}" if self.users else ""
        return f"{self.name}@{self.pattern}{users}"
