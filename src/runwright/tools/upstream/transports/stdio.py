"""The stdio transport.

The SDK's transport can't start a server in a guarded process group, limit the size of a message, or
say why a server ended.
"""

import asyncio
import contextlib
import json
import signal
from asyncio.subprocess import Process, SubprocessStreamProtocol
from collections.abc import AsyncIterator
from typing import NoReturn

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp_types import PARSE_ERROR, ErrorData, JSONRPCError, jsonrpc_message_adapter

from runwright.errors import Unavailable
from runwright.lines import READ_BYTES, LineBuffer, LineTooLong
from runwright.process_groups import guarded_group, signal_group
from runwright.tools.upstream.config.entry import Address
from runwright.tools.upstream.replies import TOO_LARGE, UNREADABLE
from runwright.unicode import utf8_json

EXIT_WAIT_SECONDS = 1
KEPT_STDERR_BYTES = 16_384

Streams = tuple[ObjectReceiveStream[SessionMessage | Exception], ObjectSendStream[SessionMessage]]


class StdioTransport:
    """One run of a server's program."""

    def __init__(self, address: Address, message_limit: int) -> None:
        self._address = address
        self._message_limit = message_limit
        self._process: Process | None = None
        self._incoming: _Incoming | None = None
        self._stderr = b""

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Streams]:
        async with guarded_group() as group:
            transport, process = await self._start(group)
            self._process = process
            assert process.stdin and process.stdout and process.stderr
            self._incoming = _Incoming(process.stdout, self._message_limit)
            listening = asyncio.create_task(self._keep_stderr(process.stderr))
            try:
                yield self._incoming, _Outgoing(process.stdin)
            finally:
                process.stdin.close()
                with anyio.CancelScope(shield=True):
                    for number in (signal.SIGTERM, signal.SIGKILL):
                        await _wait_briefly(process)
                        signal_group(group, number)
                    await _wait_briefly(process)
                listening.cancel()
                transport.close()

    def exit_report(self) -> str:
        """Says what is known of why the server ended. The text may hold secrets."""
        if self._incoming and self._incoming.problem:
            return f"That is because {self._incoming.problem}."
        code = self._process.returncode if self._process else None
        ending = "" if code is None or code < 0 else f"Its exit code was {code}. "
        said = self._stderr.decode(errors="replace").strip()
        return ending + (f"Its stderr ends: {said}" if said else "")

    async def _start(self, group: int) -> tuple[asyncio.SubprocessTransport, Process]:
        address, loop = self._address, asyncio.get_running_loop()
        if address.cwd and not address.cwd.is_dir():
            raise Unavailable(f"its cwd {address.cwd} is no folder. Fix the MCP config.")
        try:
            transport, protocol = await loop.subprocess_exec(
                lambda: _Pipes(group),
                str(address.command),
                *address.args,
                env=get_default_environment() | address.env,
                cwd=address.cwd,
                process_group=group,
            )
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            program = str(address.command).split()[0]
            raise Unavailable(
                f"can't run {program!r}: {cause}. Install it, or give its full path in the config."
            ) from None
        return transport, Process(transport, protocol, loop)

    async def _keep_stderr(self, stderr: asyncio.StreamReader) -> None:
        while chunk := await stderr.read(KEPT_STDERR_BYTES):
            self._stderr = (self._stderr + chunk)[-KEPT_STDERR_BYTES:]


class _Pipes(SubprocessStreamProtocol):
    """Kills a dead server's children, which would hold its pipes open and hide its death."""

    def __init__(self, group: int) -> None:
        super().__init__(READ_BYTES, asyncio.get_running_loop())
        self._group = group

    def process_exited(self) -> None:
        super().process_exited()
        signal_group(self._group, signal.SIGKILL)


async def _wait_briefly(process: Process) -> None:
    with anyio.move_on_after(EXIT_WAIT_SECONDS):
        await process.wait()


class _Incoming(ObjectReceiveStream[SessionMessage | Exception]):
    """The server's messages, one on each line. The session ignores an exception among them."""

    def __init__(self, stdout: asyncio.StreamReader, limit: int) -> None:
        self._stdout = stdout
        self._lines = LineBuffer(limit)
        self.problem: str | None = None
        """Why this side ended the connection, if it did."""

    async def receive(self) -> SessionMessage | Exception:
        await asyncio.sleep(0)  # Reading a buffered line would give no other task a turn.
        try:
            while (line := self._lines.take()) is None:
                self._lines.add(data := await self._stdout.read(READ_BYTES))
                if not (data or self._lines.end_line()):
                    raise anyio.EndOfStream
        except LineTooLong:
            self._end(TOO_LARGE)
        try:
            return SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
        except ValueError:
            return self._read_invalid(line)

    async def aclose(self) -> None:
        pass

    def _read_invalid(self, line: bytearray) -> SessionMessage | Exception:
        """Repairs or rejects a line that is no valid message, so that no call waits for it."""
        parsed = None
        try:
            # A JavaScript server that cuts a string can send half of a surrogate pair.
            parsed = json.loads(line.decode(errors="replace"))
            repaired = utf8_json(parsed)
            return SessionMessage(jsonrpc_message_adapter.validate_json(repaired, by_name=False))
        except (ValueError, RecursionError) as error:
            is_rpc = line.lstrip().startswith(b"{") and b'"jsonrpc"' in line
            if not (is_rpc and (b'"result"' in line or b'"error"' in line)):
                return error  # It is a banner or a log line.
            if parsed is None:  # With no id, it could be the answer to any call.
                self._end(UNREADABLE)
            if type(parsed.get("id")) is not int or "method" in parsed:
                return error  # It answers none of our requests.
        failure = ErrorData(code=PARSE_ERROR, message=UNREADABLE)
        return SessionMessage(JSONRPCError(jsonrpc="2.0", id=parsed["id"], error=failure))

    def _end(self, problem: str) -> NoReturn:
        """Ends the connection, which fails the calls in progress at once."""
        self.problem = problem
        raise anyio.EndOfStream


class _Outgoing(ObjectSendStream[SessionMessage]):
    def __init__(self, stdin: asyncio.StreamWriter) -> None:
        self._stdin = stdin

    async def send(self, item: SessionMessage) -> None:
        text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
        try:
            self._stdin.write(text.encode() + b"\n")
            await self._stdin.drain()
        except OSError as error:
            raise anyio.BrokenResourceError from error

    async def aclose(self) -> None:
        self._stdin.close()
