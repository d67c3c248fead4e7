"""An HTTP API on loopback. With a key, it answers only requests that carry it."""

import base64
import contextlib
import gzip
import hashlib
import json
import os
import random
import ssl
import subprocess
import threading
import zlib
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

CSV = b"city,rate\nOslo,11\nLima,4\n"
BLOCK = random.Random(0).randbytes(1_000_000)


@dataclass
class Seen:
    method: str
    target: str
    headers: Message
    body: bytes


class Api(ThreadingHTTPServer):
    """`with` serves it. `authority` is a `trustme.CA`; without one it speaks plain HTTP."""

    request_queue_size = 256

    def __init__(self, key=None, authority=None, names=("127.0.0.1", "localhost"), handler=None):
        super().__init__(("127.0.0.1", 0), handler or Handler)
        self.key = key
        self.go_on = threading.Event()
        self.reset()
        self.repositories = None
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if authority else 'http'}://{self.host}"
        self._tls = authority and ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if authority:
            authority.issue_cert(*names).configure_cert(self._tls)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.go_on.set()
        self.shutdown()
        self.server_close()

    def reset(self):
        """Forgets what it has seen, and ends the requests that it holds."""
        self.go_on.set()
        self.seen, self.connections, self.go_on = [], 0, threading.Event()

    def server_bind(self):
        """Its parent would look up the machine's name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def finish_request(self, request, address):
        self.connections += 1
        with (
            contextlib.suppress(OSError),
            self._tls.wrap_socket(request, server_side=True) if self._tls else request as peer,
        ):
            self.RequestHandlerClass(peer, address, self)

    @property
    def writes(self):
        return [each.body for each in self.seen if each.method not in ("GET", "HEAD")]


class Handler(BaseHTTPRequestHandler):
    """`/NAME` is served by `on_NAME`, with the query as its keywords."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        self.body = self._read_body()
        self.server.seen.append(Seen(self.command, self.path, self.headers, self.body))
        given = [query.pop("key", None), self.headers["X-Key"], self._authorization()]
        if self.server.key and self.server.key not in given:
            self.reply(401, b"no key", {"WWW-Authenticate": 'Basic realm="api"'})
        else:
            name = url.path.split("/")[1].partition(".")[0]
            getattr(self, f"on_{name}", lambda: self.reply(404, b"no such page"))(**query)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def log_message(self, *_):
        pass

    def reply(self, status, body, headers=None, reason=None):
        """A body that isn't bytes is sent in chunks, unless the headers give its length."""
        headers = dict(headers or {})
        if isinstance(body, bytes):
            headers.setdefault("Content-Length", len(body))
        is_chunked = "Content-Length" not in headers
        headers |= {"Transfer-Encoding": "chunked"} if is_chunked else {}
        lines = [f"HTTP/1.1 {status} {reason or self.responses[status][0]}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        head = "\r\n".join([*lines, "", ""]).encode("latin-1")
        if self.command == "HEAD" or isinstance(body, bytes):
            self.wfile.write(head + (b"" if self.command == "HEAD" else body))
            return
        self.wfile.write(head)
        for piece in body:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece) if is_chunked else piece)
        self.wfile.write(b"0\r\n\r\n" * is_chunked)

    def on_rates(self, **_):
        self.reply(200, CSV, {"Content-Type": "text/csv"})

    def on_packed(self):
        self.reply(200, gzip.compress(CSV), {"Content-Encoding": "gzip"})

    def on_status(self, code):
        self.reply(int(code), b"")

    def on_digest(self):
        self.reply(200, hashlib.sha256(self.body).hexdigest().encode())

    def on_redirect(self, to, code="302"):
        self.reply(int(code), b"", {"Location": to})

    def on_loop(self):
        self.reply(302, b"", {"Location": "/loop"})

    def on_echo(self, how="plain", **_):
        """Gives the request back, and so the key."""
        told = {"target": self.path, "headers": dict(self.headers), "body": self.body.decode()}
        told |= {"method": self.command, "login": self._authorization()}
        text, key = json.dumps(told).encode(), self.server.key or ""
        packed = gzip.compress(text)
        long = BLOCK + BLOCK[:48_570] + text + BLOCK
        body, headers = {
            "plain": (text, {}),
            "gzip": (packed, {"Content-Encoding": "gzip"}),
            "deflate": (zlib.compress(text), {"Content-Encoding": "deflate"}),
            "pieces": (_split(text, 3), {}),
            "gzip-pieces": (_split(packed, 5), {"Content-Encoding": "gzip"}),
            "long": (_split(long, 1 << 16), {"Content-Length": len(long)}),
            "brotli": (text, {"Content-Encoding": "br"}),
            "damaged": (packed[:-12], {"Content-Encoding": "gzip"}),
        }[how]
        self.reply(200, body, {"X-Echo": key, "Set-Cookie": f"k={key}", **headers}, f"OK {key}")

    def on_large(self, megabytes, chunked=""):
        length = {} if chunked else {"Content-Length": int(megabytes) * len(BLOCK)}
        self.reply(200, (BLOCK for _ in range(int(megabytes))), length)

    def on_events(self):
        def events():
            yield b"data: first\n\n"
            self.server.go_on.wait(60)
            yield b"data: last\n\n"

        self.reply(200, events())

    def on_hold(self):
        self.server.go_on.wait(60)
        self.reply(200, b"late")

    def on_release(self):
        """Lets the requests that are held go on."""
        self.server.go_on.set()
        self.reply(200, b"")

    def on_arrived(self, target):
        """Says whether a write to that target has come."""
        has_come = any((each.method, each.target) == ("POST", target) for each in self.server.seen)
        self.reply(200 if has_come else 404, b"")

    def on_hang_up(self):
        self.close_connection = True

    def on_last(self):
        """Closes the connection after its reply, and doesn't say so."""
        self.reply(200, b"bye")
        self.close_connection = True

    def on_cut(self):
        self.reply(200, iter([BLOCK] * 2), {"Content-Length": 3 * len(BLOCK)})
        self.close_connection = True

    def on_cut_short(self):
        self.reply(200, iter([b"{"]), {"Content-Length": 10})
        self.close_connection = True

    def on_garbage(self):
        self.wfile.write(f"{self.server.key}\r\n\r\n".encode())

    def on_git(self, **_):
        url = urlsplit(self.path)
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.repositories),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "PATH_INFO": url.path.removeprefix("/git"),
            "QUERY_STRING": url.query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "REMOTE_USER": "ada",
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        backend = ["git", "http-backend"]
        ran = subprocess.run(backend, input=self.body, env=variables, capture_output=True)
        head, _, body = ran.stdout.partition(b"\r\n\r\n")
        self.reply(200, body, dict(line.split(": ") for line in head.decode().split("\r\n")))

    def _authorization(self):
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        return base64.b64decode(token).decode().partition(":")[2] if scheme == "Basic" else token

    def _read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while not pieces or pieces[-1]:
            pieces.append(self.rfile.read(int(self.rfile.readline() or b"0", 16)))
            self.rfile.readline()
        return b"".join(pieces)


def _split(data, size):
    return (data[at : at + size] for at in range(0, len(data), size))
