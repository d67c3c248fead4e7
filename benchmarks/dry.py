"""Dry runs: one with its type check, and a test against 50 past runs."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness.rows import Row, within
from benchmarks.harness.timing import medians
from runwright import Runwright
from tests.approvals.support import Shop

PAST_RUNS = 50
JOB = """
from sandbox_py import state
from sandbox_py.servers import shop

async def main(n: int) -> int:
    found = await shop.look(page=n)
    await shop.post("#a", f"Page {found['data']['arguments']['page']}")
    state["count"] = state.get("count", 0) + 1
    return state["count"]
"""


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as home, Runwright(home=Path(home), confirm="off") as client:
        Shop(Path(home))
        client.saved.save("job", JOB)
        for number in range(PAST_RUNS):
            client.runs.wait(client.saved.start("job", {"n": number}))

        def against() -> None:
            runs = client.saved.test("job", JOB + "# changed", against=PAST_RUNS).runs or []
            assert sum(each.same for each in runs) == PAST_RUNS

        def scripts() -> None:
            for _ in range(10):
                subprocess.run([sys.executable, "-c", "import asyncio"], check=True)

        past, once, spawned = medians(
            against, lambda: client.saved.test("job", arguments={"n": 1}), scripts, rounds=7
        )
    peer = {"peer": spawned, "peer_name": "10 spawned Python scripts"}
    yield Row(f"a test against {PAST_RUNS} past runs", past, **peer, must=within(1))
    yield Row("a dry run with its type check", once)
