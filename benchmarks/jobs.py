"""Jobs over a long time: what a run's 100,000th write costs, and what a year of firings leaves."""

import asyncio
import contextlib
import statistics
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.harness.rows import Row, at_most, within
from runwright.app import App
from runwright.gate.effect import Effect, Target
from runwright.gate.results import Reply
from runwright.sandbox.broker import Broker
from runwright.saved.job import Job
from runwright.saved.records import CallOutcome, NewTool
from runwright.saved.runner import Invocation, ToolRunner
from runwright.settings import load_settings
from runwright.store.database import Database
from runwright.testing import Clock

USER = "ada"
WRITES = 100_000
WINDOW = 200
WRITES_PER_TRANSACTION = 1000
WRITER = '''
from sandbox_py import each, state
async def main() -> None:
    """The benchmark makes this tool's calls."""
    state["done"] = await each([], print)
'''

BURST, DAYS_BETWEEN_BURSTS = 30, 10
DAYS = (100, 120)
POLLER = '''
from sandbox_py import fetch, state
async def main() -> str:
    """Label the newest issue."""
    issues = (await fetch("URL/api/v1/repos/acme/shop/issues?state=open")).json()
    state["count"] = state.get("count", 0) + 1
    url = f"URL/api/v1/repos/acme/shop/issues/{state['count']}/labels"
    await fetch(url, method="POST", json={"labels": ["triage"], "note": "x" * 100})
    print("Looked at", len(issues), "issues")
    return f"Labelled issue {state['count']}"
'''


def rows() -> Iterator[Row]:
    yield asyncio.run(late_write(with_each=False))
    yield asyncio.run(late_write(with_each=True))
    yield from asyncio.run(year_of_firings())


async def late_write(*, with_each: bool) -> Row:
    """Compares the median CPU time of a run's first 200 writes with that of its last 200.

    All 100,000 pass the real gate, journal and carried writes of one real run. This function
    stands in for the sandbox and the upstream, which would only add a constant to both figures.
    The writes between the two windows share transactions, which saves threads and syncs.
    """
    seconds: list[float] = []

    async def code(_runner: ToolRunner, _call: Invocation, broker: Broker, job: Job) -> CallOutcome:
        async def write(number: int) -> None:
            started = time.process_time()
            assert broker.gate and (not with_each or await job.begin_item("send", str(number)))
            effect = Effect("request", "shop.test", "POST", {"body": f"message {number}"}, _resolve)
            assert (await broker.gate(effect))["successful"]
            if with_each:
                await job.end_item({"changed": {}, "removed": [], "result": None})
            seconds.append(time.process_time() - started)

        for number in range(WINDOW):
            await write(number)
        for first in range(WINDOW, WRITES - WINDOW, WRITES_PER_TRANSACTION):
            with app.db.writing() as connection:
                shared.append(connection)
                for number in range(first, min(first + WRITES_PER_TRANSACTION, WRITES - WINDOW)):
                    await write(number)
                shared.clear()
            await asyncio.sleep(0.01)
        for number in range(WRITES - WINDOW, WRITES):
            await write(number)
        return CallOutcome(True, state=job.state)

    shared: list[Any] = []
    real_write = Database.write

    async def db_write(db: Database, change: Any, *args: Any, **kwargs: Any) -> Any:
        if shared:  # Nothing else runs meanwhile, since no write in between gives up the loop.
            return change(shared[0], *args, **kwargs)
        return await real_write(db, change, *args, **kwargs)

    with patch.object(Database, "write", db_write):
        async with _app(saved_timeout=3000) as app:
            await app.saved.save(USER, NewTool("writer", WRITER), by_model=False)
            with patch.object(ToolRunner, "run", code):
                run_id = await app.saved.start(USER, "writer", {})
                ended = await app.runs.wait_or_cancel(USER, run_id)
    assert ended.status == "completed", ended.error
    assert len(ended.sent) + ended.sent_earlier == WRITES
    early, late = (1000 * statistics.median(part) for part in (seconds[:WINDOW], seconds[-WINDOW:]))
    name = f"a run's {WRITES:,}th write" + (", with each" if with_each else "")
    return Row(name, late, "ms of CPU", peer=early, peer_name="its 100th", must=within(1.5))


async def year_of_firings() -> list[Row]:
    """Fires a job with one read and one write for 30 minutes in every 10 days of a set clock.

    Nothing is kept for over 90 days, so the size then levels off. The year is computed: it is the
    growth until then, for 480 times as many firings. Bursts let the pruner take many runs at once,
    as it does each hour for a job that never stops.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Issues)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    host, sizes, count = f"127.0.0.1:{server.server_port}", {}, 0
    with server, Clock() as clock:
        async with _app(allow_host=[host]) as app:
            tool = NewTool("poller", POLLER.replace("URL", f"http://{host}"), uses=[f"host:{host}"])
            await app.saved.save(USER, tool, by_model=False)
            await app.runs.start("service")
            start = clock.now().replace(second=1) + timedelta(minutes=1)
            clock.set(start)
            await app.schedules.create(USER, "poller", "* * * * *", {})
            for day in range(DAYS_BETWEEN_BURSTS, DAYS[-1] + 1, DAYS_BETWEEN_BURSTS):
                for minute in range(BURST):
                    clock.set(start + timedelta(days=day, minutes=minute))
                    await _until_result(app, f"Labelled issue {(count := count + 1)}")
                    if count == 1:
                        sizes[0] = await _size(app)
                clock.set(clock.now().replace(second=45))
                sizes[day] = await _size(app)
        server.shutdown()
    first, level, later = (sizes[day] for day in (0, *DAYS))
    scale = DAYS_BETWEEN_BURSTS * 24 * 60 / BURST
    year = (first + (max(level, later) - first) * scale) / 1e6
    days = (f"a home after {DAYS[1]} days of firings", later / 1000, "kB", level / 1000)
    return [
        Row(*days, peer_name=f"after {DAYS[0]}", must=within(1.1)),
        Row("a year of a firing each minute, computed", year, "MB", must=at_most(300)),
    ]


async def _until_result(app: App, summary: str) -> None:
    while not (last := await app.saved.history(USER, "poller", 1)) or last[0].summary != summary:
        assert not (last and last[0].error), last
        await asyncio.sleep(0.02)


async def _size(app: App) -> int:
    await app.runs.prune(USER, app.settings.keep_runs_days)  # This doesn't wait for the hour.
    return sum(each.stat().st_size for each in app.settings.home.rglob("*") if each.is_file())


@contextlib.asynccontextmanager
async def _app(**settings: Any) -> AsyncIterator[App]:
    with tempfile.TemporaryDirectory() as home:
        async with App(load_settings(home=Path(home), confirm="off", **settings)) as app:
            yield app


async def _resolve(effect: Effect, _rights: object) -> Target:
    return Target(effect.server, effect.tool, effect.arguments, partial(_answer, effect))


async def _answer(effect: Effect) -> Reply:
    return Reply({"ok": True, "posted": effect.arguments})


class _Issues(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b"[" + b",".join([b'{"title": "%s"}' % (b"x" * 200)] * 20) + b"]"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_: Any) -> None:
        pass
