"""A notebook as a tool: its parameters are the inputs, and its last value is the result."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from runwright.errors import LimitExceeded
from runwright.notebooks.model import NewCell
from runwright.sandbox.environment import ToolNeeds
from tests.saved.support import call, data, run, save

pytestmark = pytest.mark.anyio


def tagged(source, tag):
    return new_code_cell(source, metadata={"tags": [tag]})


@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "file"])
async def test_a_jupyter_notebook(app, shop, home, tmp_path, is_stored):
    cells = [
        new_markdown_cell("Totals a month."),
        tagged("month = '2026-01'  # As YYYY-MM\nrate: float = 2", "parameters"),
        tagged("month = 'of an earlier run'", "injected-parameters"),
        tagged("raise SystemError", "skip-execution"),
        tagged("1 / 0", "raises-exception"),
        new_code_cell(
            "from sandbox_py import state\nfrom sandbox_py.servers import shop\n"
            "await shop.post('#a', month)\nstate['last'] = month\n!echo $month > month.txt"
        ),
        new_code_cell("print('done')\n{'month': month, 'total': 10 * rate}"),
    ]
    nbformat.write(new_notebook(cells=cells), path := tmp_path / "Totals.ipynb")
    if is_stored:
        notebook = await app.notebooks.open_path("ada", path)
        code = await app.saved.notebook_as_file("ada", notebook.id)
    else:
        _, code = await app.saved.read_file(path)
    saved = await save(app, "totals", code)
    assert saved.signature == "saved.totals(month: str = '2026-01', rate: float = 2)"
    assert saved.uses == ["shop.post"]
    assert (await save(app, "totals", (await app.saved.get("ada", "totals")).code)).version == 1

    result = await run(app, "totals", month="2026-11", rate=0.5)
    assert result.data["result"] == {"month": "2026-11", "total": 5}, result.error
    assert result.data["logs"].endswith("done\n") and shop.posts == ["2026-11"]
    assert (await app.runs.artifact("ada", result.run_id, "file:month.txt")).content == "2026-11\n"
    assert await app.saved.state("ada", "totals") == {"last": "2026-11"}
    assert app.sandbox.live_kernels == 0 and not list(home.glob("scratch/*/work/*"))


async def test_arguments_arrive_as_their_annotated_types(app):
    parameters = (
        "from datetime import date, timedelta\nfrom pathlib import Path\nclass Frame: ...\n"
        "day: date = date(2026, 1, 1)\nuntil: date = None\nfiles: list[Path] = []\n"
        "span: timedelta = timedelta(0)\nframe: Frame = None\nnote = ''"
    )
    result = "[repr(each) for each in (day, until, files, span, frame, note)]"
    cells = [
        NewCell(type="code", filename="parameters.py", content=parameters),
        NewCell(type="code", filename="main.py", content=result),
    ]
    notebook = await app.notebooks.create("ada", "Days", "python", cells=cells)
    await save(app, "days", await app.saved.notebook_as_file("ada", notebook.id))
    schema = (await app.saved.get("ada", "days")).input_schema
    assert schema["properties"]["day"] == {"type": "string", "format": "date"}

    given = {"until": None, "files": ["a.txt"], "span": "P2D", "frame": [1], "note": "2026-11-02"}
    assert await data(app, "days", day="2026-11-02", **given) == [
        "datetime.date(2026, 11, 2)",
        "None",
        "[PosixPath('a.txt')]",
        "datetime.timedelta(days=2)",
        "[1]",
        "'2026-11-02'",
    ]
    assert (await call(app, "days", day="soon"))["error"].startswith("Bad argument day")


async def test_a_typescript_notebook_calls_a_saved_tool(app):
    await save(app, "double", "def main(n: float):\n    return 2 * n")
    source = (
        "import { callTool } from 'runwright';\nimport { n } from './parameters.ts';\n"
        "if (n < 0) throw new Error('negative');\nconsole.log('working');\n"
        "console.log(JSON.stringify((await callTool('saved', 'double', { n })).data));"
    )
    cells = [
        NewCell(type="code", filename="parameters.ts", content="export const n: number = 1;"),
        NewCell(type="code", filename="main.ts", content=source),
    ]
    notebook = await app.notebooks.create("ada", "Doubles", "typescript", cells=cells)
    saved = await save(app, "outer", await app.saved.notebook_as_file("ada", notebook.id))
    assert (saved.signature, saved.uses) == ("saved.outer(n: float = 1)", ["saved.double"])
    assert await data(app, "outer", n=1.5) == 3
    error = (await call(app, "outer", n=-1))["error"]
    assert "The cell main.ts failed" in error and "negative" in error


async def test_a_saved_notebook_is_held_to_the_disk_limit(make_app):
    app = make_app(disk_limit="1MiB")
    source = "import os\nopen('large', 'wb').write(os.urandom(2**21))"
    cells = [NewCell(type="code", content=source)]
    notebook = await app.notebooks.create("ada", "Large", "python", cells=cells)
    await save(app, "large", await app.saved.notebook_as_file("ada", notebook.id))
    assert "--disk-limit" in (await run(app, "large")).error


async def test_a_file_that_is_left_open_is_flushed_at_the_end(make_app, tmp_path):
    (folder := tmp_path / "out").mkdir()
    app = make_app(mount=[f"{folder}:rw"])
    source = f"log = open({str(folder / 'log')!r}, 'w')\nlog.write('kept')"
    cells = [NewCell(type="code", content=source)]
    notebook = await app.notebooks.create("ada", "Log", "python", cells=cells)
    await save(app, "log", await app.saved.notebook_as_file("ada", notebook.id))
    assert await data(app, "log") == 4
    assert (folder / "log").read_text() == "kept"


async def test_a_saved_notebooks_kernel_is_not_evicted_between_its_cells(make_app):
    app = make_app(max_kernels=1)
    sandbox, broker = app.sandbox, app.broker("ada")

    async def use(notebook_id):
        async with sandbox.kernel(notebook_id, sandbox.execution(broker, None, None, None)):
            pass

    other = await app.notebooks.create("ada", "Other", "python")
    async with sandbox.temporary_notebook(ToolNeeds(), broker, "report") as temporary:
        await use(temporary)
        with pytest.raises(LimitExceeded, match="RUNWRIGHT_MAX_KERNELS"):
            await use(other.id)
    await use(other.id)
