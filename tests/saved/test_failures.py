"""A failed run's summary is all that a list, a schedule or a webhook shows, so it has the cause."""

import pytest

from runwright.notebooks.model import NewCell
from tests.saved.support import run, save

pytestmark = pytest.mark.anyio


async def run_notebook(app, language, filename, source):
    cells = [NewCell(type="code", filename=filename, content=source)]
    notebook = await app.notebooks.create("ada", "Rows", language, cells=cells)
    await save(app, "job", await app.saved.notebook_as_file("ada", notebook.id))
    return await run(app, "job")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("import tiny", "ModuleNotFoundError: No module named 'tiny' A tool names its packages"),
        ("raise ValueError('Bad rows:\\n    3\\n    9')", "ValueError: Bad rows: 3 9"),
        ("raise KeyError('late') from OSError('early')", "KeyError: 'late'"),
        ("compile('1 +', 'sum.py', 'exec')", "SyntaxError: invalid syntax"),
        (
            "raise ExceptionGroup('Rows', [ValueError('No price')])",
            "ExceptionGroup: Rows (1 sub-exception) ValueError: No price",
        ),
        ("again = lambda: again()\n    again()", "RecursionError: maximum recursion depth"),
    ],
)
async def test_the_summary_starts_with_the_exception(make_app, body, cause):
    await save(app := make_app(), "job", f"def main():\n    {body}")
    ended = await run(app, "job")
    assert ended.status == "failed" and ended.summary.startswith(cause), ended.error


@pytest.mark.parametrize(
    ("language", "filename", "source", "cause"),
    [
        ("python", "a.py", "raise ValueError('No rows:\\nnone')", "ValueError: No rows: none"),
        ("python", "a.py", "import tiny", "ModuleNotFoundError: No module named 'tiny'"),
        ("javascript", "a.js", "throw new Error('No rows')", "Error: No rows"),
        ("javascript", "a.js", "(await import('node:fs')).statSync('x')", "Error: ENOENT"),
        ("javascript", "a.js", "JSON.parse('{')", "SyntaxError: "),
        ("javascript", "a.js", "throw 'No rows'", "No rows"),
        ("javascript", "a.js", "import 'tiny'", "Error [ERR_MODULE_NOT_FOUND]: Cannot find"),
        ("typescript", "a.ts", "const n: any = null;\nn.rows", "TypeError: Cannot read properties"),
    ],
)
async def test_a_notebook_gives_its_exception_too(make_app, language, filename, source, cause):
    ended = await run_notebook(make_app(), language, filename, source)
    assert ended.status == "failed" and ended.summary.startswith(cause), ended.error
    assert "Node.js" not in ended.summary and "\n" not in ended.summary


async def test_an_exception_that_was_only_logged_does_not_hide_the_ending(make_app):
    source = """\
import sys, traceback
try:
    1 / 0
except Exception:
    traceback.print_exc()
print("still working\\n" * 50, file=sys.stderr)
sys.exit("The disk is full.")"""
    ended = await run_notebook(make_app(), "python", "a.py", source)
    assert ended.summary.endswith("The disk is full.") and len(ended.summary) <= 300
