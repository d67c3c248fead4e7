"""The web page with a notebook of 1,000 cells and with 100,000 runs, each beside a small one.

With TEST_POSTGRES_URL set, search is measured on Postgres too.
"""

import asyncio
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
from playwright.sync_api import sync_playwright
from sqlalchemy import create_engine, insert, make_url, select

from benchmarks.harness.rows import Row, at_most, within
from benchmarks.harness.stdio import RUNWRIGHT
from benchmarks.harness.streamable import http_server
from benchmarks.harness.timing import medians
from runwright.app import App
from runwright.notebooks.model import CellOutput, NewCell
from runwright.runs.records import NewRun
from runwright.settings import load_settings
from runwright.store import search
from runwright.store.tables.ledger import accounts, charges
from runwright.store.tables.runs import runs
from runwright.store.tokens import Tokens
from tests.web.support import LAUNCH

# By user: the cells of their notebook, and their runs.
SIZES = {"large": (1000, 100_000), "small": (10, 100)}
DAYS_OF_RUNS = 365
SOURCE = '''def total_{0}(orders: list[dict]) -> float:
    """What the paid orders add up to."""
    paid = [order for order in orders if order["state"] == "paid"]
    return sum(order["amount"] * {0} for order in paid)

print(f"{{total_{0}(orders):.2f}}")'''
TASK = "Summarise the paid orders of customer c{0}x for region r{1}x, and list what is overdue"
QUERIES = {
    "no match": "absent",
    "one match": "c42x",
    "one match, beside a word that all have": "orders c42x",
    "all match": "paid orders",
    "half match": "r1x",
}
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"

Clients = dict[str, httpx2.Client]
Fill = Callable[[str, Path, str | None], Coroutine[Any, Any, str]]
"""Fills the home and database of a user, and gives their token."""


def rows() -> Iterator[Row]:
    with servers(_fill, on_postgres=False) as clients:
        yield from _requests(clients)
        yield from _searches(clients, "SQLite")
        if shutil.which("chromium"):
            yield _in_a_browser(clients)
    if os.environ.get("TEST_POSTGRES_URL"):
        with servers(_fill, on_postgres=True) as clients:
            yield from _searches(clients, "Postgres")


def _requests(clients: Clients) -> Iterator[Row]:
    for name, path, peer, target in (
        ("the page of 1,000 cells", "/notebooks/{}", "10 cells", at_most(300)),
        ("a poll of 1,000 cells", "/notebooks/{}/changes?since=1", "10 cells", within(1.5)),
        ("the list of 100,000 runs", "/runs", "100 runs", within(1.5)),
        ("home with 100,000 runs", "/", "100 runs", at_most(100)),
    ):
        large, small = compare(partial(get, clients, path), rounds=20)
        yield Row(f"web: {name}", large, "ms", small, peer, aim=target)


def _searches(clients: Clients, database: str) -> Iterator[Row]:
    for case, words in QUERIES.items():
        path = f"/runs?q={words}"
        for user in SIZES:
            assert ("Summarise" in get(clients, path, user)) == (case != "no match")
        large, small = compare(partial(get, clients, path), rounds=30)
        name = f"web: a search of 100,000 runs on {database}, {case}"
        yield Row(name, large, "ms", small, "100 runs", must=within(3))


def get(clients: Clients, path: str, user: str) -> str:
    return clients[user].get(path.format(user)).raise_for_status().text


def _in_a_browser(clients: Clients) -> Row:
    with sync_playwright() as playwright, playwright.chromium.launch(**LAUNCH) as browser:
        tab = browser.new_page()

        def load(user: str) -> float:
            tab.goto("about:blank")
            tab.set_extra_http_headers({"Authorization": clients[user].headers["Authorization"]})
            tab.goto(str(clients[user].base_url.join(f"/notebooks/{user}")))
            return float(tab.evaluate(f"{PAINTED}.then(() => performance.now())"))

        large, small = compare(load, rounds=5)
    name = "web: 1,000 cells loaded and painted in Chromium"
    return Row(name, large, "ms", small, "10 cells", aim=at_most(1000))


def compare(action: Callable[[str], object], rounds: int) -> list[float]:
    return medians(*(partial(action, user) for user in SIZES), rounds=rounds, warmup=1)


@contextmanager
def servers(fill: Fill, *, on_postgres: bool) -> Iterator[Clients]:
    """Each size has its own server and database, so that the small one's tables are small."""
    with ExitStack() as stack:
        clients = {}
        for user in SIZES:
            home = stack.enter_context(tempfile.TemporaryDirectory())
            url = stack.enter_context(_postgres()) if on_postgres else None
            headers = {"Authorization": f"Bearer {asyncio.run(fill(user, Path(home), url))}"}
            flags = ["--home", home, *(["--database-url", url] if url else []), "--port"]
            port, _ = stack.enter_context(http_server([*RUNWRIGHT, "serve", "--http", *flags]))
            client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60)
            clients[user] = stack.enter_context(client)
        yield clients


@contextmanager
def _postgres() -> Iterator[str]:
    server, name = make_url(os.environ["TEST_POSTGRES_URL"]), f"bench_{uuid.uuid4().hex}"
    admin = create_engine(server.set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT")
    with admin.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
        try:
            yield server.set(database=name).render_as_string(hide_password=False)
        finally:
            connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


async def _fill(user: str, home: Path, database_url: str | None) -> str:
    """Gives the user's token. The notebook's id is the user's name."""
    cell_count, run_count = SIZES[user]
    async with App(load_settings(home=home, database_url=database_url, serve_runs=False)) as app:
        cells = [_cell(number) for number in range(cell_count)]
        await app.notebooks.create(user, "Orders", "python", cells=cells, notebook_id=user)
        first = await app.runs.submit(user, NewRun("ask", "The first"))
        await app.runs.cancel(user, first.run_id)
        _copy_run(app, first.run_id, run_count - 1)
        return (await Tokens(app.db).create(user)).token


def _cell(number: int) -> NewCell:
    if number % 5 == 0:
        return NewCell(type="markdown", content=f"## Part {number}\nWhat the **paid** orders show.")
    output = CellOutput(stdout=f"{number * 1.5:.2f}\n", duration_ms=2)
    return NewCell(type="code", content=SOURCE.format(number), output=output)


def _copy_run(app: App, run_id: str, count: int) -> None:
    """Spread over a year, each with one paid call. Really running so many would take an hour."""
    with app.db.writing() as connection:
        run = connection.execute(select(runs).where(runs.c.id == run_id)).one()
        copies, balances, calls = [], [], []
        for number in reversed(range(count)):
            key = {"id": f"{run_id}{number}", "owner": run.owner}
            time = {"created_at": run.created_at - timedelta(DAYS_OF_RUNS) * (number / count)}
            call = {"model": f"acme/{number % 4}", "state": "settled", "amount": 10**6}
            day = time["created_at"].date().isoformat()
            task = TASK.format(number, number % 2)
            copies.append(run._asdict() | key | time | {"task": task, "title": task})
            balances.append(key | {"charged": call["amount"]})
            calls.append(key | time | call | {"account_id": key["id"], "day": day})
        for table, entries in ((runs, copies), (accounts, balances), (charges, calls)):
            connection.execute(insert(table), entries)
        for copy in copies:
            search.add_run(connection, run.owner, copy["id"], copy["task"])
        if not app.db.is_sqlite:
            connection.exec_driver_sql("ANALYZE")  # Autovacuum would, within a minute.
