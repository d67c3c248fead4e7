"""Code mode from outside: an MCP client, the command line, and the example."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.npm import program
from tests.support.server import environment, eventually, run_cli, run_cli_here, serve
from tests.tools.support import entry, puppet, real, write_config

pytestmark = pytest.mark.anyio

EXAMPLE = Path(__file__).parents[2] / "examples" / "code_mode"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("interfaces")


@pytest.fixture(scope="module")
async def session(folder):
    (data := folder / "data").mkdir()
    write_config(
        folder / "home",
        files=real("filesystem", data, denyTools=["write_*"]),
        p=puppet(tools=["meet", "text"], meet=10),
    )
    async with serve(folder / "home", tool_search="keyword", tool_list_wait=120) as session:
        yield session


def test_the_example_moves_data_between_servers_from_a_plan_and_from_cells(home):
    servers = json.loads((EXAMPLE / "mcp.json").read_text())["mcpServers"]
    for server in servers.values():
        _, package, *arguments = server["args"]
        server |= entry([*program(package), *arguments])
    write_config(home, **servers)

    command = [sys.executable, EXAMPLE / "agent.py", home / "mcp.json"]
    env = environment(home, tool_search="keyword")
    ran = subprocess.run(command, env=env, capture_output=True, text=True)

    assert "  files.read_text_file(path: str, " in ran.stdout, ran.stderr
    assert "  memory.create_entities(entities: list[{'name': str, " in ran.stdout
    assert ran.stdout.endswith("code_run stored 100\noslo.py stored 200\npune.ts stored 300\n")


async def test_a_plans_result(session):
    code = (
        "from sandbox_py.servers import p\nprint('hi')\nreturn (await p.text(json='\"a\"'))['data']"
    )
    ran = await session.call("code_run", code=code)
    assert ran.pop("executionTime") > 0
    assert ran == {
        "success": True,
        "result": "a",
        "logs": "hi\n",
        "error": None,
        "timedOut": False,
        "toolCalls": 1,
        "state": "finished",
    }


async def test_no_query_lists_the_servers(session):
    servers = (await session.call("tools_search"))["servers"]
    assert [(each["name"], each["tools"]) for each in servers[1:]] == [("p", 2)]
    assert "Did you mean 'files'" in await session.refused("tools_search", server="file")


async def test_a_plan_answers_in_time_and_is_followed_or_stopped(session, folder):
    code = """
import asyncio
from sandbox_py.servers import files
print("waiting", flush=True)
while not (await files.get_file_info("go"))["successful"]:
    await asyncio.sleep(0.05)
return 7
"""
    first, second = [await session.call("code_run", code=code, wait=0) for _ in range(2)]
    assert (first["state"], first["success"]) == ("running", False)
    stopped = await session.call("code_result", executionId=second["executionId"], stop=True)
    assert (stopped["state"], stopped["success"]) == ("finished", False)

    async def shows_its_logs():
        so_far = await session.call("code_result", executionId=first["executionId"])
        return (so_far["state"], so_far["logs"]) == ("running", "waiting\n")

    await eventually(shows_its_logs)
    (folder / "data" / "go").touch()
    ended = await session.call("code_result", executionId=first["executionId"], wait=60)
    assert (ended["state"], ended["result"]) == ("finished", 7)


async def test_an_image_that_a_plan_returns_is_an_image_block(session, folder):
    png = b"\x89PNG\r\n\x1a\n"
    (folder / "data" / "dot.png").write_bytes(png)
    code = f"""
import base64
from sandbox_py.servers import files
read = await files.read_media_file("dot.png")
small, large = (base64.b64encode({png!r} + bytes(size)).decode() for size in (1, 30_001))
return [read["content"], small, "data:image/png;base64," + large, "/9j/ is no image"]
"""
    answer = await session.client.call_tool("code_run", {"code": code})
    (block,), small, large, text = answer.structured_content["result"]
    assert [each.mime_type for each in answer.content[1:]] == ["image/png"] * 3
    assert (block["data"], large) == ("(image 1 of this result)", "(image 3 of this result)")
    assert (small, text) == (answer.content[2].data, "/9j/ is no image")


async def test_gather_overlaps_calls(session):
    code = """
import asyncio
from sandbox_py.servers import p
results = await asyncio.gather(*(p.meet(n=n) for n in range(10)))
return [result["data"]["arguments"]["n"] for result in results]
"""
    assert (await session.call("code_run", code=code))["result"] == list(range(10))


async def test_a_failure_gives_its_line_the_signature_and_the_logs(session):
    code = "from sandbox_py.servers import files\nprint('so far')\nawait files.read_text_file()"
    ran = await session.call("code_run", code=code)
    assert (ran["success"], ran["logs"]) == (False, "so far\n")
    assert "line 3" in ran["error"] and "files.read_text_file(path: str, " in ran["error"]


async def test_policy_holds_inside_the_sandbox(session, folder):
    code = """
from sandbox_py import call_tool
from sandbox_py.servers import files
denied = await call_tool("files", "write_file", {"path": "new.txt", "content": ""})
return [hasattr(files, "write_file"), denied["outcome"]]
"""
    assert (await session.call("code_run", code=code))["result"] == [False, "refused"]
    assert not (folder / "data" / "new.txt").exists()


async def test_an_import_of_what_is_not_there_says_what_to_do(session):
    for name, advice in [("gmail", "runwright connect gmail"), ("file", "Did you mean 'files'")]:
        ran = await session.call("code_run", code=f"from sandbox_py.servers import {name}")
        assert advice in ran["error"]


async def test_large_output_is_clipped(session):
    ran = await session.call("code_run", code="print('x' * 10**6); return list(range(10**5))")
    assert len(ran["logs"]) <= 20_000 and len(ran["result"]) <= 20_000
    assert ran["result"].startswith("[0, 1") and ran["result"].endswith("99999]")


def test_the_command_line(home):
    write_config(home, p=puppet(), gone={"command": "no-such-program"})

    listed = run_cli_here(home, "tools", "list")
    assert listed.returncode == 0 and "echo" in listed.stdout and "'gone'" in listed.stderr
    found = run_cli_here(home, "tools", "search", "the", "echo", "--json", tool_search="keyword")
    assert [tool["name"] for tool in json.loads(found.stdout)["tools"]] == ["echo"]
    echoed = run_cli(home, "tools", "call", "p", "echo", "-", input='\ufeff{"a": "é"}')
    assert json.loads(echoed.stdout)["arguments"] == {"a": "é"}
    ascii_only = {"PYTHONIOENCODING": "ascii"}
    text = run_cli(home, "tools", "call", "p", "text", r'{"json": "\"é\""}', env=ascii_only)
    assert text.stdout == "\\xe9\n"
    for arguments, exit_code, cause in [
        (["fail"], 1, "no such order"),
        (["eho"], 2, "Did you mean"),
        (["echo", "{a: 1}"], 2, "not JSON"),
    ]:
        ended = run_cli_here(home, "tools", "call", "p", *arguments)
        assert (ended.returncode, ended.stdout) == (exit_code, "") and cause in ended.stderr
    history = json.loads(run_cli_here(home, "tools", "history", "--json").stdout)
    assert [call["outcome"] for call in history] == ["refused", "failed", "ok", "ok"]
