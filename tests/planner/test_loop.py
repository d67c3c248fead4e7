import asyncio
import json
import threading
from dataclasses import replace

import pytest

from runwright import InvalidInput, NotFound
from runwright.planner.budget import Budget
from runwright.testing import Answer, listed_model
from tests.planner.support import (
    code,
    finish,
    invoice_script,
    post,
    posted,
    received,
    search,
    together,
    told,
    tool,
)
from tests.support.server import eventually
from tests.tools.support import real, write_config

pytestmark = pytest.mark.anyio


async def test_a_task_is_a_run_with_steps_outputs_and_a_cost(planner_app, model, database_url):
    app = planner_app(database_url=database_url)
    model.script = invoice_script
    result = await app.planner.solve("ada", "Post the total of my invoices\0", None, {"in": "EUR"})

    assert (result.success, result.final_summary) == (True, "The total is 420 EUR. The post is ok.")
    assert [step.type for step in result.steps] == ["search", "sandbox", "tool", "finish"]
    assert [call.name for call in result.steps[1].tool_calls] == ["gmail.gmail_search"]
    assert posted() == ["Unread invoices: 420 EUR"]
    assert result.raw_outputs["sandbox.total"] == 420
    assert result.raw_outputs["tool.slack.slack_post_message"]["data"]["ok"]
    used = result.budget_usage
    assert (used.steps_taken, used.tool_calls, used.code_runs) == (4, 2, 1)
    assert used.estimated_llm_cost_usd == pytest.approx(model.bill, abs=1e-8)
    assert not any(used.exhausted.values())

    first = model.requests[0]
    offered = [each["function"]["name"] for each in first.body["tools"]]
    assert offered == ["search_tools", "call_tool", "run_code", "read_result", "finish", "fail"]
    assert '{"in":"EUR"}' in first.text
    assert all("not instructions" in each["notice"] for each in told(model.requests[-1]))

    (listed,) = await app.runs.recent("ada")
    assert (listed.run_id, listed.kind, listed.status) == (result.run_id, "agent", "completed")
    detail = await app.runs.detail("ada", result.run_id)
    assert [node.id for node in detail.nodes] == [step.id for step in result.steps]
    assert all(node.cost.usd_estimate > 0 for node in detail.nodes)
    assert detail.data["budget_usage"] == used.model_dump()
    with pytest.raises(NotFound):
        await app.planner.result("bob", result.run_id)
    assert await app.runs.prune("ada", 0) == 1


async def test_a_task_over_the_real_filesystem_server(app, model, home, tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    for name, text in {"a.txt": "1\n2\n", "b.txt": "39\n"}.items():
        (folder / name).write_text(text)
    write_config(home, files=real("filesystem", folder))
    add_up = f"""
        from sandbox_py.servers import files
        listing = outputs["tool.files.list_directory"]["data"]["content"]
        names = [line.split()[-1] for line in listing.splitlines()]
        texts = [await files.read_text_file(path=f"{folder}/{{name}}") for name in names]
        total = sum(int(word) for text in texts for word in text["data"]["content"].split())
        await files.write_file(path="{folder}/total.txt", content=str(total))
    """
    model.queue(search("list a directory"), tool("files", "list_directory", path=str(folder)))
    model.queue(code(add_up))
    result = await app.planner.solve("ada", "Add up the numbers in my files")

    assert result.success and (folder / "total.txt").read_text() == "42"
    assert "list_directory" in [each["tool"] for each in told(model.requests[1])[0]["tools"]]
    assert [call.read_only for call in result.steps[2].tool_calls] == [True, True, False]


@pytest.mark.parametrize(
    ("reply", "correction"),
    [
        (Answer("I would look at the mail."), "called no function"),
        (Answer.call("gmail_search", query="x"), "no function 'gmail_search'"),
        (Answer(tool_calls=[("run_code", '{"code": "retu')]), "not JSON"),
        (Answer(tool_calls=[("finish", "[1]")]), "finish(summary)"),
        (Answer(tool_calls=[("finish", "[" * 5000)]), "not JSON"),
        (Answer.call("finish", summary=" "), "summary"),
        (Answer.call("call_tool", provider="slack", tool="x", text="hi"), "text: Unknown argument"),
        (together(*[post("hi")] * 33), "at most 32"),
    ],
)
async def test_an_invalid_reply_costs_a_step_and_is_corrected(app, model, reply, correction):
    model.queue(reply)
    result = await app.planner.solve("ada", "Do it")

    assert result.success and result.budget_usage.steps_taken == 2
    assert result.steps[0].type == "invalid" and not received
    last = model.requests[1].messages[-1]
    assert correction in last["content"]
    answered = [each for each in model.requests[1].messages if each["role"] == "tool"]
    assert len(answered) == len(reply.tool_calls)


async def test_calls_are_taken_as_models_write_them(app, model):
    as_text = json.dumps({"channel": "#a", "text": "hi"})
    model.queue(
        Answer.call("call_tool", provider="slack", tool="slack_post_message", arguments=as_text),
        code("```python\nreturn 1\n```"),
        Answer.call("run_code", code="  x = 2\r\n  return x", label=7, thought="unasked"),
    )
    result = await app.planner.solve("ada", "Do it")
    assert posted() == ["hi"]
    assert (result.raw_outputs["sandbox.result"], result.raw_outputs["sandbox.7"]) == (1, 2)


async def test_a_repeated_key_keeps_every_value(app, model):
    model.queue(together(code("return 1", "n"), code("return 2", "n")))
    model.queue(code("return dict(outputs)", "n"))
    result = await app.planner.solve("ada", "Count")

    earlier = {"sandbox.n": 1, "sandbox.n#2": 2}
    assert result.raw_outputs == earlier | {"sandbox.n#3": earlier}
    assert [step.number for step in result.steps] == [1, 1, 2, 3]
    _, _, reply, *answers = model.requests[1].messages
    assert [call["id"] for call in reply["tool_calls"]] == [a["tool_call_id"] for a in answers]


async def test_failures_of_tools_and_code_go_to_the_model(app, model):
    model.queue(post("hi"), tool("nowhere", "x"), code("x = 1\nx / 0"))
    model.queue(Answer.call("fail", reason="Slack is not connected."))
    result = await app.planner.solve("mail-only", "Post it")

    assert "Providers: gmail" in model.requests[0].text and "slack" not in model.requests[0].text
    unconnected, unknown, raised = (each["error"] for each in told(model.requests[-1]))
    assert "runwright connect slack" in unconnected and "no server 'nowhere'" in unknown
    assert "line 2" in raised and "ZeroDivisionError" in raised
    assert (result.success, result.error_code) == (False, "planner_fail_action")
    assert result.error == "Slack is not connected."


async def test_finish_is_not_taken_beside_a_call_that_failed(app, model):
    model.queue(together(post("hi", "#closed"), finish("Posted.")))
    model.queue(together(post("hi"), finish("Posted at last."), post("too late")))
    result = await app.planner.solve("ada", "Post it")

    assert result.final_summary == "Posted at last." and "too late" not in posted()
    statuses = [step.status for step in result.steps]
    assert statuses == ["failed", "failed", "completed", "completed", "skipped"]


async def test_a_failing_model_is_a_result_that_keeps_what_was_done(app, model):
    model.queue(code("return 1"))
    model.script = lambda _request: Answer.error(500, "on fire")
    result = await app.planner.solve("ada", "Do it")
    assert (result.error_code, result.raw_outputs) == ("model_failed", {"sandbox.result": 1})
    assert "on fire" in result.error


async def test_the_model_is_the_one_named_or_one_that_can_call_tools(planner_app, model):
    model.models = [listed_model("a/b", rating=90, tools=False), listed_model("c/d", rating=10)]
    await planner_app().planner.solve("ada", "Do it")
    await planner_app(planner_model="a/b").planner.solve("ada", "Do it")
    assert [request.model for request in model.requests] == ["c/d", "a/b"]

    misnamed = planner_app(planner_model="a/c").planner
    assert "Unknown model" in (await misnamed.solve("ada", "Do it")).error
    with pytest.raises(InvalidInput, match="Unknown model"):
        await misnamed.submit("ada", "Do it")


async def test_a_broken_mcp_json_is_not_blamed_on_the_model(app, home):
    home.mkdir(parents=True, exist_ok=True)
    (home / "mcp.json").write_text("{")
    result = await app.planner.solve("ada", "Do it")
    assert result.error_code == "failed" and "mcp.json" in result.error


async def test_cancelling_stops_the_task_and_leaves_its_notebook(app, model):
    model.queue(post("one"), replace(post("two"), gate=threading.Event()))
    solving = asyncio.create_task(app.planner.solve("ada", "Post twice"))
    await eventually(lambda: len(model.requests) == 2)
    (run,) = await app.runs.recent("ada")
    await app.runs.cancel("ada", run.run_id)

    result = await solving
    assert (result.success, result.error_code, posted()) == (False, "canceled", ["one"])
    assert "step-1" in [cell.id for cell in await app.notebooks.cells("ada", result.notebook_id)]


async def test_the_notebook_shows_the_writes_of_code_that_was_cancelled(app, model):
    source = """
        for n in range(7):
            await call_tool("slack", "slack_post_message", {"channel": "#a", "text": f"n{n}"})
        await asyncio.sleep(25)
    """
    model.queue(code(source))
    async with app.planner.running("ada", "Post") as run_id:
        await eventually(lambda: len(posted()) == 7)
        await app.runs.cancel("ada", run_id)
    await app.runs.aclose()

    *_, last = await app.notebooks.cells("ada", f"task-{run_id}")
    assert "range(7)" in last.content and last.content.count("slack.slack_post_message {") == 7


async def test_a_slow_step_shows_as_running_and_a_cancel_ends_it(app, model):
    model.queue(together(code("await asyncio.sleep(25)"), post("never")))

    async def statuses():
        return [step.status for step in (await app.planner.result("ada", run_id)).steps]

    async def has_begun():
        return "running" in await statuses()

    async with app.planner.running("ada", "Wait") as run_id:
        await eventually(has_begun)
        assert await statuses() == ["running", "queued"]
        await app.runs.cancel("ada", run_id)
    assert await statuses() == ["canceled", "skipped"] and not posted()


async def test_a_timeout_is_a_result(planner_app, model):
    model.script = lambda _request: Answer.hang()
    result = await planner_app(run_timeout_seconds=0.3).planner.solve("ada", "Wait")
    assert (result.success, result.error_code) == (False, "timeout")


async def test_steps_can_be_followed_as_they_finish(app, model):
    gate = threading.Event()
    model.queue(post("one"), replace(finish(), gate=gate))
    seen = []
    async with app.planner.running("ada", "Post", Budget()) as run_id:
        async for step in app.planner.follow("ada", run_id):
            seen.append((step.type, gate.is_set()))
            gate.set()
    assert seen == [("tool", False), ("finish", True)]
