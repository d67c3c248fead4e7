"""A job that is held up in a new way is told of, by its name."""

import asyncio

import pytest

from tests.approvals.support import answer
from tests.saved.support import ended_runs, save
from tests.support.server import eventually

pytestmark = pytest.mark.anyio

FETCH = """
    from sandbox_py import fetch{more}
    async def main():
        await fetch("{url}", method="{method}")
"""


@pytest.mark.parametrize("more", ["", ", state"])
async def test_a_write_that_a_dead_process_left_in_doubt_names_its_job(make_app, clock, more):
    arrived = asyncio.Queue()
    async with await asyncio.start_server(lambda _, w: arrived.put_nowait(w), "127.0.0.1") as hung:
        host = f"127.0.0.1:{hung.sockets[0].getsockname()[1]}"
        settings = {"allow_host": host, "drain_timeout": 0}
        first = make_app(**settings)
        await save(first, "post", FETCH.format(more=more, url=f"http://{host}/", method="POST"))
        await first.runs.start("service")
        await first.saved.start("ada", "post", {})
        (asked,) = await eventually(lambda: first.approvals.pending("ada"))
        clock.advance(hours=5)  # A wait for a person is not taken from the replay's time.
        await answer(first, asked)
        connection = await arrived.get()
        await first.aclose()
        connection.close()

    second = make_app(**settings)
    await second.runs.start("service")
    (question,) = await eventually(lambda: second.approvals.pending("ada"))
    assert (question.kind, question.within) == ("outcome", "post@1")
    assert [each.tool for each in await second.incidents.open("ada")] == ["post"]
    assert "Outcome unknown" in (await ended_runs(second, "post", 1))[0].error
