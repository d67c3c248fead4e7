"""Sends requests to allowed hosts, directly or through the operator's proxy.

This is not built on httpcore, which reads nothing until it has sent a whole body. It would lose the
reply of a host that refuses an upload early, and the write's outcome would be unknown.
"""

import asyncio
import base64
import contextlib
import os
import socket
import ssl
import urllib.request
from asyncio.staggered import staggered_race
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from runwright.errors import InvalidInput, RunwrightError, Unavailable
from runwright.gate.results import OutcomeUnknown
from runwright.settings.hosts import DEFAULT_PORTS, GUEST_HEADER, join_host
from runwright.tls import verifying_context
from runwright.transport.addresses import AddressRule, UnknownName, resolve
from runwright.transport.bodies import PIECE_BYTES
from runwright.transport.connection import ConnectionFailed, HttpConnection
from runwright.transport.messages import (
    SMALL_BODY,
    Headers,
    Origin,
    Request,
    Response,
    Upload,
    declared_length,
    end_to_end,
)

CONNECT_SECONDS = 30
NEXT_ADDRESS_SECONDS = 0.25
IDLE_SECONDS = 30
# A host may be closing a connection that has been idle for longer, and a write can't be repeated.
IDLE_SECONDS_FOR_WRITES = 1
MOST_IDLE = 32
METHODS_WITH_BODY = ("POST", "PUT", "PATCH")


@dataclass(frozen=True)
class OperatorProxy:
    origin: Origin
    headers: Headers = field(repr=False)


@dataclass(eq=False)
class Route:
    """An open connection to one origin."""

    origin: Origin
    loopback_only: bool
    """Whether it was opened to carry a secret with no TLS."""
    connection: HttpConnection
    forwarder: OperatorProxy | None
    """The proxy at its other end, if that proxy takes plain requests with no tunnel."""
    writer: asyncio.Task[None] | None = None
    """The task that sends a large body while the reply is awaited."""


class _HungUp(OutcomeUnknown):
    """The host closed the connection, as it may do with one that was idle."""


class Upstream:
    """A pool of connections, each to an address that the rule has checked."""

    def __init__(self, rule: AddressRule, timeout: float) -> None:
        self._rule = rule
        self._timeout = timeout
        self._idle: dict[Route, asyncio.TimerHandle] = {}
        """The idle routes, oldest first, each with the timer that closes it."""

    @contextlib.asynccontextmanager
    async def send(
        self, request: Request, *, has_secret: bool, is_write: bool = False
    ) -> AsyncIterator[tuple[Response, Callable[[], None]]]:
        """Sends a request, and yields its reply with a function that aborts the reply.

        After any error but `OutcomeUnknown`, nothing was sent. `is_write` says that the request
        writes, even if it looks like a read.
        """
        loopback_only = has_secret and request.origin.scheme == "http"
        may_repeat = not is_write and request.is_read and not isinstance(request.body, Upload)
        route, head = await self._start(request, loopback_only, may_repeat)
        headers, connection = head.headers.raw_items(), route.connection
        length, body = declared_length(headers), connection.body()
        response = Response(head.status_code, head.reason, end_to_end(headers), length, body)
        try:
            yield response, connection.abort
            # A host may answer first, and still want the rest of an upload.
            if route.writer and head.status_code < 300:
                await asyncio.wait([route.writer])
        finally:
            await _stop_writing(route)
            self._put_back(route)

    def close(self) -> None:
        for route in list(self._idle):
            self._drop(route)

    async def _start(
        self, request: Request, loopback_only: bool, may_repeat: bool
    ) -> tuple[Route, h11.Response]:
        """Sends a request. Only a read is sent again if a reused connection turns out closed."""
        longest_idle = IDLE_SECONDS if may_repeat else IDLE_SECONDS_FOR_WRITES
        if route := self._take_idle(request.origin, loopback_only, longest_idle):
            try:
                return route, await _ask(route, request)
            except _HungUp:
                if not may_repeat:
                    raise
        route = await self._open(request.origin, loopback_only)
        return route, await _ask(route, request)

    def _take_idle(self, origin: Origin, loopback_only: bool, longest_idle: float) -> Route | None:
        earliest_expiry = asyncio.get_running_loop().time() + IDLE_SECONDS - longest_idle
        for route, expiry in reversed(self._idle.items()):
            fits = route.origin == origin and route.loopback_only == loopback_only
            if fits and expiry.when() > earliest_expiry and route.connection.is_quiet:
                self._idle.pop(route).cancel()
                return route
        return None

    def _put_back(self, route: Route) -> None:
        if not route.connection.start_next_cycle():
            route.connection.abort()
            return
        self._idle[route] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._drop, route)
        if len(self._idle) > MOST_IDLE:
            self._drop(next(iter(self._idle)))

    def _drop(self, route: Route) -> None:
        self._idle.pop(route).cancel()
        route.connection.abort()

    async def _open(self, origin: Origin, loopback_only: bool) -> Route:
        proxy = None if loopback_only else await asyncio.to_thread(_operator_proxy, origin)
        try:
            async with asyncio.timeout(min(CONNECT_SECONDS, self._timeout)):
                if proxy:
                    # A public name may have no address here, since the proxy resolves names.
                    with contextlib.suppress(UnknownName):
                        await self._rule.addresses(origin.host, origin.port)
                    addresses, port = await resolve(proxy.origin.host), proxy.origin.port
                else:
                    addresses, port = await self._addresses(origin, loopback_only), origin.port
                connection = await self._connect(addresses, port)
                await _secure(connection, origin, proxy)
        except (OSError, ConnectionFailed) as error:
            way = " through the server's proxy" if proxy else ""
            raise Unavailable(f"{origin.authority} can't be reached{way}: {_why(error)}.") from None
        return Route(origin, loopback_only, connection, proxy if origin.scheme == "http" else None)

    async def _addresses(self, origin: Origin, loopback_only: bool) -> list[str]:
        addresses = await self._rule.addresses(origin.host, origin.port)
        if loopback_only:
            listed = (each for each in addresses if self._rule.lists(each, origin.port))
            addresses = [each for each in listed if each.is_loopback]
        if not addresses:
            raise InvalidInput(
                f"A secret is sent only over TLS, or to a listed loopback address. "
                f"Use https:// for {origin.authority}."
            )
        return list(map(str, addresses))

    async def _connect(self, addresses: list[str], port: int) -> HttpConnection:
        """Connects to whichever address answers first, since IPv6 is often broken."""
        attempts = [partial(_open_socket, address, port) for address in addresses]
        winner, _, errors = await staggered_race(attempts, NEXT_ADDRESS_SECONDS)
        if winner is None:
            raise cast(Exception, errors[-1])
        protocol = partial(HttpConnection, h11.CLIENT, self._timeout)
        _, connection = await asyncio.get_running_loop().create_connection(protocol, sock=winner)
        return connection


class _Socket(socket.socket):
    """Drops what is written once the host has hung up.

    A host may refuse an upload and hang up at once. asyncio would close the socket at the next
    failed write, with that reply unread.
    """

    def send(self, data: Any, flags: int = 0, /) -> int:
        try:
            return super().send(data, flags)
        except (BrokenPipeError, ConnectionResetError):
            return len(data)

    def sendmsg(self, buffers: Iterable[Any], *rest: Any) -> int:
        buffers = list(buffers)
        try:
            return super().sendmsg(buffers, *rest)
        except (BrokenPipeError, ConnectionResetError):
            return sum(map(len, buffers))


async def _open_socket(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    opened = _Socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        opened.setblocking(False)
        await asyncio.get_running_loop().sock_connect(opened, (address, port))
    except BaseException:
        opened.close()
        raise
    return opened


async def _ask(route: Route, request: Request) -> h11.Response:
    """Writes a request, and returns the head of its reply. Raises `OutcomeUnknown`."""
    connection = route.connection
    try:
        head, body = _head(request, route.forwarder), request.body
        if isinstance(body, Upload) or len(body) > SMALL_BODY:
            await connection.send(head)
            route.writer = asyncio.create_task(_write(connection, body))
        else:
            await connection.send(head, *([h11.Data(body)] if body else []), h11.EndOfMessage())
        while isinstance(event := await connection.receive(), h11.InformationalResponse):
            pass
        if not isinstance(event, h11.Response):
            raise ConnectionFailed("the connection was closed early")
        return event
    except BaseException as error:
        kind = _HungUp if connection.is_closed else OutcomeUnknown
        connection.abort()
        failure = await _stop_writing(route)
        if not isinstance(error, RunwrightError):
            raise
        cause = str(failure or error).rstrip(".")
        raise kind(f"{request.origin.authority} gave no answer: {cause}.") from None


def _head(request: Request, forwarder: OperatorProxy | None) -> h11.Request:
    body, headers = request.body, [(b"Host", request.origin.authority.encode()), *request.headers]
    length = body.length if isinstance(body, Upload) else len(body)
    if length is None:
        headers.append((b"Transfer-Encoding", b"chunked"))
    elif length or request.method in METHODS_WITH_BODY:
        headers.append((b"Content-Length", b"%d" % length))
    headers += [(GUEST_HEADER.encode(), b"1"), *(forwarder.headers if forwarder else ())]
    target = str(request.origin).encode() + request.target if forwarder else request.target
    try:
        return h11.Request(method=request.method, target=target, headers=headers)
    except h11.LocalProtocolError:  # Its message would show the header, and so a secret.
        raise ConnectionFailed("the request is not valid HTTP") from None


async def _write(connection: HttpConnection, body: bytes | Upload) -> None:
    try:
        if isinstance(body, Upload):
            async for piece in body.pieces:
                await connection.send(h11.Data(piece))
        else:
            for start in range(0, len(body), PIECE_BYTES):
                await connection.send(h11.Data(body[start : start + PIECE_BYTES]))
        await connection.send(h11.EndOfMessage())
        await connection.flush()
    except Exception:
        if not connection.is_closed:  # A host may refuse an upload, and then hang up.
            connection.abort()
            raise


async def _stop_writing(route: Route) -> BaseException | None:
    """Ends the sending of a large body, and returns the error that it had met."""
    writer, route.writer = route.writer, None
    if writer is None:
        return None
    if writer.cancel():
        route.connection.abort()
        await asyncio.wait([writer])
    return None if writer.cancelled() else writer.exception()


async def _secure(connection: HttpConnection, origin: Origin, proxy: OperatorProxy | None) -> None:
    """Starts TLS with the proxy, the tunnel and TLS with the host, as far as each is needed."""
    try:
        if proxy and proxy.origin.scheme == "https":
            await _start_tls(connection, proxy.origin.host)
        if origin.scheme == "https":
            if proxy:
                await _tunnel(connection, origin, proxy)
            await _start_tls(connection, origin.host)
    except BaseException:
        connection.abort()
        raise


async def _tunnel(connection: HttpConnection, origin: Origin, proxy: OperatorProxy) -> None:
    target = join_host(origin.host, origin.port).encode()
    head = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *proxy.headers])
    await connection.send(head, h11.EndOfMessage())
    answer = await connection.receive()
    status = answer.status_code if isinstance(answer, h11.Response) else None
    # What came before the handshake is unverified, and must not be read as the host's reply.
    if status != 200 or not connection.is_quiet:
        raise ConnectionFailed(f"the proxy refused the tunnel (HTTP {status})")
    connection.restart()


async def _start_tls(connection: HttpConnection, host: str) -> None:
    connection.transport.pause_reading()
    context = await asyncio.to_thread(verifying_context)
    if not connection.is_quiet:
        raise ConnectionFailed("it doesn't speak TLS")
    await connection.start_tls(context, host)


def _operator_proxy(origin: Origin) -> OperatorProxy | None:
    """Returns the proxy that the server's variables name for an origin, if any."""
    proxies = urllib.request.getproxies()
    url = proxies.get(origin.scheme) or proxies.get("all")
    names = (origin.host, join_host(origin.host, origin.port))
    if not url or any(map(urllib.request.proxy_bypass, names)):
        return None
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or DEFAULT_PORTS[parts.scheme]
        if parts.scheme not in DEFAULT_PORTS or not parts.hostname:
            raise ValueError
    except (ValueError, KeyError):  # The URL may hold a password, so it is not repeated.
        raise Unavailable(
            f"The server's {origin.scheme.upper()}_PROXY or ALL_PROXY must be an http:// or "
            "https:// URL. SOCKS is not supported."
        ) from None
    login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    headers = [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login))]
    proxy = Origin(parts.scheme, parts.hostname, port)
    return OperatorProxy(proxy, headers if parts.username else [])


def _why(error: OSError | ConnectionFailed) -> str:
    """Words a failure to connect as a clause with no full stop."""
    match error:
        case ssl.SSLCertVerificationError():
            return (
                f"its certificate can't be verified ({error.verify_message.rstrip('.')}). "
                "The operator can trust another authority with SSL_CERT_FILE"
            )
        case ssl.SSLError():
            return f"TLS failed ({error.reason}). If it serves plain HTTP, use http://"
        case TimeoutError():
            return "it took too long to connect"
        case OSError(errno=int(number)) if number > 0:
            return os.strerror(number).lower()
    return str(error) or "the connection was closed early"
