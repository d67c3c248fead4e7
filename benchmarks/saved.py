"""Saved tools and schedules: a warm call, the cost of idle schedules, and how late a firing is."""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
import psutil

from benchmarks.harness.rows import Row, at_most, within
from benchmarks.harness.stdio import RUNWRIGHT, runwright
from benchmarks.harness.timing import medians
from runwright import Runwright

TOOL = "async def main(n: int) -> int:\n    return sum(range(n))"
FIRST_LINE = "import time\nbegan = time.time()\ndef main(): return began"
IDLE_SCHEDULES = 1000
IDLE_SECONDS = 20
SETTLING_SECONDS = 7
FIRINGS = 11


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
    """Takes the times to a warm job's first line, and then the CPU of that service at rest."""
    with service() as (client, process):
        client.saved.save("first", FIRST_LINE)
        late = {"a tick": after_tick(client), "a webhook": after_webhook(client)}
        peer = statistics.median(after_spawn() for _ in range(FIRINGS))
        for name, times in late.items():
            title, ours = f"from {name} to the job's first line", statistics.median(times)
            yield Row(title, ours, peer=peer, peer_name="spawning Python", must=within(1))
        for number in range(IDLE_SCHEDULES - 1):  # The webhook is one too.
            client.schedules.create("first", f"{number % 60} 0 29 2 *")
        time.sleep(SETTLING_SECONDS)
        before = sum(process.cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        idle = 100 * (sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS
    name = f"a service with {IDLE_SCHEDULES:,} idle schedules"
    yield Row(name, idle, "% of a core", must=at_most(1))


def after_tick(client: Runwright) -> list[float]:
    schedule = client.schedules.create("first", "* * * * * *")
    while len(ended := [run for run in client.saved.history("first") if run.finished_at]) < FIRINGS:
        time.sleep(1)
    client.schedules.delete(schedule.schedule_id)
    return [(float(run.summary) - run.tick.timestamp()) * 1000 for run in ended]


def after_webhook(client: Runwright) -> list[float]:
    hook, sent = client.schedules.create("first", webhook="token"), []
    with httpx2.Client(headers={"Authorization": f"Bearer {hook.secret}"}) as http:
        for _ in range(FIRINGS):
            sent.append(time.time())
            http.post(hook.url, json={}).raise_for_status()
            time.sleep(0.5)
    ended = client.saved.history("first", FIRINGS)[::-1]
    return [(float(run.summary) - at) * 1000 for run, at in zip(ended, sent, strict=True)]


def after_spawn() -> float:
    script, began = "import asyncio, time; print(time.time())", time.time()
    return (float(subprocess.check_output([sys.executable, "-c", script])) - began) * 1000


@contextmanager
def service() -> Iterator[tuple[Runwright, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home, Runwright(home=Path(home), port=port) as client:
        flags = ["--home", home, "--port", str(port), "--log-level", "error"]
        with subprocess.Popen([*RUNWRIGHT, "serve", "--http", *flags]) as process:
            try:
                yield client, psutil.Process(process.pid)
            finally:
                process.terminate()
