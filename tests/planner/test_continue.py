"""A task can ask, and any ended task can be continued."""

import threading
from dataclasses import replace

import pytest

from runwright import Conflict, NotFound
from runwright.planner.budget import Budget
from runwright.testing import Answer
from tests.planner.support import code, finish, post, posted, together, told, tool
from tests.planner.test_notebook import run_again
from tests.saved.test_small_home import until_count
from tests.support.server import eventually
from tests.tools.support import journaled, puppet, write_config

pytestmark = pytest.mark.anyio

POST = "await call_tool('slack', 'slack_post_message', {'channel': '#a', 'text': 'hi'})"


async def test_ask_user_is_offered_only_to_a_caller_that_can_answer(app, model):
    await app.planner.solve("ada", "Go")
    await app.planner.solve("ada", "Go", can_ask=True)
    assert ["ask_user" in str(each.body["tools"]) for each in model.requests] == [False, True]


async def test_an_answer_continues_with_the_steps_the_outputs_and_a_new_budget(
    planner_app, model, database_url
):
    app = planner_app(database_url=database_url)
    question = Answer.call("ask_user", question="Which account?")
    model.queue(code("return 20", "n"), together(question, post("too early")))
    asked = await app.planner.solve("ada", "Add", Budget(max_steps=2), {"in": "EUR"}, can_ask=True)
    assert (asked.error_code, asked.error) == ("needs_input", "Which account?")

    model.queue(code("return outputs['sandbox.n'] + 1", "n"), finish("21."))
    second = await app.planner.solve("ada", "The old one", continue_run_id=asked.run_id)
    model.queue(code("return outputs['sandbox.n#2'] * 2", "n"))
    third = await app.planner.solve("ada", "Double it", continue_run_id=second.run_id)

    assert third.raw_outputs == {"sandbox.n": 20, "sandbox.n#2": 21, "sandbox.n#3": 42}
    assert (third.budget_usage.steps_taken, third.budget_usage.code_runs, posted()) == (2, 1, [])
    said = [each["content"] for each in model.requests[-1].messages[1:] if each["role"] != "tool"]
    assert [text for text in said if text] == [
        'Add\n\nContext: {"in":"EUR"}',
        "Which account?",
        "The old one",
        "21.",
        "Double it",
    ]
    assert (await run_again(app, third.notebook_id))["step-1"].value == "42"


async def test_the_journal_goes_on_after_a_cancel(app, model, home, tmp_path):
    write_config(home, shop=puppet(journal=(log := tmp_path / "log")))
    model.queue(code(f"{POST}\nawait call_tool('shop', 'sleep', {{'seconds': 60}})"))
    async with app.planner.running("ada", "Order") as run_id:
        await eventually(lambda: journaled(log, "tools/call"))
        await app.runs.cancel("ada", run_id)

    model.queue(code(POST), tool("shop", "sleep", seconds=60))
    result = await app.planner.solve("ada", "Go on", continue_run_id=run_id)
    stopped, _, held_back = told(model.requests[-1])
    assert [call["outcome"] for call in stopped["calls"]] == ["unknown", "ok"]
    assert result.success and held_back["outcome"] == "unknown"
    assert posted() == ["hi"] and len(journaled(log, "tools/call")) == 1


async def test_a_write_of_a_finished_task_can_be_asked_for_again(app, model):
    model.queue(post("hi"), finish(), post("hi"))
    first = await app.planner.solve("ada", "Say hi")
    await app.planner.solve("ada", "Once more", continue_run_id=first.run_id)
    assert posted() == ["hi", "hi"]


async def test_only_an_ended_task_of_ones_own_can_be_continued(app, model):
    gate = threading.Event()
    model.queue(replace(finish(), gate=gate))
    async with app.planner.running("ada", "Wait") as run_id:
        with pytest.raises(Conflict, match="cancel it"):
            await app.planner.solve("ada", "Go on", continue_run_id=run_id)
        gate.set()
        await app.runs.wait("ada", run_id)
    for user, earlier in (("bob", run_id), ("ada", "nonsense"), ("ada", "")):
        with pytest.raises(NotFound, match="No planner task"):
            await app.planner.solve(user, "Go on", continue_run_id=earlier)


async def test_a_continuation_does_not_start_without_the_journal_that_it_needs(planner_app, model):
    app = planner_app()
    first = await app.planner.solve("ada", "Go")
    queueing = planner_app(serve_runs=False).planner
    run_id = (await queueing.submit("ada", "Go on", continue_run_id=first.run_id)).run_id
    assert await app.runs.prune("ada", 0) == 1
    assert await app.runs.wait("ada", run_id) == "failed" and len(model.requests) == 1
    assert "pruned" in (await app.planner.result("ada", run_id)).error


async def test_a_task_whose_calls_have_expired_is_not_continued(clock, planner_app, model):
    app = planner_app(user="ada")
    model.queue(post("hi"), finish())
    first = await app.planner.solve("ada", "Say hi")
    clock.advance(days=91)
    await until_count(app, "tool_calls", 0)
    with pytest.raises(NotFound, match="--tool-record-days"):
        await app.planner.solve("ada", "Go on", continue_run_id=first.run_id)
