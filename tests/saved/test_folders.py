"""A watched folder reports each whole file once, also one that came while nothing ran."""

import os
import sys

import pytest

from runwright import InvalidInput
from runwright.saved.schedules import watcher
from tests.approvals.support import answer, waiting
from tests.saved.support import save, settled
from tests.support.server import eventually

pytestmark = pytest.mark.anyio

READ = """
from sandbox_py import job

def main():
    return {ascii(path.name)[1:-1]: path.read_text() for path in job.event.paths}
"""


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    monkeypatch.setattr(watcher, "QUIET_SECONDS", 0.2)
    (folder := tmp_path / "data" / "in [1]").mkdir(parents=True)
    return folder


def put(folder, name, text):
    (folder / "x.part").write_text(text)
    (folder / "x.part").replace(folder / name)


async def reported(app, made, firings):
    last_run = (await settled(app, made, firings)).last_run_id
    return (await app.runs.result("ada", last_run)).data["result"]


async def test_whole_files_are_reported_once(make_app, inbox, tmp_path, database_url):
    settings = {"mount": [str(inbox.parent)], "database_url": database_url}
    app = make_app(**settings)
    await save(app, "read", READ)
    (inbox / "old.csv").write_text("old")
    made = await app.schedules.create("ada", "read", watch=str(inbox))
    assert made.watch == f"{inbox.parent}/in [[]1]/*" and "there already (1)" in made.notice

    (tmp_path / "private").write_text("no")
    (inbox / "link.csv").symlink_to(tmp_path / "private")
    (inbox / "done").mkdir()
    os.mkfifo(inbox / "pipe")
    for name in ("a.csv", ".hidden", "~$a.xlsx", "b.csv.part", "done/c.csv"):
        (inbox / name).write_text("1")
    (inbox / "b.csv").touch()
    await app.runs.start("service")
    await (other := make_app(**settings)).runs.start()
    assert await reported(app, made, 1) == {"a.csv": "1"}

    if sys.platform != "linux":
        return
    with (inbox / "slow.csv").open("w") as slow:
        print("first half", file=slow, flush=True)
        (inbox / "b.csv.part").replace(inbox / "b.csv")
        assert await reported(app, made, 2) == {"b.csv": "1"}
        print("second half", file=slow)
    assert await reported(app, made, 3) == {"slow.csv": "first half\nsecond half\n"}

    await other.runs.aclose()
    (inbox / "a.csv").write_text("22")
    assert await reported(app, made, 4) == {"a.csv": "22"}
    (inbox / os.fsdecode(b"caf\xe9\n.csv")).write_text("odd")
    assert await reported(app, made, 5) == {r"caf\udce9\n.csv": "odd"}
    assert {each.started_by for each in await app.saved.history("ada", "read")} == {"watch"}


async def test_a_folder_that_goes_away_is_a_problem_until_it_is_back(make_app, inbox, monkeypatch):
    monkeypatch.setattr(watcher, "RESCAN_SECONDS", 0.2)
    app = make_app(mount=[str(inbox.parent)])
    await save(app, "read", READ)
    (inbox / "old.csv").write_text("old")
    made = await app.schedules.create("ada", "read", watch=f"{inbox}/**/*.csv")
    away = inbox.rename(inbox.with_name("away"))
    await app.runs.start("service")
    (incident,) = await eventually(lambda: app.incidents.open("ada"))
    assert "can't be read" in incident.cause

    (away / "2031").mkdir()
    for name in ("2031/NEW.CSV", "notes.txt"):
        (away / name).write_text("new")
    away.rename(inbox)
    assert await reported(app, made, 1) == {"NEW.CSV": "new"}
    assert await app.incidents.open("ada") == []


async def test_only_a_folder_that_the_job_may_read_can_be_watched(make_app, inbox, tmp_path, home):
    app = make_app(mount=[str(tmp_path)])
    await save(make_app(mount=[str(inbox.parent)]), "read", READ)
    await save(app, "all", READ)
    (inbox / "out").symlink_to(tmp_path)
    for tool, watch, cause in [
        ("read", tmp_path, "may not read"),
        ("read", inbox / "../../*", "may not read"),
        ("read", inbox / "out", "may not read"),
        ("all", home, "may not read"),
        ("read", inbox / "typo", "no folder"),
        ("read", inbox / "**.csv", "stands alone"),
        ("read", "", "Give a folder"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await app.schedules.create("ada", tool, watch=str(watch))


LOAD = """
from sandbox_py import job
from sandbox_py.servers import shop

async def main():
    for path in job.event.paths:
        for row in path.read_text().split():
            await shop.post("#rows", str(int(row)))
"""


async def test_a_changed_file_stays_with_the_event_that_has_yet_to_handle_it(make_app, inbox, shop):
    app = make_app(mount=[str(inbox.parent)])
    await save(app, "load", LOAD)
    made = await app.schedules.create("ada", "load", watch=str(inbox))
    await app.runs.start("service")

    async def has_events(count):
        return len(await app.triggers.events("ada", made.schedule_id)) >= count

    put(inbox, "a.csv", "1 bad 3")
    assert "failed" in (await settled(app, made, 1)).problem
    put(inbox, "a.csv", "1 2 3")
    assert (await settled(app, made, 2)).problem is None and shop.posts == ["1", "2", "3"]

    await app.schedules.pause("ada", made.schedule_id)
    put(inbox, "b.csv", "4")
    await eventually(lambda: has_events(2))
    put(inbox, "b.csv", "4 5")
    put(inbox, "c.csv", "6")  # It is reported no earlier than the change of b.csv.
    await eventually(lambda: has_events(3))
    await app.schedules.resume("ada", made.schedule_id)
    await settled(app, made, 4)
    assert shop.posts == list("123456") and not await has_events(4)

    put(inbox, "c.csv", "7")
    await settled(app, made, 5)
    assert shop.posts == list("1234567")


async def one_event_of(app, inbox, files):
    """Starts the service with a watch whose first event has all these files."""
    await save(app, "load", LOAD)
    made = await app.schedules.create("ada", "load", watch=str(inbox))
    for name, text in files.items():
        put(inbox, name, text)
    await app.runs.start("service")
    return made


@pytest.mark.parametrize("is_good_gone", [False, True])
async def test_correcting_one_file_of_a_failed_event_repeats_no_row(
    make_app, inbox, shop, is_good_gone
):
    app = make_app(mount=[str(inbox.parent)])
    made = await one_event_of(app, inbox, {"a.csv": "1", "b.csv": "2 bad 4"})
    assert "failed" in (await settled(app, made, 1)).problem
    if is_good_gone:
        (inbox / "a.csv").unlink()
    put(inbox, "b.csv", "2 3")
    if is_good_gone:  # The new row might be that of a.csv in other words.
        (asked,) = await waiting(app)
        assert (asked.kind, asked.arguments["text"]) == ("repeat", "3")
        await answer(app, asked)
    assert (await settled(app, made, 2)).problem is None and shop.posts == ["1", "2", "3"]


async def test_a_file_corrected_during_a_firing_that_fails_repeats_no_row(make_app, inbox, shop):
    app = make_app(mount=[str(inbox.parent)], confirm="writes")
    made = await one_event_of(app, inbox, {"a.csv": "1 bad"})
    (first,) = await waiting(app)
    put(inbox, "a.csv", "1 2")

    async def has_second_event():
        return len(await app.triggers.events("ada", made.schedule_id)) == 2

    await eventually(has_second_event)
    await answer(app, first)
    (second,) = await waiting(app)
    assert second.arguments["text"] == "2"
    await answer(app, second)
    assert (await settled(app, made, 2)).problem is None and shop.posts == ["1", "2"]
    assert not await has_second_event()
