"""With no crash a kernel behaves as plain Python does, and after one as a new Python does."""

import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runwright.sandbox.broker import Broker
from tests.sandbox.conftest import slow_in_other_jails

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("first", "second", "value"),
    [
        (
            "from subprocess import *\np = Popen(['sort'], stdin=PIPE, stdout=PIPE)",
            "p.communicate(b'b\\na\\n')[0]",
            repr(b"a\nb\n"),
        ),
        (
            "import h5py\nf = h5py.File('a.h5', 'w')",
            "f.close(); h5py.File('a.h5', 'a').mode",
            "'r+'",
        ),
        ("import os", "try: os.wait()\nexcept ChildProcessError: r = 'none'\nr", "'none'"),
        ("import os", "(os.fork() or os._exit(0)) == os.wait()[0]", "True"),
        ("import duckdb", "duckdb.sql('select 1').fetchall()", "[(1,)]"),
        (
            "",
            "r = !python -c 'import duckdb; print(*duckdb.sql(\"select 1\").fetchall()[0])'\nr",
            "['1']",
        ),
    ],
    ids=["pipe", "h5py", "no child", "own child", "duckdb", "duckdb in a child"],
)
async def test_what_one_cell_opens_the_next_can_close(cell, first, second, value):
    assert (await cell(first, timeout=120)).stderr == ""
    assert (await cell(second, timeout=20)).value == value


async def test_a_port_is_free_once_it_is_closed(make_sandbox, jail):
    sandbox = make_sandbox(sandbox=jail, allow_network=True)
    first = "import socket\ns = socket.create_server(('127.0.0.1', 0)); address = s.getsockname()"
    for source in (first, "s.close(); socket.create_server(address).close()"):
        assert (await sandbox.run_python("n", source, broker=Broker("me"))).stderr == ""


async def test_threads_are_left_alone(cell):
    await cell(
        "import numpy, threading\n"
        "local, written, go_on = threading.local(), threading.Event(), True\n"
        "def work():\n"
        "    local.file = open('once', 'w'); local.file.write('x'); written.set()\n"
        "    while go_on: numpy.ones((300, 300)) @ numpy.ones((300, 300)) if busy else wait(0.01)\n"
        "busy, wait = False, threading.Event().wait\n"
        "thread = threading.Thread(target=work); thread.start(); written.wait()"
    )
    for source in ["1", "busy = True", *["1"] * 10]:
        assert (await cell(source)).exit_code == 0
    assert (await cell("go_on = False; thread.join(); open('once').read()")).value == "'x'"


@pytest.mark.parametrize("method", ["fork", "spawn"])
async def test_processes_share_locks_queues_and_memory(cell, method):
    module = "def add(total, queue):\n with total.get_lock(): total.value += 1\n queue.put(1)"
    source = f"""
import multiprocessing, pathlib
from multiprocessing.shared_memory import SharedMemory
pathlib.Path("work.py").write_text({module!r})
from work import add
context = multiprocessing.get_context({method!r})
total, queue = context.Value("i"), context.Queue()
workers = [context.Process(target=add, args=(total, queue)) for _ in range(2)]
for worker in workers: worker.start()
memory = SharedMemory(create=True, size=1); memory.buf[0] = 7
same = SharedMemory(memory.name)
print(queue.get(timeout=60) + queue.get(timeout=60), total.value, bytes(same.buf[:1]))
memory.unlink()
"""
    result = await cell(source, timeout=120)
    assert (result.stdout, result.stderr) == ("2 2 b'\\x07'\n", "")


PRELUDE = """
import concurrent.futures, fcntl, multiprocessing, os, sqlite3, subprocess
def attempt(source):
    try: exec(source, globals())
    except Exception as error: print(type(error).__name__)
"""
STEPS = [
    "total = globals().get('total', 0) + 1; print(total)",
    "out = open('out', 'a')",
    "out.write('row\\n')",
    "out.flush()",
    "out.close()",
    "reader = open('out')",
    "print(reader.readline())",
    "db = sqlite3.connect('db', timeout=0); db.execute('create table if not exists t (n)')",
    "db.executemany('insert into t values (?)', [(n,) for n in range(300)])",
    "db.commit()",
    "db.close()",
    "print(sqlite3.connect('db', timeout=0).execute('select count(*) from t').fetchall())",
    "held = open('lock', 'w'); fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)",
    "held.close()",
    "sorter = subprocess.Popen(['sort'], stdin=-1, stdout=-1, bufsize=0)",
    "sorter.stdin.write(b'b\\na\\n')",
    "print(sorter.communicate(timeout=20)[0])",
    "threads = concurrent.futures.ThreadPoolExecutor(1)",
    "print(threads.submit(abs, -1).result())",
    # Workers of a pool that outlasts its step would hold the pipes and locks, also in plain Python.
    "with multiprocessing.get_context('fork').Pool(1) as p: print(p.map(abs, [-1]))\ndel p",
]
cells = st.lists(st.sampled_from(STEPS), min_size=1, max_size=3)
# The cells of one kernel. The last of them ends with a kill.
lives = st.lists(st.lists(cells, min_size=1, max_size=8), min_size=1, max_size=3)


def source_of(steps):
    return "".join(f"attempt({step!r})\n" for step in steps)


def contents(folder):
    rows = None
    if (folder / "db").exists():
        count = "import sqlite3; print(*sqlite3.connect('db').iterdump())"
        rows = subprocess.check_output([sys.executable, "-c", count], cwd=folder)
    return rows, (folder / "out").exists() and (folder / "out").read_text()


@slow_in_other_jails
@settings(max_examples=10)
@given(lives=lives)
async def test_any_sequence_of_cells_does_what_plain_python_does(sandbox, lives):
    notebook, kill = uuid.uuid4().hex, "os.kill(os.getpid(), 9)\n"

    async def run(source):
        return await sandbox.run_python(notebook, source, broker=Broker("me"), timeout=60)

    await run(PRELUDE)
    with tempfile.TemporaryDirectory() as plain:
        total = 0
        for life in lives:
            sources = [source_of(steps) for steps in life]
            sources[-1] += kill
            script = f"{PRELUDE}total = {total}\n{''.join(sources)}"
            command = [sys.executable, "-u", "-c", script]
            expected = subprocess.run(command, cwd=plain, stdout=subprocess.PIPE, text=True)
            printed = [(await run(source)).stdout for source in sources]
            assert "".join(printed) == expected.stdout
            assert contents(sandbox.workspace(notebook).work) == contents(Path(plain))
            total += sum(steps.count(STEPS[0]) for steps in life[:-1])
    await sandbox.delete(notebook)
