"""Outputs that are not what their cell last gave in the present kernel."""

import asyncio

import pytest

from runwright.notebooks.model import CellOutput, NewCell
from tests.support.server import eventually

pytestmark = pytest.mark.anyio

IDS = ("ada", "book")


async def create(notebooks, *sources, output=None):
    cells = [
        NewCell(id=f"c{n}", type="code", content=s, output=output) for n, s in enumerate(sources)
    ]
    await notebooks.create(IDS[0], "a", "python", cells=cells, notebook_id=IDS[1])


async def marks(notebooks, since=0):
    return [cell.stale for cell in (await notebooks.changes(*IDS, since)).cells]


async def run_all(notebooks, **options):
    return [output async for _, output in notebooks.execute_all(*IDS, **options)]


async def test_outputs_are_marked_until_their_cell_runs(make_app, database_url):
    notebooks = make_app(database_url=database_url).notebooks
    await create(notebooks, "1", "1 / 0", "3", output=CellOutput(jupyter=[]))
    assert await marks(notebooks) == ["imported"] * 3
    await run_all(notebooks)
    assert await marks(notebooks) == [None, None, "skipped"]
    since = (await notebooks.get(*IDS)).revision
    await notebooks.restart(*IDS)
    assert await marks(notebooks, since) == ["restarted", "restarted"]
    await run_all(notebooks, allow_errors=True)
    assert await marks(notebooks) == [None] * 3


async def test_stopping_all_skips_the_rest_even_past_errors(make_app):
    notebooks, other = make_app().notebooks, make_app(read_only=True).notebooks
    await create(notebooks, "import time; time.sleep(25)", "2", "3")
    assert (await other.kernel_status(*IDS)).place == "nowhere"
    running = asyncio.create_task(run_all(notebooks, allow_errors=True))

    async def has_started():
        active = await other.activity(*IDS)
        return active.running and active.queued

    await eventually(has_started)
    status = await other.kernel_status(*IDS)
    assert (status.is_busy, status.place) == (True, "elsewhere")
    assert status.differences == ["no --read-only"]
    await other.stop_all(*IDS)
    assert all(output.stopped for output in await running)
    assert await marks(other) == [None, "skipped", "skipped"]
    assert not (await other.kernel_status(*IDS)).is_busy
