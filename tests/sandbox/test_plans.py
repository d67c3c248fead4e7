import asyncio
import gzip
import uuid

import psutil
import pytest

from runwright import LimitExceeded, NotFound
from runwright.sandbox.broker import Broker

pytestmark = pytest.mark.anyio

ME = Broker("me")


class Tools:
    def __init__(self, together=1):
        self.together = asyncio.Barrier(together)

    async def module_names(self):
        return ["mail"]

    async def module_prelude(self, module):
        if module != "mail":
            raise NotFound("The servers are: mail.")
        return "from sandbox_py import call_tool"

    async def function_source(self, module, name, fresh):
        return "def send(**a): return call_tool('mail', 's', a)"

    def effect(self, server, tool, arguments):
        return arguments

    async def gate(self, arguments):
        await self.together.wait()
        return {"successful": True, "data": arguments}

    def broker(self, **more):
        return Broker("me", tools=self, gate=self.gate, **more)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("", None),
        ("    x = 1\r\n    return x", 1),
        ("return '''a\n b'''", "a\n b"),
        ("from math import *\nreturn floor(pi)", 3),
        ("async def main(): return 2\nreturn asyncio.run(main())", 2),
        (
            "import datetime\nreturn [{1}, float('nan'), datetime.date(2020, 1, 2)]",
            [[1], None, "2020-01-02"],
        ),
        ("import numpy\nreturn numpy.arange(2)", [0, 1]),
        ("count = 0\ndef up():\n global count\n count += 1\nup()\nreturn count", 1),
        ("count = 0\ndef up():\n nonlocal count\n count += 1\nup()\nreturn count", 1),
        (
            "x = 1\nglobal x\nn: int = 2\nm: int\nreturn eval('x + n'), locals()",
            [3, {"n": 2, "x": 1}],
        ),
        ("try:\n from math import *\nexcept OSError: pass\nreturn floor(pi)", 3),
        ("import pickle\nclass A: n = 1\nreturn pickle.loads(pickle.dumps(A())).n", 1),
        ("import sys\nprint('done')\nsys.exit(0)", None),
        ("\ufeffimport anyio\nasync def main(): return 2\nreturn anyio.run(main)", 2),
        ("return open(__file__).read(6)", "return"),
        (
            "def f(n): return n * n\nfrom multiprocessing import Pool\nreturn Pool(2).map(f, [3])",
            [9],
        ),
        (
            "import collections, decimal, enum\nE = enum.Enum('E', {'a': 'b'})\n"
            "return [{(1, 2): E.a}, map(str, [1]), collections.deque([2]), {3: 4}.items()]",
            [{"[1, 2]": "b"}, ["1"], [2], [[3, 4]]],
        ),
        (
            "import pandas as pd\nday = pd.Timestamp('2020-01-02')\n"
            "t = pd.DataFrame({'k': [day], 'n': [1]})\n"
            "return t.groupby('k').sum(), t.groupby('k').n.sum(), t.n.value_counts(), pd.NaT",
            [[{"k": "2020-01-02T00:00:00", "n": 1}], {"2020-01-02T00:00:00": 1}, {"1": 1}, None],
        ),
        ("import polars as pl\nt = pl.DataFrame({'n': [1]})\nreturn t, t['n']", [[{"n": 1}], [1]]),
        ("print('___TB_RESULT___{\"result\": 9}')\nreturn given", "a value"),
    ],
)
async def test_a_plan_returns_json(sandbox, body, expected):
    result = await sandbox.run_plan(body, broker=ME, variables={"given": "a value"})
    assert (result.error, result.result) == (None, expected)


SCRIPT = """
import atexit, gzip, multiprocessing, threading

def square(n):
    return n * n

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(square, [3]))
    atexit.register(print, "exit")
    threading.Timer(0.1, print, ["thread"]).start()
    unclosed = gzip.open("out.gz", "wt")
    unclosed.write("text")
"""


async def test_a_script_ends_as_it_does_in_python(make_sandbox, jail, tmp_path):
    (folder := tmp_path / "work").mkdir()
    result = await make_sandbox(sandbox=jail, workdir=folder).run_plan(SCRIPT, broker=ME)
    assert (result.error, result.logs) == (None, "[9]\nthread\nexit\n")
    assert gzip.decompress((folder / "out.gz").read_bytes()) == b"text"


async def test_a_failure_gives_the_line_and_the_logs_so_far(sandbox):
    body = "import sys\nprint(1)\nprint(2, file=sys.stderr)\nprint(3)\n{}['k']"
    result = await sandbox.run_plan(body, broker=ME)
    assert (result.success, result.logs) == (False, "1\n2\n3\n")
    assert "line 5" in result.error and "KeyError" in result.error
    broken = await sandbox.run_plan("a = 1\nb = )", broker=ME)
    assert broken.error.startswith('  File "plan.py", line 2')


async def test_calls_work_in_turn_from_threads_and_after_one_was_given_up(sandbox):
    body = """
from sandbox_py import call_tool, outputs
async def echo(n): return (await call_tool('a', 'b', {'n': n}))['data']['n']
got = [await echo(1), await echo(2)]
given_up = asyncio.ensure_future(echo(0))
await asyncio.sleep(0)
given_up.cancel()
return [*got, len(outputs), await echo(3), await asyncio.to_thread(asyncio.run, echo(4))]
"""
    result = await sandbox.run_plan(body, broker=Tools().broker())
    assert result.result == [1, 2, 0, 3, 4]


async def test_nothing_of_one_plan_reaches_the_next(sandbox):
    mark = str(uuid.uuid4().int % 10**8)
    dirty = f"""
import builtins, os, subprocess, tempfile
builtins.left = json.left = os.environ['LEFT'] = 'yes'
for folder in ('.', tempfile.gettempdir(), os.path.expanduser('~')):
    os.makedirs(folder + '/left/in', 0o300, exist_ok=True)
    open(folder + '/left/in/file', 'w')
subprocess.run('setsid sleep {mark} &', shell=True)
"""
    look = """
import builtins, os, tempfile
names = [*os.listdir(), *os.listdir(tempfile.gettempdir()), *dir(builtins), *dir(json), *os.environ]
return [name for name in names if name.lower() == 'left']
"""
    assert (await sandbox.run_plan(dirty + look, broker=ME)).result != []
    results = await asyncio.gather(*(sandbox.run_plan(look, broker=ME) for _ in range(4)))
    assert [result.result for result in results] == [[]] * 4
    async with asyncio.timeout(10):
        while any(mark in (p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])):
            await asyncio.sleep(0.05)


async def test_plans_that_run_at_once_do_not_share_files(sandbox):
    body = "import os, sandbox_py\nopen(name, 'w')\nawait sandbox_py.call_tool('a', 'b')\n"
    body += "return os.listdir()"
    broker = Tools(together=2).broker()
    plans = [sandbox.run_plan(body, broker=broker, variables={"name": name}) for name in "ab"]
    assert [result.result for result in await asyncio.gather(*plans)] == [["a"], ["b"]]


async def test_calls_overlap_and_more_than_fit_at_once_all_finish(sandbox):
    body = """
from sandbox_py.servers import mail
results = await asyncio.gather(*(mail.send(n=n) for n in range(200)))
return sum(result['data']['n'] for result in results)
"""
    result = await sandbox.run_plan(body, broker=Tools(together=20).broker())
    assert (result.result, result.tool_calls) == (19900, 200)


async def test_the_brokers_refusals_and_outputs_reach_the_plan(sandbox):
    broker = Tools().broker(outputs={"tool.a": [1, 2]})
    unknown = await sandbox.run_plan("from sandbox_py.servers import chat", broker=broker)
    assert "The servers are: mail." in unknown.error
    bad = await sandbox.run_plan("import sandbox_py as s\nawait s.call_tool(1, 2)", broker=broker)
    assert "Bad `server`" in bad.error
    body = "from sandbox_py import outputs\nreturn dict(outputs), outputs.get('b')"
    assert (await sandbox.run_plan(body, broker=broker)).result == [{"tool.a": [1, 2]}, None]


@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit(0)",
        "import os; os._exit(0)",
        """import os; os.write(3, b'{"type":"done","token":"","exit_code":0}\\n'); os._exit(0)""",
        "return",
    ],
)
async def test_a_program_passes_only_by_reaching_its_end(sandbox, source):
    assert not (await sandbox.run_program(source, broker=ME)).success
    assert (await sandbox.run_program("await asyncio.sleep(0)", broker=ME)).success


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 'x' * 40_000_000", "RUNWRIGHT_MESSAGE_LIMIT"),
        ("import os\nwhile True: os.write(3, b'x' * 10**6)", "a message of more than"),
        ("x = []\nfor _ in range(300): x = [x]\nreturn x", "nested"),
        ("import sandbox_py\nreturn sandbox_py.call_tool('a', 'b'), 1", "without await"),
    ],
)
async def test_what_cannot_cross_the_pipe_is_refused(sandbox, body, cause):
    assert cause in (await sandbox.run_plan(body, broker=ME)).error


async def test_limits_on_source_and_time_are_checked_first(sandbox):
    with pytest.raises(LimitExceeded, match="RUNWRIGHT_SOURCE_LIMIT"):
        await sandbox.run_plan("#" * (2**20 + 1), broker=ME)
    for timeout in (0, 3601, float("nan")):
        with pytest.raises(LimitExceeded, match="at most 3600"):
            await sandbox.run_plan("", broker=ME, timeout=timeout)


async def test_calls_that_were_waiting_at_the_timeout_never_go_out(sandbox):
    class Slow(Tools):
        started = 0

        async def gate(self, arguments):
            self.started += 1
            await asyncio.sleep(99)

    tools = Slow()
    body = "from sandbox_py import call_tool\n"
    body += "await asyncio.gather(*(call_tool('a', 'b') for _ in range(99)))"
    result = await sandbox.run_plan(body, broker=tools.broker(), timeout=1)
    assert result.timed_out and tools.started <= 64
