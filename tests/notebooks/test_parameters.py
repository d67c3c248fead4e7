"""A parameter that a notebook would ignore is refused, with a list of those that it has."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from runwright import InvalidInput
from runwright.notebooks.model import NewCell
from tests.support.server import run_cli, run_cli_here, serve

DEFAULTS = "import os\nyear, month = 2020, 1\nif os.sep:\n    region: str = 'eu'"
EXPORTS = """
// export const old = 1, older = 2;
const hidden = /[('"]/, unseen = 2;
export const year: number = 2020, place = { city: "a, b = c", zip: 1 },
  sizes: Map<string, number> = new Map();
export const { low, top: high } = { low: 1, top: 2 };
"""
# A notebook's cells, the parameters that it lists, others that it takes, and some that it refuses.
NOTEBOOKS = [
    (
        {"parameters.py": DEFAULTS, "a.py": "print(year, extra)"},
        "year, month, region, extra",
        "",
        "a",
    ),
    ({"a.py": "%matplotlib inline\nyear = 2020\nprint(year)"}, "", "", "year"),
    ({"a.py": "def show(x):\n    print(x, year, late)", "b.py": "late = 1"}, "year", "", "x late"),
    ({"a.py": "year = int(year)\nfor row in [id]: print(row)"}, "year", "id", "row"),
    ({"a.py": "try:\n    year\nexcept NameError:\n    year = 1"}, "year", "", ""),
    ({"a.py": "year = globals().get('year', 1)\n!echo $month"}, "", "year month", ""),
    ({"a.py": "debug = False", "parameters.py": "year = 1", "b.py": "debug"}, "year", "debug", ""),
    ({"parameters.ts": EXPORTS}, "year, place, sizes, low, high", "", "older unseen zip number c"),
    ({"a.ts": "import { year as y, month } from './parameters.ts'"}, "year, month", "", "y"),
    ({"a.js": "import * as p from './parameters.js'; p.year"}, "", "year", ""),
]


@pytest.mark.anyio
async def test_the_parameters_are_what_is_declared_or_read_before_it_is_set(make_app, tmp_path):
    notebooks, path = make_app().notebooks, tmp_path / "copy.src.md"
    for files, listed, also, refused in NOTEBOOKS:
        cells = [NewCell(type="code", filename=name, content=text) for name, text in files.items()]
        language = "python" if cells[0].filename.endswith(".py") else "typescript"
        notebook = await notebooks.create("ada", "Report", language, cells=cells)
        await notebooks.export_path("ada", notebook.id, path)
        taken = dict.fromkeys([*listed.replace(",", "").split(), *also.split()], 1)
        await notebooks.open_path("ada", path, parameters=taken)
        for name in ["yaer", *refused.split()]:
            message = f"no parameter {name}. " + (
                f".* are: {listed}\\." if listed else "It has none"
            )
            with pytest.raises(InvalidInput, match=message):
                await notebooks.open_path("ada", path, parameters=taken | {name: 1})


def test_the_command_refuses_before_any_cell_runs(home, tmp_path):
    tagged = {"metadata": {"tags": ["parameters"]}}
    cells = [new_code_cell("year = 1", **tagged), new_code_cell("month = 1", **tagged)]
    path = tmp_path / "report.ipynb"
    nbformat.write(new_notebook(cells=[*cells, new_code_cell("print(year, month)")]), path)
    ran = run_cli_here(home, "run", path, "--param", "yaer=2")
    assert (ran.returncode, ran.stdout) == (2, "") and "are: year, month." in ran.stderr
    assert run_cli(home, "run", path, "-p", "year=2", "-p", "month=3").stdout == "2 3\n"


@pytest.mark.anyio
async def test_notebook_execute_refuses_too(make_app, home):
    app = make_app()
    cells = [NewCell(type="code", filename="parameters.py", content="year = 1")]
    notebook = await app.notebooks.create(app.settings.user, "Report", "python", cells=cells)
    async with serve(home) as agent:
        call = {"sessionId": notebook.id, "parameters": {"yaer": 2}}
        assert "Its parameters are: year." in await agent.refused("notebook_execute", **call)
