"""Approving a new version, and going back to an old one, on default settings."""

import asyncio
import json

import httpx2
import pytest
from mcp_types import ElicitResult

from runwright import Conflict, Decision, InvalidInput, NotFound
from runwright.saved.records import NewTool
from runwright.server.http.listener import listening
from runwright.web.application import web_page
from runwright.web.site import Site
from tests.alerts.support import Receiver
from tests.approvals.support import waiting
from tests.approvals.test_commands import cli, terminal  # noqa: F401
from tests.approvals.test_dialogs import Host
from tests.saved.support import run, save
from tests.support.server import PATIENCE_SECONDS, eventually, serve
from tests.versions.support import MENDED, ORDERS, YEARLY, fire, start_job

pytestmark = pytest.mark.anyio

KEEP = ElicitResult(action="accept", content={"decision": "keep_rules"})
AGENT = {"user": "ada", "tool_search": "keyword"}


@pytest.fixture
def chat():
    with Receiver() as receiver:
        yield receiver


async def propose(app, code, name="orders", **options):
    saving = asyncio.create_task(save(app, name, code, by_model=True, **options))
    asking = asyncio.create_task(waiting(app))
    await asyncio.wait([saving, asking], return_when=asyncio.FIRST_COMPLETED)
    assert asking.done(), saving.result()
    return saving, asking.result()[0]


async def rules_by_version(client):
    return [each.within for each in await client.approvals.rules()]


async def test_an_agent_mends_a_job_and_the_person_answers_once(client, office, home, cli, chat):  # noqa: F811
    await start_job(client, office)
    office.receive(2, total=20)
    office.receive(3, amount=30)
    (schedule,) = await client.schedules.list()
    assert (await fire(client, schedule.schedule_id)).status == "failed"
    retry = await cli("tools", "test", "orders", "--schedule", schedule.schedule_id)
    assert retry.returncode == 1 and "KeyError" in retry.stderr
    status = await cli("status", "--json")
    (incident,) = json.loads(status.stdout)["incidents"]
    assert status.returncode == 1 and incident["tool"] == "orders" and "total" in incident["cause"]

    host = Host(KEEP)
    async with serve(home, dialog=host, notify=[chat.apprise("chat")], **AGENT) as agent:
        alert = await chat.gets(1)
        assert "orders" in alert["title"] and "KeyError: 'total'" in alert["message"]
        job = await agent.call("tool_get", name="orders")
        failed = job["runs"][0]
        assert "order['total']" in failed["error"] and "KeyError" in job["incidents"][0]["cause"]
        assert "amount" in json.dumps(failed["calls"]) and job["schedules"][0]["failures"]
        code = job["code"].replace("order['total']", "order.get('amount') or order['total']")
        tested = await agent.call("tool_test", name="orders", code=code, against=5)
        assert tested["success"] and office.posts == ["1: 10 EUR", "2: 20 EUR"]
        assert (await agent.call("tool_save", name="orders", code=code))["version"] == 2

        async def has_recovered():
            return not await client._app.incidents.open("ada")

        await eventually(has_recovered)
        assert "orders" in (await chat.gets(2))["title"]
    (form,) = host.forms
    question, gist, *rest = form.message.splitlines()
    assert question == "Approve a new version of orders?"
    assert "It gains no rights. Lines: +1 -1." in gist and "mended" in gist and "1 the same" in gist
    assert any(line.startswith("    | +") and "amount" in line for line in rest)
    assert "3: 30 EUR" in form.message
    assert office.posts == ["1: 10 EUR", "2: 20 EUR", "3: 30 EUR"]


async def test_the_question_has_the_change_in_every_interface(client, app, office, home, cli):  # noqa: F811
    schedule_id = await start_job(client, office)
    wider = ORDERS.replace(" EUR", " €\u202e").replace("(box", "(folder")
    saving, asked = await propose(app, wider, uses=["shop.*", "mail.inbox"])
    change = asked.change
    assert (change.replaces, change.gained, change.lost) == (1, ["shop.*"], ["shop.post"])
    assert schedule_id in change.breaks[0] and change.rules[0].fixed == {"channel": "#sales"}
    listed = (await cli("approvals", "list")).stdout
    for text in ("BREAKS: The arguments of", "+ shop.*", "€<U+202E>", "--keep-rules"):
        assert text in listed
    shown = json.loads((await cli("approvals", "show", asked.id, "--json")).stdout)
    assert shown["change"]["diff"] == change.diff
    await client.approvals.deny(asked.id)
    with pytest.raises(Exception, match="Denied"):
        await saving

    async def on_the_page(asked):
        site = Site(app, is_local=True)
        settings = app.settings.model_copy(update={"port": 0})
        async with (
            listening(web_page(site), settings) as url,
            httpx2.AsyncClient(
                base_url=url, follow_redirects=True, timeout=PATIENCE_SECONDS
            ) as browser,
        ):
            await browser.get(await site.access.new_link())
            page = (await browser.get("/approvals")).text
            assert "&lt;b&gt;" in page and "<b>" not in page and 'name="keep_rules"' in page
            form = {"ids": asked.id, "keep_rules": "true"}
            sent = await browser.post("/approvals/approve", data=form, headers={"Origin": url})
            assert sent.status_code == 200

    async def at_the_prompt(asked):
        with terminal(home, "approvals", "review") as screen:
            assert "1 different" in await screen.reply(
                "[k]eep its rules, [a]lways, [?] more: ", "k"
            )
            await eventually(lambda: screen.process.poll() is not None)

    answers = [
        on_the_page,
        at_the_prompt,
        lambda asked: cli("approvals", "approve", asked.id, "--keep-rules"),
        lambda asked: client.approvals.approve(asked.id, keep_rules=True),
    ]
    for version, give in enumerate(answers, 2):
        saving, asked = await propose(app, ORDERS.replace("EUR", f"<b>{version}"))
        (past,) = asked.change.runs
        assert not past.same and f"<b>{version}" in past.differences[0]
        await give(asked)
        assert (await client.approvals.get(asked.id)).keeps_rules
        assert (await saving).version == version
        assert await rules_by_version(client) == [f"orders@{version}"]

    saving, asked = await propose(app, MENDED)
    with pytest.raises(InvalidInput, match="takes only a reason"):
        await app.approvals.answer("ada", [asked.id], Decision(approve=False, keep_rules=True), "")
    await client.approvals.approve(asked.id)
    assert "don't hold" in (await saving).notes[0] and await rules_by_version(client) == []
    saving, asked = await propose(app, ORDERS)
    assert "this rule holds again: shop.post" in asked.change.warnings[0]
    await client.approvals.approve(asked.id)
    assert (await saving).rules and office.posts == ["1: 10 EUR"]


async def test_an_approval_holds_only_for_what_it_showed(client, app):
    await client.saved.save("add", "def main(n: int = 0): return n")
    saving, asked = await propose(app, "def main(n: int = 0): return n + 1", "add")
    await client.saved.save("add", "def main(n: int = 0): return n + 2")
    await client.approvals.approve(asked.id)
    with pytest.raises(Conflict, match="saved as version 2 meanwhile"):
        await saving

    saving, asked = await propose(app, "def main(m: int = 0): return m", "add")
    await client.schedules.create("add", YEARLY, {"n": 1})
    await client.approvals.approve(asked.id, always=True)
    with pytest.raises(Conflict, match="would break"):
        await saving
    with pytest.raises(Conflict, match="takes both"):  # The rule answers, so nobody is told.
        await save(app, "add", "def main(m: int = 0): return m", by_model=True)
    assert (await client.saved.get("add")).version == 2


async def test_saving_and_scheduling_is_one_question_and_all_or_nothing(client, home):
    host, code = Host(), "def main(n: int): return n"
    async with serve(home, dialog=host, max_schedules=1, **AGENT) as agent:
        for schedule, cause in [({"cron": YEARLY}, "'n' is a required"), ({"cron": "x"}, "cron")]:
            assert cause in await agent.refused("tool_save", name="a", code=code, schedule=schedule)
        assert not host.forms
        schedule = {"cron": "0 9 * * *", "arguments": {"n": 1}, "timezone": "UTC"}
        saved = await agent.call("tool_save", name="a", code=code, schedule=schedule)
        (form,) = host.forms
        assert "It will run" in form.message.splitlines()[1] and "0 9 * * *" in form.message
        again = await agent.call("tool_save", name="a", code=code, schedule=schedule)
        (stored,) = await client.schedules.list()
        assert saved["schedule"]["schedule_id"] == again["schedule"]["schedule_id"]
        assert (stored.schedule_id, stored.arguments) == (
            saved["schedule"]["schedule_id"],
            {"n": 1},
        )
        refusal = await agent.refused("tool_save", name="b", code=code, schedule=schedule)
    assert "--max-schedules" in refusal and [each.name for each in await client.saved.list()] == [
        "a"
    ]


async def test_going_back_brings_the_rules_back(client, office, cli):  # noqa: F811
    schedule_id = await start_job(client, office)
    await client.saved.save("orders", ORDERS.replace("EUR", "USD"))
    assert await rules_by_version(client) == []
    done = await cli("tools", "restore", "orders", "1")
    assert "as version 3" in done.stdout and '"channel": "#sales"' in done.stdout
    office.receive(2, total=20)
    await fire(client, schedule_id)
    assert office.posts == ["1: 10 EUR", "2: 20 EUR"]
    assert (await client.saved.restore("orders", 1)).version == 3
    with pytest.raises(NotFound, match="no version 9"):
        await client.saved.restore("orders", 9)
    with pytest.raises(NotFound):
        await client.as_user("bob").saved.restore("orders", 1)

    await client.saved.save("orders", ORDERS.replace("box:", "n: int = 0, box:"), keep_rules=True)
    await client.schedules.edit(schedule_id, arguments={"n": 1})
    await client.schedules.pause(schedule_id)
    refused = await cli("tools", "restore", "orders", "1")
    assert refused.returncode == 2 and schedule_id in refused.stderr and "--force" in refused.stderr
    assert await rules_by_version(client) == ["orders@4"]
    forced = await cli("tools", "restore", "orders", "1", "--force")
    assert "will fail" in forced.stderr and "is paused" in forced.stderr


INNER = "def main(a: int, b: str = '') -> int: return a"


async def test_a_version_that_breaks_a_caller_is_refused(client):
    await client.saved.save("inner", INNER)
    head = (
        "from sandbox_py import call_tool\nfrom sandbox_py.servers import saved\nasync def main():"
    )
    await client.saved.save("plain", f"{head}\n    await saved.inner(1, b=str(2))")
    await client.saved.save("spread", f"{head}\n    await call_tool('saved', 'inner', dict(a=1))")
    for before, after, causes in [
        ("a: int", "a: int, c: int", ["plain calls it on line 8", "now requires c"]),
        (", b: str = ''", "", ["'b' was unexpected", "no longer takes b"]),
        ("a: int", "a: list", ["not of type 'array'", "is now array"]),
        ("a: int, b: str = ''", "b: str, a: int = 0", ["value for a would go to b"]),
        ("-> int", "-> list", ["type was integer"]),
    ]:
        with pytest.raises(Conflict) as refusal:
            await client.saved.save("inner", INNER.replace(before, after))
        assert all(cause in str(refusal.value) for cause in causes), refusal.value
    with pytest.raises(Conflict, match=r"may not use shop\.post"):
        await client.saved.save("inner", INNER, uses=["shop.post"])
    assert (await client.saved.save("inner", INNER.replace("'')", "'', c=0)"))).version == 2


async def test_tool_get_fits_the_result_limit(client, home, cli):  # noqa: F811
    code = "def main():\n    print('log ' * 9000)\n    raise ValueError('cause ' * 9000)\n"
    await client.saved.save("loud", code)
    await client.saved.set_state("loud", {"seen": list(range(50_000))})
    await client.runs.wait(await client.saved.start("loud"))
    await client.saved.save("loud", code + "# padding\n" * 600)
    async with serve(home, result_limit=4000, **AGENT) as agent:
        old, new = [await agent.call("tool_get", name="loud", version=n) for n in (1, None)]
    assert (
        max(len(json.dumps(x, separators=(",", ":"), ensure_ascii=False)) for x in (old, new))
        <= 4000
    )
    assert code in old["code"] and "cause" in old["runs"][0]["error"] and old["live_version"] == 2
    assert "code" not in new and "runwright://saved/loud" in new["notes"][0]
    shown = json.loads((await cli("tools", "show", "loud", "--json")).stdout)
    assert len(shown["state"]["seen"]) == 50_000 and shown["locks"] == []
    assert shown["runs"][0]["run_id"] == (await client.saved.overview("loud")).runs[0].run_id
    assert "ValueError" in (await cli("tools", "show", "loud", "--all")).stdout


async def test_the_question_says_what_past_runs_could_not_compare(make_app, tmp_path):
    (folder := tmp_path / "out").mkdir()
    app, code = make_app(mount=[f"{folder}:rw"]), "def main(): pass\n"
    await save(app, "orders", code)
    await run(app, "orders")
    change = await app.saved.review("ada", NewTool("orders", code + "# New"))
    assert change.runs[0].same and f"Changes to {folder} are not kept" in " ".join(change.warnings)
