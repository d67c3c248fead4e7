"""Six jobs live through random faults, and the upstream's own log says what has arrived.

`SOAK_FIRINGS` sets the number of firings, and `SOAK_SEED` the faults. A seed fixes each job's items
and faults and the order of the restarts, but not the instruction at which a kill lands.

The settings are the defaults, so a call that hangs does so until its worker is killed or for
minutes. `SOAK_SHORT_WAITS=1` shortens that, for a quick run.
"""

import asyncio
import contextlib
import json
import os
import random
import subprocess
import time
from collections import Counter

import anyio
import pytest
from sqlalchemy import delete

from runwright import Conflict
from runwright.concurrency import cancel_and_wait
from runwright.store.tables.tools import carried_writes
from tests.approvals.support import answer
from tests.saved.soak.jobs import BODIES, STYLES, code_of
from tests.saved.soak.upstream import running_upstream
from tests.saved.support import YEARLY, save
from tests.support.server import PATIENCE_SECONDS, RUNWRIGHT, environment, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

FIRINGS = int(os.environ.get("SOAK_FIRINGS", 2000))
SEED = os.environ.get("SOAK_SEED", "0")
FIRINGS_PER_RESTART = min(50, FIRINGS // 8)
LISTED_ITEMS = 10
"""An item that has arrived stays in its job's input until this many newer ones have come."""
WRITE_FAULTS = ["error", "error", "hang before", "hang after", "crash before", "crash after"]
IS_QUICK = bool(os.environ.get("SOAK_SHORT_WAITS"))
WAITS = {"tool_timeout": 1, "replay_wait": 0.05, "drain_timeout": 0.2} if IS_QUICK else {}
LONGEST_RUN_SECONDS = PATIENCE_SECONDS + (0 if IS_QUICK else 600)
MOST_SECONDS_PER_RESTART = 15
CHANGED_SETTINGS = [
    {},
    {"confirm": "off"},
    {"confirm_tools": "mail.send", "approval_hold": 0.3},
    {"deny_tools": "mail.delete"},
    {"read_only_tools": "db.select"},
    {"max_parallel_runs": 3},
]


class Job:
    """One scheduled tool, with the input that it is given."""

    def __init__(self, soak, kind, style):
        self.soak, self.kind, self.style, self.name = soak, kind, style, f"{kind}_{style}"
        self.chance = random.Random(f"{SEED} {self.name}")
        self.folder = soak.upstream.folder / "in" / self.name
        self.folder.mkdir()
        self.version = self.count = 0
        self.listed = {}
        """For each item in the input, the writes that it calls for."""
        self.bad = []

    async def create(self):
        await self.save_version()
        self.arguments = {"folder": str(self.folder)}
        made = await self.soak.app.schedules.create("ada", self.name, YEARLY, self.arguments)
        self.schedule_id = made.schedule_id

    async def save_version(self):
        self.version += 1
        await save(self.soak.app, self.name, code_of(self.kind, self.style, self.version))

    def new_item(self):
        self.count += 1
        return f"{self.name}-{self.count:05}"

    def add_good(self, item):
        is_off = self.chance.random() < 0.3
        if self.kind == "inbox":
            text, servers = json.dumps({"id": item, "body": f"about {item}"}), ["mail"]
        else:
            text, servers = f"1,2,{3 + is_off}", ["db", "mail"][: 1 + is_off]
        self.listed[item] = [(server, item) for server in servers]
        self.soak.expected.update(self.listed[item])
        for server in servers:
            if self.strikes("a write's fault", 0.06):
                self.soak.upstream.plan_fault(server, item, self.chance.choice(WRITE_FAULTS))
        self.soak.upstream.put(self.folder / item, text)

    def add_bad(self, item):
        self.bad.append(item)
        self.soak.upstream.put(self.folder / item, json.dumps({"id": item}))

    def strikes(self, fault, probability):
        does = self.chance.random() < probability and self.soak.has_faults
        self.soak.faults[fault] += does
        return does

    def change_input(self):
        if self.bad and self.chance.random() < 0.4:
            self.add_good(self.bad.pop())
        for _ in range(self.chance.choice([0, 0, 1, 1, 2])):
            (self.add_bad if self.strikes("bad item", 0.04) else self.add_good)(self.new_item())
        if len(self.listed) > 2 * LISTED_ITEMS:
            arrived = self.soak.arrivals()
            for item in list(self.listed)[:-LISTED_ITEMS]:
                if all(arrived[write] for write in self.listed[item]):
                    del self.listed[item]
                    (self.folder / item).unlink()

    async def fire(self):
        """Fires once, and returns how the run ended. A run that never ends fails the test."""
        app = self.soak.app
        try:
            runs = [await app.schedules.run_now("ada", self.schedule_id)]
        except Conflict:  # The schedule is trying a failed firing again.
            runs = [(await app.schedules.get("ada", self.schedule_id)).last_run_id]
        if self.strikes("a second run at once", 0.02):
            runs.append(await app.saved.start("ada", self.name, self.arguments))
        if self.strikes("cancel", 0.01):
            await asyncio.sleep(random.random() / 3)
            with contextlib.suppress(Conflict):
                await app.runs.cancel("ada", runs[0])
        try:
            async with asyncio.timeout(LONGEST_RUN_SECONDS):
                statuses = [await app.runs.wait("ada", each) for each in runs]
        except TimeoutError:
            pytest.fail(f"Stuck: {[await app.runs.status('ada', each) for each in runs]}")
        self.soak.endings[statuses[0]] += 1
        self.soak.has_fired.set()
        return statuses[0]

    async def live(self, firings):
        for _ in range(firings):
            self.change_input()
            if self.strikes("new version", 0.02):
                await self.save_version()
            await self.fire()

    async def catch_up(self):
        """Mends the input, and fires until the job has had every answer and a run to act on it."""
        while self.bad:
            self.add_good(self.bad.pop())
        for _ in range(4):
            await eventually(self.has_no_question)
            status = await self.fire()
        assert status == "completed", (await self.soak.app.saved.history("ada", self.name, 1))[0]

    async def has_no_question(self):
        pending = await self.soak.app.approvals.pending("ada")
        return not any(each.arguments["item"].startswith(self.name) for each in pending)


class Soak:
    """The jobs, their worker, and a person who answers truthfully from the upstream's log."""

    def __init__(self, app, upstream, home, settings):
        self.app, self.upstream, self._home, self._settings = app, upstream, home, settings
        self.has_faults = False
        self.has_fired = asyncio.Event()
        self.expected, self.asked = set(), set()
        self.faults, self.endings, self.questions = Counter(), Counter(), Counter()
        self.jobs = [Job(self, kind, style) for kind in BODIES for style in STYLES]
        self.worker = None

    def start_worker(self, **changes):
        variables = environment(self._home, log_level="error", **self._settings | changes)
        self.worker = subprocess.Popen([*RUNWRIGHT, "worker"], env=variables)

    async def run(self, firings, *, has_faults):
        self.has_faults = has_faults
        self.start_worker(**WAITS if has_faults else {})
        async with asyncio.TaskGroup() as group:
            person = group.create_task(self.answer_questions())
            restarts = group.create_task(self._restart_at_random())
            await asyncio.gather(*(job.live(-(-firings // len(self.jobs))) for job in self.jobs))
            self.has_faults = False
            self.has_fired.set()
            await restarts
            await asyncio.gather(*(job.catch_up() for job in self.jobs))
            person.cancel()

    async def _restart_at_random(self):
        chance = random.Random(f"{SEED} restarts")
        while self.has_faults:
            due = self.endings.total() + chance.randint(0, 2 * FIRINGS_PER_RESTART)
            with anyio.move_on_after(MOST_SECONDS_PER_RESTART):
                while self.has_faults and self.endings.total() < due:
                    await self.has_fired.wait()
                    self.has_fired.clear()
            await asyncio.sleep(chance.random())
            assert self.worker.poll() is None
            how = chance.choice(["kill", "kill", "kill", "terminate"])
            self.faults[how] += 1
            getattr(self.worker, how)()
            await eventually(lambda: self.worker.poll() is not None)
            self.start_worker(
                **WAITS | (chance.choice(CHANGED_SETTINGS) if self.has_faults else {})
            )

    async def answer_questions(self):
        chance, seen = random.Random(f"{SEED} person"), set()
        async with asyncio.TaskGroup() as group:
            async for _ in self.app.approvals.changes("ada", every=1):
                for question in await self.app.approvals.pending("ada"):
                    if question.id not in seen:
                        seen.add(question.id)
                        is_slow = self.has_faults and chance.random() < 0.1
                        self.faults["slow answer"] += is_slow
                        group.create_task(self._answer(question, is_slow * 2 * chance.random()))

    async def _answer(self, question, delay):
        """An ordinary approval is given unread and for good, so it guards against no repeat."""
        item, text = question.arguments["item"], question.arguments["text"]
        self.questions[question.kind, item.partition("-")[0]] += 1
        await asyncio.sleep(delay)
        is_done = False
        if question.kind != "call":
            self.asked.add((question.server, item))
            if question.kind == "outcome":
                is_done = (question.server, item, text) in self.upstream.log()
            else:
                is_done = self.arrivals()[question.server, item] > 0
        with contextlib.suppress(Conflict):  # Its run has ended meanwhile.
            await answer(self.app, question, skip=is_done, always=question.kind == "call")

    def arrivals(self):
        return Counter((server, item) for server, item, _ in self.upstream.log())

    def not_once(self):
        """Returns how often each write has arrived, for those where that is wrong."""
        arrived = self.arrivals()
        writes = sorted({*self.expected, *arrived})
        return {each: arrived[each] for each in writes if arrived[each] != (each in self.expected)}

    def not_once_and_unasked(self):
        return {write: count for write, count in self.not_once().items() if write not in self.asked}

    def report(self, seconds):
        print(f"\nSeed {SEED}: {self.endings.total()} firings in {seconds:.0f} s")
        print(f"Endings: {dict(self.endings)}. Writes due: {len(self.expected)}")
        print(f"Faults: {dict(+self.faults)}")
        for kind in ("outcome", "repeat", "call"):
            counts = {job.name: self.questions[kind, job.name] for job in self.jobs}
            print(f"Questions of the kind {kind}: {sum(counts.values())}, {counts}")


@pytest.fixture
async def soak(make_app, home, tmp_path, database_url, monkeypatch):
    monkeypatch.delenv("RUNWRIGHT_CONFIRM")
    if not os.environ.get("TEST_POSTGRES_URL"):
        pytest.skip("set TEST_POSTGRES_URL, since the loader inserts into Postgres")
    with running_upstream(tmp_path / "upstream", home) as upstream:
        settings = {"database_url": database_url, "tool_search": "keyword"}
        settings["mount"] = [str(upstream.folder / "in")]
        soak = Soak(make_app(**settings, serve_runs=False), upstream, home, settings)
        for job in soak.jobs:
            await job.create()
        began = time.monotonic()
        yield soak
        soak.report(time.monotonic() - began)
        soak.worker.kill()
        soak.worker.wait()


@pytest.mark.timeout(3600)
async def test_each_item_arrives_once_whatever_goes_wrong(soak):
    await soak.run(FIRINGS, has_faults=True)
    assert soak.not_once_and_unasked() == {}
    assert soak.not_once() == {}
    assert soak.endings["failed"] and soak.faults["kill"] and soak.asked


async def test_with_no_fault_nobody_is_asked(soak):
    await soak.run(min(FIRINGS, 120), has_faults=False)
    assert soak.expected and soak.not_once() == {}
    assert set(soak.endings) == {"completed"} and not soak.asked
    assert soak.questions.total() <= 9  # Each job's first write of each tool.


async def test_the_judge_finds_a_repeat_if_writes_are_not_carried(soak):
    soak.start_worker()
    person = asyncio.create_task(soak.answer_questions())
    job = soak.jobs[0]
    job.add_good(good := job.new_item())
    job.add_bad(job.new_item())
    assert soak.not_once_and_unasked() == {("mail", good): 0}
    assert [await job.fire(), await job.fire()] == ["failed", "failed"]
    assert soak.not_once_and_unasked() == {}
    await soak.app.db.write(lambda connection: connection.execute(delete(carried_writes)))
    await job.fire()
    assert soak.not_once_and_unasked() == {("mail", good): 2}
    await cancel_and_wait(person)
