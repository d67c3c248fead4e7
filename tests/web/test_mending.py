"""Someone who has only the page mends last night's job. Every setting is at its default."""

import json
from datetime import UTC, datetime

import pytest
from playwright.async_api import expect

from tests.saved.support import save
from tests.support.server import run_cli
from tests.versions.support import Office
from tests.web.support import assert_usable, in_both_browsers, runwright_web

pytestmark = [pytest.mark.anyio, in_both_browsers]

ORDERS = """
from sandbox_py import each
from sandbox_py.servers import mail, shop

async def announce(order: dict) -> None:
    await shop.post("#sales", f"New order {order['id']}")
    await shop.post("#finance", f"{order['total']} EUR")

async def main(box: str) -> int:
    found = await mail.inbox(box)
    return len(await each(found["data"]["messages"], announce, key=lambda order: order["id"]))
"""


async def test_last_nights_failure_is_found_mended_and_nothing_is_sent_twice(
    tab, home, make_app, clock
):
    office, app = Office(home), make_app()
    clock.set(datetime(2031, 3, 3, 20, tzinfo=UTC))
    await save(app, "orders", ORDERS)
    await app.schedules.create("ada", "orders", "0 2 * * *", {"box": "orders"}, "UTC")
    office.receive(1, total=10)
    office.receive(2, amount=20)
    with runwright_web(home, user="ada") as (url, link):
        await tab.goto(link)
        await expect(tab.locator("#verdict")).to_have_text("Everything is all right")
        await expect(tab.locator("#tool-orders")).to_contain_text("Next: in 6 h")

        clock.advance(hours=6)
        await expect(tab.locator("[data-approval]")).to_contain_text("New order 1")
        (asked,) = await app.approvals.pending_ids("ada")
        await expect(tab.get_by_role("link", name="More choices")).to_have_attribute(
            "href", f"/approvals?id={asked}"
        )
        run_cli(home, "approvals", "approve", asked, "--always", user="ada")
        await expect(tab.locator(".incident")).to_contain_text("2: KeyError: 'total'")
        clock.advance(hours=7)
        (incident,) = json.loads(run_cli(home, "status", "--json", user="ada").stdout)["incidents"]
        await expect(tab.locator(".incident .cause")).to_have_text(incident["cause"])
        await expect(tab.locator("#verdict")).to_have_text("1 thing needs you")
        await assert_usable(tab)

        await tab.get_by_role("link", name="See why").click()
        await expect(tab.locator(".at-fault")).to_contain_text("{order['total']} EUR")
        steps = tab.locator("#story li")
        told = ["On schedule", "read mail.inbox", "Approved by ada", "Allowed by a rule"]
        await expect(steps).to_contain_text([*told, "won't send it again", "Handled"])
        await steps.nth(1).get_by_text("What it got").click()
        await expect(steps.nth(1).locator("pre")).to_contain_text('"amount": 20')
        await assert_usable(tab)

        await tab.get_by_role("link", name="Edit the code").click()
        code = tab.get_by_role("textbox", name="Code")
        await expect(code).to_be_focused()  # The line at fault is selected.
        await tab.keyboard.type("""await shop.post("#finance", f"{order['amount']} EUR")""")
        await tab.reload()
        await tab.get_by_label("Test it on").select_option("past")
        await tab.get_by_role("button", name="Test").click()
        await expect(tab.locator("#tried")).to_contain_text("KeyError: 'amount'")
        either = "order.get('amount') or order['total']"
        await code.fill((await code.input_value()).replace("order['amount']", either))
        await tab.get_by_role("button", name="Review and save").click()
        await expect(tab.locator(".compared-runs")).to_contain_text("mended")
        await expect(tab.locator(".would-send li")).to_contain_text(["20 EUR"])
        await expect(tab.locator(".would-send")).to_contain_text("It would send 1 write")
        await expect(tab.locator(".already-sent")).to_contain_text("New order 2")
        await assert_usable(tab)
        assert office.posts == ["New order 1", "10 EUR", "New order 2"]

        await tab.get_by_label("Keep its rules").check()
        await tab.get_by_role("button", name="Save as version 2").click()
        latest = tab.locator("#history li").first
        await expect(latest).to_contain_text("Tried again (At 02:00 every day) · version 2")
        await expect(latest).to_contain_text("completed")
        await latest.get_by_role("link").click()
        await expect(steps).to_contain_text(["mail.inbox", "not sent again", "20 EUR"])
        await tab.get_by_role("link", name="orders", exact=True).click()
        await tab.get_by_role("button", name="Fire now").click()
        await expect(tab.locator("#result")).to_contain_text("0")
        await tab.goto(url)
        await expect(tab.locator("#verdict")).to_have_text("Everything is all right")
        await expect(tab.get_by_role("img", name="1 failed, 2 completed")).to_be_visible()
    assert office.posts == ["New order 1", "10 EUR", "New order 2", "20 EUR"]
