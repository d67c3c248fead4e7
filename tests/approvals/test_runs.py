"""A run waits without a slot, a clock or a process, and its code is replayed."""

import asyncio

import pytest

from runwright.gate.run_journal import RunJournal
from runwright.operations.states import ACTIVE
from runwright.runs.records import NewRun, Outcome
from runwright.runs.replay import replayed
from runwright.testing import ModelServer
from tests.approvals.support import answer, outwait, post, source, waiting
from tests.planner.support import code, finish, told, tool
from tests.support.server import PATIENCE_SECONDS, eventually

pytestmark = pytest.mark.anyio


class RunsCode:
    """A kind of run whose task is code."""

    def __init__(self, app):
        self.app = app

    async def check_means(self, run):
        pass

    async def execute(self, context):
        gate, stall = self.app.tools.for_user("ada").gate, self.app.settings.replay_wait
        journal = await RunJournal.load(
            gate.journal, [context.run.id], shorten=str, fence=context.fence
        )
        async with replayed(context, gate, journal, "main", stall) as (broker, _):
            ran = await self.app.sandbox.run_plan(source(context.run.task), broker=broker)
        assert ran.success, ran.error
        return Outcome(data={"result": ran.result, "attempt": context.run.attempt})


@pytest.fixture
def runner(make_app, shop):
    def make(**settings):
        app = make_app(**{"confirm": "writes", "approval_hold": 0, "replay_wait": 0.3} | settings)
        app.evals = RunsCode(app)
        return app

    return make


async def start(app, code, **options):
    return (await app.runs.submit("ada", NewRun("eval", code, **options))).run_id


async def suspended(app, run_id, count=1):
    """Its pending approvals, once no process has it."""

    async def is_suspended():
        last = await app.runs.events("ada", run_id, last=1)
        return last[0].message == "Waiting: approval"

    asked = await waiting(app, count)
    await eventually(is_suspended)
    return asked


async def test_a_replay_in_another_process_repeats_no_call(runner, shop, database_url):
    first = runner(database_url=database_url, max_run_attempts=1, approval_hold=None)
    run_id = await start(
        first,
        f"""
        import random
        seen = await call_tool('shop', 'look')
        ids = [await once('id', random.random) for _ in range(2)]
        async def branch(text):
            await asyncio.sleep(random.random() / 20)
            return await call_tool('shop', 'post', {{'channel': '#a', 'text': text}})
        both = await asyncio.gather(*(branch(str(each)) for each in ids))
        assert sum(each['successful'] for each in both) == 1
        last = [await {post("twice")} for _ in range(2)]
        return ids, [each['error'] or each['data']['arguments']['text'] for each in both + last]
        """,
    )
    await waiting(first, 2)
    await first.runs.drain(PATIENCE_SECONDS)
    one, two = await suspended(first, run_id, 2)
    assert "2 calls of shop.post" in (await first.runs.status("ada", run_id)).waiting_for
    await first.runs.aclose()

    app = runner(database_url=database_url, max_run_attempts=1)
    await answer(app, one, arguments={"channel": "#a", "text": "edited"})
    ending = asyncio.create_task(app.runs.wait_or_cancel("ada", run_id))
    await eventually(lambda: asyncio.to_thread(lambda: shop.posts))
    assert [each.id for each in await suspended(app, run_id)] == [two.id]
    await answer(app, two, approve=False, reason="No")
    for _ in range(2):
        await answer(app, *await suspended(app, run_id))

    ids, texts = (await ending).data["result"]
    assert {one.arguments["text"], two.arguments["text"]} == set(map(str, ids))
    assert sorted(texts) == ["Denied by the user: No", "edited", "twice", "twice"]
    assert shop.posts == ["edited", "twice", "twice"] and len(shop.calls("look")) == 1


async def test_a_write_that_a_replay_words_anew_is_asked_beside_the_one_that_was_sent(runner, shop):
    first = runner(confirm="off", confirm_tools="shop.post")
    code = "import time\nawait call_tool('shop', 'delete-row', {'at': time.time()})\n"
    run_id = await start(first, f"{code}await {post('hi')}")
    (approved,) = await suspended(first, run_id)
    await first.runs.aclose()

    app = runner(confirm="off", confirm_tools="shop.post", approval_hold=None)
    await answer(app, approved)
    ending = asyncio.create_task(app.runs.wait_or_cancel("ada", run_id))
    (asked,) = await waiting(app)
    assert (asked.kind, [asked.earlier.arguments]) == ("repeat", shop.calls("delete-row"))
    await answer(app, asked, skip=True)
    assert (await ending).status == "completed"
    assert shop.posts == ["hi"] and len(shop.calls("delete-row")) == 1


async def test_a_short_wait_keeps_the_code_alive_but_not_its_slot_or_clock(runner, shop):
    app = runner(approval_hold=None, max_parallel_runs=1, max_waiting_runs=1)
    await app.runs.start()
    await app.runs.wait("ada", await start(app, "await call_tool('shop', 'look')"))
    run_id = await start(app, f"await {post('hi')}", timeout=60)
    assert await app.runs.wait("ada", run_id, while_in=ACTIVE) == "waiting"
    assert [run.run_id for run in await app.runs.recent("ada", status="waiting")] == [run_id]
    (asked,) = await waiting(app)

    # Only so many keep their code alive. The next is suspended at once.
    second = await start(app, f"await {post('second')}")
    await suspended(app, second, 2)
    await app.runs.cancel("ada", second)
    assert await app.approvals.pending("ada") == [asked]

    await outwait(app, asked, 60)
    slow = await start(app, "await asyncio.sleep(60)", timeout=0.1)
    assert (await app.runs.wait_or_cancel("ada", slow)).error_code == "timeout"
    await answer(app, asked)
    assert (await app.runs.wait_or_cancel("ada", run_id)).data["attempt"] == 1
    assert shop.posts == ["hi"]


async def test_an_expiry_wakes_a_run_with_a_denial(runner, shop):
    app = runner(approval_ttl=1)
    await app.runs.start()
    run_id = await start(app, f"return (await {post('hi')})['error_code']")
    assert (await app.runs.wait_or_cancel("ada", run_id)).data["result"] == "denied"


async def test_a_planner_task_waits_through_restarts(make_app, shop):
    loop = f"for _ in range(3): await {post('loop')}\nreturn 'sent'"
    with ModelServer(lambda _request: finish()) as model:
        model.queue(tool("shop", "post", channel="#a", text="direct"), code(loop))
        settings = {"confirm": "writes", "tool_search": "keyword", **model.settings}
        app = make_app(**settings)
        run_id = (await app.planner.submit("ada", "Post")).run_id
        for decision in ({"arguments": {"channel": "#b", "text": "edited"}}, {}, {"next_calls": 1}):
            await app.runs.wait("ada", run_id, while_in=ACTIVE)
            asked = await waiting(app)
            await app.runs.aclose()
            app = make_app(**settings)
            assert (await app.planner.result("ada", run_id)).status == "waiting"
            await answer(app, *asked, **decision)
        await app.runs.wait("ada", run_id)

    result = await app.planner.result("ada", run_id)
    assert result.success and shop.posts == ["edited", "loop", "loop", "loop"]
    assert told(model.requests[1])[0]["edited_arguments"]["text"] == "edited"
    assert (len(model.requests), result.budget_usage.tool_calls) == (3, 4)
