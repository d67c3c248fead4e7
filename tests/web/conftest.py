from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.server import PATIENCE_SECONDS
from tests.web.support import LAUNCH, LAUNCH_FIREFOX

expect.set_options(timeout=PATIENCE_SECONDS * 1000)

# Playwright is quicker than a person. It would act on a page whose scripts haven't loaded, or that
# the next page is about to replace. It does wait for a disabled control, so the page becomes one.
WAIT_WHILE_BUSY = """
if (window === top) {
  let isLoaded = false;
  const mark = () => {
    const isBusy = !isLoaded || document.querySelector("form[aria-busy], button[aria-busy]");
    if (document.documentElement) document.documentElement.ariaDisabled = isBusy ? "true" : null;
  };
  const watched = { subtree: true, childList: true, attributeFilter: ["aria-busy"] };
  new MutationObserver(mark).observe(document, watched);
  addEventListener("DOMContentLoaded", () => ((isLoaded = true), mark()));
  const sheet = new CSSStyleSheet();
  sheet.replaceSync("[aria-disabled] summary { pointer-events: none }");
  document.adoptedStyleSheets = [sheet];
}
"""


@pytest.fixture(scope="module")
async def browsers():
    """Gives a function that returns a browser by its name, and starts it at first use."""
    started = {}
    async with async_playwright() as playwright, AsyncExitStack() as stack:

        async def get(name):
            options = {"chromium": LAUNCH, "firefox": LAUNCH_FIREFOX}[name]
            if options["executable_path"] is None:
                pytest.skip(f"needs {name} on PATH")
            if name not in started:
                started[name] = await playwright[name].launch(**options)
                stack.push_async_callback(started[name].close)
            return started[name]

        yield get


@pytest.fixture
def browser_name():
    """`in_both_browsers` overrides this."""
    return "chromium"


@pytest.fixture
async def browser(browsers, browser_name):
    return await browsers(browser_name)


@pytest.fixture
async def tab(browser):
    """Signed out. An error in the page's script, or a breach of its policy, fails the test."""
    context = await browser.new_context()
    context.set_default_timeout(PATIENCE_SECONDS * 1000)
    await context.add_init_script(WAIT_WHILE_BUSY)
    page = await context.new_page()
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    await context.close()
    assert not faults
