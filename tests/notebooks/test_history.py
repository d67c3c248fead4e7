"""No edit is lost: a person's is shown to the agent first, and earlier text can be brought back."""

import json

import httpx2
import pytest

from runwright import InvalidInput, NotFound
from runwright.notebooks.model import NewCell
from tests.notebooks.test_toolset import Book
from tests.support.server import serve_http

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def agent_and_page(tmp_path_factory):
    with serve_http(tmp_path_factory.mktemp("home")) as http:
        headers = {"Authorization": f"Bearer {await http.token('ada')}"}
        async with (
            http.connect("ada") as agent,
            httpx2.AsyncClient(base_url=http.url, headers=headers, timeout=90) as page,
        ):
            yield agent, page


async def test_an_agent_is_shown_a_persons_edit_once_before_it_can_replace_it(agent_and_page):
    agent, page = agent_and_page
    book = await Book.create(agent)
    cell_id = await book.add("rate = 1")

    async def edit(content, version):
        path = f"/notebooks/{book.id}/cells/{cell_id}/edit"
        (await page.post(path, json={"content": content, "version": version})).raise_for_status()

    await edit("rate = 2  # from the contract", 1)
    await book.call("cell_output", cellId=cell_id)
    refusal = await book.refused("cell_update", cellId=cell_id, content="rate = 3", run=True)
    assert refusal.endswith("version 2:\n\nrate = 2  # from the contract")
    updated = await book.call("cell_update", cellId=cell_id, content="rate = 3")
    assert updated["cell"]["version"] == 3
    assert "rate = 3" in await book.refused("cell_update", cellId=cell_id, content="", version=1)

    uri = f"srcbook://session/{book.id}/cell/{cell_id}"
    readings = [book.call("notebook_open"), book.call("notebook_export"), agent.read(uri)]
    for round, reading in enumerate(readings):
        await edit("theirs", 3 + 2 * round)
        await reading
        await book.call("cell_update", cellId=cell_id, content="mine")

    entries = (await book.call("cell_history", cellId=cell_id))["entries"]
    assert [entry["version"] for entry in entries] == list(range(8, 0, -1))
    assert "from the contract" in (await page.get(f"/notebooks/{book.id}/history")).text
    await page.post(f"/notebooks/{book.id}/history/{entries[-2]['id']}/restore")
    assert "from the contract" in await book.refused("cell_history", restore=entries[-1]["id"])
    assert (await book.call("cell_history", restore=entries[-1]["id"]))["cell"][
        "content"
    ] == "rate = 1"


async def test_renaming_and_restarting(agent_and_page):
    agent, _ = agent_and_page
    book = await Book.create(agent)
    first, second = (await book.run("n = 1"))["cell"]["id"], await book.add("console.log(2)")
    edit = {"cellId": second, "content": "console.log(2)"}
    assert "already has" in await book.refused("cell_update", **edit, filename="cell1.py")
    assert "Use letters" in await book.refused("cell_update", **edit, filename="../a.py")
    assert (await book.call("cell_update", **edit, filename="b.js", run=True))["stdout"] == "2\n"
    await book.call("notebook_update", title=" Über\nall ")
    assert (await agent.call("notebook_list", query="über"))["notebooks"][0]["title"] == "Über all"
    assert "1 to 500" in await book.refused("notebook_update", title=" ")
    await book.call("notebook_restart")
    after = await book.call("cell_update", cellId=first, content="n", run=True)
    assert "NameError" in after["stderr"]


async def test_parameters_hold_for_one_run_and_change_no_cell(agent_and_page):
    book = await Book.create(agent_and_page[0])
    await book.add("year, name = 1, 'a'", filename="parameters.py")
    await book.add("export const year = 1, name = 'a'", filename="parameters.ts")
    await book.add("%%capture\npass")
    await book.add("print(year, name)")
    await book.add(
        "import * as p from './parameters.js'; console.log(p.year, p.name)", filename="a.ts"
    )
    before = await book.call("notebook_export")
    for parameters, printed in [({"year": "'); \n"}, "'); \n a\n"), ({}, "1 a\n")]:
        ran = await book.call("notebook_execute", parameters=parameters)
        assert [cell["stdout"] for cell in ran["cells"]] == ["", "", "", printed, printed]
    assert await book.call("notebook_export") == before
    assert "can't name" in await book.refused("notebook_execute", parameters={"a b": 1})


async def test_a_deleted_cell_comes_back_in_its_place(make_app, database_url):
    notebooks = make_app(database_url=database_url).notebooks
    tagged = {"metadata": {"tags": ["skip-execution"]}}
    cells = [NewCell(id=id, type="code", content=f"{id}\0é", extras=tagged) for id in "abc"]
    ids = ("me", (await notebooks.create("me", "Book", "python", cells=cells)).id)
    await notebooks.update_cell(*ids, "b", "newer")
    await notebooks.delete_cell(*ids, "b")
    await notebooks.add_cell(*ids, NewCell(id="d", type="code", content="", filename="cell2.py"))
    deleted, replaced = await notebooks.history(*ids)
    assert (deleted.deleted, deleted.content, replaced.deleted) == (True, "newer", False)

    back = await notebooks.restore(*ids, replaced.id)
    assert (back.content, back.filename, back.version) == ("b\0é", "old-cell2.py", 3)
    assert back.tags == ["skip-execution"]
    assert [cell.id for cell in await notebooks.cells(*ids)] == list("abcd")
    for user, entry_id in [("you", deleted.id), ("me", 10**30)]:
        with pytest.raises(NotFound):
            await notebooks.restore(user, ids[1], entry_id)
    with pytest.raises(NotFound):
        await notebooks.history("you", ids[1])


async def test_an_unsaved_edit_is_kept_and_comes_back_in_any_case(make_app, database_url):
    notebooks = make_app(database_url=database_url).notebooks
    listed = NewCell(id="a", type="code", content="pandas", filename="requirements.txt")
    ids = ("me", (await notebooks.create("me", "Book", "python", cells=[listed])).id)
    await notebooks.delete_cell(*ids, "a")
    await notebooks.add_cell(*ids, listed.model_copy(update={"id": "b"}), author="agent")
    for edit in (
        listed.model_copy(update={"content": "numpy"}),
        NewCell(id="never-stored", type="markdown", content="Notes"),
    ):
        await notebooks.restore(*ids, await notebooks.set_aside(*ids, edit), "person")
    assert [cell.content for cell in await notebooks.cells(*ids)] == ["numpy", "Notes"]
    assert [
        (each.content, each.author, each.unsaved) for each in await notebooks.history(*ids)
    ] == [
        ("Notes", "person", True),
        ("pandas", "agent", False),
        ("numpy", "person", True),
        ("pandas", None, False),
    ]
    with pytest.raises(NotFound):
        await notebooks.set_aside("you", ids[1], listed)


async def test_the_oldest_history_goes_beyond_the_limit(make_app):
    notebooks = make_app().notebooks
    cell = NewCell(id="a", type="markdown", content="first")
    ids = ("me", (await notebooks.create("me", "Book", cells=[cell])).id)
    for letter in "abcdefghijk":
        await notebooks.update_cell(*ids, "a", letter * 1_000_000)
    assert "".join(entry.content[0] for entry in await notebooks.history(*ids)) == "jihgfedc"
    with pytest.raises(InvalidInput, match="Only a code cell"):
        await notebooks.update_cell(*ids, "a", "", filename="a.py")


async def test_a_new_title_is_saved_in_an_ipynb(make_app):
    notebooks = make_app().notebooks
    text = json.dumps({"nbformat": 4, "nbformat_minor": 5, "cells": []})
    ids = ("me", (await notebooks.open_content("me", text)).id)
    await notebooks.rename(*ids, "New")
    assert (
        await notebooks.open_content("me", await notebooks.export(*ids, "ipynb"))
    ).title == "New"
