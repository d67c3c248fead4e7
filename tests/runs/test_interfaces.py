"""Runs through MCP, the command line and the Python API."""

import contextlib
import hashlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from runwright import NotFound, Runwright
from runwright.testing import Answer
from tests.support.server import RUNWRIGHT, environment, eventually, run_cli, serve

pytestmark = pytest.mark.anyio


async def test_the_seven_tools(home, server):
    async with serve(home, env=server.env) as session:
        created = await session.call(
            "smartspawn_run_create", task="Héllo\0", mode="collective", collectiveCount=2
        )
        assert created.keys() == {"run_id", "status", "created_at"}
        run = {"run_id": created["run_id"]}
        result = await session.call(
            "smartspawn_run_result", **run, wait_seconds=60, include_raw=True
        )
        assert (result["status"], result["merged_output"]) == (
            "completed",
            "Answer from acme/large",
        )
        assert result["cost"]["usd_estimate"] == pytest.approx(server.bill)
        assert {"nodeId": "member-2", "output": "Answer from bolt/large"} in result["raw_outputs"]
        assert {each["type"] for each in result["artifacts"]} == {"plan", "raw", "merged"}
        for each in result["artifacts"]:
            artifact = await session.call("smartspawn_artifact_get", **run, node_id=each["node_id"])
            data, metadata = artifact["content"].encode(), artifact["metadata"]
            assert (metadata["bytes"], metadata["sha256"]) == (
                len(data),
                hashlib.sha256(data).hexdigest(),
            )
            assert Path(each["path"]).read_bytes() == data
        status = await session.call("smartspawn_run_status", **run)
        assert (status["progress"]["done_nodes"], status["progress"]["percent"]) == (3, 100)
        assert (await session.call("smartspawn_run_cancel", **run))["status"] == "completed"

        server.queue(Answer.hang())
        stuck = (await session.call("smartspawn_run_create", task="wait", mode="single"))["run_id"]
        early = await session.call("smartspawn_run_result", run_id=stuck, wait_seconds=0.1)
        assert early["merged_output"] is None
        assert (await session.call("smartspawn_run_cancel", run_id=stuck))["status"] == "canceled"
        listed = (await session.call("smartspawn_run_list"))["runs"]
        assert [each["run_id"] for each in listed] == [stuck, run["run_id"]]
        assert len((await session.call("smartspawn_run_list", status="canceled"))["runs"]) == 1

        health = await session.call("smartspawn_health")
        assert health["openrouter_configured"] and health["worker_alive"] and health["db_writable"]
        assert "merged" in await session.refused("smartspawn_artifact_get", **run, node_id="../x")
        assert "No run" in await session.refused("smartspawn_run_status", run_id="\0")
        assert "mode" in await session.refused("smartspawn_run_create", task="t", mode="turbo")


async def test_with_no_key_health_and_create_say_what_to_set(home):
    async with serve(home) as session:
        health = await session.call("smartspawn_health")
        assert not health["openrouter_configured"] and "OPENROUTER_API_KEY" in health["problems"][0]
        assert "OPENROUTER_API_KEY" in await session.refused("smartspawn_run_create", task="t")


def test_with_nothing_to_serve_nothing_heavy_is_loaded(home, server):
    program = """
import asyncio, sys
import runwright.server.toolsets.runs
assert "sqlalchemy" not in sys.modules
from runwright.app import App
from runwright.settings import load_settings

async def main():
    async with App(load_settings()) as app:
        await app.runs.start()
        await asyncio.sleep(0.3)
        assert (await app.runs.health()).worker_alive

asyncio.run(main())
assert "dbos" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], env=environment(home, server.env), check=True)


def test_the_commands(home, server):
    def cli(*arguments, **options):
        return run_cli(home, *arguments, env=server.env, **options)

    asked = cli("ask", "--mode", "Collective", input="\ufeffone\r\ntwo")
    assert (asked.returncode, asked.stdout) == (0, "Answer from acme/large\n")
    assert server.requests[0].text == "one\ntwo"
    assert "member-2 completed" in asked.stderr and "of $5.00" in asked.stderr
    (run,) = json.loads(cli("runs", "list", "--json").stdout)["runs"]
    assert "bolt/large" in cli("runs", "show", run["run_id"]).stdout
    assert cli("runs", "cancel", "nope").returncode == 2
    assert cli("ask", "t", "--max-usd", "0").returncode == 1
    assert cli("models", "--budget", "low").stdout.splitlines()[1].split()[:3] == [
        "acme/small",
        "$0.10",
        "$0.40",
    ]
    assert cli("runs", "prune", "--older-than", "0").stdout == "Deleted 2 runs.\n"


async def test_ask_draws_the_graph_and_ctrl_c_cancels(make_app, home, server):
    server.queue(Answer.hang())
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    shown = bytearray()

    async def is_drawn():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(screen, 65536))
        return b"acme/large" in shown and b"reserved" in shown and server.requests

    env = environment(home, {**server.env, "TERM": "xterm", "COLUMNS": "120"})
    with subprocess.Popen([*RUNWRIGHT, "ask", "wait"], env=env, stderr=terminal) as process:
        try:
            await eventually(is_drawn)
        finally:
            process.send_signal(signal.SIGINT)
    os.close(screen)
    os.close(terminal)
    assert [run.status for run in await make_app().runs.recent("dev-local")] == ["canceled"]


def test_the_blocking_api_and_pruning(home, server, database_url):
    server.queue("a secret answer")
    with Runwright(home=home, database_url=database_url, **server.settings) as client:
        result = client.runs.ask("100% sure?", models=["acme/small"])
        assert client.runs.artifact(result.run_id).content == "a secret answer"
        assert client.runs.wait(client.runs.create("next").run_id).status == "completed"
        assert client.as_user("bob").runs.prune(0) == client.runs.prune(1) == 0
        assert client.runs.prune(0) == 2
        with pytest.raises(NotFound):
            client.runs.status(result.run_id)
        assert not Path(result.artifacts[0].path).exists()
        assert sum(day.usd for day in client.runs.spending()) == pytest.approx(server.bill)
