"""Sign-in with a real OpenID Connect provider: agents at /mcp, and people on the page."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote

import anyio
import httpx
import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import FileOAuthStore, OAuthApp, authorize_in_browser
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import expect

from runwright.testing import Clock
from runwright.web.application import PRIVATE_ROUTES
from tests.saved.support import save
from tests.support import npm
from tests.support.oidc import AGENT_REDIRECT, CLIENT_SECRET, new_key, running_provider
from tests.support.server import PATIENCE_SECONDS, Session, eventually, run_cli

pytestmark = pytest.mark.anyio

ACCEPT = {"Accept": "application/json, text/event-stream"}
OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}


@pytest.fixture(scope="module")
def provider():
    with running_provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def server(provider, tmp_path_factory):
    with provider.runwright(tmp_path_factory.mktemp("home"), log_level="debug") as server:
        yield server
        logs = json.dumps(server.logs())
        assert "eyJ" not in logs and CLIENT_SECRET not in logs and "traceback" not in logs


def browser_at(server):
    return httpx.Client(base_url=server.url, timeout=PATIENCE_SECONDS, verify=False)


def bearer(token):
    return ACCEPT | {"Authorization": f"Bearer {token}"}


def call(server, token, tool="notebook_list", **arguments):
    params = {"name": tool, "arguments": arguments}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    with browser_at(server) as http:
        return http.post("/mcp", json=message, headers=bearer(token) if token else ACCEPT)


def new_notebook(server, token, title):
    response = call(server, token, "notebook_create", title=title, language="python")
    message = json.loads(response.text[response.text.index("{") :])
    return message["result"]["structuredContent"]["session"]["sessionId"]


def way_back(browser, provider, account, target="/runs"):
    """Starts a sign-in on the page, and gives the address to which the provider sends back."""
    started = browser.get("/signin/start", params={"next": target})
    return provider.answer(started.headers["location"], account)


def test_a_stranger_is_told_where_to_sign_in(server, provider):
    address = f"{server.url}/.well-known/oauth-protected-resource/mcp"
    with browser_at(server) as http:
        for response in (call(server, None), http.put("/notebooks/a/files/b")):
            assert response.status_code == 401
            assert response.headers["www-authenticate"] == (
                f'Bearer resource_metadata="{address}", scope="openid email profile"'
            )
        metadata = http.get(address).json()
        assert http.get("/metrics").is_success and http.get("/healthz").is_success
    assert metadata["resource"] == f"{server.url}/mcp"
    assert metadata["authorization_servers"] == [provider.url]


async def test_the_official_clients_sign_in_from_the_url_and_stay_apart(server, provider, tmp_path):
    def visit(url):
        authorization = httpx.get(url, verify=False).headers["location"]
        httpx.get(provider.answer(authorization, "ada"), verify=False)

    async def ask(auth, challenge):
        await authorize_in_browser(
            auth, challenge, open_url=partial(anyio.to_thread.run_sync, visit)
        )

    store = FileOAuthStore(tmp_path, encryption_key=None)
    auth = OAuthApp("test", store=store, authorization_handler=ask).auth(
        provider.resource, user_id="me"
    )
    async with (
        httpx2.AsyncClient(auth=auth, timeout=PATIENCE_SECONDS) as http,
        Client(streamable_http_client(provider.resource, http_client=http)) as client,
    ):
        ada = Session(client)
        made = await ada.call("notebook_create", title="from Python", language="python")
        script = (Path(__file__).parents[1] / "server/clients/sign-in.mjs").read_text()
        given = [provider.resource, AGENT_REDIRECT, made["session"]["sessionId"]]
        with subprocess.Popen(
            ["node", "--input-type=module", "-e", script, *given],
            cwd=npm.install("@modelcontextprotocol/sdk"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as node:
            code = provider.answer(node.stdout.readline().strip(), "bob").params["code"]
            bob = json.loads(node.communicate(code)[0])
        listed = json.dumps(await ada.call("notebook_list"))
    assert "from Python" in listed and "from TypeScript" not in listed
    assert "from TypeScript" in bob["listed"] and "from Python" not in bob["listed"]
    assert bob["others"]["isError"] and "no notebook" in json.dumps(bob["others"])


def test_a_bad_token_is_refused_with_its_cause(server, provider):
    real, signed = provider.tokens("ada"), provider.signed
    header, _, signature = real["access_token"].split(".")
    for token, cause in [
        (provider.tokens("ada", "https://other.example/mcp")["access_token"], "audience"),
        (signed(aud=server.url), "audience"),
        (signed(aud=None), "audience"),
        (real["id_token"], "audience"),
        (signed(typ="JWT", aud=["page", provider.resource], nonce="n"), "ID token"),
        (signed(typ="logout+jwt", scope="email"), "no access token"),
        (signed(iss=f"{provider.url}/other"), "issuer"),
        (signed(new_key(), iss="https://other.example"), "issuer"),
        (signed(algorithm="none"), "algorithm"),
        (signed(algorithm="HS256"), "algorithm"),
        (signed(new_key() | {"kid": provider.keys[0]["kid"]}), "key"),
        (f"{header}.{signed(sub='other').split('.')[1]}.{signature}", "key"),
        (signed(exp=1), "expired"),
        (signed(exp=None), "exp"),
        (signed(nbf=2**40), "not valid yet"),
        (signed(sub=""), "subject"),
        (signed(sub=7), "well-formed"),
        (signed(cnf={"jkt": "x"}), "bound"),
        ("opaque", "JWT"),
        ("rw_unknown", "revoked"),
    ]:
        response = call(server, token)
        assert response.status_code == 401 and cause in response.json()["error"]["message"], cause
        assert 'error="invalid_token", resource_metadata=' in response.headers["www-authenticate"]
    for token in (real["access_token"], signed(typ="JWT", scp=["a"]), signed(algorithm="PS256")):
        assert call(server, token).status_code == 200


def test_only_those_on_the_list_get_in(server, provider):
    refused = call(server, provider.tokens("eve")["access_token"])
    assert refused.status_code == 403 and "no verified mail address" in refused.text
    assert "'eve'" in server.wait_for_log("--oidc-allow has no entry")["message"]
    for claims in [
        {"email_verified": "false"},
        {"email_verified": None},
        {"email": "a@notexample.com"},
        {"email": "a@sub.example.com"},
        {"email": "a@example.com@other.example"},
        {"email": "example.com"},
        {"email": None, "sub": "@example.com", "name": "ada@example.com"},
        {"email": None, "groups": ["cn=staff", {"a": 1}]},
        {"email": None, "groups": "not cn=staff,o=work"},
    ]:
        assert call(server, provider.signed(**claims)).status_code == 403, claims
    for claims in ({"email_verified": "true"}, {"email": None, "groups": "cn=staff,o=work"}):
        assert call(server, provider.signed(**claims)).status_code == 200


async def test_no_subject_is_another_user(server, provider):
    subjects = ["grace", "Grace", "grace ", "grace\0", "dev-local", "\ud800", "?", "g" * 300]
    tokens = [await server.token(user) for user in ("grace", "dev-local")]
    tokens += [provider.signed(sub=subject) for subject in subjects]
    call(server, tokens[2])
    graces_id = server.wait_for_log("has the subject 'grace'")["message"].split()[2]
    for token in [*tokens, provider.signed(sub=graces_id)]:
        assert "mine" not in call(server, token).text
        new_notebook(server, token, "mine")
        assert "mine" in call(server, token).text


def test_an_agents_token_moves_files_and_opens_nothing_else(server, provider):
    ada, bob = (provider.tokens(name)["access_token"] for name in ("ada", "bob"))
    book = new_notebook(server, ada, "files")
    file = f"/notebooks/{book}/files/a.txt"
    with browser_at(server) as http:
        assert http.put(file, content=b"data", headers=bearer(ada)).status_code == 201
        assert http.get(file, headers=bearer(ada)).content == b"data"
        assert http.get(file, headers=bearer(bob)).status_code == 404
        assert http.get(file, params={"access_token": ada}).status_code == 401
        for route in (each for each in PRIVATE_ROUTES if "/notebooks/{id}/files" not in each):
            method, path = route.replace(":int", "").replace(":path", "").split()
            path = path.format(id=book, cell="a", number=0, node="a", path="a", name="a")
            assert http.request(method, path, headers=bearer(ada)).status_code == 403, route
        assert http.post("/signin", data={"token": ada}).status_code == 401
        assert not http.cookies


async def test_a_link_leads_through_sign_in_to_the_approval_that_an_agent_cannot_give(
    server, provider, tab
):
    async def dialog(_context, _params):
        pytest.fail("An agent's token got a dialog")

    headers = bearer(provider.tokens("ada")["access_token"])
    async with (
        httpx2.AsyncClient(headers=headers, timeout=PATIENCE_SECONDS) as http,
        Client(
            streamable_http_client(provider.resource, http_client=http),
            mode="2026-07-28",
            elicitation_callback=dialog,
        ) as client,
    ):
        agent = Session(client)
        code = 'def main():\n    """Answer."""\n    return 42'
        waiting = await agent.call("tool_save", name="answer", code=code)
        assert f"{server.url}/approvals" in json.dumps(waiting)
        link = f"{server.url}/approvals?id={waiting['approvals'][0]['id']}"
        await tab.goto(link)
        await tab.get_by_role("link", name="Continue with your account").click()
        await tab.get_by_label("Account").fill("ada")
        await tab.keyboard.press("Enter")
        await expect(tab).to_have_url(link)
        await expect(tab.locator(".account span")).to_have_text("Ada <b>L")
        await tab.get_by_role("navigation").get_by_role("link", name="Approvals").click()
        await tab.get_by_role("button", name="Approve", exact=True).click()
        await expect(tab.get_by_text("Nothing waits")).to_be_visible()
        await tab.goto(link)
        await expect(tab.get_by_role("main")).to_contain_text("approved by Ada <b>L")
    await tab.get_by_role("button", name="Sign out").click()
    await expect(tab.get_by_role("heading", name="Sign in")).to_be_visible()
    assert (await tab.goto(link)).status == 401


def test_a_sign_in_that_goes_wrong_opens_no_session(server, provider):
    def changed(browser, **fields):
        (cookie,) = (each for each in browser.cookies.jar if "signin" in each.name)
        cookie.value = quote(json.dumps(json.loads(unquote(cookie.value)) | fields), safe="")

    for account, spoil, status, cause in [
        ("eve", lambda browser, url: url, 403, "--oidc-allow"),
        ("nobody", lambda browser, url: url, 403, "access_denied"),
        ("ada", lambda browser, url: url.copy_set_param("state", "x"), 400, "another browser"),
        ("ada", lambda browser, url: url.copy_remove_param("state"), 400, "another browser"),
        ("ada", lambda browser, url: browser.cookies.clear(), 400, "another browser"),
        ("ada", lambda browser, url: url.copy_set_param("iss", server.url), 403, "not from"),
        ("ada", lambda browser, url: changed(browser, nonce="x"), 403, "another sign-in"),
        ("ada", lambda browser, url: changed(browser, verifier="x" * 50), 503, "Try again"),
    ]:
        with browser_at(server) as browser:
            url = way_back(browser, provider, account)
            response = browser.get(spoil(browser, url) or url)
            assert response.status_code == status and cause in response.text, cause
            assert browser.get("/runs").status_code == 401


def test_tabs_sign_in_side_by_side_and_return_only_to_our_pages(server, provider):
    targets = {"/runs?q=a%20b": "/runs?q=a%20b", "//other.example": "/", "/" + "a" * 5000: "/"}
    with browser_at(server) as browser:
        urls = [way_back(browser, provider, "bob", target) for target in targets]
        assert [browser.get(url).headers["location"] for url in urls] == [*targets.values()]
        assert browser.get(urls[0]).status_code == 400
        assert browser.post("/notebooks", headers=OWN_PAGE).status_code == 303
        assert browser.post("/notebooks").status_code == 403


def test_sessions_and_tokens_end(home, database_url):
    with Clock() as clock, running_provider() as provider:
        token = provider.tokens("ada")["access_token"]
        with provider.runwright(home, database_url=database_url) as server:
            ada, bob = browser_at(server), browser_at(server)
            ada.get(way_back(ada, provider, "ada"))
            bob.get(way_back(bob, provider, "bob"))
            assert [ada.get("/runs").status_code, bob.get("/runs").status_code] == [200, 200]
        with provider.runwright(home, database_url=database_url, oidc_allow="sub:ada") as server:
            assert [ada.get("/runs").status_code, bob.get("/runs").status_code] == [200, 401]
            clock.advance(hours=13)
            assert [ada.get("/runs").status_code, call(server, token).status_code] == [401, 200]
            clock.advance(hours=12)
            assert "expired" in call(server, token).text


async def test_the_jobs_of_a_user_who_is_no_longer_listed_are_an_incident(
    home, make_app, database_url
):
    app = make_app(database_url=database_url, serve_runs=False)

    async def unlisted():
        found = [(name, await app.incidents.open(user)) for name, user in users.items()]
        return [name for name, each in found if any(one.kind == "unlisted" for one in each)]

    with running_provider() as provider:
        start = partial(provider.runwright, home, database_url=database_url)
        with start() as server, browser_at(server) as browser:
            call(server, provider.tokens("ada")["access_token"])
            browser.get(way_back(browser, provider, "bob"))
            users = {
                name: server.wait_for_log(f"has the subject '{subject}'")["message"].split()[2]
                for name, subject in (("ada", "ada"), ("bob", "ADA"))
            }
        for user in users.values():
            await save(app, "report", "def main(): pass", user)
            made = await app.schedules.create(user, "report", "0 9 1 1 *")
        with start(oidc_allow="sub:other") as server:
            assert "'ada@example.com'" in server.wait_for_log(users["ada"])["message"].lower()
            server.wait_for_log("Incident: report runs for a user whom --oidc-allow")
            assert await unlisted() == ["ada", "bob"]
            await app.schedules.pause(users["bob"], made.schedule_id)
            assert await unlisted() == ["ada"]
        with start(oidc_allow="sub:ada"):
            assert await unlisted() == []


async def test_keys_change_and_the_provider_goes_down(home):
    def status(token):
        return call(server, token).status_code

    with Clock() as clock, running_provider() as provider:
        old, unknown = provider.tokens("ada")["access_token"], provider.signed(new_key())
        with provider.runwright(home) as server:
            assert status(old) == 200
            provider.restart(new_key(), *provider.keys)
            new = provider.tokens("ada")["access_token"]
            clock.advance(seconds=10)
            started = clock.now()
            with ThreadPoolExecutor(10) as pool:
                assert [*pool.map(status, [new, old, unknown] * 10)] == [200, 200, 401] * 10
            assert provider.key_requests() <= 1 + (clock.now() - started).seconds // 10

            provider.restart(provider.keys[0])
            clock.advance(minutes=10)
            await eventually(lambda: status(old) == 401)

            provider.signal(signal.SIGSTOP)
            clock.advance(seconds=10)
            with ThreadPoolExecutor() as pool:
                waiting = pool.submit(status, unknown)
                assert status(new) == 200 and not waiting.done()
                assert waiting.result() == 503
            provider.stop()
        with provider.runwright(home) as server:
            server.wait_for_log("could not be renewed")
            assert [status(new), status(await server.token("ada"))] == [200, 200]
            provider.restart(new_key())
            clock.advance(seconds=10)
            assert [status(provider.tokens("ada")["access_token"]), status(new)] == [200, 401]


def test_doctor_checks_the_issuer(home, provider):
    def checks(**changes):
        ran = run_cli(home, "doctor", "--json", **provider.settings() | changes)
        found = [each for each in json.loads(ran.stdout)["checks"] if each["name"] == "sign-in"]
        return " ".join(f"{each['status']}: {each['detail']}" for each in found)

    assert checks().startswith(f"ok: {provider.url} has 1 key(s)")
    said = checks(oidc_issuer=f"{provider.url}/", oidc_allow=None, oidc_client_id=None)
    assert "failed: Nobody can sign in" in said and f"{provider.site}/signin/callback" in said
    assert f"failed: The provider calls itself {provider.url}." in said


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"oidc_issuer": "http://id.example.com"}, "HTTP is for loopback"),
        ({"oidc_issuer": None}, "need --oidc-issuer"),
        ({"oidc_allow": "example.com"}, "@example.com"),
        ({"oidc_allow": "group:cn=staff,o=work"}, "%2C"),
        ({"oidc_allow": "a@example.com b@example.com"}, "commas"),
        ({"public_url": None}, "needs --public-url"),
        (dict.fromkeys(["public_url", "oidc_allow", "oidc_client_id"]), "with --oidc-allow"),
        ({"public_url": "http://work.example.com"}, "HTTPS"),
    ],
)
def test_bad_settings_keep_the_server_from_starting(home, provider, changes, cause):
    ran = run_cli(home, "serve", "--http", port=0, **provider.settings() | changes)
    assert ran.returncode == 2 and cause in ran.stderr
