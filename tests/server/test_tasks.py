"""MCP tasks, in both generations."""

from contextlib import AsyncExitStack

import anyio
import pytest
from mcp import MCPError

from tests.server.sample import OPTIONS
from tests.server.sample.gate import Gate
from tests.support.server import GENERATIONS, TASKS_EXTENSION, eventually, serve, serve_http
from tests.support.tasks import TaskClient

pytestmark = pytest.mark.anyio
LEGACY, MODERN = GENERATIONS


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_http(tmp_path_factory.mktemp("home"), max_tasks_per_user=2, **OPTIONS) as server:
        yield server


@pytest.fixture
async def connect(server, request):
    """Each test has users of its own."""
    async with AsyncExitStack() as stack:

        async def connect(generation, user="ada", to=server):
            opening = to.connect(f"{user}-{request.node.name}", generation, tasks=True)
            return TaskClient(await stack.enter_async_context(opening))

        yield connect


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_call_now_fetch_later(connect, generation, gate):
    tasks = await connect(generation)
    task_id = await tasks.start("gate", **gate.arguments)
    await gate.reached()
    working = await tasks.get(task_id)
    assert (working["status"], working["statusMessage"]) == ("working", "At the gate")
    gate.open()
    for later in GENERATIONS:
        result = await (await connect(later)).result(task_id)
        assert result["structuredContent"] == {"value": "through"}
    assert (await tasks.get(task_id))["status"] == "completed"


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_cancelling_stops_the_work(connect, generation, gate):
    tasks = await connect(generation)
    task_id = await tasks.start("gate", **gate.arguments)
    await gate.reached()
    await tasks.cancel(task_id)
    await gate.cleaned_up()
    assert (await tasks.get(task_id))["status"] == "cancelled"


async def test_legacy_rules(connect):
    tasks = await connect(LEGACY)
    client = tasks.session.client
    assert client.server_capabilities.tasks.requests.tools.call is not None
    support = {tool.name: tool.execution for tool in (await client.list_tools()).tools}
    assert (support["gate"].task_support, support["echo"]) == ("optional", None)
    with pytest.raises(MCPError, match="trouble, gate"):
        await tasks.start("echo", text="")

    refused = await tasks.start("trouble", kind="unknown")
    result = await tasks.result(refused)
    assert result["isError"]
    assert result["_meta"]["io.modelcontextprotocol/related-task"] == {"taskId": refused}
    assert (await tasks.get(refused))["status"] == "failed"
    with pytest.raises(MCPError, match="can't be cancelled"):
        await tasks.cancel(refused)

    pictured = await tasks.start("trouble", kind="image")
    assert (await tasks.result(pictured))["content"][1]["data"] == "aGk="
    listed = (await tasks.session.request("tasks/list"))["tasks"]
    assert [task["taskId"] for task in listed] == [pictured, refused]
    older = (await tasks.session.request("tasks/list", cursor=pictured))["tasks"]
    assert [task["taskId"] for task in older] == [refused]
    with pytest.raises(MCPError, match="no cursor"):
        await tasks.session.request("tasks/list", cursor="junk")


async def test_modern_rules(server, connect, gate):
    tasks = await connect(MODERN)
    discovered = await tasks.session.request("server/discover")
    assert discovered["capabilities"]["extensions"] == {TASKS_EXTENSION: {}}
    task_id = await tasks.start("gate", **gate.arguments)
    updated = await tasks.session.request("tasks/update", taskId=task_id, inputResponses={})
    assert updated["resultType"] == "complete"
    with pytest.raises(MCPError, match="Method not found"):
        await tasks.session.request("tasks/result", taskId=task_id)
    gate.open()
    await tasks.result(task_id)
    await tasks.cancel(task_id)
    assert (await tasks.get(task_id))["status"] == "completed"

    async with server.connect(generation=MODERN) as undeclared:
        with pytest.raises(MCPError) as refusal:
            await undeclared.request("tasks/get", taskId=task_id)
    assert refusal.value.code == -32021


async def test_quick_work_needs_no_task_under_the_extension(home):
    async with serve(home, generation=MODERN, tasks=True, task_after=60, **OPTIONS) as session:
        assert await session.call("trouble", kind="nan") == {"value": None}


async def test_a_task_expires_only_after_it_has_ended(connect, gate):
    tasks = await connect(LEGACY)
    call = {"name": "gate", "arguments": gate.arguments, "task": {"ttl": 1}}
    task_id = (await tasks.session.request("tools/call", **call))["task"]["taskId"]
    await gate.reached()
    await anyio.sleep(0.05)
    assert (await tasks.get(task_id))["status"] == "working"
    gate.open()

    async def is_gone():
        return not (await tasks.session.request("tasks/list"))["tasks"]

    await eventually(is_gone)
    with pytest.raises(MCPError, match="expired"):
        await tasks.get(task_id)


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_another_users_task_looks_like_none(connect, generation, gate):
    ada, bob = await connect(generation), await connect(generation, "bob")
    task_id = await ada.start("gate", **gate.arguments)
    own_methods = {LEGACY: "tasks/result", MODERN: "tasks/update"}
    for method in ("tasks/get", "tasks/cancel", own_methods[generation]):
        errors = []
        for wanted in (task_id, "0" * len(task_id)):
            with pytest.raises(MCPError) as refusal:
                await bob.session.request(method, taskId=wanted)
            errors.append(refusal.value.error)
        assert errors[0] == errors[1]
    assert (await (await connect(LEGACY, "bob")).session.request("tasks/list"))["tasks"] == []
    gate.open()
    assert not (await ada.result(task_id))["isError"]


async def test_working_tasks_are_limited_for_each_user(connect, gate):
    ada, bob = await connect(LEGACY), await connect(LEGACY, "bob")
    started = [await ada.start("gate", **gate.arguments) for _ in range(2)]
    with pytest.raises(MCPError, match="--max-tasks-per-user"):
        await ada.start("gate", **gate.arguments)
    await bob.start("gate", **gate.arguments)
    gate.open()
    await ada.result(started[0])
    await ada.result(started[1])
    await ada.start("gate", **gate.arguments)


async def test_any_server_answers_for_a_task(connect, home, database_url, tmp_path):
    finished, cancelled, killed = (Gate(tmp_path / name) for name in "abc")
    options = {**OPTIONS, "database_url": database_url}
    with serve_http(home, **options) as first, serve_http(home, **options) as second:
        here, there = await connect(MODERN, to=first), await connect(MODERN, to=second)
        ids = [await here.start("gate", **each.arguments) for each in (finished, cancelled, killed)]

        async def progress():
            return (await there.get(ids[0])).get("statusMessage")

        assert await eventually(progress) == "At the gate"
        finished.open()
        await here.result(ids[0])
        await there.cancel(ids[1])
        await cancelled.cleaned_up()
        first.process.kill()
        first.process.wait()

        after = [await there.get(task_id) for task_id in ids]
    assert [task["status"] for task in after] == ["completed", "cancelled", "failed"]
    assert after[0]["result"]["structuredContent"] == {"value": "through"}
    assert "interrupted" in after[2]["error"]["message"]


async def test_on_stdio_tasks_outlast_the_server(home, tmp_path):
    finished, unfinished = Gate(tmp_path / "a"), Gate(tmp_path / "b")
    async with serve(home, generation=MODERN, tasks=True, **OPTIONS) as session:
        tasks = TaskClient(session)
        ids = [await tasks.start("gate", **each.arguments) for each in (finished, unfinished)]
        finished.open()
        await tasks.result(ids[0])
    async with serve(home, tasks=True, **OPTIONS) as session:
        tasks = TaskClient(session)
        assert (await tasks.result(ids[0]))["structuredContent"] == {"value": "through"}
        assert "interrupted" in (await tasks.result(ids[1]))["content"][0]["text"]
        assert not (await tasks.result(await tasks.start("trouble", kind="nan")))["isError"]
