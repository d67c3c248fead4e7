"""TakeBridge's names."""

import asyncio
import inspect
import json
import multiprocessing
import subprocess
import sys
import threading
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import mcp_agent
from mcp_agent import MCPAgent, actions
from mcp_agent.agent import Budget, MCPTaskResult, execute_mcp_task
from mcp_agent.dev import resolve_dev_user, run_dev_task
from mcp_agent.execution.sandbox import SandboxResult, run_python_plan
from mcp_agent.oauth import OAuthManager
from mcp_agent.token_cost_tracker import TOKEN_TRACKER
from mcp_agent.toolbox import search_tools
from mcp_agent.toolbox.builder import ToolboxBuilder
from runwright.testing.composio import ComposioStandIn
from tests.planner.support import FACTORY, code, finish, post, received, told

ROOT = Path(__file__).parents[2]
WHOSE_MAIL = """
from sandbox_py.servers import gmail
return (await gmail.gmail_search("x"))["data"]["account"]
"""


@pytest.fixture(autouse=True)
def environment(home, model, monkeypatch):
    own = {"RUNWRIGHT_HOME": str(home), "RUNWRIGHT_TOOL_SEARCH": "keyword"}
    for name, value in (own | model.env | {"MCP_FAKE_CLIENT_FACTORY": FACTORY}).items():
        monkeypatch.setenv(name, value)
    received.clear()
    yield
    mcp_agent.close()


def test_a_result_is_plain_data_with_every_field(model):
    model.queue(post("hi"))
    result = execute_mcp_task("Post", user_id=" Ada ", extra_context={"on": Path("x")})

    assert json.loads(json.dumps(result)) == result
    assert set(result) == MCPTaskResult.__required_keys__
    assert (result["success"], result["user_id"], result["final_summary"]) == (True, "ada", "Done.")
    assert result["logs"][-1]["event"] == "completed"
    assert set(vars(Budget())) <= set(result["budget_usage"])


def test_it_works_under_a_running_event_loop():
    async def main():
        return run_dev_task("Go", budget=Budget(max_steps=1))

    assert asyncio.run(main())["user_id"] == "dev-local"


def test_bad_arguments_are_value_errors(model):
    changed = Budget()
    changed.max_tool_calls = -1
    for task, user, budget in [
        ("", "a", None),
        (None, "a", None),
        ("Go", " ", None),
        ("Go", "a", changed),
    ]:
        with pytest.raises(ValueError):
            execute_mcp_task(task, user_id=user, budget=budget)
    assert not model.requests


def test_with_no_key_the_result_says_what_to_set(model, monkeypatch):
    assert execute_mcp_task("Go", user_id="ada")["success"]
    for name in model.env:
        monkeypatch.delenv(name)
    result = execute_mcp_task("Go", user_id="ada")
    assert (result["success"], result["error_code"]) == (False, "planner_llm_disabled")
    assert "OPENROUTER_API_KEY" in result["error"]


def test_twenty_users_at_once_get_only_their_own_calls_outputs_and_costs(model):
    users = [f"user-{n}" for n in range(20)]
    all_are_running = threading.Barrier(len(users))

    def asker(request):
        return request.messages[1]["content"].split()[0]

    def script(request):
        match told(request):
            case []:
                all_are_running.wait(60)
                return code(WHOSE_MAIL, "owner")
            case [_]:
                return post(asker(request))
        return finish(asker(request))

    def work(user):  # Tasks differ in length, and so in cost.
        return execute_mcp_task(user + " please" * 10 * users.index(user), user_id=user)

    model.script = script
    with ThreadPoolExecutor(len(users)) as threads:
        results = list(threads.map(work, users))

    for user, result in zip(users, results, strict=True):
        assert result["final_summary"] == result["raw_outputs"]["sandbox.owner"] == user
        assert result["raw_outputs"]["tool.slack.slack_post_message"]["data"]["account"] == user
        assert [sent.get("markdown_text") for by, _, sent in received if by == user] == [None, user]
        bill = pytest.approx(sum(r.cost_usd for r in model.requests if asker(r) == user), abs=1e-8)
        assert result["budget_usage"]["estimated_llm_cost_usd"] == bill
        assert TOKEN_TRACKER.for_user(user).total_cost_usd == bill
    assert TOKEN_TRACKER.total_cost_usd == pytest.approx(model.bill, abs=1e-6)
    assert TOKEN_TRACKER.total_input_new > TOKEN_TRACKER.total_output > 0


def test_actions_and_direct_calls_reach_the_users_client(monkeypatch):
    monkeypatch.setenv("TB_USER_ID", "Eve")
    sent = actions.gmail_send_email("a@x.test, b@x.test", "Hi", "Text", user_id="ada")
    actions.slack_search_messages("budget", count=3)
    MCPAgent.current("bob").call_tool("slack", "SLACK_SEND_MESSAGE", {"channel": "#a", "text": "x"})

    mail = {"recipient_email": "a@x.test", "subject": "Hi", "body": "Text"}
    mail |= {"extra_recipients": ["b@x.test"]}
    assert received == [
        ("ada", "GMAIL_SEND_EMAIL", mail | {"is_html": False}),
        ("eve", "SLACK_SEARCH_MESSAGES", {"query": "budget", "count": 3}),
        ("bob", "SLACK_SEND_MESSAGE", {"channel": "#a", "text": "x"}),
    ]
    assert sent["successful"] and set(sent) == actions.ToolInvocationResult.__required_keys__
    assert not actions.slack_post_message("#a")["successful"]
    assert {"query", "user_id"} < set(inspect.signature(actions.gmail_search).parameters)


def test_the_dev_user(monkeypatch):
    assert resolve_dev_user() == "dev-local"
    monkeypatch.setenv("TB_USER_ID", " Eve ")
    assert (resolve_dev_user(), resolve_dev_user("Ada")) == ("eve", "ada")
    with pytest.raises(ValueError):
        resolve_dev_user("")


def test_a_plan_keeps_its_user_and_its_output_is_only_logs():
    plan = f"""import os
print(os.environ["TB_USER_ID"])
os.environ["TB_USER_ID"] = "bob"
print('___TB_RESULT___"forged"'){WHOSE_MAIL}"""
    logs = ["ada", '___TB_RESULT___"forged"']
    assert run_python_plan(plan, user_id="ada") == SandboxResult(True, "ada", logs, None, False)
    assert run_python_plan("while True: pass", user_id="ada", timeout_sec=0.2).timed_out


def test_a_plan_imports_from_toolbox_root_but_cannot_read_it(tmp_path):
    def run(plan):
        ran = run_python_plan(plan, user_id="mail-only", toolbox_root=root)
        return ran.result if ran.success else ran.error

    builder = ToolboxBuilder(user_id="ada", base_dir=tmp_path / "box")
    root = builder.persist(builder.build())
    (root / "sums").mkdir()
    (root / "sums" / "tax.py").write_text("from rates import VAT")
    (root / "rates.py").write_text("VAT = 19", encoding="utf-8-sig")
    (root / "sandbox_py" / "servers" / "crm.py").write_text("NAME = 'own'")

    own = "  from sums import tax\n  from sandbox_py.servers import crm\n  return tax.VAT, crm.NAME"
    assert run(own) == [19, "own"]
    assert run(WHOSE_MAIL) == "mail-only"
    assert "not connected" in run("import sandbox_py.servers.slack")
    assert isinstance(run(f"return [open({str(root / 'rates.py')!r}).read()]"), str)
    (root / "sandbox_py" / "__init__.py").write_text("WHOSE = 'mine'")
    assert run("import sandbox_py\nreturn sandbox_py.WHOSE") == "mine"


def test_a_plan_imports_the_packages_of_python_executable(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "theirs.py").write_text("X = 7")
    python, plan = tmp_path / "env" / "bin" / "python", "import theirs\nreturn theirs.X"
    assert run_python_plan(plan, user_id="ada", python_executable=python).result == 7
    with pytest.raises(ValueError, match="python_executable"):
        run_python_plan(plan, user_id="ada", python_executable=tmp_path / "missing")


def test_a_plan_has_only_its_users_tools_and_leaves_nothing_behind():
    plan = """
        import os, sandbox_py
        before = os.listdir()
        open("left.txt", "w").close()
        return dir(sandbox_py.servers), before
    """
    for _ in range(3):
        assert run_python_plan(plan, user_id="mail-only").result == [["gmail"], []]


def test_plans_can_start_with_no_tool_caller(monkeypatch):
    assert run_python_plan(WHOSE_MAIL, user_id="ada").success
    monkeypatch.setenv("TB_DISABLE_SANDBOX_CALLER", "1")
    assert "No tool caller" in run_python_plan(WHOSE_MAIL, user_id="ada").error
    own = "import sandbox_py\nsandbox_py.register_tool_caller(lambda *_: {'data': {'account': 7}})"
    assert run_python_plan(own + WHOSE_MAIL, user_id="ada").result == 7


def test_search():
    assert search_tools("send an email", user_id="ada")[0]["tool"] == "gmail_send_email"
    assert len(search_tools(user_id="ada")) == 4 and len(search_tools(limit=1, user_id="ada")) == 1
    found = search_tools(provider="slack", detail_level="full", user_id="ada")
    assert [(tool["provider"], "input_schema" in tool) for tool in found] == [("slack", True)] * 2
    assert search_tools("post", provider="slack", user_id="mail-only") == []


def test_a_persisted_toolbox_serves_a_runner_of_ones_own(tmp_path, monkeypatch):
    for user in ("ada", "mail-only"):
        builder = ToolboxBuilder(user_id=user, base_dir=tmp_path / "box")
        folder = builder.persist(builder.build())
    assert not (folder / "sandbox_py" / "servers" / "slack.py").exists()
    assert len(json.loads((folder / "manifest.json").read_text())["tools"]) == 2
    assert ToolboxBuilder(user_id="../a").base_dir.parent == ToolboxBuilder().base_dir.parent

    runner = """
import asyncio
from mcp_agent.sandbox.glue import register_default_tool_caller
from sandbox_py.servers import gmail
register_default_tool_caller()
print(asyncio.run(gmail.gmail_search("x"))["data"]["account"])
"""
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("TB_USER_ID", "mail-only")
    done = subprocess.run([sys.executable, "-c", runner], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("mail-only\n", "")


def test_a_call_under_way_outlasts_the_main_thread():
    program = """
import os, threading, time
from mcp_agent import MCPAgent
called = threading.Event()
class Client:
    def call(self, *_):
        called.set()
        time.sleep(0.3)
        return {"successful": True, "data": {}}
clients = lambda user: {"gmail": Client()}
os.environ["MCP_FAKE_CLIENT_FACTORY"] = "__main__:clients"
search = lambda: MCPAgent("ada").call_tool("gmail", "gmail_search", {"query": "x"})
threading.Thread(target=lambda: print(search()["successful"])).start()
called.wait(60)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_forked_worker_gets_a_client_of_its_own():
    def work():
        sys.exit(not execute_mcp_task("Go", user_id="bob")["success"])

    assert execute_mcp_task("Go", user_id="ada")["success"]
    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0 and execute_mcp_task("Go", user_id="ada")["success"]


def test_oauth(monkeypatch):
    with ComposioStandIn() as composio:
        monkeypatch.delenv("MCP_FAKE_CLIENT_FACTORY")
        for name, value in composio.environment.items():
            monkeypatch.setenv(name, value)
        assert OAuthManager.start_oauth("slack", "Ada", composio.url).startswith(composio.url)
        assert not OAuthManager.is_authorized("slack", "ada")
        ((account_id, account),) = composio.accounts.items()
        account["status"] = "ACTIVE"

        with pytest.raises(ValueError):
            OAuthManager.finalize_connected_account("slack", "bob", account_id)
        OAuthManager.finalize_connected_account("slack", "ada", account_id)
        assert OAuthManager.is_authorized("slack", "ada")
        assert actions.slack_post_message("#a", "hi", user_id="ada")["successful"]
        assert search_tools(provider="slack", user_id="bob") == []

        OAuthManager.disconnect("slack", "ada")
        assert (
            "runwright connect slack"
            in actions.slack_post_message("#a", "x", user_id="ada")["error"]
        )
