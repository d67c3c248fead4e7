"""A run is served by a process that meets its needs, and says so while there is none."""

import json
import shlex
import subprocess
import sys

import pytest

from runwright.runs.request import RunRequest
from runwright.testing import Answer, ModelServer
from tests.approvals.support import Shop
from tests.planner.support import code
from tests.runs.test_recovery import called
from tests.support.server import RUNWRIGHT, environment, eventually, run_cli, serve
from tests.tools.support import puppet, write_config

pytestmark = pytest.mark.anyio

OWN_DBOS = """
import sys
from dbos import DBOS
from runwright import Runwright

@DBOS.step()
def ask(client):
    return client.runs.wait(client.runs.create("queued").run_id).merged_output

@DBOS.workflow()
def theirs():
    with Runwright() as client:
        return [ask(client), client.runs.ask("direct").merged_output]

DBOS(config={"name": "theirs", "system_database_url": f"sqlite:///{sys.argv[1]}"})
DBOS.launch()
assert theirs() == theirs() == ["Answer from acme/large"] * 2
assert [each.name for each in DBOS.list_workflows()] == ["theirs", "theirs"]
DBOS.destroy()
"""


async def test_a_run_waits_for_its_own_provider_and_names_the_command(home, server):
    server.queue(Answer.hang())
    async with serve(home, env=server.env) as first:
        run = {"run_id": (await first.call("smartspawn_run_create", task="private"))["run_id"]}
        await called(server, 1)

    with ModelServer() as other:
        async with serve(home, env=other.env) as second:
            own = await second.call("smartspawn_run_create", task="its own")
            await second.call("smartspawn_run_result", run_id=own["run_id"], wait_seconds=60)
            result = await second.call("smartspawn_run_result", **run, wait_seconds=1)
            reason = (await second.call("smartspawn_run_status", **run))["waiting_for"]
            assert (result["status"], result["waiting_for"]) == ("queued", reason)
            shown = run_cli(home, "runs", "show", run["run_id"], env=other.env).stdout
            assert reason in shown

            program, *arguments = shlex.split(reason.partition("Start one with: ")[2])
            assert program == "runwright"
            env = environment(home, other.env, log_level="error")
            with subprocess.Popen([*RUNWRIGHT, *arguments], env=env) as worker:
                try:
                    result = await second.call("smartspawn_run_result", **run, wait_seconds=60)
                finally:
                    worker.terminate()
        assert result["status"] == "completed" and "waiting_for" not in result
        assert [request.text for request in other.requests] == ["its own"]


LOOK_AROUND = """
import os
from sandbox_py import call_tool
return [os.path.exists(FOLDER), os.environ.get("TOKEN"), (await call_tool("shop", "look"))["error"]]
"""


async def test_a_task_has_only_the_rights_that_its_maker_and_its_process_both_have(
    make_app, home, server, tmp_path, monkeypatch
):
    (folder := tmp_path / "data").mkdir()
    Shop(home)
    monkeypatch.setenv("TOKEN", "t")
    more, fewer = {"mount": [str(folder)], "pass_env": "TOKEN"}, {"deny_tools": "shop.look"}
    server.script = lambda _request: Answer.call("finish", summary="Done.")

    async def look(maker, process):
        server.queue(code(LOOK_AROUND.replace("FOLDER", repr(str(folder))), label="seen"))
        usual = server.settings | {"tool_search": "keyword"}
        front = make_app(**usual, **maker, serve_runs=False)
        run_id = (await front.planner.submit("ada", "Go")).run_id
        assert await make_app(**usual, **process).runs.wait("ada", run_id) == "completed"
        return (await front.planner.result("ada", run_id)).raw_outputs["sandbox.seen"]

    assert await look(more, more) == [True, "t", None]
    nothing = [False, None, "shop.look is refused by --deny-tools."]
    assert await look(fewer, more) == await look(more, fewer) == nothing


async def test_a_task_waits_for_a_process_with_its_tool_config(make_app, server):
    server.script = lambda _request: Answer.call("finish", summary="Done.")
    front = make_app(**server.settings, serve_runs=False)
    run_id = (await front.planner.submit("ada", "Go")).run_id

    other = make_app(**server.settings, fake_client_factory="tests.release.killed_home:clients")
    await other.runs.start()
    own = (await other.planner.submit("ada", "Go")).run_id
    assert await other.runs.wait("ada", own) == "completed"
    waiting = await other.runs.status("ada", run_id)
    assert waiting.status == "queued" and "runwright worker" in waiting.waiting_for
    assert await make_app(**server.settings).runs.wait("ada", run_id) == "completed"


async def test_a_queued_task_runs_though_mcp_json_is_edited(make_app, home, server):
    server.script = lambda _request: Answer.call("finish", summary="Done.")
    write_config(home, unused=puppet(tools=["before"]))
    run_id = (
        await make_app(**server.settings, serve_runs=False).planner.submit("ada", "Go")
    ).run_id
    write_config(home, unused=puppet(tools=["after"]))
    worker = make_app(**server.settings)
    await worker.runs.start()
    assert await worker.runs.wait("ada", run_id) == "completed"


async def test_a_process_without_a_key_says_so_and_leaves_the_run(make_app):
    front = make_app(serve_runs=False)
    run_id = (await front.planner.submit("ada", "Go")).run_id
    await make_app().runs.start()

    async def names_the_key():
        return "OPENROUTER_API_KEY" in str((await front.runs.status("ada", run_id)).waiting_for)

    await eventually(names_the_key)
    assert (await front.runs.status("ada", run_id)).status == "queued"


async def test_a_run_behind_others_on_a_served_queue_needs_no_new_process(make_app, server):
    server.queue(Answer.hang())
    worker = make_app(**server.settings, max_parallel_runs=1)
    await worker.runs.start()
    front = make_app(**server.settings, serve_runs=False)
    await front.runs.create("ada", RunRequest(task="first"))
    await called(server, 1)
    run_id = (await front.runs.create("ada", RunRequest(task="second"))).run_id
    assert (await front.runs.status("ada", run_id)).waiting_for is None
    await worker.runs.aclose()
    assert "runwright worker" in (await front.runs.status("ada", run_id)).waiting_for


def test_a_program_with_its_own_dbos_uses_runwright(home, server, tmp_path, database_url):
    env = environment(home, server.env, database_url=database_url)
    subprocess.run([sys.executable, "-c", OWN_DBOS, tmp_path / "theirs.db"], env=env, check=True)
    listed = run_cli(home, "runs", "list", "--json", database_url=database_url).stdout
    assert [run["status"] for run in json.loads(listed)["runs"]] == ["completed"] * 4


NO_QUEUE = """
import asyncio, sys
from runwright.app import App
from runwright.runs.request import RunRequest
from runwright.settings import load_settings

async def main():
    async with App(load_settings(max_parallel_runs=2)) as app:
        async def run():
            made = await app.runs.create("ada", RunRequest(task="hi"))
            assert await app.runs.wait("ada", made.run_id) == "completed"

        await asyncio.gather(run(), run(), run())
        await app.runs.start()
        await run()
        assert "dbos" not in sys.modules
        await asyncio.gather(run(), run(), run())
        assert "dbos" in sys.modules

asyncio.run(main())
"""


def test_only_a_server_with_no_free_slot_needs_the_queue(home, server):
    subprocess.run([sys.executable, "-c", NO_QUEUE], env=environment(home, server.env), check=True)
