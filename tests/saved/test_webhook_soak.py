"""Webhooks that are sent twice each, through kills of the server, are handled once, in order."""

import asyncio
import contextlib
import os
import random
import subprocess

import httpx2
import pytest

from tests.saved.support import save
from tests.saved.test_events import deliver
from tests.support.ports import free_port
from tests.support.server import RUNWRIGHT, environment, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

EVENTS = int(os.environ.get("SOAK_EVENTS", 1000))
EVENTS_PER_KILL = 60
NOTE = """
from sandbox_py import job, state

def main():
    state["seen"] = [*state.get("seen", []), job.event.json()["n"]]
    return job.event.json()["n"]
"""


async def test_each_webhook_gives_one_run(make_app, home, database_url):
    app, port = make_app(database_url=database_url), free_port()
    chance = random.Random(os.environ.get("SOAK_SEED", "0"))
    await save(app, "note", NOTE)
    hook = await app.schedules.create("ada", "note", webhook="github")
    variables = environment(home, database_url=database_url, port=port, log_level="error")
    kills = 0

    async def handled():
        return len((await app.saved.state("ada", "note")).get("seen", []))

    async def serve_and_kill():
        nonlocal kills
        while True:
            with subprocess.Popen([*RUNWRIGHT, "serve", "--http"], env=variables) as server:
                try:
                    goal = await handled() + chance.randint(1, 2 * EVENTS_PER_KILL)
                    while await handled() < goal:
                        await asyncio.sleep(0.1)
                    await asyncio.sleep(chance.random() / 20)
                finally:
                    server.kill()
            kills += 1

    async def send(http, number):
        while True:
            with contextlib.suppress(httpx2.TransportError):
                if (await deliver(http, hook, {"n": number})).is_success:
                    return
            await asyncio.sleep(0.1)

    async def is_done():
        (last,) = await app.triggers.events("ada", hook.schedule_id, limit=1)
        return last.state == "done"

    killing = asyncio.create_task(serve_and_kill())
    try:
        async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}") as http:
            for number in range(EVENTS):
                await asyncio.gather(send(http, number), send(http, chance.randint(0, number)))
                await send(http, number)
                while number - await handled() > EVENTS_PER_KILL:  # So kills hit deliveries too.
                    await asyncio.sleep(0.05)
        await eventually(is_done)
    finally:
        killing.cancel()
        await asyncio.wait([killing])

    past = (await app.saved.history("ada", "note", 1000))[::-1]
    assert [each.summary for each in past] == [str(n) for n in range(EVENTS)][-1000:]
    assert await app.saved.state("ada", "note") == {"seen": list(range(EVENTS))}
    assert kills >= EVENTS // (3 * EVENTS_PER_KILL)
    print(f"{EVENTS} events, {kills} kills")
