"""A person hears of each cause once, whatever fails on the way."""

import asyncio
import io
import json
import logging
import re
from datetime import timedelta

import pytest
from sqlalchemy import Connection, func, select

from runwright import InvalidInput
from runwright.settings import load_settings
from runwright.store.tables.alerts import outbox
from tests.alerts.support import CHECK, fire, kinds, passes
from tests.approvals.support import answer, call, waiting
from tests.approvals.test_runs import suspended
from tests.saved.support import YEARLY, ended_runs, run, save, settled
from tests.support.server import PATIENCE_SECONDS, eventually, run_cli
from tests.support.services import running_mail

pytestmark = pytest.mark.anyio

SAY = """
    from sandbox_py import job, state
    async def main(texts: list[str], fails: bool = False):
        for text in texts:
            await job.notify(text)
        assert not fails
"""


async def broken_job(app, user="ada", name="check"):
    await save(app, name, CHECK, user)
    await app.saved.set_state(user, name, {"broken": True})
    return await app.schedules.create(user, name, YEARLY, {"label": "private-argument"})


async def test_an_outage_gives_one_alert_a_daily_reminder_and_one_recovery(
    make_app, receiver, clock, database_url
):
    settings = {"user": "ada", "database_url": database_url, "allow_host": receiver.host}
    settings |= {"notify": receiver.apprise("chat"), "public_url": "https://jobs.test"}
    app = make_app(**settings)
    make_app(**settings).alerts.start(is_serving=True)
    code = f"from sandbox_py import fetch\nasync def main(): await fetch('{receiver.url('api')}')"
    await save(app, "rates", code)
    schedule = await app.schedules.create("ada", "rates", YEARLY)
    await app.runs.start("service")

    receiver.status["api"], receiver.headers = 502, {"Retry-After": "0"}
    await fire(app, schedule)
    assert await kinds(app) == ["failing"]
    receiver.status.clear()
    clock.advance(seconds=31)
    await ended_runs(app, "rates", 2)  # The retry has mended it, so nobody is told.

    receiver.status["api"] = 502
    await fire(app, schedule)
    clock.advance(seconds=31)
    alert = await receiver.gets(1)
    assert len(await ended_runs(app, "rates", 4)) == 4
    assert "502" in alert["message"] and alert["message"].endswith("https://jobs.test/saved/rates")
    clock.advance(days=1, seconds=1)
    await receiver.gets(2)
    await ended_runs(app, "rates", 5)
    receiver.status.clear()
    clock.set((await settled(app, schedule, 5)).retry_at)
    await receiver.gets(3)
    assert receiver.titles() == ["rates fails", "Reminder: rates fails", "rates works again"]


async def test_a_dead_address_holds_up_no_other_and_gets_all_after_a_restart(
    make_app, home, receiver, clock, caplog, monkeypatch
):
    caplog.set_level(logging.DEBUG)
    # A program's own handler is on the root logger, while pytest also reads the others.
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(log := io.StringIO())])
    settings = {"user": "ada", "notify": [receiver.apprise(p) for p in ("hidden-path", "chat")]}
    receiver.status["hidden-path"] = 500
    app = make_app(**settings)
    schedule = await broken_job(app)
    await fire(app, schedule)
    text = (await receiver.gets(1))["message"]
    assert "KeyError: 'title" in text and "private-argument" not in text
    assert not re.search(r"@everyone|]\(|\u202e", text)
    await app.saved.set_state("ada", "check", {})
    await fire(app, schedule)
    await receiver.gets(2)
    await passes(clock, lambda: receiver.taken["chat"][2:], minutes=1)
    assert "--notify 1 (json) answered HTTP 500" in receiver.taken["chat"][2]["message"]
    # The clock may have run ahead of the last try, and then the address seems out of use.
    assert await eventually(lambda: kinds(app)) == ["undelivered"]
    await app.aclose()

    receiver.status.clear()
    make_app(**settings).alerts.start(is_serving=True)
    await receiver.gets(3, "hidden-path")
    assert receiver.titles("hidden-path")[:2] == receiver.titles()[:2]
    assert receiver.titles()[:2] == ["check fails", "check works again"]
    stored = b"".join(each.read_bytes() for each in home.glob("runwright.db*"))
    assert "HTTP 500" in log.getvalue()
    assert "hidden-path" not in log.getvalue() and b"hidden-path" not in stored


async def test_a_corrected_address_gets_what_is_left_and_one_bad_message_blocks_nothing(
    make_app, receiver, clock, database_url, caplog
):
    settings = {"user": "ada", "database_url": database_url}
    receiver.status["typo"], receiver.refuses = 401, "unwanted"
    app = make_app(notify=receiver.apprise("typo"), **settings)
    await save(app, "say", SAY)
    await run(app, "say", texts=["first", "unwanted", "last"])
    await passes(clock, lambda: receiver.tries["typo"][1:], seconds=2)
    await app.aclose()

    app = make_app(notify=receiver.apprise("chat"), **settings)
    app.alerts.start(is_serving=True)
    await passes(clock, lambda: "didn't get a message" in caplog.text, seconds=30)
    assert [each["message"].split("\n")[-2] for each in receiver.taken["chat"]] == ["first", "last"]

    async def is_empty():
        return not await app.db.read(Connection.scalar, select(func.count()).select_from(outbox))

    assert not await is_empty()
    clock.advance(days=31)
    await eventually(is_empty)


async def test_a_flapping_job_sends_few_until_it_stays_down(make_app, receiver, clock, caplog):
    caplog.set_level(logging.INFO, "runwright.alerts")
    app = make_app(user="ada", notify=receiver.apprise("chat"))
    app.alerts.start(is_serving=True)
    schedule = await broken_job(app)
    for count, is_broken in enumerate([True, False] * 3 + [True], 1):
        await app.saved.set_state("ada", "check", {"broken": is_broken})
        await fire(app, schedule)
        await eventually(lambda count=count: caplog.text.count("Incident") == count)
    assert "keeps coming back" in (await receiver.gets(4))["message"]
    clock.advance(minutes=61)
    await receiver.gets(5)
    await app.schedules.delete("ada", schedule.schedule_id)
    await passes(clock, lambda: receiver.taken["chat"][5:], seconds=21)
    episode = ["check fails", "check works again"]
    assert receiver.titles() == [*episode * 2, "check fails", "The incident of check is closed"]


async def test_the_operator_hears_of_other_users_jobs_but_not_their_causes(make_app, receiver):
    editor = make_app()  # It has no address, and leaves the message to a process that has.
    await fire(editor, await broken_job(editor, "eve"), "eve")
    app = make_app(user="operator", notify=receiver.apprise("chat"))
    app.alerts.start(is_serving=True)
    told = await receiver.gets(1)
    assert told["title"] == "check fails" and "eve" in told["message"]
    assert "KeyError" not in told["message"]
    await save(app, "say", "from sandbox_py import job\nasync def main(): await job.notify('hi')")
    assert "no --notify URL" in (await run(app, "say")).error


async def test_a_waiting_call_is_told_unless_a_person_is_answering_it(
    make_app, shop, receiver, clock, monkeypatch
):
    monkeypatch.setattr("runwright.alerts.causes.SETTLING", timedelta(seconds=29))
    settings = {"notify": receiver.apprise("chat"), "webhook_url": receiver.url("hook")}
    app = make_app(user="ada", **settings)
    calling = call(app, channel="#a", text="private text")
    (asked,) = await waiting(app)
    await app.approvals.mark_in_dialog("ada", [asked.id])
    clock.advance(seconds=30)
    second = call(app)
    await app.approvals.mark_in_dialog("ada", [each.id for each in await waiting(app, 2)])
    await eventually(lambda: sum(each["count"] for each in receiver.taken["hook"]) == 2)
    assert receiver.titles() == []
    clock.advance(minutes=3)
    told = await receiver.gets(1)
    assert "shop.post waits for approval" in told["message"] and "private" not in str(told)
    assert told["message"].endswith("http://127.0.0.1:2150/approvals")
    await answer(app, *await waiting(app, 2))
    await asyncio.gather(calling, second)
    await app.aclose()
    assert len(receiver.titles()) == 1


async def test_a_jobs_own_message_goes_once_unasked_and_has_limits(make_app, receiver):
    app = make_app(user="ada", notify=receiver.apprise("chat"), confirm="all")
    await save(app, "say", SAY)
    for fails in (True, True, False):
        ran = await run(app, "say", texts=["3 <b>overdue</b> password=hunter2"], fails=fails)
    assert ran.status == "completed"
    assert (await run(app, "say", texts=["other"], fails=True)).status == "failed"
    assert (await run(app, "say", texts=["reworded"])).status == "completed"
    await receiver.gets(3)
    texts = [each["message"].split("\n")[0] for each in receiver.taken["chat"]]
    assert texts == ["3 <b>overdue</b> password=[redacted]", "other", "reworded"]
    for texts, cause in [
        (["x" * 1001], "1,000 characters"),
        ([" "], "some text"),
        (list(map(str, range(28))), "30 an hour"),
    ]:
        assert cause in (await run(app, "say", texts=texts)).error
    await receiver.gets(30)
    tried = await app.saved.test("ada", "say", arguments={"texts": ["held back"]})
    assert [(each.tool, each.arguments) for each in tried.writes] == [
        ("notify", {"text": "held back"})
    ]
    plan = "from sandbox_py import job\nawait job.notify('hi')"
    assert (
        "only in a saved tool" in (await app.sandbox.run_plan(plan, broker=app.broker("ada"))).error
    )


async def test_neither_a_replay_nor_a_retry_repeats_a_jobs_message(make_app, shop, receiver):
    settings = {"allow_host": receiver.host, "approval_hold": 0}
    app = make_app(user="ada", notify=receiver.apprise("chat"), **settings)
    code = f"""
        from sandbox_py import fetch, job
        from sandbox_py.servers import shop
        async def main():
            await job.notify("begun")
            await shop.post("#a", "hi")
            await fetch("{receiver.url("api")}")
            await job.notify("done")
    """
    await save(app, "greet", code)
    schedule = await app.schedules.create("ada", "greet", YEARLY)
    receiver.status["api"] = 500
    firing = asyncio.create_task(fire(app, schedule))
    (asked,) = await waiting(app)
    await answer(app, *await suspended(app, asked.run_id))
    assert (await firing).status == "failed"
    receiver.status.clear()
    assert (await fire(app, schedule)).status == "completed"

    def said():
        return [
            m["message"].split()[0] for m in receiver.taken["chat"] if m["title"] == "greet says"
        ]

    await eventually(lambda: "done" in said())
    assert said() == ["begun", "done"]


async def test_the_monitor_is_pinged_once_a_minute_and_only_while_all_is_well(
    make_app, receiver, clock
):
    settings = {"heartbeat_url": receiver.url("ping"), "notify": receiver.apprise("chat")}
    apps = [make_app(user="ada", **settings) for _ in range(3)]
    began = clock.now()
    for app in apps:
        app.alerts.start(is_serving=True)
    await passes(clock, lambda: receiver.taken["ping"][2:], seconds=11)
    assert len(receiver.taken["ping"]) <= 1 + (clock.now() - began).total_seconds() / 55
    await fire(app, schedule := await broken_job(app))
    await receiver.gets(1)
    pings = len(receiver.taken["ping"])
    clock.advance(days=1, seconds=1)
    await receiver.gets(2)
    assert len(receiver.taken["ping"]) == pings
    await app.schedules.delete("ada", schedule.schedule_id)
    await passes(clock, lambda: receiver.taken["ping"][pings:], seconds=61)


async def test_the_webhook_is_tried_until_it_answers_unless_it_refuses(
    make_app, shop, receiver, clock, caplog
):
    app = make_app(webhook_url=receiver.url("hidden-path"))
    receiver.status["hidden-path"], receiver.headers = 429, {"Retry-After": "600"}
    began, calls = clock.now(), [call(app, user="<!channel> @here [a](b)")]
    tries = receiver.tries["hidden-path"]
    await passes(clock, lambda: tries[1:], minutes=1)
    assert (clock.now() - began).total_seconds() >= 600
    receiver.status.clear()
    (event,) = await passes(clock, lambda: receiver.taken["hidden-path"], minutes=5)
    assert {(body["id"], headers["Webhook-Id"]) for body, headers in tries} == {(event["id"],) * 2}
    assert not re.search(r"[<>]|@here|]\(", event["text"]) and r"\[a]" in event["content"]
    assert event["allowed_mentions"] == {"parse": []}

    receiver.status["hidden-path"] = 404
    calls.append(call(app))
    await eventually(lambda: "HTTP 404, so it didn't get a message" in caplog.text)
    assert "hidden-path" not in caplog.text
    for each in calls:
        each.cancel()


def test_notify_test_tries_each_address_and_shows_none(home, receiver):
    receiver.status["hidden-path"] = 403
    chat = "v1/spaces/A/messages"
    with running_mail() as mailbox:
        mail = f"mailto://127.0.0.1:{mailbox.port}?from=a@b.test&to=c@d.test,e@f.test"
        urls = [mail, receiver.apprise("hidden-path"), "nosuchservice://hidden-path"]
        flags = ["--notify", ", ".join(urls), "--webhook-url", receiver.url(f"{chat}?key=k")]
        ran = run_cli(home, "notify", "test", "--json", *flags)
    results = json.loads(ran.stdout)
    assert ran.returncode == 1 and [each["ok"] for each in results] == [True, False, False, True]
    assert "HTTP 403" in results[1]["problem"] and "hidden-path" not in ran.stdout + ran.stderr
    assert {each["To"] for each in mailbox.messages} == {"c@d.test", "e@f.test"}
    assert mailbox.messages[0].get_content_type() == "text/plain"
    assert receiver.taken[chat][0].keys() == {"text"}  # Google Chat refuses any other member.


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("notify", "hidden-path", "Apprise URLs"),
        ("heartbeat_url", "hidden-path", "http://"),
        ("approve_via", "http://127.0.0.1/hidden-path/more", "HOST/TOPIC"),
        ("approve_via", "http://ada:hidden-path@127.0.0.1/topic", "access token"),
    ],
)
def test_a_bad_address_is_refused_and_not_shown(home, name, value, fix):
    with pytest.raises(InvalidInput, match=fix) as refusal:
        load_settings(home=home, **{name: value})
    assert "hidden-path" not in str(refusal.value)


@pytest.mark.parametrize("turns", range(3))
async def test_closing_is_not_lost_in_a_change_that_comes_with_it(make_app, turns):
    alerts = make_app().alerts
    alerts.start()
    changed = alerts._courier.turn_ended
    await eventually(lambda: changed._waiters and alerts._courier._has_begun)
    changed.set()
    for _ in range(turns):
        await asyncio.sleep(0)
    async with asyncio.timeout(PATIENCE_SECONDS):
        await alerts.aclose()
    assert not changed._waiters
