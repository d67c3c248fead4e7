"""Webhooks are verified, stored, and handled once each, in order."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import json
import time
from datetime import UTC, datetime

import httpx2
import pytest
import standardwebhooks

from runwright import Conflict, InvalidInput, NotFound
from runwright.notebooks.model import NewCell
from runwright.server.http.listener import listening
from runwright.store.tokens import Tokens
from runwright.web.application import PRIVATE_ROUTES, web_page
from runwright.web.site import Site
from tests.approvals.support import answer, waiting
from tests.saved.support import YEARLY, ended_runs, save, settled
from tests.support.server import PATIENCE_SECONDS, eventually, run_cli, serve, serve_http
from tests.support.services import running_gitea

pytestmark = pytest.mark.anyio

ECHO = """
from sandbox_py import job

def main():
    return [job.event.headers, job.event.query, job.event.body[-200:].hex(), len(job.event.body)]
"""
FORWARD = """
from sandbox_py import fetch, job

async def main():
    event = job.event.json()
    await fetch("URL/status?code=200", content=str(event["n"]))
    if "flaky" in event:
        await fetch("URL/flaky")
    assert "bad" not in event
"""


def signed(kind, secret, body, delivery, age=0):
    """The headers that each sender's documentation describes."""
    at = int(time.time()) - age

    def mac(prefix):
        return hmac.new(secret.encode(), prefix.encode() + body, hashlib.sha256).hexdigest()

    if kind == "standard":
        signature = standardwebhooks.Webhook(secret).sign(
            delivery, datetime.fromtimestamp(at, UTC), body
        )
        return {
            "webhook-id": delivery,
            "webhook-timestamp": str(at),
            "webhook-signature": signature,
        }
    return {
        "github": {"X-Hub-Signature-256": f"sha256={mac('')}", "X-GitHub-Delivery": delivery},
        "stripe": {"Stripe-Signature": f"t={at},v1={'0' * 64},v1={mac(f'{at}.')},v0=00"},
        "slack": {
            "X-Slack-Signature": f"v0={mac(f'v0:{at}:')}",
            "X-Slack-Request-Timestamp": str(at),
        },
        "token": {"Authorization": f"Bearer {secret}", "Idempotency-Key": delivery},
    }[kind]


@contextlib.asynccontextmanager
async def serving(app):
    await app.runs.start("service")
    site = Site(app, is_local=False)
    async with (
        listening(web_page(site), app.settings) as url,
        httpx2.AsyncClient(base_url=url, timeout=PATIENCE_SECONDS) as http,
    ):
        yield http


async def deliver(http, hook, body, delivery=None, age=0, query="", **more):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    delivery = delivery or hashlib.sha256(body).hexdigest()
    headers = signed(hook.webhook, hook.secret, body, delivery, age) | more
    return await http.post(f"/hooks/{hook.schedule_id}{query}", content=body, headers=headers)


async def states(app, hook):
    return [each.state for each in await app.triggers.events("ada", hook.schedule_id)][::-1]


async def test_each_kind_is_verified_and_deduplicated(make_app, caplog):
    app = make_app(port=0, public_url="https://jobs.example.com/")
    await save(app, "echo", ECHO)
    body = '{ "id":"e1", "event_id": "e1",\r\n"text": "é \'); import os #"}\n'.encode()
    async with serving(app) as http:
        for kind in ("github", "stripe", "slack", "standard", "token"):
            hook = await app.schedules.create("ada", "echo", webhook=kind.title())
            path = f"/hooks/{hook.schedule_id}"
            if kind in ("stripe", "slack"):
                assert hook.secret is None and "--set" in hook.notice
                assert "no_secret" in [each.kind for each in await app.incidents.open("ada")]
                await app.triggers.set_secret("ada", hook.schedule_id, f"the-secret-of-{kind}")
                hook = await app.schedules.get("ada", hook.schedule_id, with_secret=True)
            assert hook.url == f"https://jobs.example.com{path}" and hook.cron is None
            other = hook.model_copy(update={"secret": "whsec_" + "A" * 32})
            headers = signed(kind, hook.secret, body, "d1")
            refused = [await http.post(path, content=body), await deliver(http, other, body)]
            refused.append(await http.post(path, headers=dict.fromkeys(headers, b"\xff,=")))
            if kind != "token":
                refused.append(await http.post(path, content=body.strip(), headers=headers))
            if kind not in ("token", "github"):
                refused += [await deliver(http, hook, body, age=age) for age in (400, -400)]
            assert {each.status_code for each in refused} == {401}, kind

            more = {"X-Kind": kind, "X-Copy": hook.secret, "Host": "tunnel.example.com"}
            first = await deliver(http, hook, body, "d1", query="?shop=1", **more)
            again = await deliver(http, hook, body, "d1", age=30)
            assert again.json() == first.json() | {"duplicate": True}, kind
            last_run = (await settled(app, hook, 1)).last_run_id
            seen, query, data, _ = (await app.runs.result("ada", last_run)).data["result"]
            assert (seen["x-kind"], query, bytes.fromhex(data)) == (kind, {"shop": "1"}, body)
            shown = f"{seen} {caplog.text} {await app.schedules.all('ada')!r}"
            assert hook.secret not in shown and "signature" not in str(seen)
            (past,) = await app.saved.history("ada", "echo", 1)
            assert (past.started_by, past.event_id) == ("webhook", first.json()["event_id"])

        login = base64.b64encode(f"any:{hook.secret}".encode()).decode()
        for _ in range(2):  # With no id, two deliveries are two events.
            await http.post(path, content=b"\0\xff", headers={"Authorization": f"Basic {login}"})
        await settled(app, hook, 3)

        slack = await app.schedules.create(
            "ada", "echo", webhook="slack", secret="8f742231b10e8888 \n"
        )
        challenge = await deliver(http, slack, {"type": "url_verification", "challenge": "3eZ"})
        github = await app.schedules.create("ada", "echo", webhook="github")
        ping = await deliver(http, github, {"zen": "Hi"}, **{"X-GitHub-Event": "ping"})
        assert challenge.json() == {"challenge": "3eZ"} and ping.is_success
        assert await states(app, slack) == await states(app, github) == []
        timed = await app.schedules.create("ada", "echo", YEARLY)
        for unknown in (timed.schedule_id, "nothing", "%00"):
            assert (await http.post(f"/hooks/{unknown}")).status_code == 404
    assert "refused a delivery" in caplog.text


async def test_limits_refuse_and_lose_nothing(make_app):
    app = make_app(port=0, rate_limit=4, max_waiting_events=2)
    await save(app, "echo", ECHO)
    hook = await app.schedules.create("ada", "echo", webhook="token")
    await app.schedules.pause("ada", hook.schedule_id)
    largest = bytes(app.settings.event_limit)

    async def in_pieces():
        yield largest
        yield b"x"

    async with serving(app) as http:
        path = f"/hooks/{hook.schedule_id}"
        assert (await deliver(http, hook, largest + b"x")).status_code == 413
        assert (await http.post(path, content=in_pieces())).status_code == 413
        assert {(await http.post(path)).status_code for _ in range(5)} == {401}
        replies = [await deliver(http, hook, body) for body in (largest, b"b", b"c", b"b", b"b")]
        assert [each.status_code for each in replies] == [200, 200, 429, 200, 429]
        assert "--max-waiting-events" in replies[2].text and replies[4].headers["retry-after"]
    assert (await settled(app, hook, 0)).waiting_events == 2
    await app.schedules.resume("ada", hook.schedule_id)
    results = [await app.runs.result("ada", x.run_id) for x in await ended_runs(app, "echo", 2)]
    assert [each.data["result"][3] for each in results] == [len(largest), 1]


async def test_an_outage_holds_the_line_and_a_bad_event_does_not(
    make_app, api, clock, database_url
):
    app = make_app(port=0, allow_host=[api.host], database_url=database_url)
    code = FORWARD.replace("URL", api.url)
    await save(app, "forward", code)
    hook = await app.schedules.create("ada", "forward", webhook="github")
    async with serving(app) as http:
        events = [{"n": 1, "flaky": 1}, {"n": 2, "bad": 1}, {"n": 3}, {"m": 4}]
        ids = [(await deliver(http, hook, each)).json()["event_id"] for each in events]
    failing = await settled(app, hook, 1)
    assert await states(app, hook) == ["waiting"] * 4 and api.writes == [b"1"]
    api.status = 200
    clock.set(failing.retry_at)
    assert ids[1] in (await settled(app, hook, 5)).problem
    assert await states(app, hook) == ["done", "failed", "done", "failed"]
    assert api.writes == [b"1", b"2", b"3"] and await app.incidents.open("ada")

    with pytest.raises(NotFound):
        await app.triggers.skip("bob", ids[3])
    await app.triggers.skip("ada", ids[3])
    await save(app, "forward", code.replace('assert "bad" not in event', ""))
    assert (await settled(app, hook, 6)).problem is None and len(api.writes) == 3
    with pytest.raises(Conflict, match="none waits"):
        await app.schedules.run_now("ada", hook.schedule_id)
    await app.triggers.replay("ada", ids[2])
    await settled(app, hook, 7)
    assert api.writes[3:] == [b"3"] and await states(app, hook) == [*["done"] * 3, "skipped"]

    clock.advance(days=31)

    async def is_pruned():
        return await states(app, hook) == []

    await eventually(is_pruned)


async def test_an_event_that_never_gets_through_lets_the_others_pass(make_app, api, clock):
    app = make_app(port=0, allow_host=[api.host])
    await save(app, "forward", FORWARD.replace("URL", api.url))
    hook = await app.schedules.create("ada", "forward", webhook="token")
    async with serving(app) as http:
        for event in ({"n": 1, "flaky": 1}, {"n": 2}):
            await deliver(http, hook, event)
    began = clock.now()
    for count in range(1, 32):
        clock.set((await settled(app, hook, count)).retry_at)
    assert "HTTP 503" in (await settled(app, hook, 33)).problem
    assert await states(app, hook) == ["failed", "done"] and api.writes == [b"1", b"2"]
    assert 23 < (clock.now() - began).total_seconds() / 3600 < 25


async def test_a_notebook_and_a_test_against_the_past_get_the_event(make_app):
    app = make_app(port=0)
    cell = NewCell(
        type="code", filename="a.py", content="import sandbox_py\nsandbox_py.job.event.json()"
    )
    notebook = await app.notebooks.create("ada", "Echo", "python", cells=[cell])
    await save(app, "book", await app.saved.notebook_as_file("ada", notebook.id))
    code = "from sandbox_py import job\ndef main(): return job.event.json()['title']"
    await save(app, "title", code)
    payload = {"name": "''' \\ {x} \n%pip"}
    async with serving(app) as http:
        for tool in ("book", "title"):
            await deliver(http, await app.schedules.create("ada", tool, webhook="token"), payload)
    (booked,), (failed,) = [await ended_runs(app, tool, 1) for tool in ("book", "title")]
    assert (await app.runs.result("ada", booked.run_id)).data["result"] == payload
    mended = await app.saved.test("ada", "title", code=code.replace("title", "name"), against=1)
    assert failed.status == "failed" and mended.success and not mended.problems


async def test_an_agent_makes_and_updates_schedules_and_gets_no_secret(make_app, home):
    app = make_app(confirm="writes")
    await save(app, "echo", ECHO)
    await save(app, "add", "def main(n: int = 0): return n + 1")
    timed = (await app.schedules.create("ada", "add", YEARLY)).schedule_id
    wide = (await make_app().schedules.create("ada", "add", YEARLY)).schedule_id
    async with serve(home, user="ada", confirm="writes", tool_search="keyword") as agent:

        async def approved(name, **arguments):
            early = await agent.call(name, **arguments)
            await answer(app, *(asked := await waiting(app)))
            assert asked[0].tool == name
            return await agent.call("code_result", executionId=early["executionId"], wait=60)

        made = await approved("schedule_create", tool="echo", webhook="github")
        said = [made, await agent.call("schedule_list")]
        said.append(await approved("schedule_update", schedule_id=made["schedule_id"], paused=True))
        assert made["url"].endswith(f"/hooks/{made['schedule_id']}") and said[-1]["paused"]
        assert await app.triggers.secret("ada", made["schedule_id"]) not in str(said)

        resumed = await approved("schedule_update", schedule_id=made["schedule_id"], paused=False)
        assert not resumed.get("paused")

        changes = {"cron": "0 9 * * *", "arguments": {"n": 4}, "run_now": True}
        changed = await approved("schedule_update", schedule_id=timed, **changes)
        assert changed["meaning"] == "At 09:00 every day"
        assert (await ended_runs(app, "add", 1))[0].summary == "5"
        for arguments, cause in [
            ({"schedule_id": timed}, "Give one of"),
            ({"schedule_id": timed, "arguments": {"m": 1}}, "Bad arguments"),
            ({"schedule_id": made["schedule_id"], "cron": YEARLY}, "fires for events"),
            ({"schedule_id": wide, "run_now": True}, "rights that this server lacks"),
            ({"schedule_id": wide, "paused": False}, "rights that this server lacks"),
        ]:
            assert cause in await agent.refused("schedule_update", **arguments)
    for bad in (
        {},
        {"cron": YEARLY, "webhook": "token"},
        {"webhook": "gitea"},
        {"webhook": "standard", "secret": "!" * 20},
    ):
        with pytest.raises(InvalidInput):
            await app.schedules.create("ada", "echo", **bad)


async def test_no_route_ignores_a_body(make_app):
    app = make_app(port=0)
    await save(app, "idle", "def main(): pass")
    made = await app.schedules.create("ada", "idle", YEARLY)
    token = (await Tokens(app.db).create("ada")).token
    async with serving(app) as http:
        http.headers["Authorization"] = f"Bearer {token}"
        paths = [each.split()[1] for each in PRIVATE_ROUTES if each.startswith("POST")]
        for path in (
            each for each in paths if not each.startswith(("/notebooks/{id}", "/runs/{id}/cont"))
        ):
            path = path.replace(":int", "").format(
                name="idle", id=made.schedule_id, number=1, version=1
            )
            for kind in ("application/json", "application/x-www-form-urlencoded", "text/plain"):
                headers = {"Content-Type": kind}
                reply = await http.post(path, content='{"issue": 1}', headers=headers)
                assert reply.status_code == 400, (path, kind)
        assert await app.saved.history("ada", "idle") == []
        assert (await http.post("/saved/idle/run")).status_code == 303


async def test_giteas_own_webhook_starts_a_job_that_a_person_manages_by_command(make_app, home):
    app = make_app()
    code = "from sandbox_py import job\ndef main(): return job.event.json()['issue']['title']"
    await save(app, "title", code)

    def command(*words, **options):
        ran = run_cli(home, "schedules", *words, user="ada", **options)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    with running_gitea() as gitea, serve_http(home) as server:
        add = ["add", "title", "--webhook", "github", "--json"]
        hook = json.loads(command(*add, public_url=server.url))
        secret = "chosen by the person"
        command("secret", hook["schedule_id"], "--set", input=f"\ufeff{secret}\r\n")
        assert command("secret", hook["schedule_id"]).strip() == secret != hook["secret"]
        gitea.api.post("/user/repos", json={"name": "shop"}).raise_for_status()
        for form in ("json", "form"):
            config = {"url": hook["url"], "secret": secret, "content_type": form}
            made = {"type": "gitea", "config": config, "events": ["issues"], "active": True}
            gitea.api.post("/repos/ada/shop/hooks", json=made).raise_for_status()
        await asyncio.to_thread(
            gitea.api.post, "/repos/ada/shop/issues", json={"title": "Größe & co"}
        )
        assert [each.summary for each in await ended_runs(app, "title", 2)] == ["Größe & co"] * 2
        last, _ = json.loads(command("events", hook["schedule_id"], "--json"))["events"]
        command("replay", last["event_id"])
        assert (await ended_runs(app, "title", 3))[-1].event_id == last["event_id"]
        assert hook["url"] in command("list", public_url=server.url)
        assert secret not in str(server.logs())
