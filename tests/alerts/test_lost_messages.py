"""A refused delivery is told, and a job's message that nobody would get is refused."""

import asyncio

import pytest
from sqlalchemy import func, select

from runwright import AsyncRunwright
from runwright.store.tables.alerts import incidents
from runwright.store.tables.saved import schedule_events
from tests.alerts.support import CHECK, kinds
from tests.saved.support import call, save
from tests.saved.test_events import deliver, serving
from tests.support.server import eventually

pytestmark = pytest.mark.anyio

SAY = "from sandbox_py import job\nasync def main(): await job.notify('hi')"


async def refusals(app):
    return [each.cause for each in await app.incidents.open("ada") if each.kind == "refused"]


async def count(app, table, *conditions):
    query = select(func.count()).select_from(table).where(*conditions)
    return await app.db.read(lambda db: db.scalar(query))


async def test_a_changed_secret_is_told_once_a_day_until_a_good_delivery(
    make_app, receiver, clock, database_url
):
    app = make_app(port=0, user="ada", notify=receiver.apprise("chat"), database_url=database_url)
    await app.presence.announce_webhooks()
    await save(app, "check", CHECK)
    old = await app.schedules.create("ada", "check", webhook="github")
    new = old.model_copy(
        update={"secret": await app.triggers.set_secret("ada", old.schedule_id, None)}
    )
    ping = {"X-GitHub-Event": "ping"}
    async with serving(app) as http:
        replies = await asyncio.gather(*(deliver(http, old, {"n": n}) for n in range(10)))
        assert {each.status_code for each in replies} == {401}
        assert "doesn't match the secret" in (await receiver.gets(1))["message"]
        assert await count(app, schedule_events) == 1 and await kinds(app, "bob") == []
        assert await app.triggers.events("ada", old.schedule_id) == []
        assert (await deliver(http, new, {}, **ping)).is_success and await kinds(app) == []
        await receiver.gets(2)

        await deliver(http, old, {})
        assert await kinds(app) == ["refused"]
        await eventually(lambda: count(app, incidents, incidents.c.closed_at.is_(None)))
        assert await count(app, incidents, incidents.c.told_at.is_not(None)) == 1
        clock.advance(days=1, minutes=1)
        await receiver.gets(3)
        await app.schedules.resume("ada", old.schedule_id)
        await receiver.gets(4)
    title = "check has refused a webhook's delivery"
    assert receiver.titles() == [title, f"No longer so: {title}"] * 2


async def test_a_delivery_past_a_limit_is_an_incident(make_app):
    app = make_app(port=0, event_limit=2000, max_waiting_events=1, rate_limit=3)
    await save(app, "check", CHECK)
    hook = await app.schedules.create("ada", "check", webhook="token")
    await app.schedules.pause("ada", hook.schedule_id)
    async with serving(app) as http:
        for body, cause in [
            (bytes(2001), "--event-limit"),
            (b"a", None),
            (b"b", "--max-waiting-events"),
            (b"a", None),
        ]:
            await deliver(http, hook, body)
            assert [cause in each for each in await refusals(app)] == [True] * bool(cause)

        async def is_too_fast():
            return (await deliver(http, hook, b"a")).status_code == 429

        await eventually(is_too_fast)
        assert "3 requests a minute" in (await refusals(app))[0]


async def test_a_job_cannot_notify_once_the_last_address_is_deleted(make_app, home, receiver):
    async with AsyncRunwright(home=home) as client:
        await client.secrets.set("RUNWRIGHT_NOTIFY", receiver.apprise("chat"))
        await save(app := make_app(user="ada"), "say", SAY)
        assert (await call(app, "say"))["successful"]
        await receiver.gets(1)
        await client.secrets.delete("RUNWRIGHT_NOTIFY")
    assert "no --notify URL" in (await call(app, "say"))["error"]
    await app.aclose()
    assert "no --notify URL" in (await call(make_app(user="ada"), "say"))["error"]


async def test_a_job_uses_another_processes_address_only_while_that_runs(make_app, receiver):
    await save(bare := make_app(user="ada"), "say", SAY)
    first, second = (make_app(user="ada", notify=receiver.apprise("chat")) for _ in range(2))

    async def says():
        return (await call(bare, "say"))["successful"]

    for app in (first, second):
        assert (await call(app, "say"))["successful"]
    await receiver.gets(2)
    await first.aclose()
    await eventually(says)
    await receiver.gets(3)
    await second.aclose()
    assert not await says()
