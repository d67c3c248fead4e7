"""Jobs over a long time: what a run's 100,000th write costs, and what a year of firings leaves."""

import asyncio
import contextlib
import statistics
import tempfile
import threading
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from datetime import datetime
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

from sqlalchemy import Connection, Table, insert, select, text

from benchmarks.harness.rows import Row, at_most, within
from runwright.app import App
from runwright.gate.effect import Effect, Target
from runwright.gate.results import Reply
from runwright.runs import pruning
from runwright.sandbox.broker import Broker
from runwright.saved.job import Job
from runwright.saved.records import CallOutcome, NewTool
from runwright.saved.runner import Invocation, ToolRunner
from runwright.settings import load_settings
from runwright.store.database import Database
from runwright.store.schema import metadata
from runwright.store.tables.ledger import accounts
from runwright.store.tables.recordings import recordings
from runwright.store.tables.runs import runs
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

DAYS, FIRINGS_A_DAY = 365, 60
POLLER = '''
import uuid
from sandbox_py import each, fetch
async def main() -> str:
    """Label the newest issue."""
    async def label(key):
        url = "URL/api/v1/repos/acme/shop/issues/1234/labels"
        await fetch(url, method="POST", json={"labels": ["triage"], "note": "x" * 100})
    issues = (await fetch("URL/api/v1/repos/acme/shop/issues?state=open")).json()
    await each([uuid.uuid4().hex[:16]], label)
    print("Looked at", len(issues), "issues")
    return "Labelled issue 1234"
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
            request = {"url": "https://shop.test/", "headers": {}, "body": f"message {number}"}
            effect = Effect("request", "shop.test", "POST", request, _resolve)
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
    """Computes a year of a job that makes one read and handles one new item a minute.

    The rows of one real firing are copied 60 times a day, and the real pruner runs after each day.
    So it takes as many runs at once as it does each hour for such a job, which is 24 times larger.
    """
    with Clock() as clock, patch.object(pruning, "PAUSE_SECONDS", 0):
        async with _one_firing() as (app, firing):
            pruner = pruning.Pruner(app.settings, app.db)
            pruner._clear_queue = lambda _: asyncio.sleep(0)
            first = await _size(app, pruner)
            for _ in range(DAYS):
                clock.advance(days=1)
                await app.db.write(_copy, firing, clock.now())
                await pruner._prune(is_first=True)
            year = (first + (await _size(app, pruner) - first) * 24 * 60 / FIRINGS_A_DAY) / 1e6
            query = text("SELECT sum(pgsize) FROM dbstat WHERE name LIKE '%saved_items%'")
            keys = await app.db.read(lambda connection: connection.execute(query).scalar_one())
    return [
        Row("a year of a new item each minute, computed", year, "MB", must=at_most(300)),
        Row("a key of 16 characters, over that year", keys / DAYS / FIRINGS_A_DAY, "bytes"),
    ]


@contextlib.asynccontextmanager
async def _one_firing() -> AsyncIterator[tuple[App, dict[Table, list[dict[str, Any]]]]]:
    """Gives the rows that a real firing leaves. Of its recording, only the last 50 are kept."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Issues) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        async with _app(allow_host=[host]) as app:
            tool = NewTool("poller", POLLER.replace("URL", f"http://{host}"), uses=[f"host:{host}"])
            await app.saved.save(USER, tool, by_model=False)
            made = await app.schedules.create(USER, "poller", "0 0 29 2 *", {})
            run_id = await app.schedules.run_now(USER, made.schedule_id)
            assert await app.runs.wait(USER, run_id) == "completed"
            server.shutdown()
            await app.schedules.delete(USER, made.schedule_id)
            with app.db.reading() as connection:
                tables = [x for x in metadata.sorted_tables if "run_id" in x.c and x != recordings]
                firing = {
                    table: [row._asdict() for row in connection.execute(select(table))]
                    for table in (runs, accounts, *tables)
                }
            yield app, {table: rows for table, rows in firing.items() if rows}


def _copy(connection: Connection, firing: dict[Table, list[dict[str, Any]]], at: datetime) -> None:
    def copied(row: dict[str, Any], run_id: str) -> dict[str, Any]:
        new = {name: at for name, value in row.items() if isinstance(value, datetime)}
        if "run_id" not in row:
            return row | new | {"id": run_id}
        new |= {"tick": at} if "tick" in row else {}
        fresh = {"key": uuid.uuid4().hex[:16]} if "key" in row else {}
        fresh |= {"id": uuid.uuid4().hex} if "server" in row else {}
        kept = {k: v for k, v in row.items() if not (k == "id" and isinstance(v, int))}
        return kept | new | fresh | {"run_id": run_id}

    run_ids = [uuid.uuid4().hex for _ in range(FIRINGS_A_DAY)]
    for table, rows in firing.items():
        connection.execute(insert(table), [copied(row, x) for x in run_ids for row in rows])


async def _size(app: App, pruner: pruning.Pruner) -> int:
    await pruner._shrink()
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
