"""Operations with one lock key take turns, also across processes."""

import asyncio
from functools import partial

import pytest

from tests.support.server import eventually

pytestmark = pytest.mark.anyio


def start(app, work, key="tool:a"):
    operation = app.operations.create("ada", "job", state="queued")

    async def in_turn():
        async with app.operations.turn(operation, key, across_processes=True):
            return await work()

    app.operations.start(operation, in_turn)
    return operation


async def test_one_at_a_time_and_in_order(make_app, database_url):
    apps, log = [make_app(database_url=database_url) for _ in range(2)], []

    async def work(number):
        log.append(number)
        await apps[0].db.read(lambda _: None)
        log.append(number)

    go = asyncio.Event()
    first = start(apps[0], go.wait)
    await eventually(lambda: first.state == "running")
    waiting = [start(apps[number % 2], partial(work, number)) for number in range(6)]
    await eventually(lambda: all(operation.has_row for operation in waiting))
    assert await start(apps[1], partial(asyncio.sleep, 0, 42), "tool:b").result() == 42
    waiting.pop(2).cancel()
    assert log == []
    go.set()
    await asyncio.gather(*(operation.result() for operation in waiting))
    assert log == [0, 0, 1, 1, 3, 3, 4, 4, 5, 5]


async def test_the_lock_is_free_once_its_process_has_ended(make_app, database_url):
    ending, other = (make_app(database_url=database_url) for _ in range(2))
    first = start(ending, asyncio.Event().wait)
    await eventually(lambda: first.state == "running")
    second = start(other, partial(asyncio.sleep, 0, 42))
    await ending.presence.aclose()  # To all others, it has now died with its row unfinished.
    assert await second.result() == 42
