"""A raw JSON client for Streamable HTTP, and the servers to point it at."""

import http.client
import itertools
import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

LEGACY, MODERN = "2025-11-25", "2026-07-28"
START_SECONDS = 60
CLIENT = {"name": "benchmarks", "version": "1"}


class HttpClient:
    def __init__(self, port: int, version: str, token: str = "") -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        self._ids = itertools.count(1)
        self._headers = {
            "Accept": "application/json, text/event-stream",
            "Authorization": f"Bearer {token}",
            "Content-Type": "application/json",
            "MCP-Protocol-Version": version,
        }
        self._envelope = {}
        if version == MODERN:
            meta = {"protocolVersion": version, "clientCapabilities": {}, "clientInfo": CLIENT}
            self._envelope["_meta"] = {f"io.modelcontextprotocol/{key}": meta[key] for key in meta}
        else:
            opening = {"protocolVersion": version, "capabilities": {}, "clientInfo": CLIENT}
            self._post({"id": 0, "method": "initialize", "params": opening})
            self._post({"method": "notifications/initialized"})

    def call(self, tool: str, /, **arguments: Any) -> Any:
        """The structured result of a call that must not be refused."""
        params = {"name": tool, "arguments": arguments, **self._envelope}
        request = {"id": next(self._ids), "method": "tools/call", "params": params}
        body = self._post(request, {"Mcp-Method": "tools/call", "Mcp-Name": tool})
        reply = json.loads(body.rpartition(b"\ndata: ")[2].partition(b"\r\n")[0])
        assert "result" in reply and not reply["result"].get("isError"), reply
        return reply["result"]["structuredContent"]

    def _post(self, message: dict[str, Any], headers: dict[str, str] | None = None) -> bytes:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self._connection.request("POST", "/mcp", body, self._headers | (headers or {}))
        response = self._connection.getresponse()
        if session := response.getheader("mcp-session-id"):
            self._headers["Mcp-Session-Id"] = session
        answer = response.read()
        assert response.status < 300, answer
        return answer


@contextmanager
def http_server(command: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Starts `command` with a free port as its last argument. Gives the port and the process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_open(port):
                assert process.poll() is None and time.monotonic() < deadline, command
                time.sleep(0.05)
            yield port, process.pid
        finally:
            process.terminate()


def _is_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
