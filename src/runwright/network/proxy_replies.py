"""Writes the proxy's replies: the host's own, or an error that says why there is none."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Iterator

import h11

from runwright.network.retries import HANG_UP_SECONDS
from runwright.transport.connection import HttpConnection
from runwright.transport.messages import (
    SMALL_BODY,
    FinishedReply,
    Headers,
    Request,
    Response,
    Upload,
    header,
    read_whole,
)
from runwright.work import WorkContext

MOST_REASON_CHARACTERS = 500
KEEP_ALIVE_SECONDS = 1


class ReplyWriter:
    """Passes a host's reply on to a client of the proxy.

    The reply's end is held back until the journal has the outcome, so code acts only on what is
    recorded.
    """

    def __init__(self, connection: HttpConnection) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self.gone: asyncio.Future[None] = self._loop.create_future()
        self.has_reply = False
        self._abort: Callable[[], None] | None = None
        self._last: list[h11.Event] | None = None
        """What `finish` must still send of a streamed reply. None if no streaming has begun."""
        self._sent_at = 0.0

    def hang_up(self) -> None:
        """Notes that the client has closed its connection.

        Many close as soon as they have what they need, a moment before a streamed reply ends.
        Such a client hasn't given up, so the reply gets that moment.
        """
        left = self._sent_at + HANG_UP_SECONDS - self._loop.time()
        if self._last is not None and left > 0:
            self._loop.call_later(left, self._give_up)
        else:
            self._give_up()

    @contextlib.contextmanager
    def keeping_alive(self, request: Request, work: WorkContext) -> Iterator[None]:
        """Sends httpx `102 Processing` while a person is asked, or an upload is passed on.

        By default httpx gives up after 5 s of silence. Other clients may take 102 for the reply.
        """
        timer: asyncio.TimerHandle | None = None

        def beat() -> None:
            nonlocal timer
            if not (self._connection.is_closed or self.has_reply):
                timer = self._loop.call_later(KEEP_ALIVE_SECONDS, beat)
                if work.is_waiting or isinstance(request.body, Upload):
                    self._connection.write(h11.InformationalResponse(status_code=102, headers=[]))

        if (header(request.headers, b"user-agent") or b"").startswith(b"python-httpx"):
            timer = self._loop.call_later(KEEP_ALIVE_SECONDS, beat)
        try:
            yield
        finally:
            if timer:
                timer.cancel()

    async def take(self, response: Response, abort: Callable[[], None]) -> bytes | None:
        self.has_reply = True
        if response.is_small:
            return b"".join([piece async for piece in response.pieces])
        if self.gone.done():
            too_large = "Its client had given up, and it was too large to keep."
            return await read_whole(response.pieces, SMALL_BODY, too_large)  # A retry may want it.
        self._abort = abort
        try:
            return await self._stream(response)
        finally:
            self._abort = None  # The host's connection may now carry another request.

    async def finish(self, request: Request, received: FinishedReply) -> None:
        """Sends what is left of the reply, which is all of it unless it was streamed."""
        events = self._last
        if events is None:
            length = received.content_length(request.method)
            events = [_head(received.status, received.reason, received.headers, length)]
            events += [h11.Data(received.body)] if received.body else []
        await self._connection.send(*events, h11.EndOfMessage())

    def _give_up(self) -> None:
        self.gone.set_result(None)
        if self._abort:
            self._abort()

    async def _pass_on(self, event: h11.Event) -> None:
        await self._connection.flush()
        if not self._connection.is_closed:
            self._connection.write(event)
            self._sent_at = self._loop.time()

    async def _stream(self, response: Response) -> bytes | None:
        send, size, kept = self._pass_on, 0, []
        await send(_head(response.status, response.reason, response.headers, response.length))
        self._last = []
        async for piece in response.pieces:
            if (size := size + len(piece)) <= SMALL_BODY:
                kept.append(piece)
            if size == response.length:
                self._last.append(h11.Data(piece))
            else:
                await send(h11.Data(piece))
        return b"".join(kept) if size <= SMALL_BODY else None


def _head(status: int, reason: bytes, headers: Headers, length: int | None) -> h11.Response:
    framing = [] if length is None else [(b"Content-Length", b"%d" % length)]
    return h11.Response(status_code=status, reason=reason, headers=[*headers, *framing])


def error_reply(status: int, message: str, outcome: str, with_body: bool) -> list[h11.Event]:
    """Builds an error reply, with the message also as its reason: some clients show only that."""
    reason = re.sub("[^ -~]", "?", message[:MOST_REASON_CHARACTERS]).encode()
    body = f"{message}\n".encode(errors="replace")
    headers = [
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Runwright-Outcome", outcome.encode()),
    ]
    content = [h11.Data(body)] if with_body else []
    return [_head(status, reason, headers, len(body)), *content, h11.EndOfMessage()]
