"""The web page with a notebook of 1,000 cells and with 100,000 runs, each beside a small one."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path

import httpx2
from playwright.sync_api import sync_playwright
from sqlalchemy import insert, select

from benchmarks.harness.rows import Row, at_most, within
from benchmarks.harness.stdio import RUNWRIGHT
from benchmarks.harness.streamable import http_server
from benchmarks.harness.timing import medians
from runwright.app import App
from runwright.notebooks.model import CellOutput, NewCell
from runwright.runs.records import NewRun
from runwright.settings import load_settings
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
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as home:
        tokens = asyncio.run(_fill(Path(home)))
        with http_server([*RUNWRIGHT, "serve", "--http", "--home", home, "--port"]) as (port, _):
            headers = {user: {"Authorization": f"Bearer {tokens[user]}"} for user in SIZES}
            yield from _requests(f"http://127.0.0.1:{port}", headers)
            if shutil.which("chromium"):
                yield _in_a_browser(f"http://127.0.0.1:{port}", headers)


def _requests(url: str, headers: dict[str, dict[str, str]]) -> Iterator[Row]:
    with httpx2.Client(base_url=url, timeout=60) as client:

        def get(user: str, path: str) -> None:
            client.get(path.format(user), headers=headers[user]).raise_for_status()

        for name, path, peer, target in (
            ("the page of 1,000 cells", "/notebooks/{}", "10 cells", at_most(300)),
            ("a poll of 1,000 cells", "/notebooks/{}/changes?since=1", "10 cells", within(1.5)),
            ("the list of 100,000 runs", "/runs", "100 runs", within(1.5)),
            ("a search of 100,000 runs, no match", "/runs?q=absent", "100 runs", at_most(300)),
            ("home with 100,000 runs", "/", "100 runs", at_most(100)),
        ):
            large, small = _compare(partial(get, path=path), rounds=20)
            yield Row(f"web: {name}", large, "ms", small, peer, aim=target)


def _in_a_browser(url: str, headers: dict[str, dict[str, str]]) -> Row:
    with sync_playwright() as playwright, playwright.chromium.launch(**LAUNCH) as browser:
        tab = browser.new_page()

        def load(user: str) -> float:
            tab.goto("about:blank")
            tab.set_extra_http_headers(headers[user])
            tab.goto(f"{url}/notebooks/{user}")
            return float(tab.evaluate(f"{PAINTED}.then(() => performance.now())"))

        large, small = _compare(load, rounds=5)
    name = "web: 1,000 cells loaded and painted in Chromium"
    return Row(name, large, "ms", small, "10 cells", aim=at_most(1000))


def _compare(action: Callable[[str], object], rounds: int) -> list[float]:
    return medians(*(partial(action, user) for user in SIZES), rounds=rounds, warmup=1)


async def _fill(home: Path) -> dict[str, str]:
    """Gives each user's token. A notebook's id is its user's name."""
    async with App(load_settings(home=home, serve_runs=False)) as app:
        for user, (cell_count, run_count) in SIZES.items():
            cells = [_cell(number) for number in range(cell_count)]
            await app.notebooks.create(user, "Orders", "python", cells=cells, notebook_id=user)
            first = await app.runs.submit(user, NewRun("ask", "Summarise the paid orders"))
            await app.runs.cancel(user, first.run_id)
            _copy_run(app, first.run_id, run_count - 1)
        return {user: (await Tokens(app.db).create(user)).token for user in SIZES}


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
        for number in range(count):
            key = {"id": f"{run_id}{number}", "owner": run.owner}
            time = {"created_at": run.created_at - timedelta(DAYS_OF_RUNS) * (number / count)}
            call = {"model": f"acme/{number % 4}", "state": "settled", "amount": 10**6}
            day = time["created_at"].date().isoformat()
            copies.append(run._asdict() | key | time)
            balances.append(key | {"charged": call["amount"]})
            calls.append(key | time | call | {"account_id": key["id"], "day": day})
        for table, entries in ((runs, copies), (accounts, balances), (charges, calls)):
            connection.execute(insert(table), entries)
