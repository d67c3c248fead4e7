"""A finished task becomes a saved tool, which gives the right answer on new data."""

import asyncio
import textwrap

import pytest

from runwright import Conflict, InvalidInput, NotFound, RunwrightError
from runwright.gate.approvals.service import decision
from runwright.planner.budget import Budget
from runwright.testing import Answer
from tests.planner import support
from tests.planner.support import code, finish, invoice_script, post, posted, told, tool
from tests.saved.support import call, save
from tests.support.api import Api
from tests.support.server import eventually
from tests.tools.support import journaled, puppet, write_config

pytestmark = pytest.mark.anyio

TASK = "Post the total of my unread invoices to #finance"
TOTAL = 'sum(int(mail["messageText"].split()[1]) for mail in found["data"]["messages"])'
TOOL = f'''\
from sandbox_py.servers import gmail, slack

async def main(channel: str = "#finance") -> int:
    """Post the total of the unread invoices, such as 420."""
    found = await gmail.gmail_search(query="is:unread invoice")
    total = {TOTAL}
    await slack.slack_post_message(channel=channel, text=f"Unread invoices: {{total}} EUR")
    return total
'''


def block(source):
    return Answer(f"Here it is.\n```python\n{textwrap.dedent(source)}\n```")


async def solved(app, model, task=TASK):
    model.script = invoice_script
    result = await app.planner.solve("ada", task)
    assert result.success
    model.requests.clear()
    return result.run_id


def correction(model):
    return model.requests[-1].messages[-1]["content"]


async def test_one_more_reply_makes_a_tool_that_follows_new_data(
    planner_app, model, monkeypatch, database_url
):
    app = planner_app(database_url=database_url)
    run_id = await solved(app, model)
    before = (await app.planner.spent("ada")).usd_estimate
    model.queue(block(TOOL))
    saved = await app.planner.save("ada", run_id, "total")

    assert (saved.version, saved.example_result, saved.notes) == (1, 420, [])
    assert saved.uses == ["gmail.gmail_search", "slack.slack_post_message"]
    assert (await app.saved.get("ada", "total")).run_id == run_id
    (request,) = model.requests
    for shown in (TASK, TOTAL, "Unread invoices: 420 EUR", "slack.slack_post_message(channel"):
        assert shown in request.text
    spent = (await app.planner.spent("ada")).usd_estimate - before
    assert spent == pytest.approx(model.bill, abs=1e-8)

    monkeypatch.setattr(support, "INVOICES", [{"messageText": "Due: 55 EUR"}])
    assert (await app.tools.for_user("ada").call("saved", "total", {}))["data"] == 55
    assert posted() == ["Unread invoices: 420 EUR", "Unread invoices: 55 EUR"]
    assert len(model.requests) == 1


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        (TOOL.replace("{total}", "420"), "420 written out"),
        (TOOL.replace(TOTAL, "420.0"), "420.0 written out"),
        (TOOL.replace('"#finance"', '"#finance", total: int = 420'), "420 written out"),
        (TOOL.replace(' = "#finance"', ""), "Give channel"),
        (TOOL.replace("messageText", "body"), "KeyError"),
        (
            TOOL.replace("found = ", "await gmail.gmail_send_email('a@b.c', 's', 'b'); found = "),
            "gmail_send_email, which the task did not",
        ),
        (
            TOOL.replace("return", "for _ in range(99): await gmail.gmail_search('a')\n    return"),
            "more calls",
        ),
        (f"# /// script\n# dependencies = ['left-pad']\n# ///\n{TOOL}", "package left-pad"),
        (TOOL.replace(TOTAL, f"{TOTAL} // 2"), "210 EUR"),
        (TOOL.replace("await slack", "# await slack"), "would not call slack"),
        ("total = 1 +", "syntax error"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
async def test_faulty_code_is_corrected_and_sends_nothing(app, model, wrong, fault):
    run_id = await solved(app, model)
    model.queue(block(wrong), block(TOOL))
    saved = await app.planner.save("ada", run_id, "total")
    assert fault in correction(model) and (saved.version, saved.notes) == (1, [])
    assert TOOL in (await app.saved.get("ada", "total")).code
    assert [slug for _, slug, _ in support.received if "SEND" in slug] == ["SLACK_SEND_MESSAGE"]


@pytest.mark.parametrize("written", ["1,420.50", "1420.5", "1.420,50"])
async def test_a_total_that_the_model_added_in_its_head_is_never_saved(app, model, written):
    read = tool("gmail", "gmail_search", query="invoice")
    model.queue(read, post("Due: 1,420.50 EUR"), finish())
    run_id = (await app.planner.solve("ada", TASK)).run_id
    model.script = lambda _request: block(TOOL.replace("{total}", written))

    with pytest.raises(RunwrightError, match=f"(?s)3 times.*{written} written out"):
        await app.planner.save("ada", run_id, "total")
    assert await app.saved.latest("ada") == [] and len(model.requests) == 3 + 3


async def test_a_number_that_the_user_gave_may_stay(app, model):
    run_id = await solved(app, model, f"{TASK} if it is at most 420")
    model.queue(block(TOOL.replace('"#finance"', '"#finance", most: int = 420')))
    assert (await app.planner.save("ada", run_id, "total")).notes == []


async def test_a_doubt_that_the_model_keeps_goes_to_the_user(app, model, monkeypatch):
    run_id = await solved(app, model)
    monkeypatch.setattr(support, "INVOICES", [{"messageText": "Due: 55 EUR"}])
    model.script = lambda _request: block(TOOL.replace("is:unread", "after:2026/01/31"))
    notes = " ".join((await app.planner.save("ada", run_id, "total")).notes)
    for doubt in ("2026/01/31", "55 EUR", "420 EUR"):
        assert doubt in notes and doubt in correction(model)
    assert len(model.requests) == 2 and len(posted()) == 1


async def test_a_tool_that_is_not_marked_as_reading_is_answered_from_the_journal(
    app, model, home, tmp_path
):
    write_config(home, shop=puppet(journal=(log := tmp_path / "log")))
    model.queue(tool("gmail", "gmail_search", query="a"), Answer.call("ask_user", question="Size?"))
    asked = await app.planner.solve("ada", "Order", can_ask=True)
    model.queue(tool("shop", "echo", size="large", shelf=4711), finish("Ordered from shelf 4711."))
    done = await app.planner.solve("ada", "Large", continue_run_id=asked.run_id)
    model.script = lambda _request: block("""
        from sandbox_py import call_tool, once, state
        async def main(size: str = "large", shelf: int = 4711):
            state["last"] = await once("size", lambda: size)
            return (await call_tool("shop", "echo", {"size": size, "shelf": shelf}))["data"]
    """)
    saved = await app.planner.save("ada", done.run_id, "order")

    assert saved.example_result["arguments"] == {"size": "large", "shelf": 4711}
    assert await app.saved.state("ada", "order") == {}
    assert saved.uses == ["shop.echo"] and "4711" in saved.notes[0]
    assert len(journaled(log, "tools/call")) == 1
    assert all(said in model.requests[-1].text for said in ("Order", "Size?", "Large"))


async def test_a_trial_sends_no_post_to_a_host_and_the_tool_keeps_that_host(planner_app, model):
    with Api() as api, Api() as other:
        app = planner_app(allow_host=[api.host, other.host])
        request = f"(await fetch('{api.url}/echo', method='POST', content='hi')).status"
        model.queue(code(f"from sandbox_py import fetch\nreturn {request}"), finish())
        run_id = (await app.planner.solve("ada", "Ping")).run_id
        source = f"from sandbox_py import fetch\nasync def main(): return {request}"
        model.queue(block(source.replace(api.url, other.url)), block(source))
        saved = await app.planner.save("ada", run_id, "ping")
        assert (saved.uses, saved.example_result) == ([f"host:{api.host}"], 200)
        assert (api.writes, other.seen) == ([b"hi"], [])
        assert (await call(app, "ping"))["data"] == 200 and len(api.writes) == 2


async def test_code_that_could_change_files_is_not_tried(planner_app, model, tmp_path):
    (folder := tmp_path / "out").mkdir()
    app, append = planner_app(mount=f"{folder}:rw"), f"open('{folder}/log', 'a').write('x')"
    model.queue(code(append), finish(), block(f"def main():\n    {append}"))
    saved = await app.planner.save("ada", (await app.planner.solve("ada", "Log")).run_id, "log")
    assert "not tried" in saved.notes[0] and (folder / "log").read_text() == "x"


async def test_under_confirm_a_person_sees_the_code_first(planner_app, model):
    run_id = await solved(planner_app(), model)
    app = planner_app(confirm="writes")
    model.queue(block(TOOL))
    saving = asyncio.create_task(app.planner.save("ada", run_id, "total"))
    await eventually(lambda: app.approvals.pending("ada"))
    (waiting,) = await app.approvals.pending("ada")
    assert TOOL in waiting.arguments["code"] and await app.saved.latest("ada") == []
    await app.approvals.answer("ada", [waiting.id], decision(), "command")
    assert (await saving).version == 1


async def test_what_cannot_be_saved_costs_nothing(app, model):
    stopped = await app.planner.solve("ada", "Go", Budget(max_steps=0))
    run_id = await solved(app, model)
    with pytest.raises(Conflict, match="did not finish"):
        await app.planner.save("ada", stopped.run_id, "total")
    with pytest.raises(NotFound):
        await app.planner.save("bob", run_id, "total")
    with pytest.raises(InvalidInput, match="can't name a tool"):
        await app.planner.save("ada", run_id, "my total")
    with pytest.raises(RunwrightError, match="not saved"):
        await app.planner.save("ada", run_id, "total", max_usd=0.00001)
    assert model.requests == []


async def test_a_tool_may_call_the_saved_tools_that_its_task_called(app, model):
    await save(app, "total", TOOL)
    model.queue(tool("saved", "total"), finish())
    run_id = (await app.planner.solve("ada", "Post the total")).run_id
    model.queue(
        block("from sandbox_py.servers import saved\nasync def main(): await saved.total()")
    )
    saved = await app.planner.save("ada", run_id, "outer")

    assert "not tried" in saved.notes[0] and len(posted()) == 1
    assert saved.uses == ["gmail.gmail_search", "saved.total", "slack.slack_post_message"]
    assert (await call(app, "outer"))["successful"] and len(posted()) == 2


async def test_a_saved_tool_that_a_restart_cut_short_is_not_taken_for_done(
    planner_app, model, home, tmp_path
):
    write_config(home, shop=puppet(journal=(log := tmp_path / "log")))
    slow = "from sandbox_py.servers import shop\nasync def main():\n    await shop.echo()\n"
    await save(first := planner_app(), "slow", slow + "    await shop.sleep(seconds=60)")
    model.queue(tool("saved", "slow"))
    run_id = (await first.planner.submit("ada", "Order")).run_id
    await eventually(lambda: len(journaled(log, "tools/call")) == 2)
    await first.runs.aclose()

    await planner_app().runs.wait("ada", run_id)
    (report,) = told(model.requests[-1])
    assert not report["successful"] and len(journaled(log, "tools/call")) == 2
    assert [each["outcome"] for each in report["calls"]] == ["unknown", "ok"]
