"""/approvals in a browser, and who may answer there."""

import asyncio
import json

import httpx2
import pytest
from playwright.async_api import expect

from runwright.notebooks.model import NewCell
from runwright.server.http.listener import listening
from runwright.store.tokens import Tokens
from runwright.web.application import web_page
from runwright.web.site import Site
from tests.approvals.support import Shop, answer, call, post, start_plan, waiting
from tests.approvals.test_repeats import both_questions
from tests.saved.support import data
from tests.tools.support import real, write_config
from tests.web.support import assert_usable, in_both_browsers

pytestmark = pytest.mark.anyio


@pytest.fixture
async def app(make_app):
    return make_app(confirm="writes", user="ada", port=0, serve_runs=False)


@pytest.fixture
async def site(app):
    """The page's address, and a link that signs in."""
    site = Site(app, is_local=True)
    async with listening(web_page(site), app.settings) as url:
        yield url, url + await site.access.new_link()


async def test_a_person_reads_edits_denies_and_allows(app, site, tab, home):
    shop = Shop(home)
    await tab.goto(site[1])
    await expect(tab.locator("pre")).to_contain_text('"serve"')
    texts = ["<img src=x onerror=alert(1)>\u202e\U000e0041", "edit me", "deny me", "b", "c"]
    posts = ", ".join(map(post, texts))
    plan = start_plan(app, f"return [r['error'] for r in await asyncio.gather({posts})]")
    await expect(tab.locator("#waiting")).to_have_text("5 calls wait for your answer.")
    await expect(tab.get_by_text("Nothing is here yet")).to_be_hidden()
    await tab.get_by_role("link", name="Approvals 5").click()
    await expect(tab).to_have_title("(5) Approvals · runwright")
    await expect(tab.get_by_text("alert(1)>U+202EU+E0041")).to_be_visible()

    edit = tab.get_by_role("article").filter(has_text="edit me")
    await edit.get_by_text("Edit, or allow more").click()
    await edit.get_by_label("Arguments, as JSON").fill('{"channel": "#b"}')
    await expect(tab.get_by_role("button", name="Approve all")).to_be_hidden()
    await edit.get_by_role("button", name="Approve").click()
    await expect(edit.get_by_role("alert")).to_contain_text("'text' is a required property")
    await edit.get_by_label("Arguments, as JSON").fill(json.dumps({"channel": "#b", "text": "new"}))
    await edit.get_by_label("only with this channel").check()
    await edit.get_by_role("button", name="Approve").click()
    await expect(tab.get_by_text('shop.post with {"channel": "#b"}')).to_be_visible()

    reason = tab.get_by_role("article").filter(has_text="deny me").get_by_label("Reason")
    await reason.fill("Wrong day")
    await reason.press("Enter")
    await expect(tab.get_by_role("button", name="Approve all 3")).to_be_visible()
    await answer(app, (await waiting(app, 3))[-1])
    await tab.get_by_role("button", name="Approve all 2").click()
    assert (await plan).result == [None, None, "Denied by the user: Wrong day", None, None]
    assert sorted(shop.posts) == [texts[0], "b", "c", "new"]
    await expect(tab.get_by_text("Nothing waits")).to_be_visible()

    loop = start_plan(app, f"for _ in range(3): await {post(texts[0])}")
    await tab.get_by_text("Edit, or allow more").click()
    await tab.get_by_label("this many more calls").fill("2")
    await tab.get_by_role("button", name="Approve").click()
    assert (await loop).success and shop.posts[4:] == [texts[0]] * 3
    await expect(tab.get_by_text("Nothing waits")).to_be_visible()
    await tab.get_by_role("button", name="Revoke").click()
    await expect(tab.get_by_text("Always allowed")).to_be_hidden()
    await tab.get_by_role("link", name="All calls").click()
    await tab.get_by_role("link", name="Its approval").first.click()
    await expect(tab.get_by_text("approved by ada (page)")).to_be_visible()


@in_both_browsers
async def test_a_repeat_is_shown_beside_the_earlier_call(app, make_app, site, tab, home):
    shop, worker = Shop(home), make_app(confirm="off", replay_wait=0.05)
    sending, *_ = await both_questions(worker)
    posting = call(app, channel="#team-a", text="hi")
    await waiting(app, 3)
    await tab.goto(site[1])
    await tab.goto(f"{site[0]}/approvals")
    await expect(tab.locator("del")).to_have_text("9")
    await expect(tab.locator("ins")).to_have_text("10")
    await expect(tab.get_by_role("button", name="Approve")).to_have_count(1)
    await tab.get_by_text("Edit, or allow more").click()
    await assert_usable(tab)
    await tab.get_by_label("only while arguments match").fill("channel=#team-*")
    await tab.get_by_role("button", name="Approve").click()
    await expect(tab.get_by_text('shop.post with channel matching "#team-*"')).to_be_visible()
    await tab.get_by_role("button", name="it was done already").click()
    await expect(tab.locator("del")).to_be_hidden()
    await tab.get_by_role("button", name="Never send it").click()
    await tab.get_by_role("link", name="shop.die").click()
    await expect(tab.get_by_text("Answer: Never send it")).to_be_visible()
    await asyncio.gather(sending, posting)
    assert await data(worker, "lossy", names=["b"]) == ["refused"]
    assert shop.posts == ["a at 9", "hi"]


async def test_a_cell_that_waits_says_so_and_leads_to_its_approval(app, site, tab, home):
    shop = Shop(home)
    cell = NewCell(type="code", content=f"from sandbox_py import call_tool\nawait {post('hi')}")
    book = await app.notebooks.create("ada", "Posts", "python", cells=[cell])
    await tab.goto(site[1])
    await tab.goto(f"{site[0]}/notebooks/{book.id}")
    await tab.get_by_role("button", name="Run all").click()
    await tab.get_by_role("link", name="waiting for your approval").click()
    await tab.get_by_text("Edit, or allow more").click()
    await assert_usable(tab)
    await tab.get_by_role("button", name="Approve").dblclick()
    await tab.locator("#ended").get_by_role("link", name="shop.post").click()
    await assert_usable(tab)
    await tab.get_by_role("link", name="Its notebook").click()
    await expect(tab.locator(".state")).to_have_text("ok")
    assert shop.posts == ["hi"]


@pytest.mark.slow
@in_both_browsers
async def test_a_servers_question_is_a_form(app, site, tab, home):
    write_config(home, everything=real("everything", readOnlyTools=["*"]))
    asking = app.tools.for_user("ada").call("everything", "trigger-elicitation-request", {})
    asking = asyncio.create_task(asking)
    (asked,) = await waiting(app)
    await tab.goto(site[1])
    await tab.get_by_role("link", name="Approvals 1").click()
    await tab.get_by_label("Your full, legal name").fill("Ada")
    await tab.get_by_label("Piano").check()
    await assert_usable(tab)
    await tab.get_by_role("button", name="Send the reply").click()
    assert (await asking)["successful"]
    reply = (await app.approvals.get("ada", asked.id)).edited
    assert (reply["name"], reply["integer"]) == ("Ada", 42)
    assert "Piano" in reply["untitledMultipleSelectEnum"]


async def test_an_agents_token_and_other_users_cannot_answer(app, site, home):
    shop, tokens = Shop(home), Tokens(app.db)
    sending = call(app)
    (asked,) = await waiting(app)
    agent = (await tokens.create("ada", can_approve=False)).token
    ada, bob = [(await tokens.create(user)).token for user in ("ada", "bob")]

    async with httpx2.AsyncClient(base_url=site[0], timeout=60) as http:

        async def status(action, token=None, ids=asked.id):
            own = {"Authorization": f"Bearer {token}"} if token else {"Origin": site[0]}
            form = {"ids": ids, "once": "a"}
            return (await http.post(f"/approvals/{action}", data=form, headers=own)).status_code

        await http.post("/signin", data={"token": agent})
        page = (await http.get("/approvals")).text
        assert "shop.post" in page and "/approvals/approve" not in page
        for action in ("approve", "deny", "revoke"):
            statuses = [await status(action, token) for token in (None, agent, bob)]
            assert statuses == [403, 403, 404]
        assert await status("approve", ada, ids=",") == 400 and not shop.posts
        assert [await status("approve", ada) for _ in range(2)] == [303, 303]
        assert await status("deny", ada) == 409
    assert (await sending)["successful"] and shop.posts == ["hi"]
