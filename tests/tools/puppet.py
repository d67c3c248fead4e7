"""A server of the older generation that starts at once and misbehaves on request.

Its one argument is JSON: `tools` to list, a `journal` file for what it is sent, and quirks.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time

OPTIONS = json.loads(sys.argv[1]) if sys.argv[1:] else {}
BUILT_IN = ["echo", "pid", "sleep", "die", "fail", "text", "learn", "environment", "child"]
PAGE_SIZE = OPTIONS.get("page_size", 4)
if "tools_file" in OPTIONS:
    with open(OPTIONS["tools_file"], encoding="utf-8") as file:
        OPTIONS["tools"] = json.load(file)
tools = [
    {"inputSchema": {"type": "object"}, **({"name": tool} if isinstance(tool, str) else tool)}
    for tool in OPTIONS.get("tools", BUILT_IN)
] + OPTIONS.get("raw_tools", [])
writing = threading.Lock()
barrier = threading.Barrier(OPTIONS.get("meet", 1))


def send(**message):
    with writing:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value, **more):
    return {"content": [{"type": "text", "text": value}], **more}


def learn(name, announce=False, **more):
    """Adds or replaces a tool. A `schema` of None removes it."""
    tools[:] = [tool for tool in tools if tool["name"] != name]
    if schema := more.get("schema", {"type": "object"}):
        tools.append({"name": name, "inputSchema": schema})
    if announce:
        send(method="notifications/tools/list_changed")


def run(name, arguments):
    match name:
        case "pid":
            return text(json.dumps([os.getpid(), os.getcwd()]))
        case "sleep":
            time.sleep(arguments["seconds"])
        case "meet":
            barrier.wait(30)
        case "die":
            print("out of cheese", file=sys.stderr, flush=True)
            os._exit(3)
        case "fail":
            return text("no such order", isError=True)
        case "text":
            return text(json.loads(arguments["json"]) * arguments.get("times", 1))
        case "raw":
            return arguments["result"]
        case "learn":
            learn(**arguments)
        case "environment":
            return text(json.dumps(dict(os.environ)))
        case "child":
            return text(json.dumps([subprocess.Popen(["sleep", "600"]).pid]))
    return {"content": [], "structuredContent": {"tool": name, "arguments": arguments}}


def answer(request):
    params = request.get("params", {})
    match request["method"]:
        case "initialize":
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": {"name": "puppet", "version": "1", **OPTIONS.get("info", {})},
            }
        case "tools/list":
            start = int(params.get("cursor", 0))
            end = start + PAGE_SIZE
            more = {"nextCursor": str(end)} if end < len(tools) else {}
            result = {"tools": tools[start:end], **more}
        case "tools/call" if params["name"] == "deep":
            depth = params["arguments"]["depth"]
            result = '"result":{"content":[],"structuredContent":{"a":%s}}' % (
                "[" * depth + "]" * depth
            )
            parts = [result, '"jsonrpc":"2.0"', f'"id":{request["id"]}']
            return print("{" + ",".join(parts[:: params["arguments"]["order"]]) + "}", flush=True)
        case "tools/call" if params["name"] == "line":
            print(params["arguments"]["text"], flush=True)
            result = text("the answer")
        case "tools/call":
            result = run(params["name"], params.get("arguments", {}))
        case _ if OPTIONS.get("strict"):
            os._exit(1)
        case _:
            return send(id=request["id"], error={"code": -32601, "message": "Method not found"})
    return send(id=request["id"], result=result)


def note(event):
    if "journal" in OPTIONS:
        with open(OPTIONS["journal"], "a") as journal:
            print(json.dumps(event), file=journal)


if OPTIONS.get("stubborn"):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
note({"method": "start"})
if "crash" in OPTIONS:
    sys.exit(f"can't log in with {os.environ.get(OPTIONS['crash'])}")
print("A banner that is no JSON", flush=True)
for line in sys.stdin:
    note(message := json.loads(line))
    if "id" in message and not OPTIONS.get("mute"):
        threading.Thread(target=answer, args=(message,), daemon=True).start()
if OPTIONS.get("stubborn"):
    time.sleep(600)
