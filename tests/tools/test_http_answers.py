"""What a server, or a proxy in front of it, can send over HTTP in place of a result."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

pytestmark = pytest.mark.anyio

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "odd", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "answer", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "fine"}]},
}
RESUMABLE = {"kind": "text/event-stream", "body": "id: 1\nretry: 10\ndata: \n\n"}


class Odd(BaseHTTPRequestHandler):
    """A call's arguments say how to answer it."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.endswith("/old"):
            self.send_response(307)
            self.send_header("location", "/mcp")
            self.end_headers()
            return
        wanted = request.get("params", {}).get("arguments") or {}
        if wanted.get("stop"):
            self.server.shutdown()
            self.server.socket.close()
        result = RESULTS.get(request["method"])
        self.send_response(wanted.get("status", 200) if result else 400 if "id" in request else 202)
        self.send_header("content-type", wanted.get("kind", "application/json"))
        self.end_headers()
        answer = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), "result": result})
        with contextlib.suppress(OSError):
            self.wfile.write(wanted.get("body", answer).encode())
            while wanted.get("endless"):
                self.wfile.write(b"x" * 10_000)

    def do_GET(self):
        self.send_error(429)

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Odd) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/mcp"
        server.shutdown()


async def test_an_answer_that_is_no_result_leaves_the_outcome_unknown(toolbox, url):
    box = toolbox({"odd": {"type": "http", "url": url}}, tool_result_limit=10_000)
    limit = "RUNWRIGHT_TOOL_RESULT_LIMIT"
    for answer, cause in [
        ({"endless": True}, limit),
        ({"endless": True, "status": 400}, limit),
        ({"endless": True, "kind": "text/event-stream", "body": "data: "}, limit),
        ({"status": 500, "kind": "text/html", "body": "<html>"}, "HTTP 500"),
        ({"status": 524, "kind": "text/html", "body": "<html>"}, "HTTP 524"),
        ({"status": 500, "body": '{"detail": "crashed"}'}, "HTTP 500"),
        ({"body": '{"jsonrpc": "2.0", "res'}, "not valid MCP"),
        ({"kind": "text/html"}, "not valid MCP"),
        ({"kind": "text/event-stream", "body": ""}, "ended before"),
        ({"kind": "text/event-stream", "body": "data: {no\n\n"}, "not valid MCP"),
        ({"status": 500, "body": '{"jsonrpc": "2.0", "err'}, "HTTP 500"),
        (RESUMABLE, "HTTP 429"),
    ]:
        result = await box.call("odd", "answer", answer)
        assert result["outcome"] == "unknown" and cause in result["error"], (answer, result)
        assert (await box.call("odd", "answer", {}))["data"] == "fine"

    result = await box.call("odd", "answer", {"status": 413, "body": "Too large"})
    assert result["outcome"] == "refused" and "HTTP 413" in result["error"]
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32603, "message": "no such order"}}
    result = await box.call("odd", "answer", {"status": 500, "body": json.dumps(error)})
    assert (result["outcome"], result["error"]) == ("failed", "no such order")


async def test_a_server_that_ends_during_its_answer_may_have_acted(toolbox, url):
    box = toolbox({"odd": {"type": "http", "baseUrl": f"{url}/old"}})
    assert (await box.call("odd", "answer", {}))["data"] == "fine"
    result = await box.call("odd", "answer", RESUMABLE | {"stop": True})
    assert result["outcome"] == "unknown", result
