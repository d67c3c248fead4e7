"""/saved: a tool is run, scheduled and deleted, and the home page misses a process."""

import re
from pathlib import Path

import pytest
from playwright.async_api import expect

from runwright.server.http.listener import listening
from runwright.web.application import web_page
from runwright.web.site import Site
from tests.saved.support import save
from tests.support.server import serve_http
from tests.web.support import admit, assert_usable, in_both_browsers, sign_in

pytestmark = pytest.mark.anyio

REPORT = '''
import datetime, pathlib
from typing import Literal

def main(day: datetime.date, rows: list[int], note: str = "none", copies: int = 1,
         loud: bool = False, size: Literal["s", "l"] | None = None):
    """Writes a <script>window.ran=1</script> report."""
    assert copies, "no copies"
    print("writing")
    pathlib.Path("a b.bin").write_bytes(bytes(rows))
    return [day.isoweekday(), note, copies, loud, size]
'''


@pytest.fixture
async def server(home, make_app):
    app = make_app()
    await save(app, "report", "def main(): return 'old'")
    await save(app, "report", REPORT)
    with serve_http(home, max_schedule_failures=1) as running:
        yield running


async def test_a_tool_is_run_scheduled_and_deleted_on_its_page(tab, server):
    tab.on("dialog", lambda dialog: dialog.accept())
    await sign_in(tab, server, "ada", "/")
    await expect(tab.locator("#tool-report")).to_contain_text("no schedule")
    await expect(tab.get_by_text("Nothing is here yet")).to_be_hidden()
    await tab.get_by_role("link", name="All jobs").click()
    await assert_usable(tab)
    await tab.get_by_role("link", name="Writes a <script>").click()

    form = tab.get_by_role("form", name="Run")
    for label, text in {"day": "2026-11-02", "rows": "[255,", "note": "007"}.items():
        await form.get_by_label(label).fill(text)
    await form.get_by_label("loud").select_option("true")
    await form.get_by_label("size").select_option("l")
    await form.get_by_role("button", name="Run version 2").click()
    await expect(form).to_contain_text("rows is not JSON")
    await form.get_by_label("rows").fill("[255, 0]")
    await form.get_by_role("button", name="Dry run").click()
    await expect(tab.locator("#tried")).to_contain_text("It would send nothing")
    await form.get_by_role("button", name="Run version 2").click()
    await expect(tab.locator("#result")).to_contain_text('[1, "007", 1, true, "l"]')
    await expect(tab.locator("#logs")).to_contain_text("writing")
    async with tab.expect_download() as download:
        await tab.get_by_role("link", name="a b.bin").click()
    assert Path(await (await download.value).path()).read_bytes() == b"\xff\0"

    await tab.get_by_role("link", name="report", exact=True).click()
    await expect(tab.locator("#history")).to_contain_text("Started by hand · version 2")
    await tab.get_by_role("link", name="Add a schedule").click()
    await assert_usable(tab)
    form = tab.get_by_role("form", name="New schedule")
    typed = {"Cron": "0 9 1 1 *", "Time zone": "Asia/Tokyo", "day": "2026-11-02", "rows": "[]"}
    for label, text in (typed | {"copies": "0"}).items():
        await form.get_by_role("textbox", name=label).last.fill(text)
    await form.get_by_role("button").click()
    await expect(tab.locator("#schedules time[datetime$='T09:00:00+09:00']")).to_have_count(3)
    state = tab.locator(".schedule .heading .state")
    for button, then in (("Pause", "paused"), ("Resume", "scheduled")):
        await tab.get_by_role("button", name=button).click()
        await expect(state).to_have_text(then)
    await tab.get_by_role("button", name="Fire now").click()
    await expect(tab.locator("#status")).to_have_text("failed")

    await tab.goto(server.url)
    await expect(tab.locator(".incident")).to_contain_text("no copies")
    await tab.get_by_role("button", name="Resume").click()
    # It is tried again at once, and that failure pauses it anew.
    await expect(tab.locator("#history .state")).to_have_text(["failed", "failed", "completed"])
    await expect(state).to_have_text("needs resuming")
    await tab.get_by_role("link", name="Rights").click()
    await assert_usable(tab)
    await tab.goto(f"{server.url}/saved/report?version=1")
    await expect(tab.locator("#code")).to_contain_text("return 'old'")
    assert await tab.evaluate("window.ran") is None

    bob = {"Authorization": f"Bearer {await server.token('bob')}"}
    assert (await tab.request.get(f"{server.url}/saved/report/file", headers=bob)).status == 404
    await tab.get_by_role("link", name="Overview").click()
    await tab.get_by_role("button", name="Delete the job").click()
    await expect(tab.get_by_text("No saved tools yet")).to_be_visible()


@in_both_browsers
async def test_the_home_page_says_that_no_process_fires(tab, home, make_app, clock):
    app = make_app()
    await save(app, "daily", "def main(): pass")
    await app.schedules.create("ada", "daily", "@daily", {}, "UTC")
    with serve_http(home, serve_runs=False) as server:
        await admit(tab, server, "ada")
        await tab.goto(server.url)
        await expect(tab.locator(".incident")).to_contain_text("No job fires")
        await expect(tab.locator("#tool-daily .state")).to_have_text("won't fire")
        clock.advance(days=1)
        await tab.reload()
        await expect(tab.locator(".incident")).to_contain_text("It has missed its time")
        await expect(tab.locator(".incident")).to_contain_text("runwright service install")
        await expect(tab.locator("#tool-daily")).to_contain_text("overdue by")


@in_both_browsers
async def test_a_history_goes_on_past_fifty_runs(tab, make_app):
    app = make_app(user="ada", port=0, serve_runs=False)
    await save(app, "count", "def main(n: int): pass")
    for number in range(55):
        await app.saved.start("ada", "count", {"n": number})
    site, older = Site(app, is_local=True), tab.get_by_role("link", name="Older")
    async with listening(web_page(site), app.settings) as url:
        await tab.goto(url + await site.access.new_link())
        await tab.goto(f"{url}/saved/count/history")
        for numbers in (range(54, 29, -1), range(29, 4, -1), range(4, -1, -1)):
            await expect(tab.locator("#history code")).to_have_text(
                [re.compile(rf"\b{number}\b") for number in numbers]
            )
            await (older.click() if numbers[-1] else expect(older).to_have_count(0))
