"""What a job's page reads from the services: history, a run's story, and the next firing."""

import base64

import pytest

from runwright import InvalidInput
from tests.saved.support import YEARLY, fire, run, save

pytestmark = pytest.mark.anyio

TWO_POSTS = """
    from sandbox_py import job
    from sandbox_py.servers import shop
    async def main():
        await shop.post("#a", job.event.body.decode() if job.event else "one")
        await shop.post("#a", {}["two"])
"""


async def fired(app, schedule):
    return (await fire(app, schedule.schedule_id)).run_id


async def test_a_history_is_filtered_and_folded(make_app, database_url):
    app = make_app(database_url=database_url)
    await save(app, "job", "def main(ok: bool = True): assert ok")
    schedule = await app.schedules.create("ada", "job", YEARLY, {}, "UTC")
    first, second = await fired(app, schedule), await fired(app, schedule)
    failed = (await run(app, "job", ok=False)).run_id

    async def listed(*given, **filters):
        return [each.run_id for each in await app.saved.history("ada", "job", *given, **filters)]

    assert await listed() == [failed, second, first]
    assert await listed(fold=True) == [failed, second]
    assert await listed(1, status="completed") == [second]
    assert await listed(9, schedule.schedule_id) == [second, first]
    assert await listed(9, "none") == [failed]
    newest, *_ = await app.saved.history("ada", "job")
    assert await listed(before=newest.created_at, fold=True) == [second]
    (summary,) = await app.inspector.summaries("ada", ["job", "absent"])
    assert summary.recent == ["completed", "failed"]
    assert await app.inspector.with_notices("ada") == []
    story = await app.inspector.story("ada", failed)
    assert story.failed_line.around[story.failed_line.number].endswith("assert ok")
    assert (story.items, story.arguments) == ([], {"ok": False})


@pytest.mark.parametrize("trigger", [{"cron": YEARLY}, {"webhook": "token"}])
async def test_a_dry_run_of_a_retry_knows_what_the_first_try_sent(app, shop, trigger):
    await save(app, "job", TWO_POSTS)
    schedule = await app.schedules.create("ada", "job", timezone="UTC", **trigger)
    if "webhook" in trigger:
        with pytest.raises(InvalidInput, match="none waits or has failed"):
            await app.saved.test("ada", "job", schedule_id=schedule.schedule_id)
        event = {"headers": {}, "query": {}, "body": base64.b64encode(b"one").decode()}
        await app.schedules.change("ada", schedule.schedule_id, lambda each: each.add_event(event))
    failed = await fired(app, schedule)
    mended = (await app.saved.get("ada", "job")).code.replace('{}["two"]', '"two"')

    tried = await app.saved.test("ada", "job", code=mended, schedule_id=schedule.schedule_id)
    assert [each.arguments["text"] for each in tried.already_sent] == ["one"]
    assert [each.arguments["text"] for each in tried.writes] == ["two"]
    (carried,) = await app.inspector.carried("ada", await app.saved.get("ada", "job"), 10)
    assert carried.run_id == failed

    await save(app, "job", mended)
    story = await app.inspector.story("ada", await fired(app, schedule))
    told = [(each.arguments["text"], each.was_carried) for each in story.calls]
    assert told == [("one", True), ("two", False)]
    assert shop.posts == ["one", "two"]
    await app.saved.delete("ada", "job")
    assert (await app.inspector.story("ada", failed)).live_version is None
