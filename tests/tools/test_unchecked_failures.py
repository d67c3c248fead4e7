"""A failed call that no code looked at is an error, wherever the code runs."""

import asyncio
import os
import sys
import textwrap
import uuid

import pytest

from runwright.app import App
from runwright.notebooks.model import NewCell
from runwright.settings import load_settings
from runwright.testing import ModelServer
from tests.approvals.support import answer, waiting
from tests.planner import support as planner
from tests.saved.support import run, save
from tests.support.api import Api
from tests.support.cells import run_python, run_script
from tests.support.server import run_cli, serve
from tests.tools.support import journaled, puppet, write_config

pytestmark = pytest.mark.anyio

REASON = "up.fail failed: no such order"
READS = [{"name": name, "annotations": {"readOnlyHint": True}} for name in ("look", "raw")]
REFUSAL = {"content": [{"type": "text", "text": "over quota"}], "isError": True}
# It is one line, so the code's own lines begin at 2.
PYTHON = (
    "import asyncio, copy, json, pickle, sys; from sandbox_py.servers import up; "
    f"from sandbox_py import ToolError, call_tool, fetch, spawn, state; BAD = {REFUSAL!r}\n"
)
SCRIPT = (
    'import { callTool, spawn, ToolError } from "runwright"; '
    'const fail = () => callTool("up", "fail"), send = (n = 1) => callTool("up", "send", { n });\n'
)


class World:
    """A server `up` whose `fail` fails, and whose `raw(result=BAD)` is a read that fails."""

    def __init__(self, home, api):
        self.home, self.api, self._log = home, api, home / "up.log"
        tools = ["send", "fail", "sleep", "die", *READS]
        write_config(home, up=puppet(tools=tools, journal=self._log, page_size=10))
        self.settings = {"confirm": "off", "tool_search": "keyword", "allow_host": [api.host]}
        self.app = App(load_settings(home=home, **self.settings))

    def forget(self):
        self._log.write_text("")
        self.api.reset()

    @property
    def sent(self):
        calls = (event["params"] for event in journaled(self._log, "tools/call"))
        return [each["arguments"].get("n") for each in calls if each["name"] == "send"]

    def source(self, prelude, code):
        return prelude + textwrap.dedent(code).strip("\n").replace("API", self.api.url)

    def plan(self, code, app=None):
        app = app or self.app
        return app.sandbox.run_plan(self.source(PYTHON, code), broker=app.broker("ada"))

    def cell(self, notebook, code):
        source, broker = self.source(PYTHON, code), self.app.broker("ada")
        return run_python(self.app.sandbox, notebook, source, broker=broker)

    def script(self, code, filename="cell.ts"):
        async def sources(name):
            return self.source(SCRIPT, code) if name == filename else None

        return run_script(self.app.sandbox, "ts", filename, sources, broker=self.app.broker("ada"))

    async def save_notebook(self, *sources, suffix="py"):
        prelude = PYTHON if suffix == "py" else SCRIPT
        cells = [
            NewCell(type="code", filename=f"c{at}.{suffix}", content=prelude + source)
            for at, source in enumerate(sources)
        ]
        language = "python" if suffix == "py" else "typescript"
        notebook = await self.app.notebooks.create("ada", "Job", language, cells=cells)
        text = await self.app.saved.notebook_as_file("ada", notebook.id)
        await save(self.app, name := f"job_{uuid.uuid4().hex}", text, uses=["up.*"])
        return name


@pytest.fixture(scope="module")
async def shared_world(tmp_path_factory):
    with Api() as api:
        made = World(tmp_path_factory.mktemp("home"), api)
        async with made.app:
            yield made


@pytest.fixture
def world(shared_world):
    shared_world.forget()
    return shared_world


@pytest.mark.parametrize(
    ("code", "cause", "line"),
    [
        ("await up.fail()\nreturn 1", REASON, 2),
        ("r = await call_tool('up', 'fail')", REASON, 2),
        ("r = await up.raw(result=BAD)\nr['data']['items']", "up.raw failed: over quota", 3),
        ("r = await up.fail()\nreturn r.get('data', [])", REASON, 3),
        ("r = await up.fail()\nreturn r['data']['error']", REASON, 3),
        ("r = await up.fail()\nreturn bool(r), len(r), 'data' in r, r['tool']", REASON, 2),
        ("match await up.fail():\n case {'data': [first]}: pass", REASON, 2),
        ("x = 1\nawait asyncio.gather(up.look(), up.fail())", REASON, 3),
        ("return len([await up.look(), await up.fail()])", REASON, 2),
        ("await asyncio.wait_for(up.fail(), 60)", REASON, 2),
        ("await asyncio.wait([asyncio.create_task(up.fail())])", REASON, 2),
        ("await up.fail()\nsys.exit(0)", REASON, 2),
        ("asyncio.run(up.fail())", REASON, 2),
        ("await up.fail()\n1 / 0", REASON, 2),
        ("await call_tool('up', 'nope')", "up.nope was refused: 'up' offers no tool", 2),
        ("await up.die()", "up.die got no answer: Outcome unknown", 2),
        ("up.send()", "up.send was called without await", 2),
        ("kept = call_tool('up', 'send')", "up.send was called without await", 2),
        ("[up.send(n=n) for n in range(5)]", "up.send was called without await", 2),
        ("up.look()['data']", "up.look was called without await", 2),
        ("async def tell(): await up.send()\ntell()", "tell was called without await", 3),
        ("import warnings; warnings.simplefilter('ignore')\nup.send()", "without await", 3),
        ("fetch('API/rates')", "fetch was called without await", 2),
        ("spawn('Say hi')", "spawn was called without await", 2),
        ("t = asyncio.create_task(up.send())\nawait sys.exit(0)", "up.send was called without", 2),
        ("asyncio.create_task(up.sleep(seconds=60))\nawait up.look()", "still running", 2),
        (
            "async def main(): asyncio.create_task(up.sleep(seconds=60))\nasyncio.run(main())",
            "up.sleep was still running",
            2,
        ),
        (
            "async def load(): return (await up.fail())['data']\n"
            "await asyncio.wait([asyncio.create_task(load())])",
            f"never awaited raised ToolError: {REASON}",
            3,
        ),
        (
            "async def later(): await asyncio.sleep(60); await up.send()\n"
            "async def main(): asyncio.create_task(later())\nasyncio.run(main())",
            "later had not finished",
            3,
        ),
        ("asyncio.create_task(up.send(1, 2))\nawait up.look()", "raised TypeError: too many", 2),
        (
            "async def later(): await asyncio.sleep(60); await up.send()\n"
            "asyncio.create_task(later())\nawait up.look()",
            "later had not finished",
            3,
        ),
        (
            "from threading import Thread\n"
            "Thread(target=lambda: asyncio.run(up.fail())['data']).start()",
            REASON,
            3,
        ),
        ("await fetch('API/nothing?key=x', json={})", "/nothing failed: HTTP 404 Not Found: no", 2),
        ("r = await fetch('API/nothing')\nr.json()", "HTTP 404 Not Found: no such page", 3),
    ],
)
async def test_a_plan_fails_with_the_reason_and_the_line(world, code, cause, line):
    ran = await world.plan(code)
    assert not ran.success and cause in ran.error, ran.error
    assert f'File "plan.py", line {line}' in ran.error and "sandbox_py/" not in ran.error


LOOKS = [
    *(f"r[{field!r}]" for field in ("successful", "error", "outcome", "error_code")),
    *("r.get('successful')", "r.pop('error')", "print(r)", "f'{r}'", "str([r])", "r == {}"),
    *("json.dumps(r)", "json.dumps([r], indent=1, sort_keys=True)", "list(r.values())"),
    *("dict(r)", "{**r}", "r.copy()", "r | {}", "{} | r", "(lambda **k: k)(**r)"),
    *("copy.copy(r)", "copy.deepcopy(r)", "pickle.loads(pickle.dumps(r))"),
    *("r['data'], r['error']", "r.get('data') or r.get('error')", "[*r.items()]"),
]


@pytest.mark.parametrize("is_old", [False, True], ids=["own Python", "old Python"])
async def test_a_result_that_is_looked_at_acts_as_a_plain_dict(world, home, make_app, is_old):
    app = world.app
    if is_old:
        python = os.environ.get("TEST_OTHER_PYTHON") or pytest.skip("set TEST_OTHER_PYTHON")
        write_config(home, up=puppet(tools=["fail"]))
        app = make_app(python=python, confirm="off")
    code = f"""
        import linecache
        plain = json.loads(json.dumps(await up.fail()))
        differing = []
        for look in {LOOKS!r}:
            failed = await up.fail()
            source = f"lambda r: ({{look}})"
            linecache.cache[look] = (0, None, [source], look)
            function = eval(compile(source, look, 'eval'))
            got, wanted = function(failed), function(dict(plain))
            if (got, type(got), failed['data']) != (wanted, type(wanted), None):
                differing.append(look)
        return differing
    """
    ran = await world.plan(code, app)
    assert (ran.error, ran.result) == (None, [])


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("return [await up.fail()][0]['error']", "no such order"),
        ("match await up.fail():\n case {'data': d, 'successful': False}: return [d]", [None]),
        (
            "try: (await up.fail())['data']\n"
            "except ToolError as e: return [str(e), e.outcome, e.error_code]",
            [REASON, "failed", "tool_error"],
        ),
        ("r = await up.fail()\nawait up.look()\nreturn r['outcome']", "failed"),
        ("return (await up.send(n=await up.fail()))['successful']", True),
        ("return (await fetch('API/nothing')).status", 404),
        ("r = await fetch('API/nothing')\nreturn r.text, r.ok", ["no such page", False]),
        ("return pickle.loads(pickle.dumps(await fetch('API/nothing'))).text", "no such page"),
        ("t = asyncio.create_task(up.send())\nt.cancel()\nawait asyncio.sleep(0)", None),
        ("t = asyncio.create_task(up.sleep(seconds=60))\nawait up.look()\nt.cancel()", None),
        ("try: await asyncio.wait_for(up.sleep(seconds=60), 0.01)\nexcept TimeoutError: 0", None),
        (
            "async def tick(): await asyncio.sleep(60)\n"
            "asyncio.create_task(tick())\nawait up.look()",
            None,
        ),
        ("t = asyncio.create_task(fetch('API/hold'))\nawait up.look()\nt.cancel()", None),
        ("up.send().close()\nasyncio.sleep(0)", None),
        ("return type(await up.look()) is dict, hasattr(up, 'nope')", [True, False]),
    ],
)
async def test_a_plan_that_handles_the_failure_succeeds(world, code, result):
    ran = await world.plan(code)
    assert (ran.error, ran.result) == (None, result)


async def test_returned_results_are_whole(world):
    ran = await world.plan("return {'all': await asyncio.gather(up.fail(), up.look())}")
    assert [each["error"] for each in ran.result["all"]] == ["no such order", None]


@pytest.mark.parametrize(
    "code",
    [
        "await up.fail()\nawait up.send()",
        "r = await up.raw(result=BAD)\nawait call_tool('up', 'send')",
        "rs = await asyncio.gather(up.fail(), up.look())\nawait up.send()",
        "await up.fail()\nawait asyncio.gather(up.send(), up.send(), fetch('API/digest', json=1))",
        "async def tell(): await up.send()\nawait up.fail()\nawait asyncio.create_task(tell())",
        "asyncio.run(up.fail())\nasyncio.run(up.send())",
        "out = []\nfor tool in [up.fail, up.send]: out.append(await tool())",
        "await fetch('API/nothing')\nawait up.send()",
        "up.look()\nawait up.send()",
    ],
)
async def test_the_next_write_is_not_sent(world, code):
    ran = await world.plan(code)
    assert "Nothing checked that call" in ran.error and "was not sent" in ran.error
    assert world.sent == world.api.writes == []


@pytest.mark.parametrize(
    "code",
    [
        """
        for n, r in zip([1, 2, 0], await asyncio.gather(up.look(), up.look(), up.fail())):
            if r['successful']: await up.send(n=n)
        """,
        """
        tasks = [asyncio.create_task(each) for each in (up.look(), up.look(), up.fail())]
        await asyncio.wait(tasks)
        numbers = iter([1, 2])
        for next_one in asyncio.as_completed(tasks):
            if (await next_one)['successful']: await up.send(n=next(numbers))
        """,
        """
        slot = asyncio.Semaphore(1)
        async def in_turn(tool, n):
            async with slot: return await tool(n=n)
        rs = await asyncio.gather(*map(in_turn, [up.fail, up.send, up.send], range(3)))
        assert [r['successful'] for r in rs] == [False, True, True]
        """,
        """
        failed, written = asyncio.Event(), asyncio.Event()
        async def fail():
            r = await up.fail()
            failed.set()
            return r
        async def collect():
            r, _ = await asyncio.gather(fail(), written.wait())
            assert r['error']
        async def write():
            await failed.wait()
            for n in (1, 2): await up.send(n=n)
            written.set()
        await asyncio.gather(collect(), write())
        """,
    ],
)
async def test_a_write_goes_out_while_the_code_is_still_getting_to_the_check(world, code):
    assert (await world.plan(code)).error is None and world.sent == [1, 2]


async def test_a_denial_that_nobody_checked_fails_the_plan(home, make_app):
    write_config(home, up=puppet(tools=["send"]))
    app = make_app(confirm="writes")
    plan = app.sandbox.run_plan(PYTHON + "await up.send()", broker=app.broker("ada"))
    running = asyncio.create_task(plan)
    await answer(app, *await waiting(app), approve=False)
    assert "ToolError: up.send was refused: Denied" in (await running).error


async def test_the_host_says_why_a_module_lacks_a_tool(world):
    ran = await world.plan("await up.sned()")
    assert "AttributeError" in ran.error and "Did you mean 'send'" in ran.error


async def test_in_a_cell_only_reading_data_raises(world):
    first = await world.cell("n", "r = await up.fail()\nawait up.send(n=1)\nup.look()\nNone")
    assert (first.exit_code, world.sent) == (0, [1])
    assert f"line 2): {REASON}" in first.notice and "up.look was called without" in first.notice
    for _ in range(2):
        second = await world.cell("n", "r['data']['items']")
        assert (second.error.name, second.error.message) == ("ToolError", REASON)
    shown = await world.cell("n", "await up.fail()")
    assert (shown.exit_code, shown.notice) == (0, None) and "'no such order'" in shown.value
    assert "without await" in (await world.cell("n", "up.send()")).notice
    assert (await world.cell("n", "later = up.look()")).notice is None
    assert (await world.cell("n", "(await later)['successful']")).value == "True"

    assert (await world.cell("n", "import os; os._exit(1)")).restored
    assert (await world.cell("n", "r['error'], r['data']")).value == "('no such order', None)"


@pytest.mark.parametrize(
    ("code", "cause", "line"),
    [
        ("await callTool('up', 'fail');", REASON, 2),
        ("const r: any = await fail();\nr.data.items;", REASON, 3),
        ("const { data } = await fail();", REASON, 2),
        ("await Promise.all([callTool('up', 'look'), fail()]);", REASON, 1),
        ("await fail();\nprocess.exit(0);", REASON, 1),
        ("await fail();\nawait Promise.all([send(), send()]);", "up.send was not sent", 1),
        ("await fail();\nawait fetch('API/digest', { method: 'PUT' });", "was not sent", 1),
        ("fail();", REASON, 1),
        ("callTool('up', 'look');", "up.look was called without await", 2),
        ("callTool('up', 'sleep', { seconds: 60 });\nprocess.exit(0);", "without await", 2),
        ("await fetch('API/nothing');", "HTTP 404 Not Found: no such page", 2),
        ("const r = await fetch('API/nothing');\nawait r.json();", "HTTP 404", 3),
    ],
)
async def test_a_script_fails_with_the_reason_and_the_line(world, code, cause, line):
    ran = await world.script(code)
    assert ran.exit_code == 1 and "ToolError" in ran.stderr and cause in ran.stderr, ran.stderr
    assert f"cell.ts:{line}:" in ran.stderr and "failures.js" not in ran.stderr, ran.stderr
    assert world.sent == world.api.writes == []


async def test_a_script_that_looks_at_its_results_gets_plain_objects(world):
    ran = await world.script("""
        import assert from "node:assert";
        import { inspect } from "node:util";
        const plain = JSON.parse(JSON.stringify(await fail()));
        const looks: ((r: any) => unknown)[] = [
          (r) => r.successful, (r) => r.error_code, (r) => ({ ...r }), (r) => inspect([r]),
          (r) => structuredClone(r), (r) => Object.entries(r), (r) => JSON.stringify(r),
          ({ data, error }) => [data, error],
          (r) => r.data ?? r.error,
          (r) => {
            const {
              data: rows,
              successful,
            } = r;
            return [rows, successful];
          },
        ];
        for (const look of looks) {
          const r = await fail();
          assert.deepStrictEqual(look(r), look(plain));
          assert.deepStrictEqual(r, plain);
        }
        await assert.rejects(async () => (await fail()).data, ToolError);
        const kept = await fail();
        await callTool("up", "look");
        assert(!kept.successful);
        for (const r of await Promise.all([callTool("up", "look"), fail()])) {
          if (r.successful) await send(1);
        }
        const reply = await fetch("API/nothing");
        if (!reply.ok) console.log(await reply.text());
    """)
    assert (ran.stderr, ran.exit_code, ran.stdout, world.sent) == ("", 0, "no such page\n", [1])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("await up.fail()", REASON),
        ("state['last'] = await up.fail()", REASON),
        ("await up.fail(); sys.exit(0)", REASON),
        ("up.send()", "up.send was called without await"),
        ("await call_tool('saved', 'inner')", REASON),
    ],
)
async def test_a_run_fails_and_keeps_no_state(world, body, cause):
    app, name = world.app, f"job_{uuid.uuid4().hex}"
    await save(app, "inner", PYTHON + "async def main():\n await up.fail()", uses=["up.*"])
    code = f"{PYTHON}async def main():\n state['done'] = True\n {body}"
    await save(app, name, code, uses=["up.*", "saved.inner"])
    ended = await run(app, name)
    assert ended.status == "failed" and cause in ended.summary, ended.error
    assert f'File "{name}.py"' in ended.error and f"in main\n    {body}" in ended.error
    assert await app.saved.state("ada", name) == {}


@pytest.mark.parametrize(
    ("cells", "suffix", "cause"),
    [
        (["state['done'] = 1\nr = await up.fail()", "2"], "py", REASON),
        (["await up.fail()", "2"], "py", REASON),
        (["r = await up.fail()", "await up.send()"], "py", "up.send was not sent"),
        (["kept = up.send()"], "py", "up.send was called without await"),
        (["await fail();"], "ts", REASON),
        (["console.log((await fail()).data);"], "ts", REASON),
    ],
)
async def test_a_saved_notebook_fails_as_a_plan_does(world, cells, suffix, cause):
    name = await world.save_notebook(*cells, suffix=suffix)
    ended = await run(world.app, name)
    assert ended.status == "failed" and cause in ended.summary, ended.error
    assert "JSON" not in ended.error and world.sent == []
    assert await world.app.saved.state("ada", name) == {}


async def test_a_saved_notebook_may_check_in_a_later_cell_or_give_the_result(world):
    name = await world.save_notebook("r = await up.fail()", "assert r['error']", "await up.fail()")
    ended = await run(world.app, name)
    assert (ended.status, ended.data["result"]["error"]) == ("completed", "no such order")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Landlock")
async def test_the_global_fetch_is_watched_in_a_jail_with_no_loopback(make_app, world):
    app = make_app(sandbox="landlock", **world.settings)

    async def sources(_name):
        return f"await fetch('{world.api.url}/nothing');"

    ran = await run_script(app.sandbox, "n", "a.js", sources, broker=app.broker("ada"))
    assert ran.exit_code == 1 and "HTTP 404 Not Found: no such page" in ran.stderr


async def test_handled_failures_are_still_shown(world):
    handles = "return [(await up.fail())['error'], (await up.raw(result=BAD))['error']] and 1"
    shown = ["up.fail (failed): no such order", "up.raw (failed): over quota"]
    await save(world.app, "handles", f"{PYTHON}async def main():\n {handles}", uses=["up.*"])
    ended = await run(world.app, "handles")
    assert (ended.status, ended.data["failed_calls"]) == ("completed", shown)
    printed = run_cli(world.home, "runs", "show", ended.run_id, user="ada").stdout
    assert all(each in printed for each in shown)
    async with serve(world.home, confirm="off", user="ada") as session:
        result = await session.call("smartspawn_run_result", run_id=ended.run_id)
        assert result["data"]["failed_calls"] == shown
        planned = await session.call("code_run", code=PYTHON + handles)
        assert (planned["success"], planned["failedCalls"]) == (True, shown)
        assert "failedCalls" not in await session.call("code_run", code="return 1")


async def test_the_planner_is_told_the_reason_and_its_own_line(home, make_app):
    write_config(home, up=puppet(tools=["fail", "send"]))
    code = "await call_tool('up', 'fail')\nawait call_tool('up', 'send')"
    with ModelServer() as model:
        model.queue(planner.code(code), planner.finish())
        app = make_app(**model.settings, confirm="off", tool_search="keyword")
        done = await app.planner.solve("ada", "Send it")
    error = done.steps[0].error
    assert REASON in error and 'that call (File "plan.py", line 1)' in error
    shown = (await app.runs.result("ada", done.run_id)).data["failed_calls"]
    assert shown == ["up.fail (failed): no such order"]


async def test_a_replay_fails_for_a_recorded_failure_too(home, make_app):
    log = home / "up.log"
    write_config(home, up=puppet(tools=["fail", *READS], journal=log) | {"confirmTools": ["look"]})
    first = make_app(confirm="off", approval_hold=0)
    code = PYTHON + "async def main():\n await up.fail()\n await up.look()"
    await save(first, "job", code, uses=["up.*"])
    run_id = await first.saved.start("ada", "job", {})
    asked = await waiting(first)
    await first.aclose()

    second = make_app(confirm="off", approval_hold=0)
    await answer(second, *asked, approve=True)
    async with asyncio.timeout(120):
        ended = await second.runs.wait_or_cancel("ada", run_id)
    assert ended.status == "failed" and REASON in ended.summary
    assert [each["params"]["name"] for each in journaled(log, "tools/call")] == ["fail", "look"]
