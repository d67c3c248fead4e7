"""What spares an agent a turn, on default settings, with the official client as its host."""

import asyncio

import pytest
from mcp_types import ElicitResult

from tests.approvals.support import Shop, answer, post, source, waiting
from tests.support.server import GENERATIONS, eventually, serve
from tests.support.tasks import TaskClient
from tests.web.support import new_notebook

pytestmark = pytest.mark.anyio

LEGACY, MODERN = GENERATIONS
POST = source(f"return (await {post('hi')})['outcome']")


@pytest.fixture
def shop(home):
    return Shop(home)


@pytest.fixture
async def app(make_app):
    return make_app()


async def approving(_context, _form):
    return ElicitResult(action="accept", content={"decision": "approve"})


async def test_a_quick_call_is_no_task_even_if_it_needs_a_dialog(shop, home):
    async with serve(home, generation=MODERN, tasks=True, dialog=approving) as agent:
        ran = await agent.call("code_run", code=source("await asyncio.sleep(0.6); return 1"))
        assert ran["result"] == 1
        assert (await agent.call("code_run", code=POST))["result"] == "ok"
        book, (cell,) = await new_notebook(agent, source(f"(await {post('cell')})['outcome']"))
        assert (await agent.call("cell_execute", sessionId=book, cellId=cell))["value"] == "'ok'"
    assert shop.posts == ["hi", "cell"]


async def test_work_that_is_left_running_counts_towards_the_limit(home):
    endless = {"code": source("await asyncio.sleep(600)"), "wait": 0}
    async with serve(home, generation=MODERN, tasks=True, max_tasks_per_user=1) as agent:
        assert (await agent.call("code_run", **endless))["state"] == "running"
        assert "--max-tasks-per-user" in await agent.refused("code_run", **endless)


@pytest.mark.parametrize("generation", GENERATIONS)
async def test_a_task_works_on_through_an_approval_and_its_wait(app, shop, home, generation):
    code = source(f"await asyncio.sleep(0.5); return (await {post('hi')})['outcome']")
    options = {"generation": generation, "tasks": True, "task_after": 0.05, "user": "ada"}
    async with serve(home, **options) as agent:
        tasks = TaskClient(agent)
        task_id = await tasks.start("code_run", code=code, wait=0.3)
        (asked,) = await waiting(app)

        async def says_so():
            task = await tasks.get(task_id)
            assert task["status"] == "working"
            return "shop.post waits" in task.get("statusMessage", "")

        await eventually(says_so)
        await answer(app, asked)
        assert (await tasks.result(task_id))["structuredContent"]["result"] == "ok"


async def test_with_no_dialog_an_answer_elsewhere_ends_the_same_call(app, shop, home):
    async with serve(home, user="ada") as agent:
        shown = []

        async def on_progress(_done, _total, message):
            shown.append(message)

        arguments = {"code": source(f"for _ in range(2): await {post('hi')}")}
        call = agent.client.call_tool("code_run", arguments, progress_callback=on_progress)
        running = asyncio.create_task(call)
        for count in (1, 2):
            await eventually(lambda n=count: str(shown).count("approvals review") == n)
            await answer(app, *await waiting(app))
        assert (await running).structured_content["success"]

        # The agent's own wait is kept to.
        told = await agent.call("code_run", code=POST, wait=0)
        while told["state"] == "running":
            told = await agent.call("code_result", executionId=told["executionId"], wait=0.2)
        assert told["state"] == "waiting"
    assert shop.posts == ["hi", "hi"]


async def test_a_firing_is_read_without_the_tools_for_runs(shop, home):
    code = "from sandbox_py.servers import shop\nasync def main() -> int:\n    'Greet.'\n"
    code += "    print('Greeting')\n    await shop.post('#a', 'Good morning')\n    return 4711\n"
    async with serve(home, dialog=approving, toolsets="saved") as agent:
        saved = await agent.call("tool_save", name="hi", code=code, schedule={"cron": "0 9 * * *"})
        ids = {"schedule_id": saved["schedule"]["schedule_id"]}
        fired = await agent.call("schedule_update", **ids, run_now=True)
        run = await agent.call("tool_get", run_id=fired["last_run_id"])
        assert run["status"] == "completed"
        assert all(fact in str(run) for fact in ("4711", "Greeting", "Good morning"))
        assert "name, or a firing's run_id" in await agent.refused("tool_get")


async def test_a_call_that_lasts_after_its_dialog_becomes_a_task(app, shop, home, tmp_path):
    (folder := tmp_path / "data").mkdir()
    code = f"""
        import os
        await {post("first")}
        while not os.path.exists('{folder}/go'): await asyncio.sleep(0.02)
        await {post("second")}
        print('both sent')
    """
    approve = {"action": "accept", "content": {"decision": "approve"}}
    options = {"generation": MODERN, "tasks": True, "dialog": approving, "user": "ada"}
    # The call is repeated at another server, as behind a load balancer.
    async with (
        serve(home, **options, mount=folder) as agent,
        serve(home, **options, mount=folder, task_after=0) as other,
    ):
        tasks = TaskClient(other)

        async def repeated_as_task(call):
            asked = await agent.request("tools/call", **call)
            answers = dict.fromkeys(asked["inputRequests"], approve)
            repeat = {"requestState": asked["requestState"], "inputResponses": answers}
            return (await other.request("tools/call", **call, **repeat))["taskId"]

        async def dialog_of_task():
            task = await tasks.get(task_id)
            assert task["status"] in ("working", "input_required")
            return task.get("inputRequests")

        async def result_of_task():
            return (await tasks.get(task_id)).get("result")

        book, (cell,) = await new_notebook(agent, source(code))
        for call in (
            {"name": "code_run", "arguments": {"code": source(code)}},
            {"name": "cell_execute", "arguments": {"sessionId": book, "cellId": cell}},
        ):
            task_id = await repeated_as_task(call)
            (folder / "go").touch()
            answers = dict.fromkeys(await eventually(dialog_of_task), approve)
            await other.request("tasks/update", taskId=task_id, inputResponses=answers)
            assert "both sent" in str((await eventually(result_of_task))["structuredContent"])
            (folder / "go").unlink()
        assert shop.posts == ["first", "second"] * 2

        task_id = await repeated_as_task({"name": "code_run", "arguments": {"code": source(code)}})
        (folder / "go").touch()
        await eventually(dialog_of_task)
        await tasks.cancel(task_id)
        await waiting(app, 0)
    assert shop.posts.count("second") == 2


async def test_a_call_that_waits_for_an_answer_elsewhere_can_become_a_task(app, shop, home):
    options = {"generation": MODERN, "tasks": True, "task_after": 2, "approval_wait": 600}
    async with serve(home, **options, user="ada") as agent:
        tasks = TaskClient(agent)
        task_id = await tasks.start("code_run", code=POST)
        await answer(app, *await waiting(app))
        assert (await tasks.result(task_id))["structuredContent"]["result"] == "ok"
