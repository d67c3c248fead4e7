"""No client's retry repeats a write, or asks a person twice."""

import asyncio
from collections import Counter

import pytest

from tests.approvals.support import answer, waiting
from tests.approvals.test_runs import RunsCode, suspended
from tests.approvals.test_runs import start as submit
from tests.network.support import cell, needs_bubblewrap, plan, record, script, source
from tests.support.server import eventually

pytestmark = [pytest.mark.anyio, needs_bubblewrap]

CLIENTS = """
    import contextlib, httpx, requests, subprocess, urllib3, uuid
    from concurrent.futures import ThreadPoolExecutor
    def patience(url):
        return 1 if "/hold" in url or "/events" in url else 60
    def curl(url):
        options = f"-sfL --retry 1 --retry-all-errors -m {patience(url)} -F who=curl".split()
        subprocess.run(["curl", *options, url], capture_output=True)
    def sdk(url):
        client = openai.OpenAI(api_key="none", timeout=patience(url), max_retries=1)
        client.post(url, cast_to=object, body={"who": "sdk"})
    def retry(url):
        session = requests.Session()
        policy = urllib3.Retry(1, allowed_methods=None, status_forcelist=range(400, 600))
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=policy))
        session.post(url, "retry", timeout=patience(url))
    def loop(url):
        for attempt in range(2):
            headers = {"traceparent": uuid.uuid4().hex, "X-Retry-Count": str(attempt)}
            try:
                options = {"timeout": patience(url), "verify": False, "follow_redirects": True}
                reply = httpx.post(url, files={"who": b"a"}, headers=headers, **options)
                return reply.raise_for_status()
            except httpx.HTTPError:
                pass
    def node(url):
        js = '''for (const _ of [1, 2]) try {
            const request = new Request(process.argv[1], { method: "POST", body: "node" });
            const signal = AbortSignal.timeout(process.argv[2] * 1000);
            const reply = await fetch(request, { signal });
            await reply.text();
            if (reply.ok) break;
        } catch {}'''
        subprocess.run(["node", "--input-type=module", "-e", js, url, str(patience(url))])
    def send(client, target):
        # Under load, a client can give up before the proxy has read its request.
        while True:
            with contextlib.suppress(Exception):
                client(PLAIN + target)
            if requests.get(f"{PLAIN}/arrived", {"target": target}).ok:
                break
    def send_all(clients, faults):
        with ThreadPoolExecutor(40) as pool:
            for client in clients:
                for fault in faults:
                    pool.submit(send, client, "/" + fault.replace("WHO", client.__name__))
"""
FAULTS = ["hang_up/WHO", "cut/WHO", "cut_short/WHO", "hold/WHO", "events/WHO"]
FAULTS += ["redirect/WHO?code=303&to=/hang_up/WHO"]


@pytest.fixture(scope="module")
def grants(plain):
    return {"allow_host": [plain.host], "confirm": "off"}


def posts(mock):
    return Counter(each.target for each in mock.seen if each.method == "POST")


def once_each(clients, faults):
    return {"/" + fault.replace("WHO", who): 1 for who in clients for fault in faults}


async def test_clients_that_retry_on_anything_send_a_write_once(app, plain):
    code = f"{CLIENTS}\n    import openai\n    send_all([curl, sdk, retry, loop], {FAULTS})"
    await plan(app, code + f"\n    send_all([node], {FAULTS})", plain=plain)
    assert posts(plain) == once_each(["curl", "sdk", "retry", "loop", "node"], FAULTS)


async def test_that_holds_in_a_run_and_in_a_cell_but_the_next_cell_sends_anew(app, plain):
    code = f"{CLIENTS}\n    send_all([retry, loop], {FAULTS})"
    app.evals = RunsCode(app)
    run_id = await submit(app, source(code, plain=plain))
    assert (await app.runs.wait_or_cancel("ada", run_id)).data["attempt"] == 1
    assert posts(plain) == once_each(["retry", "loop"], FAULTS)
    for count in (1, 2):
        ran = await cell(app, f"{CLIENTS}\n    send_all([retry], ['hang_up'])", plain=plain)
        assert posts(plain)["/hang_up"] == count and "Outcome unknown" in ran.stderr


async def test_a_retry_gets_the_first_reply_and_then_the_write_can_be_made_anew(app, plain):
    code = """
        import contextlib, requests, time
        while not requests.get(f"{PLAIN}/arrived?target=/hold").ok:
            with contextlib.suppress(requests.Timeout):
                requests.post(f"{PLAIN}/hold", "a", timeout=0.2)
        with requests.post(f"{PLAIN}/events", "a", stream=True):
            time.sleep(0.5)  # A client that leaves at once may have all that it needs.
        requests.get(f"{PLAIN}/release")
        for path in ("hold", "hold", "events"):
            reply = requests.post(f"{PLAIN}/{path}", "a")
            print(reply.status_code, reply.headers.get("Runwright-Outcome", reply.text))
        print(requests.post(f"{PLAIN}/events", "a", headers={"Idempotency-Key": "2"}).status_code)
    """
    ran = await cell(app, code, plain=plain)
    assert ran.stdout.splitlines() == ["200 late", "200 late", "424 ok", "200"]
    assert posts(plain) == {"/hold": 2, "/events": 2} and "taken for a retry" in ran.stderr


async def test_writes_that_are_meant_twice_are_sent_twice(app, plain):
    code = """
        import requests
        from concurrent.futures import ThreadPoolExecutor
        paths = ["digest", "status?code=429", "status?code=503", "redirect?to=/rates"]
        for path in [*paths, "large?megabytes=2&chunked=1"] * 2:
            requests.post(f"{PLAIN}/{path}", "a")
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: requests.post(f"{PLAIN}/echo", "a"), range(2)))
        await asyncio.gather(*(fetch(f"{PLAIN}/rates", content="a") for _ in range(2)))
        for _ in range(2):
            with requests.post(f"{PLAIN}/echo?how=pieces", "a", stream=True) as unread:
                unread.raise_for_status()
    """
    await plan(app, code, plain=plain)
    assert list(posts(plain).values()) == [2] * 8


@pytest.mark.parametrize("confirm_tools", [[], ["other"]], ids=["streamed", "held on disk"])
async def test_a_large_upload_is_sent_once(start, plain, confirm_tools):
    code = """
        import requests
        def upload(start):
            return requests.post(f"{PLAIN}/hang_up", files={"a": start + bytes(2_000_000)})
        return [upload(start).status_code for start in (b"a", b"a", b"b")]
    """
    assert await plan(start(confirm_tools=confirm_tools), code, plain=plain) == [424] * 3
    assert posts(plain) == {"/hang_up": 2}


async def test_fetch_sends_no_retry_either(app, plain):
    code = """
        url = f"{PLAIN}/hold/python"
        for path in ("hang_up", "hold/timeout") * 2:
            assert (await failure(f"{PLAIN}/{path}", content="a", timeout=1)).startswith("unknown")
        first = asyncio.ensure_future(fetch(url, content="a"))
        while not (await fetch(f"{PLAIN}/arrived?target=/hold/python")).ok:
            await asyncio.sleep(0.02)
        first.cancel()
        await asyncio.gather(first, return_exceptions=True)
        await asyncio.gather(asyncio.wait_for(fetch(url, content="a"), 0.3), return_exceptions=True)
    """
    await plan(app, code, plain=plain)
    code = f"""
        import {{ fetch }} from "runwright";
        const send = (signal) => fetch("{plain.url}/hold", {{ method: "POST", body: "a", signal }});
        await send(AbortSignal.timeout(300)).catch(() => fetch("{plain.url}/release"));
        console.log(await (await send()).text());
    """
    assert (await script(app, code)).stdout == "late\n"
    assert list(posts(plain).values()) == [1] * 4


TRIES = """
    import http.client, requests, time, uuid
    def send(attempt):
        headers = {"X-Stainless-Retry-Count": str(attempt), "traceparent": uuid.uuid4().hex}
        made = requests.Request("POST", PLAIN, headers, files={"a": "b"}).prepare()
        client = http.client.HTTPConnection(PLAIN.removeprefix("http://"))
        client.request("POST", "/rates", made.body, made.headers)
        return client
    def give_up_once_asked(client):
        while not os.path.exists("asked"):
            time.sleep(0.02)
        client.close()
"""


async def first_question(app):
    """Gives the approval that waits, and lets the cell know of it."""
    (asked,) = await waiting(app)
    await eventually(lambda: app.tools.is_asking(asked))
    (app.sandbox.workspace("n").work / "asked").touch()
    return asked


@pytest.mark.parametrize("approve", [True, False])
async def test_retries_share_one_approval(start, plain, approve):
    code = """
    give_up_once_asked(send(0))
    for attempt in (1, 2):
        client = send(attempt)
        time.sleep(0.3)
        client.close()
    client = send(3)
    requests.get(f"{PLAIN}/status?code=204")
    if (status := client.getresponse().status) != 200:
        status = send(4).getresponse().status
    print(status)
    """
    app = start(confirm="writes")
    running = asyncio.create_task(cell(app, TRIES + code, plain=plain))
    asked = await first_question(app)
    assert asked.arguments["headers"]["x-stainless-retry-count"] == "0"
    await eventually(lambda: plain.seen)
    assert [each.id for each in await waiting(app)] == [asked.id]
    await answer(app, asked, approve=approve)
    ran = await running
    assert (ran.stdout, len(plain.writes)) == (("200\n", 1) if approve else ("403\n", 0))
    assert "timed out while its POST" in ran.stderr


async def test_a_denial_between_two_tries_holds_for_the_second(start, plain):
    code = """
    give_up_once_asked(send(0))
    requests.get(f"{PLAIN}/hold")
    print(send(1).getresponse().status)
    """
    app = start(confirm="writes")
    running = asyncio.create_task(cell(app, TRIES + code, plain=plain))
    asked = await first_question(app)
    await eventually(lambda: plain.seen)
    await answer(app, asked, approve=False)

    async def is_refused():
        return (plain.host, "POST", None, "refused") in await record(app)

    await eventually(is_refused)
    plain.go_on.set()
    assert (await running).stdout == "403\n" and len(await app.approvals.latest("ada")) == 1


async def test_httpx_does_not_time_out_while_a_person_is_asked(start, plain, monkeypatch):
    monkeypatch.setattr("runwright.network.proxy_replies.KEEP_ALIVE_SECONDS", 0.05)
    code = "import httpx\nreturn httpx.post(f'{PLAIN}/rates', timeout=4).status_code"
    app = start(confirm="writes")
    running = asyncio.create_task(plan(app, code, plain=plain))
    asked = await waiting(app)
    assert not (await asyncio.wait([running], timeout=4.2))[0]
    await answer(app, *asked)
    assert await running == 200


async def test_a_replay_matches_a_request_whose_trace_and_boundary_differ(start, plain):
    code = """
    status = send(0).getresponse().status
    last = requests.post(f"{PLAIN}/digest", files={"a": bytes(2_000_000)})
    return status, last.status_code
    """
    app = start(confirm="writes", approval_hold=0, replay_wait=1)
    app.evals = RunsCode(app)
    run_id = await submit(app, source(TRIES + code, plain=plain))
    ending = asyncio.create_task(app.runs.wait_or_cancel("ada", run_id))
    await answer(app, *await suspended(app, run_id))
    await answer(app, *await suspended(app, run_id))
    assert (await ending).data == {"result": [200, 200], "attempt": 3}
    assert posts(plain) == {"/rates": 1, "/digest": 1}
