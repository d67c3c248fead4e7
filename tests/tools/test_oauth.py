"""The client scenarios of the MCP conformance suite.

The suite starts a command for each scenario. Ours only relays to this process, which saves an
interpreter's start each time, and here we do what a user would: follow the errors' advice.
"""

import asyncio
import json
import re
import shlex
import sys
from urllib.parse import urljoin

import httpx2
import pytest

from runwright import InvalidInput, RunwrightError
from tests.support.npm import conformance
from tests.support.ports import free_port
from tests.support.server import PATIENCE_SECONDS, run_cli
from tests.tools.support import BROWSER, puppet, write_config

pytestmark = pytest.mark.anyio

RELAY = """
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as link:
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    message = [os.environ["MCP_CONFORMANCE_SCENARIO"], sys.argv[2], context]
    link.sendall(json.dumps(message).encode() + b"\\n")
    sys.exit(link.makefile().read() or 0)
"""
# The suite expects this id. It is only a name: nothing fetches it.
CLIENT_METADATA_URL = "https://conformance-test.local/client-metadata.json"


@pytest.fixture
def run_suite(tmp_path):
    async def run(act, *selection):
        """Gives what `act` returned, by scenario."""
        outcomes = {}

        async def relayed(reader, writer):
            scenario, url, context = json.loads(await reader.readline())
            try:
                outcomes[scenario] = await act(tmp_path / scenario, url, context)
            except RunwrightError as error:
                outcomes[scenario] = str(error)
                writer.write(str(error).encode())
            finally:
                writer.close()

        (relay := tmp_path / "relay.py").write_text(RELAY)
        async with await asyncio.start_server(relayed, "127.0.0.1", 0) as server:
            command = f"{sys.executable} -IS {relay} {server.sockets[0].getsockname()[1]}"
            suite = await asyncio.create_subprocess_exec(
                *(*conformance(), "client", "--command", command, "--timeout=200000", *selection),
                cwd=tmp_path,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
            )
            report = (await suite.communicate())[0].decode()
        assert suite.returncode == 0, f"{outcomes}\n{report}"
        return outcomes

    return run


async def browse(url):
    async with httpx2.AsyncClient(follow_redirects=True, timeout=PATIENCE_SECONDS) as browser:
        await browser.get(url)


async def oauth_options(scenario, url, context):
    if scenario == "basic-cimd":
        return {"callbackPort": free_port()}
    if scenario == "2025-03-26-oauth-metadata-backcompat":
        return {"skipIssuerCheck": True}  # Its metadata names another issuer than its own URL.
    if "client_id" not in context:
        return {}
    # A client's owner knows its issuer. Here the server's metadata has to tell.
    async with httpx2.AsyncClient(timeout=PATIENCE_SECONDS) as http:
        metadata = await http.get(urljoin(url, "/.well-known/oauth-protected-resource/mcp"))
    return {
        "clientId": context["client_id"],
        "clientSecret": context["client_secret"],
        "issuer": metadata.json()["authorization_servers"][0],
        "grant": "client_credentials" if "credentials" in context["name"] else "authorization_code",
    }


@pytest.fixture
def user(make_app):
    async def act(home, url, context):
        options = await oauth_options(home.name, url, context)
        write_config(home, remote={"url": url, "oauth": options})
        tools = make_app(home=home, oauth_client_metadata_url=CLIENT_METADATA_URL).tools
        for _ in range(3):
            result = await tools.for_user("ada").call("remote", "test-tool", {})
            if not (advice := re.search(r"`runwright (login .*)`", result["error"] or "")):
                break
            scopes = [word.removeprefix("--scope=") for word in shlex.split(advice[1])[2:]]
            await tools.login("ada", "remote", scopes=scopes, open_url=browse)
        return result["error"] or result["outcome"]

    return act


async def test_the_auth_suite(run_suite, user):
    outcomes = await run_suite(user, "--suite=auth")
    assert "did not grant the scopes" in outcomes.pop("auth/scope-retry-limit")
    assert len(outcomes) >= 13 and set(outcomes.values()) == {"ok"}, outcomes


@pytest.mark.parametrize(
    ("scenario", "outcome"),
    [
        ("2025-03-26-oauth-metadata-backcompat", "ok"),
        ("2025-03-26-oauth-endpoint-fallback", "ok"),
        ("offline-access-scope", "ok"),
        ("offline-access-not-supported", "ok"),
        ("client-credentials-basic", "ok"),
        ("resource-mismatch", "resource"),
    ],
)
async def test_scenarios_outside_the_suite(run_suite, user, scenario, outcome):
    [got] = (await run_suite(user, f"--scenario=auth/{scenario}")).values()
    assert outcome in got


async def test_the_login_command_stores_private_tokens_for_one_user(run_suite, make_app):
    async def act(home, url, _context):
        write_config(home, remote={"url": url})
        tools = make_app(home=home).tools

        async def states():
            return [(await tools.for_user(u).servers(fresh=True))[0].state for u in ("ada", "bo")]

        seen = [await states()]
        login = await asyncio.to_thread(
            run_cli, home, "login", "remote", user="ada", env={"BROWSER": BROWSER}
        )
        seen += [login.stdout, await states()]
        await tools.logout("ada", "remote")
        modes = {path.stat().st_mode & 0o777 for path in home.glob("oauth/*/*")}
        return [*seen, await states(), modes]

    [outcome] = (await run_suite(act, "--scenario=auth/metadata-default")).values()
    assert outcome == [
        ["signed_out", "signed_out"],
        "Signed in to remote. Tools that it lists: 1.\n",
        ["ready", "signed_out"],
        ["signed_out", "signed_out"],
        {0o600},
    ]


async def test_entries_that_can_not_sign_in_say_why(make_app, home):
    url = "http://127.0.0.1/never-contacted"
    entries = {
        "program": puppet(),
        "credentials": {"url": url, "headers": {"authorization": "Bearer x"}},
        "issuer": {"url": url, "oauth": {"clientId": "x"}},
    }
    write_config(home, **entries)
    for cause in entries:
        with pytest.raises(InvalidInput, match=f"'{cause}'.*{cause}"):
            await make_app().tools.login("ada", cause)
