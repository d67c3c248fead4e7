"""A browser, and a `runwright web` to point it at."""

import select
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest
from playwright.async_api import expect

from tests.support import npm
from tests.support.server import PATIENCE_SECONDS, RUNWRIGHT, environment

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQ"
    "DwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
FIGURE = "import plotly.graph_objects as go\ngo.Figure(go.Bar(x=['north', 'south'], y=[3, 14]))"
PROBE = """<p>still</p><script>
const tried = { origin };
for (const [name, read] of Object.entries({
  cookie: () => document.cookie, storage: () => localStorage.length,
  page: () => parent.document.title,
})) try { tried[name] = read(); } catch { tried[name] = "refused"; }
new Image().src = "OUT"; navigator.sendBeacon("OUT"); try { open("OUT"); } catch {}
const requests = [fetch("OUT", { mode: "no-cors" }), fetch("/notebooks"), import("OUT")];
// The policy has no say over WebRTC. A frame inside this one has a fresh copy of the class.
function call() {
  const peer = new RTCPeerConnection({ iceServers: [{ urls: "stun:UDP" }] });
  peer.createDataChannel("a");
  peer.setLocalDescription();
}
try { call(); } catch {}
document.head.insertAdjacentHTML("beforeend", "<link rel=preconnect href=OUT>");
try {
  const inner = document.createElement("iframe");
  inner.srcdoc = `<script>try { (${call})() } catch {}<\\/script>`;
  document.body.append(inner);
} catch {}
Promise.allSettled(requests).then((all) => {
  const outcomes = [...Object.values(tried), ...all.map((each) => each.status)];
  document.querySelector("p").textContent = outcomes.join(" ");
});
</script><button onclick="location = 'OUT'">Leave</button>"""
SEALED = "null" + " refused" * 3 + " rejected" * 3
"""What `PROBE` shows if its frame has no origin and reaches nothing."""
# The headless shell opens a tab for an eighth of the whole browser's CPU time.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")
CHROMIUM = next(filter(None, map(shutil.which, PROGRAMS)), None)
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
# These would report to Mozilla, or look for updates and captive portals.
FIREFOX_SERVICES = (
    "app.normandy.enabled",
    "app.update.enabled",
    "datareporting.healthreport.uploadEnabled",
    "datareporting.policy.dataSubmissionEnabled",
    "datareporting.usage.uploadEnabled",
    "network.captive-portal-service.enabled",
    "network.connectivity-service.enabled",
    "toolkit.telemetry.enabled",
)
LAUNCH_FIREFOX = {
    "executable_path": shutil.which("firefox-esr") or shutil.which("firefox"),
    # This channel drives the system's Firefox, through WebDriver BiDi.
    "channel": "moz-firefox",
    "firefox_user_prefs": {
        **dict.fromkeys(FIREFOX_SERVICES, False),
        # Without this, Firefox would spare the socket of `outside_world`.
        "media.peerconnection.ice.loopback": True,
        # Without a screen it would have no mouse. This says that one is there, and can hover.
        "ui.primaryPointerCapabilities": 6,
    },
}
in_both_browsers = pytest.mark.parametrize(
    "browser_name", ["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
"""Runs a test in Chromium, and among the slow tests in Firefox too."""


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


def answer_dialogs(page, *answers):
    """Accepts the next dialogs, with these texts. Gives a list that gets their messages."""
    left, asked = list(answers), []

    async def answer(dialog):
        asked.append(dialog.message)
        await dialog.accept(left.pop(0))

    page.on("dialog", answer)
    return asked


async def drop_file(page, name, text):
    await page.evaluate(
        """([name, text]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([text], name));
            const options = { dataTransfer, bubbles: true, cancelable: true };
            document.querySelector("main").dispatchEvent(new DragEvent("drop", options));
        }""",
        [name, text],
    )


async def assert_usable(page):
    """It fits a phone, and axe finds nothing serious there. Colours are checked in both schemes."""
    await page.locator("html:not([aria-disabled]):not(:has([aria-busy]))").wait_for()
    await page.wait_for_load_state()
    size = page.viewport_size
    await page.set_viewport_size({"width": 360, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360, page.url
    await page.evaluate((npm.install("axe-core") / "node_modules/axe-core/axe.min.js").read_text())
    faults, root = [], page.locator("html")
    await expect(root).to_have_css("color-scheme", "light dark")
    for scheme, only in (("light", {}), ("dark", {"runOnly": ["color-contrast"]})):
        # Playwright can't tell Firefox which scheme the person prefers.
        await root.evaluate("(root, scheme) => root.style.colorScheme = scheme", scheme)
        options = {"iframes": False, "preload": False, "resultTypes": ["violations"], **only}
        found = await page.evaluate("o => axe.run(o).then(({ violations }) => violations)", options)
        faults += [
            (page.url, scheme, each["id"], node["html"][:200])
            for each in found
            for node in each["nodes"]
            if each["impact"] in ("serious", "critical")
        ]
    assert not faults, faults
    await expect(page.locator("body")).to_have_css("background-color", "rgb(17, 19, 21)")
    await root.evaluate("root => root.style.colorScheme = ''")
    await page.set_viewport_size(size)


async def admit(tab, server, user):
    """Signs in without loading a page."""
    form = {"token": await server.token(user)}
    assert (
        await tab.request.post(f"{server.url}/signin", form=form, max_redirects=0)
    ).status == 303


async def start_run(tab, server, task, mode, fields=None):
    await tab.goto(f"{server.url}/runs/new")
    await tab.get_by_role("textbox", name="Task").fill(task)
    await tab.locator(f"[value={mode}]").check()
    for label, value in (fields or {}).items():
        await tab.get_by_label(label).fill(value)
    await tab.get_by_role("button", name="Start the run").click()


@contextmanager
def outside_world():
    """Gives a cell whose HTML tries to reach two sockets of ours, and fails if it does."""
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        html = PROBE.replace("OUT", "http://{}:{}/".format(*tcp.getsockname()))
        html = html.replace("UDP", "{}:{}".format(*udp.getsockname()))
        yield f"display({{'text/html': {html!r}}}, raw=True)"
        reached = select.select([tcp, udp], [], [], 0)[0]
        assert not reached, reached
