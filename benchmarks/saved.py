"""Saved tools and schedules: a warm call, the cost of idle schedules, and how late a firing is."""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.harness.rows import Row, at_most, within
from benchmarks.harness.stdio import RUNWRIGHT, runwright
from benchmarks.harness.timing import medians
from runwright import Runwright

TOOL = "async def main(n: int) -> int:\n    return sum(range(n))"
IDLE_SCHEDULES = 1000
IDLE_SECONDS = 30
# For its first minute, DBOS polls more often.
SETTLING_SECONDS = 65
FIRINGS = 10


def rows() -> Iterator[Row]:
    yield warm_call()
    yield from schedules()


def warm_call() -> Row:
    with runwright("--list-saved-tools", "--confirm=off") as client:
        assert client.call("tool_save", name="add", code=TOOL, example={"n": 5})["version"] == 1
        assert client.call("saved_add", n=5)["data"] == 10
        ours, plain = medians(
            lambda: client.call("saved_add", n=5),
            lambda: client.call("code_run", code=f"{TOOL}\nreturn await main(5)"),
            rounds=100,
            pause=0.05,
        )
    return Row("a warm saved tool", ours, peer=plain, peer_name="code_run", must=within(2))


def schedules() -> Iterator[Row]:
    """Both workers have fired, and so have DBOS loaded, which an idle one otherwise hasn't."""
    with worker() as (busy, with_many), worker() as (bare, with_none):
        late = [*lateness(busy), *lateness(bare)]
        for number in range(IDLE_SCHEDULES):
            busy.schedules.create("add", f"{number % 60} 0 29 2 *", {"n": number})
        time.sleep(SETTLING_SECONDS)
        workers = (with_many, with_none)
        before = [sum(each.cpu_times()[:2]) for each in workers]
        time.sleep(IDLE_SECONDS)
        many, none = (
            100 * (sum(each.cpu_times()[:2]) - start) / IDLE_SECONDS
            for each, start in zip(workers, before, strict=True)
        )
    name = f"a worker with {IDLE_SCHEDULES:,} idle schedules"
    yield Row(name, many, "% of a core", peer=none, peer_name="with none", must=at_most(2))
    yield Row("from a tick to the end of its firing", statistics.median(late))


def lateness(client: Runwright) -> list[float]:
    schedule = client.schedules.create("add", "*/3 * * * * *", {"n": 5})
    while len(ended := [run for run in client.saved.history("add") if run.finished_at]) < FIRINGS:
        time.sleep(1)
    client.schedules.delete(schedule.schedule_id)
    assert {run.summary for run in ended} == {"10"}
    return [(run.finished_at - run.tick).total_seconds() * 1000 for run in ended]


@contextmanager
def worker() -> Iterator[tuple[Runwright, psutil.Process]]:
    with tempfile.TemporaryDirectory() as home, Runwright(home=Path(home)) as client:
        client.saved.save("add", TOOL)
        command = [*RUNWRIGHT, "worker", "--home", home, "--log-level", "error"]
        with subprocess.Popen(command) as process:
            try:
                yield client, psutil.Process(process.pid)
            finally:
                process.terminate()
