"""Everything outside the machine, as one web server: the shop, the person's chat and the monitor.

The shop knows no idempotency keys and takes whatever it is sent. Its log is the judge.
"""

import contextlib
import json
import random
import re
import secrets
import sys
import threading
import time
from collections import Counter, defaultdict
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from runwright.clock import now

THING = re.compile(r"\b[a-z]+-\d{8,}-[a-z]+\b")
LISTED = timedelta(days=21)


class Outside(ThreadingHTTPServer):
    def __init__(self, plan):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.log = defaultdict(list)
        """The times at which each write has arrived."""
        self.struck = Counter()
        self.key = secrets.token_hex(16)
        self.refusal = None
        """The status with which the shop answers everything, if any."""
        self.is_chat_down = False
        self.bad_items = set()
        self.last_ping = plan.begin
        self.machine = self.person = None
        self._plan, self._write_faults = plan, dict(plan.write_faults)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # A killed client is no news.
            super().handle_error(request, address)

    def expire_key(self):
        self.key = secrets.token_hex(16)

    def as_json(self, item):
        amount = {} if item.id in self.bad_items else {"amount": item.amount}
        return {"id": item.id, "at": item.at.timestamp(), **amount}

    def items(self, job):
        until = now()
        return [self.as_json(x) for x in self._plan.of(job) if until - LISTED < x.at <= until]

    def take_write(self, things, reply):
        planned = [self._write_faults.pop(each) for each in things if each in self._write_faults]
        fault = planned[0] if planned else ""
        self.struck.update(planned[:1])
        if not fault.endswith("before"):
            self._enter(things)
        if fault == "full disk after":
            self.machine.disk.fill()
        if fault in ("kill before", "kill after"):
            self.machine.kill()
        elif not fault.startswith("no reply"):
            reply(int(fault[:3]) if fault[:3].isdigit() else 200)
        if fault == "kill after the reply":
            time.sleep(random.uniform(0, 0.01))
            self.machine.kill()

    def take_message(self, message):
        if message["title"].endswith(" says"):
            self._enter(THING.findall(message["message"]))
        else:
            self.person.hear(message["title"], message["message"])

    def take_ping(self):
        self.last_ping = now()
        self.person.close("monitor")

    def _enter(self, things):
        for thing in things:
            self.log[thing].append(now())


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        outside, (_, place, *rest) = self.server, self.path.split("/")
        body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
        if place == "ping":
            outside.take_ping()
            self.reply(200)
        elif place == "chat":
            if not (is_down := outside.is_chat_down):
                outside.take_message(body)
            self.reply(503 if is_down else 200)
        elif outside.refusal:
            self.reply(outside.refusal)
        elif self.headers["authorization"] != f"Bearer {outside.key}":
            self.reply(401)
        elif place == "items":
            self.reply(200, outside.items(rest[0]))
        else:
            outside.take_write(body["things"].split(), self.reply)

    do_GET = do_POST

    def reply(self, status, data=None):
        body = json.dumps(data).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            if status == 429:
                self.send_header("Retry-After", "7200")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
