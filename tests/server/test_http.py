"""What `serve --http` adds: tokens, guards, limits, draining, and what operators watch."""

import json
import signal
import socket

import anyio
import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import create_engine, make_url, text

from tests.server.sample import OPTIONS
from tests.server.sample.gate import Gate
from tests.support.server import GENERATIONS, run_cli, serve, serve_http
from tests.support.tasks import TaskClient

pytestmark = pytest.mark.anyio

PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
RATE_LIMIT = 30


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def server(shared_home):
    limits = {"rate_limit": RATE_LIMIT, "body_limit": "64KiB"}
    names = {"allowed_hosts": "Work.Example:443", "allowed_origins": "https://app.example/"}
    with serve_http(shared_home, **limits, **names, **OPTIONS) as server:
        yield server


@pytest.fixture(scope="module")
def http():
    with httpx2.Client(timeout=60) as client:
        yield client


@pytest.fixture
async def post(server, http, request):
    """Sends to /mcp, by default a ping with a token of this test's own user."""
    own_token = await server.token(request.node.name)

    def post(token=own_token, content=None, **headers):
        headers |= {"Accept": "application/json, text/event-stream"}
        headers |= {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        return http.post(f"{server.url}/mcp", content=content or json.dumps(PING), headers=headers)

    return post


def test_it_binds_to_loopback_and_says_how_to_make_a_token(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert "runwright token create" in server.wait_for_log("no token yet")["message"]


async def test_every_request_needs_a_token(post):
    assert post().status_code == 200
    for token in (None, "rw_wrong"):
        response = post(token)
        assert response.status_code == 401
        assert response.headers["www-authenticate"].startswith("Bearer")
        assert "runwright token create" in response.json()["error"]["message"]


async def test_a_token_is_stored_hashed_and_stops_once_revoked(server, shared_home, post):
    token = run_cli(shared_home, "token", "create", "Grace").stdout.removesuffix("\n")
    assert post(token).status_code == 200
    listed = run_cli(shared_home, "token", "list", "--json").stdout
    (entry,) = [each for each in json.loads(listed) if each["user"] == "grace"]
    secret = token.rpartition("_")[2]
    stored = b"".join(file.read_bytes() for file in shared_home.glob("runwright.db*"))
    assert entry["id"].encode() in stored
    assert secret not in listed + json.dumps(server.logs()) and secret.encode() not in stored

    assert run_cli(shared_home, "token", "revoke", entry["id"]).returncode == 0
    assert post(token).status_code == 401
    assert post().status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "work.example"}, 200),
        ({"Host": "other.example"}, 421),
        ({"Host": "localhost.other.example"}, 421),
        ({"Host": "[bad"}, 421),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://work.example"}, 200),
        ({"Origin": "https://app.example"}, 200),
        ({"Origin": "https://app.example.other.example"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
async def test_host_and_origin_are_checked(post, headers, status):
    assert post(**headers).status_code == status


def test_an_allowed_origin_passes_a_browsers_preflight(server, http):
    asked = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    response = http.options(f"{server.url}/mcp", headers=asked)
    assert response.headers["access-control-allow-origin"] == "https://app.example"


async def test_a_large_body_is_refused_with_or_without_a_declared_length(post):
    body = json.dumps(PING).encode().ljust(65 * 1024)
    assert "--body-limit" in post(content=body).json()["error"]["message"]
    assert post(content=iter([body])).status_code == 413
    assert post(content=body[: 64 * 1024]).status_code == 200


async def test_a_body_that_is_no_json_is_a_bad_request(post):
    assert post(content=b"{nope").status_code == 400
    assert post(content=b"[" * 10_000).status_code == 400


async def test_the_rate_is_limited_for_each_user(server, post, request):
    second_token = await server.token(request.node.name)
    assert {post().status_code for _ in range(RATE_LIMIT)} == {200}
    response = post(second_token)
    assert response.status_code == 429
    assert 1 <= int(response.headers["retry-after"]) <= 60
    assert post(await server.token("someone else")).status_code == 200


async def test_calls_are_logged_and_counted(server, http):
    async with server.connect("watched") as session:
        assert (await session.call("whoami"))["value"]["kernels"] == 8
        await session.refused("echo", text="private words", run_id="run-7")
    lines = [line for line in server.logs() if line.get("user") == "watched"]
    assert [(line["tool"], line["outcome"], line.get("run_id")) for line in lines] == [
        ("whoami", "ok", None),
        ("echo", "refused", "run-7"),
    ]
    assert "private words" not in json.dumps(lines)

    scraped = http.get(f"{server.url}/metrics").text
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(scraped)
        for sample in family.samples
    }
    assert values["runwright_tool_calls_total", "refused", "echo"] == 1
    assert values["runwright_tool_seconds_count", "whoami"] == 1
    assert values["runwright_runs", "queued"] == values[("runwright_live_kernels",)] == 0
    assert "watched" not in scraped


async def test_health_follows_the_database(home, postgres_url, http):
    url = make_url(postgres_url).set(drivername="postgresql+psycopg")
    admin = create_engine(url.set(database="postgres"), isolation_level="AUTOCOMMIT")
    with serve_http(home, database_url=postgres_url, **OPTIONS) as server, admin.connect() as sql:
        health = f"{server.url}/healthz"
        bearer = {"Authorization": f"Bearer {await server.token('ada')}"}
        assert http.get(health, headers={"Host": "probe"}).json() == {"status": "ok"}

        sql.execute(text(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS false"))
        end_all = "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = :db"
        sql.execute(text(end_all), {"db": url.database})
        assert http.get(health).status_code == 503
        assert http.post(f"{server.url}/mcp", json=PING, headers=bearer).status_code == 503
        assert http.get(f"{server.url}/metrics").status_code == 200

        sql.execute(text(f"ALTER DATABASE {url.database} ALLOW_CONNECTIONS true"))
        assert http.get(health).status_code == 200
    admin.dispose()


def test_it_refuses_to_serve_without_a_jail(home):
    refused = run_cli(home, "serve", "--http", sandbox="none", port=0)
    assert refused.returncode == 2
    assert "RUNWRIGHT_SANDBOX=none" in refused.stderr


def test_a_taken_port_is_explained(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = run_cli(home, "serve", "--http", "--port", taken.getsockname()[1])
    assert refused.returncode == 1
    assert "--port" in refused.stderr and "Traceback" not in refused.stderr


async def test_sigterm_lets_calls_and_tasks_finish(home, tmp_path):
    *call_gates, task_gate = (Gate(tmp_path / name) for name in "abc")
    results = []

    async def call(generation, gate):
        async with server.connect(generation=generation) as session:
            await session.client.list_tools()  # Or the client asks for it after the result.
            results.append(await session.call("gate", **gate.arguments))

    with serve_http(home, drain_timeout=120, **OPTIONS) as server:
        async with server.connect(tasks=True) as session:
            task_id = await TaskClient(session).start("gate", **task_gate.arguments)
        async with anyio.create_task_group() as calls:
            for generation, gate in zip(GENERATIONS, call_gates, strict=True):
                calls.start_soon(call, generation, gate)
                await gate.reached()
            server.process.send_signal(signal.SIGTERM)
            server.wait_for_log("Draining")
            await anyio.sleep(1)
            for gate in call_gates:
                gate.open()
        await anyio.sleep(0.5)
        task_gate.open()
        assert server.process.wait(60) == 0
    assert results == [{"value": "through"}] * 2
    async with serve(home, "--user", "ada", tasks=True, **OPTIONS) as session:
        assert (await TaskClient(session).get(task_id))["status"] == "completed"


@pytest.mark.parametrize("drain_timeout", [0.1, 600], ids=["by its timeout", "by a second signal"])
async def test_draining_is_cut_short(home, gate, drain_timeout):
    with serve_http(home, drain_timeout=drain_timeout, **OPTIONS) as server:
        async with server.connect(tasks=True) as session:
            await TaskClient(session).start("gate", **gate.arguments)
        await gate.reached()
        server.process.terminate()
        if drain_timeout > 60:
            server.wait_for_log("Draining")
            server.process.terminate()
        assert server.process.wait(60) == 0
        assert [line for line in server.logs() if line["level"] == "error"] == []
    await gate.cleaned_up()
