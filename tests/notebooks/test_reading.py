"""What a reader of tokens gets of an output."""

import json

import pytest

from runwright.notebooks.model import Display
from runwright.notebooks.terminal import as_on_a_terminal
from tests.notebooks.test_toolset import Book
from tests.support.server import serve

pytestmark = pytest.mark.anyio

PROGRESS = "for n in range(50_000): print(f'\\r\\x1b[32m{n} of 50,000\\x1b[0m', end='')\nprint()"
WIDE = "{f'measurement_{n}': [1.5, 2.5] for n in range(9)}"


@pytest.fixture(scope="module")
async def book(tmp_path_factory):
    async with serve(tmp_path_factory.mktemp("home"), cell_timeout=120) as server:
        yield await Book.create(server)


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        ("a,b\r\n1,2\r\n", "a,b\r\n1,2\r\n"),
        ("before\n10%\r20%\r100%\r\nafter", "before\n100%\nafter"),
        ("10%\r20%\r", "20%"),
        ("long line\rshort", "shortline"),
        ("long line\r\x1b[Kshort", "short"),
        ("long line\x1b[2K\x1b[1Gshort", "short"),
        ("step 1\b2\b3", "step 3"),
        ("\router 1\n\rinner 1\x1b[A\n\rinner 2\x1b[A\router 2\n\n", "outer 2\ninner 2\n"),
        ("\x1b[?25l\x1b[1;31mred\x1b[0m \x1b]8;;file:a\x1b\\link\x1b]8;;\x1b\\", "red link"),
        ("x" * 3000 + "\ry", "x" * 3000 + "\ny"),
    ],
    ids=range(10),
)
def test_text_is_as_a_terminal_shows_it(printed, shown):
    assert as_on_a_terminal(printed) == shown


async def test_a_progress_bar_is_its_last_state_but_an_ipynb_has_what_was_printed(book):
    ran = await book.run(PROGRESS)
    assert (ran["stdout"], ran["truncated"]) == ("49999 of 50,000\n", False)
    page = await book.call("cell_output", cellId=ran["cell"]["id"])
    assert (page["stdout"], page["nextOffset"]) == (ran["stdout"], None)
    assert (await book.server.call("code_run", code=PROGRESS))["logs"] == ran["stdout"]
    assert (await book.call("notebook_export", format="ipynb"))["ipynb"].count("of 50,000") > 50_000


async def test_a_table_of_nine_columns_is_whole(book):
    source = "import pandas, polars\n"
    source += f"for each in pandas, polars: print(each.DataFrame({WIDE}).describe())"
    in_plan = (await book.server.call("code_run", code=source))["logs"]
    for text in ((await book.run(source))["stdout"], in_plan):
        assert [text.count(f"measurement_{n}") for n in range(9)] == [2] * 9


async def test_every_display_has_useful_text(book):
    trace = {"type": "bar", "x": ["north", "south"], "y": {"dtype": "i2", "bdata": "LAEFAA=="}}
    figure = {"data": [trace], "layout": {"title": {"text": "Sales"}}}
    bundles = [{"application/vnd.plotly.v1+json": figure}, {"application/pdf": "aGk="}]
    ran = await book.run(
        f"from IPython.display import JSON\ndisplay(*{bundles}, raw=True)\nJSON({{'total': 3}})"
    )
    plot, other = ran["displays"]
    assert all(part in plot for part in ("Sales", "bar", "north", "[300, 5]"))
    assert "application/pdf" in other and json.loads(ran["value"]) == {"total": 3}
    for odd in ({"data": 1, "layout": []}, {"data": [1, {"x": {"bdata": 1}}]}):
        assert "Plotly" in Display(data={"application/vnd.plotly.v1+json": odd}).text


async def test_the_source_and_an_export_need_not_come_back(book, tmp_path):
    made = await book.run("6 * 7", echo=False)
    edited = await book.call("cell_update", cellId=made["cell"]["id"], content="1", echo=False)
    assert made["value"] == "42" and "content" not in made["cell"] | edited["cell"]
    saved = await book.call("notebook_export", path=str(tmp_path / "a.src.md"), echo=False)
    assert set(saved) == {"success", "path"} and (tmp_path / "a.src.md").exists()
