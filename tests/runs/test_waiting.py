"""A run that needs a person gives up its slot and its clock until the answer comes."""

import asyncio

import pytest
from sqlalchemy import select

from runwright.errors import NotFound
from runwright.operations.states import ACTIVE
from runwright.runs.records import NewRun, NodeEnd, NodeSpec, Outcome
from runwright.store.tables.runs import runs

pytestmark = pytest.mark.anyio


class AsksFirst:
    def __init__(self):
        self.drafts = 0
        self.drafting, self.may_ask = asyncio.Event(), asyncio.Event()
        self.may_ask.set()

    async def check_means(self, run):
        pass

    async def execute(self, context):
        draft = await context.node(NodeSpec(id="draft"), self._draft, str)
        if context.run.task == "no question":
            return Outcome(output=draft)
        reply = await context.wait_for("send", f"Send {draft}?", dict[str, str])
        return Outcome(output=f"{draft}: {reply['verdict']}")

    async def _draft(self):
        self.drafts += 1
        self.drafting.set()
        await self.may_ask.wait()
        return NodeEnd(f"draft {self.drafts}")


@pytest.fixture
def asking_app(database_url, make_app):
    def make(**settings):
        app = make_app(database_url=database_url, max_parallel_runs=1, **settings)
        app.planner = AsksFirst()
        return app

    return make


async def seconds_left(app, run_id):
    query = select(runs.c.seconds_left).where(runs.c.id == run_id)
    return await app.db.read(lambda connection: connection.scalar(query))


@pytest.mark.parametrize("serves_queue", [True, False], ids=["server", "library"])
async def test_a_waiting_run_frees_its_slot_and_goes_on_when_answered(asking_app, serves_queue):
    app = asking_app(max_run_attempts=1)
    if serves_queue:
        await app.runs.start()
    run_id = (await app.runs.submit("ada", NewRun("agent", "ask", timeout=100))).run_id
    assert await app.runs.wait("ada", run_id, while_in=ACTIVE) == "waiting"
    assert (await app.runs.result("ada", run_id)).waiting_for == "Send draft 1?"
    assert [run.run_id for run in await app.runs.recent("ada", status="waiting")] == [run_id]
    left = await seconds_left(app, run_id)

    other = (await app.runs.submit("ada", NewRun("agent", "no question"))).run_id
    assert await app.runs.wait("ada", other) == "completed"
    with pytest.raises(NotFound):
        await app.runs.answer("bob", run_id, "send", {"verdict": "bob's"})
    await app.runs.answer("ada", run_id, "send", {"verdict": "yes"})
    await app.runs.answer("ada", run_id, "send", {"verdict": "too late"})

    result = await app.runs.wait_or_cancel("ada", run_id)
    assert (result.merged_output, result.waiting_for) == ("draft 1: yes", None)
    assert await seconds_left(app, run_id) == left < 100
    assert [node.id for node in (await app.runs.detail("ada", run_id)).nodes] == ["draft"]


async def test_a_wait_outlasts_its_process(asking_app):
    first = asking_app()
    run_id = (await first.runs.submit("ada", NewRun("agent", "ask"))).run_id
    await first.runs.wait("ada", run_id, while_in=ACTIVE)
    await first.runs.aclose()

    front, worker = asking_app(serve_runs=False), asking_app()
    await worker.runs.start()
    assert (await front.runs.status("ada", run_id)).status == "waiting"
    await front.runs.answer("ada", run_id, "send", {"verdict": "no"})
    assert (await front.runs.wait_or_cancel("ada", run_id)).merged_output == "draft 1: no"
    assert worker.planner.drafts == 0


async def test_an_answer_that_comes_before_the_wait_is_not_lost(asking_app):
    app = asking_app()
    app.planner.may_ask.clear()
    run_id = (await app.runs.submit("ada", NewRun("agent", "ask"))).run_id
    await app.planner.drafting.wait()
    await app.runs.answer("ada", run_id, "send", {"verdict": "early"})
    app.planner.may_ask.set()
    assert (await app.runs.wait_or_cancel("ada", run_id)).merged_output == "draft 1: early"


async def test_a_cancelled_wait_is_not_revived_by_its_answer(asking_app):
    app = asking_app()
    run_id = (await app.runs.submit("ada", NewRun("agent", "ask"))).run_id
    await app.runs.wait("ada", run_id, while_in=ACTIVE)
    await app.runs.cancel("ada", run_id)
    await app.runs.answer("ada", run_id, "send", {"verdict": "yes"})
    status = await app.runs.status("ada", run_id)
    assert (status.status, status.waiting_for) == ("canceled", None)
