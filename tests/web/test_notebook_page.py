"""A person in `runwright web`, and an agent whose stdio server has the same home."""

import asyncio
import base64
import json
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.support.server import eventually, serve
from tests.web.support import (
    FIGURE,
    PIXEL,
    SEALED,
    answer_dialogs,
    assert_usable,
    drop_file,
    in_both_browsers,
    new_notebook,
    outside_world,
    runwright_web,
)

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("web") / "home"


@pytest.fixture(scope="module")
async def agent(home):
    async with serve(home, cell_timeout=200) as session:
        yield session


@pytest.fixture(scope="module")
async def web(home, browsers):
    """The URL, and the cookies of a browser that has followed the link."""
    with runwright_web(home, cell_timeout=200) as (url, link):
        page = await (await browsers("chromium")).new_page()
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
    await expect(tab.locator(".state")).to_have_text(["stopped", "skipped"])


@in_both_browsers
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
@in_both_browsers
async def test_an_edit_over_a_newer_version_is_caught(visit, tab, agent, choice, kept):
    book, (cell,) = await new_notebook(agent, "old")
    await visit(f"/notebooks/{book}")
    await tab.get_by_role("button", name="Edit").click()
    editor = tab.get_by_label("Source of the cell")
    await editor.fill("mine")
    # The page hears of the agent's edit only once its own has been refused.
    await tab.route("**/changes?*", lambda route: route.abort())
    await expect(tab.locator("#connection")).to_be_visible()  # No earlier poll is still under way.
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
    await expect(tab.locator("#connection")).to_contain_text("Connection lost")
    await agent.call("cell_create", sessionId=book, type="code", content="missed")
    await tab.context.set_offline(False)
    await expect(tab.locator("#connection")).to_be_hidden()
    await expect(tab.locator(".source")).to_have_text(["typed offline", "missed"])
    assert await sources(agent, book) == ["typed offline", "missed"]
    await agent.call("notebook_delete", sessionId=book)
    await expect(tab.locator("#connection")).to_contain_text("deleted")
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


async def open_new(visit, tab, agent, *sources):
    book, cells = await new_notebook(agent, *sources)
    await visit(f"/notebooks/{book}")
    await tab.locator("#notebook:not([inert])").wait_for()
    return book, cells


async def retype(tab, number, text):
    await tab.locator(".source").nth(number).click()
    await tab.get_by_label("Source of the cell").fill(text)


async def test_an_agent_that_read_before_a_person_saved_is_shown_the_edit(visit, tab, agent):
    book, (cell,) = await open_new(visit, tab, agent, "rate = 1")
    assert await sources(agent, book) == ["rate = 1"]
    await retype(tab, 0, "rate = 2")
    await tab.keyboard.press("Escape")
    await expect(tab.get_by_label("Source of the cell")).to_have_count(0)
    update = {"sessionId": book, "cellId": cell, "content": "rate = 3"}
    refusal = await agent.client.call_tool("cell_update", update)
    assert refusal.is_error and "rate = 2" in refusal.content[0].text
    await agent.call("cell_update", **update)
    await expect(tab.locator(".source")).to_have_text("rate = 3")
    await tab.get_by_text("More", exact=True).click()
    await tab.get_by_role("link", name="History").click()
    await tab.locator("form", has_text="rate = 2").get_by_role("button", name="Bring back").click()
    await expect(tab.locator(".source")).to_have_text("rate = 2")


async def test_no_cell_claims_a_result_that_is_not_its_own(visit, tab, agent):
    book, cells = await open_new(visit, tab, agent, "x = 10", "y = 100 / x", "print(y)")
    states, last = tab.locator(".state"), tab.locator(".output").last
    run_all, kernel = tab.get_by_role("button", name="Run all"), tab.locator("#kernel")
    await expect(kernel).to_contain_text("No kernel yet")
    await agent.call("cell_execute", sessionId=book, cellId=cells[0])
    await expect(kernel).to_contain_text("another runwright process")
    await run_all.click()
    await expect(states).to_have_text(["ok"] * 3)
    await retype(tab, 0, "x = 0")
    await tab.keyboard.press("Escape")
    await expect(states).to_have_text(["out of date", "ok", "ok"])
    await run_all.click()
    await expect(states).to_have_text(["ok", "failed", "skipped"])
    await expect(last).to_contain_text("Run all ended before this cell")
    await expect(last).to_contain_text("10.0")
    await tab.get_by_label("Run all past errors").check()
    await run_all.click()
    await expect(states).to_have_text(["ok", "failed", "ok"])
    answer_dialogs(tab, "")
    await tab.get_by_role("button", name="Restart").click()
    await expect(states).to_have_text(["out of date"] * 3)
    await expect(last).to_contain_text("before the kernel was restarted")
    await expect(kernel).to_contain_text("Restarted just now")


async def test_cells_run_once_and_wait_with_their_old_output(visit, tab, agent):
    wait = "import os, time\nseen.append('b')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    book, cells = await open_new(
        visit, tab, agent, "seen = []", wait, "1", "seen.append('c'); seen"
    )
    for cell in (cells[0], cells[3]):
        await agent.call("cell_execute", sessionId=book, cellId=cell)
    await agent.call("cell_delete", sessionId=book, cellId=cells[0])
    states, last = tab.locator(".state"), tab.locator(".output pre").last
    await expect(states).to_have_text(["ok"])
    run_all = tab.get_by_role("button", name="Run all")
    await run_all.dblclick()
    await expect(states).to_have_text(["running", "waiting", "waiting"])
    await expect(last).to_have_text("['c']")
    await expect(run_all).to_be_disabled()
    await tab.locator(".cell").first.press("Control+Enter")
    # As from a tab that has not heard of the run yet.
    again = await tab.evaluate("fetch(`${location}/run`, { method: 'POST' }).then(r => r.status)")
    assert again == 409
    answer_dialogs(tab, "")
    await tab.locator(".cell").nth(1).press("Delete")
    await expect(states).to_have_text(["running", "waiting"])
    await drop_file(tab, "go", "")
    await expect(states).to_have_text(["ok", "ok"])
    await expect(last).to_have_text("['c', 'b', 'c']")
    await tab.locator(".cell").last.get_by_role("button", name="Run", exact=True).dblclick()
    await expect(last).to_have_text("['c', 'b', 'c', 'c']")
    seen = await agent.call("cell_create", sessionId=book, type="code", content="seen", run=True)
    assert seen["value"] == "['c', 'b', 'c', 'c']"


async def test_a_long_run_is_stopped_whole_and_its_output_stays_at_its_end(visit, tab, agent):
    source = "import time\nprint(*range(20_000), sep='\\n')\ntime.sleep(190)"
    await open_new(visit, tab, agent, source, "import no_such_module")
    await tab.get_by_label("Run all past errors").check()
    await tab.get_by_role("button", name="Run all").click()
    await expect(tab.get_by_text("left out until the cell ends")).to_be_visible()
    await tab.get_by_role("button", name="Stop all").click()
    await expect(tab.locator(".state")).to_have_text(["stopped", "skipped"])
    gap = (
        "box => box.firstChild.getBoundingClientRect().bottom - box.getBoundingClientRect().bottom"
    )
    assert abs(await tab.locator(".output pre").first.evaluate(gap)) < 20
    await tab.get_by_label("Time limit").fill("1")
    await tab.reload()
    await expect(tab.get_by_label("Time limit")).to_have_value("1")
    await tab.get_by_role("button", name="Run all").click()
    await expect(tab.locator(".state")).to_have_text(["timed out", "failed"])
    for words in ("Time limit, above the cells", "a cell named requirements.txt"):
        await expect(tab.locator("#cells")).to_contain_text(words)
    await expect(tab.locator("#cells")).not_to_contain_text("cell_output")
    await tab.get_by_role("link", name="See all that was kept").click()
    await expect(tab.locator("body")).to_contain_text("9999 10000 10001")


async def test_a_file_is_dropped_in_worked_on_and_downloaded(visit, tab, agent):
    source = "open('loud.txt', 'w').write(open('größe 1.txt').read().upper())"
    await open_new(visit, tab, agent, source)
    await drop_file(tab, "größe 1.txt", "abc")
    await expect(tab.locator("#news")).to_contain_text("Added größe 1.txt")
    await tab.get_by_role("button", name="Run", exact=True).click()
    async with tab.expect_download() as started:
        await tab.get_by_role("link", name="loud.txt").click()
    assert Path(await (await started.value).path()).read_text() == "ABC"
    await tab.get_by_role("link", name="Files").click()
    names, asked = tab.locator("td a"), answer_dialogs(tab, "", "")
    await expect(names).to_have_text(["größe 1.txt", "loud.txt"])
    await tab.wait_for_load_state()
    again = {"name": "loud.txt", "mimeType": "text/plain", "buffer": b"12345"}
    await tab.get_by_label("Upload").set_input_files(again)
    await expect(tab.get_by_role("row", name="loud.txt")).to_contain_text("5 Bytes")
    await tab.get_by_role("row", name="größe").get_by_role("button", name="Delete").click()
    await expect(names).to_have_text(["loud.txt"])
    assert asked == ["Replace loud.txt?", "Delete größe 1.txt?"]


async def test_cells_are_named_indented_renamed_and_found(visit, tab, agent):
    book, _ = await open_new(visit, tab, agent)
    await tab.get_by_label("File name of the new code cell").fill("chart.ts")
    await tab.keyboard.press("Enter")
    editor = tab.get_by_label("Source of the cell")
    await editor.fill("quinces\n\n  b")
    await editor.select_text()
    for key, text in (("Tab", "    quinces\n\n      b"), ("Shift+Tab", "quinces\n\n  b")):
        await tab.keyboard.press(key)
        await expect(editor).to_have_value(text)
    asked = answer_dialogs(tab, "no good", "plot.ts", "Räuber")
    await tab.get_by_role("button", name="chart.ts").click()
    await expect(tab.get_by_role("button", name="plot.ts")).to_be_visible()
    assert "not a valid filename" in asked[1]
    await tab.get_by_text("More", exact=True).click()
    await tab.get_by_role("button", name="Rename", exact=True).click()
    await expect(tab.get_by_role("heading", level=1)).to_have_text("Räuber")
    await retype(tab, 0, "quinces and medlars")
    await tab.get_by_role("link", name="Notebooks").click()
    await tab.get_by_role("searchbox").fill("MEDLAR rauber")
    await tab.keyboard.press("Enter")
    await tab.wait_for_url("**/notebooks?q=*")
    await expect(tab.locator(".rows a")).to_have_attribute("href", f"/notebooks/{book}")
    assert len(asked) == 3


async def test_text_that_could_not_be_saved_outlasts_the_page(visit, tab, agent):
    book, cells = await open_new(visit, tab, agent, "1", "2")
    await tab.route("**/edit", lambda route: route.abort())
    await retype(tab, 0, "print('typed')")
    await tab.keyboard.press("Control+Enter")
    await expect(tab.locator("#problem")).to_contain_text("Nothing was run")
    await tab.locator(".source").last.click()
    await tab.get_by_label("Source of the cell").last.fill("mine")
    await tab.get_by_role("link", name="Runs").click()
    await tab.wait_for_url("**/runs")
    await tab.unroute("**/edit")
    await agent.call("cell_delete", sessionId=book, cellId=cells[1])
    await visit(f"/notebooks/{book}")
    await tab.get_by_role("button", name="Save it").click()
    await tab.get_by_role("button", name="Add it back").click()
    await stored_as(agent, book, "print('typed')", "mine")


@in_both_browsers
async def test_an_imported_notebook_looks_as_it_did_in_jupyter(visit, tab, agent):
    row = "<td>three short words</td>" * 30
    bundles = [{"text/html": f"<table><tr>{row}</tr></table>"}, {"text/latex": r"$\frac{1}{2}$"}]
    outputs = [{"output_type": "display_data", "metadata": {}, "data": each} for each in bundles]
    drawing = b'<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>'
    attachments = {
        "a dot.png": {"image/png": PIXEL},
        "b.svg": {"image/svg+xml": base64.b64encode(drawing).decode()},
    }
    text = 'So $x^2$ ![dot](attachment:a%20dot.png) <img src="attachment:b.svg">'
    cells = [
        {"cell_type": "markdown", "source": text, "attachments": attachments},
        {"cell_type": "code", "source": "table", "outputs": outputs, "execution_count": 1},
    ]
    file = json.dumps({"nbformat": 4, "nbformat_minor": 4, "cells": cells})
    book = (await agent.call("notebook_open", content=file))["session"]["sessionId"]
    await visit(f"/notebooks/{book}")
    await expect(tab.locator(".state")).to_have_text("imported")
    widths = "images => Promise.all(images.map(i => i.decode().then(() => i.naturalWidth)))"
    assert await tab.locator(".prose img").evaluate_all(widths) == [1, 1]
    over, under = [await each.bounding_box() for each in await tab.locator("mfrac mn").all()]
    assert over["y"] + over["height"] <= under["y"]
    assert (await tab.locator("td").first.bounding_box())["height"] < 40
    assert await tab.locator(".output .prose").first.evaluate("e => e.scrollWidth > e.clientWidth")
    await assert_usable(tab)
    exported = await agent.call("notebook_export", sessionId=book, format="html")
    assert exported["html"].count('src="data:image/') == exported["html"].count("<math") == 2


@in_both_browsers
async def test_a_plotly_figure_is_drawn_after_a_click(visit, tab, agent):
    book, (cell,) = await open_new(visit, tab, agent, FIGURE)
    await agent.call("cell_execute", sessionId=book, cellId=cell)
    await tab.get_by_role("button", name="Draw the figure").click()
    figure = tab.frame_locator("iframe")
    await expect(figure.locator(".bars .point")).to_have_count(2)
    await agent.call("cell_update", sessionId=book, cellId=cell, content=f"{FIGURE}\n")
    await expect(tab.locator(".state")).to_have_text("out of date")
    await tab.locator("iframe").hover(position={"x": 600, "y": 250})
    await expect(figure.locator(".hovertext")).to_contain_text("14")


@pytest.mark.slow
async def test_a_figure_that_asks_for_plotly_from_the_web_gets_ours(web, browser, agent):
    tab = await browser.new_page()  # Not the fixture's: its script element breaches the policy.
    await tab.context.add_cookies(web[1])
    html = "_.to_html(include_plotlyjs='/not/there.js')"
    book, _ = await new_notebook(agent, FIGURE, f"display({{'text/html': {html}}}, raw=True)")
    await agent.call("notebook_execute", sessionId=book)
    await tab.goto(f"{web[0]}/notebooks/{book}")
    await tab.get_by_role("button", name="Run its HTML").click()
    await expect(tab.frame_locator("iframe").locator(".bars .point")).to_have_count(2)
    await tab.context.close()


@in_both_browsers
async def test_active_html_runs_only_after_a_click_and_reaches_nothing(web, browser, agent):
    url, cookies = web
    tab = await browser.new_page()  # Not the fixture's: the policy is meant to be breached.
    await tab.context.add_cookies(cookies)
    with outside_world() as probe:
        book, _ = await new_notebook(agent, probe)
        await agent.call("notebook_execute", sessionId=book)
        await tab.goto(f"{url}/notebooks/{book}")
        await expect(tab.locator(".output .prose p")).to_have_text("still")
        await expect(tab.locator("iframe")).to_have_count(0)
        await tab.get_by_role("button", name="Run its HTML").click()
        frame = tab.frame_locator("iframe")
        await expect(frame.locator("p")).to_have_text(SEALED)
        await tab.evaluate(
            "document.onsecuritypolicyviolation = e => { document.title = e.effectiveDirective }; 0"
        )
        await frame.get_by_role("button", name="Leave").click()
        await expect(tab).to_have_title("frame-src")
    await tab.context.close()


async def open_history(tab):
    """Opens History, and gives its entries."""
    await tab.locator("#notebook:not([inert])").get_by_text("More", exact=True).click()
    await tab.locator(".menu").get_by_role("link", name="History").click()
    return tab.locator("form[action$=restore]")


@in_both_browsers
async def test_no_deletion_or_clash_loses_what_was_typed(visit, tab, agent):
    book, (taken, back, doomed) = await open_new(visit, tab, agent, "1", "2", "3")
    editor, sources_shown = tab.get_by_label("Source of the cell"), tab.locator(".source")
    await retype(tab, 0, "first of mine")
    await agent.call("cell_delete", sessionId=book, cellId=taken)
    await agent.call("cell_create", sessionId=book, type="code", content="4", filename="cell1.py")
    await expect(tab.get_by_role("button", name="Add it back")).to_be_visible()
    await tab.get_by_role("button", name="Run all").click()
    await expect(tab.locator("#problem")).to_contain_text("Nothing was run")
    await tab.get_by_role("button", name="Add it back").click()
    await expect(sources_shown).to_have_text(["first of mine", "2", "3", "4"])
    await expect(tab.get_by_role("button", name="old-cell1.py")).to_be_visible()
    await expect(editor).to_have_count(0)

    await retype(tab, 1, "second of mine")
    await agent.call("cell_delete", sessionId=book, cellId=back)
    await expect(tab.get_by_role("button", name="Add it back")).to_be_visible()
    past = await agent.call("cell_history", sessionId=book, cellId=back)
    await agent.call("cell_history", sessionId=book, restore=past["entries"][0]["id"])
    await expect(tab.get_by_role("button", name="Keep mine")).to_be_visible()
    await tab.get_by_text("More", exact=True).click()
    await tab.get_by_role("link", name="Download .ipynb").click()
    await expect(tab.locator("#problem")).to_contain_text("Nothing was downloaded")
    await tab.get_by_text("More", exact=True).click()
    await tab.get_by_role("button", name="Use theirs").click()
    await expect(tab.locator("#news")).to_contain_text("kept in History")
    await expect(sources_shown.nth(1)).to_be_visible()

    await retype(tab, 2, "third of mine")
    await agent.call("cell_update", sessionId=book, cellId=doomed, content="33")
    await expect(tab.get_by_role("button", name="Keep mine")).to_be_visible()
    answer_dialogs(tab, "")
    await tab.locator(f"#cell-{doomed}").get_by_role("button", name="Delete").click()
    await expect(sources_shown).to_have_text(["first of mine", "2", "4"])
    entries = await open_history(tab)
    await expect(entries.first).to_contain_text("version 2 by an agent, deleted")
    for text in ("second of mine", "third of mine"):
        await expect(entries.filter(has_text=text)).to_contain_text("typed by you and never saved")
    await entries.filter(has_text="third of mine").get_by_role("button").click()
    await expect(sources_shown).to_have_text(["first of mine", "2", "third of mine", "4"])
    await agent.call("cell_delete", sessionId=book, cellId=doomed)
    await expect((await open_history(tab)).first).to_contain_text("by you, deleted")


@in_both_browsers
async def test_typing_needs_no_server_and_a_second_tab_saves_nothing(visit, tab, agent):
    book, _ = await open_new(visit, tab, agent)
    held = asyncio.Queue()
    await tab.route("**/cells", lambda route: held.put(route), times=1)
    await tab.get_by_role("button", name="Add code").click()
    await tab.keyboard.type("print('who")
    await (await held.get()).continue_()
    await expect(tab.get_by_role("button", name="cell1.py")).to_be_visible()
    await tab.keyboard.type("le")
    editor = tab.get_by_label("Source of the cell")
    await expect(editor).to_have_value("print('whole")

    # Each page of a test has a window of its own, so the first must be told that it is hidden.
    await tab.evaluate(
        "Object.defineProperty(document, 'hidden', { value: true, configurable: true }); 0"
    )
    second = await tab.context.new_page()
    await second.goto(tab.url)
    await expect(second.get_by_text("This text is not saved")).to_be_visible()
    await second.get_by_role("button", name="Run all").click()
    await expect(second.locator("#problem")).to_contain_text("Nothing was run")
    assert await sources(agent, book) == [""]
    await tab.evaluate("delete document.hidden")
    await tab.bring_to_front()

    await tab.route("**/edit", lambda route: route.abort())
    await editor.fill("print('whole')")
    await editor.press("Control+Enter")
    await expect(tab.locator("#problem")).to_contain_text("Nothing was run")
    await tab.unroute("**/edit")
    await stored_as(agent, book, "print('whole')")
    await expect(tab.locator("#problem")).to_be_hidden()
    await expect(second.get_by_label("Source of the cell")).to_have_count(0)

    await tab.route("**/cells", lambda route: held.put(route), times=1)
    await tab.get_by_label("File name of the new code cell").fill("no good")
    await tab.keyboard.press("Enter")
    await tab.keyboard.type("kept")
    await (await held.get()).continue_()
    await expect(tab.locator("#problem")).to_contain_text("not a valid filename")
    await tab.get_by_role("button", name="Add it back").click()
    await stored_as(agent, book, "print('whole')", "kept")


@in_both_browsers
async def test_what_happens_out_of_sight_is_told_and_each_click_counts(visit, tab, agent):
    count = "n = globals().get('n', 0) + 1; n"
    book, cells = await open_new(visit, tab, agent, count, "pass\n" * 80, "1 / 0")
    await tab.get_by_role("button", name="Run all").click()
    await expect(tab.locator("#problem")).to_contain_text("cell3.py failed")
    await expect(tab.locator("#problem")).to_be_in_viewport()
    await tab.get_by_role("link", name="Show the cell").click()
    await expect(tab.get_by_text("ZeroDivisionError")).to_be_in_viewport()
    await drop_file(tab, "late.txt", "a")
    await expect(tab.get_by_text("Added late.txt")).to_be_in_viewport()

    first = tab.locator(f"#cell-{cells[0]}")
    run = first.locator("[data-do=run]:not([aria-busy])")
    await run.hover()
    for clicks in (1, 2):  # The browser counts on for as long as the clicks are under 500 ms apart.
        await tab.mouse.down(click_count=clicks)
        await tab.mouse.up(click_count=clicks)
        await expect(first.locator(".output")).to_have_text(str(1 + clicks))
        await run.wait_for()
        await tab.wait_for_function(
            "since => performance.now() > since + 300", arg=await tab.evaluate("performance.now()")
        )

    name = f"quinces-{book}.ts"
    answer_dialogs(tab, name, "Harvest")
    await first.get_by_role("button", name="cell1.py").click()
    await expect(first.locator(".state")).to_have_text("out of date")
    await tab.get_by_text("More", exact=True).click()
    await tab.get_by_role("button", name="Rename", exact=True).click()
    await expect(tab).to_have_title("Harvest · runwright")

    many = " ".join(f"w{number}" for number in range(70))
    await visit(f"/notebooks?q={many}")
    await expect(tab.locator("main")).to_contain_text("at most 64 words")
    await expect(tab.get_by_role("searchbox")).to_have_value(many)
    await tab.get_by_role("searchbox").fill(name)
    await tab.keyboard.press("Enter")
    await expect(tab.locator(".rows strong")).to_have_text(["Harvest"])


@in_both_browsers
async def test_a_text_cell_shows_the_notebooks_images_and_follows_links(visit, tab, agent):
    drawing = '<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7"/>'
    draw = f"open('a chart.svg', 'w').write({drawing!r})"
    book, _ = await new_notebook(agent, draw, "pass\n" * 80)
    text = "![chart](a%20chart.svg) [the file](<./a chart.svg>) [jump](#Größe-2) [back](#here)"
    top = '<a id="here"></a>\n\n## Größe 2\n![up](../x.png)'
    await agent.call("cell_create", sessionId=book, type="markdown", content=top, index=0)
    await agent.call("cell_create", sessionId=book, type="markdown", content=text)
    await visit(f"/notebooks/{book}")
    await agent.call("notebook_execute", sessionId=book)
    await expect(tab.locator(".prose img")).to_have_js_property("naturalWidth", 7)
    heading = tab.get_by_role("heading", name="Größe 2")
    for link in ("jump", "back"):
        await tab.get_by_role("link", name=link).scroll_into_view_if_needed()
        await expect(heading).not_to_be_in_viewport()
        await tab.get_by_role("link", name=link).click()
        await expect(heading).to_be_in_viewport()
    address = await tab.get_by_role("link", name="the file").get_attribute("href")
    assert "<svg" in await tab.evaluate("to => fetch(to).then(r => r.text())", address)
