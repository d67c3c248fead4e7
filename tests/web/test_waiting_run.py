"""Runs that wait, for their turn and for a person, are cancelled on their pages."""

import asyncio
import gc
import threading

import pytest
from playwright.async_api import expect

from runwright.errors import Conflict
from runwright.server.http.listener import listening
from runwright.web.application import web_page
from runwright.web.site import Site
from tests.approvals.support import Shop, post, waiting
from tests.saved.support import save
from tests.web.support import in_both_browsers

pytestmark = pytest.mark.anyio


@in_both_browsers
async def test_cancelling_a_waiting_run_logs_no_error(make_app, home, tab, caplog):
    shop, app = Shop(home), make_app(user="ada", port=0)
    code = f"from sandbox_py import call_tool\nasync def main(): await {post('hi')}"
    await save(app, "greet", code, "ada", uses=["shop.post"])
    asking = await app.saved.start("ada", "greet", {})
    await waiting(app)
    behind = await app.saved.start("ada", "greet", {})
    await app.runs.wait("ada", behind, while_in=("queued", "running"))
    site = Site(app, is_local=True)
    async with listening(web_page(site), app.settings) as url:
        await tab.goto(url + await site.access.new_link())
        for run_id in (behind, asking):
            page = await tab.context.new_page()
            await page.goto(f"{url}/runs/{run_id}")
            await page.get_by_role("button", name="Cancel the run").click()
            await expect(page.locator("#status")).to_have_text("canceled")
    await app.aclose()
    gc.collect()  # An overlooked error is logged when its future is freed.
    assert not shop.posts
    assert not [each.message for each in caplog.records if each.levelname == "ERROR"]


async def test_a_write_that_fails_after_its_caller_was_cancelled_logs_no_error(make_app, caplog):
    """A cancelled run meets this only by chance, so the order is forced here."""
    db, begun, cancelled = make_app().db, threading.Event(), threading.Event()

    def refused(_connection):
        begun.set()
        cancelled.wait()
        raise Conflict("Too late")

    writing = asyncio.create_task(db.write(refused))
    await asyncio.to_thread(begun.wait)
    writing.cancel()
    await asyncio.wait([writing])
    del writing
    cancelled.set()
    await db.write(lambda _connection: None)
    gc.collect()
    assert not [each.message for each in caplog.records if each.levelname == "ERROR"]
