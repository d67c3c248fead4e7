"""A write is entered before it goes out, and never goes out twice by accident."""

import asyncio
import json
import os
import signal
import sys

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import create_engine, func, insert, make_url, select, text

from runwright import Conflict
from runwright.clock import now
from runwright.gate.run_journal import RunJournal
from runwright.gate.stages import RunStep
from runwright.store.tables.runs import runs
from runwright.store.tables.tools import tool_calls
from runwright.store.upgrade import MIGRATIONS
from tests.support.server import eventually
from tests.tools.support import journaled, puppet, write_config

pytestmark = pytest.mark.anyio

LOOK = {"name": "look", "annotations": {"readOnlyHint": True}}
# The overflow is an OperationalError, as a full disk is.
FAIL_UPDATES = (
    "CREATE TRIGGER broken BEFORE UPDATE ON tool_calls BEGIN SELECT abs(-9223372036854775808); END"
)
RUN = {
    **dict.fromkeys(["kind", "mode", "status", "title"], "x"),
    **dict.fromkeys(["depth", "attempt", "seconds_left", "max_usd"], 1),
    "owner": "ada",
    "resumable": True,
    "ancestors": [],
    "data": {},
    "spec": {},
    "task": "",
    "created_at": now(),
    "updated_at": now(),
}


@pytest.fixture
def sent(home, journal):
    """Sets up the server `shop`, and gives the `text` of each call that reached it."""
    write_config(home, shop=puppet(journal=journal, tools=["post", "die", "meet", LOOK], meet=2))
    calls = lambda: journaled(journal, "tools/call")  # noqa: E731
    return lambda: [event["params"]["arguments"].get("text") for event in calls()]


class Task:
    """Makes a run's calls, as the planner does."""

    def __init__(self, app):
        self.app, self.box, self.steps = app, app.tools.for_user("ada"), []

    async def open(self, *run_ids, fence=None, is_new=True):
        if is_new:
            await self.app.db.write(lambda c: c.execute(insert(runs), RUN | {"id": run_ids[-1]}))
        self.journal = await RunJournal.load(
            self.box.gate.journal, run_ids, shorten=lambda x: x, fence=fence
        )
        return self

    def call(self, step, tool, text):
        gate = self.box.gate.for_step(RunStep(self.journal, step))
        return gate(self.box.effect("shop", tool, {"text": text}))

    async def step(self, *texts, ok=True, tool="post"):
        self.steps.append((step := f"step-{len(self.steps) + 1}", ok))
        results = [await self.call(step, tool, each) for each in texts]
        self.journal.end_step(step, ok=ok)
        return results


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("a b! | a b c", "a b c"),
        ("a a! | a a a", "a a a"),
        ("a b! | a! | a b", "a b"),
        ("a! | ! | | a", "a"),
        ("a! | a | a", "a a"),
        ("a a | a", "a a a"),
        ("open! | closed | open", "open closed open"),
        ("open! | closed! | open", "open closed open"),
    ],
)
@pytest.mark.parametrize("restarts", [False, True])
async def test_only_the_retry_of_a_failed_step_reuses_its_answers(
    make_app, sent, steps, expected, restarts
):
    task = await Task(make_app()).open("run")
    for step in steps.split("|"):
        results = await task.step(*step.replace("!", "").split(), ok="!" not in step)
        assert all(result["data"]["tool"] == "post" for result in results)
        if restarts:
            await task.open("run", is_new=False)
            for ended, ok in task.steps:
                task.journal.end_step(ended, ok=ok)
    assert sent() == expected.split()
    assert len(await task.box.calls()) == len(sent())


async def test_a_write_in_doubt_is_held_back_also_in_a_later_run(make_app, database_url, sent):
    task = await Task(make_app(database_url=database_url)).open("first")
    await task.step("x", tool="die")
    await task.open("first", "second")
    (result,) = await task.step("x", tool="die")
    assert (result["outcome"], sent()) == ("unknown", ["x"])
    assert "Not sent again" in result["logs"][0]
    assert [(each.number, each.repeats) for each in task.journal.entries] == [(1, None), (2, 1)]

    others = task.app.tools.for_user("bob")
    assert (await RunJournal.load(others.gate.journal, ["first"], shorten=str)).entries == []


async def test_reads_and_calls_made_at_once_are_all_sent(make_app, sent):
    task = await Task(make_app()).open("run")
    await task.step("r", tool="look", ok=False)
    await task.step("r", tool="look")
    await asyncio.gather(*(task.call("both", "meet", "m") for _ in range(2)))
    assert sent() == ["r", "r", "m", "m"]


async def test_the_fence_keeps_a_call_from_going_out(make_app, sent):
    def fence(connection):
        raise Conflict("Another process has this run.")

    task = await Task(make_app()).open("run", fence=fence)
    with pytest.raises(Conflict):
        await task.step("a")
    assert sent() == task.journal.entries == await task.box.calls() == []


async def test_a_write_that_cannot_be_entered_is_refused_but_one_that_ran_never_is(make_app, sent):
    app = make_app()
    box = app.tools.for_user("ada")
    meeting = asyncio.create_task(box.call("shop", "meet", {"text": "ran"}))
    await eventually(sent)
    await app.db.write(lambda c: c.execute(text("ALTER TABLE tool_calls RENAME TO broken")))

    refused = await box.call("shop", "post", {"text": "never"})
    assert refused["outcome"] == "refused" and "can't be recorded" in refused["error"]
    assert (await box.call("shop", "look", {"text": "read"}))["successful"]
    await app.db.write(lambda c: c.execute(text("ALTER TABLE broken RENAME TO tool_calls")))
    await app.db.write(lambda c: c.execute(text(FAIL_UPDATES)))
    assert (await box.call("shop", "meet", {"text": "too"}))["successful"]
    assert (await meeting)["successful"]
    assert sent() == ["ran", "read", "too"]
    assert [each.outcome for each in await box.calls() if each.tool == "meet"] == ["unknown"] * 2


async def test_a_call_is_on_record_when_its_process_is_killed_at_once(make_app, home, journal):
    write_config(home, shop=puppet(journal=journal))
    arguments = ["tools", "call", "shop", "sleep", '{"seconds": 60}', "--home", str(home)]
    caller = await asyncio.create_subprocess_exec(sys.executable, "-m", "runwright", *arguments)
    async with asyncio.timeout(60):
        while not journaled(journal, "tools/call"):
            await asyncio.sleep(0.001)
    os.kill(caller.pid, signal.SIGKILL)
    await caller.wait()
    (call,) = await make_app().tools.for_user("dev-local").calls()
    assert (call.tool, call.outcome, call.duration_ms) == ("sleep", "unknown", None)


async def test_old_entries_are_deleted_unless_their_run_goes_on(clock, make_app, sent):
    task = await Task(make_app()).open("run")
    await task.step("kept")
    await task.box.call("shop", "post", {"text": "old"})
    await task.box.calls()
    clock.advance(days=91)
    later = await Task(make_app(user="ada")).open("run", is_new=False)
    await later.step("new")
    counts = select(tool_calls.c.run_id, func.count()).group_by(tool_calls.c.run_id)

    async def is_pruned():
        return await later.app.db.read(lambda c: c.execute(counts).all()) == [("run", 2)]

    await eventually(is_pruned)


@pytest.mark.usefixtures("cold_start")
async def test_the_journal_of_the_first_release_still_holds_writes_back(
    make_app, home, database_url, sent
):
    url = make_url(database_url or f"sqlite:///{home}/runwright.db")
    engine = create_engine(url.set(drivername="postgresql+psycopg") if database_url else url)
    call = {"step": "step-1", "provider": "shop", "tool": "post", "read_only": False}
    call |= {"arguments": {}, "error": None, "repeats": None}
    stored = [
        (
            call
            | {"number": 1, "outcome": "ok", "fingerprint": "7fe29a42316a2098ad8336c6b2b8018f"},
            b'{"outcome":"ok","error":null}',
        ),
        (
            call
            | {
                "number": 2,
                "outcome": "unknown",
                "fingerprint": "a48067f62a4cd5e335e43ffa20c787a6",
            },
            None,
        ),
    ]
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS))
        command.upgrade(config, "0007")
        connection.execute(insert(runs), RUN | {"id": "run", "status": "failed"})
        for record, result in stored:
            connection.execute(
                text("INSERT INTO planner_calls VALUES ('run', :at, 'ada', :record, :result)"),
                {"at": record["number"], "record": json.dumps(record).encode(), "result": result},
            )
    engine.dispose()

    task = await Task(make_app(database_url=database_url)).open("run", is_new=False)
    task.steps.append(("step-1", False))
    task.journal.end_step("step-1", ok=False)
    results = await task.step("a", "b", "c")
    assert [result["outcome"] for result in results] == ["ok", "unknown", "ok"]
    assert (sent(), len(await task.box.calls())) == (["c"], 1)
