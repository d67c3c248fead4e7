"""The home page and a job's pages with 200 jobs and 100,000 runs, beside 5 jobs and 100 runs.

Half of the runs are one job's, which polls. With TEST_POSTGRES_URL set, Postgres is measured too.
"""

import os
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Table, insert, select, update

from benchmarks.harness.rows import Row, within
from benchmarks.web import compare, get, servers
from runwright.app import App
from runwright.saved.records import NewTool
from runwright.settings import load_settings
from runwright.store.tables.ledger import accounts
from runwright.store.tables.runs import runs
from runwright.store.tables.saved import (
    saved_items,
    saved_runs,
    saved_tools,
    saved_versions,
    schedules,
)
from runwright.store.tokens import Tokens

SIZES = {"large": (200, 100_000), "small": (5, 100)}
CODE = 'def main(box: str = "{}") -> int:\n    """Announce each new order."""\n    return 0\n'
PAGES = {
    "home": "/",
    "the list of jobs": "/saved",
    "a job": "/saved/job0",
    "its history": "/saved/job0/history",
    "its failures": "/saved/job0/history?status=failed",
    "the history of a job that seldom runs": "/saved/job4/history?status=failed&schedule=s4",
    "its editor": "/saved/job0/code",
    "an earlier version": "/saved/job0/versions?version=1",
    "its state and items": "/saved/job0/state",
    "its rights": "/saved/job0/rights",
    "a schedule": "/schedules/s0",
    "a run": "/runs/r0",
}


def rows() -> Iterator[Row]:
    for database in ["SQLite", *(["Postgres"] if os.environ.get("TEST_POSTGRES_URL") else [])]:
        with servers(fill, on_postgres=database == "Postgres") as clients:
            for name, path in PAGES.items():
                large, small = compare(partial(get, clients, path), rounds=25)
                title = f"web: {name}, with 200 jobs and 100,000 runs on {database}"
                yield Row(title, large, "ms", small, "5 jobs, 100 runs", must=within(2))


async def fill(
    user: str, home: Path, database_url: str | None, size: tuple[int, int] | None = None
) -> str:
    """Makes one job and one firing for real, and copies them. Gives the user's token."""
    async with App(load_settings(home=home, database_url=database_url)) as app:
        for box in ("mail", "orders"):
            await app.saved.save(user, NewTool("job0", CODE.format(box)))
        made = await app.schedules.create(user, "job0", "0 9 29 2 *", {"box": "in"}, "UTC")
        await app.runs.wait(user, await app.schedules.run_now(user, made.schedule_id))
        await app.schedules.on_tick(user, made.schedule_id)
        with app.db.writing() as connection:
            _copy(connection, *(size or SIZES[user]))
            if not app.db.is_sqlite:
                connection.exec_driver_sql("ANALYZE")  # Autovacuum would, within a minute.
        await app.schedules.delete(user, made.schedule_id)
        return (await Tokens(app.db).create(user)).token


def _copy(connection: Connection, job_count: int, run_count: int) -> None:
    def add(table: Table, changes: list[dict[str, Any]]) -> None:
        model = connection.execute(select(table)).all()[-1]._asdict()
        connection.execute(insert(table), [model | each for each in changes])

    names = [f"job{number}" for number in range(job_count)]
    run = connection.execute(select(runs)).one()
    add(saved_tools, [{"name": name} for name in names[1:]])
    add(saved_versions, [{"name": name, "version": 2} for name in names[1:]])
    add(schedules, [{"id": f"s{at}", "tool": name} for at, name in enumerate(names)])
    copies, firings, items = [], [], []
    for number in range(run_count):
        job = 0 if number % 2 == 0 else 1 + number // 2 % (job_count - 1)
        time = {"created_at": run.created_at - timedelta(seconds=25 * (number + 1))}
        # The poller's newest runs did something. Nearly all of its older ones were empty.
        is_empty = job == 0 and number >= 60 and number % 1000 > 0
        status = "failed" if job == 0 and number < 60 and number % 10 == 2 else "completed"
        copies.append({"id": f"r{number}", "status": status, "is_folded": is_empty} | time)
        place = {"run_id": f"r{number}", "tool": names[job], "schedule_id": f"s{job}"}
        firings.append(place | time | {"ending": "folded" if is_empty else status})
        item = {"owner": run.owner, "tool": names[job], "key": str(number), "handler": "main@0"}
        items.append(item | {"run_id": f"r{number}", "handled_at": time["created_at"]})
    add(runs, copies)
    add(saved_runs, firings)
    add(accounts, [{"id": each["id"]} for each in copies])
    connection.execute(insert(saved_items), items)
    failing = update(schedules).where(schedules.c.id.in_(["s1", "s2"]))
    connection.execute(failing.values(failures=1, problem="A firing failed: KeyError: 'total'"))
