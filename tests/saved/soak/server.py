"""A small MCP server on stdio that sends mail by SMTP, or inserts rows into Postgres.

Run it as `server.py mail FOLDER PORT` or `server.py db FOLDER URL`. A file in `FOLDER/faults`
names what goes wrong in the next write of that item. It speaks JSON-RPC by itself, since it starts
anew with each worker, and importing the SDK would take a second each time.
"""

import fcntl
import json
import os
import smtplib
import sys
import threading
from email.message import EmailMessage
from pathlib import Path

ROLE, FOLDER, ADDRESS = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
replying = threading.Lock()


def inbox(name):
    return {"messages": [json.loads(p.read_text()) for p in sorted(FOLDER.glob(f"in/{name}/*"))]}


def send(item, text):
    message = EmailMessage()
    message["Subject"] = item
    message.set_content(text)
    with smtplib.SMTP("127.0.0.1", int(ADDRESS), local_hostname="localhost") as smtp:
        smtp.send_message(message, "job@example.com", "ada@example.com")


def insert(item, text):
    import psycopg

    with psycopg.connect(ADDRESS) as connection:
        connection.execute("INSERT INTO sales VALUES (%s, %s)", (item, text))


def write(item, text):
    """Returns the tool's result, or None if the call is to hang."""
    planned, fault = FOLDER / "faults" / f"{ROLE} {item}", ""
    if planned.exists():
        fault = planned.read_text()
        planned.unlink()
    if fault == "error":
        return {"content": [{"type": "text", "text": "Try again later."}], "isError": True}
    if not fault.endswith("before"):
        with open(FOLDER / "sending") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            (send if ROLE == "mail" else insert)(item, text)
    if fault.startswith("crash"):
        os._exit(1)
    return None if fault.startswith("hang") else {"content": [{"type": "text", "text": "Done."}]}


def tool(name, *arguments, **more):
    properties = {each: {"type": "string"} for each in arguments}
    schema = {"type": "object", "properties": properties, "required": list(arguments)}
    return {"name": name, "inputSchema": schema, **more}


TOOLS = {
    "mail": [
        tool("send", "item", "text"),
        tool("inbox", "name", annotations={"readOnlyHint": True}),
    ],
    "db": [tool("insert", "item", "text")],
}


def answer(request):
    method, params = request["method"], request.get("params", {})
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": ROLE, "version": "1"}}
        reply = {"result": about | {"protocolVersion": params["protocolVersion"]}}
    elif method == "tools/list":
        reply = {"result": {"tools": TOOLS[ROLE]}}
    elif method != "tools/call":
        reply = {"error": {"code": -32601, "message": "Method not found"}}
    elif params["name"] == "inbox":
        reply = {"result": {"content": [], "structuredContent": inbox(**params["arguments"])}}
    elif result := write(**params["arguments"]):
        reply = {"result": result}
    else:
        return
    with replying:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


if __name__ == "__main__":
    for line in sys.stdin:
        if "id" in (request := json.loads(line)):
            threading.Thread(target=answer, args=[request], daemon=True).start()
