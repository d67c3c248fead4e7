"""Several processes on one database, and what happens when one dies."""

import asyncio
import contextlib
import itertools
import json
import signal
import time

import psutil
import pytest
from sqlalchemy import Connection, update

from runwright import InvalidInput
from runwright.notebooks.model import NewCell
from runwright.store.tables import notebooks as tables
from tests.support.postgres import own_postgres, postgres_programs
from tests.support.server import RUNWRIGHT, environment, eventually

pytestmark = pytest.mark.anyio

FOREVER = "import time\nprint('so far', flush=True)\ntime.sleep(600)"
CELLS = {"set": "n = 1", "add": "n += 1; n", "forever": FOREVER}
IDS = ("dev-local", "book")


class Server:
    """A server that a test can kill, with just enough of a client."""

    def __init__(self, process):
        self.process = process
        self._numbers = itertools.count()

    def send(self, method, **params):
        message = {"jsonrpc": "2.0", "id": next(self._numbers), "method": method, "params": params}
        self.process.stdin.write(json.dumps(message).encode() + b"\n")

    async def call(self, tool, **arguments):
        self.send("tools/call", name=tool, arguments=arguments)
        return json.loads(await self.process.stdout.readline())["result"]["structuredContent"]


@contextlib.asynccontextmanager
async def server_on(home, **settings):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *RUNWRIGHT, "serve", stdin=pipe, stdout=pipe, env=environment(home, **settings)
    )
    try:
        server = Server(process)
        client = {"name": "test", "version": "1"}
        server.send("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)
        await process.stdout.readline()
        process.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
        yield server
    finally:
        process.stdin.close()
        await process.wait()


async def create_book(notebooks):
    cells = [NewCell(type="code", id=name, content=content) for name, content in CELLS.items()]
    await notebooks.create(IDS[0], "Shared", "python", cells=cells, notebook_id=IDS[1])


async def stored(notebooks, state, cell_id="forever"):
    """The long cell's output, once the feed of changes shows it in that state."""
    since = 0
    while True:
        changes = await notebooks.changes(*IDS, since)
        since = changes.notebook.revision
        for output in (cell.output for cell in changes.cells if cell.id == cell_id):
            if output and (output.state, output.stdout) == (state, "so far\n"):
                return output
        await asyncio.sleep(0.05)


async def test_servers_started_together_and_then_killed_lose_no_edit(home, make_app):
    created = asyncio.Future()

    async def edit(name):
        async with server_on(home) as server:
            own = await server.call("notebook_create", title=name, language="javascript")
            if not created.done():
                created.set_result(own["session"]["sessionId"])
            for n in range(25):
                cell = {"type": "code", "content": f"{name}{n}"}
                await server.call("cell_create", sessionId=await created, **cell)
            server.process.kill()

    await asyncio.gather(*map(edit, "abc"))
    cells = await make_app().notebooks.cells("dev-local", await created)
    for name in "abc":
        own = [cell.content for cell in cells if cell.content[0] == name]
        assert own == [f"{name}{n}" for n in range(25)]
    assert len({cell.filename for cell in cells}) == 75


async def test_work_is_forwarded_to_the_process_with_the_kernel(make_app, database_url, home):
    holder, other = (make_app(database_url=database_url) for _ in range(2))
    await create_book(holder.notebooks)
    await holder.notebooks.execute(*IDS, "set")
    notebooks = other.notebooks
    assert (await notebooks.execute(*IDS, "add")).value == "2"

    running = asyncio.create_task(holder.notebooks.execute(*IDS, "forever", 200))
    await stored(notebooks, "running")
    await notebooks.stop(*IDS, "forever")
    assert (await running).stopped

    running = asyncio.create_task(notebooks.execute(*IDS, "forever", 200))
    await stored(notebooks, "running")
    running.cancel()
    assert (await stored(notebooks, "finished")).stopped

    with pytest.raises(InvalidInput, match="not a package"):
        await notebooks.install(*IDS, ["./here"])
    assert (await notebooks.execute(*IDS, "add")).value == "3"
    assert (holder.sandbox.live_kernels, other.sandbox.live_kernels) == (1, 0)

    await notebooks.restart(*IDS)
    fresh = await notebooks.execute(*IDS, "add")
    assert (fresh.error.name, fresh.notice) == ("NameError", None)
    assert (holder.sandbox.live_kernels, other.sandbox.live_kernels) == (0, 1)

    await holder.notebooks.delete(*IDS)
    assert other.sandbox.live_kernels == 0
    assert list((home / "notebooks").iterdir()) == []


async def test_of_two_that_start_at_once_one_gets_the_kernel(make_app, database_url):
    apps = [make_app(database_url=database_url) for _ in range(2)]
    await create_book(apps[0].notebooks)
    await asyncio.gather(*(app.notebooks.execute(*IDS, "set") for app in apps))
    assert sorted(app.sandbox.live_kernels for app in apps) == [0, 1]


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGTERM", "end of input", "another machine"])
async def test_the_holder_dies_in_the_middle_of_a_cell(make_app, home, tmp_path, request, ending):
    settings, its_home = {}, home
    if ending == "another machine":
        settings = {"database_url": request.getfixturevalue("postgres_url"), "process_timeout": 3}
        its_home = tmp_path / "elsewhere"
    notebooks = make_app(**settings).notebooks
    await create_book(notebooks)
    async with server_on(its_home, **settings) as holder:
        assert (await holder.call("cell_execute", sessionId="book", cellId="set"))["success"]
        running = asyncio.create_task(notebooks.execute(*IDS, "forever", 200))
        await stored(notebooks, "running")
        children = psutil.Process(holder.process.pid).children(recursive=True)
        if ending != "end of input":
            holder.process.send_signal(getattr(signal, ending, signal.SIGKILL))
    output = await running
    assert (output.state, output.stdout, output.success) == ("interrupted", "so far\n", False)
    assert (await notebooks.output(*IDS, "forever")).state == "interrupted"
    assert children
    assert await asyncio.to_thread(lambda: psutil.wait_procs(children, timeout=30)[1]) == []

    taken_over = await notebooks.execute(*IDS, "add")
    if ending in ("SIGTERM", "end of input"):
        assert taken_over.success and "are back" in taken_over.notice
    else:
        assert taken_over.error.name == "NameError"
        assert "variables are gone" in taken_over.notice
    assert (await notebooks.execute(*IDS, "set")).notice is None


async def test_a_cell_that_nobody_waits_for_is_found_interrupted(make_app, home):
    notebooks = make_app().notebooks
    await create_book(notebooks)
    async with server_on(home) as holder:
        arguments = {"sessionId": "book", "cellId": "forever"}
        holder.send("tools/call", name="cell_execute", arguments=arguments)
        await stored(notebooks, "running")
        holder.process.kill()
    assert "interrupted" in (await stored(notebooks, "interrupted")).stderr


@pytest.mark.slow
async def test_variables_are_kept_at_whichever_moment_after_a_cancel_the_app_closes(make_app):
    async def slow_each_turn():
        """Threads and the kernel then answer within one turn of the loop."""
        while True:
            time.sleep(0.02)
            await asyncio.sleep(0)

    app = make_app()
    await create_book(app.notebooks)
    await app.notebooks.execute(*IDS, "set")
    for turns in range(30):
        assert (await app.notebooks.execute(*IDS, "add")).success
        running = asyncio.create_task(app.notebooks.execute(*IDS, "forever"))
        await stored(app.notebooks, "running")
        slowing = asyncio.create_task(slow_each_turn())
        running.cancel()
        for _ in range(turns):
            await asyncio.sleep(0)
        await app.aclose()
        slowing.cancel()
        app = make_app()


def waiting_for_go(home):
    """A cell that notes each run, and ends when the test creates the file that this gives."""
    source = (
        "import os, time\nprint('so far', flush=True)\nopen('runs', 'a').write('x')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n6 * 7"
    )
    return source, home / "notebooks" / "book" / "work" / "go"


async def test_a_holder_that_was_taken_for_dead_stores_nothing(make_app, home, database_url):
    app = make_app(database_url=database_url)
    await create_book(app.notebooks)
    source, go = waiting_for_go(home)
    await app.notebooks.update_cell(*IDS, "forever", source)
    running = asyncio.create_task(app.notebooks.execute(*IDS, "forever", 200))
    await stored(app.notebooks, "running")
    await app.db.write(Connection.execute, update(tables.notebooks).values(kernel_owner="another"))
    go.touch()
    output = await running
    assert output.value == "42" and "wasn't stored" in output.notice
    assert (await app.notebooks.output(*IDS, "forever")).value is None


@pytest.mark.skipif(not postgres_programs(), reason="needs Postgres's programs")
@pytest.mark.parametrize("is_relayed", [False, True])
async def test_a_cell_that_ends_while_postgres_is_down_gives_its_result(
    make_app, home, monkeypatch, caplog, is_relayed
):
    monkeypatch.setattr("runwright.notebooks.execution.writer.STORE_SECONDS", 0.1)
    with own_postgres() as cluster:
        holder, other = (make_app(database_url=cluster.url) for _ in range(2))
        await create_book(holder.notebooks)
        source, go = waiting_for_go(home)
        await holder.notebooks.update_cell(*IDS, "forever", source)
        await holder.notebooks.execute(*IDS, "set")
        notebooks = (other if is_relayed else holder).notebooks
        running = asyncio.create_task(notebooks.execute(*IDS, "forever", 200))
        await stored(notebooks, "running")
        await asyncio.to_thread(cluster.crash)
        go.touch()

        async def has_noticed():
            return "Waiting for the database" in caplog.text

        await (eventually(has_noticed) if is_relayed else running)
        await asyncio.to_thread(cluster.start)
        output = await running
        assert (output.success, output.value) == (True, "42")
        assert is_relayed or "ran, but its output wasn't stored" in output.notice
        assert (await stored(notebooks, "finished")).value == "42"
        assert go.with_name("runs").read_text() == "x"
