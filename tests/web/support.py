"""A browser, and a `runwright web` to point it at."""

import shutil
import subprocess
from contextlib import contextmanager

from tests.support.server import PATIENCE_SECONDS, RUNWRIGHT, environment

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
LAUNCH = {
    "executable_path": CHROMIUM,
    "args": [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ],
}


@contextmanager
def runwright_web(home, env=None, program=RUNWRIGHT, **settings):
    """Gives the page's URL and its sign-in link."""
    variables = environment(home, env, **{"port": 0, **settings})
    with subprocess.Popen(
        [*program, "web", "--no-browser"], env=variables, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            link = process.stdout.readline().strip()
            yield link.partition("/signin")[0], link
            process.terminate()
            assert process.wait(PATIENCE_SECONDS) == 0
        finally:
            process.kill()


async def sign_in(page, server, user, path="/"):
    """On a `serve --http`, as a person would. Gives the token."""
    token = await server.token(user)
    await page.goto(server.url + path)
    await page.get_by_label("Token").fill(token)
    await page.get_by_role("button", name="Sign in").click()
    await page.get_by_role("button", name="Sign out").wait_for()
    return token


async def new_notebook(agent, *sources, title="Test"):
    """Made by an MCP client. Gives the notebook's id and its code cells' ids."""
    created = await agent.call("notebook_create", title=title, language="python")
    book = created["session"]["sessionId"]
    made = [
        await agent.call("cell_create", sessionId=book, type="code", content=source)
        for source in sources
    ]
    return book, [each["cell"]["id"] for each in made]
