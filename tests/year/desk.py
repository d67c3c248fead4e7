"""An MCP server on stdio in front of the shop: `desk.py URL`, with the key in `KEY`.

It speaks JSON-RPC by itself, since importing the SDK would take a second at each start. When it
can't tell whether the shop has taken a write, it crashes rather than report a failure.
"""

import json
import os
import sys
from http.client import HTTPConnection


def tool(name, *arguments, **more):
    properties = {each: {"type": "string"} for each in arguments}
    schema = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"name": name, "inputSchema": schema, **more}


TOOLS = [
    tool("items", "name", annotations={"readOnlyHint": True}),
    tool("send", "things", "text"),
    tool("refund", "things", "text"),
]


def call(name, arguments):
    shop = HTTPConnection(sys.argv[1].removeprefix("http://"))
    path = f"/items/{arguments['name']}" if name == "items" else "/send"
    key = {"Authorization": f"Bearer {os.environ['KEY']}"}
    try:
        shop.request("POST", path, json.dumps(arguments), key)
        reply = shop.getresponse()
    except OSError:
        os._exit(1)
    if reply.status == 502:
        os._exit(1)
    if reply.status != 200:
        return {"content": [{"type": "text", "text": f"HTTP {reply.status}"}], "isError": True}
    return {"content": [], "structuredContent": {"items": json.load(reply)}}


def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "desk", "version": "1"}}
        return {"result": about | {"protocolVersion": params["protocolVersion"]}}
    if method == "tools/list":
        return {"result": {"tools": TOOLS}}
    if method == "tools/call":
        return {"result": call(params["name"], params["arguments"])}
    return {"error": {"code": -32601, "message": "Method not found"}}


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            reply = answer(request["method"], request.get("params", {}))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
