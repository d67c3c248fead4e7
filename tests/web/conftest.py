import pytest
from playwright.async_api import async_playwright, expect

from tests.support.server import PATIENCE_SECONDS
from tests.web.support import CHROMIUM, LAUNCH

expect.set_options(timeout=PATIENCE_SECONDS * 1000)


@pytest.fixture(scope="module")
async def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    async with async_playwright() as playwright:
        chromium = await playwright.chromium.launch(**LAUNCH)
        yield chromium
        await chromium.close()


@pytest.fixture
async def tab(browser):
    """Signed out. An error in the page's script, or a breach of its policy, fails the test."""
    page = await (await browser.new_context()).new_page()
    page.set_default_timeout(PATIENCE_SECONDS * 1000)
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    await page.context.close()
    assert not faults
