"""What the page says when providers, servers and budgets fail, and how a person goes on."""

import re
import threading

import pytest
from playwright.async_api import expect

from runwright.testing import Answer, ModelServer
from runwright.testing.composio import ComposioStandIn
from tests.support.server import serve_http
from tests.tools.support import puppet, write_config
from tests.web.support import admit, assert_usable, in_both_browsers, start_run

pytestmark = pytest.mark.anyio

MAIL = "await gmail.gmail_send_email(to='bo@example.com', subject='Plums', body='Ripe')"
POST = "await slack.slack_post_message(channel='#fruit', text='Mail sent')"
IMPORTS = "from sandbox_py.servers import gmail, slack\n"


class LateRecords(dict):
    are_out = False

    def get(self, id):
        return super().get(id) if self.are_out else None


@pytest.fixture(scope="module")
def models():
    with ModelServer(strict=True) as server:
        yield server


@pytest.fixture(scope="module")
def composio():
    with ComposioStandIn(strict=True) as stand_in:
        yield stand_in


@pytest.fixture(scope="module")
def server(tmp_path_factory, models, composio):
    home = tmp_path_factory.mktemp("faults") / "home"
    write_config(
        home,
        mute=puppet(mute=True) | {"users": ["hung"]},
        shop=puppet() | {"users": ["shopper"]},
        broken={"command": "no-such-command", "users": ["shopper"]},
    )
    settings = {"retry_delay": 0, "max_parallel_runs": 1, "confirm": "off"}
    with serve_http(home, env=models.env | composio.environment, **settings) as running:
        yield running


@pytest.fixture
def script(models):
    """Sets how the model answers, for one test."""
    before = models.script
    yield lambda answer: setattr(models, "script", answer)
    models.script = before


async def test_a_rate_limit_is_outlasted_or_explained(tab, server, models, script):
    await admit(tab, server, "ada")
    models.queue(Answer.error(429, "Slow down", retry_after=0.1))
    await start_run(tab, server, "Ask twice", "single")
    await expect(tab.locator("#status")).to_have_text("completed")
    script(lambda _: Answer.error(429, "Slow down", retry_after=0.01))
    await start_run(tab, server, "Ask in vain", "cascade")
    await expect(tab.get_by_role("alert")).to_contain_text(re.compile("^Try 2 failed.*429"))
    await expect(tab.locator("#live")).not_to_contain_text("tier-")
    await expect(tab.locator("#billed")).to_contain_text("$0.00 of")


async def test_a_run_with_no_credit_has_nothing_done_and_is_run_again(tab, server, models, script):
    script(lambda _: Answer.error(402, "Insufficient credits"))
    async with server.connect("bob") as agent:
        options = {"mode": "collective", "collectiveCount": 2, "role": {"persona": "a pirate"}}
        made = await agent.call("smartspawn_run_create", task="Sum up\nthe loot", **options)
    await admit(tab, server, "bob")
    await tab.goto(f"{server.url}/runs/{made['run_id']}")
    await expect(tab.get_by_role("alert")).to_contain_text("credit")
    await expect(tab.locator("#progress")).to_have_text("0 of 3 done, 2 failed, 1 skipped")
    assert (await tab.locator("#progress rect").last.bounding_box())["width"] == 0
    script(lambda _: "Aye")
    models.requests.clear()
    await tab.get_by_role("link", name="Run again").click()
    await expect(tab.get_by_role("textbox", name="Task")).to_have_value("Sum up\nthe loot")
    await tab.get_by_label("Tokens in a reply").fill("777")
    await tab.get_by_role("button", name="Start the run").click()
    await expect(tab.locator("#progress")).to_have_text("3 of 3 done")
    await expect(tab.locator("#status")).to_have_text("completed")
    assert "a pirate" in models.requests[0].text and models.requests[0].max_tokens == 777
    await tab.get_by_role("link", name="Runs").click()
    await tab.get_by_role("searchbox").fill("LOOT sum")
    await tab.keyboard.press("Enter")
    await tab.wait_for_url("**/runs?q=*")
    await expect(tab.locator(".rows .state")).to_have_text(["completed", "failed"])


@pytest.mark.slow
async def test_a_run_behind_a_hanging_one_says_why_it_waits(tab, server, script):
    await admit(tab, server, "cy")
    script(lambda request: Answer.hang() if "Hang" in request.text else "Here")
    await start_run(tab, server, "Hang", "single")
    await expect(tab.locator("#status")).to_have_text("running")
    hanging = tab.url
    await start_run(tab, server, "Wait", "single")
    await expect(tab.locator("#waiting")).to_contain_text("free slot")
    other = await tab.context.new_page()
    await other.goto(hanging)
    await other.get_by_role("button", name="Cancel the run").click()
    await expect(tab.locator("#answer")).to_contain_text("Here")


async def test_a_cancelled_call_shows_its_bill_and_not_its_worst_case(tab, server, models, script):
    await admit(tab, server, "di")
    models.requests.clear()
    script(lambda _: Answer("The start", rest=" and the rest", gate=threading.Event()))
    await start_run(tab, server, "Think", "collective")
    await expect(tab.locator(".members .prose")).to_have_text(["The start"] * 3)
    await expect(tab.locator("#billed")).to_contain_text(
        re.compile(r"^\$0.00 of.*unconfirmed", re.S)
    )
    # The provider's records come only after the page has shown the run's end.
    models.records = late = LateRecords()
    await tab.get_by_role("button", name="Cancel the run").click()
    await expect(tab.locator("#progress")).to_have_text("0 of 4 done, 3 canceled, 1 skipped")
    await expect(tab.locator("#billed")).to_contain_text("unconfirmed")
    late.are_out = True
    await expect(tab.locator("#billed")).not_to_contain_text("unconfirmed")
    shown = re.search(r"\$[\d.]+", await tab.locator("#billed").inner_text())[0]
    assert float(shown[1:]) == pytest.approx(models.bill, rel=0.01) and models.bill > 0
    await tab.goto(server.url)
    await expect(tab.locator(".rows a")).to_contain_text(f"collective · {shown} ·")
    await expect(tab.get_by_text("today (UTC)")).to_contain_text(f"{shown} today")


@pytest.mark.slow
async def test_the_planner_asks_mails_posts_and_goes_on_past_a_limit(tab, server, models, composio):
    await admit(tab, server, "eve")
    for provider in ("gmail", "slack"):
        composio.connect("eve", provider)
    models.queue(Answer.call("ask_user", question="Who gets the **mail**?"))
    await start_run(tab, server, "Tell them about the plums", "agent", {"Steps, at most": "4"})
    await expect(tab.locator("#status")).to_have_text("asked a question")
    await expect(tab.locator("#continue strong")).to_have_text("mail")
    await expect(tab.get_by_text("of at most 4")).to_be_visible()
    await assert_usable(tab)
    asked = tab.url

    models.queue(Answer.call("run_code", code=IMPORTS + MAIL), Answer.call("run_code", code="1"))
    await tab.get_by_label("Your answer").fill("bo@example.com")
    await tab.get_by_label("Code runs, at most").fill("1")
    await tab.get_by_role("button", name="Answer", exact=True).dblclick()
    await expect(tab.get_by_role("alert")).to_contain_text("limit of code runs, which is 1")
    assert "bo@example.com" in models.requests[-1].text

    models.queue(
        Answer.call("run_code", code=IMPORTS + POST), Answer.call("finish", summary="Told")
    )
    await tab.get_by_role("button", name="Continue").click()
    await expect(tab.locator("#answer .prose")).to_have_text("Told")
    await expect(tab.locator(".call summary")).to_contain_text("ok")
    assert (len(composio.sent), [post["text"] for post in composio.posts]) == (1, ["Mail sent"])

    ended = tab.url
    await tab.get_by_role("link", name="Open its notebook").click()
    tab.once("dialog", lambda dialog: dialog.accept())
    await tab.get_by_text("More", exact=True).click()
    await tab.get_by_role("button", name="Delete notebook").click()
    await tab.wait_for_url("**/notebooks")
    await tab.get_by_role("link", name="Tools").click()
    await expect(tab.locator("#calls .state")).to_have_text(["ok", "ok"])
    await tab.get_by_role("row", name="slack").get_by_role("link", name="Its run").click()
    await tab.wait_for_url(ended)
    await expect(tab.get_by_role("link", name="Open its notebook")).to_have_count(0)
    await tab.goto(asked)
    await expect(tab.get_by_role("link", name="It was answered")).to_be_visible()
    again = "fetch(`${location}/continue`, { method: 'POST' }).then(r => r.status)"
    assert await tab.evaluate(again) == 409


async def test_a_cancelled_task_shows_the_mail_that_was_on_its_way(tab, server, models, composio):
    await admit(tab, server, "flo")
    composio.connect("flo", "gmail")
    answered = threading.Event()
    composio.after_execute = lambda _: answered.wait()
    try:
        models.queue(Answer.call("run_code", code=f"from sandbox_py.servers import gmail\n{MAIL}"))
        await start_run(tab, server, "Send it", "agent")
        await expect(tab.locator(".call summary")).to_contain_text("running")
        await tab.get_by_role("link", name="Tools").click()
        await expect(tab.locator("#calls .state")).to_have_text("no answer yet")
        await expect(tab.locator("#server-slack")).to_contain_text("signed out")
        await tab.get_by_role("link", name="Its run").click()
        await tab.get_by_role("button", name="Cancel the run").click()
        await expect(tab.locator(".call summary")).to_contain_text("unknown")
        await tab.get_by_role("link", name="Open its notebook").click()
        await expect(tab.locator("#cells")).to_contain_text("These calls had gone out")
        await tab.get_by_role("link", name="Tools").click()
        await expect(tab.locator("#calls")).to_contain_text("No answer came, so it may have run")
    finally:
        answered.set()


async def test_a_server_that_hangs_leaves_the_page_usable(tab, server):
    await admit(tab, server, "hung")
    await tab.goto(f"{server.url}/tools?q=anything")
    await expect(tab.locator("#server-mute")).to_contain_text("starting")


async def test_a_server_shows_its_last_check_and_why_it_failed(tab, server):
    await admit(tab, server, "shopper")
    async with server.connect("shopper") as agent:
        await agent.call("code_run", code="from sandbox_py.servers import shop\nawait shop.fail()")
    await tab.goto(f"{server.url}/tools")
    await expect(tab.locator("#server-shop")).to_contain_text("checked just now")
    await expect(tab.get_by_role("row", name="shop.fail")).to_contain_text("no such order")
    await tab.locator("#servers a", has_text="broken").click()
    await expect(tab.get_by_role("alert")).to_contain_text("no-such-command")
    await expect(tab.get_by_text("No tool matches")).to_have_count(0)


@in_both_browsers
async def test_a_question_waits_and_its_task_is_run_again_afresh(tab, server, models, browser_name):
    await admit(tab, server, f"asked-{browser_name}")

    async def listed(query):
        await tab.goto(f"{server.url}/runs?{query}")
        return tab.locator(".rows a")

    models.queue(Answer.call("ask_user", question="Which orchard?"))
    await start_run(tab, server, "Count the medlars", "agent")
    await expect(tab.locator("#status")).to_have_text("asked a question")
    await tab.goto(server.url)
    await expect(tab.locator("main")).to_contain_text("Which orchard?")
    await expect(await listed("status=failed")).to_have_count(0)
    await (await listed("status=waiting&q=medlars")).click()
    models.queue(Answer.call("ask_user", question="Ripe ones too?"))
    await tab.get_by_label("Your answer").fill("The northern")
    await tab.get_by_role("button", name="Answer", exact=True).click()
    await expect(tab.locator("#continue")).to_contain_text("Ripe ones too?")
    await expect(tab.get_by_role("heading", level=1)).to_have_text("Count the medlars")
    await tab.get_by_role("button", name="Leave it unanswered").click()
    await expect(tab.locator("#status")).to_have_text("left unanswered")
    await expect(await listed("status=waiting")).to_have_count(0)
    rows = await listed("q=medlars")
    await expect(rows.locator(".state")).to_have_text(["left unanswered", "answered"])
    await expect(rows.first).to_contain_text("Count the medlars")

    await rows.first.click()
    await tab.get_by_role("link", name="Run again").click()
    task = tab.get_by_role("textbox", name="Task")
    await expect(task).to_have_value("Count the medlars\n\nThe northern")
    models.queue(Answer.call("search_tools", query="rain"), "I got no further.")
    await task.fill("Measure the rain")
    await tab.get_by_label("Steps, at most").fill("2")
    await tab.get_by_role("button", name="Start the run").click()
    await expect(tab.locator("#status")).to_have_text("stopped at a limit")
    await expect(tab.locator("#live")).not_to_contain_text("canceled")
    assert "rain" in models.requests[-1].text and "medlars" not in models.requests[-1].text


@in_both_browsers
async def test_a_long_rate_limit_is_named_and_not_taken_for_a_timeout(tab, server, script):
    await admit(tab, server, "hal")
    script(lambda _: Answer.error(429, "Slow down", retry_after=450))
    await start_run(tab, server, "Decide", "single")
    await expect(tab.get_by_role("alert")).to_contain_text("rate limit")
    text = await tab.locator("#live").text_content()
    assert text.count("rate limit") == 1 and "timed out" not in text


@pytest.mark.slow
@in_both_browsers
async def test_a_provider_that_hangs_is_explained_once(tab, home, models, script):
    script(lambda _: Answer.hang())
    with serve_http(home, env=models.env, retry_delay=0, node_timeout_seconds=6) as impatient:
        await admit(tab, impatient, "ida")
        await start_run(tab, impatient, "Hang", "single")
        await expect(tab.get_by_role("alert")).to_contain_text("6 s")
        text = await tab.locator("#live").text_content()
        script(lambda _: Answer.error(429, "Slow down", retry_after=45))
        await start_run(tab, impatient, "Decide", "single")
        await expect(tab.get_by_role("alert")).to_contain_text("rate limit")
    assert "silent for 2 s. Trying" in text
    assert text.count("Try again later") == 1 and "reasoning_effort" not in text
