import asyncio
import json
import random
import time

import pytest
from sqlalchemy import event

from runwright import Conflict, InvalidInput, LimitExceeded, NotFound
from runwright.notebooks.model import CellOutput, Display, NewCell

pytestmark = pytest.mark.anyio


def code(content="", **fields):
    return NewCell(type="code", content=content, **fields)


@pytest.fixture
def notebooks(make_app, database_url):
    return make_app(database_url=database_url).notebooks


async def test_cells_keep_the_order_of_a_list(notebooks):
    ids = ("me", (await notebooks.create("me", "Order")).id)
    expected, dice = [], random.Random(1)
    # Many in one place use up the room between two positions.
    for index in [0, 1, *[1] * 40]:
        expected.insert(index, (await notebooks.add_cell(*ids, code(), index)).id)
    for _ in range(60):
        cell_id, index = dice.choice(expected), dice.randrange(len(expected))
        expected.remove(cell_id)
        if dice.random() < 0.2:
            await notebooks.delete_cell(*ids, cell_id)
        else:
            await notebooks.move_cell(*ids, cell_id, index)
            expected.insert(index, cell_id)
        assert [cell.id for cell in await notebooks.cells(*ids)] == expected
    assert (await notebooks.get(*ids)).cell_count == len(expected)


async def test_an_edit_over_a_newer_version_is_caught(notebooks):
    ids = ("me", (await notebooks.create("me", "Versions")).id)
    cell = await notebooks.add_cell(*ids, code("first"))
    edits = [notebooks.update_cell(*ids, cell.id, f"\0é{n}\r\n", cell.version) for n in range(4)]
    results = await asyncio.gather(*edits, return_exceptions=True)
    (winner,) = (result for result in results if not isinstance(result, Conflict))
    assert await notebooks.cell(*ids, cell.id) == winner
    assert winner.version == 2


async def test_changes_hold_only_what_is_new(notebooks):
    notebook = await notebooks.create("me", "Feed", cells=[code("a", id="a"), code("b", id="b")])
    ids = ("me", notebook.id)
    whole = await notebooks.changes(*ids)
    assert (whole.order, [cell.content for cell in whole.cells]) == (["a", "b"], ["a", "b"])
    quiet = await notebooks.changes(*ids, whole.notebook.revision)
    assert (quiet.order, quiet.cells) == (None, [])
    await notebooks.update_cell(*ids, "b", "new")
    edited = await notebooks.changes(*ids, whole.notebook.revision)
    assert (edited.order, [cell.content for cell in edited.cells]) == (None, ["new"])
    await notebooks.delete_cell(*ids, "a")
    deleted = await notebooks.changes(*ids, edited.notebook.revision)
    assert (deleted.order, deleted.cells) == (["b"], [])


async def test_search_finds_words_of_the_title_in_any_case(notebooks):
    for title in ("Über 100% sales", "Sales by region", "Costs"):
        await notebooks.create("me", title)
    await notebooks.create("you", "Sales")

    async def titles(*arguments):
        page = await notebooks.search("me", *arguments)
        return [notebook.title for notebook in page.notebooks], page.total

    assert await titles("SALES") == (["Sales by region", "Über 100% sales"], 2)
    assert await titles("sales über") == await titles("%") == (["Über 100% sales"], 1)
    assert await titles("", 1, 1) == (["Sales by region"], 3)


async def test_creating_by_id_twice_changes_nothing(notebooks):
    output = CellOutput(stdout="hi", displays=[Display(data={"text/plain": "1"}, is_value=True)])
    cells = [code("1", id="step-1", output=output)]
    made = [notebooks.create("me", "Plan", cells=cells, notebook_id="plan") for _ in range(3)]
    assert len(set(await asyncio.gather(*made))) == 1
    await notebooks.add_cell("me", "plan", code("other", id="step-1"))
    assert [cell.content for cell in await notebooks.cells("me", "plan")] == ["1"]
    assert await notebooks.output("me", "plan", "step-1") == output


async def test_another_users_notebook_does_not_exist(notebooks):
    await notebooks.create("me", "Mine", cells=[code("1", id="c")], notebook_id="mine")
    before = await notebooks.changes("me", "mine")
    attempts = [
        ("get",), ("changes",), ("cells",), ("export",), ("delete",), ("restart",),
        ("install", []), ("file", "cell1.ts"), ("add_cell", code()), ("cell", "c"),
        ("update_cell", "c", ""), ("move_cell", "c", 0), ("delete_cell", "c"), ("execute", "c"),
        ("stop", "c"), ("output", "c"),
    ]  # fmt: skip
    for method, *arguments in attempts:
        with pytest.raises(NotFound, match="no notebook 'mine'"):
            await getattr(notebooks, method)("you", "mine", *arguments)
    assert await notebooks.changes("me", "mine") == before


async def test_bad_input_changes_nothing(make_app):
    notebooks = make_app(max_cells=2, source_limit=10).notebooks
    ids = ("me", (await notebooks.create("me", "Full", cells=[code(id="c", filename="a.py")])).id)
    before = await notebooks.changes(*ids)
    for cell, index, cause in [
        (code(filename="../a.py"), None, "not a valid filename"),
        (code(filename="b.py\n"), None, "not a valid filename"),
        (code(filename="a.py"), None, "already has a.py"),
        (NewCell(type="markdown", content="", filename="b.py"), None, "Only a code cell"),
        (code("é" * 6), None, "RUNWRIGHT_SOURCE_LIMIT"),
        (code("\ud800"), None, "surrogate"),
        (code(), 2, "from 0 to 1"),
        (code(), -1, "from 0 to 1"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await notebooks.add_cell(*ids, cell, index)
    with pytest.raises(InvalidInput, match="from 0 to 0"):
        await notebooks.move_cell(*ids, "c", 1)
    with pytest.raises(InvalidInput, match="title"):
        await notebooks.create("me", " \n")
    assert await notebooks.changes(*ids) == before
    await notebooks.add_cell(*ids, code("é" * 5))
    with pytest.raises(LimitExceeded, match="RUNWRIGHT_MAX_CELLS"):
        await notebooks.add_cell(*ids, code())


async def test_code_gets_a_free_filename_in_the_notebooks_language(make_app):
    notebooks = make_app().notebooks
    cells = [code(), code(filename="cell1.py"), code()]
    ids = ("me", (await notebooks.create("me", "Names", "python", cells=cells)).id)
    await notebooks.add_cell(*ids, code())
    names = [cell.filename for cell in await notebooks.cells(*ids)]
    assert names == ["cell2.py", "cell1.py", "cell3.py", "cell4.py"]


async def test_the_database_does_as_much_for_a_cell_among_2000_as_among_20(make_app):
    app = make_app()
    steps = []

    @event.listens_for(app.db.engine, "before_cursor_execute")
    def count_steps(_connection, cursor, *_):
        cursor.connection.set_progress_handler(lambda: steps.append(1), 1)

    async def work(size):
        cells = [code("1", id=f"c{n}") for n in range(size)]
        ids = ("me", (await app.notebooks.create("me", "Size", "python", cells=cells)).id)
        await app.notebooks.execute(*ids, "c0")
        since = (await app.notebooks.get(*ids)).revision
        steps.clear()
        await app.notebooks.update_cell(*ids, "c9", "2")
        await app.notebooks.execute(*ids, "c9")
        assert len((await app.notebooks.changes(*ids, since)).cells) == 1
        added = await app.notebooks.add_cell(*ids, code())
        await app.notebooks.move_cell(*ids, added.id, 3)
        await app.notebooks.delete_cell(*ids, added.id)
        return len(steps)

    assert await work(2000) < 2 * await work(20)


async def test_a_large_notebook_is_not_worked_on_in_the_event_loop(make_app):
    """By shares of the processor's work, which the machine's load doesn't change."""
    notebooks = make_app().notebooks
    shown = {"output_type": "stream", "name": "stdout", "text": ["a line\n"] * 500}
    cell = {"cell_type": "code", "source": ["x = 1\n"] * 500, "outputs": [shown]}
    text = json.dumps({"nbformat": 4, "nbformat_minor": 4, "cells": [cell] * 400})

    async def off_the_loop(work):
        on_loop, in_all = time.thread_time(), time.process_time()
        result = await work
        assert time.thread_time() - on_loop < (time.process_time() - in_all) / 4
        return result

    book = await off_the_loop(notebooks.open_content("me", text))
    assert len((await off_the_loop(notebooks.changes("me", book.id))).cells) == 400
    assert len(await off_the_loop(notebooks.export("me", book.id, "ipynb"))) > len(text)
