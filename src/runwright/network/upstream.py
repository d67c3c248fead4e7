"""One user's connections to allowed hosts, direct or through the operator's proxy."""

import asyncio
import base64
import contextlib
import os
import socket
import ssl
import urllib.request
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from runwright.errors import InvalidInput, RunwrightError, Unavailable
from runwright.gate.results import OutcomeUnknown
from runwright.network.addresses import AddressRule, UnknownName
from runwright.network.bodies import PIECE_BYTES
from runwright.network.connection import Connection, ConnectionFailed
from runwright.network.messages import (
    SMALL_BODY,
    Headers,
    Origin,
    Request,
    Response,
    Upload,
    declared_length,
    end_to_end,
)
from runwright.settings.hosts import DEFAULT_PORTS, GUEST_HEADER, join_host

CONNECT_SECONDS = 30
NEXT_ADDRESS_SECONDS = 0.25
IDLE_SECONDS = 30
# A host may be closing a connection that has been idle for longer, and a write can't be repeated.
IDLE_SECONDS_FOR_WRITES = 1
MOST_IDLE = 32
EXPECT_A_BODY = ("POST", "PUT", "PATCH")

Dialling = asyncio.Task[tuple[asyncio.Transport, Connection]]


@dataclass(frozen=True)
class OperatorProxy:
    origin: Origin
    headers: Headers = field(repr=False)


@dataclass(eq=False)
class Route:
    """An open connection, and where it leads."""

    key: tuple[Origin, bool]
    connection: Connection
    forwarder: OperatorProxy | None = None
    """A proxy that takes plain requests, with no tunnel."""
    expiry: asyncio.TimerHandle | None = None
    writer: asyncio.Task[None] | None = None
    """Sends a large body, while the reply is awaited."""


class Upstream:
    def __init__(self, rule: AddressRule, timeout: float) -> None:
        self._rule = rule
        self._timeout = timeout
        self._idle: list[Route] = []

    @contextlib.asynccontextmanager
    async def send(
        self, request: Request, *, has_secret: bool
    ) -> AsyncIterator[tuple[Response, Callable[[], None]]]:
        """Gives the reply, and a function that breaks it off.

        Unless the error is `OutcomeUnknown`, nothing was sent.
        """
        key = (request.origin, has_secret and request.origin.scheme == "http")
        may_repeat = request.is_read and not isinstance(request.body, Upload)
        route = self._take_idle(key, IDLE_SECONDS if may_repeat else IDLE_SECONDS_FOR_WRITES)
        head = None
        if route and may_repeat:
            try:
                head = await _ask(route, request)
            except OutcomeUnknown as error:
                if not isinstance(error, _HungUp):
                    raise
                route = None
        route = route or await self._open(key)
        head = head or await _ask(route, request)
        headers, connection = head.headers.raw_items(), route.connection
        described = (head.status_code, head.reason, end_to_end(headers))
        try:
            yield (
                Response(*described, declared_length(headers), connection.body()),
                connection.abort,
            )
            # A host may answer first, and still want the rest of an upload.
            if route.writer and head.status_code < 300:
                await asyncio.wait([route.writer])
        finally:
            await _stop_writing(route)
            self._put_back(route)

    def close(self) -> None:
        while self._idle:
            self._drop(self._idle[0])

    def _take_idle(self, key: tuple[Origin, bool], longest_idle: float) -> Route | None:
        earliest_expiry = asyncio.get_running_loop().time() + IDLE_SECONDS - longest_idle
        for route in reversed(self._idle):
            assert route.expiry
            is_fresh = route.expiry.when() > earliest_expiry
            if route.key == key and is_fresh and route.connection.is_quiet:
                route.expiry.cancel()
                self._idle.remove(route)
                return route
        return None

    def _put_back(self, route: Route) -> None:
        if not route.connection.start_next_cycle():
            route.connection.abort()
            return
        route.expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._drop, route)
        self._idle.append(route)
        if len(self._idle) > MOST_IDLE:
            self._drop(self._idle[0])

    def _drop(self, route: Route) -> None:
        assert route.expiry
        route.expiry.cancel()
        self._idle.remove(route)
        route.connection.abort()

    async def _open(self, key: tuple[Origin, bool]) -> Route:
        origin, must_stay_here = key
        proxy = None if must_stay_here else await asyncio.to_thread(_operator_proxy, origin)
        try:
            async with asyncio.timeout(min(CONNECT_SECONDS, self._timeout)):
                if proxy:
                    # Behind a proxy, public names may have no address here. It resolves them.
                    with contextlib.suppress(UnknownName):
                        await self._rule.addresses(origin.host, origin.port)
                    found = await asyncio.get_running_loop().getaddrinfo(
                        proxy.origin.host, None, type=socket.SOCK_STREAM
                    )
                    addresses = [str(address[0]) for *_, address in found]
                    connection = await self._dial(addresses, proxy.origin.port)
                else:
                    addresses = await self._addresses(origin, must_stay_here)
                    connection = await self._dial(addresses, origin.port)
                await _prepare(connection, origin, proxy)
        except (OSError, ConnectionFailed) as error:
            way = " through the server's proxy" if proxy else ""
            raise Unavailable(f"{origin.authority} can't be reached{way}: {_why(error)}.") from None
        return Route(key, connection, proxy if origin.scheme == "http" else None)

    async def _addresses(self, origin: Origin, must_stay_here: bool) -> list[str]:
        addresses = await self._rule.addresses(origin.host, origin.port)
        if must_stay_here:
            listed = (each for each in addresses if self._rule.lists(each, origin.port))
            addresses = [each for each in listed if each.is_loopback]
        if not addresses:
            raise InvalidInput(
                f"A secret is sent only over TLS, or to a listed loopback address. "
                f"Use https:// for {origin.authority}."
            )
        return list(map(str, addresses))

    async def _dial(self, addresses: list[str], port: int) -> Connection:
        """The first to answer. Each gets a short start on the next, as IPv6 is often broken."""
        protocol = partial(Connection, h11.CLIENT, self._timeout)
        untried, winner = addresses[::-1], None
        attempts: list[Dialling] = []
        running: set[Dialling] = set()
        try:
            while untried or running:
                if untried:
                    dialling = _connect(protocol, untried.pop(), port)
                    attempts.append(asyncio.create_task(dialling))
                    running.add(attempts[-1])
                timeout = NEXT_ADDRESS_SECONDS if untried else None
                done, running = await asyncio.wait(
                    running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED
                )
                if winner := next((each for each in done if not each.exception()), None):
                    break
            return (winner or attempts[-1]).result()[1]
        finally:
            for each in attempts:
                if each is not winner and not each.cancel() and not each.exception():
                    each.result()[0].abort()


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


async def _connect(
    protocol: Callable[[], Connection], address: str, port: int
) -> tuple[asyncio.Transport, Connection]:
    loop, family = asyncio.get_running_loop(), socket.AF_INET6 if ":" in address else socket.AF_INET
    opened = _Socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        opened.setblocking(False)
        await loop.sock_connect(opened, (address, port))
    except BaseException:
        opened.close()
        raise
    return await loop.create_connection(protocol, sock=opened)


class _HungUp(OutcomeUnknown):
    """The host closed the connection, as it may do with one that was idle."""


async def _ask(route: Route, request: Request) -> h11.Response:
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
    elif length or request.method in EXPECT_A_BODY:
        headers.append((b"Content-Length", b"%d" % length))
    headers += [(GUEST_HEADER.encode(), b"1"), *(forwarder.headers if forwarder else ())]
    target = str(request.origin).encode() + request.target if forwarder else request.target
    try:
        return h11.Request(method=request.method, target=target, headers=headers)
    except h11.LocalProtocolError:  # Its message would show the header, and so a secret.
        raise ConnectionFailed("the request is not valid HTTP") from None


async def _write(connection: Connection, body: bytes | Upload) -> None:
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


async def _prepare(connection: Connection, origin: Origin, proxy: OperatorProxy | None) -> None:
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


async def _tunnel(connection: Connection, origin: Origin, proxy: OperatorProxy) -> None:
    target = join_host(origin.host, origin.port).encode()
    head = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *proxy.headers])
    await connection.send(head, h11.EndOfMessage())
    answer = await connection.receive()
    status = answer.status_code if isinstance(answer, h11.Response) else None
    # What came before the handshake is unverified, and must not be read as the host's reply.
    if status != 200 or not connection.is_quiet:
        raise ConnectionFailed(f"the proxy refused the tunnel (HTTP {status})")
    connection.restart()


async def _start_tls(connection: Connection, host: str) -> None:
    connection.transport.pause_reading()
    trust = (os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))
    context = await asyncio.to_thread(_verifying_context, trust)
    if not connection.is_quiet:
        raise ConnectionFailed("it doesn't speak TLS")
    await connection.start_tls(context, host)


@cache
def _verifying_context(_trust: object) -> ssl.SSLContext:
    """Trusts what runwright's other HTTP clients do. Loading that takes a while."""
    import httpx2

    return httpx2.create_ssl_context()


def _operator_proxy(origin: Origin) -> OperatorProxy | None:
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
    return OperatorProxy(Origin(parts.scheme, parts.hostname, port), headers * bool(parts.username))


def _why(error: OSError | ConnectionFailed) -> str:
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
