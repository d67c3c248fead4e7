"""The types of an HTTP request and its reply, for `fetch`, the proxy and OpenAPI entries."""

import asyncio
import base64
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol, Self

from runwright import http_reads
from runwright.errors import LimitExceeded, RunwrightError
from runwright.gate.results import Outcome
from runwright.json_values import JsonObject
from runwright.settings.hosts import DEFAULT_PORTS, join_host, split_host

Headers = list[tuple[bytes, bytes]]
"""Header names and values, in their original order and letter case."""

SMALL_BODY = 1 << 20
"""Up to this size a body is held in memory, and can be kept for a replay."""
PARTIAL = 206
# These headers describe one connection, so they are never passed on.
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
        """The host and port as in a URL, which leaves out the scheme's default port."""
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
    """The digest of a multipart body, which doesn't depend on its boundary."""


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
        return http_reads.is_read(self.method, self.origin.host, target, headers, body)

    @property
    def is_streamed(self) -> bool:
        """Whether its body goes out before all of it is known."""
        return isinstance(self.body, Upload) and self.body.sha256 is None


@dataclass(frozen=True)
class Response:
    """A reply whose body is still arriving."""

    status: int
    reason: bytes
    headers: Headers
    length: int | None
    """The length that the host declared. A HEAD or a 304 declares one, but has no body."""
    pieces: AsyncIterator[bytes]
    is_small: bool = False
    """Whether the body is read whole before it is passed on, so redaction may change its length."""


@dataclass(frozen=True)
class FinishedReply:
    """A reply that was read to its end, now or by an earlier attempt of the same run."""

    status: int
    reason: bytes
    headers: Headers
    length: int | None
    body: bytes | None
    """None if the body was streamed to the client and was too large to keep."""
    is_for_retry: bool = False
    """Whether this is the reply to an earlier, identical request whose client had given up."""

    def content_length(self, method: str) -> int | None:
        """Returns the Content-Length to give the client with the body that was kept."""
        return len(self.body or b"") if has_body(method, self.status) else self.length

    def to_json(self) -> JsonObject:
        """Returns all but the status, in the form that the journal stores and `fetch` returns."""
        return {
            "reason": self.reason.decode("latin-1"),
            "headers": [[name.decode(), value.decode("latin-1")] for name, value in self.headers],
            "length": self.length,
            "body": None if self.body is None else base64.b64encode(self.body).decode(),
        }


class RequestFailed(RunwrightError):
    """A request got no whole reply. `outcome` says whether it may have taken effect."""

    def __init__(self, message: str, outcome: Outcome, code: str | None) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.code = code

    @property
    def may_have_acted(self) -> bool:
        return self.outcome in ("ok", "unknown")


class Client(Protocol):
    """The receiver of one request's reply: a `fetch` call, or a connection to the proxy."""

    gone: asyncio.Future[None]
    """A future that is done once the client has given up."""
    has_reply: bool
    """Whether `take` has been called."""

    async def take(self, response: Response, abort: Callable[[], None]) -> bytes | None:
        """Reads a reply's body, and returns it if all of it was kept."""


def has_body(method: str, status: int) -> bool:
    return method != "HEAD" and status not in (204, 304)


def header(headers: Headers, name: bytes) -> bytes | None:
    """Returns the joined values of the header with this lower-case name, or None."""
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
    """Returns a body's length, if its headers state one. h11 must have checked the headers."""
    length = header(headers, b"content-length")
    return None if length is None or header(headers, b"transfer-encoding") else int(length)


def as_text(headers: Headers) -> dict[str, str]:
    """Returns headers as text by lower-case name, with the values of a repeated name joined."""
    joined: dict[str, str] = {}
    for name, value in headers:
        key, text = name.decode().lower(), value.decode("latin-1")
        joined[key] = f"{joined[key]}, {text}" if key in joined else text
    return joined


async def read_whole(pieces: AsyncIterator[bytes], limit: int, too_large: str) -> bytes:
    """Reads a body into memory. Past `limit` bytes, raises with the message `too_large`."""
    body = bytearray()
    async for piece in pieces:
        body += piece
        if len(body) > limit:
            raise LimitExceeded(too_large)
    return bytes(body)
