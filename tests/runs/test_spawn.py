"""Runs that guest code starts."""

import pytest

from runwright.runs.request import RunRequest
from runwright.testing import Answer
from tests.support.server import eventually

pytestmark = pytest.mark.anyio


async def plan(app, body):
    return await app.sandbox.run_plan(
        f"from sandbox_py import spawn\n{body}", broker=app.broker("ada")
    )


async def test_spawn_gives_the_merged_text_and_checks_its_options(app, server):
    result = await plan(app, "return await spawn('hi', mode='collective', collectiveCount=2)")
    assert (result.result, len(server.requests)) == ("Answer from acme/large", 3)
    assert [run.mode for run in await app.runs.recent("ada")] == ["collective"]
    for options, message in [
        ("max_usd=6", "MAX_USD_PER_RUN"),
        ("user='bob'", "user"),
        ("max_usd=0", "canceled"),
    ]:
        assert message in (await plan(app, f"await spawn('hi', {options})")).error
    assert len(server.requests) == 3


async def test_a_child_spends_from_its_parents_budget(ask, make_app, server):
    app = make_app(**server.settings, max_parallel_runs=1)
    server.script = lambda request: Answer("x", completion_tokens=request.max_tokens)
    again = "await spawn('more', max_tokens=100, models=['acme/large'])"
    check = f"from sandbox_py import spawn\nwhile True: {again}"
    run = await ask(on=app, check=check, max_usd=0.01, max_tokens=100)
    assert "parent run's budget" in run.nodes[0].detail["check"]["error"]
    assert 0.008 < server.bill <= 0.01
    assert run.cost.usd_estimate == run.nodes[0].cost.usd_estimate == pytest.approx(server.bill)
    assert len(await app.runs.recent("ada")) == 1
    assert len(await app.runs.recent("ada", parent_id=run.run_id)) == len(server.requests)


async def test_runs_nest_only_to_the_depth_limit(ask, app, server):
    server.script = lambda request: request.text
    check = "from sandbox_py import spawn\nawait spawn(answer, check=answer)"
    run = await ask(check, check=check)
    assert len(server.requests) == 3
    (child,) = await app.runs.recent("ada", parent_id=run.run_id)
    (grandchild,) = await app.runs.recent("ada", parent_id=child.run_id)
    deepest = await app.runs.detail("ada", grandchild.run_id)
    assert "RUNWRIGHT_MAX_RUN_DEPTH" in deepest.nodes[0].detail["check"]["error"]
    assert await app.runs.prune("ada", 0) == 3


async def test_cancelling_a_run_cancels_its_children(app, server):
    server.queue("parent", Answer.hang())
    request = RunRequest(task="t", check="from sandbox_py import spawn\nawait spawn('child')")
    run_id = (await app.runs.create("ada", request)).run_id

    async def child_is_waiting():
        return len(server.requests) == 2

    async def child_was_aborted():
        return server.requests[1].aborted

    await eventually(child_is_waiting)
    await app.runs.cancel("ada", run_id)
    await eventually(child_was_aborted)
    assert [run.status for run in await app.runs.recent("ada", parent_id=run_id)] == ["canceled"]
