"""The guest's end of the pipe to the host: JSON lines, usable from any thread or event loop."""

import asyncio
import dataclasses
import inspect
import itertools
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

CHANNEL = 3
CHECK_AFTER_SECONDS = 0.005


class Link:
    """The main thread reads for itself until calls overlap. From then on a thread reads.

    Most code never needs that thread, and after each fork a second thread makes page faults dear.
    """

    def __init__(self, message_limit: int) -> None:
        self._pid = os.getpid()
        self._limit = message_limit
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, os.dup(CHANNEL))
        self._lines = open(self._socket.fileno(), "rb", closefd=False)  # noqa: SIM115
        self._sending = threading.Lock()
        self._reading = threading.Lock()
        self._has_listener = False
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future[Any]] = {}
        self._order: Future[dict[str, Any]] = Future()

    def next_order(self, loop: asyncio.AbstractEventLoop | None = None) -> dict[str, Any]:
        """Waits for the host, and meanwhile runs `loop`, so that its tasks and servers go on."""
        while loop and not loop.is_closed() and not self._order.done():
            self._listen_in_background()
            with suppress(RuntimeError, SystemExit, KeyboardInterrupt):
                loop.run_until_complete(asyncio.wrap_future(self._order, loop=loop))
        order: dict[str, Any] = self._read_until(self._order).result()
        self._order = Future()
        return order

    def send(self, kind: str, **fields: Any) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("A forked process can't reach the host. Call from its parent.")
        data = encode({"type": kind, **fields})
        if len(data) > self._limit:
            raise ValueError(
                f"{len(data):,} bytes are more than the {self._limit:,} that can leave the "
                "sandbox at once. Send less, or raise RUNWRIGHT_MESSAGE_LIMIT."
            )
        with self._sending:
            self._socket.sendall(data + b"\n")

    def ask(self, method: str, **params: Any) -> Any:
        return self._read_until(self._request(method, params)).result()

    async def ask_async(self, method: str, **params: Any) -> Any:
        answer = self._request(method, params)
        if self._has_listener:
            return await asyncio.wrap_future(answer)
        loop = asyncio.get_running_loop()

        def read_reply() -> None:
            loop.remove_reader(self._socket)
            if not self._has_listener:
                self._read_until(answer)

        loop.add_reader(self._socket, read_reply)
        try:
            return await asyncio.wrap_future(answer)
        except asyncio.CancelledError:
            loop.remove_reader(self._socket)
            self._listen_in_background()
            raise

    def await_verdict(self, started: float) -> None:
        """Lets the supervisor blame this code, not the next, for a limit that it just broke."""
        if time.monotonic() - started > CHECK_AFTER_SECONDS:
            self.ask("check_limits")

    def rehearse(self) -> None:
        """Go through the motions of a message. See `CellShell.rehearse`."""
        order: Future[Any] = Future()
        order.set_result(json.loads(encode({"type": "run", "source": "", "exit_code": 0})))
        self._read_until(order)

    def exit_if_forked(self, code: int) -> None:
        """When guest code forks, the copy also comes to its end, and must not report."""
        if os.getpid() != self._pid:
            os._exit(code)

    def abandon(self) -> None:
        """In a fork: let go of the parent's connection. Its locks may be held, so no closing."""
        os.close(self._socket.detach())

    def _request(self, method: str, params: dict[str, Any]) -> Future[Any]:
        number = next(self._numbers)
        answer = self._waiting[number] = Future()
        answer.set_running_or_notify_cancel()
        if len(self._waiting) > 1 or threading.current_thread() is not threading.main_thread():
            self._listen_in_background()
        try:
            self.send("call", id=number, request={"method": method, **params})
        except Exception:
            del self._waiting[number]
            raise
        return answer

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


def encode(message: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(message, ensure_ascii=False, allow_nan=False, default=_plain)
    except ValueError:  # JSON has no NaN or infinity: they become null.
        lenient = json.dumps(message, default=_plain)
        text = json.dumps(json.loads(lenient, parse_constant=lambda _: None), ensure_ascii=False)
    return text.encode(errors="replace")


def _plain(value: Any) -> Any:
    """JSON's nearest form of what people return: sets, arrays, tables, dates, records."""
    if isinstance(value, set | frozenset | range | type({}.keys()) | type({}.values())):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if inspect.iscoroutine(value):
        raise TypeError(f"{value.__name__}() was called without await")
    if hasattr(value, "columns") and hasattr(value, "to_dict"):
        return value.to_dict("records")
    for method in ("model_dump", "to_dict", "tolist", "isoformat"):
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)
