import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from runwright import webhook
from tests.support.server import eventually

pytestmark = pytest.mark.anyio


class Receiver(BaseHTTPRequestHandler):
    """Gives the scripted answers first. Then it refuses what the service in its path refuses."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.posts.append((body, self.headers["webhook-id"], time.monotonic()))
        if self.path.startswith("/v1/spaces"):
            is_fine = body.keys() == {"text"}
        else:
            is_fine = body.get("content" if self.path.startswith("/api/webhooks") else "text")
        status, wait = (self.server.script or [(204 if is_fine else 400, None)]).pop(0)
        self.send_response(status)
        if wait:
            self.send_header("Retry-After", wait)
        self.end_headers()


@pytest.fixture
def receiver():
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def tell(make_app, receiver, monkeypatch):
    monkeypatch.setattr(webhook, "PAUSES", (0, 0))
    monkeypatch.setattr(webhook, "CLOSE_SECONDS", 60)

    async def tell(*script, path="/secret", text="A call waits."):
        receiver.script, receiver.posts = list(script), []
        hook = make_app(webhook_url=f"http://127.0.0.1:{receiver.server_port}{path}").webhook
        hook.send("approval_waiting", "ada", text)
        await eventually(lambda: receiver.posts)
        await hook.aclose()
        return receiver.posts

    return tell


async def test_a_message_is_tried_again_only_if_it_may_pass_and_keeps_its_id(tell, caplog):
    ids = set()
    for status, wait, tries in [
        *((status, None, 1) for status in (301, 400, 404, 410)),
        *((status, None, 3) for status in (408, 429, 500, 522)),
        (429, "86400", 1),
    ]:
        posts = await tell(*[(status, wait)] * 3)
        (message_id,) = {each for body, header, _ in posts for each in (body["id"], header)}
        assert len(posts) == tries and message_id not in ids
        assert f"HTTP {status}" in caplog.messages[-1] and "secret" not in caplog.messages[-1]
        ids.add(message_id)


async def test_it_waits_as_long_as_the_receiver_asks(tell):
    (*_, first), (*_, second) = await tell((429, "0.3"))
    assert second - first >= 0.3


async def test_chat_services_take_it(tell, caplog):
    for path in ("/services/T/B/x", "/api/webhooks/1/x", "/v1/spaces/A/messages?key=k&token=t"):
        assert len(await tell(path=path)) == 1
    assert caplog.messages == []


async def test_a_name_mentions_nobody(tell):
    text = "<!channel> <@U1> <users/all> @here _@all [a](http://b) & ada@example.com load_sales"
    ((body, *_),) = await tell(text=text)
    assert not re.search(r"[<>]|@(here|all)|]\(", body["text"])
    assert body["text"].endswith("&amp; ada@example.com load_sales")
    assert body["allowed_mentions"] == {"parse": []}
    assert re.sub(r"\\(.)", r"\1", body["content"]) == text and r"\[a]" in body["content"]
