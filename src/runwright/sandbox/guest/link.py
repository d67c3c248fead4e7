"""The guest's end of the pipe to the host: JSON lines, usable from any thread or event loop."""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import select
import signal
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from .values import encode

CHANNEL = 3
CHECK_AFTER_SECONDS = 0.005


class Link:
    """Sends requests to the host, and reads its replies and orders.

    The main thread does the reading until two requests overlap, and a background thread from then
    on. Most code never needs that thread, so its process stays single-threaded and is cheap to
    fork.
    """

    def __init__(self, message_limit: int) -> None:
        self._pid = os.getpid()
        self._limit = message_limit
        self._descriptor = os.dup(CHANNEL)
        """Event loops get this. They would describe a socket in an error that they then catch."""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, self._descriptor)
        self._lines = open(self._descriptor, "rb", closefd=False)  # noqa: SIM115
        self._sending = threading.Lock()
        self._reading = threading.Lock()
        self._has_listener = False
        self._is_idle = False
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future[Any]] = {}
        self._order: Future[dict[str, Any]] = Future()

    def next_order(self, loop: asyncio.AbstractEventLoop | None = None) -> dict[str, Any]:
        """Waits for the host's next order. Meanwhile it runs `loop`, so that tasks there go on."""
        if loop:
            self._is_idle = True
            if self._waiting:
                self._listen_in_background()
            arrival = self._read_on(loop, self._order)
            while not self._order.done() and not loop.is_closed():
                with suppress(RuntimeError, SystemExit, KeyboardInterrupt):
                    loop.run_until_complete(arrival)
            self._is_idle = False
        order: dict[str, Any] = self._read_until(self._order).result()
        self._order = Future()
        return order

    def wait_for_input(self, seconds: float) -> bool:
        """Waits up to `seconds` for the host to send something, and returns whether it did."""
        return bool(select.select([self._socket], [], [], seconds)[0])

    def send(self, kind: str, **fields: Any) -> None:
        self.write(self.encode(kind, **fields))

    def encode(self, kind: str, **fields: Any) -> bytes:
        data = encode({"type": kind, **fields})
        if len(data) > self._limit:
            raise ValueError(
                f"{len(data):,} bytes are more than the {self._limit:,} that can leave the "
                "sandbox at once. Send less, or raise --message-limit (RUNWRIGHT_MESSAGE_LIMIT)."
            )
        return data

    def write(self, data: bytes) -> None:
        if self.is_forked:
            raise RuntimeError("A forked process can't reach the host. Call from its parent.")
        with self._sending:
            self._socket.sendall(data + b"\n")

    def ask(self, method: str, **params: Any) -> Any:
        return self._read_until(self._request(method, params)).result()

    async def ask_async(self, method: str, **params: Any) -> Any:
        loop = asyncio.get_running_loop()
        try:
            return await self._read_on(loop, self._request(method, params))
        except asyncio.CancelledError:
            loop.remove_reader(self._descriptor)
            self._listen_in_background()
            raise

    def check_limits(self, started: float) -> None:
        """Has the supervisor check the limits now, so that a later cell isn't blamed."""
        if time.monotonic() - started > CHECK_AFTER_SECONDS:
            self.ask("check_limits")

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def exit_if_forked(self, code: int) -> None:
        """Exits in a process that guest code forked, since only the original may report an end."""
        if self.is_forked:
            os._exit(code)

    def _request(self, method: str, params: dict[str, Any]) -> Future[Any]:
        number = next(self._numbers)
        answer = self._waiting[number] = Future()
        answer.set_running_or_notify_cancel()
        overlaps = len(self._waiting) > 1 or self._is_idle
        if overlaps or threading.current_thread() is not threading.main_thread():
            self._listen_in_background()
        try:
            self.send("call", id=number, request={"method": method, **params})
        except Exception:
            del self._waiting[number]
            raise
        return answer

    def _read_on(self, loop: asyncio.AbstractEventLoop, answer: Future[Any]) -> asyncio.Future[Any]:
        """Returns a future of `loop` for the answer, which the loop reads unless a thread does."""

        def read() -> None:
            """Reads the answer. The socket stays watched, since another request usually follows."""
            if self._has_listener or answer.done():
                loop.remove_reader(self._descriptor)
            else:
                self._read_until(answer)

        def deliver() -> None:
            if arrival.cancelled():
                return
            if error := answer.exception():
                arrival.set_exception(error)
            else:
                arrival.set_result(answer.result())

        def on_answer(_answer: object) -> None:
            """Delivers the answer. Unlike `wrap_future`, it wakes the loop only from a thread."""
            if asyncio._get_running_loop() is loop:
                deliver()
            else:
                with suppress(RuntimeError):  # The loop has been closed.
                    loop.call_soon_threadsafe(deliver)

        arrival = loop.create_future()
        if not self._has_listener:
            loop.add_reader(self._descriptor, read)
        answer.add_done_callback(on_answer)
        return arrival

    def _read_until(self, answer: Future[Any]) -> Future[Any]:
        if self._reading.acquire(blocking=False):
            try:
                while not answer.done():
                    self._read_one()
            finally:
                self._reading.release()
        return answer

    def _listen_in_background(self) -> None:
        if not self._has_listener:
            threading.Thread(target=self._listen, daemon=True).start()
            self._has_listener = True

    def _listen(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        with self._reading:
            while True:
                self._read_one()

    def _read_one(self) -> None:
        try:
            message = json.loads(self._lines.readline())
        except Exception:  # The host has hung up, or there is no memory for what it sent.
            os._exit(1)
        if message["type"] == "run":
            self._order.set_result(message)
        elif "error" in message:
            self._waiting.pop(message["id"]).set_exception(RuntimeError(message["error"]))
        else:
            self._waiting.pop(message["id"]).set_result(message["result"])
