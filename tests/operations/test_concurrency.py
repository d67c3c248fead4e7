import asyncio
import contextlib

import pytest

from runwright.concurrency import TaskSet

pytestmark = pytest.mark.anyio


async def test_a_task_is_cancelled_even_as_its_own_timeout_expires():
    rounds = []

    async def poll():
        for number in range(100):
            rounds.append(number)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0):
                    await asyncio.Event().wait()

    tasks = TaskSet()
    polling = tasks.start(poll())
    while not polling.cancelling():
        await asyncio.sleep(0)
    await tasks.aclose()
    assert polling.cancelled() and len(rounds) < 100


async def test_a_failed_task_is_logged_and_leaves_the_others_running(caplog):
    async def fail():
        raise KeyError("a cause")

    tasks = TaskSet()
    other = tasks.start(asyncio.Event().wait())
    await asyncio.wait([tasks.start(fail())])
    assert "a cause" in caplog.text and not other.done()
    await tasks.aclose()
