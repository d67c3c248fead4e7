"""Which calls wait, and what each answer does."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from runwright import Conflict, InvalidInput, NotFound
from runwright.gate.effect import Effect, Target
from runwright.gate.results import Reply
from runwright.work import WorkContext
from tests.approvals.support import Shop, answer, call, outwait, post, start_plan, waiting
from tests.support.server import eventually
from tests.support.timing import skip_ahead
from tests.tools.support import write_config

pytestmark = pytest.mark.anyio


async def test_a_write_waits_goes_out_once_and_is_recorded(make_app, shop, database_url):
    app, other = (make_app(confirm="writes", database_url=database_url) for _ in range(2))
    assert (await call(app, "look"))["successful"]
    sending = call(app)
    (asked,) = await waiting(other)
    assert (asked.name, asked.arguments) == ("shop.post", {"channel": "#a", "text": "hi"})
    assert not shop.posts and await other.approvals.pending("bob") == []
    with pytest.raises(NotFound):
        await answer(other, asked, user="bob")

    answers = await asyncio.gather(
        *(answer(each, asked) for each in (app, other) * 3), return_exceptions=True
    )
    assert sorted(isinstance(each, Conflict) for each in answers) == [False] + [True] * 5
    assert (await sending)["successful"] and shop.posts == ["hi"]
    sent, read = await app.tools.for_user("ada").calls()
    assert (sent.approval_id, sent.approved_by, sent.approved_via) == (asked.id, "ada", "test")
    assert read.approved_by is None

    again = call(app)
    await answer(other, *await waiting(other), approve=False, reason="Once is enough")
    denied = await again
    assert (denied["outcome"], denied["error_code"]) == ("refused", "denied")
    assert "Once is enough" in denied["error"] and shop.posts == ["hi"]


@pytest.mark.parametrize(
    ("settings", "keys", "tool", "waits"),
    [
        ({}, {}, "post", True),
        ({"confirm": "off"}, {}, "post", False),
        ({"confirm": "ALL"}, {}, "look", True),
        ({"confirm_tools": "shop.lo*"}, {}, "look", True),
        ({}, {"confirmTools": ["delete_row"]}, "delete-row", True),
        ({"confirm": "writes", "read_only_tools": "shop.post"}, {}, "post", False),
        ({"confirm": "writes"}, {"readOnlyTools": "post"}, "post", False),
        ({"confirm": "writes", "read_only": True}, {"readOnlyTools": "post"}, "post", False),
    ],
)
async def test_settings_choose_the_calls_that_wait(make_app, home, settings, keys, tool, waits):
    Shop(home, **keys)
    app = make_app(approval_ttl=0.05, **settings)
    result = await call(app, tool)
    assert result["error_code"] == ("denied" if waits else None)
    if waits:
        (late,) = await app.approvals.latest("ada")
        assert late.state == "expired" and "in time" in result["error"]
        with pytest.raises(Conflict, match="expired"):
            await answer(app, late)


async def test_edited_arguments_are_checked_and_the_code_is_told(app, shop):
    plan = start_plan(app, f"return await {post('hi')}")
    (asked,) = await waiting(app)
    for bad in ({"channel": "#b"}, {"channel": "#b", "text": 5}, {"text": float("nan")}):
        with pytest.raises(InvalidInput, match="arguments"):
            await answer(app, asked, arguments=bad)
    await answer(app, asked, arguments={"channel": "#b", "text": "hello"})
    result = (await plan).result
    assert result["edited_arguments"] == {"channel": "#b", "text": "hello"} and result["logs"]
    assert shop.calls("post") == [result["edited_arguments"]]


async def test_a_person_sees_the_names_and_arguments_that_go_out(app, shop):
    sending = call(app, "delete_row", id=1)
    (asked,) = await waiting(app)
    assert asked.tool == "delete-row"
    await answer(app, asked, always=True)
    await sending
    assert (await call(app, "delete-row", id=2))["successful"]


async def test_a_rule_allows_its_fixed_arguments_until_it_is_revoked(app, shop):
    calls = [call(app, channel=channel, text=channel) for channel in ("#a", "#a", "#b")]
    first = next(each for each in await waiting(app, 3) if each.arguments["channel"] == "#a")
    with pytest.raises(InvalidInput, match="no argument 'chanel'"):
        await answer(app, first, fixed=["chanel"])
    given = await answer(app, first, fixed=["channel"])
    (rule,) = await app.approvals.rules("ada")
    assert (len(given.answered), rule.fixed) == (2, {"channel": "#a"})
    await asyncio.gather(*calls[:2])
    await call(app, channel="#a", text="more")
    assert shop.posts == ["#a", "#a", "more"]
    assert (await app.tools.for_user("ada").calls())[0].approved_via == f"rule {rule.id}"

    calls.append(call(app, user="bob"))
    await waiting(app, user="bob")
    with pytest.raises(NotFound):
        await app.approvals.revoke("bob", [rule.id])
    await app.approvals.revoke("ada", [rule.id.upper()])
    calls.append(call(app))
    await waiting(app, 2)
    for each in calls:
        each.cancel()
    await waiting(app, 0)
    assert len(shop.posts) == 3


async def test_a_fixed_value_is_not_matched_by_one_of_another_type(app):
    first = call(app, "delete-row", id=1)
    await answer(app, *await waiting(app), fixed=["id"])
    await first
    others = [call(app, "delete-row", id=True), call(app, "delete-row", all=1)]
    await answer(app, *await waiting(app, 2), approve=False)
    await asyncio.gather(*others)


async def test_a_rule_given_in_a_saved_tool_holds_for_that_version_alone(app, shop):
    def call_in(*scopes):
        with WorkContext(*scopes).entered():
            return call(app)

    first = call_in("saved:report@1")
    await answer(app, *await waiting(app), always=True)
    await asyncio.gather(first, call_in("saved:report@1"))
    others = [call_in("saved:report@2"), call_in(), call_in("saved:outer@1", "saved:report@1")]
    await answer(app, *await waiting(app, 3), approve=False)
    await asyncio.gather(*others)
    assert len(shop.posts) == 2


async def test_calls_made_together_wait_together_and_one_answer_allows_the_next(app, shop):
    rows = "[call_tool('shop', 'delete-row', {'id': each}) for each in range(134)]"
    plan = start_plan(app, f"return [r['outcome'] for r in await asyncio.gather(*{rows})]")
    asked = await waiting(app, 134)
    assert [each.arguments["id"] for each in asked] == list(range(134))
    await answer(app, asked[0], next_calls=99)
    await answer(app, *await waiting(app, 34), approve=False)
    assert (await plan).result.count("ok") == len(shop.calls("delete-row")) == 100

    loop = start_plan(app, f"for _ in range(5): await {post('loop')}")
    await answer(app, *await waiting(app), next_calls=3)
    await eventually(lambda: len(shop.posts) == 4)
    await answer(app, *await waiting(app), next_calls=10)
    await loop
    later = start_plan(app, f"await {post('another execution')}")
    await answer(app, *await waiting(app), approve=False)
    await later
    assert shop.posts == ["loop"] * 5


async def test_waiting_stops_the_clock_and_holds_no_slot(make_app, shop):
    app = make_app(confirm="writes", max_parallel_code=1)
    await start_plan(app, "await call_tool('shop', 'look')")
    plan = start_plan(app, f"await {post('hi')}\nawait asyncio.sleep(600)", timeout=60)
    (asked,) = await waiting(app)
    await outwait(app, asked, 60)
    assert (await start_plan(app, "return 1")).result == 1
    await answer(app, asked)
    await eventually(lambda: shop.posts)
    skip_ahead(60)
    assert (await plan).timed_out and shop.posts == ["hi"]


async def test_code_that_ends_or_is_stopped_withdraws_its_calls(app, shop):
    stopped = start_plan(app, f"await {post('stopped')}")
    (asked,) = await waiting(app)
    stopped.cancel()
    await waiting(app, 0)
    with pytest.raises(Conflict, match="withdrawn"):
        await answer(app, asked)

    await start_plan(app, f"await asyncio.wait_for({post('given up')}, 0.2)")
    await waiting(app, 0)
    assert not shop.posts


async def test_policy_is_asked_again_after_the_wait(app, shop, home):
    sending = call(app)
    asked = await waiting(app)
    write_config(home, shop=shop.entry | {"denyTools": "post"})
    await answer(app, *asked)
    assert (await sending)["error_code"] == "not_found" and not shop.posts


async def test_too_many_or_too_large_questions_are_refused(make_app, shop):
    app = make_app(confirm="writes", max_approvals_per_user=1, approval_size_limit="1KiB")
    assert "--approval-size-limit" in (await call(app, channel="#a", text="x" * 2000))["error"]
    first = call(app)
    asked = await waiting(app)
    assert "--max-approvals-per-user" in (await call(app))["error"]
    await answer(app, *asked)
    assert (await first)["successful"] and shop.posts == ["hi"]


async def test_any_effect_can_pass_the_gate(app):
    async def deliver():
        return Reply("made", status=201)

    async def resolve(effect, _rights):
        return Target(effect.server, effect.tool, effect.arguments, deliver)

    request = Effect("request", "api.test", "POST", {"url": "https://api.test/a"}, resolve)
    toolbox = app.tools.for_user("ada")
    passing = asyncio.create_task(toolbox.gate(request))
    (asked,) = await waiting(app)
    with pytest.raises(InvalidInput, match="can't be edited"):
        await answer(app, asked, arguments={"url": "https://api.test/b"})
    await answer(app, asked)
    assert (await passing)["data"] == "made"
    (record,) = await toolbox.calls()
    assert (record.status, record.approved_by) == (201, "ada")


async def test_the_webhook_hears_of_calls_that_wait_but_not_of_their_arguments(make_app, shop):
    bodies = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])).decode())
            self.send_response(500 if len(bodies) == 1 else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        app = make_app(confirm="writes")
        calls = [call(app, channel="#a", text="a secret") for _ in range(2)]
        asked = await waiting(app, 2)
        make_app(webhook_url=f"http://127.0.0.1:{server.server_port}/hook").alerts.start()
        await eventually(lambda: len(bodies) > 1)
        server.shutdown()
    await answer(app, *asked)
    await asyncio.gather(*calls)
    told = json.loads(bodies[1])
    assert {each["id"] for each in told["approvals"]} == {each.id for each in asked}
    assert (told["event"], told["user"]) == ("approval_waiting", "ada")
    assert "secret" not in bodies[1]


async def test_rules_that_are_made_at_once_do_not_block_each_other(make_app, shop, postgres_url):
    app = make_app(database_url=postgres_url)
    calls = [call(app, channel=f"#{number}", text="hi") for number in range(8)]
    asked = await waiting(app, 8)
    answers = await asyncio.gather(*(answer(app, each, fixed=["channel"]) for each in asked))
    assert [len(each.rules) for each in answers] == [1] * 8
    assert all(each["successful"] for each in await asyncio.gather(*calls))
