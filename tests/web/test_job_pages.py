"""A job's pages tell the truth about its schedules, and lose nothing. The tests share a server."""

import re
from dataclasses import dataclass

import httpx2
import pytest
from playwright.async_api import expect

from runwright.app import App
from runwright.errors import Conflict
from runwright.saved.records import NewTool
from runwright.settings import load_settings
from tests.approvals.support import POST_SCHEMA, answer, waiting
from tests.saved.support import YEARLY
from tests.support.server import eventually, serve_http
from tests.tools.support import puppet, write_config
from tests.web.support import admit, assert_usable, in_both_browsers

pytestmark = [pytest.mark.anyio, in_both_browsers]

POST = """
from sandbox_py.servers import shop
async def main(channel: str = "#all", text: str = "hi"):
    await shop.post(channel, text)
"""
RENAMED = POST.replace("channel", "room")
LOOK_UP = """
from sandbox_py import state
from sandbox_py.servers import shop
async def main():
    return state.get("known") or (await shop.fail())["data"]["order"]
"""
GATED = """
from sandbox_py import state
def main(channel: str = "#all"):
    return state["ready"]
"""


@dataclass
class Job:
    """The tool `job` of a user that only this test has."""

    app: App
    url: str
    user: str

    async def save(self, code, **options):
        await self.app.saved.save(self.user, NewTool("job", code), **options)

    async def schedule(self, cron=YEARLY, **arguments):
        return await self.app.schedules.create(self.user, "job", cron, arguments, "UTC")

    async def schedules(self):
        return await self.app.schedules.all(self.user)

    async def endings(self):
        return [each.status for each in await self.app.saved.history(self.user, "job")][::-1]

    async def ends_as(self, *endings):
        async def is_so():
            return await self.endings() == [*endings]

        await eventually(is_so)


@pytest.fixture(scope="module")
async def served(tmp_path_factory):
    home, folder = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("in")
    fail = {"name": "fail", "annotations": {"readOnlyHint": True}}
    write_config(home, shop=puppet(tools=[{"name": "post", "inputSchema": POST_SCHEMA}, fail]))
    async with App(load_settings(home=home, mount=[str(folder)], serve_runs=False)) as app:
        with serve_http(home, "--mount", folder, max_schedule_failures=2) as server:
            yield app, server, folder


@pytest.fixture
async def job(served, tab, request):
    app, server, _ = served
    user = re.sub(r"\W", "", request.node.name)[-40:]
    tab.on("dialog", lambda dialog: dialog.accept())
    await admit(tab, server, user)
    return Job(app, server.url, user)


def press(place, name):
    return place.get_by_role("button", name=name, exact=True).click()


def keep_on_page(button):
    """Moves a form out of the part that is refreshed, as in a tab that has not caught up yet."""
    return button.evaluate("({ form }) => form.closest('main').append(form)")


def follow(place, name):
    return place.get_by_role("link", name=name, exact=True).click()


async def test_a_version_that_renames_an_argument(tab, job):
    await job.save(POST)
    long = "first line\n" + "word " * 200 + "<b>the end</b>"
    await job.schedule(channel="#a", text=long)
    await tab.goto(f"{job.url}/saved/job")
    card = tab.locator(".schedule")
    await expect(card).to_contain_text("<b>the end</b>")
    await follow(tab, "Add a schedule")
    await tab.get_by_label("Cron").fill("0 9 * * MON")
    await expect(tab.locator("#times")).to_contain_text("At 09:00 on Monday")
    await tab.get_by_label("channel").fill("#b")

    await job.save(RENAMED, force=True)
    await press(tab, "Add the schedule")
    await expect(tab.get_by_role("alert")).to_contain_text("Version 2 was saved meanwhile")
    assert len(await job.schedules()) == 1
    await tab.reload()
    await expect(tab.get_by_label("Cron")).to_have_value("0 9 * * MON")

    await tab.goto(job.url)
    await expect(tab.locator("#tool-job .state")).to_have_text("can't run")
    await follow(tab, "Edit the schedule")
    await expect(card).to_contain_text("Its arguments don't fit the latest version")
    await assert_usable(tab)
    await tab.get_by_label("channel").fill("")
    await tab.get_by_label("room").fill("#c")
    await tab.get_by_label("Cron").fill("30 8 1 1 *")
    await press(tab, "Save the schedule")
    await expect(card.locator(".heading .state")).to_have_text("scheduled")
    (edited,) = await job.schedules()
    assert (edited.cron, edited.arguments) == ("30 8 1 1 *", {"room": "#c", "text": long})

    await follow(tab, "Versions")
    await expect(tab.locator("#change")).to_contain_text("+    await shop.post(room, text)")
    await tab.get_by_role("link", name="Version 1").click()
    await expect(tab.locator("#going-back")).to_contain_text("don't fit")
    await assert_usable(tab)
    await press(tab, "Go back to version 1, and break that")
    await expect(tab.locator("#versions li").first).to_contain_text("Version 3 live")
    assert "channel" in (await job.app.saved.get(job.user, "job")).signature


async def test_a_firing_that_waits(tab, job, served):
    await job.save(POST)
    schedule = await job.schedule()
    await tab.goto(f"{job.url}/saved/job")
    card = tab.locator(".schedule")
    await press(card, "Dry run")
    await expect(tab.locator(".would-send")).to_contain_text("#all")
    await keep_on_page(card.get_by_role("button", name="Fire now"))
    await job.app.schedules.run_now(job.user, schedule.schedule_id)
    await expect(card.locator(".heading .state")).to_have_text("waits for you")
    await press(tab.locator("main > form"), "Fire now")
    await expect(tab.locator("#problem")).to_contain_text("press Cancel the firing")

    await tab.reload()
    await expect(card.get_by_role("link", name="Answer")).to_be_visible()
    await assert_usable(tab)
    await press(card, "Cancel the firing")
    await expect(tab.locator("#status")).to_have_text("canceled")
    await tab.goto(f"{job.url}/saved/job")
    await expect(card.locator(".heading .state")).to_have_text("scheduled")
    assert not [line for line in served[1].logs() if "never retrieved" in str(line)]


async def test_a_failure_is_told_at_once_and_goes_with_a_success(tab, job):
    await job.save(LOOK_UP)
    schedule = await job.schedule("0 0 29 2 *")
    await job.app.schedules.run_now(job.user, schedule.schedule_id)
    await tab.goto(job.url)
    await expect(tab.locator(".incident")).to_contain_text("no such order")
    await press(tab, "Try again")
    await expect(tab.locator("#story")).to_contain_text("no such order")
    await follow(tab, "job")
    state = tab.locator(".schedule .heading .state")
    await expect(state).to_have_text("needs resuming")

    await follow(tab, "State")
    await tab.get_by_text("Change the state").click()
    await tab.get_by_label("The new state").fill('{"known": 7}')
    await job.app.saved.set_state(job.user, "job", {"other": 1})
    await press(tab, "Replace the state")
    await expect(tab.get_by_role("alert")).to_contain_text("The state has changed")
    await tab.goto(f"{job.url}/saved/job/state?page=1")
    await expect(tab.get_by_role("alert")).to_contain_text("has changed since you typed this")
    await expect(tab.get_by_label("The new state")).to_have_value('{"known": 7}')
    await assert_usable(tab)
    await press(tab, "Discard changes")
    await expect(tab.get_by_label("The new state")).to_have_value(re.compile("other"))
    await tab.get_by_label("The new state").fill('{"known": 1234567890123456.10}')
    await press(tab, "Replace the state")
    await expect(tab.get_by_role("alert")).to_contain_text("known")
    await tab.get_by_label("The new state").fill('{"known": 7}')
    await press(tab, "Replace the state")
    await expect(tab.locator("#state pre")).to_contain_text('"known": 7')

    await follow(tab, "Overview")
    await press(tab, "Fire now")
    await expect(tab.locator("#result")).to_contain_text("7")
    await follow(tab, "job")
    await expect(tab.locator(".schedule")).to_contain_text("Its last firing succeeded")
    await expect(tab.locator(".schedule")).not_to_contain_text("no such order")
    await tab.goto(job.url)
    await press(tab, "Resume")
    await expect(state).to_have_text("scheduled")
    await tab.goto(job.url)
    await expect(tab.locator("#verdict")).to_have_text("Everything is all right")


async def test_a_webhook_a_watch_and_a_long_history(tab, job, served):
    code = "from sandbox_py import job\ndef main(tag: str): return {}"
    await job.save(code.format("getattr(job.event, 'paths', None) or job.event.json()['n']"))
    await tab.goto(f"{job.url}/saved/job/schedules?kind=webhook")
    await tab.get_by_label("Sender").select_option("token")
    await tab.get_by_label("tag", exact=True).fill("hooked")
    await press(tab, "Add the schedule")
    url, secret = [await tab.locator(x).text_content() for x in ("#hook-url", "#hook-secret")]
    async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {secret}"}) as sender:
        for body in [{"wrong": "<i>field</i>"}, *({"n": n} for n in range(100, 126))]:
            (await sender.post(url, json=body)).raise_for_status()
    await expect(tab.locator("#event-27 .state")).to_have_text("done")
    await follow(tab, "Hide")
    await expect(tab.get_by_role("link", name="Show the secret")).to_be_visible()
    assert secret not in await tab.content()
    await follow(tab.locator("#events"), "Older")
    await follow(tab.locator("#event-1"), "What came")
    await expect(tab.locator("#event-1")).to_contain_text("<i>field</i>")
    await assert_usable(tab)
    await press(tab, "Give it up")
    await expect(tab.locator(".schedule .heading .state")).to_have_text("scheduled")

    await tab.goto(f"{job.url}/saved/job/schedules?kind=watch")
    await tab.get_by_label("Folder or pattern").fill(f"{served[2]}/{job.user}*")
    await tab.get_by_label("tag", exact=True).fill("watched")
    await press(tab, "Add the schedule")
    await expect(tab.locator(".schedule")).to_have_count(2)
    (served[2] / f"{job.user}.csv").write_text("a")
    await follow(tab, "History")
    rows = tab.locator("#history li")
    await expect(rows.first).to_contain_text(
        re.compile("For new files .When a file.*watched", re.S)
    )
    await expect(rows.nth(1)).to_contain_text(re.compile("By webhook .On each.*hooked", re.S))
    await follow(tab, "Older")
    await expect(rows.locator("strong")).to_have_text(["101", "100", "KeyError: 'n'"])
    await tab.get_by_label("State").select_option("failed")
    await press(tab, "Filter")
    await expect(rows.locator("strong")).to_have_text(["KeyError: 'n'"])
    await assert_usable(tab)


async def test_an_edit_outlasts_a_newer_version(tab, job):
    await job.save("def main(): return 'first'")
    await tab.goto(f"{job.url}/saved/job/code")
    code, tried = tab.get_by_role("textbox", name="Code"), tab.locator("#tried")
    await code.fill("def main(: return 'mine'")
    await press(tab, "Review and save")
    await expect(tried.get_by_role("alert")).to_contain_text(re.compile("line 1", re.I))
    await code.fill("def main(): return 'min'")
    await press(tab, "Review and save")
    await expect(tried).to_contain_text("Save as version 2")
    await code.fill(mine := "def main(): return 'mine'")
    await expect(tried).not_to_contain_text("Save as version 2")

    await press(tab, "Review and save")
    await expect(tried).to_contain_text("Save as version 2")
    await job.save("def main(): return 'theirs'")
    await press(tab, "Save as version 2")
    await expect(tried.get_by_role("alert")).to_contain_text("saved as version 2 meanwhile")
    await tab.reload()
    await expect(code).to_have_value(mine)
    await expect(tab.locator("#unsaved")).to_contain_text("version 2 has come since")
    await press(tab, "Review and save")
    await expect(tried).to_contain_text("-def main(): return 'theirs'")
    await press(tab, "Save as version 3")
    await expect(tab.get_by_role("button", name="Run version 3")).to_be_visible()
    await follow(tab, "Code")
    await expect(code).to_have_value(re.compile("'mine'"))
    await expect(tab.locator("#unsaved")).to_be_hidden()


async def test_no_process_can_fire(tab, job, served, tmp_path):
    await job.save(POST)
    (tmp_path / "other.json").write_text((job.app.settings.home / "mcp.json").read_text())
    elsewhere = load_settings(home=job.app.settings.home, mcp_config=tmp_path / "other.json")
    async with App(elsewhere) as other:
        schedule = await other.schedules.create(job.user, "job", YEARLY, {}, "UTC")
    await tab.goto(job.url)
    await expect(tab.locator(".incident")).to_contain_text("It won't fire")
    await expect(tab.locator("#tool-job .state")).to_have_text("won't fire")
    await follow(tab, "Edit the schedule")
    await press(tab, "Save the schedule")  # An edit alone gives it no rights.
    await expect(tab.locator("#history")).to_be_visible()
    await expect(tab.locator(".schedule .state")).to_have_text("won't fire")

    await job.app.schedules.run_now(job.user, schedule.schedule_id)
    await eventually(lambda: job.app.incidents.open(job.user))
    await tab.goto(job.url)
    await expect(tab.locator(".incident")).to_contain_text("has no process that can run it")
    await follow(tab, "Edit the schedule")
    await tab.get_by_label("Give it this page's rights").check()
    await press(tab, "Save the schedule")
    await expect(tab.locator(".schedule .heading .state")).to_have_text("waits for you")


async def test_an_old_page_repeats_and_undoes_nothing(tab, job):
    await job.save(GATED)
    schedule = await job.schedule(channel="#a")
    failed = await job.app.schedules.run_now(job.user, schedule.schedule_id)
    await tab.goto(f"{job.url}/runs/{failed}")
    await keep_on_page(tab.get_by_role("button", name="Try again"))
    await job.save(GATED.replace('state["ready"]', "1"))
    await job.ends_as("failed", "completed")
    await press(tab.locator("main > form"), "Try again")
    await expect(tab.locator("#problem")).to_contain_text("that run is completed")
    assert await job.endings() == ["failed", "completed"]

    await tab.goto(f"{job.url}/schedules/{schedule.schedule_id}")
    await tab.get_by_label("Budget").fill("0.1")
    theirs = {"cron": "0 3 1 1 *", "arguments": {"channel": "#b"}}
    await job.app.schedules.edit(job.user, schedule.schedule_id, **theirs, keep_rights=True)
    await press(tab, "Save the schedule")
    await expect(tab.get_by_role("alert")).to_contain_text("changed since this form was drawn")
    await tab.reload()
    await press(tab, "Save the schedule")
    await expect(tab.locator("#history")).to_be_visible()
    (edited,) = await job.schedules()
    assert edited.model_dump(include={*theirs, "max_usd"}) == theirs | {"max_usd": 0.1}


async def test_an_event_is_shown_as_it_came_and_is_done_twice_only_if_asked(tab, job):
    await job.save(
        "from sandbox_py import job, state\ndef main(): job.event.json() == 1 or state['ready']"
    )
    hook = await job.app.schedules.create(job.user, "job", timezone="UTC", webhook="token")
    bodies = ['{"sum": 1234567890123456.10}', "1", "0"]
    async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {hook.secret}"}) as sender:
        for body in bodies:
            await sender.post(f"{job.url}/hooks/{hook.schedule_id}", content=body)
    await job.ends_as("failed", "completed", "failed")
    await tab.goto(f"{job.url}/schedules/{hook.schedule_id}")
    await expect(tab.locator("#event-3 .state")).to_have_text("failed")
    await tab.get_by_label("Budget").fill("0.1")
    for number, body in enumerate(bodies, 1):
        await follow(tab.locator(f"#event-{number}"), "What came")
        await expect(tab.locator(f"#event-{number} dd").first).to_have_text(body)
    await expect(tab.get_by_label("Budget")).to_have_value("0.1")
    await press(tab, "Dry run")
    await expect(tab.locator("#tried")).to_contain_text("only the first of 2 open events")

    await job.app.saved.set_state(job.user, "job", {"ready": 1})
    first, last = tab.locator("#event-1"), tab.locator("#event-3")
    await press(first, "Handle it again")
    await expect(first.locator(".state")).to_have_text("done")
    await keep_on_page(last.get_by_role("button", name="Handle it again"))
    await job.app.triggers.replay(job.user, f"{hook.schedule_id}-3")
    await expect(last.locator(".state")).to_have_text("done")
    await press(tab.locator("main > form"), "Handle it again")
    await expect(tab.locator("#problem")).to_contain_text("handled meanwhile")
    async with tab.expect_event("dialog") as asked:
        await press(last, "Handle it again")
    assert "send its writes anew" in (await asked.value).message
    await job.ends_as("failed", "completed", "failed", *["completed"] * 3)


async def test_a_senders_own_secret_is_awaited_and_not_shown(tab, job):
    await job.save(GATED)
    await tab.goto(f"{job.url}/saved/job/schedules?kind=webhook")
    await tab.get_by_label("Sender").select_option("stripe")
    await press(tab, "Add the schedule")
    await expect(tab.locator(".schedule .state")).to_have_text("refuses deliveries")
    await tab.get_by_label("The sender's own secret").fill(secret := "whsec_chosen-by-the-sender")
    await press(tab, "Store it")
    await expect(tab.locator("#webhook")).to_contain_text("The secret is stored")
    await expect(tab.locator(".schedule .state")).to_have_text("scheduled")
    assert secret not in await tab.content() + await tab.evaluate("JSON.stringify(localStorage)")


async def test_a_job_is_written_on_the_page_and_outlasts_its_deletion(tab, job):
    await job.app.saved.save(job.user, NewTool("taken", "def main(): pass"))
    await tab.goto(f"{job.url}/saved")
    await follow(tab, "New job")
    code, tried = tab.get_by_role("textbox", name="Code"), tab.locator("#tried")
    await code.fill(POST)
    await tab.get_by_label("Name").fill("taken")
    await tab.reload()
    await press(tab, "Review and save")
    await expect(tried).to_contain_text("You have a job named taken already")
    await tab.get_by_label("Name").fill("job")
    await press(tab, "Test")
    await expect(tab.locator(".would-send")).to_contain_text("#all")
    await press(tab, "Review and save")
    await expect(tried).to_contain_text(re.compile("It gains.*shop.post", re.S))
    await assert_usable(tab)
    await press(tab, "Save the job")
    await press(tab, "Run version 1")
    await answer(job.app, *await waiting(job.app, user=job.user), user=job.user, always=True)
    await expect(tab.locator("#status")).to_have_text("completed")

    await tab.goto(f"{job.url}/saved/job/rights")
    await press(tab, "Revoke")
    await expect(tab.locator("#rules")).to_contain_text("It has no rules")
    assert not await job.app.approvals.rules(job.user)

    await follow(tab, "Code")
    await code.fill(mine := "def main(): return 'mine'")
    await job.app.saved.delete(job.user, "job")
    await press(tab, "Review and save")
    await follow(tried, "Save this code as a new job")
    await expect(tab.get_by_label("Name")).to_have_value("job")
    await expect(code).to_have_value(mine)
    await press(tab, "Review and save")
    await press(tab, "Save the job")
    await expect(tab.locator("#history")).to_be_visible()
    assert mine in (await job.app.saved.get(job.user, "job")).code
    with pytest.raises(Conflict, match="meanwhile"):  # Another first save was quicker.
        await job.save("def main(): pass", replaces=0)
