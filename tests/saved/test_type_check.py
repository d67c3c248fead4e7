"""The type check finds what would fail on a branch that didn't run, and passes right code."""

import re
import sysconfig
from pathlib import Path

import pytest

from runwright.saved.dry.type_check import check_types
from runwright.testing.composio import ComposioStandIn
from tests.approvals.support import TOOLS
from tests.saved.support import save
from tests.tools.support import puppet, write_config

pytestmark = pytest.mark.anyio

ROOT = Path(__file__).parents[2]
FIELDS = {
    "to": {"type": "string"},
    "count": {"type": "integer"},
    "kind": {"enum": ["a", "b"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "extra": {"type": "object", "properties": {"a": {"type": "integer"}}},
    "from": {"type": "string"},
}
MAIL = {"name": "mail", "inputSchema": {"type": "object", "properties": FIELDS, "required": ["to"]}}
HEAD = """# /// script
# [tool.ty.rules]
# all = "ignore"
# ///
import datetime, pathlib
from sandbox_py import each, fetch, job, state
from sandbox_py.servers import shop
await asyncio.sleep(0)
async def helper(n: int) -> dict: ...
async def main(text: str | None = None, n: int = 0):
    if n:
"""
WRONG = {
    "await shop.mail('a', cuont=1)": "parameter of function `shop.mail`",
    "await shop.post('#a')": "required parameter `text`",
    "await shop.post('#a', 'b', 'c')": "Too many",
    "await shop.mail('a', to='b')": "Multiple values",
    "await shop.mail(n)": "Expected `str`, found `int`",
    "await shop.mail('a', count='ten')": "ten",
    "await shop.mail('a', kind='c')": "Literal",
    "await shop.mail(['a'])": "found `list",
    "await shop.mial('a')": "no member `mial`",
    "shop.mail('a')": "not awaited",
    "helper(1)": "not awaited",
    "print(shop.look()['data'])": "not awaited",
    "print(fetch('https://example.com').status)": "not awaited",
    "await shop.mail(helper(1))": "not awaited",
    "await each([1], helper, keys=str)": "`keys`",
    "print(job.sinse)": "`sinse`",
    "print(totl)": "`totl`",
}
RIGHT = [
    "await shop.mail(text, count=None, kind=text, tags=('a',), extra={'b': [1]})",
    "await shop.mail(datetime.date.today(), count='5', tags={'a'}, extra='{}')",
    "await shop.mail(pathlib.Path('a'), count=n / 2, tags='[]')",
    "await shop.mail(**state); await shop.look(anything=1)",
    "other = shop; await other.delete_row()",
    "asyncio.create_task(shop.mail('a')); await asyncio.gather(*[helper(x) for x in 'ab'])",
    "pending = shop.look(); print((await pending)['data']['any']['thing'] + 1)",
    "print(await helper('text'), text.upper(), job.since.year, job.event.json(), json.dumps(1))",
    "await each([1], lambda item: shop.mail(str(item)))",
    "rows: list[Row] = []; frame: 'pd.DataFrame' = None",
    "global cache; cache = 1; print(cache, __file__, __name__)",
    "import no_such_package; no_such_package.run()",
]


def module(lines):
    return HEAD + "".join(f"        {line}\n" for line in lines)


@pytest.fixture
def app(make_app, home):
    write_config(home, shop=puppet(tools=[*TOOLS, MAIL]))
    return make_app()


async def test_it_finds_each_mistake_at_a_test_and_at_a_save(app):
    tried = await app.saved.test("ada", "job", code=module(WRONG))
    assert tried.success and len(tried.problems) == len(WRONG), "\n".join(tried.problems)
    for number, (problem, words) in enumerate(zip(tried.problems, WRONG.values(), strict=True), 12):
        assert problem.startswith(f"job.py, line {number}: ") and words in problem
    assert (await save(app, "job", module(WRONG))).problems == tried.problems


async def test_it_passes_right_code(app):
    for lines in (RIGHT, ["await shop.mail('a', **{'from': 'b'})"]):
        saved = await save(app, "job", module(lines))
        assert (saved.problems, saved.notes) == ([], [])


async def problems_in(app, sources):
    toolbox, found = app.tools.for_user("ada"), []
    for name, text in sources:
        report = await check_types(app.sandbox, toolbox, {"job": [(name, text)]})
        found += report.problems + report.notes
    return found


@pytest.mark.slow
async def test_it_passes_the_tools_in_the_docs(make_app):
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    blocks = [
        (page.name, block)
        for page in pages
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        if "def main(" in block and "sandbox_py" in block
    ]
    with ComposioStandIn() as composio:
        for toolkit in ("gmail", "slack"):
            composio.connect("ada", toolkit)
        app = make_app(**composio.settings)
        await app.tools.for_user("ada").list_tools("gmail")
        assert len(blocks) > 1 and await problems_in(app, blocks) == []


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_it_passes_the_code_of_others(app, capsys):
    library, packages = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    files = [*library.glob("asyncio/*.py"), *library.glob("[a-h]*.py")]
    for name in ("anyio", "mcp", "starlette", "uvicorn", "dbos"):
        files += (packages / name).rglob("*.py")
    sources = [(str(file), file.read_text("utf-8")) for file in files]
    problems = await problems_in(app, sources)
    with capsys.disabled():
        print(f"\n{len(files)} files, {sum(text.count(chr(10)) for _, text in sources):,} lines")
    assert problems == []
