"""Under bubblewrap, ordinary clients reach the allowed hosts through the proxy."""

import asyncio
import hashlib
import os
import shutil
import subprocess

import pytest

from tests.network.support import cell, needs_bubblewrap, plan, record, script
from tests.support.api import BLOCK, CSV
from tests.support.server import eventually
from tests.support.timing import skip_ahead

pytestmark = [pytest.mark.anyio, needs_bubblewrap]

RAW = """
    import socket
    def connect():
        return socket.create_connection(("127.0.0.1", int(os.environ["HTTP_PROXY"].split(":")[2])))
    def ask(text):
        with connect() as raw:
            raw.sendall(text.encode())
            return raw.recv(10000).decode()
"""


async def test_each_client_gets_its_data(app, api, tmp_path):
    repository = tmp_path / "rates"
    repository.mkdir()
    (repository / "rates.csv").write_bytes(CSV)
    commands = "git init -q && git add . && git -c user.name=a -c user.email=a@a.test commit -qm a"
    subprocess.run(commands, shell=True, cwd=repository, check=True)
    api.repositories = tmp_path
    code = """
        import httpx, pandas, requests, urllib.request
        url, login = f"{API}/rates", API.replace("//", f"//ada:{KEY}@")
        print(requests.get(url, headers=AUTH).text, end="")
        print(requests.get(url, auth=("ada", KEY)).text, end="")
        print(httpx.get(url, params={"key": KEY}).text, end="")
        print(urllib.request.urlopen(f"{url}?key={KEY}").read().decode(), end="")
        print(pandas.read_csv(url, storage_options=AUTH).to_csv(index=False), end="")
        print(pandas.read_csv(f"{API}/packed.csv.gz?key={KEY}").to_csv(index=False), end="")
        !curl -sS -u "ada:$KEY" {url}
        !git clone -q {login}/git/rates && cat rates/rates.csv
        js = f"fetch('{url}?key={KEY}').then(r => r.text()).then(t => process.stdout.write(t))"
        !node -e "{js}"
    """
    ran = await cell(app, code, api=api)
    assert (ran.stdout.replace("\r", ""), ran.stderr) == (CSV.decode() * 9, "")
    assert {(api.host, "GET", 200, "ok"), (api.host, "POST", 200, "ok")} < set(await record(app))


@pytest.mark.skipif(not shutil.which("wget"), reason="no wget")
async def test_wget_trusts_the_proxy_too(app, api):
    ran = await cell(app, '!wget -qO- --header "X-Key: $KEY" {API}/rates', api=api)
    assert ran.stdout.replace("\r", "") == CSV.decode()


@pytest.mark.parametrize("node", [None, os.environ.get("TEST_NODE_22")], ids=["node", "newer"])
async def test_nodes_own_fetch_streams_and_still_reaches_its_own_server(start, api, plain, node):
    code = f"""
        import {{ createServer }} from "node:http";
        const reply = await fetch("{api.url}/large?megabytes=3&key=" + process.env.API_KEY);
        let size = 0;
        for await (const piece of reply.body) size += piece.length;
        const posted = await fetch("{plain.url}/echo", {{ method: "POST", body: "sent" }});
        const server = createServer((_, response) => response.end("own"));
        await new Promise((resolve) => server.listen(3000, resolve));
        const own = await fetch("http://localhost:3000");
        console.log(size, (await posted.json()).body, await own.text());
        process.exit();
    """
    ran = await script(start(message_limit=2**20, node=node), code)
    assert ran.stdout == "3000000 sent own\n", ran.stderr


async def test_a_host_that_is_not_listed_sees_no_connection(app, api, other):
    code = """
        import requests, socket
        by_name = OTHER.replace("127.0.0.1", "localhost")
        proxies = {"https": os.environ["HTTPS_PROXY"]}
        replies = [
            requests.get(OTHER),
            requests.get(OTHER.replace("https", "http")),
            requests.get(by_name, proxies=proxies),
            requests.get(f"{API}/redirect?to={OTHER}", headers=AUTH),
            requests.get(API, headers={"Host": by_name[8:], **AUTH}),
        ]
        for reply in replies:
            print(reply.status_code, reply.text, end="")
        socket.create_connection(("127.0.0.1", int(OTHER.split(":")[2])))
    """
    ran = await cell(app, code, api=api, other=other)
    *refusals, misnamed = ran.stdout.splitlines()
    assert len(refusals) == 4
    assert all(each.startswith("403") and "--allow-host" in each for each in refusals)
    assert misnamed == f"403 A request to {api.host} may name no other host."
    assert "ConnectionRefusedError" in ran.stderr
    assert (other.connections, len(api.seen)) == (0, 1)
    assert (other.host, "GET", None, "refused") in await record(app)

    hidden = await cell(app, "import requests\nrequests.get(OTHER).json()", other=other)
    assert f"--allow-host {other.host}" in hidden.stderr.splitlines()[-1]


async def test_under_landlock_other_clients_fail_and_are_pointed_to_fetch(make_app, plain, other):
    app = make_app(sandbox="landlock", allow_host=[plain.host])
    for code in (
        "!curl -sS {PLAIN}",
        "!git clone {PLAIN}/git/rates",
        "!node -e \"fetch('{PLAIN}')\"",
        "import socket; socket.create_connection(('127.0.0.1', int(OTHER.split(':')[2])))",
    ):
        ran = await cell(app, code, plain=plain, other=other)
        assert "from sandbox_py import fetch" in ran.stderr, (code, ran)
    assert (plain.connections, other.connections) == (0, 0)


async def test_bodies_stream_both_ways(app, plain, monkeypatch):
    monkeypatch.setattr("runwright.transport.upstream.IDLE_SECONDS_FOR_WRITES", 30)
    code = """
        import hashlib, httpx
        client, block = httpx.Client(base_url=PLAIN), bytes(range(256)) * 4000
        bodies = [block * 3, iter([block] * 3)]
        sent = {client.put("/digest", content=body).text for body in bodies}
        got = [client.get(f"/large?megabytes=3&chunked={each}").content for each in ("", "1")]
        head, empty = client.head("/large?megabytes=3"), client.get("/status?code=204")
        with client.stream("GET", "/events") as events:
            first = next(events.iter_lines())
        digests = {hashlib.sha256(each).hexdigest() for each in got}
        return *sent, *digests, head.headers["content-length"], empty.status_code, first
    """
    digests = [hashlib.sha256(each * 3).hexdigest() for each in (bytes(range(256)) * 4000, BLOCK)]
    got = await plan(app, code, plain=plain)
    assert got == [*digests, "3000000", 204, "data: first"]
    assert plain.connections <= 1


async def test_a_failure_is_never_taken_for_a_reply(start, plain):
    code = """
        import httpx
        def outcome(path, body=None):
            try:
                reply = httpx.request("POST" if body else "GET", PLAIN + path, content=body)
            except httpx.TransportError:
                return "cut"
            return f"{reply.status_code} {reply.headers['runwright-outcome']} {reply.text}"
        return [
            outcome("/cut"),
            outcome("/large?megabytes=4&chunked=1"),
            outcome("/large?megabytes=4"),
            outcome("/digest", bytes(4_000_000)),
            outcome("/hang_up", "once"),
        ]
    """
    app = start(http_size_limit=3_500_000)
    cut, endless, large, upload, unanswered = await plan(app, code, plain=plain)
    assert (cut, endless) == ("cut", "cut")
    assert large.startswith("502") and "--http-size-limit" in large
    assert upload.startswith("403 refused") and "--http-size-limit" in upload
    assert unanswered.startswith("424 unknown") and plain.writes == [b"once"]


async def test_bad_requests_and_too_many_connections_are_refused(start, plain):
    code = """
    host = PLAIN[7:]
    answers = [
        ask("GET /rates HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n"),
        ask("CONNECT a:b:c HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n"),
        ask(f"GET {PLAIN} HTTP/1.1\\r\\nHost: {host}\\r\\nUpgrade: websocket\\r\\n\\r\\n"),
        ask("nonsense\\r\\n\\r\\n"),
    ]
    held = [connect() for _ in range(9)]
    return *answers, held[-1].recv(1000).decode()
    """
    app = start(http_connections=8)
    answers = await plan(app, RAW + code, plain=plain)
    causes = ["Ask it for an http", "a host is written as", "WebSockets", "not valid HTTP"]
    for answer, cause in zip(answers, [*causes, "--http-connections"], strict=True):
        assert cause in answer.splitlines()[0]
    assert plain.connections == 0
    again = "import urllib.request\nreturn urllib.request.urlopen(f'{PLAIN}/rates').status"
    assert await plan(app, again, plain=plain) == 200


async def test_a_kept_client_outlives_a_cell_a_timeout_and_a_kernel(app, plain):
    get = "print(session.get(f'{PLAIN}/rates').status_code)"
    begin = "large = requests.get(f'{PLAIN}/large?megabytes=20', stream=True)"
    await cell(app, f"import requests; session = requests.Session(); {begin}", plain=plain)
    first = await cell(app, f"assert len(large.content) == 20_000_000; {get}", plain=plain)
    posting = asyncio.create_task(cell(app, "session.post(f'{PLAIN}/hold', 'a')", plain=plain))
    await eventually(lambda: plain.writes)
    skip_ahead(app.settings.cell_timeout)
    slow = await posting
    second = await cell(app, get, plain=plain)
    await cell(app, "os._exit(1)")
    third = await cell(app, get, plain=plain)
    assert [each.stdout for each in (first, second, third)] == ["200\n"] * 3
    assert slow.timed_out and (plain.host, "POST", None, "unknown") in await record(app)


async def test_no_request_begins_between_cells(app, plain):
    code = """
        import pathlib, requests, threading, time
        def later():
            while not os.path.exists("go"):
                time.sleep(0.01)
            pathlib.Path("answer").write_text(requests.get(PLAIN).text)
        threading.Thread(target=later).start()
    """
    assert (await cell(app, code, plain=plain)).stderr == ""
    work = app.sandbox.workspace("n").work
    (work / "answer").touch()
    (work / "go").touch()
    answer = await eventually(lambda: asyncio.to_thread((work / "answer").read_text))
    assert "only while a cell runs" in answer and plain.seen == []
