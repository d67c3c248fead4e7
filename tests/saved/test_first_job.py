"""What goes wrong with a first job is told with its cause and its fix."""

import pytest

from runwright import InvalidInput, NotFound
from runwright.saved.records import NewTool
from tests.approvals.support import answer, waiting
from tests.saved.support import ANNOUNCE, YEARLY, fire, run, save
from tests.support.server import eventually, run_cli_here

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
