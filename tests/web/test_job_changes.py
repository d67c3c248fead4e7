"""A change of a job does only what its review showed, and is offered only to those who may."""

import re
import zipfile

import pytest
from playwright.async_api import expect

from runwright.saved.records import NewTool
from tests.approvals.support import answer, waiting
from tests.web.support import in_both_browsers
from tests.web.test_job_pages import GATED, POST, RENAMED, follow, job, press, served  # noqa: F401

pytestmark = [pytest.mark.anyio, in_both_browsers]

CALLER = """
from sandbox_py.servers import saved
async def main():
    assert (await saved.job())["successful"]
"""
CHANGED = "has changed since it was shown"


async def allow(job, channel, version=None):  # noqa: F811
    """Runs the job, and makes a rule for its post to that channel."""
    run_id = await job.app.saved.start(job.user, "job", {"channel": channel}, version=version)
    await answer(job.app, *await waiting(job.app, user=job.user), user=job.user, fixed=["channel"])
    await job.app.runs.wait(job.user, run_id)


async def test_a_save_accepts_only_the_rules_and_breaks_that_were_shown(tab, job):  # noqa: F811
    await job.save(POST)
    await job.schedule(channel="#a")
    await allow(job, "#a")
    await tab.goto(f"{job.url}/saved/job/code")
    await tab.get_by_role("textbox", name="Code").fill(RENAMED)
    tried = tab.locator("#tried")
    for meanwhile in (lambda: allow(job, "#unseen"), lambda: job.schedule(channel="#b"), None):
        await press(tab, "Review and save")
        await tab.get_by_label("Keep its rules").check()
        if meanwhile:
            await meanwhile()
        await press(tab, "Save as version 2, and break that")
        if meanwhile:
            await expect(tried).to_contain_text(CHANGED)
    await expect(tab.get_by_role("button", name="Run version 2")).to_be_visible()
    assert len(await job.app.approvals.rules(job.user)) == 2

    await job.schedule(room="#c")
    await tab.goto(f"{job.url}/saved/job/versions?version=1")
    for meanwhile in (lambda: job.schedule(room="#d"), lambda: allow(job, "#late", version=1)):
        await meanwhile()
        await press(tab, "Go back to version 1, and break that")
        await expect(tab.locator("#problem")).to_contain_text(CHANGED)
        await tab.reload()
    await expect(tab.locator("#going-back")).to_contain_text("#late")
    assert (await job.app.saved.get(job.user, "job")).version == 2

    # The server may have been started anew, with more rights than the form names.
    await tab.goto(f"{job.url}/saved/job/schedules?kind=webhook")
    await tab.locator("[name=rights]").evaluate("field => field.value = '[]'")
    await press(tab, "Add the schedule")
    await expect(tab.get_by_role("alert")).to_contain_text("The server has other rights")


async def test_a_review_tries_the_failing_schedules_of_callers(tab, job):  # noqa: F811
    await job.save(broken := POST.replace("text)", "texts)"))
    await job.app.saved.save(job.user, NewTool("caller", CALLER))
    schedule = await job.app.schedules.create(job.user, "caller", "0 0 29 2 *", {}, "UTC")
    await job.app.schedules.run_now(job.user, schedule.schedule_id)
    await tab.goto(job.url)
    await expect(tab.locator(".incident")).to_contain_text("AssertionError")
    await tab.goto(f"{job.url}/saved/job/code")
    await tab.get_by_role("textbox", name="Code").fill(broken.replace("texts", "'mended'"))
    await press(tab, "Review and save")
    await expect(tab.locator(".firing")).to_contain_text("caller, which may call this job")
    await expect(tab.locator(".would-send li")).to_contain_text(["mended"])
    assert not await job.app.approvals.pending(job.user)


async def test_an_agents_session_is_offered_only_what_it_may_do(tab, job, served):  # noqa: F811
    await job.save(POST)
    await job.save(GATED)
    hook = await job.app.schedules.create(job.user, "job", timezone="UTC", webhook="token")
    failed = await job.app.schedules.run_now(job.user, (await job.schedule()).schedule_id)
    await tab.goto(job.url)
    await expect(tab.get_by_role("button", name="Try again")).to_be_visible()
    token = await served[1].token(job.user, can_approve=False)
    await tab.request.post(f"{job.url}/signin", form={"token": token}, max_redirects=0)

    tabs = ("", "/code", "/versions?version=1", "/state", "/rights", "/schedules")
    paths = [
        "/",
        "/saved/_new",
        f"/schedules/{hook.schedule_id}",
        *(f"/saved/job{x}" for x in tabs),
    ]
    offered = set()
    for path in [*paths, f"/runs/{failed}", "/saved"]:
        await tab.goto(job.url + path)
        await expect(tab.locator("#read-only")).to_have_count(int(path in paths))
        shown = tab.locator("main :is(button, .button, summary, [href*=reveal]):visible")
        offered |= {*await shown.all_inner_texts()}
    reading = {"See why", "Events and settings", "The whole error", "Its waits and restarts"}
    assert offered - reading == {"Run version 2", "Dry run"}


async def test_the_export_is_a_folder_that_can_be_applied(tab, job, tmp_path):  # noqa: F811
    await job.save(GATED)
    await job.schedule(channel="#a")
    await job.app.saved.set_state(job.user, "job", {"ready": 7})
    await tab.goto(f"{job.url}/saved")
    for link, has_state in (("Export all jobs", False), ("with their state", True)):
        address = await tab.get_by_role("link", name=link).get_attribute("href")
        (tmp_path / "jobs.zip").write_bytes(await (await tab.request.get(job.url + address)).body())
        with zipfile.ZipFile(tmp_path / "jobs.zip") as packed:
            assert any("state" in name for name in packed.namelist()) == has_state
            packed.extractall(tmp_path)
    await job.app.saved.delete(job.user, "job")
    plan = await job.app.job_files.plan(
        job.user, tmp_path / "jobs", state=True, prune=False, force=False
    )
    await plan.apply(widen=True)
    assert await job.app.saved.state(job.user, "job") == {"ready": 7}
    assert [each.arguments for each in await job.schedules()] == [{"channel": "#a"}]

    await job.save(f"KEY = 'ghp_{'a1B2' * 9}'" + GATED)
    await follow(tab, "Export all jobs")
    await expect(tab.locator("main")).to_contain_text(re.compile(r"\sjobs/tools/job.py would have"))


async def test_the_page_stands_still_during_a_click(tab, job):  # noqa: F811
    await job.save(POST)
    await job.schedule()
    await tab.goto(f"{job.url}/saved/job")
    # It is all one script, with no timer between its steps, so that no load can reorder them.
    seen = await tab.evaluate(
        """async () => {
            const { rearrange } = await import("/static/live.js");
            const button = document.querySelector(".schedule button"), seen = [];
            const look = () => [button.offsetTop, getComputedStyle(button).pointerEvents];
            seen.push(look());
            button.dispatchEvent(new PointerEvent("pointerdown", { bubbles: true }));
            const moved = rearrange(() => button.closest(".with-side").style.paddingTop = "99px");
            for (let turn = 0; turn < 10; turn++) await null;
            seen.push(look());
            button.dispatchEvent(new PointerEvent("pointerup", { bubbles: true }));
            await moved;
            return [...seen, look()];
        }"""
    )
    top = seen[0][0]
    assert seen == [[top, "auto"], [top, "auto"], [top + 99, "none"]]
    await press(tab, "Pause")
    await expect(tab.locator(".schedule .state")).to_have_text("paused")
