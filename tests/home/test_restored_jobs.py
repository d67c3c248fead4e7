"""A restored home is older than the world. It sends nothing until a person has seen it."""

import json

import httpx2
import pytest

from runwright import AsyncRunwright, InvalidInput
from runwright.testing import ModelServer
from runwright.web.application import web_page
from runwright.web.site import Site
from tests.approvals.support import Shop, answer
from tests.saved import support as saved
from tests.saved.support import YEARLY, save
from tests.support.server import eventually, run_cli

pytestmark = pytest.mark.anyio

INBOX = """
    from pathlib import Path
    from sandbox_py import each
    from sandbox_py.servers import shop

    async def announce(name):
        await shop.post("#a", name)

    async def main(folder: str):
        await each(sorted(path.name for path in Path(folder).iterdir()), announce)
"""
GREET = """
    from sandbox_py.servers import shop

    async def main():
        await shop.post("#a", "Good morning")
"""


async def back_up(home, **settings):
    async with AsyncRunwright(home=home, **settings) as client:
        return (await client.backup(home.with_name("backup"))).file


async def restore(file):
    """Always to SQLite, which a backup of Postgres can be restored to as well."""
    async with AsyncRunwright(home=file.with_name("new")) as client:
        return await client.restore(file)


async def asked(app, kind):
    async def probe():
        return [each for each in await app.approvals.pending("ada") if each.kind == kind]

    (approval,) = await eventually(probe)
    return approval


async def test_an_approval_that_was_used_after_the_backup_is_asked_again(
    home, make_app, database_url
):
    shop, first = Shop(home), make_app(database_url=database_url)
    await save(first, "greet", GREET)
    run_id = await first.saved.start("ada", "greet", {})
    call = await asked(first, "call")
    await first.aclose()
    app = make_app(database_url=database_url)
    await answer(app, call)
    file = await back_up(home, database_url=database_url)
    assert shop.posts == []
    assert await app.runs.wait("ada", run_id) == "completed" and shop.posts == ["Good morning"]

    app = make_app(home=(await restore(file)).home)
    await app.runs.wait("ada", run_id, while_in=["queued"])
    repeat = await asked(app, "repeat")
    shown = run_cli(app.settings.home, "approvals", "list", user="ada").stdout
    assert "restored from a backup" in shown and f"approvals skip    {repeat.id}" in shown
    await answer(app, repeat, skip=True)
    assert await app.runs.wait("ada", run_id) == "completed" and shop.posts == ["Good morning"]


async def test_no_rule_resends_the_items_that_were_handled_after_the_backup(
    home, make_app, tmp_path
):
    (inbox := tmp_path / "inbox").mkdir()
    shop, app = Shop(home), make_app(mount=[str(inbox)])
    await save(app, "inbox", INBOX)
    await save(app, "greet", GREET)
    await save(app, "daily", GREET)
    await app.schedules.create("ada", "daily", YEARLY)
    made = await app.schedules.create("ada", "inbox", YEARLY, {"folder": str(inbox)})

    async def fire(*names):
        for name in names:
            (inbox / name).touch()
        run_id = await app.schedules.run_now("ada", made.schedule_id)
        app.runs.offer(run_id)
        return run_id

    run_id = await fire("a")
    await answer(app, await asked(app, "call"), always=True)
    await app.runs.wait("ada", run_id)
    file = await back_up(home)
    await app.runs.wait("ada", await fire("b", "c"))
    assert shop.posts == ["a", "b", "c"]

    restored = await restore(file)
    holds = {each.tool: each.approval_id for each in restored.held}
    assert set(holds) == {"inbox", "daily"}  # Nothing starts `greet` but a new call.
    app = make_app(home=restored.home, mount=[str(inbox)])
    await app.saved.delete("ada", "daily")
    status = run_cli(restored.home, "status", user="ada")
    assert status.returncode == 1 and "held since the home was restored" in status.stdout
    run_id = await fire("d")
    for name in "bcd":
        repeat = await asked(app, "repeat")
        assert (repeat.arguments["text"], shop.posts) == (name, ["a", "b", "c"])
        await answer(app, repeat, skip=name != "d")
    assert await app.runs.wait("ada", run_id) == "completed" and shop.posts == list("abcd")

    hold = await asked(app, "restore")
    with pytest.raises(InvalidInput, match="leave it open"):
        await answer(app, hold, approve=False)
    await answer(app, hold)
    assert await app.runs.wait("ada", await fire("e")) == "completed"
    assert shop.posts == list("abcde") and await app.approvals.pending("ada") == []


async def test_a_stored_event_is_not_handled_again_unasked(home, make_app):
    shop, app = Shop(home), make_app(confirm="off")
    await save(app, "greet", GREET)
    made = await app.schedules.create("ada", "greet", webhook="token")
    await app.schedules.pause("ada", made.schedule_id)
    transport = httpx2.ASGITransport(web_page(Site(app, is_local=True)))
    async with httpx2.AsyncClient(transport=transport) as http:
        key = {"Authorization": f"Bearer {await app.triggers.secret('ada', made.schedule_id)}"}
        assert (await http.post(made.url, headers=key, json={})).is_success

    app = make_app(home=(await restore(await back_up(home))).home, confirm="off")
    await app.schedules.resume("ada", made.schedule_id)
    await app.runs.start("service")
    await answer(app, await asked(app, "repeat"), skip=True)
    await eventually(lambda: app.triggers.events("ada", made.schedule_id, "done", 1))
    assert shop.posts == []


async def test_a_moved_mount_and_open_traffic_are_named(home, make_app, tmp_path):
    (old := tmp_path / "old").mkdir()
    (old / "a").touch()
    code = "import os\ndef main(folder: str): return os.listdir(folder)"
    app = make_app(mount=[str(old)])
    await save(app, "look", code)
    moved = await app.schedules.create("ada", "look", YEARLY, {"folder": str(old)})
    app = make_app(allow_network=True)
    await save(app, "roam", "def main(): ...")
    roaming = await app.schedules.create("ada", "roam", YEARLY)
    file = await back_up(home)
    new = old.rename(tmp_path / "elsewhere")

    restored = run_cli(tmp_path / "new", "restore", file).stdout
    assert f"has {old}, which" in restored and f"schedules edit {moved.schedule_id}" in restored
    app = make_app(home=tmp_path / "new", mount=[str(new)])
    assert (await app.schedules.get("ada", roaming.schedule_id)).state == "paused"

    error = (await saved.fire(app, moved.schedule_id)).error
    assert f"needs --mount {old}" in error and f"schedules edit {moved.schedule_id}" in error
    await save(app, "look", code, uses=[f"mount:{new}"])
    await app.schedules.edit("ada", moved.schedule_id, arguments={"folder": str(new)})
    assert json.loads((await saved.fire(app, moved.schedule_id)).merged_output) == ["a"]


async def test_an_unfinished_planner_task_is_canceled(home, make_app):
    with ModelServer(lambda _request: "Done") as models:
        async with AsyncRunwright(home=home, serve_runs=False, **models.settings) as client:
            task = await client.planner.submit("Mail everyone")
    restored = await restore(await back_up(home))
    result = await make_app(home=restored.home).runs.result("dev-local", task.run_id)
    assert result.status == "canceled" and task.run_id in restored.notes[0]
