"""Servers that die, hang, flood or outstay their welcome."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from tests.support.server import environment, eventually
from tests.support.timing import skip_ahead
from tests.tools.support import has_ended, journaled, puppet, write_config

pytestmark = pytest.mark.anyio


async def pid_of(box, server="p"):
    return (await box.call(server, "pid", {}))["data"][0]


async def test_a_call_whose_server_is_killed_is_not_sent_again(toolbox, journal):
    box = toolbox({"p": puppet(journal=journal)})
    pid = await pid_of(box)
    call = asyncio.create_task(box.call("p", "sleep", {"seconds": 600}))
    await eventually(lambda: len(journaled(journal, "tools/call")) == 2)
    os.kill(pid, signal.SIGKILL)

    result = await call
    assert (result["successful"], result["outcome"]) == (False, "unknown")
    assert "'p': the connection ended" in result["error"]
    assert await pid_of(box) != pid
    sent = [event["params"]["name"] for event in journaled(journal, "tools/call")]
    assert sent == ["pid", "sleep", "pid"]


async def test_a_server_that_died_between_calls_is_started_again(toolbox):
    box = toolbox({"p": puppet()})
    guard = os.getpgid(pid := await pid_of(box))
    os.kill(pid, signal.SIGKILL)
    await eventually(lambda: has_ended(guard))  # It goes once the connection has noticed.
    assert (await box.call("p", "echo", {}))["successful"]


async def test_a_crash_shows_the_exit_code_and_stderr(toolbox):
    error = (await toolbox({"p": puppet()}).call("p", "die", {}))["error"]
    assert "exit code was 3" in error and "out of cheese" in error


async def test_a_timeout_cancels_the_call_and_keeps_the_server(toolbox, journal):
    box = toolbox({"p": puppet(journal=journal)}, tool_timeout=60)
    pid = await pid_of(box)
    call = asyncio.create_task(box.call("p", "sleep", {"seconds": 600}))
    await eventually(lambda: len(journaled(journal, "tools/call")) == 2)
    skip_ahead(60)
    result = await call
    assert result["outcome"] == "unknown" and "RUNWRIGHT_TOOL_TIMEOUT" in result["error"]
    assert await pid_of(box) == pid
    assert len(journaled(journal, "notifications/cancelled")) == 1


async def test_bad_servers_are_named_and_hold_up_no_other(toolbox):
    servers = {
        "good": puppet(),
        "mute": puppet(mute=True),
        "missing": {"command": "no-such-program"},
        "crashing": puppet(crash="TOKEN") | {"env": {"TOKEN": "hunter2hunter2"}},
        "incomplete": {"args": []},
    }
    box = toolbox(servers, tool_list_wait=0.5, tool_connect_timeout=600)
    await pid_of(box, "good")
    assert [tool.server for tool in (await box.search("echo")).tools] == ["good"]

    problems = {name: (await box.call(name, "echo", {}))["error"] for name in list(servers)[2:]}
    assert "'missing' is unavailable: can't run 'no-such-program'" in problems["missing"]
    assert "can't log in with ***" in problems["crashing"]
    assert "'incomplete'" in problems["incomplete"] and '"command"' in problems["incomplete"]
    states = [status.state for status in await box.servers()]
    assert states == ["ready", "starting", "failed", "failed", "failed"]


async def test_a_server_that_never_answers_is_given_up(toolbox):
    [status] = await toolbox({"p": puppet(mute=True)}, tool_connect_timeout=0.3).servers()
    assert status.state == "failed" and "--tool-connect-timeout" in status.problem


async def test_a_crashing_server_is_retried_with_back_off(toolbox, journal):
    box = toolbox({"p": puppet(crash="X", journal=journal)})
    errors = [(await box.call("p", "echo", {}))["error"] for _ in range(50)]
    assert any("The next try is in" in error for error in errors)
    starts = len(journaled(journal, "start"))
    assert starts < 20

    async def is_tried_again():
        await box.call("p", "echo", {})
        return len(journaled(journal, "start")) > starts

    await eventually(is_tried_again)


async def test_a_result_over_the_limit_is_refused(toolbox):
    reader = puppet() | {"readOnlyTools": ["text"]}
    box = toolbox({"p": puppet(), "reader": reader}, tool_result_limit=10_000)
    for server, times, outcome in [
        ("p", 9_000, "ok"),
        ("reader", 11_000, "failed"),
        ("p", 11_000, "unknown"),  # A job would send a write again that counted as failed.
        ("p", 1_000_000, "unknown"),
        ("p", 1, "ok"),
    ]:
        result = await box.call(server, "text", {"json": '"x"', "times": times})
        assert result["outcome"] == outcome
        assert outcome == "ok" or "RUNWRIGHT_TOOL_RESULT_LIMIT" in result["error"]


async def test_a_list_over_the_limit_is_refused(toolbox):
    [status] = await toolbox({"p": puppet()}, max_tools_per_server=8).servers()
    assert "RUNWRIGHT_MAX_TOOLS_PER_SERVER" in status.problem


async def test_closing_and_reconnecting_leave_no_process(toolbox):
    box = toolbox({"p": puppet(stubborn=True)})
    [orphan] = (await box.call("p", "child", {}))["data"]
    await box.call("p", "die", {})
    pid = await pid_of(box)
    await eventually(lambda: has_ended(orphan))
    await box.aclose()
    assert has_ended(pid)


HOST = """
from runwright import Runwright
with Runwright() as client:
    print(*(client.tools.call("p", tool)["data"][0] for tool in ("pid", "child")), flush=True)
    input()
"""


async def test_no_process_outlives_sigkill(home):
    write_config(home, p=puppet(stubborn=True))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOST], env=environment(home), **pipes) as host:
        server, grandchild = map(int, host.stdout.readline().split())
        assert not has_ended(server) and not has_ended(grandchild)
        host.kill()
    await eventually(lambda: has_ended(server) and has_ended(grandchild))
