"""An agent saves, calls and schedules tools."""

import asyncio

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp_types import ToolListChangedNotification

from tests.approvals.support import answer, waiting
from tests.saved.support import ANNOUNCE, EVERY_SECOND, YEARLY, ended_runs, save
from tests.support.server import (
    GENERATIONS,
    PATIENCE_SECONDS,
    RUNWRIGHT,
    environment,
    run_cli,
    serve,
    serve_http,
)
from tests.web.support import new_notebook

pytestmark = pytest.mark.anyio

SETTINGS = {"user": "ada", "tool_search": "keyword"}


async def test_an_agent_saves_calls_and_schedules(app, shop, home):
    async with serve(home, confirm="off", **SETTINGS) as agent:
        saved = await agent.call("tool_save", name="announce", code=ANNOUNCE, example={})
        assert saved == {
            "state": "finished",
            "version": 1,
            "signature": "saved.announce(text: str = 'hi') -> {'data': int}",
            "uses": ["shop.post"],
            "example_result": 1,
            "writes": [
                {"server": "shop", "tool": "post", "arguments": {"channel": "#a", "text": "hi 1"}}
            ],
        }
        assert ANNOUNCE in await agent.read("runwright://saved/announce")
        assert "Give one of" in await agent.refused("tool_save", name="nothing")
        assert "Unknown tool" in await agent.refused("saved_announce")
        (found,) = (await agent.call("tools_search", query="numbered announcement"))["tools"]
        assert found["signature"] == saved["signature"]

        cell = "from sandbox_py.servers import saved\n(await saved.announce('cell'))['data']"
        book, _ = await new_notebook(agent, cell)
        saved = await agent.call("tool_save", name="book", sessionId=book, example={})
        assert (saved["example_result"], saved["uses"]) == (1, ["saved.announce", "shop.post"])

        made = await agent.call("schedule_create", tool="announce", cron=EVERY_SECOND)
        assert "only while runwright is running" in made["notice"] and made["next_run"]
        first, *_ = await ended_runs(app, "announce", 1)
        result = await agent.call("smartspawn_run_result", run_id=first.run_id)
        assert result["data"]["result"] == 1 and shop.posts[0] == "hi 1"
        (listed,) = (await agent.call("schedule_list"))["schedules"]
        left = await agent.call("schedule_delete", schedule_id=listed["schedule_id"])
        assert left["schedules"] == []


async def test_under_confirm_an_agent_is_told_that_it_waits(app, shop, home):
    async with serve(home, confirm="writes", **SETTINGS) as agent:
        for tool, arguments, field in [
            ("tool_save", {"name": "announce", "code": ANNOUNCE}, "version"),
            ("schedule_create", {"tool": "announce", "cron": YEARLY}, "next_run"),
        ]:
            early = await agent.call(tool, **arguments)
            (asked,) = await waiting(app)
            assert early["state"] == "waiting" and field not in early
            assert asked.tool == tool and ANNOUNCE in asked.arguments["code"]
            await answer(app, asked)
            late = await agent.call("code_result", executionId=early["executionId"], wait=60)
            assert late["state"] == "finished" and late[field]


async def test_listed_tools_are_announced_to_a_legacy_client(app, shop, home):
    changed = asyncio.Event()

    async def note(message):
        if isinstance(message, ToolListChangedNotification):
            changed.set()

    env = environment(home, list_saved_tools=True, **SETTINGS)
    server = StdioServerParameters(command=RUNWRIGHT[0], args=[*RUNWRIGHT[1:], "serve"], env=env)
    async with Client(server, mode="legacy", message_handler=note) as client:
        assert client.server_capabilities.tools.list_changed
        await client.list_tools()
        await save(app, "announce", ANNOUNCE)
        await asyncio.wait_for(changed.wait(), 20)
        tool = (await client.list_tools()).tools[-1]
        assert (tool.name, list(tool.input_schema["properties"])) == ("saved_announce", ["text"])
        assert (await client.call_tool(tool.name, {"text": "x"})).structured_content["data"] == 1
        assert "Bad arguments" in (await client.call_tool(tool.name, {"n": 1})).content[0].text


async def test_over_http_each_user_has_their_own(app, shop, home):
    with serve_http(home, list_saved_tools=True) as server:
        async with server.connect("ada", GENERATIONS[1]) as ada, server.connect("bob") as bob:
            async with ada.client.listen(tools_list_changed=True) as changes:
                await ada.call("tool_save", name="announce", code=ANNOUNCE)
                await asyncio.wait_for(anext(changes), 20)
            assert (await ada.client.list_tools()).tools[-1].name == "saved_announce"
            assert (await ada.call("saved_announce"))["data"] == 1
            assert (await bob.client.list_tools()).tools[-1].name != "saved_announce"
            assert "offers no tool" in await bob.refused("saved_announce")

        token = run_cli(home, "token", "create", "ada", "--no-approve").stdout.strip()
        async with httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {token}"}, timeout=PATIENCE_SECONDS
        ) as http:
            address = f"{server.url}/saved/announce/schedules"
            assert (await http.post(address, data={"cron": YEARLY})).status_code == 403
    assert await app.schedules.all("ada") == []
