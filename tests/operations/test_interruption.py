"""All kinds of operation end alike when their process is killed, and quick ones cost no write."""

import asyncio

import pytest
from sqlalchemy import event

from runwright import Unavailable
from runwright.notebooks.model import NewCell
from tests.notebooks.test_processes import FOREVER, server_on, stored
from tests.support.server import eventually, serve
from tests.support.tasks import TaskClient
from tests.support.timing import freeze

pytestmark = pytest.mark.anyio

IDS = ("dev-local", "book")


async def create(notebooks, **sources):
    cells = [NewCell(type="code", id=name, content=source) for name, source in sources.items()]
    await notebooks.create(IDS[0], "a", "python", cells=cells, notebook_id=IDS[1])


async def until(notebooks, **expected):
    async def matches():
        return dict(await notebooks.activity(*IDS)) == expected

    await eventually(matches)


async def test_a_killed_process_leaves_everything_interrupted(make_app, home, database_url):
    notebooks = make_app(database_url=database_url).notebooks
    await create(notebooks, first="1", slow=FOREVER, queued="2", relayed="3", later="4")
    async with server_on(home, database_url=database_url) as doomed:
        assert (await doomed.call("cell_execute", sessionId="book", cellId="queued"))["success"]
        plan = await doomed.call("code_run", code=FOREVER, timeout=200, wait=0)
        run_all = await doomed.call("notebook_execute", sessionId="book", timeout=200, wait=0)
        await until(notebooks, running=["slow"], queued=["queued", "relayed", "later"])
        for cell_id in ("queued", "relayed"):  # They leave the run of all, and are asked for alone.
            await notebooks.stop(*IDS, cell_id)
        await doomed.call("cell_execute", sessionId="book", cellId="queued", wait=0)
        relayed = asyncio.create_task(notebooks.execute(*IDS, "relayed"))
        await until(notebooks, running=["slow"], queued=["queued", "relayed", "later"])
        # Requests are taken in order, so the relayed cell has been taken once this is answered.
        await notebooks.files(*IDS).list()
        await stored(notebooks, "running", "slow")
        doomed.process.kill()

    assert (await relayed).state == "interrupted"
    for cell_id in ("slow", "queued", "relayed"):
        output = await notebooks.output(*IDS, cell_id, wait=60)
        assert (output.state, output.value) == ("interrupted", None)
    assert (await notebooks.output(*IDS, "slow")).stdout == "so far\n"
    assert (await notebooks.changes(*IDS)).cells[-1].stale == "skipped"
    await until(notebooks, running=[], queued=[])
    async with serve(home, database_url=database_url, tasks=True) as server:
        for task_id in (plan["executionId"], run_all["executionId"]):
            assert "interrupted" in (await server.call("code_result", executionId=task_id))["error"]
            assert (await TaskClient(server).get(task_id))["status"] == "failed"
        listed = (await server.request("tasks/list"))["tasks"]
        assert [task["taskId"] for task in listed] == [run_all["executionId"], plan["executionId"]]


async def test_a_cell_that_its_dying_owner_never_took_runs_here(make_app, home, database_url):
    notebooks = (app := make_app(database_url=database_url)).notebooks
    await create(notebooks, only="6 * 7")
    async with server_on(home, database_url=database_url) as doomed:
        await doomed.call("cell_execute", sessionId="book", cellId="only")
        freeze(doomed.process.pid, app.db)
        running = asyncio.create_task(notebooks.execute(*IDS, "only"))
        try:
            await until(notebooks, running=[], queued=["only"])
        finally:
            doomed.process.kill()
    assert (await running).value == "42"


async def test_a_late_refusal_in_the_kernel_owner_becomes_the_output(make_app, home):
    owner, other = make_app(node=home / "no-node"), make_app(node=home / "no-node")
    await create(owner.notebooks, python="1")
    await owner.notebooks.execute(*IDS, "python")
    script = NewCell(type="code", id="script", filename="a.js", content="1")
    await owner.notebooks.add_cell(*IDS, script)
    with pytest.raises(Unavailable, match="Install Node"):
        await other.notebooks.execute(*IDS, "script")
    assert await other.notebooks.output(*IDS, "script") is None

    operation = other.notebooks.session(*IDS).start_cell("script")
    await other.operations.wait_or_detach(operation, asyncio.sleep(0))
    assert "Install Node" in (await owner.notebooks.output(*IDS, "script", wait=60)).stderr


async def test_a_quick_operation_costs_no_statement(make_app):
    app, statements = make_app(), []
    event.listen(app.db.engine, "before_cursor_execute", lambda *sent: statements.append(sent[2]))
    operation = app.operations.create("ada", "call")
    app.operations.start(operation, lambda: asyncio.sleep(0, 42))
    await app.operations.wait_or_detach(operation, asyncio.wait([operation.task]))
    assert (await operation.result(), statements) == (42, [])

    lasting = app.operations.create("ada", "call")
    app.operations.start(lasting, asyncio.Event().wait)
    await app.operations.wait_or_detach(lasting, asyncio.sleep(0))
    assert any("INSERT INTO operations" in statement for statement in statements)
