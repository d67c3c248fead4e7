import asyncio
import shutil

import pytest

from runwright import Unavailable
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import Output

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not shutil.which("node"), reason="no Node")]


def run_first(sandbox, cells, **options):
    async def sources(name):
        return cells.get(name)

    options.setdefault("broker", Broker("me"))
    return sandbox.run_script("shared", next(iter(cells)), sources, **options)


async def test_cells_import_one_another_by_any_name_and_load_once(sandbox):
    cells = {
        "main.ts": "import {n} from './a.ts'\nimport {n as m} from './a.js'\n"
        "import old from './old.cts'\nconst {k} = await import('./k.mjs')\n"
        "enum E {A}\nconsole.log(n + m + old + k + E.A)",
        "a.ts": "console.log('once'); export const n: number = await Promise.resolve(1)",
        "old.cts": "const n: number = require('./older.cjs'); module.exports = n",
        "older.cjs": "module.exports = 10",
        "k.mjs": "export const k = 100",
    }
    result = await run_first(sandbox, cells)
    assert (result.stdout, result.stderr, result.exit_code) == ("once\n112\n", "", 0)


async def test_an_import_follows_edits_renames_and_deletions(sandbox):
    main = {"main.js": "import {v} from './v.js'; console.log(v)"}
    for name, value in [("v.js", 1), ("v.js", 2), ("v.ts", 3), ("v.js", 2)]:
        result = await run_first(sandbox, main | {name: f"export const v = {value}"})
        assert result.stdout == f"{value}\n"
    assert "Cannot find module 'v.js'" in (await run_first(sandbox, main)).stderr


@pytest.mark.parametrize(
    ("cells", "place"),
    [
        ({"a.ts": "type T = 1\n\nthrow new Error('no')"}, "a.ts:3"),
        ({"a.js": "\nnull.x"}, "a.js:2"),
        ({"a.ts": "\nlet x: = 1"}, "a.ts:2"),
        ({"a.js": "\nlet = = 1"}, "a.js:2"),
        ({"a.js": "import './b.ts'", "b.ts": "\n\n\nlet x: = 1"}, "b.ts:4"),
        ({"a.js": "setTimeout(() => {\nthrow new Error('late') })"}, "a.js:2"),
    ],
)
async def test_an_error_names_the_cell_and_line(sandbox, cells, place):
    result = await run_first(sandbox, cells)
    assert result.exit_code == 1 and place in result.stderr
    assert "notebooks/" not in result.stderr and "node:internal" not in result.stderr


async def test_exit_codes_and_late_output_are_real(sandbox):
    flood = await run_first(sandbox, {"a.js": "console.log('x'.repeat(2e6)); process.exit(4)"})
    assert (flood.exit_code, len(flood.stdout)) == (4, 2_000_001)
    late = "process.on('exit', () => console.log(2)); setTimeout(() => console.log(1), 20)"
    assert (await run_first(sandbox, {"a.js": late})).stdout == "1\n2\n"
    assert (await run_first(sandbox, {"a.js": "await new Promise(() => {})"})).exit_code == 13


async def test_a_cell_calls_tools_side_by_side(sandbox):
    class Tools:
        together = asyncio.Barrier(2)

        def effect(self, server, tool, arguments):
            return [server, tool, arguments["n"]]

        async def gate(self, effect):
            await self.together.wait()
            return {"data": effect}

    source = (
        "import {callTool, spawn} from 'runwright'\n"
        "const all = await Promise.all([1, 2].map((n: number) => callTool('s', 't', {n})))\n"
        "console.log(all.map(r => r.data).join())\nawait spawn('x')"
    )
    broker = Broker("me", tools=Tools(), gate=Tools().gate)
    result = await run_first(sandbox, {"a.ts": source}, broker=broker)
    assert result.stdout == "s,t,1,s,t,2\n" and "not offered" in result.stderr


@pytest.mark.skipif(not shutil.which("bwrap"), reason="no bubblewrap")
async def test_under_bubblewrap_a_notebook_has_a_loopback_of_its_own(make_sandbox):
    sandbox, stop, output = make_sandbox(sandbox="bubblewrap"), asyncio.Event(), Output(999)
    server = (
        "import http from 'http'\n"
        "http.createServer((_, r) => r.end('hi')).listen(8123, () => console.log('up'))"
    )
    serving = asyncio.create_task(run_first(sandbox, {"s.js": server}, stop=stop, output=output))
    while not output.stdout.size and not serving.done():
        await asyncio.sleep(0.01)
    client = "console.log(await (await fetch('http://localhost:8123')).text())"
    assert (await run_first(sandbox, {"c.js": client})).stdout == "hi\n"
    fetch = "import urllib.request as r; r.urlopen('http://localhost:8123').read()"
    assert (await sandbox.run_python("shared", fetch, broker=Broker("me"))).value == "b'hi'"
    assert "refused" in (await sandbox.run_python("other", fetch, broker=Broker("me"))).stderr
    stop.set()
    assert (await serving).stopped


async def test_a_missing_node_is_named_and_python_still_runs(make_sandbox, tmp_path):
    sandbox = make_sandbox(node=tmp_path / "node")
    with pytest.raises(Unavailable, match="Install Node 20"):
        await run_first(sandbox, {"a.js": ""})
    assert (await sandbox.run_python("shared", "1", broker=Broker("me"))).value == "1"
