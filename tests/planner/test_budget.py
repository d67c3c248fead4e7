import re

import pytest

from runwright.planner.budget import Budget
from runwright.testing import Answer
from tests.planner.support import code, finish, post, posted, search, together, told

pytestmark = pytest.mark.anyio


def assert_stopped_by(limit, result):
    assert (result.success, result.error_code) == (False, "budget_exceeded")
    assert limit in result.error
    assert [name for name, used_up in result.budget_usage.exhausted.items() if used_up] == [limit]


@pytest.mark.parametrize("steps", [0, 3])
async def test_steps(app, model, steps):
    model.script = lambda _request: search("mail")
    result = await app.planner.solve("ada", "Search on", Budget(max_steps=steps))
    assert_stopped_by("max_steps", result)
    assert len(model.requests) == result.budget_usage.steps_taken == steps


async def test_direct_tool_calls(app, model):
    model.queue(post("1"), together(post("2"), post("3"), finish()))
    result = await app.planner.solve("ada", "Post", Budget(max_tool_calls=2))
    assert_stopped_by("max_tool_calls", result)
    assert posted() == ["1", "2"] and len(result.raw_outputs) == 2


async def test_calls_that_code_makes_at_once(app, model):
    flood = """
        from sandbox_py.servers import slack
        posts = [slack.slack_post_message("#a", str(n)) for n in range(40)]
        return sum(result["successful"] for result in await asyncio.gather(*posts))
    """
    model.queue(post("first"), code(flood, "sent"))
    result = await app.planner.solve("ada", "Post", Budget(max_tool_calls=7))
    assert_stopped_by("max_tool_calls", result)
    assert len(posted()) == result.budget_usage.tool_calls == 7
    assert result.raw_outputs["sandbox.sent"] == 6


async def test_code_runs(app, model):
    posting = "await call_tool('slack', 'slack_post_message', {'channel': '#a', 'text': 'hi'})"
    model.queue(code("1 / 0"), code("return 1"), code(posting))
    result = await app.planner.solve("ada", "Compute", Budget(max_code_runs=2))
    assert_stopped_by("max_code_runs", result)
    assert result.budget_usage.code_runs == 2 and not posted()


async def test_a_budget_can_be_used_up_exactly(app, model):
    model.queue(post("1"), code("return 1"))
    result = await app.planner.solve("ada", "Post", Budget(3, 1, 1))
    assert result.success and sum(result.budget_usage.exhausted.values()) == 3


async def test_at_a_limit_the_model_gets_one_reply_for_a_report_and_runs_nothing(app, model):
    report = Answer("Not finished: 2 is left.", post("3").tool_calls)
    model.queue(together(post("1"), post("2"), post("never")), report)
    result = await app.planner.solve("ada", "Post", Budget(max_tool_calls=1))

    assert_stopped_by("max_tool_calls", result)
    assert posted() == ["1"] and "budget is used up" in told(model.requests[1])[-1]["last_reply"]
    assert result.report.startswith("Not finished: 2 is left.")
    assert "1 × slack.slack_post_message" in result.report
    assert result.final_summary == f"{result.error}\n\n{result.report}"
    assert (await app.runs.result("ada", result.run_id)).merged_output == result.report
    assert [step.status for step in result.steps] == ["completed", "failed", "skipped", "completed"]


async def test_the_last_step_is_announced_and_may_be_a_report(app, model):
    model.queue(code("return 7"), code("return 8"), Answer("Not finished: I found 7 and 8."))
    result = await app.planner.solve("ada", "Count", Budget(max_steps=3))
    assert_stopped_by("max_steps", result)
    assert ["last_reply" in told(each)[-1] for each in model.requests[1:]] == [False, True]
    assert result.report.startswith("Not finished: I found 7 and 8.")


async def test_with_no_report_from_the_model_the_facts_are_reported(app, model):
    model.queue(code("return 7", "count"), post("hi"))
    result = await app.planner.solve("ada", "Count", Budget(max_steps=2))
    for fact in ("Run code: count", "1 × slack.slack_post_message", "sandbox.count"):
        assert fact in result.report


async def test_the_money_that_is_left_pays_for_a_report(app, model):
    def script(request):
        if request.body.get("tools"):
            return code("return 'The total is 420. ' + 'x' * 3000")
        return f"Not finished: {re.search('The total is [0-9]+', request.text)[0]}."

    model.script = script
    result = await app.planner.solve("ada", "Add", Budget(100, 0, 100, 0.02))
    assert (result.error_code, result.budget_usage.exhausted["max_llm_cost_usd"]) == (
        "budget_exceeded",
        True,
    )
    assert result.report.startswith("Not finished: The total is 420.") and model.bill <= 0.02


@pytest.mark.parametrize("usd", [0, 0.1])
async def test_money(app, model, usd):
    model.script = lambda _request: Answer("Hmm. " * 1000, search("mail").tool_calls)
    result = await app.planner.solve("ada", "Think", Budget(100, max_llm_cost_usd=usd))
    assert_stopped_by("max_llm_cost_usd", result)
    assert usd / 2 <= model.bill <= usd


async def test_spawned_runs_spend_from_the_tasks_budget(app, model):
    model.queue(code("return await spawn('Say hi')"), "Hi.")
    result = await app.planner.solve("ada", "Ask another model")
    assert result.raw_outputs["sandbox.result"] == "Hi."
    assert result.budget_usage.estimated_llm_cost_usd == pytest.approx(model.bill, abs=1e-8)


async def test_the_operators_ceiling_lowers_the_budget(planner_app):
    result = await planner_app(max_usd_per_run=0.2).planner.solve("ada", "Do it")
    assert result.success and result.budget_usage.max_llm_cost_usd == 0.2


@pytest.mark.parametrize(
    "bad",
    [{"max_steps": -1}, {"max_code_runs": 1.5}, {"max_tool_calls": "3"}]
    + [{"max_llm_cost_usd": usd} for usd in (-0.01, float("nan"), None)],
)
def test_a_bad_budget_is_a_value_error(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Budget(**bad)
