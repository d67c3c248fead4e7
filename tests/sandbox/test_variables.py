"""After a crash or a restart, values come back in a fresh process, and nothing live does."""

import asyncio
import sqlite3
from contextlib import closing

import duckdb
import pytest

from runwright.sandbox.broker import Broker
from tests.sandbox.conftest import in_one_jail
from tests.support.server import eventually
from tests.support.timing import skip_ahead

pytestmark = pytest.mark.anyio

ME = Broker("me")
CRASH = "import os; os._exit(9)"
# These ignore the interrupt, so the kernel is killed.
SPIN = "sum(range(10**12))"
HANG = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
HANG += "open('hangs', 'w'); time.sleep(10**6)"


async def test_committed_rows_stay_and_connections_are_named_as_lost(cell):
    await cell(
        "import duckdb, sqlite3\n"
        "con = duckdb.connect('d.duckdb'); con.sql('create table t as select 0 as n')\n"
        "c = sqlite3.connect('s.db'); c.execute('create table t (n)')\n"
        "c.execute('insert into t values (0)');",
        timeout=120,
    )
    work = (
        "con.sql('insert into t select * from range(5000)')\n"
        "c.executemany('insert into t values (?)', [(n,) for n in range(5000)]); c.commit()\n"
    )
    hanging = asyncio.create_task(cell(work + HANG, timeout=60))
    await eventually((cell.workspace.work / "hangs").exists)
    skip_ahead(60)
    killed = await hanging
    assert (killed.timed_out, killed.restored, killed.lost) == (True, True, ["con", "c"])
    assert "Lost: con, c." in killed.stderr
    assert (await cell("con.sql('checkpoint')")).error.name == "NameError"
    with duckdb.connect(cell.workspace.work / "d.duckdb") as database:
        assert database.sql("select count(*) from t").fetchall() == [(5001,)]
    with closing(sqlite3.connect(cell.workspace.work / "s.db")) as database:
        assert database.execute("select count(*) from t").fetchall() == [(5001,)]


async def test_files_are_as_the_dead_kernel_left_them_and_nothing_live_comes_back(cell):
    await cell(
        "import multiprocessing, numpy, subprocess, threading\n"
        "f = open('o', 'w'); f.write('header ')\n"
        "reader = open('/etc/hosts'); lock = threading.Lock(); rows = iter(n for n in [1])\n"
        "child = subprocess.Popen(['sleep', '99']); pid = child.pid\n"
        "pipe = multiprocessing.Pipe()[0]; mapped = numpy.memmap('m', mode='w+', shape=1)\n"
        "holder = {'file': f}"
    )
    crashed = await cell(f"f.write('row'); f.flush(); {CRASH}")
    assert crashed.lost == ["f", "reader", "lock", "rows", "child", "pipe", "mapped", "holder"]
    assert (await cell("import os; os.getpgid(pid)")).error.name == "ProcessLookupError"
    assert (await cell(CRASH)).lost == []
    assert (cell.workspace.work / "o").read_text() == "header row"


DEFINITIONS = """
import dataclasses, enum, functools, os, random, xml.dom.minidom
import numpy as np
from sandbox_py import outputs

shared = [1]
alias, holder = shared, {"in": shared}
count = 0
def up():
    global count
    count += 1
    return count
def counter():
    n = 0
    def step():
        nonlocal n
        n += 1
    return step, lambda: n
step, read = counter()
@functools.cache
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
@dataclasses.dataclass
class Point:
    x: int
    def far(self): return self.x + count
class Colour(enum.Enum):
    RED = 1
point, red, array = Point(1), Colour.RED, np.arange(3)
def broken(): return 1 / 0
outputs["key"] = 5
os.mkdir("sub"); os.chdir("sub"); os.environ["MINE"] = "yes"
random.seed(1); np.random.seed(1)
"""
CHECKS = """
assert alias is shared is holder["in"] == [1]
assert (up(), count, point.far()) == (1, 1, 2)
step(); assert read() == 1
assert fib(30) == 832040 and isinstance(point, Point) and red is Colour.RED
array += 1
assert os.getcwd().endswith("sub") and os.environ["MINE"] == "yes" and outputs["key"] == 5
assert xml.dom.minidom.parseString("<a/>")
assert random.random() == random.Random(1).random()
assert np.random.rand() == np.random.RandomState(1).rand()
"""


async def test_values_come_back_with_their_aliases_imports_folder_and_seeds(cell):
    assert (await cell(DEFINITIONS, name="first.py")).stderr == ""
    crashed = await cell(f"shared.append(2); random.random(); {CRASH}")
    assert (crashed.restored, crashed.lost) == (True, [])
    assert (await cell(CHECKS)).stderr == ""
    assert "def broken(): return 1 / 0" in (await cell("broken()")).stderr


async def test_thread_pools_work_after_a_kill(cell):
    query = "frame.lazy().group_by('k').agg(pl.len()).collect().height"
    setup = "import joblib, polars as pl\nframe = pl.DataFrame({'k': list('ab') * 10**5})\n"
    await cell(setup + query, timeout=120)
    assert (await cell(SPIN, timeout=0.2)).lost == []
    assert (await cell(query)).value == "2"
    pooled = await cell("joblib.Parallel(2)(joblib.delayed(abs)(n) for n in [-1, -2])", timeout=120)
    assert (pooled.value, pooled.stderr) == ("[1, 2]", "")
    failed = await cell("joblib.Parallel(2)(joblib.delayed(int)(n) for n in 'ab')", timeout=120)
    assert failed.error.name == "ValueError" and "Exception in thread" not in failed.stderr


@in_one_jail
async def test_values_whose_pickling_wants_a_thread_pool_come_back(cell):
    source = """
import numpy, polars as pl
from sklearn.ensemble import HistGradientBoostingRegressor
frame = pl.DataFrame({"k": ["b", "a"]}).sort("k")
frame = pl.concat([frame, frame])
column, plan, x = frame["k"], frame.lazy(), numpy.arange(200.0).reshape(-1, 1)
model = HistGradientBoostingRegressor(max_iter=2).fit(x, x[:, 0])
class UsesOpenMP:
    def __reduce__(self): return len, (model.predict(x),)
count = UsesOpenMP()
"""
    await cell(source, timeout=120)
    assert (await cell(CRASH)).lost == ["plan"]
    result = await cell("frame.to_dict(as_series=False), column.name, len(column), count")
    assert result.value == "({'k': ['a', 'b', 'a', 'b']}, 'k', 4, 200)"


async def test_a_pickle_that_fails_costs_only_its_variables(make_sandbox):
    source = """
import os
def make(reduce): return type("Odd", (), {"__reduce__": lambda self: reduce()})()
before = [1]
ends_writer = make(lambda: __import__("ctypes").string_at(0))
hangs_writer = make(lambda: sum(range(10**15)))
raises_on_load = make(lambda: (int, ("x",)))
ends_loader = make(lambda: (os._exit, (3,)))
large = bytes(10**6)
after = [2]
"""
    sandbox = make_sandbox(variables_timeout=12, variables_size_limit=500_000)
    await sandbox.run_python("n", source, broker=ME)
    crashed = await sandbox.run_python("n", CRASH, broker=ME)
    odd = ["ends_writer", "hangs_writer", "raises_on_load", "ends_loader", "large"]
    assert crashed.lost == odd and "--variables-size-limit" in crashed.stderr
    assert (await sandbox.run_python("n", "before + after", broker=ME)).value == "[1, 2]"


async def test_variables_outlast_the_server_but_not_a_restart(make_sandbox, jail):
    first = make_sandbox(sandbox=jail, file_size_limit=10**5)
    source = "data = bytes(range(250)) * 1000; log = open('log', 'w'); log.write('buffered')"
    await first.run_python("n", source, broker=ME)
    await first.aclose()
    assert (first.workspace("n").work / "log").read_text() == "buffered"

    idle = make_sandbox(sandbox=jail)
    idle.warm("n", "me", "python")
    while not idle.is_live("n"):
        await asyncio.sleep(0.01)
    await idle.aclose()

    second = make_sandbox(sandbox=jail)
    result = await second.run_python("n", "data == bytes(range(250)) * 1000", broker=ME)
    assert (result.value, result.lost, result.restored) == ("True", ["log"], False)
    await second.run_python("n", "log = open('log', 'w'); log.write('restarted')", broker=ME)
    await second.shut_down("n")
    assert (second.workspace("n").work / "log").read_text() == "restarted"
    result = await second.run_python("n", "data", broker=ME)
    assert (result.error.name, result.notice) == ("NameError", None)


async def test_the_working_folder_follows_a_new_workdir(make_sandbox, jail, tmp_path):
    first = make_sandbox(sandbox=jail)
    await first.run_python("n", "import os; os.mkdir('sub'); os.chdir('sub')", broker=ME)
    await first.aclose()

    (moved := tmp_path / "project/sub").mkdir(parents=True)
    second = make_sandbox(sandbox=jail, workdir=moved.parent)
    result = await second.run_python("n", "print(os.getcwd())", broker=ME)
    assert result.stdout == f"{moved}\n"


async def test_an_idle_kernel_saves_by_itself_and_damage_costs_only_the_variables(make_sandbox):
    sandbox = make_sandbox()
    folder = sandbox.workspace("n").variables
    await sandbox.run_python("n", "x = [1]", broker=ME)
    while not (folder / "index").exists():
        await asyncio.sleep(0.05)
    await sandbox.shut_down("n", drop_variables=False)
    assert (await sandbox.run_python("n", "x", broker=ME)).value == "[1]"
    await sandbox.aclose()

    for part in folder.glob("*/*/0"):
        part.write_bytes(part.read_bytes()[:-3])
    result = await make_sandbox().run_python("n", "1", broker=ME)
    assert (result.value, result.lost) == ("1", ["x"]) and "are gone" in result.notice


@in_one_jail
async def test_with_a_large_heap_a_restore_says_which_cell_it_is_from(cell):
    await cell("import time\nbig = bytearray(b'x') * (250 << 20); time.sleep(1)", name="load.py")
    await cell("cheap = 1")
    crashed = await cell(CRASH)
    assert crashed.lost == ["cheap"] and "as load.py left them" in crashed.stderr
    assert (await cell("len(big) >> 20")).value == "250"
