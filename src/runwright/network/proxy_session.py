"""Serves one connection to the proxy: its tunnel, if it asks for one, and then its requests."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import h11

from runwright import tracing
from runwright.errors import InvalidInput, RunwrightError
from runwright.network.certificates import Authority
from runwright.network.proxy_replies import ReplyWriter, error_reply
from runwright.network.requester import Requester
from runwright.sandbox.broker import Broker
from runwright.transport.bodies import chained
from runwright.transport.connection import ConnectionFailed, HttpConnection
from runwright.transport.messages import (
    SMALL_BODY,
    Origin,
    Request,
    RequestFailed,
    Upload,
    declared_length,
    end_to_end,
    header,
)
from runwright.work import WorkContext

TLS_HANDSHAKE = b"\x16"
ABSOLUTE_URL = re.compile(rb"(https?)://(?:[^/?#@]*@)?([^/?#]*)/?([^#]*)", re.IGNORECASE)
MOST_PROBLEMS = 3
# Many clients read no reply until they have sent their whole body.
DISCARD_SECONDS = 5
GAVE_UP = (
    "A client timed out while its {} to {} waited for approval. Give it no timeout, or use "
    "`fetch` from sandbox_py, whose timeout doesn't count that wait."
)
NOT_SENT_AGAIN = "A repeated {} to {} was taken for a retry, and got the first one's reply."
BETWEEN_CELLS = "Requests can begin only while a cell runs. Make the cell wait for its threads."
UNTRUSTED = (
    "A TLS handshake with the sandbox's proxy failed. A client must trust the authority in "
    "SSL_CERT_FILE, and speak HTTP/1.1."
)


@dataclass(frozen=True)
class PortCaller:
    """The execution that a port's requests belong to, and the problems to show in its stderr."""

    broker: Broker
    work: WorkContext
    problems: list[str] = field(default_factory=list)
    trace: str | None = field(default_factory=tracing.current)

    def note(self, problem: str) -> None:
        if problem not in self.problems and len(self.problems) < MOST_PROBLEMS:
            self.problems.append(problem)


class ProxySession:
    def __init__(
        self,
        connection: HttpConnection,
        authority: Authority,
        requester: Requester,
        caller: Callable[[], PortCaller | None],
    ) -> None:
        self._connection = connection
        self._authority = authority
        self._requester = requester
        self._caller = caller
        self._tunnel: Origin | None = None

    async def serve(self) -> None:
        connection = self._connection
        with contextlib.suppress(ConnectionFailed):
            try:
                while await self._serve_one():
                    pass
            except ConnectionFailed as error:
                if connection.http.their_state is not h11.ERROR:
                    raise
                message = f"Bad request: {error}."
                await connection.send(*error_reply(400, message, "refused", with_body=True))
            await connection.close()

    def turn_away(self, limit: int) -> None:
        """Refuses the connection at once, so that a flood of them holds no descriptors."""
        message = f"{limit} connections are open, which is the limit (--http-connections)."
        self._note(message)
        self._connection.write(*error_reply(503, message, "refused", with_body=True))
        self._connection.transport.close()

    async def _serve_one(self) -> bool:
        """Serves one request. Returns False if no other request can follow."""
        if not isinstance(head := await self._connection.receive(), h11.Request):
            return False
        try:
            if head.method == b"CONNECT":
                await self._open_tunnel(head)
                return True
            await self._forward(await self._read_request(head))
        except ConnectionFailed:
            raise
        except RunwrightError as error:
            await self._refuse(head, error)
        await self._discard_body()
        return self._connection.start_next_cycle()

    async def _open_tunnel(self, head: h11.Request) -> None:
        """Accepts a CONNECT to any host.

        Each request inside the tunnel is checked, since a client can read a refusal only there.
        """
        connection = self._connection
        origin = _origin("https", head.target)
        is_whole = isinstance(await connection.receive(), h11.EndOfMessage)
        if self._tunnel or not (is_whole and connection.is_quiet):
            raise InvalidInput("Send one CONNECT, and wait for its reply.")
        connection.transport.pause_reading()
        await connection.send(h11.Response(status_code=200, reason=b"OK", headers=[]))
        connection.restart()
        if await connection.peek() != TLS_HANDSHAKE:  # Node tunnels plain HTTP too.
            self._tunnel = Origin("http", origin.host, origin.port)
            connection.transport.resume_reading()
            return
        self._tunnel = origin
        context = await asyncio.to_thread(self._authority.server_context, origin.host)
        try:
            await connection.start_tls(context)
        except OSError:
            self._note(UNTRUSTED)
            connection.abort()

    async def _read_request(self, head: h11.Request) -> Request:
        headers = head.headers.raw_items()
        origin, target = self._destination(head.target, header(headers, b"host"))
        if b"websocket" in (header(headers, b"upgrade") or b"").lower():
            raise InvalidInput("The sandbox's proxy carries plain HTTP requests, not WebSockets.")
        length, connection = declared_length(headers), self._connection
        self._requester.limits.check_size(length)
        if connection.http.they_are_waiting_for_100_continue:
            await connection.send(h11.InformationalResponse(status_code=100, headers=[]))
        if length and not connection.is_closed:
            connection.acknowledge()
        start, pieces = bytearray(), connection.body()
        body: bytes | Upload
        async for piece in pieces:
            start += piece
            if len(start) > SMALL_BODY:
                whole = self._requester.limits.enforce(chained(bytes(start), pieces))
                body = Upload(length, whole, bytes(start))
                break
        else:
            body = bytes(start)
        return Request(head.method.decode(), origin, target, end_to_end(headers), body)

    def _destination(self, target: bytes, host: bytes | None) -> tuple[Origin, bytes]:
        if url := ABSOLUTE_URL.fullmatch(target):
            origin, target = _origin(url[1].decode().lower(), url[2]), b"/" + url[3]
        elif self._tunnel and target.startswith(b"/"):
            origin = self._tunnel
        else:
            raise InvalidInput("This is the sandbox's proxy. Ask it for an http(s):// URL.")
        is_named = not host or _origin(origin.scheme, host).host == origin.host
        if not is_named or self._tunnel not in (None, origin):
            raise InvalidInput(f"A request to {origin.authority} may name no other host.")
        return origin, target

    async def _forward(self, request: Request) -> None:
        if (caller := self._caller()) is None:
            raise RequestFailed(BETWEEN_CELLS, "refused", "unavailable")
        connection, task = self._connection, asyncio.current_task()
        assert task is not None
        writer, named = ReplyWriter(connection), (request.method, request.origin.authority)
        with tracing.under(caller.trace), caller.work.entered(), WorkContext().entered() as work:

            def hung_up() -> None:
                """Stops a read. A write goes on, since the client may retry it."""
                if work.is_waiting:
                    caller.note(GAVE_UP.format(*named))
                writer.hang_up()
                if request.is_read:
                    is_waiting = work.is_waiting
                    work.end()
                    if not (is_waiting or writer.has_reply):
                        task.cancel()

            if connection.is_closed:
                return
            connection.on_close = hung_up
            try:
                with writer.keeping_alive(request, caller.work):
                    received = await self._requester.request(caller.broker, request, writer)
            finally:
                connection.on_close = None
        if received.is_for_retry:
            caller.note(NOT_SENT_AGAIN.format(*named))
        await writer.finish(request, received)

    async def _refuse(self, head: h11.Request, error: RunwrightError) -> None:
        connection = self._connection
        if connection.is_closed:
            return
        self._note(str(error))
        if connection.http.our_state is not h11.SEND_RESPONSE:
            connection.abort()  # So the client sees that the body is incomplete.
            return
        status, outcome = 403, "refused"
        if isinstance(error, RequestFailed):
            outcome = error.outcome
            status = 403 if error.code in ("invalid_input", "denied") else 502
            status = 424 if error.may_have_acted else status  # Clients retry a 502.
        await connection.send(*error_reply(status, str(error), outcome, head.method != b"HEAD"))

    async def _discard_body(self) -> None:
        if self._connection.http.their_state is h11.SEND_BODY:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DISCARD_SECONDS):
                    async for _ in self._connection.body():
                        pass

    def _note(self, problem: str) -> None:
        if caller := self._caller():
            caller.note(problem)


def _origin(scheme: str, authority: bytes) -> Origin:
    try:
        return Origin.parse(scheme, authority.decode("latin-1"))
    except InvalidInput as error:
        raise InvalidInput(f"Bad request: {error}.") from None
