"""Serves MCP on standard input and output, for one user."""

import asyncio
import contextlib
import json
import logging
import os
import queue
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from typing import Any, cast

from mcp.server import CallNext, HandlerResult, NotificationOptions
from mcp.server.stdio import stdio_server
from mcp_types import PARSE_ERROR
from pydantic_core import from_json

from runwright.app import App
from runwright.concurrency import alongside
from runwright.lines import READ_BYTES, LineBuffer, LineTooLong
from runwright.server.handlers.context import Context
from runwright.server.handlers.saved import SavedToolHandlers
from runwright.server.instructions import instructions
from runwright.server.protocol import build_server, serve_runs
from runwright.server.toolset import Call, Toolset

# Clients send SIGTERM two seconds after they have closed our input.
LAST_ANSWERS_SECONDS = 1.5
LAST_WRITE_SECONDS = 2

logger = logging.getLogger(__name__)


async def serve_stdio(app: App, toolsets: Sequence[Toolset]) -> None:
    """Serve until the input ends or this task is cancelled, then finish the writes in flight."""
    # A request may carry a whole notebook.
    limit = app.settings.notebook_size_limit + app.settings.body_limit
    with contextlib.closing(StandardStreams(limit)) as streams:
        async with (
            alongside(serve_runs(app, "server")) as starting_runs,
            alongside(_serve(app, toolsets, streams)) as serving,
        ):
            serving.add_done_callback(lambda _: streams.has_ended.set())
            with contextlib.suppress(asyncio.CancelledError):
                await streams.has_ended.wait()
            starting_runs.cancel()
            app.tools.sends.hold_runs()
            async with alongside(_finish(app, streams)) as finishing:
                # A client that has closed the input soon sends SIGTERM too. That is no second call.
                if streams.has_ended.is_set():
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.shield(finishing)
                await finishing
            streams.end_input()
            await serving


async def _serve(app: App, toolsets: Sequence[Toolset], streams: "StandardStreams") -> None:
    async with stdio_server(cast(Any, streams), cast(Any, streams)) as (incoming, outgoing):
        user = app.settings.user
        guidance = instructions(app, toolsets, user)

        def identify(_context: Context) -> Call:
            return Call(app, user)

        lists_saved = app.settings.list_saved_tools
        async with contextlib.aclosing(SavedToolHandlers(identify)) as saved:
            server = build_server(toolsets, guidance, identify, saved if lists_saved else None)
            server.middleware.insert(0, streams.count_open_requests)
            changes = NotificationOptions(tools_changed=lists_saved)
            await server.run(incoming, outgoing, server.create_initialization_options(changes))


async def _finish(app: App, streams: "StandardStreams") -> None:
    if streams.has_ended.is_set():
        await streams.wait_for_last_answers()
    await app.finish_writes()


class StandardStreams:
    """Takes over standard input and output, so that no stray print or child can touch them.

    The SDK's own reader can't be cancelled while it waits for a line, so a signal would not end
    the server; and its writer costs two round trips to a thread for each message.
    """

    def __init__(self, message_limit: int) -> None:
        self.has_ended = asyncio.Event()
        """Set when the client has closed the input, or has gone."""
        self._may_end = asyncio.Event()
        self._lines = LineBuffer(message_limit)
        self._loop = asyncio.get_running_loop()
        self._incoming: asyncio.Queue[str] = asyncio.Queue()
        self._outgoing: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._open_requests = 0
        source, sink = os.dup(0), os.dup(1)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        threading.Thread(target=self._read, args=[source], name="stdin", daemon=True).start()
        self._writer = threading.Thread(target=self._write, args=[sink], name="stdout", daemon=True)
        self._writer.start()

    async def __aiter__(self) -> AsyncIterator[str]:
        while line := await self._incoming.get():
            if not line.isspace():
                yield line
        self.has_ended.set()
        await self._may_end.wait()

    def end_input(self) -> None:
        """Ends the lines that the server reads, upon which it cancels its open requests."""
        self._incoming.put_nowait("")
        self._may_end.set()

    async def wait_for_last_answers(self) -> None:
        """Waits briefly until piped requests have reached their handlers and ended."""
        deadline, idle_checks = self._loop.time() + LAST_ANSWERS_SECONDS, 0
        while idle_checks < 3 and self._loop.time() < deadline:
            await asyncio.sleep(0.005)
            idle_checks = 0 if self._open_requests else idle_checks + 1

    async def count_open_requests(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        self._open_requests += 1
        try:
            return await call_next(ctx)
        finally:
            self._open_requests -= 1

    async def write(self, line: str) -> None:
        self._outgoing.put(line)

    async def flush(self) -> None:
        """The writing thread flushes each line."""

    def close(self) -> None:
        self._outgoing.put("")
        self._writer.join(LAST_WRITE_SECONDS)

    def _read(self, descriptor: int) -> None:
        with contextlib.suppress(OSError), open(descriptor, "rb", buffering=0) as source:
            while (data := source.read(READ_BYTES)) or self._lines.end_line():
                self._lines.add(data)
                while self._pass_on_line():
                    pass
        self._deliver("")

    def _pass_on_line(self) -> bool:
        """Delivers the next line, or refuses one past the limit. Says whether there was any."""
        try:
            if (line := self._lines.take()) is None:
                return False
            if text := line.decode("utf-8-sig", errors="replace"):
                self._deliver(text)
        except LineTooLong as error:
            self._refuse(error.start)
        return True

    def _refuse(self, start: bytearray) -> None:
        """Send a parse error. Its id is null, unless the request's `start` has one."""
        request_id = None
        with contextlib.suppress(ValueError):
            match from_json(start, allow_partial=True):
                case {"id": int() | str() as found}:
                    request_id = found
        message = (
            f"The request is larger than {self._lines.limit:,} bytes. Send less, open a "
            "notebook by its path, or raise RUNWRIGHT_BODY_LIMIT."
        )
        logger.warning("%s", message)  # A client may show no error that has no id.
        error = {"code": PARSE_ERROR, "message": message}
        self._outgoing.put(json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error}) + "\n")

    def _write(self, descriptor: int) -> None:
        try:
            with open(descriptor, "w", encoding="utf-8") as sink:
                while line := self._outgoing.get():
                    sink.write(line)
                    sink.flush()
        except OSError:
            self._deliver("")  # The client has gone.

    def _deliver(self, line: str) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._incoming.put_nowait, line)
