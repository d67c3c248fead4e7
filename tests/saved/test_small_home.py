"""A home stays small, and keeps no credential longer than a replay needs it."""

import asyncio
import base64
import json
import sqlite3
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from sqlalchemy import func, select, text

from runwright.gate.redaction import Redactor
from runwright.runs import pruning
from runwright.store.schema import metadata
from tests.approvals.support import answer, waiting
from tests.saved.support import YEARLY, run, save
from tests.support.api import Api
from tests.support.server import eventually, run_cli, serve

pytestmark = pytest.mark.anyio

POLLER = """
from sandbox_py import state
from sandbox_py.servers import shop

async def main(fails: bool = False) -> int:
    '''Post what the test has left in the state.'''
    await shop.look()
    for name in (names := state.pop("new", [])):
        await (shop.die() if name == "lost" else shop.post("#a", name))
    assert not fails
    return len(names)
"""
SIGNS_IN = """
import os
from sandbox_py import fetch, once

async def main(url: str) -> str:
    '''Sign in, and use the token.'''
    await once("nonce", lambda: "nonce-" + "0123456789")
    await fetch(f"{url}/look")
    form = {"password": "pw-" + "77213"}
    reply = await fetch(f"{url}/bot{os.environ['BOT_KEY']}/token", data=form)
    headers = {"Authorization": "Bearer " + reply.json()["access_token"]}
    headers["Cookie"] = reply.headers["set-cookie"]
    await fetch(f"{url}/send", json={"text": "hello"}, headers=headers)
    raise RuntimeError(f"{url}/bot{os.environ['BOT_KEY']} is gone")
"""
TOKEN, COOKIE, KEY = "minted-51c2f0a9d3", "cookie-9e1b7741aa", "passed-key-3fa85f64"
TOKEN_REPLY = json.dumps({"access_token": TOKEN}).encode()


class SignIn(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.path)
        body = b"x" * 3_000_000 if self.path == "/large" else TOKEN_REPLY
        self.send_response(200)
        self.send_header("Set-Cookie", f"session={COOKIE}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


async def fire(app, schedule, *new):
    await app.saved.set_state("ada", "poller", {"new": list(new)})
    run_id = await app.schedules.run_now("ada", schedule.schedule_id)
    await app.runs.wait("ada", run_id)
    return run_id


async def count(app, table):
    query = select(func.count()).select_from(metadata.tables[table])
    return await app.db.read(lambda connection: connection.scalar(query))


async def until_count(app, table, wanted):
    async def probe():
        return await count(app, table) == wanted

    await eventually(probe)


def file_bytes(home):
    """Reads in this process, which drops its locks, so the app must be done with the files."""
    return b"".join(each.read_bytes() for each in home.glob("runwright.db*"))


async def test_firings_and_the_record_each_end_with_their_term(database_url, clock, make_app, shop):
    app = make_app(database_url=database_url, confirm_tools=["shop.post"])
    await save(app, "poller", POLLER)
    await app.runs.start()
    schedule = await app.schedules.create("ada", "poller", YEARLY, {})
    await app.schedules.pause("ada", schedule.schedule_id)
    firing = asyncio.create_task(fire(app, schedule, "a", "lost"))
    await answer(app, *await waiting(app))
    await firing
    by_hand = (await run(app, "poller")).run_id
    record = await app.tools.for_user("ada").calls()
    assert len(record) == 4

    clock.advance(days=31)
    await until_count(app, "runs", 1)
    assert [each.run_id for each in await app.runs.recent("ada")] == [by_hand]
    assert [await count(app, name) for name in ("accounts", "saved_runs", "approvals")] == [1, 1, 2]
    kept = await app.tools.for_user("ada").calls()
    assert [(c.tool, c.approval_id) for c in kept] == [(c.tool, c.approval_id) for c in record]

    async def has_no_workflows():
        query = text(f"SELECT count(*) FROM {'dbos.' if database_url else ''}workflow_status")
        return await app.db.read(lambda connection: connection.scalar(query)) == 0

    clock.advance(days=60)
    await until_count(app, "approvals", 1)
    await eventually(has_no_workflows)
    assert [await count(app, name) for name in ("runs", "tool_calls", "carried_writes")] == [
        1,
        0,
        2,
    ]
    assert [each.kind for each in await app.approvals.pending("ada")] == ["outcome"]


async def test_old_items_keep_their_keys_and_old_successes_lose_their_routine_events(
    make_app, clock, monkeypatch
):
    monkeypatch.setattr(pruning, "ITEMS_AT_ONCE", 2)
    app = make_app()
    code = "from sandbox_py import each\nasync def main(keys: list[int]):\n"
    await save(app, "job", f"{code}    return await each(keys, lambda key: 6 // key)")
    by_hand, firings = await run(app, "job", keys=[6]), []
    for keys in ([1, 2], [0]):
        made = await app.schedules.create("ada", "job", YEARLY, {"keys": keys})
        await app.schedules.pause("ada", made.schedule_id)
        firings.append(await app.schedules.run_now("ada", made.schedule_id))
        await app.runs.wait("ada", firings[-1])
    await app.runs.start()

    async def with_events():
        ids = (by_hand.run_id, *firings)
        return [bool(await app.runs.events("ada", each)) for each in ids] == [True, False, True]

    async def with_dates():
        query = text("SELECT key FROM saved_items WHERE handled_at IS NOT NULL")
        return await app.db.read(lambda connection: connection.scalars(query).all()) == ["6"]

    clock.advance(days=2)
    await eventually(with_events)
    clock.advance(days=30)
    await eventually(with_dates)
    assert (await run(app, "job", keys=[1, 2, 3, 6])).data["result"] == [2]


async def test_a_job_with_large_files_keeps_only_its_latest_firings(
    make_app, database_url, monkeypatch
):
    monkeypatch.setattr(pruning, "ROOM_A_DAY", 50_000 / 30)
    app, ids = make_app(database_url=database_url), []
    await save(app, "job", "def main(): open('download', 'w').write('x' * 20_000)")
    by_hand = (await run(app, "job")).run_id
    made = await app.schedules.create("ada", "job", YEARLY)
    for _ in range(3):
        ids.append(await app.schedules.run_now("ada", made.schedule_id))
        await app.runs.wait("ada", ids[-1])
    await app.aclose()
    await (app := make_app(database_url=database_url)).runs.start()
    await until_count(app, "runs", 3)
    assert {each.run_id for each in await app.runs.recent("ada")} == {by_hand, *ids[1:]}


async def test_lists_fold_empty_firings_and_a_failed_run_shows_its_writes(app, home):
    await save(app, "poller", POLLER)
    schedule = await app.schedules.create("ada", "poller", YEARLY, {})
    ids = [await fire(app, schedule, *new) for new in ([], [], ["a"], ["b"], [], [], [])]
    expected = [(ids[6], 2), (ids[3], None), (ids[2], None), (ids[1], 1)]
    assert [(r.run_id, r.folded) for r in await app.runs.recent("ada", fold=True)] == expected
    history = await app.saved.history("ada", "poller", fold=True)
    assert [(each.run_id, each.folded) for each in history] == expected
    assert len(await app.runs.recent("ada")) == 7

    await app.saved.set_state("ada", "poller", {"new": [str(number) for number in range(22)]})
    failed = await run(app, "poller", fails=True)
    assert (failed.status, failed.sent_earlier, len(failed.sent)) == ("failed", 2, 20)
    sent = (await app.runs.detail("ada", failed.run_id)).sent
    assert [(each.tool, each.outcome) for each in sent] == [("post", "ok")] * 22
    assert sent[0].arguments == {"channel": "#a", "text": "0"}

    shown = run_cli(home, "runs", "show", failed.run_id, user="ada").stdout
    assert 'ok      shop.post {"channel": "#a", "text": "21"}' in shown
    assert "(and 2 empty before it)" in run_cli(home, "runs", "list", user="ada").stdout
    async with serve(home, user="ada") as agent:
        listed = (await agent.call("smartspawn_run_list"))["runs"]
    assert [(each["run_id"], each.get("folded")) for each in listed[1:]] == expected

    record = len(await app.tools.for_user("ada").calls(100))
    assert await app.runs.prune("ada", 0) == 8
    assert len(await app.tools.for_user("ada").calls(100)) == record == 32


async def test_an_ended_run_leaves_no_credential_in_the_file(make_app, home, monkeypatch):
    monkeypatch.setenv("BOT_KEY", KEY)
    with Api(handler=SignIn) as api:
        app = make_app(allow_host=[api.host], pass_env=["BOT_KEY"], confirm="writes")
        await save(app, "signs_in", SIGNS_IN, uses=[f"host:{api.host}"])
        ending = asyncio.create_task(run(app, "signs_in", url=api.url))
        for _ in range(2):
            await answer(app, *await waiting(app))
        ended = await ending
    assert api.seen == ["/look", f"/bot{KEY}/token", "/send"]
    assert "/bot[BOT_KEY] is gone" in ended.error and "hello" in str(ended.sent[1].arguments)
    assert await app.runs.prune("ada", 1) == 0
    secrets = [TOKEN, COOKIE, KEY, "pw-77213", "nonce-0123", base64.b64encode(TOKEN_REPLY).decode()]
    files = {each.name: each.read_bytes() for each in home.glob("runwright.db*")}
    assert b"hello" in files["runwright.db"]
    assert not [(name, each) for name in files for each in secrets if each.encode() in files[name]]


async def test_a_large_reply_is_not_kept_and_its_write_is_not_sent_again(make_app, home):
    code = """
    from sandbox_py import fetch, state
    async def main(url: str) -> None:
        '''Fail after a write.'''
        await fetch(url)
        state["size"] = len((await fetch(url, json={})).text)
        raise RuntimeError(state["size"])
    """
    with Api(handler=SignIn) as api:
        app = make_app(allow_host=[api.host])
        await save(app, "large", code, uses=[f"host:{api.host}"])
        errors = [(await run(app, "large", url=f"{api.url}/large")).error for _ in range(2)]
    assert "3000000" in errors[0] and "too large to keep" in errors[1] and len(api.seen) == 3
    assert len(file_bytes(home)) < 6_000_000


async def test_a_home_of_the_last_release_is_scrubbed_and_shrinks(make_app, home):
    home.mkdir()
    file = home / "runwright.db"
    stored = Path(__file__).parents[1] / "release/homes/0.2.0/runwright.db"
    file.write_bytes(stored.read_bytes())
    detail = {"step": "main", "fingerprint": "", "error": None}
    detail["arguments"] = {"headers": {"cookie": COOKIE}}
    result = {"data": TOKEN * 1_000_000}
    with closing(sqlite3.connect(file)) as old, old:
        old.execute("UPDATE runs SET status = 'failed', finished_at = datetime()")
        run_id, user = old.execute("SELECT id, owner FROM runs WHERE kind = 'tool'").fetchone()
        old.execute(
            "INSERT INTO tool_calls (id, run_id, owner, server, tool, started_at, outcome, "
            "read_only, number, detail, result) "
            "VALUES ('c', ?, ?, 'a', 'b', datetime(), 'ok', 0, 99, ?, ?)",
            (run_id, user, json.dumps(detail).encode(), json.dumps(result).encode()),
        )
    assert file.stat().st_size > 17_000_000
    app = make_app()
    assert await app.runs.prune(user, 36_500) == 0
    assert file.stat().st_size < 1_000_000

    def bloat(connection):
        connection.execute(text("UPDATE tool_calls SET result = zeroblob(9000000) WHERE id = 'c'"))

    await app.db.write(bloat)
    assert file.stat().st_size > 9_000_000
    assert await app.runs.prune(user, 0) > 0
    stored = file_bytes(home)
    assert len(stored) < 1_000_000
    assert TOKEN.encode() not in stored and COOKIE.encode() not in stored


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"X-Api-Key": "k", "max_tokens": 5}, {"X-Api-Key": "[redacted]", "max_tokens": 5}),
        ([["Set-Cookie", "a=b"]], [["Set-Cookie", "[redacted]"]]),
        ("https://ada:pw@a.test/?key=k&q=1", "https://ada:[redacted]@a.test/?key=[redacted]&q=1"),
        ('{"refresh_token": "k", "n": 1}', '{"refresh_token": "[redacted]", "n": 1}'),
        ("curl -H 'Authorization: token k' x", "curl -H 'Authorization: [redacted]' x"),
        ("/a%2Fb%2Bsecret/ and a/b+secret", "/[PASSED]/ and [PASSED]"),
        ("xoxb-12345678-abcdefgh sk-learn-is-a-library", "[redacted] sk-learn-is-a-library"),
        ("Invalid token: it has expired in UTC", "Invalid token: it has expired in UTC"),
    ],
)
def test_what_is_redacted(monkeypatch, given, expected):
    monkeypatch.setenv("PASSED", "a/b+secret")
    monkeypatch.setenv("ZONE", "UTC")
    assert Redactor(["PASSED", "ZONE", "UNSET"])(given) == expected
