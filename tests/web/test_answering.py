"""What an approval's card shows is what is sent, and what became of it can be read."""

import asyncio
import json

import pytest
from playwright.async_api import expect

from runwright.gate.approvals import holds
from runwright.store.tokens import Tokens
from runwright.web.views.approval_view import host_of, parts_of
from tests.approvals.support import TOOLS, Shop, answer, call, post, start_plan, waiting
from tests.saved.support import ANNOUNCE, run, save
from tests.tools.support import puppet, write_config
from tests.web.support import assert_usable, in_both_browsers
from tests.web.test_approvals_page import site  # noqa: F401

pytestmark = pytest.mark.anyio

MAIL = {
    "to": ["ada@example.com", "bo@example.com"],
    "message": {"subject": "Order 7", "text": 'Dear Bo,\n\nyour "order" is on its way.'},
    "body": json.dumps({"note": "one\ntwo"}),
}


@pytest.fixture
async def app(make_app):
    return make_app(user="ada", port=0)


@pytest.fixture
async def page(tab, site):  # noqa: F811
    """Signed in, on /approvals."""
    await tab.goto(site[1])
    await tab.goto(f"{site[0]}/approvals")
    return tab


def card(page, approval):
    return page.locator(f"#approval-{approval.id}")


async def edit(card, **arguments):
    await card.get_by_text("Edit, or allow more").click()
    await card.get_by_label("Arguments, as JSON").fill(json.dumps(arguments))


@in_both_browsers
async def test_an_edit_is_never_out_of_sight(app, page, home):
    shop, texts = Shop(home), ["Order 7 has shipped", "Order 8 has shipped", "Order 9 is late"]
    plan = start_plan(app, f"await asyncio.gather({', '.join(map(post, texts))})")
    asked = sorted(await waiting(app, 3), key=lambda each: each.arguments["text"])
    first, second, third = (card(page, each) for each in asked)
    approve_all = page.get_by_role("button", name="Approve all")

    await first.get_by_text("Edit, or allow more").click()
    await first.get_by_label("Always allow this tool").check()
    await expect(approve_all).to_be_hidden()
    await first.get_by_label("Always allow this tool").uncheck()
    await expect(approve_all).to_be_visible()

    await first.get_by_label("Arguments, as JSON").fill("")
    await first.get_by_role("button", name="Approve").click()
    await expect(first.get_by_role("alert")).to_contain_text("is empty, so nothing was sent")

    edited = {"channel": "#a", "text": "Order 7 has arrived"}
    await first.get_by_label("Arguments, as JSON").fill(json.dumps(edited))
    await first.get_by_label("Always allow this tool").check()
    await first.get_by_text("Edit, or allow more").click()
    await expect(first.locator("ins")).to_have_text("arrived")
    await expect(first.get_by_text("A rule will allow shop.post from now on")).to_be_visible()
    await expect(first.get_by_role("button", name="Approve with your changes")).to_be_visible()
    await expect(first.locator(".contents samp").last).to_be_hidden()
    await assert_usable(page)
    await first.get_by_role("button", name="Discard changes").click()
    await expect(first.locator(".contents samp").last).to_be_visible()
    await expect(approve_all).to_be_visible()

    # The rule for the first call frees the third, and spares the edited one.
    await edit(second, channel="#a", text="Order 8 is canceled")
    await first.get_by_text("Edit, or allow more").click()
    await first.get_by_label("only with this channel").check()
    await expect(second.locator("ins")).to_have_text("is canceled")
    await expect(first.get_by_text("A rule will allow shop.post")).to_be_visible()
    await first.get_by_role("button", name="Approve").click()
    await expect(third).to_be_hidden()
    await expect(second.locator("ins")).to_have_text("is canceled")
    await second.get_by_role("button", name="Approve with your changes").click()
    assert (await plan).success
    assert sorted(shop.posts) == [texts[0], "Order 8 is canceled", texts[2]]
    assert [rule.fixed for rule in await app.approvals.rules("ada")] == [{"channel": "#a"}]

    row = page.locator(f"#ended-{asked[1].id}")
    await expect(row.locator(".state")).to_have_text(["edited", "approved", "ok"])
    await expect(row).to_contain_text("Order 8 is canceled")
    await expect(page.locator("#unsent")).to_be_empty()

    # An answer from elsewhere can't spare the edit, but its text stays.
    sending = call(app, channel="#b", text="Hello")
    (late,) = await waiting(app)
    await edit(card(page, late), channel="#b", text="A careful wording")
    await answer(app, late)
    await expect(page.locator("#unsent")).to_contain_text("A careful wording")
    await sending
    await assert_usable(page)
    await page.get_by_role("button", name="Dismiss").click()
    await row.get_by_role("link").click()
    await expect(page.locator("del").last).to_have_text("has shipped")
    await assert_usable(page)


@in_both_browsers
async def test_a_link_leads_through_sign_in_to_the_answer_and_its_outcome(app, site, tab, home):  # noqa: F811
    write_config(home, shop=puppet(tools=[*TOOLS, "fail"]))
    sending = call(app, "fail", **MAIL)
    (asked,) = await waiting(app)
    await tab.set_viewport_size({"width": 390, "height": 800})
    await tab.goto(f"{site[0]}/approvals?id={asked.id}")
    await tab.get_by_label("Token").fill((await Tokens(app.db).create("ada")).token)
    await tab.keyboard.press("Enter")
    await expect(tab.locator("samp").last).to_have_text("one\ntwo")
    await assert_usable(tab)  # It waits for the styles, which keep the line breaks.
    assert await tab.locator("samp", has_text="Dear").inner_text() == MAIL["message"]["text"]
    await tab.get_by_text("Exact arguments").click()
    assert json.loads(await tab.locator(".fold pre").inner_text()) == MAIL
    await tab.get_by_role("button", name="Approve").click()
    await expect(tab.locator("#answer")).to_contain_text("failed no such order")
    await sending
    await tab.get_by_role("link", name="Tools").click()
    await expect(tab.get_by_role("row", name="shop.fail")).to_contain_text("no such order")

    calls = [call(app, channel="#a", text=f"number {n}") for n in range(16)]
    await answer(app, *await waiting(app, 16), approve=False, reason="Not today")
    await asyncio.gather(*calls)
    await tab.goto(f"{site[0]}/approvals")
    await expect(tab.locator("#ended li")).to_have_count(15)
    await tab.get_by_role("link", name="Older").click()
    await expect(tab.locator("#ended li")).to_contain_text(["Not today", "no such order"])
    await assert_usable(tab)


@in_both_browsers
async def test_versions_are_diffs_and_their_rules_say_whether_they_hold(app, page, home):
    Shop(home)
    await save(app, "announce", ANNOUNCE)
    running = asyncio.create_task(run(app, "announce"))
    await answer(app, *await waiting(app), fixed=["channel"])
    assert (await running).status == "completed"
    louder = ANNOUNCE.replace("{text} ", "{text}! ")
    saving = asyncio.create_task(save(app, "announce", louder, by_model=True))
    await expect(page.get_by_role("heading", name="New version of announce")).to_be_visible()
    await expect(page.locator(".added")).to_contain_text("{text}! ")
    await expect(page.locator(".facts")).to_contain_text("The last run different")
    await assert_usable(page)
    await page.get_by_label("Keep its rules").check()
    await page.get_by_role("button", name="Approve").click()
    assert (await saving).rules
    await page.get_by_text("1 for earlier versions").click()
    await expect(page.locator("#rules .state")).to_have_text(["not in use"])

    live = await app.saved.get("ada", "announce")
    await app.saved.propose("ada", live, louder.replace('"hi"', '"hello"'))
    await app.db.write(holds.hold, "ada", "announce", 2, live.created_at)
    await expect(page.get_by_role("heading", name="Proposed repair of announce")).to_be_visible()
    await expect(page.get_by_role("heading", name="announce is held")).to_be_visible()
    await assert_usable(page)
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_text("The version was saved.")).to_be_visible()
    await page.get_by_role("button", name="It has caught up").click()
    await expect(page.get_by_text("Nothing waits")).to_be_visible()
    await app.saved.delete("ada", "announce")
    await expect(page.locator("#rules")).to_be_hidden()

    sending = call(app)
    await answer(app, *await waiting(app), always=True)
    await sending
    await expect(page.locator("#rules li")).to_have_count(1)
    await expect(page.locator("#rules .state")).to_be_hidden()
    write_config(home, shop=puppet(tools=["look"]))
    await app.tools.for_user("ada").servers()
    await expect(page.locator("#rules .state")).to_have_text("not in use")
    write_config(home)
    assert await app.tools.for_user("ada").lacks("shop", "post")


@in_both_browsers
async def test_one_users_tab_does_nothing_for_the_next(app, site, tab):  # noqa: F811
    tokens = {user: (await Tokens(app.db).create(user)).token for user in ("bob", "alice")}

    async def sign_in(page, user):
        await page.get_by_label("Token").fill(tokens[user])
        await page.keyboard.press("Enter")
        await expect(page.locator(".account span")).to_have_text(user)

    await tab.goto(f"{site[0]}/runs/new")
    await sign_in(tab, "bob")
    await tab.get_by_role("textbox", name="Task").fill("Bob's own task")
    # Until this is lifted, the tab can't learn of the change by itself.
    await tab.route("**/approvals/count", lambda route: route.abort())
    idle, other = [await tab.context.new_page() for _ in range(2)]
    await idle.goto(f"{site[0]}/notebooks")
    await other.goto(f"{site[0]}/runs")
    await other.get_by_role("button", name="Sign out").click()
    await sign_in(other, "alice")
    await tab.get_by_role("button", name="Start the run").click()
    for each in (tab, idle):
        await expect(each.locator(".account span")).to_have_text("alice")
    await expect(tab.get_by_role("textbox", name="Task")).to_have_value("")
    assert not await app.runs.recent("alice")


async def test_the_home_page_answers_only_what_it_shows_whole(app, site, tab, home):  # noqa: F811
    shop, sending = Shop(home), [call(app, channel="#sales", text="Order 7:\n12.50 EUR")]
    await waiting(app)
    sending.append(call(app, channel="#sales", text="A long report. " * 50))
    _, long = await waiting(app, 2)
    await tab.goto(site[1])
    await assert_usable(tab)
    await tab.get_by_role("button", name="Approve").click()
    await expect(card(tab, long).get_by_role("link", name="Answer")).to_be_visible()
    await expect(tab.get_by_role("button", name="Approve")).to_be_hidden()
    await expect(tab).to_have_url(f"{site[0]}/")
    await answer(app, long, approve=False)
    await asyncio.gather(*sending)
    assert shop.posts == ["Order 7:\n12.50 EUR"]


def shown(parts):
    """The values that a card shows, and for each that differs its two texts."""
    for part in parts:
        if part.stretches is not None:
            yield tuple("".join(pair[at] for pair in part.stretches) for at in (0, 1))
        else:
            yield from shown(part.parts) if part.parts else [part.value]


@pytest.mark.parametrize(
    ("earlier", "new", "expected"),
    [
        ({"m": {"t": "a\nb", "n": 1}}, {"m": {"t": "a\nc", "n": 1}}, [("a\nb", "a\nc"), 1]),
        ({"n": 1}, {"n": True}, [("1", "true")]),
        ({"n": None}, {}, [("null", "")]),
        ({"to": ["a"]}, {"to": ["a", "b"]}, ["a", ("", "b")]),
        ({"b": '{"a":1}'}, {"b": '{"a": 1}'}, [('{"a":1}', '{"a": 1}')]),
        (None, {"b": '{"a": "seen", "a": "sent"}'}, ['{"a": "seen", "a": "sent"}']),
        (None, {"many": [[1]] * 1000}, [[[1]] * 1000]),
    ],
    ids=range(7),
)
def test_a_card_hides_no_part_and_no_difference(earlier, new, expected):
    assert list(shown(parts_of(new, earlier))) == expected


def test_only_a_plain_web_address_becomes_a_link():
    urls = ["https://bank@pay.example/a", "javascript:a()", "https://a.example\\@b.example", None]
    assert list(map(host_of, urls)) == ["pay.example", None, None, None]
