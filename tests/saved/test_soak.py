"""Hundreds of firings on three workers that are killed at random."""

import contextlib
import itertools
import random
import statistics
from collections import Counter

import anyio
import pytest

from tests.runs.test_recovery import worker
from tests.saved.support import save
from tests.support.server import PATIENCE_SECONDS

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

FIRINGS, WORKERS, SCHEDULES, PERIOD = 500, 3, 10, 2
FIRINGS_BETWEEN_KILLS = (15, 45)
SETTINGS = {"max_schedule_failures": FIRINGS, "max_run_attempts": FIRINGS, "replay_wait": 0.5}
JOB = """
import asyncio, time, uuid
from sandbox_py import once, state
from sandbox_py.servers import shop

async def main(job: str, is_careful: bool):
    firing = await once("firing", lambda: uuid.uuid4().hex)
    outcomes = {}
    for step in ("first", "second"):
        now = await once("now", time.time) if is_careful else time.time()
        outcomes[step] = (await shop.post(job, f"{firing} {step} {now}"))["outcome"]
        await asyncio.sleep(0.4)
    state[job] = state.get(job, 0) + 1
    return {"firing": firing, "outcomes": outcomes, "count": state[job]}
"""


async def history_when(app, is_enough):
    with anyio.fail_after(3 * PATIENCE_SECONDS):
        while not is_enough(runs := await app.saved.history("ada", "job", 1000)):
            await anyio.sleep(1)
    return runs


async def fire_under_kills(app, start_worker):
    """Gives the number of kills. No worker is left."""
    chance, kills, runs = random.Random(0), 0, []
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(start_worker()) for _ in range(WORKERS)]
        # A kill must also have hit careless code after its first write, which is up to chance.
        while len(runs) < FIRINGS or not any(each.error_code for each in runs):
            due = len(runs) + chance.randint(*FIRINGS_BETWEEN_KILLS)
            runs = await history_when(app, lambda runs, due=due: len(runs) >= due)
            await anyio.sleep(chance.random())
            victim = workers.pop(chance.randrange(WORKERS))
            assert victim.poll() is None
            victim.kill()
            kills += 1
            workers.append(stack.enter_context(start_worker()))
    return kills


@pytest.mark.timeout(1800)
async def test_each_tick_has_one_run_and_no_write_goes_out_twice(
    make_app, home, shop, database_url
):
    settings = SETTINGS | {"database_url": database_url}
    app = make_app(**settings, serve_runs=False)
    await save(app, "job", JOB)
    made = []
    for number in range(SCHEDULES):
        arguments = {"job": str(number), "is_careful": number < SCHEDULES / 2}
        cron = f"{number % PERIOD}/{PERIOD} * * * * *"
        made.append(await app.schedules.create("ada", "job", cron, arguments, "UTC"))

    kills = await fire_under_kills(app, lambda: worker(home, **settings))
    stopped = await app.schedules.all("ada")
    for each in made:
        await app.schedules.pause("ada", each.schedule_id)
    with worker(home, **settings):
        runs = await history_when(app, lambda runs: all(each.finished_at for each in runs))

    sent = Counter(tuple(text.split()[:2]) for text in shop.posts)
    assert set(sent.values()) == {1}
    tally, counts = Counter(), await app.saved.state("ada", "job")
    for first, last in zip(made, stopped, strict=True):
        own = [each for each in reversed(runs) if each.schedule_id == first.schedule_id]
        ticks = (last.next_run - first.next_run).total_seconds() / PERIOD
        assert len({each.tick for each in own}) == len(own) == ticks - last.skipped
        assert all(a.finished_at <= b.created_at for a, b in itertools.pairwise(own))
        job, completed = first.arguments["job"], 0
        posts = [each["text"] for each in shop.calls("post") if each["channel"] == job]
        assert len({text.split()[0] for text in posts}) <= len(own)
        for run in own:
            events = await app.runs.events("ada", run.run_id)
            is_replayed = any(each.type == "resumed" for each in events)
            tally[run.error_code or ("replayed" if is_replayed else "plain")] += 1
            if run.status != "completed":
                assert run.error_code == "diverged", run.error
                assert is_replayed and not first.arguments["is_careful"]
                continue
            result = (await app.runs.result("ada", run.run_id)).data["result"]
            assert result["count"] == (completed := completed + 1)
            for step, outcome in result["outcomes"].items():
                is_sent = (result["firing"], step) in sent
                assert (outcome == "ok" and is_sent) or (outcome == "unknown" and is_replayed)
        assert counts[job] == completed
    print(f"{len(runs)} firings, {kills} kills, {len(sent)} writes: {dict(tally)}")
    print(f"{sum(each.skipped for each in stopped)} ticks were merged into late firings")
    for name, spans in {
        "until it was queued": [each.created_at - each.tick for each in runs],
        "until its end": [each.finished_at - each.created_at for each in runs],
    }.items():
        seconds = [each.total_seconds() for each in spans]
        print(f"{name}: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s")
    assert len(runs) >= FIRINGS and tally["replayed"] and tally["diverged"]
