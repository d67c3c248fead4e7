"""New code is tried on what past runs were given, with no call to any server."""

import gzip
import json
import textwrap
from http.server import BaseHTTPRequestHandler

import pytest

from runwright.saved.dry import recorder
from runwright.testing import ModelServer
from tests.saved.support import YEARLY, data, ended_runs, run, save
from tests.support.api import Api
from tests.support.server import run_cli, serve
from tests.tools.support import journaled

pytestmark = pytest.mark.anyio

ORDERS = """
import random, time
from sandbox_py import each, job, once, state
from sandbox_py.servers import shop

async def send(order):
    state["count"] = state.get("count", 0) + 1
    await shop.post("#a", f"{state['count']}: {order['name']}")

async def main(orders: list[dict] = []):
    found = (await shop.look(orders=orders))["data"]["arguments"]["orders"]
    if not await each(found, send, key=lambda order: order["id"]):
        return None
    return [str(job.scheduled_at), random.random(), await once("now", time.time)]
"""
MENDED = ORDERS.replace("order['name']", "order.get('name') or order['title']")


async def against(app, name, count, code=None):
    return await app.saved.test("ada", name, code=code and textwrap.dedent(code), against=count)


async def test_a_mend_is_shown_on_the_run_that_failed(make_app, shop, database_url):
    app = make_app(database_url=database_url, recorded_runs=3)
    await save(app, "orders", ORDERS)
    assert "no recorded run" in (await against(app, "orders", 5)).error
    orders = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}, {"id": 3, "title": "c"}]
    ids = [(await run(app, "orders", orders=orders[:count])).run_id for count in (1, 2, 3)]
    for _ in range(4):
        await run(app, "orders", orders=orders[:2])
    await save(app, "orders", MENDED)
    await data(app, "orders", orders=orders)
    events, app = len(shop.log.read_text()), make_app(database_url=database_url)

    old = await against(app, "orders", 3, ORDERS)
    assert [each.run_id for each in old.runs] == ids[::-1] and all(r.same for r in old.runs)
    assert [each.status for each in old.runs] == ["failed", "completed", "completed"]
    assert not old.success and "1 of 3" in old.error and "KeyError" in old.error

    mended = await against(app, "orders", 50)
    assert mended.success and [each.same for each in mended.runs] == [
        *[True] * 3,
        False,
        True,
        True,
    ]
    ending, write = mended.runs[3].differences
    assert "now succeeds" in ending and "KeyError" in ending and '"text": "3: c"' in write

    for old_text, new_text, difference in [
        ('"#a"', '"#b"', 'In shop.post, channel was "#a", and is now "#b".'),
        (
            "await shop.post",
            "print",
            'It no longer calls shop.post {"channel": "#a", "text": "1: a"}.',
        ),
        ("return [", "return [0, ", "The result was ["),
        (
            "    return [",
            "    state.clear()\n    return [",
            'The state that it leaves was {"count": 1}',
        ),
        ("orders=orders", "orders=orders, page=2", "It now reads shop.look"),
    ]:
        first = (await against(app, "orders", 3, MENDED.replace(old_text, new_text))).runs[-1]
        assert not first.same and any(each.startswith(difference) for each in first.differences)
    assert "wasn't recorded" in first.notes[0]
    assert len(shop.log.read_text()) == events and journaled(shop.log, "tools/call")
    assert await app.saved.state("ada", "orders") == {"count": 3}
    others = await app.saved.test("bob", "orders", code=MENDED, against=5)
    assert others.runs == []
    await app.saved.delete("ada", "orders")
    assert (await against(app, "orders", 5, MENDED)).runs == []


async def test_ticks_inner_tools_requests_and_spawns_are_as_they_were(make_app, shop, tmp_path):
    inner = """
        from sandbox_py import state

        def main():
            state["count"] = state.get("count", 0) + 1
            return state["count"]
        """
    outer = """
        import urllib.request
        from sandbox_py import fetch, job, spawn
        from sandbox_py.servers import saved

        async def main(url: str):
            count = (await saved.inner())["data"]
            sent = await fetch(url, json=[count, str(job.since), str(job.scheduled_at)])
            return [sent.status, urllib.request.urlopen(url).status, await spawn("Say hi")]
        """
    (tmp_path / "in").mkdir()
    with Api() as api, ModelServer() as model:
        app = make_app(allow_host=[api.host], mount=[str(tmp_path / "in")], **model.settings)
        await save(app, "inner", inner)
        await save(app, "outer", outer, uses=["saved.inner", api.url])
        made = await app.schedules.create(
            "ada", "outer", YEARLY, {"url": f"{api.url}/echo"}, "Asia/Tokyo"
        )
        for _ in range(2):
            run_id = await app.schedules.run_now("ada", made.schedule_id)
            assert (await app.runs.wait_or_cancel("ada", run_id)).status == "completed"
        await app.schedules.delete("ada", made.schedule_id)
        tried = await against(app, "outer", 2)
        assert [each.differences for each in tried.runs] == [[], []] and tried.success
        assert json.loads(tried.writes[0].arguments["body"])[0] == 2
        assert "are today's" in tried.notes[0]
        assert (len(api.seen), len(model.requests)) == (4, 2)


async def test_it_names_what_was_too_large_or_redacted_and_keeps_no_credential(app, shop, home):
    code = """
        from sandbox_py.servers import shop

        async def main(size: int = 0):
            first = await shop.look(access_token="hu" + "sh" * 9, filler="x" * size)
            token = first["data"]["arguments"]["access_token"]
            await shop.post("#a", f"https://example.com/?token={token}")
        """
    await save(app, "login", code)
    await run(app, "login")
    await run(app, "login", size=2_200_000)
    large, small = (await against(app, "login", 2)).runs
    assert not large.same and "too large" in large.notes[0]
    assert small.same and "redacted from a result of shop.look" in small.notes[0]
    await app.runs.prune("ada", 365)
    assert not any(b"hushsh" in file.read_bytes() for file in home.glob("*.db*"))


async def test_what_a_recording_hides_or_lacks_is_never_the_same(app, shop, monkeypatch):
    code = """
        from sandbox_py.servers import shop

        async def main(count: int = 0):
            found = [await shop.look(url=f"/issues?key={key}") for key in ("A-1", "A-2")]
            await shop.post("#a", "https://example.com/pay?code=SPRING")
            for number in range(count):
                await shop.post("#a", str(number))
        """
    await save(app, "links", code)
    await run(app, "links")
    assert (
        (await against(app, "links", 1, code.replace('"A-1", "A-2"', '"A-2", "A-1"'))).runs[0].same
    )
    for old, new, name in [("SPRING", "FALL", "shop.post"), ("A-2", "B-2", "shop.look")]:
        (past,) = (await against(app, "links", 1, code.replace(old, new))).runs
        assert past.differences == [f"In {name}, a value differs that looks like a credential."]

    monkeypatch.setattr(recorder, "ROOM", 1)
    await run(app, "links", count=1)
    (past,) = (await against(app, "links", 1, "def main(count: int = 0): pass")).runs
    assert not past.same and "too many calls" in past.differences[0]


async def test_an_agent_and_a_person_test_a_file(app, shop, home, tmp_path):
    await save(app, "orders", ORDERS)
    arguments = {"orders": [{"id": 1, "title": "a"}]}
    failed = await run(app, "orders", **arguments)
    async with serve(
        home, pass_env="BOT", env={"BOT": "passed-7f3a9c21"}, confirm="writes", user="ada"
    ) as agent:
        now = await agent.call("tool_test", name="orders", code=MENDED, arguments=arguments)
        write = {"server": "shop", "tool": "post", "arguments": {"channel": "#a", "text": "1: a"}}
        assert (now["success"], now["writes"], now["problems"]) == (True, [write], [])
        (then,) = (await agent.call("tool_test", name="orders", code=MENDED, against=9))["runs"]
        assert (then["run_id"], then["same"]) == (failed.run_id, False)

        many = {"orders": [{"id": number, "name": "x" * 4000} for number in range(30)]}
        large = await agent.call("tool_test", name="orders", arguments=many)
        assert len(json.dumps(large)) < app.settings.result_limit and large["writes"]
        assert "of the 30 in writes fit" in large["notes"][-1]
        await app.saved.set_state(
            "ada", "orders", {"access_token": "hush", "count": 1, "last": "passed-7f3a9c21"}
        )
        state = (await agent.call("tool_get", name="orders"))["state"]
        assert "passed-" not in state.pop("last")
        assert state == {"access_token": "[redacted]", "count": 1}

    (file := tmp_path / "orders.py").write_text(MENDED)
    command = ("tools", "test", "orders", "--user", "ada")
    done = run_cli(home, *command, "--file", file, "--against", "1")
    assert done.returncode == 0 and "failed: differs\n  It now succeeds" in done.stdout
    done = run_cli(home, *command, "--arguments", json.dumps(arguments))
    assert done.returncode == 1 and "KeyError" in done.stderr and not shop.posts


class Zipped(BaseHTTPRequestHandler):
    def do_GET(self):
        body = gzip.compress(json.dumps({"access_token": "minted", "n": 7}).encode())
        self.send_response(200)
        self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


async def test_a_compressed_reply_is_redacted_and_a_recording_expires(make_app, clock):
    code = """
        import requests, secrets
        from sandbox_py import fetch, job, once

        async def main(url: str):
            await once("nonce", secrets.token_hex)
            replies = [requests.get(url).json(), (await fetch(url)).json()]
            await job.notify(f"Found {replies[0]['n']}")
            return [each["access_token"][:4] for each in replies]
        """
    with Api(handler=Zipped) as api:
        app = make_app(allow_host=[api.host], notify=[f"json://{api.host}"], user="ada")
        await save(app, "zipped", code, uses=[api.url])
        ended = await run(app, "zipped", url=api.url)
        assert ended.data.get("result") == ["mint"] * 2, ended.error
    tried = await against(app, "zipped", 2)
    (past,) = tried.runs
    assert tried.result == ["[red"] * 2 and len(past.differences) == 1
    assert (tried.writes[0].tool, tried.writes[0].arguments) == ("notify", {"text": "Found 7"})
    assert "once is new" in past.notes[0]
    clock.advance(days=91)
    await app.runs.prune("ada", 365)
    assert (await against(app, "zipped", 2)).runs == []


async def test_an_event_is_as_it_was_and_recording_can_be_turned_off(make_app, shop, tmp_path):
    code = """
        from sandbox_py import job
        from sandbox_py.servers import shop

        async def main():
            await shop.post("#a", job.event.paths[0].name)
        """
    (folder := tmp_path / "in").mkdir()
    app = make_app(mount=[str(folder)])
    await save(app, "files", code)
    await app.schedules.create("ada", "files", watch=str(folder))
    (folder / "a.csv").write_text("1")
    await app.runs.start("service")
    await ended_runs(app, "files", 1)
    await app.runs.aclose()
    await run(make_app(mount=[str(folder)], recorded_runs=0), "files")
    tried = await against(app, "files", 2)
    assert [each.same for each in tried.runs] == [True]
    assert [each.arguments["text"] for each in tried.writes] == shop.posts == ["a.csv"]
