"""A web server that plays a chat service, a monitor or an upstream, and ways to fire a job."""

import json
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.saved import support as saved
from tests.support.server import PATIENCE_SECONDS, eventually

CHECK = """
    from sandbox_py import state
    def main(label: str = ""):
        if state.get("broken"):
            raise KeyError(f"title, in {label} @everyone [a](http://b)\\u202e")
"""


class Receiver(ThreadingHTTPServer):
    """`taken[path]` has the bodies that it accepted. `status[path]` makes it refuse."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.status, self.headers, self.refuses = {}, {}, None
        self.taken, self.tries = defaultdict(list), defaultdict(list)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def apprise(self, path):
        """Apprise would give up after 4 s, and the message would then come twice."""
        return f"json://{self.host}/{path}?cto={PATIENCE_SECONDS}&rto={PATIENCE_SECONDS}"

    def url(self, path):
        return f"http://{self.host}/{path}"

    def titles(self, path="chat"):
        return [each["title"] for each in self.taken[path]]

    async def gets(self, count, path="chat"):
        """The `count`th body, once it has come."""
        await eventually(lambda: len(self.taken[path]) >= count)
        return self.taken[path][count - 1]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        path = self.path[1:].partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
        status = self.server.status.get(path, 200)
        if self.server.refuses and self.server.refuses in str(body):
            status = 400
        self.server.tries[path].append((body, self.headers))
        if status == 200:
            self.server.taken[path].append(body)
        self.send_response(status)
        for header in (self.server.headers | {"Content-Length": "0"}).items():
            self.send_header(*header)
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


async def fire(app, schedule, user="ada"):
    return await saved.fire(app, schedule.schedule_id, user)


async def kinds(app, user="ada"):
    return [each.kind for each in await app.incidents.open(user)]


async def passes(clock, probe, **step):
    """Moves the clock on in steps until `probe` gives something."""

    def look():
        return probe() or clock.advance(**step)

    return await eventually(look)
