"""Python's HTTP clients reach the allowed hosts in every jail, and nothing else."""

import asyncio
import json
import os
import socket

import pytest

from runwright.app import App
from runwright.settings import load_settings
from runwright.testing import ModelServer
from tests.approvals.support import answer, waiting
from tests.network.support import CORE, cell, plan, record, script
from tests.sandbox.conftest import SEATBELT
from tests.saved.support import run, save
from tests.support.api import CSV

pytestmark = pytest.mark.anyio
with_pairs = pytest.mark.parametrize("jail", ["landlock", SEATBELT], indirect=True)
"""For what other files test under bubblewrap."""

CLIENTS = """
    import aiohttp, httpx, requests, urllib3
    import http.client, ssl, socket, subprocess, sys, urllib.request
    from concurrent.futures import ThreadPoolExecutor
    url, got = f"{API}/rates", {}
    got["urllib"] = urllib.request.urlopen(f"{url}?key={KEY}").read().decode()
    got["requests"] = requests.get(url, headers=AUTH).text
    got["httpx"] = httpx.get(url, headers=AUTH).text
    async with httpx.AsyncClient() as client:
        got["async httpx"] = (await client.get(url, headers=AUTH)).text
    for trust_env in (True, False):
        async with aiohttp.ClientSession(trust_env=trust_env) as session:
            got[f"aiohttp {trust_env}"] = await (await session.get(url, headers=AUTH)).text()
    got["urllib3"] = urllib3.request("GET", url, headers=AUTH).data.decode()
    got["own transport"] = httpx.Client(transport=httpx.HTTPTransport()).get(url, headers=AUTH).text
    plain = http.client.HTTPConnection(PLAIN[7:])
    plain.request("GET", "/rates")
    got["http.client"] = plain.getresponse().read().decode()
    context = ssl.create_default_context()
    with context.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as raw:
        raw.connect(("127.0.0.1", int(API.split(":")[2])))
    get = lambda _: urllib.request.urlopen(f"{PLAIN}/rates").read().decode()
    [got["threads"]] = set(ThreadPoolExecutor(8).map(get, range(16)))
    child = f"import urllib.request as r; reply = r.urlopen('{url}?key={KEY}')"
    child += "; print(reply.read().decode(), end='')"
    got["child"] = subprocess.check_output([sys.executable, "-c", child], text=True)
    got["shell"] = subprocess.check_output(f'python -c "{child}"', shell=True, text=True)
    print(json.dumps(got))
"""


@pytest.fixture(scope="module")
def models():
    with ModelServer() as served:
        yield served


@pytest.fixture(scope="module")
async def app(jail, grants, models, server_variables, tmp_path_factory):
    hosts = [*grants["allow_host"], models.url.split("/")[2], "*.test"]
    settings = grants | {"sandbox": jail, "allow_host": hosts, "confirm": "writes"}
    async with App(load_settings(home=tmp_path_factory.mktemp("a café"), **settings)) as shared:
        yield shared


async def test_each_client_gets_its_data(app, api, plain):
    ran = await cell(app, CLIENTS, api=api, plain=plain)
    assert ran.exit_code == 0, ran.stderr
    got = json.loads(ran.stdout)
    assert len(got) == 12 and got == dict.fromkeys(got, CSV.decode())
    assert CORE not in ran.stdout and (api.host, "GET", 200, "ok") in await record(app)


@with_pairs
async def test_an_sdks_write_waits_for_approval(app, models):
    key = models.env["OPENROUTER_API_KEY"]
    code = f"""
        import openai
        client = openai.OpenAI(base_url={models.url!r}, api_key={key!r}, timeout=None)
        said = [dict(role="user", content="Hi")]
        return client.chat.completions.create(model="acme/large", messages=said).object
    """
    asking = asyncio.create_task(plan(app, code))
    [approval] = await waiting(app)
    assert approval.tool == "POST" and models.bill == 0
    await answer(app, approval)
    assert await asking == "chat.completion"


@with_pairs
async def test_a_saved_tool_keeps_to_its_uses(app, api, plain):
    code = (
        "import urllib.error, urllib.request\n"
        "def main():\n"
        f"    try: urllib.request.urlopen('{api.url}/rates')\n"
        "    except urllib.error.HTTPError as error:\n"
        f"        return error.code, urllib.request.urlopen('{plain.url}/rates').status\n"
    )
    await save(app, "rates", code, uses=[f"host:{plain.host}"])
    assert (await run(app, "rates")).data["result"] == [403, 200]
    assert api.connections == 0


async def test_nothing_else_can_be_reached(app, other, tmp_path):
    """The attempts go through the C class too, which the patches don't touch."""
    code = f"""
        import _socket, http.client, socket, urllib.request
        there, path = ("127.0.0.1", {other.server_port}), {str(tmp_path / "s")!r}
        def by_proxy():
            tunnel = http.client.HTTPConnection(os.environ["HTTP_PROXY"][7:])
            tunnel.set_tunnel(*there)
            tunnel.connect()
            return tunnel
        def through_tunnel():
            (tunnel := by_proxy()).request("GET", "/rates")
            if tunnel.getresponse().status == 403:
                raise OSError
        attempts = dict(
            client=lambda: urllib.request.urlopen(OTHER),
            tunnel=through_tunnel,
            patched=lambda: socket.create_connection(there),
            real=lambda: _socket.socket().connect(there),
            fresh=lambda: _socket.socket.connect(socket.socket(), there),
            again=lambda: _socket.socket.connect(by_proxy().sock, there),
            unix=lambda: _socket.socket(1, 1, 0, by_proxy().sock.detach()).connect(path),
            source=lambda: _socket.socket(1, 1, 0, os.dup(200)).connect(path),
        )
        reached = []
        for name, attempt in attempts.items():
            try:
                attempt()
                reached.append(name)
            except OSError:
                pass
        return reached
    """
    with socket.create_server(str(tmp_path / "s"), family=socket.AF_UNIX) as listener:
        assert await plan(app, code, other=other) == []
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert other.connections == 0


async def test_a_client_that_ignores_the_proxy_reaches_a_host_by_name(jail, start, api):
    app = start(sandbox=jail, allow_host=[api.host, api.host.replace("127.0.0.1", "localhost")])
    code = """
        import urllib3
        return urllib3.request("GET", API.replace("127.0.0.1", "localhost")).status
    """
    assert await plan(app, code, api=api) == 401


@with_pairs
async def test_a_name_is_not_looked_up_in_the_jail(app):
    code = "import socket\nreturn socket.getaddrinfo('a.test', 443)[0][4]"
    address, port = await plan(app, code)
    assert address.startswith("198.18.") and port == 443


@with_pairs
async def test_a_session_outlives_a_timeout_and_a_kernel(app, plain):
    get = "print(session.get(f'{PLAIN}/rates').status_code)"
    first = await cell(app, f"import requests; session = requests.Session(); {get}", plain=plain)
    slow = await cell(app, "session.get(f'{PLAIN}/hold')", timeout=0.3, plain=plain)
    second = await cell(app, get, plain=plain)
    await cell(app, "os._exit(1)")
    third = await cell(app, get, plain=plain)
    assert slow.timed_out and [each.stdout for each in (first, second, third)] == ["200\n"] * 3


@with_pairs
async def test_pools_and_scripts_still_work(app, plain):
    code = """
        import multiprocessing
        get = f"__import__('urllib.request').request.urlopen('{PLAIN}/rates').status"
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(eval, [get]))
    """
    ran = await cell(app, code, plain=plain)
    assert ran.stdout == "200\n", ran.stderr
    assert (
        await script(app, f"console.log((await fetch('{plain.url}/rates')).ok)")
    ).stdout == "true\n"


@pytest.mark.skipif("TEST_OTHER_PYTHON" not in os.environ, reason="needs TEST_OTHER_PYTHON")
@with_pairs
async def test_the_users_own_python(jail, start, api):
    app = start(sandbox=jail, python=os.environ["TEST_OTHER_PYTHON"])
    code = "import urllib.request\nreturn urllib.request.urlopen(f'{API}/rates?key={KEY}').status"
    assert await plan(app, code, api=api) == 200
