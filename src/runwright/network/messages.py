"""A request and its reply, whichever way they reach the host."""

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import Self

from runwright.settings.hosts import DEFAULT_PORTS, join_host, split_host

Headers = list[tuple[bytes, bytes]]
"""Names keep their letter case."""

SMALL_BODY = 1 << 20
"""Up to this size a body is held in memory, and can be kept for a replay."""
READS = ("GET", "HEAD")
# Many frameworks take these in the place of the method.
METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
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

    @property
    def is_read(self) -> bool:
        return self.method in READS and not any(
            name.lower() in METHOD_OVERRIDES for name, _ in self.headers
        )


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


def has_body(method: str, status: int) -> bool:
    return method != "HEAD" and status not in (204, 304)


def header(headers: Headers, name: bytes) -> bytes | None:
    values = [value for each, value in headers if each.lower() == name]
    return b", ".join(values) if values else None


def without(headers: Headers, names: Collection[bytes]) -> Headers:
    return [each for each in headers if each[0].lower() not in names]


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
