"""/tools shows no server in a better state than it is in."""

import json
import os
import re
import signal

import pytest
from playwright.async_api import expect

from runwright.tools.upstream.connector import Connector
from tests.openapi.support import operation, parameter, spec
from tests.support.npm import program
from tests.support.ports import free_port
from tests.support.server import PATIENCE_SECONDS
from tests.tools.support import listening, puppet, write_config
from tests.web.support import assert_usable, in_both_browsers
from tests.web.test_approvals_page import site  # noqa: F401

pytestmark = pytest.mark.anyio

PATHS = {
    "/orders": {"get": operation("listOrders", parameter("state"))},
    "/broken": {"get": operation("getBroken", {"$ref": "#/nowhere"})},
}


@pytest.fixture(autouse=True)
def patient_starts(monkeypatch):
    """The short limits here are for a server that hangs. A start may take longer under load."""
    connect = Connector.connect
    monkeypatch.setattr(
        Connector, "connect", lambda *given: connect(*given[:-1], timeout=PATIENCE_SECONDS)
    )


@pytest.fixture
async def app(make_app):
    return make_app(user="ada", port=0, confirm="off", serve_runs=False, tool_connect_timeout=3)


@in_both_browsers
async def test_a_server_that_hangs_or_has_ended_is_not_ready(app, make_app, site, tab, home):  # noqa: F811
    home.mkdir(exist_ok=True)
    (home / "api.json").write_text(json.dumps(spec(PATHS)))
    api = {"openapi": str(home / "api.json"), "baseUrl": site[0]}
    write_config(home, shop=puppet(), api=api)
    toolbox, state = app.tools.for_user("ada"), tab.locator("#server-shop .state")
    await make_app(confirm="off").tools.for_user("ada").servers()
    await tab.goto(site[1])
    await tab.goto(f"{site[0]}/tools")
    await expect(state).to_have_text("not running")
    await expect(tab.locator("#server-api .state")).to_have_text("not checked")
    await tab.get_by_text("1 operation can't be offered").click()
    await expect(tab.locator(".skipped li")).to_contain_text("getBroken")

    pid = (await toolbox.call("shop", "pid", {}))["data"][0]
    await toolbox.call("shop", "echo", {"total": 12})
    await toolbox.call("shop", "fail", {})
    await tab.get_by_role("link", name="shop", exact=True).click()
    await expect(state).to_have_text("ready")
    await expect(tab.locator("#found li", has_text="echo")).to_contain_text("Learned from its")
    await assert_usable(tab)

    os.kill(pid, signal.SIGSTOP)
    try:
        await tab.get_by_role("button", name="Check each now").click()
        await expect(state).to_have_text("not answering")
        assert (await toolbox.servers())[0].state == "not_answering"
        await assert_usable(tab)
    finally:
        os.kill(pid, signal.SIGCONT)
    await tab.get_by_role("button", name="Check each now").click()
    await expect(state).to_have_text("ready")

    await toolbox.call("shop", "die", {})
    await tab.reload()
    await expect(state).to_have_text("stopped")


async def test_a_server_that_stays_silent_is_started_anew(make_app, home):
    write_config(home, shop=puppet())
    toolbox = make_app(confirm="off", tool_connect_timeout=2).tools.for_user("ada")
    pid = (await toolbox.call("shop", "pid", {}))["data"][0]
    os.kill(pid, signal.SIGSTOP)
    states = [(await toolbox.servers(fresh=True))[0].state for _ in range(2)]
    assert states == ["not_answering", "ready"]
    assert (await toolbox.call("shop", "pid", {}))["data"][0] != pid


@pytest.mark.slow
async def test_a_look_at_the_page_finds_that_a_remote_server_has_ended(app, site, tab, home):  # noqa: F811
    command = [*program("@modelcontextprotocol/server-everything"), "streamableHttp"]
    with listening(command, port := free_port()):
        write_config(home, far={"url": f"http://127.0.0.1:{port}/mcp"})
        await tab.goto(site[1])
        await tab.goto(f"{site[0]}/tools")
        await expect(tab.locator("#server-far .state")).to_have_text("ready")
    await tab.reload()
    await expect(tab.locator("#server-far .state")).to_have_text(re.compile("failed|stopped"))


async def test_the_record_has_a_reason_without_credentials_or_refused_arguments(app, home):
    strict = {"name": "count", "inputSchema": {"properties": {"n": {"type": "integer"}}}}
    write_config(home, shop=puppet(tools=["raw", strict]))
    toolbox = app.tools.for_user("ada")
    said = {"type": "text", "text": "Refused for token=abc123 " + "x" * 9000}
    await toolbox.call("shop", "raw", {"result": {"isError": True, "content": [said]}})
    await toolbox.call("shop", "count", {"n": "a private word"})
    refused, failed = await toolbox.calls()
    assert (refused.error_code, refused.error) == ("invalid_input", None)
    assert failed.error.startswith("Refused for token=[redacted] x") and len(failed.error) == 500
