import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from runwright import Runwright
from runwright.planner.budget import Budget
from runwright.testing import Answer
from tests.planner.support import FACTORY, code, invoice_script
from tests.planner.test_saving import TOOL, block, solved
from tests.support.server import eventually, run_cli, serve

ROOT = Path(__file__).parents[2]


@pytest.fixture
def do(home, model):
    settings = {"fake_client_factory": FACTORY, "tool_search": "keyword", **model.settings}
    return lambda *words, **more: run_cli(home, "do", *words, cwd=ROOT, **settings, **more)


def test_do_shows_steps_on_stderr_and_the_summary_on_stdout(do, model):
    model.script = invoice_script
    done = do("Post the total")
    assert (done.returncode, done.stdout) == (0, "The total is 420 EUR. The post is ok.\n")
    for line in ("[2] Run code: total", "gmail.gmail_search: ok", "-> 420", "Steps 4/10"):
        assert line in done.stderr


def test_do_shows_the_cause_of_a_failed_step(do, model):
    model.queue(code("import tiny"), Answer.call("fail", reason="No package."))
    assert "failed: ModuleNotFoundError: No module named 'tiny'" in do("Import it").stderr


def test_do_takes_a_task_from_stdin_and_keeps_terminal_codes_out(do, model):
    model.queue(code("return '\x1b[31m'", "\x1b[31m"), Answer.call("fail", reason="No \x1b[31mred"))
    shown = do("-", input="\ufeffSay red\r\n").stderr
    assert "[31mred" in shown and "\x1b" not in shown
    assert model.requests[0].messages[1]["content"].startswith("Say red")


def test_do_exits_with_1_for_a_failed_task_and_2_for_bad_input(do, model):
    model.script = invoice_script
    stopped = do("Post the total", "--max-steps", "1", "--json")
    assert (stopped.returncode, json.loads(stopped.stdout)["error_code"]) == (1, "budget_exceeded")
    refused = do("Post the total", "--max-steps", "-1")
    assert refused.returncode == 2 and "max_steps must be" in refused.stderr


def test_do_asks_and_is_continued(do, model):
    model.queue(Answer.call("ask_user", question="Which account?"), Answer.no_choices())
    asked = do("Close the account", "--ask")
    assert (asked.returncode, asked.stdout) == (1, "") and "Which account?" in asked.stderr
    run_id = re.search(r"To answer: runwright do --continue (\w+)", asked.stderr)[1]

    done = do("--continue", run_id, "The old one", retry_delay=0)
    assert (done.returncode, done.stdout) == (0, "Done.\n")
    assert re.search(r"cost \$[\d.]+ of \$0.50, and up to \$[\d.]+ unconfirmed", done.stderr)


def test_do_gives_its_result_though_saving_fails_and_can_save_later(do, model):
    model.script = lambda request: invoice_script(request) if "tools" in request.body else "No."
    failed = do("Post the total", "--save", "total", "--json")
    result = json.loads(failed.stdout)
    assert (failed.returncode, result["success"]) == (1, True) and "syntax" in result["save_error"]

    model.queue(block(TOOL))
    saved = do(*re.search("To try again: runwright do (.*)", failed.stderr)[1].split())
    assert saved.returncode == 0 and "Saved version 1: saved.total(channel" in saved.stderr


@pytest.mark.anyio
async def test_tool_save_takes_a_task(app, home, model):
    run_id = await solved(app, model)
    model.queue(block(TOOL))
    settings = {"fake_client_factory": FACTORY, **model.settings}
    async with serve(home, cwd=ROOT, user="ada", **settings) as session:
        saved = await session.call("tool_save", name="total", run_id=run_id)
    assert (saved["version"], saved["example_result"]) == (1, 420)


@pytest.mark.anyio
async def test_agent_run_asks_and_is_continued(home, model):
    model.queue(Answer.call("ask_user", question="Which account?"))
    async with serve(home, **model.settings) as session:

        async def result_of(**arguments):
            run_id = (await session.call("agent_run", **arguments))["run_id"]

            async def ended():
                result = await session.call("smartspawn_run_result", run_id=run_id)
                return result["status"] not in ("queued", "running") and result

            return await eventually(ended)

        asked = await result_of(task="Close the account")
        assert (asked["error_code"], asked["error"]) == ("needs_input", "Which account?")
        done = await result_of(task="The old one", continue_run_id=asked["run_id"])
    assert done["status"] == "completed" and "ask_user" in str(model.requests[0].body["tools"])
    assert model.requests[1].messages[-1]["content"] == "The old one"


@pytest.mark.anyio
async def test_agent_run_refuses_what_could_not_start(home):
    async with serve(home) as session:
        assert "OPENROUTER_API_KEY" in await session.refused("agent_run", task="Go")
        assert "empty" in await session.refused("agent_run", task=" ")
        for budget in ({"max_steps": -1}, {"steps": 1}):
            assert "steps" in await session.refused("agent_run", task="Go", budget=budget)


def test_the_python_api_queues_and_follows_a_task(home, model):
    with Runwright(home=home, **model.settings) as client:
        run_id = client.planner.submit("Go", budget=Budget(max_steps=1)).run_id
        assert [step.type for step in client.planner.follow(run_id)] == ["finish"]
        assert client.planner.result(run_id).success
        assert client.planner.spent().usd_estimate == pytest.approx(model.bill, abs=1e-8)


def test_the_demo_runs_offline():
    demo = [sys.executable, ROOT / "examples" / "planner_demo.py"]
    done = subprocess.run(demo, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert (
        "model is scripted" in done.stdout and "#finance: Unread invoices: 420 EUR" in done.stdout
    )


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_saved_task_fires_with_no_model_and_posts_once_after_a_restart():
    story = [sys.executable, ROOT / "examples" / "invoice_story.py"]
    done = subprocess.run(story, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "killed while its post waits. Posts so far: 1\n" in done.stdout
    assert done.stdout.partition("Slack has:\n")[2].splitlines() == [
        "#finance: Unread invoices: 420 EUR",
        "#finance: Unread invoices: 500 EUR",
        "Model calls: 5 to solve and save, 0 since",
    ]
