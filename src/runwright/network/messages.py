"""A request and its reply, whichever way they reach the host."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

from runwright.errors import RunwrightError
from runwright.gate.results import Outcome
from runwright.network import reads
from runwright.settings.hosts import DEFAULT_PORTS, join_host, split_host

Headers = list[tuple[bytes, bytes]]
"""Names keep their letter case."""

SMALL_BODY = 1 << 20
"""Up to this size a body is held in memory, and can be kept for a replay."""
PARTIAL = 206
# They describe one connection, so each side of the host has its own.
HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate te trailer "
    b"transfer-encoding upgrade expect content-length host alt-svc".split()
)


@dataclass(frozen=True)
class Origin:
    scheme: str
    host: str
    port: int

    @classmethod
    def parse(cls, scheme: str, authority: str) -> Self:
        host, port = split_host(authority)
        return cls(scheme, host, port or DEFAULT_PORTS[scheme])

    @property
    def authority(self) -> str:
        """As in a URL, with no port if it is the scheme's own."""
        return join_host(self.host, None if self.port == DEFAULT_PORTS[self.scheme] else self.port)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


@dataclass(frozen=True)
class Upload:
    """A request's body that is too large for memory. It can be read once."""

    length: int | None
    pieces: AsyncIterator[bytes]
    start: bytes
    sha256: str | None = None
    parts_sha256: str | None = None
    """Of a multipart body, whatever its boundary is."""


@dataclass(frozen=True)
class Request:
    method: str
    origin: Origin
    target: bytes
    """The path and the query."""
    headers: Headers
    body: bytes | Upload = b""

    @property
    def url(self) -> str:
        return f"{self.origin}{self.target.decode('latin-1')}"

    @cached_property
    def is_read(self) -> bool:
        body = None if isinstance(self.body, Upload) else self.body
        target, headers = self.target.decode("latin-1"), as_text(self.headers)
        return reads.is_read(self.method, self.origin.host, target, headers, body)

    @property
    def is_streamed(self) -> bool:
        """Whether its body goes out before all of it is known."""
        return isinstance(self.body, Upload) and self.body.sha256 is None


@dataclass(frozen=True)
class Response:
    status: int
    reason: bytes
    headers: Headers
    length: int | None
    """What the host declared. For a HEAD or a 304, that is not the length of this body."""
    pieces: AsyncIterator[bytes]
    is_small: bool = False
    """Its body is short enough to wait for. Blanking may change the length of such a one."""


@dataclass(frozen=True)
class Received:
    """A reply that was read to its end, now or by an earlier attempt of the same run."""

    status: int
    reason: bytes
    headers: Headers
    length: int | None
    body: bytes | None
    """None if it was passed on as it came."""
    is_for_retry: bool = False
    """It answered an identical request, whose client had given up."""


class RequestFailed(RunwrightError):
    """A request that has no whole reply."""

    def __init__(self, message: str, outcome: Outcome, code: str | None) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.code = code

    @property
    def may_have_acted(self) -> bool:
        return self.outcome in ("ok", "unknown")


class Client(Protocol):
    """The code that waits for the reply to one request."""

    gone: asyncio.Future[None]
    """Is done once the client has given up."""
    has_reply: bool
    """Whether `take` has been called."""

    async def take(self, response: Response, break_off: Callable[[], None]) -> bytes | None:
        """Reads a reply's body, and returns it if all of it was kept."""


def has_body(method: str, status: int) -> bool:
    return method != "HEAD" and status not in (204, 304)


def header(headers: Headers, name: bytes) -> bytes | None:
    values = [value for each, value in headers if each.lower() == name]
    return b", ".join(values) if values else None


def without(headers: Headers, names: Collection[bytes]) -> Headers:
    return [each for each in headers if each[0].lower() not in names]


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    """Returns the items of a header that is a list, in lower case."""
    value = header(headers, name)
    return [each.strip() for each in value.lower().split(b",")] if value else []


def end_to_end(headers: Headers) -> Headers:
    """Drops the headers that describe one connection, with those that `Connection` names."""
    return without(headers, HOP_BY_HOP.union(tokens(headers, b"connection")))


def declared_length(headers: Headers) -> int | None:
    """Of headers that h11 has checked."""
    length = header(headers, b"content-length")
    return None if length is None or header(headers, b"transfer-encoding") else int(length)


def as_text(headers: Headers) -> dict[str, str]:
    """With names in lower case, and the values of a repeated one joined."""
    joined: dict[str, str] = {}
    for name, value in headers:
        key, text = name.decode().lower(), value.decode("latin-1")
        joined[key] = f"{joined[key]}, {text}" if key in joined else text
    return joined
