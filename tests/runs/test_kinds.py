"""The contract between the engine and a kind of run, on both databases."""

import asyncio
import json
import threading
from pathlib import Path

import pytest

from runwright import NotFound, Unavailable
from runwright.app import App
from runwright.models.chat import ModelReply, Prompt
from runwright.runs.records import NewRun, NodeEnd, NodeSpec, Outcome
from runwright.runs.request import RunRequest
from runwright.settings import load_settings
from runwright.testing import Answer, listed_model
from tests.support.server import eventually

pytestmark = pytest.mark.anyio


class TwoQuestions:
    """Stands where the planner does."""

    lacks = None

    async def check_means(self, run):
        if self.lacks:
            raise Unavailable(self.lacks)

    async def execute(self, context):
        texts = []
        for name in ("first", "second"):
            prompt = Prompt([{"role": "user", "content": f"{context.run.task} {name}"}])

            async def work(name=name, prompt=prompt):
                reply = await context.complete(name, ["acme/small"], prompt)
                return NodeEnd(reply, model=reply.model)

            reply = await context.node(NodeSpec(id=name), work, ModelReply)
            texts.append(reply.text)
            await context.save({"texts": texts})
        return Outcome(output=" ".join(texts))

    async def aclose(self):
        pass


@pytest.fixture
def agent_app(make_app, server):
    def make(**settings):
        app = make_app(**server.settings, **settings)
        app.planner = TwoQuestions()
        return app

    return make


async def asked(server, count):
    async def probe():
        return len(server.requests) >= count

    await eventually(probe)


async def test_a_resumed_run_repeats_no_finished_step(database_url, agent_app, server):
    server.queue("one", Answer.hang(), "two")
    first = agent_app(database_url=database_url)
    run_id = (await first.runs.submit("ada", NewRun("agent", "ask"))).run_id
    await asked(server, 2)
    await first.runs.aclose()

    second = agent_app(database_url=database_url)
    assert (await second.runs.status("ada", run_id)).status == "queued"
    result = await second.runs.wait_or_cancel("ada", run_id)

    assert (result.status, result.merged_output) == ("completed", "one two")
    assert [request.text for request in server.requests] == [
        "ask first",
        "ask second",
        "ask second",
    ]
    detail = await second.runs.detail("ada", run_id)
    assert [node.status for node in detail.nodes] == ["completed", "completed"]
    assert detail.nodes[0].cost.usd_estimate == pytest.approx(server.requests[0].cost_usd)
    assert detail.cost.usd_estimate > server.bill
    with pytest.raises(NotFound):
        await second.runs.detail("bob", run_id)


async def test_a_run_that_keeps_losing_its_process_is_given_up(agent_app, server):
    server.queue(Answer.hang())
    first = agent_app()
    run_id = (await first.runs.submit("ada", NewRun("agent", "ask"))).run_id
    await asked(server, 1)
    await first.runs.aclose()
    result = await agent_app(max_run_attempts=1).runs.wait_or_cancel("ada", run_id)
    assert (result.status, result.error_code) == ("failed", "interrupted")
    assert len(server.requests) == 1


async def test_a_run_tied_to_its_caller_is_not_resumed(agent_app, server):
    server.queue("one", Answer.hang())
    first = agent_app()
    new = NewRun("agent", "ask", resumable=False)
    run_id = (await first.runs.submit("ada", new, here=True)).run_id
    await asked(server, 2)
    await first.runs.aclose()
    result = await agent_app().runs.wait_or_cancel("ada", run_id)
    assert (result.status, result.error_code) == ("failed", "interrupted")
    assert result.data == {"texts": ["one"]}


async def test_a_run_says_why_a_process_with_its_rights_cannot_serve_it(database_url, agent_app):
    unable = agent_app(database_url=database_url)
    await unable.runs.start()
    first = (await unable.runs.submit("ada", NewRun("agent", "ask"))).run_id
    assert await unable.runs.wait("ada", first) == "completed"
    unable.planner.lacks = "No jail works here."
    run_id = (await unable.runs.submit("ada", NewRun("agent", "ask"))).run_id

    async def explained():
        return "No jail works here." in str((await unable.runs.status("ada", run_id)).waiting_for)

    await eventually(explained)
    assert (await unable.runs.status("ada", run_id)).status == "queued"
    unable.planner.lacks = None
    assert await unable.runs.wait("ada", run_id) == "completed"
    assert (await unable.runs.status("ada", run_id)).waiting_for is None


async def test_any_process_cancels_a_call_in_flight(database_url, agent_app, server):
    server.queue(Answer.hang())
    holder = agent_app(database_url=database_url)
    run_id = (await holder.runs.submit("ada", NewRun("agent", "ask"))).run_id
    await asked(server, 1)
    other = agent_app(database_url=database_url)
    with pytest.raises(NotFound):
        await other.runs.cancel("bob", run_id)
    assert (await other.runs.cancel("ada", run_id)).status == "canceled"

    async def aborted():
        return server.requests[0].aborted

    await eventually(aborted)
    assert [node.status for node in (await other.runs.detail("ada", run_id)).nodes] == ["canceled"]
    assert len(server.requests) == 1


async def test_a_backlog_does_not_starve_another_user(database_url, agent_app, server):
    front = agent_app(database_url=database_url, serve_runs=False)
    for _ in range(40):
        await front.runs.submit("ada", NewRun("agent", "ada"))
    last = (await front.runs.submit("bob", NewRun("agent", "bob"))).run_id
    await agent_app(database_url=database_url, max_parallel_runs=1).runs.start()
    await front.runs.wait("bob", last)
    assert [request.text for request in server.requests[::2]].index("bob first") < 30


async def test_two_live_processes_never_both_run_a_node(database_url, agent_app, server):
    front = agent_app(database_url=database_url, serve_runs=False)
    ids = [(await front.runs.submit("ada", NewRun("agent", str(n)))).run_id for n in range(12)]
    await agent_app(database_url=database_url, max_parallel_runs=3).runs.start()
    library = agent_app(database_url=database_url, max_parallel_runs=3)
    assert {*await asyncio.gather(*(library.runs.wait("ada", each) for each in ids))} == {
        "completed"
    }
    assert len({request.text for request in server.requests}) == len(server.requests) == 24


async def test_a_resumed_run_keeps_the_models_that_it_picked(database_url, make_app, server):
    server.queue(Answer.hang())
    first = make_app(**server.settings, database_url=database_url)
    run_id = (await first.runs.create("ada", RunRequest(task="t"))).run_id
    await asked(server, 1)
    await first.runs.aclose()

    server.models.append(listed_model("newer/better", rating=99))
    second = make_app(**server.settings, database_url=database_url)
    await second.models.catalogue.all(refresh=True)
    await second.runs.wait("ada", run_id)
    await second.runs.wait("ada", (await second.runs.create("ada", RunRequest(task="t"))).run_id)
    assert [each.model for each in server.requests] == ["acme/large", "acme/large", "newer/better"]


async def test_other_calls_go_on_while_large_artifacts_are_read(make_app):
    class Large(TwoQuestions):
        async def execute(self, context):
            async def work():
                return NodeEnd(None, artifact=json.dumps({"output": "x" * 25_000_000}))

            for name in "abc":
                await context.node(NodeSpec(id=name), work, None)
            return Outcome(output="done")

    app = make_app()
    app.planner = Large()
    run_id = (await app.runs.submit("ada", NewRun("agent", "t"), here=True)).run_id
    await app.runs.wait("ada", run_id)
    reading, answered = asyncio.create_task(app.runs.result("ada", run_id)), 0
    while not reading.done():
        await app.runs.status("ada", run_id)
        answered += 1
    assert answered > 2
    assert sum(Path(each.path).stat().st_size for each in reading.result().artifacts) > 75_000_000


def test_apps_of_several_homes_and_threads_share_one_process(tmp_path, server):
    results = []

    async def work(home):
        async with App(load_settings(home=tmp_path / home, **server.settings)) as app:
            app.planner = TwoQuestions()
            for _ in range(2):
                created = await app.runs.submit("ada", NewRun("agent", "ask"))
                results.append((await app.runs.wait_or_cancel("ada", created.run_id)).status)
                await asyncio.to_thread(int)

    threads = [threading.Thread(target=asyncio.run, args=[work(home)]) for home in "aabb"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == ["completed"] * 8
    assert len(server.requests) == 16
