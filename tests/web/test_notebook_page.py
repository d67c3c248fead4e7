"""A person in `runwright web`, and an agent whose stdio server has the same home."""

import json

import pytest
from playwright.async_api import expect

from tests.support.server import eventually, serve
from tests.web.support import new_notebook, runwright_web

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("web") / "home"


@pytest.fixture(scope="module")
async def agent(home):
    async with serve(home, cell_timeout=200) as session:
        yield session


@pytest.fixture(scope="module")
async def web(home, browser):
    """The URL, and the cookies of a browser that has followed the link."""
    with runwright_web(home, cell_timeout=200) as (url, link):
        page = await browser.new_page()
        await page.goto(link)
        await expect(page.get_by_role("heading", name="Connect an agent")).to_be_visible()
        cookies = await page.context.cookies()
        await page.context.close()
        yield url, cookies


@pytest.fixture
async def visit(web, tab):
    url, cookies = web
    await tab.context.add_cookies(cookies)
    return lambda path: tab.goto(url + path)


async def sources(agent, book):
    opened = await agent.call("notebook_open", sessionId=book)
    return [cell["content"] for cell in opened["cells"]]


async def stored_as(agent, book, *expected):
    async def matches():
        return await sources(agent, book) == list(expected)

    await eventually(matches)


async def test_a_person_edits_and_runs_in_the_agents_kernel(visit, tab, agent):
    book, (first, second) = await new_notebook(agent, "secret = 6", "print(secret)")
    await agent.call("cell_execute", sessionId=book, cellId=first)
    await visit(f"/notebooks/{book}")
    cell = tab.locator(f"#cell-{second}")
    await cell.locator(".source").click()
    await expect(cell.get_by_role("textbox")).to_have_value("print(secret)")
    await cell.get_by_role("textbox").fill("answer = secret * 7\nprint(answer)")
    await tab.keyboard.press("Shift+Enter")
    await expect(cell.locator(".output")).to_have_text("42")
    seen = await agent.call("cell_create", sessionId=book, type="code", content="answer", run=True)
    assert seen["value"] == "42"


async def test_what_an_agent_makes_appears(visit, tab, agent):
    book, _ = await new_notebook(agent)
    await visit(f"/notebooks/{book}")
    await agent.call("cell_create", sessionId=book, type="markdown", content="Some **bold** text")
    await expect(tab.locator(".prose strong")).to_have_text("bold")
    code = "import pandas\ntable = pandas.DataFrame({'n': [3, 14]})\ntable.plot()\ntable"
    await agent.call("cell_create", sessionId=book, type="code", content=code, run=True)
    await expect(tab.get_by_role("cell", name="14")).to_be_visible()
    await expect(tab.locator(".source .t-kn")).to_have_text("import")
    await expect(tab.locator(".output img")).to_be_visible()
    assert await tab.locator(".output img").evaluate("i => i.decode().then(() => i.naturalWidth)")


async def test_a_running_cell_shows_its_output_and_can_be_stopped(visit, tab, agent):
    book, _ = await new_notebook(agent, "import time\nprint('so far')\ntime.sleep(190)", "1")
    await visit(f"/notebooks/{book}")
    await tab.get_by_role("button", name="Run all").click()
    await expect(tab.locator(".output").first).to_have_text("so far")
    await expect(tab.locator(".state")).to_have_text(["running", "waiting"])
    await tab.get_by_role("region", name="cell1.py").get_by_role("button", name="Stop").click()
    await expect(tab.locator(".state")).to_have_text(["stopped"])


async def test_a_notebook_is_written_by_keyboard_alone(visit, tab, agent):
    await visit("/notebooks")
    await tab.get_by_label("Title", exact=True).fill("By keyboard")
    await tab.keyboard.press("Enter")
    await tab.locator("#notebook:not([inert])").wait_for()
    for button, text in (("Add code", "for n in 1, 2:\n\tn\nprint(n)"), ("Add text", "Notes")):
        await tab.get_by_role("button", name=button).press("Enter")
        await expect(tab.get_by_label("Source of the cell")).to_be_focused()
        for key in text:
            await tab.keyboard.press({"\n": "Enter", "\t": "Tab"}.get(key, key))
        await tab.keyboard.press("Escape")
        await expect(tab.get_by_label("Source of the cell")).to_have_count(0)
    book, code = tab.url.rpartition("/")[2], "for n in 1, 2:\n    n\n    print(n)"
    await tab.keyboard.press("Alt+ArrowUp")
    await expect(tab.locator(".cell").first).to_contain_text("Notes")
    await stored_as(agent, book, "Notes", code)
    tab.once("dialog", lambda dialog: dialog.accept())
    await tab.keyboard.press("Delete")
    await expect(tab.locator(".cell")).to_have_count(1)
    await tab.keyboard.press("Control+Enter")
    await expect(tab.locator(".output")).to_have_text("1 2")


@pytest.mark.parametrize(("choice", "kept"), [("Keep mine", "mine"), ("Use theirs", "theirs")])
async def test_an_edit_over_a_newer_version_is_caught(visit, tab, agent, choice, kept):
    book, (cell,) = await new_notebook(agent, "old")
    await visit(f"/notebooks/{book}")
    await tab.get_by_role("button", name="Edit").click()
    editor = tab.get_by_label("Source of the cell")
    await editor.fill("mine")
    # The page hears of the agent's edit only once its own has been refused.
    await tab.route("**/changes?*", lambda route: route.abort())
    await agent.call("cell_update", sessionId=book, cellId=cell, content="theirs")
    async with tab.expect_response(lambda response: response.status == 409):
        await editor.press("Shift+Enter")
    await tab.unroute("**/changes?*")
    await expect(tab.get_by_text("changed while you edited")).to_be_visible()
    await expect(tab.locator(".source")).to_have_text("theirs")
    await expect(editor).to_have_value("mine")
    await tab.get_by_role("button", name=choice).click()
    await expect(editor).to_have_count(0)
    await expect(tab.locator(".source")).to_have_text(kept)
    assert await sources(agent, book) == [kept]


async def test_an_edit_of_a_deleted_cell_is_kept(visit, tab, agent):
    book, (_, cell, _) = await new_notebook(agent, "1", "2", "3")
    await visit(f"/notebooks/{book}")
    await tab.locator(f"#cell-{cell}").press("Enter")
    await tab.get_by_label("Source of the cell").fill("mine")
    await agent.call("cell_delete", sessionId=book, cellId=cell)
    await tab.get_by_role("button", name="Add it back").click()
    await expect(tab.locator(".source")).to_have_text(["1", "mine", "3"])
    assert await sources(agent, book) == ["1", "mine", "3"]


async def test_a_lost_connection_is_shown_and_loses_nothing(visit, tab, agent):
    book, _ = await new_notebook(agent, "1")
    await visit(f"/notebooks/{book}")
    await tab.locator(".cell").press("Enter")
    await tab.context.set_offline(True)
    await tab.get_by_label("Source of the cell").fill("typed offline")
    await tab.keyboard.press("Escape")
    await expect(tab.get_by_role("status")).to_contain_text("Connection lost")
    await agent.call("cell_create", sessionId=book, type="code", content="missed")
    await tab.context.set_offline(False)
    await expect(tab.get_by_role("status")).to_be_hidden()
    await expect(tab.locator(".source")).to_have_text(["typed offline", "missed"])
    assert await sources(agent, book) == ["typed offline", "missed"]
    await agent.call("notebook_delete", sessionId=book)
    await expect(tab.get_by_role("status")).to_contain_text("deleted")
    assert (await tab.reload()).status == 404
    await expect(tab.get_by_role("heading", name="Not found")).to_be_visible()


async def test_both_formats_are_downloaded_and_imported(visit, tab, agent):
    book, _ = await new_notebook(agent, "print('é')", title='Größe / "test"')
    for suffix in (".src.md", ".ipynb"):
        await visit(f"/notebooks/{book}")
        await tab.get_by_text("More", exact=True).click()
        async with tab.expect_download() as started:
            await tab.get_by_role("link", name=f"Download {suffix}").click()
        download = await started.value
        assert download.suggested_filename == f"Größe-test{suffix}"
        await visit("/notebooks")
        await tab.locator("[type=file]").set_input_files(await download.path())
        await tab.get_by_role("button", name="Import").click()
        await expect(tab.get_by_role("heading", level=1)).to_have_text('Größe / "test"')
        await expect(tab.locator(".source")).to_have_text("print('é')")
        assert book not in tab.url
    await visit("/notebooks")
    broken = {"name": "broken.ipynb", "mimeType": "text/plain", "buffer": b'{"cells": '}
    await tab.locator("[type=file]").set_input_files(broken)
    await tab.get_by_role("button", name="Import").click()
    await expect(tab.get_by_role("alert")).to_contain_text("broken.ipynb was not imported")


async def test_the_end_of_a_long_notebook_is_highlighted_once_seen(visit, tab, agent):
    blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [blank | {"source": f"import m{number}"} for number in range(100)]
    file = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells}
    opened = await agent.call("notebook_open", content=json.dumps(file))
    await visit(f"/notebooks/{opened['session']['sessionId']}")
    last = tab.locator(".cell").last
    await expect(last.locator("[data-plain]")).to_have_text("import m99")
    await last.focus()
    await expect(last.locator(".t-nn")).to_have_text("m99")
