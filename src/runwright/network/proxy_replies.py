"""What the proxy answers: the host's reply, or why there is none."""

import re
from collections.abc import Callable

import h11

from runwright.network.connection import Connection
from runwright.network.messages import SMALL_BODY, Headers, Request, Response, has_body
from runwright.network.requester import Received

MOST_REASON_CHARACTERS = 500


class Relay:
    """Passes a reply on. Its end waits for the journal, so code acts only on what is recorded."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.has_reply = False
        self._break_off: Callable[[], None] | None = None
        self._last: list[h11.Event] | None = None

    def break_off(self) -> None:
        if self._break_off:
            self._break_off()

    async def take(self, response: Response, break_off: Callable[[], None]) -> bytes | None:
        self.has_reply, self._break_off = True, break_off
        try:
            if response.is_small:
                return b"".join([piece async for piece in response.pieces])
            return await self._stream(response)
        finally:
            self._break_off = None  # That connection may now carry another's request.

    async def finish(self, request: Request, received: Received) -> None:
        events = self._last
        if events is None:
            body, length = received.body or b"", received.length
            if has_body(request.method, received.status):
                length = len(body)
            events = [_head(received.status, received.reason, received.headers, length)]
            events += [h11.Data(body)] if body else []
        await self._connection.send(*events, h11.EndOfMessage())

    async def _stream(self, response: Response) -> bytes | None:
        send, size, kept = self._connection.send, 0, []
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
    """The message is also the reason phrase, which is all that some clients show."""
    reason = re.sub("[^ -~]", "?", message[:MOST_REASON_CHARACTERS]).encode()
    body = f"{message}\n".encode(errors="replace")
    headers = [
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Runwright-Outcome", outcome.encode()),
    ]
    content = [h11.Data(body)] if with_body else []
    return [_head(status, reason, headers, len(body)), *content, h11.EndOfMessage()]
