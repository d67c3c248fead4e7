"""A loopback service that records each request and gives scripted replies, and short specs."""

import email
import email.policy
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
KEY = "k3y/of+the=entry"
HANG_UP = object()


@dataclass
class Seen:
    method: str
    target: str
    headers: email.message.Message
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def parts(self):
        """Each part of a multipart body: its name, filename, media type and content."""
        head = f"Content-Type: {self.headers['content-type']}\r\n\r\n".encode()
        message = email.message_from_bytes(head + self.body, policy=email.policy.HTTP)
        return [
            (
                part.get_param("name", header="content-disposition"),
                *(part.get_filename(), part["content-type"], part.get_payload(decode=True)),
            )
            for part in message.iter_parts()
        ]


def reply(body=None, status=200, **headers):
    """A scripted reply. A body that isn't bytes is sent as JSON."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if not isinstance(body, bytes):
        body, headers = json.dumps(body).encode(), {"content-type": "application/json"} | headers
    return status, {"content-length": len(body)} | headers, body


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if not name.startswith("do_"):
            raise AttributeError(name)
        return self.answer

    def answer(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        target = self.requestline.split(" ")[1]
        self.server.seen.append(seen := Seen(self.command, target, self.headers, body))
        scripted = self.server.replies.get(target.partition("?")[0], reply({"ok": True}))
        if (scripted := scripted(seen) if callable(scripted) else scripted) is HANG_UP:
            self.close_connection = True
            return
        status, headers, body = scripted
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        self.close_connection = headers["content-length"] != len(body)

    def log_message(self, *_):
        pass


class RecordingService(ThreadingHTTPServer):
    """`replies` maps a path to a reply, to `HANG_UP`, or to a function that gives either."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.replies = [], {}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that hangs up is part of some tests."""


def spec(paths, version="3.0.3", **more):
    key = "swagger" if version == "2.0" else "openapi"
    return {key: version, "info": {"title": "Shop", "version": "1"}, "paths": paths, **more}


def operation(name, *parameters, body=None, media="application/json", **more):
    if body is not None:
        more["requestBody"] = {"required": True, "content": {media: {"schema": body}}}
    return {"operationId": name, "parameters": parameters, **more}


def parameter(name, location="query", schema=TEXT, **more):
    return {"name": name, "in": location, "schema": schema, **more}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": required}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}
