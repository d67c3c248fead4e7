"""Nothing is sent twice."""

import os
import signal

import psutil
import pytest

from runwright.testing import Answer
from runwright.testing.composio import ComposioStandIn
from tests.planner.support import INVOICES, code, invoice_script, post, posted, received, told, tool
from tests.support.server import eventually, serve
from tests.tools.support import journaled, puppet, write_config

pytestmark = pytest.mark.anyio

POST = "await call_tool('slack', 'slack_post_message', {'channel': '#a', 'text': 'hi'})"
SLEEP = "(await call_tool('shop', 'sleep', {'seconds': 60}))['outcome']"


@pytest.fixture
def calls(home, tmp_path):
    """Sets up the server `shop`, and gives the names of the tools that it was sent."""
    reading = {"name": "die", "annotations": {"readOnlyHint": True}}
    log = tmp_path / "log"
    write_config(home, shop=puppet(journal=log), archive=puppet(journal=log, tools=[reading]))
    return lambda: [event["params"]["name"] for event in journaled(log, "tools/call")]


async def test_the_invoice_task_posts_once_though_the_server_is_killed_after_the_post(home, model):
    model.script = invoice_script
    with ComposioStandIn() as composio:
        composio.inbox += [*INVOICES, {"subject": "Invoice 3", "messageText": "Due: 5 EUR"}]
        for provider in ("gmail", "slack"):
            composio.connect("ada", provider)
        settings = {"user": "ada", "tool_search": "keyword", **model.settings, **composio.settings}
        task = "find my unread invoices and post their total to #finance"

        async def result_of(session, run_id):
            async def ended():
                result = await session.call("smartspawn_run_result", run_id=run_id)
                return result["status"] not in ("queued", "running") and result

            return await eventually(ended)

        async with serve(home, **settings) as first:
            server = max(psutil.Process().children(), key=psutil.Process.create_time)
            whole = await result_of(first, (await first.call("agent_run", task=task))["run_id"])
            assert whole["merged_output"] == "The total is 420 EUR. The post is ok."
            assert composio.posts == [{"channel": "#finance", "text": "Unread invoices: 420 EUR"}]

            composio.posts.clear()
            model.requests.clear()
            composio.after_execute = lambda _: (
                composio.posts and os.kill(server.pid, signal.SIGKILL)
            )
            run_id = (await first.call("agent_run", task=task))["run_id"]
            await eventually(lambda: composio.posts)

        composio.after_execute = lambda _: None
        async with serve(home, **settings) as second:
            resumed = await result_of(second, run_id)
            total = await second.call("smartspawn_artifact_get", run_id=run_id, node_id="step-2")

    assert resumed["merged_output"] == "The total is 420 EUR. The post is unknown."
    assert len(composio.posts) == 1
    # Search, code and post were not asked for again. Then the model tried the post once more.
    assert [len(told(request)) for request in model.requests] == [0, 1, 2, 3, 4]
    assert total["content"] == '{"output":420}'


async def test_a_call_with_an_unknown_outcome_is_held_back_unless_it_only_reads(app, model, calls):
    retry = "return [(await call_tool('shop', 'die'))['outcome'] for _ in range(2)]"
    model.queue(tool("shop", "die"), code(retry), tool("archive", "die"), tool("archive", "die"))
    result = await app.planner.solve("ada", "Order")

    assert told(model.requests[1])[0]["outcome"] == "unknown"
    assert result.raw_outputs["sandbox.result"] == ["unknown", "unknown"]
    assert [[call.repeats for call in step.tool_calls] for step in result.steps[:4]] == [
        [None],
        [1, 1],
        [None],
        [None],
    ]
    assert len(calls()) == 3


async def test_mended_code_does_not_send_again_what_its_failed_run_sent(app, model):
    model.queue(code(f"{POST}\nretrun"), code(f"{POST}\nretrn"), code(f"return {POST}"))
    result = await app.planner.solve("ada", "Post")

    assert posted() == ["hi"] and result.raw_outputs["sandbox.result"]["successful"]
    first, _, last = (each["calls"][0] for each in told(model.requests[-1]))
    assert first["outcome"] == "ok" and "Not sent again" in last["note"]


async def test_a_write_that_is_meant_anew_is_sent_though_failed_code_made_it(app, model):
    model.queue(code(f"{POST}\n1 / 0"), post("bye", "#a"), post("hi", "#a"))
    result = await app.planner.solve("ada", "Say hi, bye and hi")
    assert posted() == ["hi", "bye", "hi"]
    assert [step.tool_calls[0].repeats for step in result.steps[:3]] == [None] * 3


async def test_another_spelling_of_a_mail_is_the_same_mail(app, model):
    def send(name, **arguments):
        arguments |= {"subject": "Hi", "body": "Text"}
        return code(f"await call_tool('gmail', {name!r}, {arguments})\n1 / 0")

    model.queue(
        send("gmail_send_email", to="a@x.test"),
        send("gmail_send_email", to=["a@x.test"], cc="", is_html=False),
        send("GMAIL_SEND_EMAIL", recipient_email="a@x.test"),
        send("gmail_send_email", to="b@x.test"),
    )
    await app.planner.solve("ada", "Write")
    assert [mail["recipient_email"] for _, _, mail in received] == ["a@x.test", "b@x.test"]


async def test_a_call_that_is_meant_twice_is_sent_twice(app, model):
    model.queue(code(f"{POST}\n{POST}"), post("hi", "#a"))
    await app.planner.solve("ada", "Post three times")
    assert posted() == ["hi"] * 3


async def test_code_that_a_restart_cut_short_is_reported_and_not_run_again(
    planner_app, model, calls, database_url
):
    stamped = "import time\nawait call_tool('shop', 'echo', {'at': time.time()})"
    model.queue(code("return 7", "kept"), code(f"{stamped}\n{POST}\n{SLEEP}"))
    model.queue(code(f"{POST}\n{SLEEP}\nreturn outputs['sandbox.kept']"))
    first = planner_app(database_url=database_url)
    run_id = (await first.planner.submit("ada", "Order")).run_id
    await eventually(lambda: "sleep" in calls())
    await first.runs.aclose()

    second = planner_app(database_url=database_url)
    await second.runs.wait("ada", run_id)
    result = await second.planner.result("ada", run_id)
    assert result.success and result.raw_outputs == {"sandbox.kept": 7, "sandbox.result": 7}
    assert (calls(), posted()) == (["echo", "sleep"], ["hi"])
    report = told(model.requests[2])[1]
    assert "restarted" in report["error"]
    assert [call["outcome"] for call in report["calls"]] == ["unknown", "ok", "ok"]
    assert (result.budget_usage.code_runs, result.budget_usage.tool_calls) == (3, 5)
    ids = [cell.id for cell in await second.notebooks.cells("ada", result.notebook_id)]
    assert ids == [
        "task",
        "setup",
        "step-1-note",
        "step-1",
        "step-2",
        "step-3-note",
        "step-3",
        "result",
    ]


@pytest.mark.parametrize("other", ["tools", "provider"])
async def test_a_task_waits_for_a_process_with_its_rights_and_says_so(
    planner_app, model, home, tmp_path, other
):
    write_config(home, files=puppet(tools=["mine"]))
    write_config(tmp_path / "other", files=puppet(tools=["theirs"]))
    policy = {"deny_tools": "gmail_send_email"}
    run_id = (await planner_app(serve_runs=False, **policy).planner.submit("ada", "Go")).run_id

    differences = {
        "tools": {"mcp_config": tmp_path / "other" / "mcp.json"},
        "provider": {"openrouter_base_url": model.settings["openrouter_base_url"] + "/other"},
    }
    unfit = planner_app(**policy | differences[other])
    assert await unfit.runs.wait("ada", run_id, 0.3) == "queued" and not model.requests

    async def reason():
        return (await unfit.runs.status("ada", run_id)).waiting_for

    assert "--deny-tools gmail_send_email" in await eventually(reason)
    assert await planner_app(**policy).runs.wait("ada", run_id) == "completed"


async def test_a_task_gains_no_rights_from_the_process_that_serves_it(planner_app, model, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.txt").write_text("private")
    model.queue(post("hi"), code(f"return open('{data}/a.txt').read()"))
    front = planner_app(serve_runs=False, deny_tools="slack_post_message")
    run_id = (await front.planner.submit("ada", "Go")).run_id

    assert await planner_app(mount=str(data)).runs.wait("ada", run_id) == "completed"
    assert [result["successful"] for result in told(model.requests[-1])] == [False, False]
    assert not posted() and str(data) not in model.requests[0].messages[0]["content"]


async def test_a_task_that_lost_its_process_is_not_adopted_by_one_with_other_tools(
    planner_app, model, tmp_path
):
    model.queue(Answer.hang(), post("from the wrong process"))
    plain = {"fake_client_factory": None}
    first = planner_app(**plain)
    run_id = (await first.planner.submit("ada", "Go")).run_id
    await eventually(lambda: model.requests)
    await first.runs.aclose()

    (tmp_path / "data").mkdir()
    wider = planner_app(mount=str(tmp_path / "data"))
    assert await wider.runs.wait("ada", run_id, 0.5) == "queued" and len(model.requests) == 1
    assert await planner_app(**plain).runs.wait("ada", run_id) == "completed" and not posted()


async def test_a_queued_task_runs_after_an_entry_of_mcp_json_is_edited(planner_app, home):
    write_config(home, files=puppet(tools=["before"]))
    run_id = (await planner_app(serve_runs=False).planner.submit("ada", "Go")).run_id
    write_config(home, files=puppet(tools=["after"]))
    assert await planner_app().runs.wait("ada", run_id) == "completed"
