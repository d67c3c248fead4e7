"""Schedules fire once a tick, one firing at a time, and outlast waits and restarts."""

import asyncio
import itertools
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from runwright import Conflict, InvalidInput, LimitExceeded, NotFound
from tests.approvals.support import answer, waiting
from tests.approvals.test_runs import suspended
from tests.saved.support import ANNOUNCE, EVERY_SECOND, YEARLY, ended_runs, save
from tests.support.server import RUNWRIGHT, environment, eventually

pytestmark = pytest.mark.anyio


async def test_downtime_gives_one_catch_up_and_then_each_tick_one_run(
    make_app, shop, database_url, clock
):
    app = make_app(database_url=database_url)
    await save(app, "announce", ANNOUNCE)
    made = await app.schedules.create("ada", "announce", EVERY_SECOND, {"text": "tick"}, "UTC")
    assert "won't fire" in made.notice and "Start one with: runwright worker" in made.notice
    clock.advance(seconds=3)
    started = clock.now()
    await app.runs.start()
    for count in (1, 2):
        await ended_runs(app, "announce", count)
        clock.advance(seconds=1)
    await ended_runs(app, "announce", 3)
    paused = await app.schedules.pause("ada", made.schedule_id)
    await app.runs.wait("ada", paused.last_run_id)

    fired = await ended_runs(app, "announce", 3)
    assert made.next_run < fired[0].tick < fired[1].tick > started and paused.skipped >= 2
    assert len({each.tick for each in fired}) == len(fired)
    assert all(a.finished_at <= b.created_at for a, b in itertools.pairwise(fired))
    assert shop.posts == [f"tick {count + 1}" for count in range(len(fired))]
    assert (paused.state, paused.next_run) == ("paused", None)
    assert (await app.runs.detail("ada", fired[0].run_id)).max_usd == 0.25


async def test_a_firing_waits_through_a_restart_and_none_overlaps_it(make_app, shop, clock):
    settings = {"confirm": "writes", "approval_hold": 0}
    first = make_app(**settings)
    await save(first, "announce", ANNOUNCE)
    outer = """
        import time
        from sandbox_py import once
        from sandbox_py.servers import saved

        async def main():
            return (await saved.announce(str(await once("now", time.time))))["data"]
        """
    assert (await save(first, "outer", outer)).uses == ["saved.announce", "shop.post"]
    made = await first.schedules.create("ada", "outer", EVERY_SECOND)
    await first.runs.start()
    (asked,) = await waiting(first)
    await suspended(first, asked.run_id)
    clock.advance(seconds=2)
    with pytest.raises(Conflict, match="don't overlap"):
        await first.schedules.run_now("ada", made.schedule_id)
    await first.runs.aclose()

    app = make_app(**settings)
    assert (await app.schedules.pause("ada", made.schedule_id)).last_status == "waiting"
    await save(app, "announce", ANNOUNCE.replace("{text}", "changed"))
    await answer(app, asked)
    assert (await app.runs.wait_or_cancel("ada", asked.run_id)).data["result"] == 1
    assert shop.posts == [asked.arguments["text"]] and asked.within == "outer@1 > announce@1"
    assert len(await app.saved.history("ada", "outer")) == 1
    assert await app.saved.state("ada", "announce") == {"count": 1}


async def test_an_approved_write_that_a_replay_words_anew_is_asked_again(make_app, shop):
    first = make_app(confirm="writes", approval_hold=0)
    await save(first, "announce", "import time\n" + ANNOUNCE.replace("{text}", "{time.time()}"))
    made = await first.schedules.create("ada", "announce", YEARLY)
    run_id = await first.schedules.run_now("ada", made.schedule_id)
    await first.runs.start()
    (approved,) = await suspended(first, run_id)
    await first.runs.aclose()

    app = make_app(confirm="writes", replay_wait=0.05)
    await answer(app, approved)
    ending = asyncio.create_task(app.runs.wait_or_cancel("ada", run_id))
    (asked,) = await waiting(app)
    assert (asked.kind, asked.earlier.arguments) == ("call", approved.arguments)
    await answer(app, asked)
    assert (await ending).status == "completed" and shop.posts == [asked.arguments["text"]]


@pytest.fixture
def webhook():
    posts = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posts
        server.shutdown()


async def test_a_worker_names_the_workers_that_other_schedules_need(make_app, home, tmp_path):
    for settings in ({}, {"read_only": True}, {"workdir": tmp_path}, {"python": sys.prefix}):
        app = make_app(**settings)
        await save(make_app(), "idle", "def main(): pass")
        made = await app.schedules.create("ada", "idle", YEARLY)
    await app.schedules.pause("ada", made.schedule_id)

    worker = await asyncio.create_subprocess_exec(
        *RUNWRIGHT, "worker", env=environment(home), stderr=asyncio.subprocess.PIPE
    )
    said = []
    try:
        while "Serving runs" not in said:
            said.append(json.loads(await worker.stderr.readline())["message"])
    finally:
        worker.kill()
        await worker.wait()
    (warning,) = [line for line in said if "won't fire" in line]
    assert f"runwright worker --workdir {tmp_path}" in warning


async def test_failures_in_a_row_pause_it_and_tell_the_webhook(make_app, webhook):
    url, posts = webhook
    app = make_app(max_schedule_failures=2, webhook_url=url)
    code = "from sandbox_py import state\ndef main():\n    assert state['ok'], 'private'"
    await save(app, "check", code)
    schedule_id = (await app.schedules.create("ada", "check", YEARLY)).schedule_id

    async def stopped():
        return [each for each in await app.schedules.all("ada") if each.state == "paused"]

    for is_ok in (False, True, False, False):
        assert await stopped() == []
        await app.saved.set_state("ada", "check", {"ok": is_ok})
        await app.runs.wait("ada", run_id := await app.schedules.run_now("ada", schedule_id))

    (paused,) = await eventually(stopped)
    assert paused.state == "paused" and "AssertionError: private" in paused.problem
    (told,) = await eventually(lambda: asyncio.to_thread(list, posts))
    assert (told["event"], told["run_id"], told["tool"]) == ("schedule_paused", run_id, "check")
    assert "private" not in str(told)
    resumed = await app.schedules.resume("ada", schedule_id)
    assert (resumed.state, resumed.failures, resumed.problem) == ("active", 0, None)


async def test_refusals_and_limits(make_app, shop, database_url):
    app = make_app(database_url=database_url, max_schedules=2, max_firings_per_day=100)
    await save(app, "announce", ANNOUNCE)
    for arguments, cause in [
        (("anounce", YEARLY), "Did you mean 'announce'"),
        (("announce", "daily"), "Give minute, hour"),
        (("announce", "0 0 31 2 *"), "Bad cron"),
        (("announce", YEARLY, {"txt": 1}), "txt"),
        (("announce", YEARLY, {}, "berlin"), "Did you mean 'Europe/Berlin'"),
        (("announce", YEARLY, {}, "EST"), "such as America/New_York"),
        (("announce", YEARLY, {}, "pst"), "such as America/Los_Angeles"),
        (("announce", YEARLY, {}, "UTC+2"), r"2'\. Give a name"),
        (("announce", "*/10 * * * *"), "144 times a day"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await app.schedules.create("ada", *arguments)
    many = (app.schedules.create("ada", "announce", YEARLY) for _ in range(4))
    made = await asyncio.gather(*many, return_exceptions=True)
    assert sum(isinstance(each, LimitExceeded) for each in made) == 2

    one, _ = await app.schedules.all("ada")
    assert await app.schedules.all("bob") == []
    for act in (app.schedules.pause, app.schedules.run_now, app.schedules.delete):
        with pytest.raises(NotFound):
            await act("bob", one.schedule_id)
    run_id = await app.schedules.run_now("ada", one.schedule_id)
    deleted = await app.saved.delete("ada", "announce")
    assert (deleted.schedules, deleted.canceled_runs) == (2, 1)
    assert (await app.runs.status("ada", run_id)).status == "canceled"
    assert await app.schedules.all("ada") == []


async def test_a_model_needs_approval_to_schedule_and_cannot_borrow_rights(app, make_app):
    await save(app, "announce", ANNOUNCE)
    careful = make_app(confirm="writes")
    making = asyncio.create_task(careful.schedules.create("ada", "announce", YEARLY, by_model=True))
    (asked,) = await waiting(careful)
    assert ANNOUNCE in asked.arguments["code"] and await app.schedules.all("ada") == []
    await answer(careful, asked)
    assert "runwright worker" in (await making).notice

    await app.schedules.create("ada", "announce", YEARLY)
    with pytest.raises(InvalidInput, match="rights that this server lacks"):
        await save(careful, "announce", ANNOUNCE + "# changed", by_model=True)

    await save(app, "outer", "def main(): pass", uses=["saved.inner"])
    await app.schedules.create("ada", "outer", YEARLY)
    with pytest.raises(InvalidInput, match="runs outer with rights"):
        await asyncio.wait_for(save(careful, "inner", ANNOUNCE, by_model=True), 30)
