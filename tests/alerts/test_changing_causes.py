"""A job that is held up in a new way is told of, by its name."""

import asyncio

import pytest

from tests.alerts.support import fire
from tests.approvals.support import answer
from tests.saved.support import YEARLY, ended_runs, save, settled
from tests.support.server import eventually

pytestmark = pytest.mark.anyio

FETCH = """
    from sandbox_py import fetch{more}
    async def main():
        await fetch("{url}", method="{method}")
"""


@pytest.mark.parametrize(
    ("status", "title"), [(401, "rates needs a sign-in or a new key"), (404, "rates fails")]
)
async def test_an_outage_that_turns_into_something_to_mend_is_told_again(
    make_app, receiver, clock, status, title
):
    app = make_app(user="ada", allow_host=receiver.host, notify=receiver.apprise("chat"))
    await save(app, "rates", FETCH.format(more="", url=receiver.url("api"), method="GET"))
    schedule = await app.schedules.create("ada", "rates", YEARLY)
    await app.runs.start("service")
    receiver.status["api"] = 503
    await fire(app, schedule)
    clock.advance(seconds=21)
    assert "tried again by itself" in (await receiver.gets(1))["message"]

    receiver.status["api"] = status
    clock.advance(seconds=41)
    assert str(status) in (await receiver.gets(2))["message"]
    for firings, receiver.status["api"] in enumerate([503, 401] if status == 401 else [], 4):
        clock.advance(hours=1)
        await settled(app, schedule, firings)
    receiver.status.clear()
    await fire(app, schedule)
    await receiver.gets(3)
    assert receiver.titles() == ["rates fails", title, "rates works again"]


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


async def test_a_first_failure_is_told_if_its_retry_is_put_off(make_app, receiver):
    app = make_app(user="ada", allow_host=receiver.host, notify=receiver.apprise("chat"))
    await save(app, "rates", FETCH.format(more="", url=receiver.url("api"), method="GET"))
    receiver.status["api"], receiver.headers = 429, {"Retry-After": "86400"}
    await fire(app, await app.schedules.create("ada", "rates", YEARLY))
    assert "429" in (await receiver.gets(1))["message"]
