"""The host's end of the one pipe to a guest process."""

import asyncio
import json
import socket
from collections.abc import Callable
from contextlib import suppress

from runwright.json_values import JsonObject
from runwright.lines import READ_BYTES, LineBuffer, LineTooLong
from runwright.sandbox.protocol.messages import BrokerCall, Message, parse_message
from runwright.sandbox.protocol.requests import RequestHandler
from runwright.work import Slots, WorkContext

CALLS_IN_FLIGHT = 64
CALLS_WAITING = 192
"""How many more calls may wait for approval, so that a person can see them together."""


class BrokenProtocol(Exception):
    """The guest sent something that is no message."""


class Channel:
    def __init__(self, message_limit: int) -> None:
        self._socket, guest_end = socket.socketpair()
        self._socket.setblocking(False)
        self.guest_end = guest_end.detach()
        self._loop = asyncio.get_running_loop()
        self._lines = LineBuffer(message_limit)
        self._arrival: asyncio.Future[bool] | None = None
        """Gets whether more was read. It is None while the loop doesn't watch the socket."""
        self._is_closed = False
        self._sending = asyncio.Lock()
        self._calls: dict[asyncio.Task[None], Callable[[], None]] = {}
        self._room = Slots(CALLS_IN_FLIGHT, CALLS_WAITING)

    async def send(self, message: JsonObject) -> None:
        line = json.dumps(message).encode() + b"\n"
        async with self._sending:
            with suppress(OSError):  # A guest that has died shows in `receive`.
                await self._loop.sock_sendall(self._socket, line)

    async def receive(self) -> tuple[Message, int] | None:
        """Returns the next message and its size, or None when the guest has gone."""
        try:
            while (line := self._lines.take()) is None:
                if self._is_closed:
                    return None
                if self._arrival is None:
                    self._loop.add_reader(self._socket.fileno(), self._read)
                self._arrival = self._loop.create_future()
                if not await self._arrival:
                    return None
        except LineTooLong:
            raise BrokenProtocol(f"a message of more than {self._lines.limit:,} bytes") from None
        try:
            return parse_message(line), len(line)
        except ValueError:
            raise BrokenProtocol("a malformed or too deeply nested message") from None

    async def serve(self, call: BrokerCall, requests: RequestHandler) -> None:
        """Answers a call in the background. It first waits if too many calls are in flight."""
        with WorkContext().entered() as work:
            release = await self._room.acquire(work)
            task = asyncio.create_task(self._reply(call, requests))
        self._calls[task] = release
        task.add_done_callback(self._finished)

    def cancel_calls(self) -> None:
        for task in self._calls:
            task.cancel()

    def hang_up(self) -> None:
        """Makes `receive` end after what was already sent, even if a fork holds the other end."""
        self.cancel_calls()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._is_closed = True
        self.hang_up()
        self._stop_reading()
        if self._calls:  # The calls may still have the socket registered with the loop.
            closing = asyncio.gather(*self._calls, return_exceptions=True)
            closing.add_done_callback(lambda _: self._socket.close())
        else:
            self._socket.close()

    def _read(self) -> None:
        """Reads a piece if `receive` waits. Unlike with `sock_recv`, the socket stays watched."""
        if self._arrival is None or self._arrival.done():
            self._stop_reading()
            return
        try:
            data = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._lines.add(data)
        self._arrival.set_result(bool(data))

    def _stop_reading(self) -> None:
        if (arrival := self._arrival) is not None:
            self._loop.remove_reader(self._socket.fileno())
            self._arrival = None
            if not arrival.done():
                arrival.set_result(False)

    async def _reply(self, call: BrokerCall, requests: RequestHandler) -> None:
        try:
            answer = await requests.answer(call.request)
        except asyncio.CancelledError:
            answer = {"error": "The call was cancelled, and its outcome is unknown."}
        await self.send({"type": "reply", "id": call.id, **answer})

    def _finished(self, task: asyncio.Task[None]) -> None:
        release = self._calls.pop(task)
        release()
