"""A request passes the same gate as a tool call, by either way."""

import asyncio
import hashlib

import pytest

from tests.approvals.support import answer, outwait, waiting
from tests.approvals.test_runs import RunsCode, suspended
from tests.approvals.test_runs import start as submit
from tests.network.support import CORE, cell, needs_bubblewrap, plan, record, source
from tests.saved.support import call, save
from tests.support.server import eventually, serve_http

pytestmark = pytest.mark.anyio

SENDERS = {
    "fetch": """
        async def send(method, url, body=None, **headers):
            try:
                reply = await fetch(url, method=method, content=body, headers=AUTH | headers)
            except FetchError as error:
                return str(error)
            return reply.status and reply.text
    """,
    "proxy": """
        import urllib.error, urllib.request
        async def send(method, url, body=None, **headers):
            request = urllib.request.Request(url, body, AUTH | headers, method=method)
            try:
                return urllib.request.urlopen(request).read().decode()
            except urllib.error.HTTPError as error:
                return error.read().decode().strip()
    """,
}


@pytest.fixture(params=["fetch", pytest.param("proxy", marks=needs_bubblewrap)])
def sender(request):
    return SENDERS[request.param]


def digest(body):
    return hashlib.sha256(body).hexdigest()


async def test_read_only_refuses_all_but_get_and_head(start, api, sender):
    code = """
        methods = ["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS"]
        answers = [await send(method, f"{API}/digest") for method in methods]
        return *answers, await send("GET", API, **{"X-HTTP-Method-Override": "DELETE"})
    """
    app = start(read_only=True)
    got, head, *refusals = await plan(app, sender + code, api=api)
    assert (got, head) == (digest(b""), "")
    assert all("--read-only" in each for each in refusals)
    assert [each.method for each in api.seen] == ["GET", "HEAD"]
    assert (await record(app))[:3] == [
        (api.host, "GET", 200, "ok"),
        (api.host, "HEAD", 200, "ok"),
        (api.host, "POST", None, "refused"),
    ]


async def test_a_write_waits_for_a_person_with_the_clock_stopped(start, api, sender):
    code = """
        await send("GET", f"{API}/rates")
        print(await send("POST", f"{API}/digest", b"pay 5"))
        print(await send("PUT", f"{API}/digest", bytes(2_000_000)))
        print(await send("DELETE", f"{API}/digest"))
    """
    app = start(confirm="writes")
    running = asyncio.create_task(cell(app, sender + code, timeout=60, api=api))
    (asked,) = await waiting(app)
    assert (asked.server, asked.tool, asked.arguments["body"]) == (api.host, "POST", "pay 5")
    assert asked.arguments["url"] == f"{api.url}/digest" and CORE not in asked.model_dump_json()
    await outwait(app, asked, 60)
    assert not running.done() and api.writes == []
    await answer(app, asked)
    (asked,) = await waiting(app)
    assert asked.arguments["body"]["sha256"] == digest(bytes(2_000_000))
    await answer(app, asked)
    await answer(app, *await waiting(app), approve=False, reason="Keep it\r\nX: é")
    assert (await running).stdout == (
        f"{digest(b'pay 5')}\n{digest(bytes(2_000_000))}\nDenied by the user: Keep it\r\nX: é\n"
    )
    assert len(api.writes) == 2


@needs_bubblewrap
async def test_a_client_that_gives_up_withdraws_its_write(start, api, monkeypatch):
    monkeypatch.setattr("runwright.network.retries.RETRY_SECONDS", 0.1)
    code = """
        import http.client, time
        client = http.client.HTTPSConnection(API.removeprefix("https://"))
        client.request("POST", "/digest", bytes(900_000), AUTH)
        while not os.path.exists("give up"):
            time.sleep(0.02)
        client.close()
        time.sleep(60)
    """
    app = start(confirm_tools=[f"{api.host}.POST"])
    running = asyncio.create_task(cell(app, code, api=api))
    await waiting(app)
    (app.sandbox.workspace("n").work / "give up").touch()
    await waiting(app, 0)
    assert await eventually(lambda: record(app)) == [(api.host, "POST", None, "refused")]
    assert not running.done() and api.connections == 0
    running.cancel()


async def test_a_replayed_run_repeats_no_request(start, api, sender):
    code = """
        seen = await send("GET", f"{API}/echo")
        first = await send("POST", f"{API}/echo?how=pieces", b"one")
        second = await send("POST", f"{API}/digest", seen.encode() + bytes(2_000_000))
        return json.loads(first)["body"], len(second)
    """
    app = start(confirm="writes", approval_hold=0)
    app.evals = RunsCode(app)
    run_id = await submit(app, source(sender + code, api=api))
    ending = asyncio.create_task(app.runs.wait_or_cancel("ada", run_id))
    for _ in range(2):
        await answer(app, *await suspended(app, run_id))
    assert (await ending).data == {"result": ["one", 64], "attempt": 3}
    assert [each.method for each in api.seen] == ["GET", "POST", "POST"]


async def test_runwrights_own_server_refuses_code_even_if_it_is_listed(make_app, home, sender):
    with serve_http(home) as server:
        token = await server.token("ada")
        code = f"""
        AUTH["Authorization"] = "Bearer {token}"
        return [await send("GET", "{server.url}" + path) for path in ("/healthz", "/notebooks")]
        """
        answers = await plan(make_app(allow_host=["127.0.0.1"]), sender + code)
    assert all("runwright's own server" in each for each in answers)


async def test_a_job_is_asked_about_a_write_that_a_gateway_lost_track_of(start, api):
    code = """
        from sandbox_py import each

        async def main():
            "Post once."
            await each([1], lambda n: fetch(f"{API}/status?code=504", json=n, headers=AUTH))
    """
    app = start()
    await save(app, "poster", source(code, api=api), uses=[f"host:{api.host}"])
    for _ in range(2):
        assert "1 item failed" in (await call(app, "poster"))["error"]
    (asked,) = await waiting(app)
    await answer(app, asked, skip=True)
    assert (await call(app, "poster"))["successful"]
    assert asked.kind == "outcome" and [each.method for each in api.seen] == ["POST"]
