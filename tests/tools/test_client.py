"""Calls to real servers, on each transport and in each generation."""

import asyncio
import base64
from unittest.mock import Mock

import pytest

from runwright.tools.upstream import tasks
from tests.support.npm import program
from tests.support.ports import free_port
from tests.support.server import RUNWRIGHT, eventually, serve_http
from tests.tools.support import (
    NEWER_SERVER,
    entry,
    journaled,
    listening,
    puppet,
    real,
)

pytestmark = pytest.mark.anyio


def everything(transport):
    return [*program("@modelcontextprotocol/server-everything"), transport]


async def names(box, server):
    return [tool.name for tool in (await box.list_tools(server)).tools]


async def test_server_everything_on_stdio(toolbox):
    box = toolbox({"all": real("everything")})

    total = await box.call("all", "get-sum", {"a": 2, "b": 3})
    assert total == {
        "successful": True,
        "data": "The sum of 2 and 3 is 5.",
        "error": None,
        "error_code": None,
        "outcome": "ok",
        "content": [],
        "provider": "all",
        "tool": "get-sum",
        "payload_keys": ["a", "b"],
        "logs": [],
    }
    weather = await box.call("all", "get_structured_content", {"location": "Chicago"})
    assert set(weather["data"]) == {"temperature", "conditions", "humidity"}
    [image] = (await box.call("all", "get-tiny-image", {}))["content"]
    assert image["mimeType"] == "image/png"
    assert base64.b64decode(image["data"]).startswith(b"\x89PNG")
    [resource] = (await box.call("all", "get-resource-reference", {}))["content"]
    assert "Resource 1" in resource["resource"]["text"]
    report = await box.call("all", "simulate-research-query", {"topic": "otters"})
    assert "Research Report: otters" in report["data"], "this tool requires a task"


async def test_streamable_http_goes_on_after_the_server_restarts(toolbox):
    port = free_port()
    box = toolbox({"thoughtbox": {"type": "http", "url": f"http://localhost:{port}/mcp"}})

    async def echo():
        return await box.call("thoughtbox", "echo", {"message": "hi"})

    with listening(everything("streamableHttp"), port):
        assert (await echo())["data"] == "Echo: hi"
    with listening(everything("streamableHttp"), port):
        results = await asyncio.gather(echo(), echo(), echo())
        assert [result["data"] for result in results] == ["Echo: hi"] * 3
    down = await echo()
    assert down["outcome"] == "refused"
    assert f"'thoughtbox' is unavailable: can't connect to localhost:{port}" in down["error"]


async def test_sse_with_or_without_a_type(toolbox):
    url = f"http://127.0.0.1:{(port := free_port())}/sse"
    box = toolbox({"typed": {"type": "sse", "url": url}, "untyped": {"url": url}})
    with listening(everything("sse"), port):
        for server in ("typed", "untyped"):
            assert (await box.call(server, "echo", {"message": "hi"}))["data"] == "Echo: hi"


async def test_the_newer_generation_on_stdio_and_http(toolbox):
    port = free_port()
    box = toolbox({"stdio": entry(NEWER_SERVER), "http": {"url": f"http://127.0.0.1:{port}/mcp"}})
    with listening([*NEWER_SERVER, str(port)], port):
        for server in ("stdio", "http"):
            assert (await box.call(server, "version", {}))["data"] == {"result": "2026-07-28"}

            async def hears_of_a_change(server=server):
                name = f"tool{len(await names(box, server))}"
                await box.call(server, "learn", {"name": name})
                await asyncio.sleep(0.2)
                return name in await names(box, server)

            await eventually(hears_of_a_change)
            assert (await box.call(server, "die", {}))["outcome"] == "unknown"


async def test_a_task_of_the_newer_generation_is_followed(toolbox, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "_request", requests := Mock(wraps=tasks._request))
    with serve_http(tmp_path / "team") as team:
        headers = {"Authorization": f"Bearer {await team.token('bo')}"}
        box = toolbox(
            {
                "team": {"url": f"{team.url}/mcp", "headers": headers},
                "stranger": {
                    "url": f"{team.url}/mcp",
                    "headers": {"Authorization": "Bearer wrong1"},
                },
            }
        )
        code = "import time; time.sleep(2.5); return 42"
        assert (await box.call("team", "code_run", {"code": code}))["data"]["result"] == 42
        assert requests.call_args.args[0] == "tasks/get"

        requests.reset_mock()
        endless = {"code": "import time; time.sleep(600)", "timeout": 600}
        call = asyncio.create_task(box.call("team", "code_run", endless))
        await eventually(lambda: requests.called)
        call.cancel()
        await asyncio.wait([call])
        assert requests.call_args.args[0] == "tasks/cancel"

        denied = (await box.call("stranger", "code_run", {"code": code}))["error"]
        assert "HTTP 401" in denied and "credentials" in denied


async def test_every_page_is_listed_and_changes_are_followed(toolbox):
    box = toolbox({"p": puppet()})
    assert len(await names(box, "p")) == 9

    await box.call("p", "learn", {"name": "announced", "announce": True})
    await eventually(lambda: _lists(box, "announced"))
    await box.call("p", "learn", {"name": "unannounced"})
    assert (await box.call("p", "unannounced", {}))["successful"]


async def _lists(box, name):
    return name in await names(box, "p")


async def test_a_search_uses_the_stored_list_and_starts_nothing(toolbox, journal):
    servers = {"p": puppet(journal=journal)}
    await toolbox(servers).servers()

    found = await toolbox(servers).search("echo")
    assert [tool.name for tool in found.tools] == ["echo"]
    assert len(journaled(journal, "start")) == 1

    await toolbox(servers, tool_list_ttl=0).search("echo")
    assert len(journaled(journal, "start")) == 2


async def test_calls_overlap_on_one_process(toolbox, journal):
    box = toolbox({"p": puppet(tools=["meet"], meet=20, journal=journal)})
    results = await asyncio.gather(*(box.call("p", "meet", {"n": n}) for n in range(20)))
    assert [result["data"]["arguments"]["n"] for result in results] == list(range(20))
    assert len(journaled(journal, "start")) == 1


@pytest.mark.parametrize(
    ("sent", "data"),
    [
        ('"[1, 2]"', [1, 2]),
        ('"42"', "42"),
        ('"{broken"', "{broken"),
        ('"[NaN]"', "[NaN]"),
        (r'"cut \ud83d"', "cut ?"),
    ],
)
async def test_text_is_parsed_only_as_an_object_or_array(toolbox, sent, data):
    assert (await toolbox({"p": puppet()}).call("p", "text", {"json": sent}))["data"] == data


async def test_a_server_that_exits_on_an_unknown_first_message_is_served(toolbox):
    assert (await toolbox({"p": puppet(strict=True)}).call("p", "echo", {}))["successful"]


async def test_runwright_in_its_own_config_does_not_loop(toolbox, home, tmp_path):
    script = tmp_path / "start.sh"
    script.write_text(f"{' '.join(RUNWRIGHT)} serve --home {home}\n")
    box = toolbox(
        {
            "plain": entry([*RUNWRIGHT, "serve"]),
            "uvx": entry(["uvx", "runwright@latest", "serve"]),
            "disguised": entry(["sh", script]),
        }
    )
    assert [status.name for status in await box.servers()] == ["disguised"]
    assert (await box.call("disguised", "tools_search", {}))["data"]["servers"] == []
