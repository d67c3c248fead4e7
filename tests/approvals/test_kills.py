"""SIGKILL before the question, while it waits, after the answer and during the send.

Each worker has a planner task, which the next worker recovers, and a plan or cell, which ends with
it. The shop's log is the truth about what went out.
"""

import asyncio
import json
import os
import random
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

from runwright.operations.states import UNFINISHED
from runwright.testing import ModelServer
from tests.approvals.support import answer, source
from tests.planner.support import code, finish, told
from tests.support.server import environment

pytestmark = pytest.mark.anyio

MOMENTS = ("before the question", "while it waits", "after the answer", "during the send")
CELL_EVERY = 7


def writes(number, moment, *names):
    """Code that reads, then writes. A write that takes a minute is still being sent at the kill."""
    seconds = {"seconds": 60 if moment == "during the send" else 0}
    calls = [f"call_tool('shop', 'sleep', {seconds | {'id': f'{number} {n}'}})" for n in names]
    return source(f"""
        await call_tool('shop', 'look', {{'id': '{number} look {names[0]}'}})
        await asyncio.sleep(0.02)
        done = await asyncio.gather({", ".join(calls)})
    """)


def script(request):
    if results := told(request):
        return finish(json.dumps(results[0]["data"]))
    task = next(each["content"] for each in request.messages if each["role"] == "user")
    number = int(task.partition("Case ")[2].split(".")[0])
    steps = writes(number, MOMENTS[number % 4], "yes", "no")
    return code(steps + "return [each['outcome'] for each in done]")


async def until(probe):
    async with asyncio.timeout(120):
        while not (found := await probe()):
            await asyncio.sleep(0.005)
    return found


class Trial:
    def __init__(self, app, shop):
        self.app = app
        self.seen = Counter()
        self._log = shop.log.open("a+")
        self._unread = ""
        self._sent = Counter()

    def sent(self, number, name):
        *lines, self._unread = (self._unread + self._log.read()).split("\n")
        calls = [each for each in map(json.loads, lines) if each["method"] == "tools/call"]
        self._sent.update(each["params"]["arguments"]["id"] for each in calls)
        return self._sent[f"{number} {name}"]

    async def arrival(self, number, *names):
        await until(lambda: asyncio.sleep(0, all(self.sent(number, name) for name in names)))

    async def decide(self, number, pending):
        for each in sorted(pending, key=lambda each: each.arguments["id"]):
            name = each.arguments["id"].removeprefix(f"{number} ")
            assert name in ("yes", "no", "plan") and not self.sent(number, name)
            await answer(self.app, each, approve=name != "no")

    async def reach(self, number, moment):
        if moment == "before the question":
            return await self.arrival(number, "look yes")
        async with asyncio.timeout(120):
            async for _ in self.app.approvals.changes("ada"):
                if len(pending := await self.app.approvals.pending("ada")) == 3:
                    break
        if moment != "while it waits":
            await self.decide(number, pending)
        if moment == "during the send":
            await self.arrival(number, "yes", "plan")
        return None

    async def cell_is_stored(self, notebook):
        """A cell gets its row only once it has lasted for a moment."""

        async def is_running():
            cell = (await self.app.notebooks.cells("ada", notebook))[-1]
            output = await self.app.notebooks.output("ada", notebook, cell.id)
            return output and output.state == "running"

        await until(is_running)

    async def recover(self, number, run_id):
        async def has_ended():
            await self.decide(number, await self.app.approvals.pending("ada", f"run:{run_id}"))
            await asyncio.sleep(0.05)
            return (await self.app.runs.status("ada", run_id)).status not in UNFINISHED

        await until(has_ended)
        return json.loads((await self.app.planner.result("ada", run_id)).final_summary)

    async def check(self, number, moment, told_outcomes):
        asked = await self.app.approvals.latest("ada", 10)
        mine = [each for each in asked if each.arguments["id"].startswith(f"{number} ")]
        by_name = {each.arguments["id"].split()[1]: each for each in mine}
        assert len(by_name) == len(mine), "The person was asked twice."
        records = await self.app.tools.for_user("ada").calls(20)
        assert not self.sent(number, "no") and told_outcomes[1] == "refused"
        for name in ("yes", "plan"):
            sent, approval = self.sent(number, name), by_name.get(name)
            outcomes = [
                each.outcome for each in records if approval and each.approval_id == approval.id
            ]
            if approval and approval.answered_via:
                possible = [(1, ["ok"]), (1, ["unknown"]), (0, ["unknown"])]
                assert (sent, outcomes) in possible + [(0, ["refused"])] * (name == "plan")
            else:
                assert (
                    name == "plan" and not sent and (not approval or approval.state == "withdrawn")
                )
            assert name == "plan" or outcomes == told_outcomes[:1]
            kind = "task" if name == "yes" else "plan or cell"
            self.seen[moment, kind, f"sent {sent}", *(outcomes or ["not approved"])] += 1


async def kill_workers(make_app, shop, home, kills, database_url=None):
    """Gives how often each ending was seen."""
    chance, last = random.Random(0), None
    with ModelServer(script) as model:
        settings = {"confirm": "writes", "tool_search": "keyword", "database_url": database_url}
        # Some tasks are suspended at once, so kills also fall in that step and in the replay.
        settings |= model.settings | {"approval_hold": 0.3}
        trial = Trial(app := make_app(serve_runs=False, **settings), shop)
        await app.approvals.pending("ada")
        victims = await asyncio.create_subprocess_exec(
            sys.executable,
            Path(__file__).with_name("victims.py"),
            env=environment(home, **settings),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
        )
        try:
            for number in range(kills + 1):
                pid, moment = int(await victims.stdout.readline()), MOMENTS[number % 4]
                if last:
                    await trial.check(*last[:2], await trial.recover(last[0], last[2]))
                    if last[3] and last[1] in ("while it waits", "during the send"):
                        cell = (await app.notebooks.cells("ada", last[3]))[-1]
                        output = await app.notebooks.output("ada", last[3], cell.id)
                        assert output.state == "interrupted"
                if number == kills:
                    break
                notebook = None
                if number % CELL_EVERY == 1:
                    notebook = (await app.notebooks.create("ada", "Kills", "python")).id
                order = {"notebook": notebook, "code": writes(number, moment, "plan")}
                victims.stdin.write(json.dumps(order).encode() + b"\n")
                run_id = (await app.planner.submit("ada", f"Case {number}.")).run_id
                await trial.reach(number, moment)
                if notebook and moment in ("while it waits", "during the send"):
                    await trial.cell_is_stored(notebook)
                await asyncio.sleep(chance.random() * (0.5 if moment == MOMENTS[1] else 0.03))
                os.kill(pid, signal.SIGKILL)
                last = (number, moment, run_id, notebook)
                model.requests.clear()
        finally:
            victims.stdin.close()
            await victims.wait()
    assert all(trial.sent(n, name) <= 1 for n in range(kills) for name in ("yes", "plan"))
    return trial.seen


@pytest.mark.slow
async def test_no_write_is_unapproved_repeated_or_lost(make_app, shop, home):
    seen = await kill_workers(make_app, shop, home, len(MOMENTS))
    assert seen["during the send", "task", "sent 1", "unknown"] == 1


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_two_hundred_kills(make_app, shop, home, database_url, capsys):
    seen = await kill_workers(make_app, shop, home, 200, database_url)
    with capsys.disabled():
        print("", *(f"{n:3} {' | '.join(key)}" for key, n in sorted(seen.items())), sep="\n")
