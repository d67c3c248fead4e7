"""A raw JSON client, so that the SDK's client adds nothing to either side's time."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

BARE_SERVER = [sys.executable, str(Path(__file__).with_name("bare_server.py"))]
RUNWRIGHT = [sys.executable, "-m", "runwright"]


class RawClient:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self.pid = process.pid
        self._input, self._output = process.stdin, process.stdout
        self._ids = itertools.count(1)
        client = {"name": "benchmarks", "version": "1"}
        self.request("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        self._send(method="notifications/initialized")

    def request(self, method: str, /, **params: Any) -> Any:
        request_id = next(self._ids)
        self._send(id=request_id, method=method, params=params)
        for line in self._output:
            reply = json.loads(line)
            if reply.get("id") == request_id and "method" not in reply:
                assert "result" in reply, reply
                return reply["result"]
        raise EOFError("The server ended.")

    def call(self, tool: str, /, **arguments: Any) -> Any:
        """The structured result of a call that must not be refused."""
        result = self.request("tools/call", name=tool, arguments=arguments)
        assert not result.get("isError"), result
        return result.get("structuredContent", result)

    def _send(self, **message: Any) -> None:
        self._input.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self._input.flush()


@contextmanager
def stdio(command: Sequence[str], env: Mapping[str, str] | None = None) -> Iterator[RawClient]:
    """Start any MCP server."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | (env or {})) as child:
        yield RawClient(child)


@contextmanager
def runwright(
    *flags: str, home: Path | None = None, env: Mapping[str, str] | None = None
) -> Iterator[RawClient]:
    """Start `runwright serve`, on a new home unless one is given."""
    with (
        tempfile.TemporaryDirectory() as new_home,
        stdio([*RUNWRIGHT, "serve", "--home", str(home or new_home), *flags], env) as client,
    ):
        yield client


@contextmanager
def bare() -> Iterator[RawClient]:
    """Start the floor. Its tool is `empty`."""
    with stdio(BARE_SERVER) as client:
        yield client
