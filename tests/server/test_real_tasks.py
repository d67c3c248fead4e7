"""Cells and runs as tasks, through a crash."""

import threading

import pytest

from runwright.testing import Answer, ModelServer
from tests.support.server import GENERATIONS, eventually, serve, serve_http
from tests.support.tasks import TaskClient

pytestmark = pytest.mark.anyio

LEGACY, MODERN = GENERATIONS
ENDLESS = "print('begun', flush=True)\nimport time\ntime.sleep(600)"


@pytest.fixture
def answer_now():
    return threading.Event()


@pytest.fixture
def models(answer_now):
    with ModelServer(lambda _request: Answer("Late", gate=answer_now)) as server:
        yield server


async def start_endless_cell(tasks):
    """The task's id and the cell's, once it runs. The variable `kept` was set before it."""
    session = tasks.session
    created = await session.call("notebook_create", title="Task", language="python")
    new = {"sessionId": created["session"]["sessionId"], "type": "code"}
    await session.call("cell_create", **new, content="kept = 1", run=True)
    cell = (await session.call("cell_create", **new, content=ENDLESS))["cell"]
    ids = {"sessionId": new["sessionId"], "cellId": cell["id"]}
    task_id = await tasks.start("cell_execute", **ids, timeout=600)

    async def has_begun():
        return (await session.call("cell_output", **ids))["stdout"]

    await eventually(has_begun)
    return task_id, ids


async def start_run(tasks, models):
    """The task's id, once the model has been asked."""
    task_id = await tasks.start("smartspawn_run_create", task="Take your time", mode="single")

    async def was_asked():
        return models.requests

    await eventually(was_asked)
    return task_id


async def test_cancelling_a_task_stops_its_cell_or_run(home, models):
    async with serve(home, tasks=True, env=models.env) as session:
        tasks = TaskClient(session)
        cell_task, ids = await start_endless_cell(tasks)
        assert (await tasks.cancel(cell_task))["status"] == "cancelled"
        next_cell = await session.call("cell_update", **ids, content="kept", run=True)
        assert next_cell["value"] == "1"

        run_task = await start_run(tasks, models)
        assert (await tasks.cancel(run_task))["status"] == "cancelled"
        (run,) = (await session.call("smartspawn_run_list"))["runs"]
        assert run["status"] == "canceled"

        refused = await tasks.start("smartspawn_run_create", task=" ", mode="single")
        assert (await tasks.get(refused))["status"] == "failed"
        assert "empty" in (await tasks.result(refused))["content"][0]["text"]


async def test_after_a_crash_a_run_goes_on_and_a_cell_is_interrupted(home, models, answer_now):
    with serve_http(home, env=models.env) as server:
        async with server.connect("ada", MODERN, tasks=True) as session:
            tasks = TaskClient(session)
            run_task = await start_run(tasks, models)
            assert (await tasks.get(run_task))["status"] == "working"
        async with server.connect("ada", LEGACY, tasks=True) as session:
            cell_task, ids = await start_endless_cell(TaskClient(session))
        server.process.kill()
    answer_now.set()

    with serve_http(home, env=models.env) as server:
        async with server.connect("ada", MODERN, tasks=True) as session:
            tasks = TaskClient(session)
            assert "interrupted" in (await tasks.get(cell_task))["error"]["message"]
            assert (await session.call("cell_output", **ids))["state"] == "interrupted"
            run = (await tasks.result(run_task))["structuredContent"]
        assert (run["status"], run["merged_output"]) == ("completed", "Late")
        assert {"run_id", "created_at"} <= set(run)
        assert {line["user"] for line in server.logs() if line.get("run_id") == run["run_id"]} == {
            "ada"
        }
