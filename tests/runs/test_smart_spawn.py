"""Against a loopback stand-in for Smart Spawn's API."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

pytestmark = pytest.mark.anyio

DUNE, CORA = {"id": "openrouter/dune/small"}, {"id": "openrouter/cora/medium"}
TASKS = [
    {"id": "x", "description": "part x", "model": DUNE, "wave": 0, "dependsOn": []},
    {"id": "y", "description": "part y", "model": CORA, "wave": 1, "dependsOn": ["x"]},
]
STEPS = [{"step": 1, "task": "part x", "model": DUNE}, {"step": 2, "task": "part y", "model": CORA}]
REPLIES = {
    "/pick": {"data": DUNE | {"reason": "thrifty"}},
    "/recommend": {"data": [{"model": DUNE, "reason": "a"}, {"model": CORA, "reason": "b"}]},
    "/decompose": {"decomposed": True, "steps": STEPS},
    "/swarm": {"decomposed": True, "dag": {"tasks": TASKS}},
    "/roles/compose": {"fullPrompt": "the composed prompt"},
    "/status": {},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        task = dict(parse_qsl(url.query)).get("task", "")
        reply = self.server.replies.get(url.path)
        self.server.keys.append(self.headers.get("Authorization"))
        self.send_response(
            400 if len(task) > 200 or "\n" in task else 404 if reply is None else 200
        )
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def smart_spawn():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.replies, http.keys = dict(REPLIES), []
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield http
        http.shutdown()


@pytest.fixture
def app(make_app, server, smart_spawn):
    return make_app(
        **server.settings, smart_spawn_api_url=f"http://127.0.0.1:{smart_spawn.server_port}"
    )


async def test_it_picks_splits_and_composes(ask, app, server, smart_spawn):
    run = await ask("a long\ntask " * 50, role={"persona": "poet"})
    assert (run.nodes[0].model, run.nodes[0].detail["reason"]) == (
        "dune/small",
        "Smart Spawn: thrifty",
    )
    assert server.requests[0].text == "the composed prompt"
    for options in (
        {"mode": "collective", "collectiveCount": 2},
        {"mode": "plan"},
        {"mode": "swarm"},
    ):
        run = await ask(**options)
        assert [node.model for node in run.nodes] == ["dune/small", "cora/medium", "dune/small"]
    assert (await app.runs.health()).smart_spawn_api_reachable
    assert set(smart_spawn.keys) == {None}


@pytest.mark.parametrize(
    "replies", [{}, {"/pick": {"data": {"id": "no/such"}}, "/swarm": [], "/roles/compose": {}}]
)
async def test_when_it_fails_the_work_is_done_locally(ask, app, server, smart_spawn, replies):
    smart_spawn.replies = replies
    server.queue('["only part"]')
    run = await ask(mode="swarm", role={"persona": "poet"})
    assert run.merged_output == "Answer from acme/large"
    assert "poet" in server.requests[-1].text
    types = [event.type for event in await app.runs.events("ada", run.run_id)]
    assert types.count("smart_spawn_fallback") == 3
    assert not (await app.runs.health()).smart_spawn_api_reachable
