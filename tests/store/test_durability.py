"""What a power cut can't undo. SQLite is watched with strace, and Postgres is crashed."""

import os
import re
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest
from sqlalchemy import text

from runwright.errors import DatabaseDown
from runwright.store.durability import LOG_BYTES
from runwright.store.tokens import Tokens
from tests.approvals.support import Shop, answer, call, post, source, waiting
from tests.saved.support import ANNOUNCE, YEARLY, data, save
from tests.support.postgres import own_postgres, postgres_programs
from tests.support.server import RUNWRIGHT, environment, eventually, serve

pytestmark = pytest.mark.anyio
needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")

EVENTS = {
    "w": r"pwrite64\(\d+<.*\.db-wal>",
    "S": r"f(data)?sync\(\d+<.*\.db-wal>",
    "!": r"(write|sendto)\(.*tools/call.*post",
}
WRITE_LOCK, CHECKPOINT_LOCK = "120", "121"
"""The bytes of the -shm file that stand for these locks, by SQLite's file format."""


class Trace:
    """The system calls of a runwright process, without those of the programs that it starts."""

    def __init__(self, file):
        self.file = file
        calls = "trace=pwrite64,fsync,fdatasync,write,sendto,fcntl"
        self.program = ["strace", "-fyqq", "-bexecve", "-s150", f"-e{calls}", f"-o{file}"]
        self.program += RUNWRIGHT
        self._seen = 0

    def lines(self):
        return self.file.read_text().split("\n")[:-1]

    def news(self):
        """A letter for each event since the last look: a log `w`rite, a `S`ync or a post (`!`)."""
        lines = self.lines()
        new, self._seen = lines[self._seen :], len(lines)
        found = (key for line in new for key, call in EVENTS.items() if re.search(call, line))
        return re.sub("w+", "w", "".join(found))


@pytest.fixture
def trace(tmp_path):
    return Trace(tmp_path / "trace")


@needs_strace
async def test_only_writes_wait_for_the_disk(home, trace):
    shop = Shop(home)
    async with serve(home, program=trace.program, confirm="off") as session:

        async def run(code):
            assert (await session.call("code_run", code=source(code)))["success"]

        notebook = (await session.call("notebook_create", title="A", language="python"))["session"]
        trace.news()

        await run("await call_tool('shop', 'look')")
        cell = {"type": "code", "content": source("await call_tool('shop', 'look')"), "run": True}
        await session.call("cell_create", sessionId=notebook["sessionId"], **cell)
        assert trace.news() == "w"

        await run(f"await {post('one')}\nawait {post('two')}")
        assert re.fullmatch("w?(wSw?!){2}w?", trace.news())

        await run(f"await asyncio.gather(*({post('many')} for _ in range(20)))")
        assert re.match(r"wS", trace.news())

        await session.call("tool_save", name="announce", code=ANNOUNCE)
        trace.news()
        await session.call("schedule_create", tool="announce", cron="* * * * * *")
        await eventually(lambda: "hi 2" in shop.posts)
        # One sync is for the tick, the run and its write, and the next for its end and its state.
        assert re.search(r"wSw?!(w?S){2,}w?!", trace.news())


@needs_strace
async def test_a_revoked_token_is_on_disk(home, trace, make_app):
    app = make_app()  # It keeps the log open, so the command's exit doesn't checkpoint.
    token = await Tokens(app.db).create("ada")
    command = [*trace.program, "token", "revoke", token.id]
    subprocess.run(command, env=environment(home), check=True, capture_output=True)
    assert trace.news() == "wS"


@needs_strace
async def test_no_checkpoint_runs_beside_a_writer(home, trace):
    """That is the condition of SQLite's WAL-reset bug."""
    async with serve(home, program=trace.program) as session:
        notebook = (await session.call("notebook_create", title="A"))["session"]["sessionId"]
        for _ in range(40):
            cell = {"type": "markdown", "content": os.urandom(100_000).hex()}
            await session.call("cell_create", sessionId=notebook, **cell)
        assert (home / "runwright.db-wal").stat().st_size < 2 * LOG_BYTES
        locks = r"(\d+) +fcntl\(\d+<.*-shm>, F_SETLK, \{l_type=(\w+),.* l_start=(\d+), l_len=1\}"
        writer, checkpoints = None, []
        for thread, kind, byte in re.findall(locks, "\n".join(trace.lines())):
            if byte == WRITE_LOCK:
                writer = thread if kind == "F_WRLCK" else None
            elif byte == CHECKPOINT_LOCK:
                checkpoints.append(writer == thread)
    assert checkpoints and all(checkpoints)


async def test_what_stops_or_prevents_a_write_is_synced(home, make_app, monkeypatch):
    async def is_synced(change):
        syncs = []
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", syncs.append)
            await change
        return any(file.name.endswith("-wal") for file in syncs)

    Shop(home)
    app = make_app(confirm="writes")
    posting = call(app)
    (rule,) = (await answer(app, *await waiting(app), always=True)).rules
    await posting
    assert await is_synced(app.approvals.revoke("ada", [rule.id]))

    counting = "from sandbox_py import state\ndef main(): state['n'] = state.get('n', 0) + 1"
    assert await is_synced(save(app, "count", counting))
    assert await is_synced(data(app, "count"))
    schedule = await app.schedules.create("ada", "count", YEARLY)
    assert await is_synced(app.schedules.pause("ada", schedule.schedule_id))

    await save(app, "hang", "import threading\ndef main(): threading.Event().wait()")
    run_id = await app.saved.start("ada", "hang", {})
    assert await is_synced(app.runs.cancel("ada", run_id))


async def test_a_write_that_cannot_be_synced_is_not_sent(home, make_app, monkeypatch):
    def fail(_file):
        raise OSError(5, "Input/output error")

    shop, app = Shop(home), make_app(confirm="off")
    assert (await call(app, "look"))["successful"]
    monkeypatch.setattr(os, "fsync", fail)
    result = await call(app)
    assert result["outcome"] == "refused" and "Input/output error" in result["error"]
    assert shop.posts == []


async def test_a_restored_copy_gets_its_log_back(home, make_app, tmp_path):
    make_app().db.close()
    (copy := tmp_path / "copy").mkdir()
    with closing(sqlite3.connect(home / "runwright.db")) as database:
        database.execute("VACUUM INTO ?", [str(copy / "runwright.db")])
    Shop(copy)
    assert (await call(make_app(home=copy, confirm="off")))["successful"]


@pytest.mark.skipif(not postgres_programs(), reason="needs Postgres's programs")
async def test_a_write_outlasts_a_crash_of_a_postgres_that_commits_lazily(home, make_app):
    def tools_called(connection):
        return connection.scalars(text("SELECT tool FROM tool_calls")).all()

    Shop(home)
    with own_postgres() as cluster:
        app = make_app(
            database_url=f"{cluster.url}?options=-csynchronous_commit=off", confirm="off"
        )
        with app.db.reading() as connection:
            query = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"
            flusher = connection.scalar(text(query))
        os.kill(flusher, signal.SIGSTOP)  # Lazy commits now stay in the server's memory.
        assert (await call(app))["successful"]
        assert (await call(app, "look"))["successful"]
        assert len(await app.tools.for_user("ada").calls()) == 2
        os.kill(flusher, signal.SIGKILL)  # The server takes that for a crash, and recovers.

        async def has_lost_the_read():
            try:
                return "look" not in await app.db.read(tools_called)
            except DatabaseDown:
                return False

        await eventually(has_lost_the_read)
        assert await app.db.read(tools_called) == ["post"]
        await app.aclose()
