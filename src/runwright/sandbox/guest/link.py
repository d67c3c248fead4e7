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
from typing import Any

CHANNEL = 3
CHECK_AFTER_SECONDS = 0.005


class Link:
    def __init__(self, message_limit: int) -> None:
        self._pid = os.getpid()
        self._limit = message_limit
        self._socket = socket.socket(fileno=os.dup(CHANNEL))
        self._lines = self._socket.makefile("rb")
        self._sending = threading.Lock()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Future[Any]] = {}
        self._listener: threading.Thread | None = None
        self._next_order: Future[dict[str, Any]] = Future()

    def expect_order(self) -> Future[dict[str, Any]]:
        """Call this before telling the host that we are ready or done."""
        self._next_order = Future()
        self._listen_in_background()
        return self._next_order

    def read_order(self) -> dict[str, Any]:
        """For a process that gets one order only, and may never need the listening thread."""
        order: dict[str, Any] = json.loads(self._lines.readline())
        return order

    def send(self, kind: str, **fields: Any) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("A forked process can't reach the host. Call from its parent.")
        data = _encode({"type": kind, **fields})
        if len(data) > self._limit:
            raise ValueError(
                f"{len(data):,} bytes are more than the {self._limit:,} that can leave the "
                "sandbox at once. Send less, or raise RUNWRIGHT_MESSAGE_LIMIT."
            )
        with self._sending:
            self._socket.sendall(data + b"\n")

    def ask(self, method: str, **params: Any) -> Any:
        return self._request(method, params).result()

    async def ask_async(self, method: str, **params: Any) -> Any:
        return await asyncio.wrap_future(self._request(method, params))

    def await_verdict(self, started: float) -> None:
        """Lets the supervisor blame this code, not the next, for a limit that it just broke."""
        if time.monotonic() - started > CHECK_AFTER_SECONDS:
            self.ask("check_limits")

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
        self._listen_in_background()
        try:
            self.send("call", id=number, request={"method": method, **params})
        except Exception:
            del self._waiting[number]
            raise
        return answer

    def _listen_in_background(self) -> None:
        if self._listener is None:
            with self._sending:
                if self._listener is None:
                    self._listener = threading.Thread(target=self._listen, daemon=True)
                    self._listener.start()

    def _listen(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            for line in self._lines:
                message = json.loads(line)
                if message["type"] == "run":
                    self._next_order.set_result(message)
                elif "error" in message:
                    self._waiting.pop(message["id"]).set_exception(RuntimeError(message["error"]))
                else:
                    self._waiting.pop(message["id"]).set_result(message["result"])
        finally:
            os._exit(1)


def _encode(message: dict[str, Any]) -> bytes:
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
