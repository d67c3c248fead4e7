"""The stdio transport.

The SDK's own can't put a child in a keeper's group, bound a message, or say why a child ended.
"""

import asyncio
import contextlib
import json
import re
import signal
from asyncio.subprocess import Process, SubprocessStreamProtocol
from collections.abc import AsyncIterator

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCResponse, jsonrpc_message_adapter

from runwright.errors import Unavailable
from runwright.keeper import kept_group, signal_group
from runwright.tools.upstream.config.entry import Address
from runwright.tools.upstream.replies import TOO_LARGE, UNREADABLE
from runwright.unicode import to_utf8

EXIT_WAIT_SECONDS = 1
KEPT_STDERR_BYTES = 16_384
READ_BYTES = 1 << 16
"""Little is read ahead, so a server that floods its pipe is held back by the pipe."""
LEADING_ID = re.compile(rb'\s*\{\s*(?:"jsonrpc":\s*"2.0",\s*)?"id":\s*(\d{1,18})\b')
TRAILING_ID = re.compile(rb'"id":\s*(\d{1,18})(?:,\s*"jsonrpc":\s*"2.0")?\s*\}\s*$')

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
        async with kept_group() as group:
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
        """What is known of why it ended. It may hold secrets."""
        if self._incoming and self._incoming.overflowed:
            return f"That is because {TOO_LARGE}."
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
    """Ends what a server leaves behind, which would hold its pipes open and so hide its death."""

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
    def __init__(self, stdout: asyncio.StreamReader, limit: int) -> None:
        self._stdout = stdout
        self._limit = limit
        self.overflowed = False

    async def receive(self) -> SessionMessage | Exception:
        await asyncio.sleep(0)  # A line that is there already would give no other task a turn.
        if not (line := await self._read_line()):
            raise anyio.EndOfStream
        try:
            return SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
        except ValueError:
            return _read_leniently(line)

    async def aclose(self) -> None:
        pass

    async def _read_line(self) -> bytes:
        """Empty at the end, and past the limit."""
        line = bytearray()
        while not line.endswith(b"\n") and not self._stdout.at_eof():
            try:
                line += await self._stdout.readuntil()
            except asyncio.LimitOverrunError as error:
                line += await self._stdout.readexactly(error.consumed)
            except asyncio.IncompleteReadError as error:
                line += error.partial
            if len(line) > self._limit:
                self.overflowed = True
                return b""
        return bytes(line)


def _read_leniently(line: bytes) -> SessionMessage | Exception:
    """A JavaScript server that cuts a string can send half of a surrogate pair."""
    try:
        text = json.dumps(json.loads(line.decode(errors="replace")), ensure_ascii=False)
        return SessionMessage(jsonrpc_message_adapter.validate_json(to_utf8(text), by_name=False))
    except (ValueError, RecursionError) as error:
        is_answer = b'"jsonrpc"' in line and (b'"result"' in line or b'"error"' in line)
        found = is_answer and (LEADING_ID.match(line) or TRAILING_ID.search(line[-100:]))
        if not found:
            return error  # A banner or a log line, which the session passes over.
        # Its call would otherwise wait out the timeout.
        result = {UNREADABLE: "its answer is nested too deeply, or is not valid MCP"}
        return SessionMessage(JSONRPCResponse(jsonrpc="2.0", id=int(found[1]), result=result))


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
