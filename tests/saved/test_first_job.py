"""What goes wrong with a first job is told with its cause and its fix."""

import asyncio

import pytest

from runwright import InvalidInput, NotFound
from runwright.clock import now
from runwright.gate.approvals import holds
from runwright.saved.records import NewTool
from tests.approvals.support import answer, waiting
from tests.approvals.test_commands import terminal
from tests.saved.support import ANNOUNCE, YEARLY, fire, run, save
from tests.support.server import eventually, run_cli, run_cli_here

pytestmark = pytest.mark.anyio

POLL = """
import os
from sandbox_py import fetch

async def main():
    os.environ["OWN"] = os.getenv("DEBUG") or os.environ["HOME"]
    await fetch("URL/flaky", headers={"Authorization": os.environ["SHOP_KEY"]})
"""
ITEMS = """
from sandbox_py import each, fetch

async def handle(item):
    (await fetch("URL/flaky")).raise_for_status() if item == "read" else int(item)

async def main(items: list[str]):
    await each(items, handle)
"""


async def test_a_host_or_key_that_a_job_lacks_is_named_at_each_step(make_app, api, monkeypatch):
    app, code, key = make_app(), POLL.replace("URL", api.url), "--secret SHOP_KEY@HOST"
    with pytest.raises(InvalidInput, match=key):
        await save(app, "poll", code, example={})
    await save(app, "poll", code)
    assert key in (await app.saved.test("ada", "poll")).notes[0]
    made = await app.schedules.create("ada", "poll", YEARLY)
    edit = f"runwright schedules edit {made.schedule_id}"
    assert f"need --allow-host {api.host} {key}, " in made.notice and edit in made.notice

    monkeypatch.setenv("SHOP_KEY", "a-long-random-key")
    app = make_app(secret=[f"SHOP_KEY@{api.host}"])
    await fire(app, made.schedule_id)
    (cause,) = [each.cause for each in await app.incidents.open("ada") if each.kind == "failing"]
    assert key in cause and edit in cause and "KeyError" in cause
    assert "seems to need" not in (await app.schedules.create("ada", "poll", YEARLY)).notice
    assert (await app.saved.test("ada", "poll")).notes[0].startswith(f"A call failed: {api.host}.")


async def test_an_outage_that_is_over_does_not_fail_a_test_against_past_runs(make_app, api):
    app = make_app(allow_host=[api.host])
    await save(app, "items", ITEMS.replace("URL", api.url))
    await run(app, "items", items=["1"])
    await run(app, "items", items=["read"])
    assert not (await app.saved.test("ada", "items", against=9)).success  # It may be our fault.
    with_mistake = await run(app, "items", items=["read", "bad"])
    await run(app, "items", items=["2"])
    tried = await app.saved.test("ada", "items", against=9)
    assert [each.run_id for each in tried.runs if not each.success] == [with_mistake.run_id]
    assert len(tried.runs) == 3 and "outage are left out: 1" in tried.notes[0]


async def test_a_new_version_says_what_holds_it_up(make_app, shop):
    app = make_app(confirm="writes")
    await save(app, "announce", ANNOUNCE)
    made = await app.schedules.create("ada", "announce", YEARLY)
    run_id = await app.schedules.run_now("ada", made.schedule_id)
    await app.runs.start("service")
    (approval,) = await waiting(app)

    async def is_waiting():
        return (await app.runs.status("ada", run_id)).status == "waiting"

    await eventually(is_waiting)
    new = NewTool("announce", ANNOUNCE.replace("#a", "#b"))
    assert f"runs cancel {run_id}" in (await app.saved.save("ada", new)).notes[0]
    again = await app.saved.save("ada", new, keep_rules=True)
    assert "Rules are kept only for a new version" in again.notes[0]
    await answer(app, approval)

    for act in (app.schedules.get, app.schedules.pause):
        with pytest.raises(NotFound, match=f"is a tool.*{made.schedule_id}"):
            await act("ada", "Announce")
        with pytest.raises(NotFound, match="No schedule has"):
            await act("bob", "announce")


def test_a_cron_expression_without_quotes_is_told_to_have_them(home):
    done = run_cli_here(home, "schedules", "add", "poll", "0", "9", "*", "*", "*")
    assert done.returncode == 2 and "quotes" in done.stderr


async def command(home, *arguments):
    return await asyncio.to_thread(run_cli, home, *arguments, user="ada")


async def test_status_puts_questions_first_and_blames_no_code_for_an_outage(make_app, api, home):
    app = make_app(allow_host=[api.host])
    await save(app, "items", ITEMS.replace("URL/flaky", f"{api.url}/busy?wait=3600&code=503"))
    for item in ["read", *["bad"] * 4]:
        made = await app.schedules.create("ada", "items", YEARLY, arguments={"items": [item]})
        await fire(app, made.schedule_id)
    suggests_repair = ["tools repair" in each.fix for each in await app.incidents.open("ada")]
    assert suggests_repair == [False, True, True, True, True]

    await app.db.write(holds.hold, "ada", "items", 1, now())
    shown = (await command(home, "status")).stdout
    assert shown.splitlines()[2].startswith("items waits for approval")
    assert shown.count("items fails") == 4 and "1 more: runwright status --all" in shown
    shown = (await command(home, "status", "--all")).stdout
    assert shown.count("items fails") == 5 and "more:" not in shown


async def test_deleting_a_job_says_what_it_forgets_and_asks_at_a_terminal(make_app, shop, home):
    code = """
        from sandbox_py import each, state
        from sandbox_py.servers import shop

        async def post(text):
            await shop.post("#a", text)
            state["last"] = int(text)

        async def main():
            await each(["1", "2", "bad"], post)
    """
    app = make_app()
    await save(app, "post", code)
    await run(app, "post")
    made = await app.schedules.create("ada", "post", webhook="token")
    await app.schedules.pause("ada", made.schedule_id)
    await app.schedules.change("ada", made.schedule_id, lambda each: each.add_event({}))
    memory = "its state, 2 handled items, 1 carried write, 1 unfinished event"

    with terminal(home, "tools", "delete", "post", exit_code=1) as tty:
        assert memory in await tty.reply("[n]o: ", "n")
        await tty.read_until("Nothing was deleted")
    deleted = await command(home, "tools", "delete", "post")
    assert deleted.stdout == "Deleted post and 1 schedule.\n" and memory in deleted.stderr

    await save(app, "post", code)
    with terminal(home, "tools", "delete", "post") as tty:
        assert await tty.read_until("Deleted post.") == ""
