"""An MCP server that, once asked to, writes log messages as fast as its pipe takes them."""

import json
import sys
import threading
from typing import Any

TOOL = {
    "name": "flood",
    "inputSchema": {"type": "object", "properties": {"on": {"type": "boolean"}}},
}
LOG = {"method": "notifications/message", "params": {"level": "info", "data": "Still working"}}
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}, "logging": {}},
        "serverInfo": {"name": "flooding", "version": "1"},
    },
    "tools/list": {"tools": [TOOL]},
    "tools/call": {"content": []},
}
is_on, writing = threading.Event(), threading.Lock()


def send(message: dict[str, Any], times: int = 1) -> None:
    with writing:
        sys.stdout.write((json.dumps({"jsonrpc": "2.0", **message}) + "\n") * times)
        sys.stdout.flush()


def flood() -> None:
    while is_on.wait():
        send(LOG, 500)


threading.Thread(target=flood, daemon=True).start()
for request in map(json.loads, sys.stdin):
    if request.get("method") == "tools/call":
        is_on.clear()
    if "id" in request and request["method"] in RESULTS:
        send({"id": request["id"], "result": RESULTS[request["method"]]})
    elif "id" in request:
        send({"id": request["id"], "error": {"code": -32601, "message": "No such method"}})
    if request.get("params", {}).get("arguments", {}).get("on"):
        is_on.set()
