"""HTTP/1.1 over one connection, as client or server, with flow control and a limit on silence."""

import asyncio
import contextlib
import socket
import ssl
import sys
import threading
from collections.abc import AsyncIterator, Callable
from typing import cast
from urllib.parse import quote_from_bytes

import h11

from runwright.errors import Unavailable
from runwright.work import Timer

MAX_HEAD_BYTES = 64 * 1024
READ_BYTES = 256 * 1024
ASCII = bytes(range(128))


class ConnectionFailed(Unavailable):
    """A connection broke. The message is a bare clause, and quotes nothing from the other end."""


class _Scratch(threading.local):
    """The read buffer of a thread. Each read is copied out at once, so connections can share it."""

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(READ_BYTES))


_scratch = _Scratch()


class HttpConnection(asyncio.BufferedProtocol):
    """Joins an asyncio transport to h11's parser. It can read and write at the same time."""

    transport: asyncio.Transport

    def __init__(
        self,
        role: type[h11.CLIENT] | type[h11.SERVER],
        timeout: float,
        on_open: Callable[["HttpConnection"], None] | None = None,
    ) -> None:
        self.is_closed = False
        self.on_close: Callable[[], object] | None = None
        self._on_open = on_open
        self._role = role
        self._timeout = timeout
        self._unread_bytes = 0
        self._is_reading = self._may_write = True
        self._was_reset = False
        self._waiters: set[asyncio.Future[bool]] = set()
        self.restart()

    def restart(self) -> None:
        """Resets the parser, as at the start of a tunnel."""
        self.http = h11.Connection(self._role, MAX_HEAD_BYTES)

    @property
    def is_quiet(self) -> bool:
        """Whether the connection is open and has no unread data."""
        return not (self.is_closed or self.http.trailing_data[0])

    def start_next_cycle(self) -> bool:
        """Prepares for the next request. Returns False if the connection can't carry one."""
        if is_done := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return is_done and not self.is_closed

    async def receive(self) -> h11.Event:
        try:
            while (event := self._next_event()) is h11.NEED_DATA:
                await self._wait_for_data()
        except h11.RemoteProtocolError:
            is_cut = self.http.trailing_data[1]
            cause = "the connection was closed early" if is_cut else "what came is not valid HTTP"
            raise ConnectionFailed(cause) from None
        if isinstance(event, h11.EndOfMessage):  # Read on, to notice if the other end hangs up.
            self._read_on(len(self.http.trailing_data[0]))
        return cast(h11.Event, event)

    async def body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.receive(), h11.Data):
            yield event.data

    async def send(self, *events: h11.Event) -> None:
        """Sends events in one write, once the other end has taken most of the previous write."""
        await self.flush()
        if self.is_closed:
            raise ConnectionFailed("the connection was closed early")
        self.write(*events)

    async def flush(self) -> None:
        """Waits until the other end has taken most of what was written."""
        while not self._may_write and not self.is_closed:
            await self._wait()

    def write(self, *events: h11.Event) -> None:
        try:
            parts = [part for e in events for part in self.http.send_with_data_passthrough(e) or ()]
        except h11.LocalProtocolError:
            raise ConnectionFailed("a body doesn't have its declared length") from None
        if parts:
            self.transport.write(parts[0] if len(parts) == 1 else b"".join(parts))
            self._wake()  # Restart a reader's timeout, since the other end is taking our data.

    def acknowledge(self) -> None:
        """Sends a TCP acknowledgement at once, since `requests` holds a body back until then."""
        if sys.platform == "linux" and (raw := self.transport.get_extra_info("socket")):
            with contextlib.suppress(OSError):
                raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    async def peek(self) -> bytes:
        """Returns the next byte and leaves it in the socket. Pause reading before the call."""
        if self.is_closed:
            return b""
        loop = asyncio.get_running_loop()
        try:
            with self.transport.get_extra_info("socket").dup() as copy:
                loop.add_reader(copy, self._wake)
                try:
                    await self._wait()
                finally:
                    loop.remove_reader(copy)
                return bytes(copy.recv(1, socket.MSG_PEEK))
        except OSError:
            raise ConnectionFailed("the connection was reset") from None

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        secure = await asyncio.get_running_loop().start_tls(
            self.transport,
            self,
            context,
            server_side=self._role is h11.SERVER,
            server_hostname=server_name,
        )
        if secure is None:
            raise ConnectionFailed("the connection was closed early")
        self.transport = secure

    async def close(self) -> None:
        """Closes the connection, and waits until the other end has taken what was written."""
        if not self.is_closed:
            self.transport.close()
        while not self.is_closed:
            await self._wait()

    def abort(self) -> None:
        self.transport.abort()
        self._closed(was_reset=True)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if self._on_open:
            self._on_open(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _scratch.buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self.is_closed:
            return
        self.http.receive_data(cast(bytes, _scratch.buffer[:nbytes]))
        self._unread_bytes += nbytes
        if self._is_reading and self._unread_bytes > READ_BYTES:
            self._is_reading = False
            self.transport.pause_reading()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        self._closed(was_reset=error is not None)

    def pause_writing(self) -> None:
        self._may_write = False

    def resume_writing(self) -> None:
        self._may_write = True
        self._wake()

    def _next_event(self) -> object:
        """Parses the next event, after escaping text like `?q=café` that curl sends raw."""
        if self._role is h11.SERVER and self.http.their_state is h11.IDLE:
            line, line_end, rest = self.http.trailing_data[0].partition(b"\n")
            if not line.isascii():
                self.restart()
                self.http.receive_data(quote_from_bytes(line, ASCII).encode() + line_end + rest)
        return self.http.next_event()

    async def _wait_for_data(self) -> None:
        if self._was_reset:
            raise ConnectionFailed("the connection was reset")
        if self.is_closed:
            self.http.receive_data(b"")
            return
        self._read_on(unread_bytes=0)
        await self._wait()

    def _read_on(self, unread_bytes: int) -> None:
        self._unread_bytes = unread_bytes
        if not (self._is_reading or self.is_closed or unread_bytes > READ_BYTES):
            self._is_reading = True
            self.transport.resume_reading()

    async def _wait(self) -> None:
        loop = asyncio.get_running_loop()
        self._waiters.add(waiter := loop.create_future())
        timer = Timer(self._timeout, lambda: self._wake(False))
        try:
            if not await waiter:
                raise ConnectionFailed(f"it was silent for {self._timeout:g} s (--http-timeout)")
        finally:
            timer.cancel()
            self._waiters.remove(waiter)

    def _wake(self, is_in_time: bool = True) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(is_in_time)

    def _closed(self, *, was_reset: bool) -> None:
        self._was_reset |= was_reset
        if not self.is_closed:
            self.is_closed = True
            self._wake()
            if self.on_close:
                self.on_close()
