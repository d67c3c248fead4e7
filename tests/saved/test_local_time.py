"""A firing's code has its schedule's time zone, and the machine's zone is found or asked for."""

import json
import os
import shutil
import subprocess
import sys
import zoneinfo
from datetime import UTC, datetime
from importlib.resources import files

import pytest
from sqlalchemy import update

from runwright.notebooks.model import NewCell
from runwright.sandbox.broker import Broker
from runwright.store.tables.saved import schedules
from tests.saved.support import YEARLY, data, run, save

pytestmark = pytest.mark.anyio

# The hour on the local clock at midnight UTC on 1 January 1971, in the code and in a program.
HOURS = (
    "[__import__('datetime').datetime.fromtimestamp(31536000).hour, int(__import__('subprocess')"
    ".check_output([__import__('sys').executable, '-c', "
    "'import time; print(time.localtime(31536000).tm_hour)']))]"
)
TOKYO, LOS_ANGELES = [9, 9], [16, 16]
ZONE_FILES = files("tzdata.zoneinfo")


async def fired(app, name, zone):
    made = await app.schedules.create("ada", name, YEARLY, timezone=zone)
    ended = await app.runs.wait_or_cancel(
        "ada", await app.schedules.run_now("ada", made.schedule_id)
    )
    assert ended.status == "completed", ended.error
    return ended.data["result"]


async def test_a_firing_and_its_inner_tools_have_the_schedules_zone(make_app, monkeypatch):
    monkeypatch.setenv("TZ", "America/Los_Angeles")
    app = make_app(tool_search="keyword")
    await save(app, "module", f"def main():\n    return {HOURS}")
    sources = {"a.py": HOURS, "a.js": "console.log(new Date(31536000e3).getHours())"}
    for (filename, source), language in zip(sources.items(), ["python", "javascript"], strict=True):
        cells = [NewCell(type="code", filename=filename, content=source)]
        notebook = await app.notebooks.create("ada", "Hours", language, cells=cells)
        await save(app, language, await app.saved.notebook_as_file("ada", notebook.id))
    outer = f"""
        from sandbox_py.servers import saved

        async def main():
            inner = [await saved.module(), await saved.python(), await saved.javascript()]
            return [{HOURS}, *(each["data"] for each in inner)]
        """
    await save(app, "outer", outer)

    assert await fired(app, "outer", "Asia/Tokyo") == [TOKYO, TOKYO, TOKYO, 9]
    assert await fired(app, "javascript", "Asia/Kolkata") == 5
    assert await fired(app, "module", "UTC") == [0, 0]
    assert (await run(app, "module")).data["result"] == LOS_ANGELES
    assert await data(app, "module") == LOS_ANGELES
    for _ in range(3):
        plan = await app.sandbox.run_plan(f"return {HOURS}", broker=Broker("ada"))
        assert plan.result == LOS_ANGELES


async def test_a_zone_that_the_system_lacks_is_still_local_time(app):
    await save(app, "module", f"import os\ndef main():\n    return [{HOURS}, os.environ['TZDIR']]")
    zoneinfo.reset_tzpath([])
    try:
        hours, folder = await fired(app, "module", "Asia/Tokyo")
    finally:
        zoneinfo.reset_tzpath()
    assert hours == TOKYO and os.path.samefile(folder, ZONE_FILES)


async def test_a_stored_expression_that_is_now_refused_keeps_its_times(app):
    await save(app, "idle", "def main(): pass")
    made = await app.schedules.create("ada", "idle", YEARLY, timezone="UTC")
    await app.db.write(lambda db: db.execute(update(schedules).values(cron="*/90 3 * * MON/2")))
    await app.schedules.pause("ada", made.schedule_id)
    due = (await app.schedules.resume("ada", made.schedule_id)).next_run
    assert (due.hour, due.minute) == (3, 0) and due.isoweekday() in (1, 3, 5, 7)
    assert 0 < (due - datetime.now(UTC)).total_seconds() <= 2 * 24 * 3600


ZONES_BY_VARIABLE = """
import json, os, sys, time, tzlocal.unix
from runwright import InvalidInput
from runwright.saved.schedules.zones import zone_name

found = []
for variable in json.loads(sys.argv[1]):
    os.environ.pop("TZ", None)
    os.environ.update({} if variable is None else {"TZ": variable})
    time.tzset()
    tzlocal.unix._cache_tz_name = None
    try:
        found.append(zone_name(None))
    except InvalidInput as error:
        found.append("asks" if "Give the schedule a timezone" in str(error) else str(error))
print(json.dumps(found))
"""


def machine_zones(variables, launcher=()):
    command = [*launcher, sys.executable, "-c", ZONES_BY_VARIABLE, json.dumps(list(variables))]
    return json.loads(subprocess.check_output(command))


def test_each_form_of_tz_gives_that_zone_or_a_request(tmp_path):
    (link := tmp_path / "link").symlink_to(ZONE_FILES / "Asia/Tokyo")
    copy = shutil.copy(link, tmp_path / "copy")
    names = ["Asia/Tokyo", ":Asia/Tokyo", "posix/Asia/Tokyo", "asia/tokyo", "Tokyo Standard Time"]
    expected = dict.fromkeys([*names, str(link), f":{link}", str(link.resolve())], "Asia/Tokyo")
    unnamed = ["JST-9", "CET-1CEST,M3.5.0,M10.5.0/3", "GMT0BST,M3.5.0/1,M10.5.0", "<+03>-3"]
    unnamed += ["UTC+12", "UTC-08", "GMT+9", "Asia/Tokio", "/no/such/file", str(copy), "../x"]
    expected |= dict.fromkeys(unnamed, "asks") | {"EST5EDT": "EST5EDT", "UTC": "UTC"}
    assert dict(zip(expected, machine_zones(expected), strict=True)) == expected


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap, for an /etc of its own")
@pytest.mark.parametrize(
    ("localtime", "timezone", "expected"),
    [
        ("link", None, "Asia/Tokyo"),
        ("link", "Etc/UTC", "Asia/Tokyo"),
        ("copy", "Asia/Tokyo", "Asia/Tokyo"),
        ("copy", "Etc/UTC", "asks"),
        ("copy", None, "asks"),
        ("mounted over UTC", "Etc/UTC", "asks"),
        (None, None, "UTC"),
    ],
)
def test_each_form_of_localtime_gives_that_zone_or_a_request(
    tmp_path, localtime, timezone, expected
):
    (etc := tmp_path / "etc").mkdir()
    launcher = ["bwrap", "--dev-bind", "/", "/", "--bind", etc, "/etc"]
    if localtime == "link":
        (etc / "localtime").symlink_to(ZONE_FILES / "Asia/Tokyo")
    elif localtime == "copy":
        shutil.copy(ZONE_FILES / "Asia/Tokyo", etc / "localtime")
    elif localtime:  # This is what Docker makes of `-v /etc/localtime:/etc/localtime`.
        (etc / "localtime").symlink_to(utc := "/usr/share/zoneinfo/Etc/UTC")
        launcher += ["--ro-bind", ZONE_FILES / "Asia/Tokyo", utc]
    if timezone:
        (etc / "timezone").write_text(timezone)
    assert machine_zones([None], launcher) == [expected]
