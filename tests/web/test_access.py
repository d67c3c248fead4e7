"""Who gets in, and what bad requests get. No browser is needed for these."""

import asyncio
import contextlib
import re
from dataclasses import dataclass
from importlib.resources import files

import anyio
import httpx2
import pytest

from runwright.notebooks.model import CellOutput, Display, NewCell
from runwright.notebooks.service import Caller
from runwright.runs.records import NewRun
from runwright.saved.records import NewTool
from runwright.server.http.listener import listening
from runwright.store.tokens import Tokens
from runwright.web.application import PRIVATE_ROUTES, web_page
from runwright.web.site import Site
from tests.saved.support import save

pytestmark = pytest.mark.anyio

OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}
JSON = {"Accept": "application/json"}
BODY = {"content": "x", "version": 1, "index": 0, "title": "x", "filename": "x.py"}


@dataclass
class Served:
    site: Site
    client: httpx2.AsyncClient

    async def bearer(self, user):
        return {"Authorization": f"Bearer {await self.token(user)}"}

    async def token(self, user):
        return (await Tokens(self.site.app.db).create(user)).token

    async def sign_in(self, user):
        return await self.client.post("/signin", data={"token": await self.token(user)})

    async def status(self, path="/runs", **options):
        return (await self.client.get(path, **options)).status_code

    async def work_of(self, user):
        """Every route, as a method and a path that points at this user's work."""
        output = CellOutput(
            displays=[Display(data={"image/svg+xml": "<svg/>", "text/html": "<svg>"})]
        )
        extras = {"attachments": {"a.txt": output.displays[0].data}}
        cell = NewCell(type="code", content="'secret'", id="one", output=output, extras=extras)
        book = await self.site.app.notebooks.create(user, "secret", "python", cells=[cell])
        await self.site.app.notebooks.files(user, book.id).write("a.txt", b"secret")
        run = await self.site.app.runs.submit(user, NewRun("ask", "secret"))
        await save(self.site.app, "own", "def main(): return 'secret'", user)
        schedule = await self.site.app.schedules.create(user, "own", "0 9 1 1 *", {}, "UTC")
        ids = {"runs": run.run_id, "schedules": schedule.schedule_id}
        for route in PRIVATE_ROUTES:
            method, path = route.replace(":int", "").replace(":path", "").split()
            own = ids.get(path.split("/")[1], book.id)
            yield (
                method,
                path.format(id=own, cell="one", number=0, node="merged", path="a.txt", name="own"),
                "{" in path,
            )


@pytest.fixture
async def start(make_app):
    async with contextlib.AsyncExitStack() as stack:

        async def start(is_local=False, **settings):
            site = Site(make_app(port=0, serve_runs=False, **settings), is_local=is_local)
            url = await stack.enter_async_context(listening(web_page(site), site.app.settings))
            client = httpx2.AsyncClient(base_url=url, timeout=60)
            return Served(site, await stack.enter_async_context(client))

        yield start


async def test_every_route_needs_a_sign_in_and_keeps_users_apart(start):
    web = await start()
    ada, bob = await web.bearer("ada"), await web.bearer("bob")
    async for method, path, has_id in web.work_of("ada"):
        for headers in ({}, {"Authorization": "Bearer rw_wrong"}):
            response = await web.client.request(method, path, headers=headers)
            assert response.status_code == 401, path
            assert "script-src 'self';" in response.headers["content-security-policy"]
        response = await web.client.request(method, path, headers=bob, json=BODY)
        if response.status_code == 400:  # Each route takes only some of these fields.
            body = {key: BODY[key] for key in BODY if f"{key} is no field" not in response.text}
            body = {} if re.search("takes (no body|a form)", response.text) else body
            response = await web.client.request(method, path, headers=bob, json=body)
        assert (response.status_code == 404) == has_id, path
        assert "secret" not in response.text, path
        if method == "GET" and not re.match(r"/runs/\w+/(artifacts|files)/", path):
            assert await web.status(path, headers=ada) == 200, path


async def test_a_cookie_changes_nothing_for_another_site(start):
    web = await start(allowed_origins=["http://localhost:1"])
    await web.sign_in("ada")
    foreign = [{}, {"Origin": "http://localhost:1"}, {"Sec-Fetch-Site": "same-site"}]
    async for method, path, _ in web.work_of("ada"):
        for headers in foreign if method != "GET" else ():
            response = await web.client.request(method, path, headers=headers)
            assert response.status_code == 403, path
    for headers in (OWN_PAGE, {"Origin": str(web.client.base_url).rstrip("/")}):
        assert (await web.client.post("/notebooks", headers=headers)).status_code == 303
    planted = await web.client.post(
        "/signin", data={"token": await web.token("eve")}, headers=foreign[1]
    )
    assert planted.status_code == 403


async def test_a_session_ends_with_its_token_or_a_sign_out(start, database_url):
    web = await start(database_url=database_url)
    cookie = (await web.sign_in("ada")).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie
    assert await web.status() == 200
    await Tokens(web.site.app.db).revoke("ada")
    assert await web.status() == 401
    kept = {"Cookie": (await web.sign_in("ada")).headers["set-cookie"].partition(";")[0]}
    assert await web.status(headers=kept) == 200
    await web.client.post("/signout", headers=OWN_PAGE)
    assert await web.status(headers=kept) == 401


async def test_a_link_works_once_and_only_on_the_local_page(start):
    web, shared = await start(is_local=True), await start()
    link = await web.site.access.new_link()
    as_cookie = f"runwright_{web.client.base_url.port}={link.partition('=')[2]}"
    assert await web.status(headers={"Cookie": as_cookie}) == 401
    assert [await web.status(link), await web.status()] == [303, 200]
    web.client.cookies.clear()
    assert [await web.status(link), await web.status()] == [401, 401]
    assert await shared.status(await web.site.access.new_link()) == 401


async def test_links_and_sessions_expire(start):
    web = await start(is_local=True, web_link_seconds=0.01, web_session_days=1e-7)
    link = await web.site.access.new_link()
    kept = {"Cookie": (await web.sign_in("ada")).headers["set-cookie"].partition(";")[0]}
    await anyio.sleep(0.05)
    assert [await web.status(link), await web.status(headers=kept)] == [401, 401]


async def test_without_a_jail_only_the_local_user_gets_in(start):
    web = await start(is_local=True, sandbox="none", user="ada")
    assert await web.status(headers=await web.bearer("ada")) == 200
    assert await web.status(headers=await web.bearer("bob")) == 401


async def test_a_sign_in_leads_only_to_our_own_pages(start):
    web = await start()
    token = f" {await web.token('ada')}\n"
    for asked, given in {"/runs?q=a+b": "/runs?q=a+b", "//example.com": "/", "/\\x": "/"}.items():
        response = await web.client.post("/signin", data={"token": token, "next": asked})
        assert response.headers["location"] == given


async def test_a_title_of_spaces_gives_an_untitled_notebook(start):
    web = await start()
    form = {"title": "   ", "language": "python"}
    response = await web.client.post("/notebooks", data=form, headers=await web.bearer("ada"))
    assert response.status_code == 303
    (made,) = (await web.site.app.notebooks.search("ada", "", 10)).notebooks
    assert made.title == "Untitled"


async def test_bad_requests_are_told_why(start):
    web = await start(body_limit=2048)
    web.client.headers.update(await web.bearer("ada") | JSON)
    cell = NewCell(type="code", content="1", id="one")
    book = await web.site.app.notebooks.create("ada", "a", "python", cells=[cell])
    cells = f"/notebooks/{book.id}/cells"

    async def chunks():
        yield b" " * 4096

    for status, cause, method, path, options in [
        (400, "page", "GET", "/notebooks?page=-1", {}),
        (400, "before", "GET", "/runs?before=yesterday", {}),
        (400, "before", "GET", "/tools?before=0001-01-01T00:00:00%2B05:00", {}),
        (400, "format", "GET", f"/notebooks/{book.id}/download?format=pdf", {}),
        (400, "language", "POST", "/notebooks", {"data": {"language": "cobol"}}),
        (400, "Steps must be a whole number.", "POST", "/runs", {"data": {"max_steps": "ten"}}),
        (400, "Ceiling in USD must be 0 or more.", "POST", "/runs", {"data": {"max_usd": "-1"}}),
        (400, "JSON", "POST", cells, {"content": "{"}),
        (400, "outside", "POST", f"{cells}/one/move", {"json": {"index": 10**30}}),
        (400, "Time limit", "POST", f"{cells}/one/run", {"json": {"timeout": -1}}),
        (409, "changed", "POST", f"{cells}/one/edit", {"json": {"content": "", "version": 9}}),
        (404, "no such image", "GET", f"{cells}/one/images/3", {}),
        (404, "no notebook", "GET", "/notebooks/%00%ff", {}),
        (404, "Not Found", "GET", "/nowhere", {}),
        (413, "Too Large", "POST", cells, {"content": chunks()}),
    ]:
        response = await web.client.request(method, path, **options)
        assert response.status_code == status and cause in response.json()["error"], path


async def test_a_late_refusal_of_a_cell_reaches_its_page(start, home):
    web = await start(node=home / "no-node")
    await web.sign_in("ada")
    notebooks = web.site.app.notebooks
    book = await notebooks.create("ada", "a", cells=[NewCell(id="one", type="code", content="1")])
    cell = notebooks.session("ada", book.id).start_cell("one", caller=Caller(on_page=True))
    await web.site.app.operations.wait_or_detach(cell, asyncio.sleep(0))
    await cell.result()
    assert "Install Node" in (await web.client.get(f"/notebooks/{book.id}/changes")).json()["html"]


async def test_an_action_that_is_sent_again_happens_once_on_any_server(start, database_url):
    one, other = await start(database_url=database_url), await start(database_url=database_url)
    ada, notebooks = await one.bearer("ada"), one.site.app.notebooks

    async def create(web, headers=ada, **fields):
        response = await web.client.post(
            "/notebooks", headers=headers, data={"once": "k", **fields}
        )
        return response.headers.get("location", response.status_code)

    (first,) = set(await asyncio.gather(*map(create, [one, other] * 4)))
    assert (await notebooks.search("ada")).total == 1
    assert await create(one, title="Corrected") != first
    assert await create(one, headers=await one.bearer("bob")) != first
    assert [await create(web, language="cobol") for web in (one, other)] == [400, 400]
    keyed = ada | {"Idempotency-Key": "k"}
    added = [await web.client.post(f"{first}/cells", headers=keyed) for web in (one, other)]
    assert added[0].json() == added[1].json()
    assert len(await notebooks.cells("ada", first.rpartition("/")[2])) == 1


def test_every_form_that_changes_something_has_a_key():
    for template in (files("runwright.web") / "templates").iterdir():
        for form in re.findall(r'<form[^>]*method="post".*?</form>', template.read_text(), re.S):
            # A test changes nothing, and the editor's save names the version that it replaces.
            assert re.search(r'once\(\)|action="/sign|data-shows', form), template.name


async def test_too_many_requests_are_refused(start):
    web = await start(rate_limit=2)
    ada = await web.bearer("ada")
    assert [await web.status(headers=ada) for _ in range(3)] == [200, 200, 429]
    assert await web.status(headers=await web.bearer("bob")) == 200


async def test_lists_are_searched_and_paged(start):
    web = await start()
    await web.sign_in("ada")
    for number in range(60):
        await web.site.app.notebooks.create("ada", f"item {number}.", "python")
        await web.site.app.runs.submit("ada", NewRun("ask", f"item {number}."))
    for path in ("/notebooks", "/runs"):
        first = (await web.client.get(path)).text
        older = re.search(r'href="([^"]+)">Older', first)[1].replace("&amp;", "&")
        both = first + (await web.client.get(older)).text
        assert re.findall(r"item (\d+)\.", both) == [str(n) for n in reversed(range(60))]
    assert (await web.client.get("/?q=ITEM+7.")).text.count("<strong>item 7.") == 2


async def test_only_a_token_that_may_approve_changes_a_job_or_sees_its_secret(start):
    web = await start()
    app, ada = web.site.app, await web.bearer("ada") | JSON
    await save(app, "own", "def main(): return 1")
    hook = await app.schedules.create("ada", "own", timezone="UTC", webhook="token")
    token = (await Tokens(app.db).create("ada", can_approve=False)).token
    agent, here = {"Authorization": f"Bearer {token}"}, f"/schedules/{hook.schedule_id}"
    for route in PRIVATE_ROUTES:
        method, path = route.replace(":int", "").split()
        if path.startswith(("/saved/", "/schedules/")):
            address = path.format(id=hook.schedule_id, name="own", number=1)
            response = await web.client.request(method, address, headers=agent)
            is_open = method == "GET" or path.endswith(("{name}/run", "/dry-run"))
            assert (response.status_code != 403) == is_open, path
            assert hook.secret not in response.text
    assert await web.status(f"{here}?reveal=true", headers=agent) == 403
    await save(app, "own", "def main(): return 2")
    for version, status in ((1, 403), (2, 303)):
        ran = await web.client.post("/saved/own/run", data={"version": version}, headers=agent)
        assert ran.status_code == status

    async def post(path, **fields):
        return await web.client.post(path, data=fields, headers=ada)

    assert "16 to" in (await post(f"{here}/key", secret="short")).text
    await post(f"{here}/key", secret=(theirs := "the-senders-own-secret"))
    assert theirs in (await web.client.get(f"{here}?reveal=true", headers=ada)).text
    await post(f"{here}/new-key")
    assert await app.triggers.secret("ada", hook.schedule_id) not in (theirs, hook.secret)
    assert "newest packages" in (await post("/saved/own/upgrade")).text


async def test_a_failing_job_can_be_mended_where_nothing_can_be_dry_run(start):
    web = await start(is_local=True, sandbox="none", user="ada")
    app, ada = web.site.app, await web.bearer("ada")
    await save(app, "own", "def main(old: int): pass")
    await app.schedules.create("ada", "own", "0 9 1 1 *", {"old": 1}, "UTC")
    await app.saved.save("ada", NewTool("own", "def main(): pass"), force=True)
    form = {"code": "def main(old: int = 0): pass"}
    review = await web.client.post("/saved/own/review", data=form, headers=ada)
    assert "It could not be tried" in review.text and "Save as version 3" in review.text
