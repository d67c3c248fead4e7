"""A failed firing is tried again if its cause may pass, and sends nothing twice."""

import itertools
from datetime import UTC, datetime, timedelta

import pytest

from tests.approvals.support import answer, waiting
from tests.saved.support import YEARLY, save, settled
from tests.support.ports import free_port
from tests.support.server import PATIENCE_SECONDS, eventually
from tests.tools.support import puppet, write_config

pytestmark = pytest.mark.anyio

MONDAY = datetime(2031, 3, 3, 8, 59, 10, tzinfo=UTC)
GREET = """
from sandbox_py import fetch, job

async def main():
    await fetch("URL/status?code=200", content="Good morning")
    await fetch("URL/flaky")
    return [job.scheduled_at]
"""
WINDOW = GREET.replace("[job.scheduled_at]", "job.scheduled_at, job.since")


async def greeter(make_app, api, clock, cron, code=GREET, **settings):
    clock.set(MONDAY)
    app = make_app(allow_host=[api.host], **settings)
    await save(app, "greet", code.replace("URL", api.url))
    made = await app.schedules.create("ada", "greet", cron, timezone="UTC")
    await app.runs.start("service")
    clock.set(made.next_run)
    return app, made


async def history(app):
    return (await app.saved.history("ada", "greet"))[::-1]


async def test_retries_slow_down_and_carry_writes_to_their_own_tick_only(
    make_app, api, clock, database_url
):
    app, made = await greeter(make_app, api, clock, "0 9 * * *", database_url=database_url)
    pauses = []
    for count in range(1, 11):
        failing = await settled(app, made, count)
        assert (failing.state, failing.failures) == ("active", count)
        pauses.append((failing.retry_at - (await history(app))[-1].finished_at).total_seconds())
        clock.set(failing.next_run if count < 10 else made.next_run + timedelta(days=1))
    assert pauses[0] <= 30 and pauses == sorted(pauses) and pauses[-2:] == [3600, 3600]

    failing = await settled(app, made, 11)
    assert api.writes == [b"Good morning"] * 2  # Tuesday's tick overtook Monday's retry.
    api.status = 200
    clock.set(failing.retry_at)
    well = await settled(app, made, 12)
    assert (well.failures, well.problem, well.retry_at) == (0, None, None)
    assert well.next_run == made.next_run + timedelta(days=2) and len(api.writes) == 2
    past = await history(app)
    assert [each.started_by for each in past] == ["tick", *["retry"] * 9, "tick", "retry"]
    assert [each.tick.day for each in past] == [3] * 10 + [4] * 2
    result = (await app.runs.result("ada", past[-1].run_id)).data["result"]
    assert datetime.fromisoformat(result[0]) == past[-1].tick

    clock.set(well.next_run)
    await settled(app, made, 13)
    assert len(api.writes) == 3


async def test_a_tick_that_takes_up_a_failed_ones_window_repeats_no_write(make_app, api, clock):
    app, made = await greeter(make_app, api, clock, "0 9 * * *", WINDOW)
    await settled(app, made, 1)
    api.status = 200
    clock.advance(days=20)
    well = await settled(app, made, 2)
    assert api.writes == [b"Good morning"] and well.skipped == 19
    assert (await history(app))[-1].tick == made.next_run + timedelta(days=20)
    clock.set(well.next_run)
    await settled(app, made, 3)
    assert len(api.writes) == 2


async def test_open_traffic_is_not_repeated_by_a_retry(make_app, api, clock):
    code = """
        from urllib.request import urlopen
        def main():
            urlopen("URL/status?code=200", b"Good morning")
            urlopen("URL/flaky")
    """
    app, made = await greeter(make_app, api, clock, "0 9 * * *", code, allow_network=True)
    failed = await settled(app, made, 1)
    assert failed.retry_at is None and "503" in failed.problem and "--allow-net" in failed.problem
    assert failed.next_run == made.next_run + timedelta(days=1) and api.writes == [b"Good morning"]


async def test_only_a_cause_that_may_pass_is_tried_again(make_app, api, home):
    closed = f"127.0.0.1:{free_port()}"
    write_config(home, shop=puppet(tools=["fail", "raw"]), web={"url": f"{api.url}/busy?wait=400"})
    app = make_app(allow_host=[api.host, closed], tool_search="keyword")
    limited = {"isError": True, "content": [], "structuredContent": {"retry_after": 300}}
    cases = {
        "await fetch(URL + '/flaky')": 20,
        "await fetch(URL + '/status?code=401')": 20,
        f"await fetch('http://{closed}/')": 20,
        "await fetch(URL + '/hang_up')": 20,
        "await fetch(URL + '/hold', timeout=0.05)": 20,
        "await fetch(URL + '/busy?wait=600')": 600,
        "await fetch(URL + '/busy?wait=90&code=403')": 90,
        "await fetch(URL + '/busy?wait=1e400')": 86_400,
        "import urllib.request as u; u.urlopen(URL + '/busy?wait=120')": 120,
        "(await fetch(URL + '/flaky')).ok or {}['rows']": 20,
        "await call_tool('shop', 'fail')": 20,
        "raise ValueError((await call_tool('shop', 'fail'))['error'])": 20,
        f"await call_tool('shop', 'raw', {{'result': {limited}}})": 300,
        "await call_tool('web', 'any')": 400,
        "await each([1], lambda n: fetch(URL + '/flaky'))": 20,
        "raise TimeoutError": 20,
        "import sqlite3; sqlite3.connect('').execute('SELECT * FROM typo')": None,
        "1 / 0": None,
        "await fetch(URL + '/status?code=404')": None,
        "(await call_tool('shop', 'fail'))['error']; {}['rows']": None,
        "await each([2], lambda n: n / 0)": None,
        "await call_tool('saved', 'broken')": None,
    }
    await save(app, "broken", "def main(): 1 / 0")
    code = "from sandbox_py import call_tool, each, fetch\nasync def main(case: int):\n"
    code += f"    URL = {api.url!r}\n"
    code += "".join(f"    if case == {at}:\n        {line}\n" for at, line in enumerate(cases))
    uses = ["shop.*", "web.*", "saved.broken", f"host:{api.host}", f"host:{closed}"]
    await save(app, "job", code, uses=uses)
    found = {}
    for at, line in enumerate(cases):
        made = await app.schedules.create("ada", "job", YEARLY, {"case": at})
        await app.runs.wait("ada", await app.schedules.run_now("ada", made.schedule_id))
        failed = await settled(app, made, 1)
        (past,) = await app.saved.history("ada", "job", 1)
        assert failed.failures == 1, line
        found[line] = failed.retry_at and (failed.retry_at - past.finished_at).total_seconds()
    assert found == cases


async def test_a_broken_schedule_slows_down_and_a_mend_catches_up_at_once(make_app, api, clock):
    api.status = 200
    app, made = await greeter(make_app, api, clock, "* * * * *", GREET.replace("[job", "[oops"))
    for count in range(1, 7):
        failing = await settled(app, made, count)
        assert failing.retry_at is None and "NameError" in failing.problem
        if count < 6:
            clock.set(failing.next_run)
    past = await history(app)
    gaps = [round((b.created_at - a.finished_at).seconds / 60) for a, b in itertools.pairwise(past)]
    assert gaps == [1, 1, 1, 3, 5] and {each.started_by for each in past} == {"tick"}

    sent = len(api.writes)
    clock.set(past[-1].finished_at)
    saved = await save(app, "greet", GREET.replace("URL", api.url))
    assert f"{made.schedule_id} was failing, and now tries again" in str(saved.notes)
    assert (await settled(app, made, 7)).problem is None and len(api.writes) == sent

    await app.schedules.pause("ada", made.schedule_id)
    saved = await save(app, "greet", GREET.replace("URL", api.url) + "# changed")
    assert f"runwright schedules resume {made.schedule_id}" in str(saved.notes)


async def test_run_resume_and_edit_try_the_failed_tick_again_at_once(make_app, api, clock):
    app, made = await greeter(make_app, api, clock, "0 9 * * *")
    schedules, ids = app.schedules, ("ada", made.schedule_id)

    async def pause_and_resume(*ids):
        assert (await schedules.pause(*ids)).retry_at is None
        await schedules.resume(*ids)

    acts = [schedules.run_now, schedules.resume, schedules.edit, pause_and_resume]
    for count, act in enumerate(acts, 1):
        await settled(app, made, count)
        await act(*ids)
    await settled(app, made, 5)
    past = await history(app)
    assert {each.tick for each in past} == {made.next_run} and len(api.writes) == 1
    assert past[-1].created_at < made.next_run + timedelta(seconds=100)


async def test_retry_after_holds_the_ticks_too(make_app, api, clock):
    code = GREET.replace("flaky", "busy?wait=900")
    app, made = await greeter(make_app, api, clock, "* * * * *", code)
    assert (await settled(app, made, 1)).next_run >= made.next_run + timedelta(seconds=900)


async def test_a_denial_is_no_failure(make_app, api, clock):
    app, made = await greeter(make_app, api, clock, "0 9 * * *", confirm="writes")
    await answer(app, *await waiting(app), approve=False)
    denied = await settled(app, made, 1)
    assert (denied.failures, denied.problem, denied.retry_at) == (0, None, None)
    assert (await history(app))[0].error_code == "denied" and api.writes == []

    clock.set(denied.next_run)
    (asked,) = await waiting(app)
    await app.schedules.edit("ada", made.schedule_id, cron=YEARLY)
    clock.set(asked.expires_at)
    await app.approvals.pending("ada")
    expired = await settled(app, made, 2)
    assert "nobody approved" in expired.problem and expired.retry_at is None


async def test_a_corrected_clock_stops_nothing_and_doubles_nothing(make_app, api, clock):
    api.status = 200
    app, made = await greeter(make_app, api, clock, "0 * * * *", WINDOW)
    await settled(app, made, 1)
    clock.advance(minutes=-5)

    async def has_followed():
        return (await app.incidents.status("ada")).jobs[0].last_success is None

    await eventually(has_followed)
    ten = (await settled(app, made, 1)).next_run
    assert ten == made.next_run + timedelta(hours=1)

    for count in (2, 3):
        clock.advance(days=1)
        await settled(app, made, count)
    clock.set(ten + timedelta(minutes=30))

    async def is_back():
        return (await app.schedules.get("ada", made.schedule_id)).next_run == ten.replace(hour=11)

    await eventually(is_back)
    clock.set(ten.replace(hour=11))
    last = await app.runs.result("ada", (await eventually(lambda: fired_at(app, 11))).run_id)
    assert [datetime.fromisoformat(each) for each in last.data["result"]] == [
        ten.replace(hour=11),
        made.next_run,
    ]


async def test_a_clock_that_is_corrected_while_nothing_runs_stops_nothing(make_app, clock):
    clock.set(MONDAY)
    app = make_app()
    await save(app, "greet", "def main(): pass")
    made = await app.schedules.create("ada", "greet", "*/2 * * * * *", timezone="UTC")
    clock.advance(days=1)
    await app.schedules.on_tick("ada", made.schedule_id)
    await app.aclose()
    (wrong,) = await history(app := make_app())
    assert clock.now() - wrong.tick < timedelta(hours=1)  # It is the last of 43,200 ticks.
    clock.set(MONDAY + timedelta(minutes=5))
    await app.runs.start("service")

    async def has_fired_today():
        return any(each.tick.day == MONDAY.day for each in await history(app))

    await eventually(has_fired_today)


async def fired_at(app, hour):
    past = await history(app)
    return next(
        (
            x
            for x in past
            if x.finished_at and x.tick == MONDAY.replace(hour=hour, minute=0, second=0)
        ),
        None,
    )


async def test_an_approval_lasts_until_its_write_may_have_been_done(make_app, api, clock):
    code = "from sandbox_py import fetch\nasync def main(): await fetch('URL/flaky', content='hi')"
    app, made = await greeter(make_app, api, clock, "0 9 * * *", code, confirm="writes")
    await answer(app, *await waiting(app))
    for count in (1, 2, 3):
        failing = await settled(app, made, count)
        api.status = 200 if count == 3 else 503
        clock.set(failing.retry_at)
    well = await settled(app, made, 4)
    assert (well.failures, len(api.writes)) == (0, 4)

    clock.set(well.next_run)
    api.status = 503
    await answer(app, *await waiting(app))
    await settled(app, made, 5)
    clock.advance(days=8)  # That is past --approval-ttl.
    await waiting(app)
    assert len(api.writes) == 5


async def test_a_process_that_closes_as_its_firing_ends_still_counts_it(make_app, monkeypatch):
    monkeypatch.setattr("runwright.runs.engine.executor.ENDING_SECONDS", PATIENCE_SECONDS)
    await save(reader := make_app(serve_runs=False), "bad", "def main(): 1 / 0")
    made = await reader.schedules.create("ada", "bad", YEARLY)
    for count in (1, 2, 3):
        app = make_app()
        await app.runs.wait("ada", await app.schedules.run_now("ada", made.schedule_id))
        await app.aclose()
        assert (await reader.schedules.get("ada", made.schedule_id)).failures == count
