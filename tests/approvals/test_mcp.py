"""What an agent is told of calls that wait, and the dialogs of its host."""

import asyncio
import json
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from mcp_types import ElicitResult

from runwright.testing import ModelServer
from tests.approvals.support import GATHERING, answer, post, source, waiting
from tests.planner.support import finish, tool
from tests.support import npm
from tests.support.server import GENERATIONS, RUNWRIGHT, environment, eventually, serve, serve_http
from tests.web.support import new_notebook

pytestmark = pytest.mark.anyio

MODERN = GENERATIONS[1]
APPROVE = {"decision": "approve"}
SETTINGS = {"user": "ada", "tool_search": "keyword"}


class Person:
    """Fills in each dialog with the next reply: a form's content, an action, or None to hang."""

    def __init__(self):
        self.replies, self.messages = [], []

    async def __call__(self, context, params):
        self.messages.append(params.message)
        if (reply := self.replies.pop(0)) is None:
            await asyncio.Event().wait()
        if reply == "decline":
            await asyncio.sleep(1.1)  # The time that a person needs.
        if isinstance(reply, str):
            return ElicitResult(action=reply)
        return ElicitResult(action="accept", content=APPROVE | reply)


def returning(*texts):
    calls = ", ".join(map(post, texts))
    return source(f"return [each['error'] for each in await asyncio.gather({calls})]")


async def test_an_agent_is_told_what_waits_and_follows_it(app, shop, home):
    async with serve(home, **SETTINGS) as agent:
        names = [each.name for each in (await agent.client.list_tools()).tools]
        assert not [name for name in names if "approv" in name]
        plan = await agent.call("code_run", code=source(f"for _ in range(2): await {post('hi')}"))
        (first,) = await waiting(app)
        assert plan["state"] == "waiting" and "runwright approvals review --home" in plan["message"]
        assert plan["approvals"] == [
            first.model_dump(include={"id", "server", "tool", "arguments"})
        ]
        ids = {"executionId": plan["executionId"]}
        assert (await agent.call("code_result", **ids, wait=0.3))["state"] == "waiting"
        following = asyncio.create_task(agent.call("code_result", **ids, wait=60))
        await answer(app, first)
        assert (await following)["approvals"][0]["id"] != first.id
        await agent.call("code_result", **ids, stop=True)
        await waiting(app, 0)

        book, (cell, behind) = await new_notebook(agent, source(f"await {post('cell')}"), "1 + 1")
        ran = await agent.call("cell_execute", sessionId=book, cellId=cell)
        queued = await agent.call("cell_execute", sessionId=book, cellId=behind)
        assert ran["state"] == queued["state"] == "waiting" and "cell_output" in ran["message"]
        (asked,) = await waiting(app)
        assert (asked.notebook_id, asked.cell_id) == (book, cell)
        await answer(app, asked)
        assert (await agent.call("cell_output", sessionId=book, cellId=behind, wait=60))["value"]

        script = "import { callTool } from 'runwright'\n"
        script += "await callTool('shop', 'post', {channel: '#a', text: 'ts'})"
        new = {"type": "code", "content": script, "filename": "a.ts", "run": True}
        ids = {"sessionId": book}
        ids["cellId"] = (await agent.call("cell_create", **ids, **new))["cell"]["id"]
        assert (await agent.call("cell_output", **ids, wait=0))["state"] == "waiting"
        await agent.call("cell_stop", **ids)
        await waiting(app, 0)
    assert shop.posts == ["hi", "cell"]


async def test_a_cell_in_another_process_is_followed_too(app, shop, home):
    async with serve(home, **SETTINGS) as agent:
        book, (warm, _) = await new_notebook(agent, "1", source(f"await {post('there')}"))
        await app.notebooks.execute("ada", book, warm)
        ran = await agent.call("notebook_execute", sessionId=book)
        ids = {"executionId": ran["executionId"]}
        assert (
            ran["state"] == (await agent.call("code_result", **ids, wait=0))["state"] == "waiting"
        )
        await answer(app, *await waiting(app))
        assert (await agent.call("code_result", **ids, wait=60))["success"]


@asynccontextmanager
async def connected(home, transport, generation, person, **settings):
    if transport == "stdio":
        async with serve(home, generation=generation, dialog=person, **settings) as agent:
            yield agent
    else:
        with serve_http(home, **settings) as server:
            async with server.connect(generation=generation, dialog=person) as agent:
                yield agent


@pytest.mark.parametrize(("transport", "generation"), [("stdio", "legacy"), ("http", MODERN)])
async def test_the_host_asks_the_person(app, shop, home, transport, generation):
    person = Person()
    with ModelServer(lambda _request: finish()) as model:
        async with connected(
            home, transport, generation, person, program=GATHERING, **SETTINGS, **model.settings
        ) as agent:
            person.replies = [{"deny": "4"}, {"deny": "2", "reason": "Not that"}]
            ran = await agent.call("code_run", code=returning("a", "b\u202e", "c"))
            assert sorted(map(str, ran["result"])) == [
                "Denied by the user: Not that",
                *["None"] * 2,
            ]
            assert r'"b\u202e"' in person.messages[0] and "from 1 to 3" in person.messages[1]

            person.replies = [{"arguments": '{"text": 5}'}, {"arguments": '{"text": "edited"}'}]
            book, _ = await new_notebook(agent)
            new = {"type": "code", "content": source(f"(await {post('cell')})['outcome']")}
            ran = await agent.call("cell_create", sessionId=book, run=True, **new)
            assert ran["value"] == "'ok'" and "don't fit" in person.messages[-1]
            assert (await agent.call("notebook_open", sessionId=book))["session"]["cellCount"] == 1

            person.replies = ["decline", {"next_calls": "2"}]
            loop = source(f"return [(await {post('loop')})['outcome'] for _ in range(4)]")
            assert (await agent.call("code_run", code=loop))["result"] == ["refused", *["ok"] * 3]

            person.replies = ["cancel"]
            assert (await agent.call("notebook_execute", sessionId=book))["state"] == "waiting"
            await answer(app, *await waiting(app), approve=False)

            ran = await agent.call("code_run", code=returning("too long to show" * 2000))
            assert ran["state"] == "waiting" and "arguments" not in ran["approvals"][0]
            await answer(app, *await waiting(app), approve=False)

            person.replies = [{"fixed": "channel"}]
            model.queue(*[tool("shop", "post", channel="#a", text=text) for text in "xy"])
            run_id = (await agent.call("agent_run", task="Post"))["run_id"]
            ended = await agent.call("smartspawn_run_result", run_id=run_id, wait_seconds=60)
            assert ended["status"] == "completed" and not person.replies
    assert shop.posts[2:] == ["edited", "loop", "loop", "loop", "x", "y"]
    assert (await app.tools.for_user("ada").calls())[1].approved_via == "dialog"


async def test_a_dialog_that_hangs_gives_way(app, shop, home):
    person = Person()
    person.replies = [None] * 3
    async with serve(home, dialog=person, **SETTINGS) as agent:
        running = asyncio.create_task(agent.call("code_run", code=returning("page")))
        await eventually(lambda: person.messages)
        await answer(app, *await waiting(app))
        assert (await running)["result"] == [None]

        running = asyncio.create_task(agent.call("code_run", code=returning("given up")))
        await eventually(lambda: person.messages[1:])
        running.cancel()
        await waiting(app, 0)
    async with serve(home, dialog=person, elicitation_timeout=0.1, **SETTINGS) as agent:
        assert (await agent.call("code_run", code=returning("silence")))["state"] == "waiting"
        await waiting(app)
    assert shop.posts == ["page"]


@pytest.mark.slow
async def test_many_rounds_end_in_a_result_that_can_be_followed(shop, home):
    person = Person()
    person.replies = [{}] * 10
    async with serve(home, generation=MODERN, dialog=person, **SETTINGS) as agent:
        ran = await agent.call("code_run", code=source(f"for _ in range(10): await {post('hi')}"))
        assert ran["state"] == "waiting"
        assert (await agent.call("code_result", executionId=ran["executionId"], wait=60))["success"]
    assert len(shop.posts) == 10


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_a_task_asks_for_input(shop, home, generation):
    person = Person()
    person.replies = [{}]
    options = {"generation": generation, "tasks": True, "dialog": person, "task_after": 0.01}
    async with serve(home, **options, **SETTINGS) as agent:
        wanted = {"name": "code_run", "arguments": {"code": returning("hi")}}
        wanted |= {"task": {}} if generation == "legacy" else {}
        made = await agent.request("tools/call", **wanted)
        ids = {"taskId": made.get("task", made)["taskId"]}

        async def has(status):
            return (task := await agent.request("tasks/get", **ids))["status"] == status and task

        task = await eventually(lambda: has("input_required"))
        assert "shop.post waits" in task["statusMessage"]
        if generation == "legacy":
            await agent.request("tasks/result", **ids)
        else:
            answers = {
                key: {"action": "accept", "content": APPROVE} for key in task["inputRequests"]
            }
            for _ in range(2):
                await agent.request("tasks/update", **ids, inputResponses=answers)
        await eventually(lambda: has("completed"))
    assert shop.posts == ["hi"]


async def test_only_the_users_own_token_that_may_approve_brings_an_answer(app, shop, home):
    person = Person()
    options = {"generation": MODERN, "dialog": person}
    with serve_http(home, **SETTINGS) as server:
        async with (
            server.connect(can_approve=False, **options) as agent,
            server.connect("bob", **options) as bob,
            server.connect(dialog=person) as legacy,
        ):
            ran = await agent.call("code_run", code=returning("hi"))
            assert f"{server.url}/approvals" in ran["message"]
            assert (await legacy.call("code_run", code=returning("hi")))["state"] == "waiting"
            answers = {ran["approvals"][0]["id"]: ElicitResult(action="accept", content=APPROVE)}
            for each, state in [(agent, "{}"), (bob, "{}"), (agent, "not ours")]:
                result = await each.client.call_tool(
                    "notebook_list", input_responses=answers, request_state=state
                )
                assert result.is_error == (state != "{}")
            assert len(await app.approvals.pending("ada")) == 2
    assert not shop.posts and not person.messages


@pytest.mark.slow
def test_the_typescript_client_shows_the_dialog(shop, home, tmp_path):
    (tmp_path / "node_modules").symlink_to(
        npm.install("@modelcontextprotocol/sdk") / "node_modules"
    )
    script = shutil.copy(Path(__file__).with_name("dialog.mjs"), tmp_path)
    command = ["node", script, returning("a", "b"), *RUNWRIGHT, "serve"]
    printed = subprocess.check_output(command, env=environment(home, **SETTINGS), timeout=90)
    assert json.loads(printed) == {"dialogs": 1, "result": [None, None]}
