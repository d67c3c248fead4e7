"""What users stored with any release opens whole."""

import contextlib
import gzip
import hashlib
import json
import shutil
import sqlite3
import sys
from functools import partial
from pathlib import Path

import anyio
import psycopg
import pytest

from runwright import AsyncRunwright, NotFound, Runwright, __version__
from runwright.testing import ModelServer
from tests.release import killed_home, scheduled_home
from tests.release.stored_home import CONFIRMING, HOMES, ORDERS, deliver
from tests.support.api import Api
from tests.support.server import eventually, run_cli, serve, serve_http

SINCE_0_2 = [path for path in sorted(HOMES.iterdir()) if path.name != "0.1.0"]


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    """The homes name stand-ins in `tests`, which a server finds in its working folder."""
    monkeypatch.chdir(HOMES.parents[2])


def test_this_release_has_left_a_home():
    assert (HOMES / __version__ / "runwright.db").exists()


@pytest.mark.parametrize("stored", sorted(HOMES.iterdir()), ids=lambda path: path.name)
def test_an_earlier_home_opens_whole(stored, home):
    shutil.copytree(stored, home)
    ids = json.loads((stored / "ids.json").read_text())
    with Runwright(home=home) as client:
        notebook = client.notebooks.get(ids["notebook"])
        text, first, second, third = notebook.cells()
        assert "# Café 日本" in notebook.export() and text.content == "## Notes"
        assert (first.output.stdout, first.output.value) == ("é\n", "42")
        assert (second.filename, second.output.stdout) == ("second.ts", "42\n")
        assert "ZeroDivisionError" in third.output.stderr
        assert notebook.run("open('kept.txt').read()").value == "'a file'"
        assert client.as_user("ada").notebooks.get(ids["other_notebook"]).cells() == []
        with pytest.raises(NotFound):
            client.notebooks.get(ids["other_notebook"])

        run = client.runs.result(ids["run"], include_raw=True)
        assert (run.status, run.merged_output) == ("completed", "Paris")
        assert len(run.raw_outputs) >= 3 and run.cost.usd_estimate > 0
        merged = client.runs.artifact(ids["run"])
        assert merged.metadata.sha256 == hashlib.sha256(b"Paris").hexdigest()
        assert Path(merged.metadata.path).read_text() == "Paris"
        assert client.runs.spending(days=None) != []

        task = client.planner.result(ids["task"])
        assert (task.final_summary, task.raw_outputs["sandbox.product"]) == ("It is 42.", 42)
        assert "6 * 7" in client.notebooks.get(task.notebook_id).export()
        report = client.evals.report(ids["eval"])
        assert (report.total, report.passed) == (1, 1)
    assert "ada" in run_cli(home, "token", "list").stdout


@pytest.mark.parametrize("stored", SINCE_0_2, ids=lambda path: path.name)
def test_kept_variables_come_back_on_the_same_python(stored, home):
    shutil.copytree(stored, home)
    ids = json.loads((stored / "ids.json").read_text())
    with Runwright(home=home) as client:
        result = client.notebooks.get(ids["variables"]).run("alias.append(3); rows, size()")
    if ids["python"] == sys.implementation.cache_tag:
        assert result.value == "([1, 'é', 3], 3)"
    else:
        assert sorted(result.lost) == ["alias", "rows", "size"]


@pytest.mark.parametrize("stored", SINCE_0_2, ids=lambda path: path.name)
def test_a_firing_that_waited_for_approval_goes_on(stored, home, tmp_path, monkeypatch):
    shutil.copytree(stored, home)
    ids = json.loads((stored / "ids.json").read_text())
    monkeypatch.setenv("POSTS_FILE", str(posts := tmp_path / "posts"))
    with Runwright(home=home, **CONFIRMING) as client:
        assert "Post a numbered message." in client.saved.get("announce").code
        (schedule,) = client.schedules.list()
        assert schedule.schedule_id == ids["schedule"]
        assert (schedule.cron, schedule.timezone) == ("0 9 1 1 *", "Asia/Tokyo")

        (approval,) = client.approvals.list()
        assert (approval.id, approval.arguments["text"]) == (ids["approval"], "7: é")
        client.approvals.approve(approval.id)
        assert client.runs.wait(ids["firing"], timeout=120).status == "completed"
        assert client.saved.state("announce") == {"posts": 7}
    assert posts.read_text() == "7: é\n"


@pytest.mark.parametrize("stored", SINCE_0_2[1:], ids=lambda path: path.name)
def test_a_failed_event_is_mended_and_repeats_nothing(stored, home, tmp_path, monkeypatch):
    shutil.copytree(stored, home)
    webhook = json.loads((stored / "ids.json").read_text())["webhook"]
    monkeypatch.setenv("POSTS_FILE", str(posts := tmp_path / "posts"))
    mended = ORDERS.replace('assert name != "b"', "")
    with Runwright(home=home, user="ada", **CONFIRMING) as client:
        assert any("AssertionError" in each.cause for each in client.incidents())
        assert [each.success for each in client.saved.test("orders", mended, against=5).runs] == [
            True
        ]
        client.saved.save("orders", mended, keep_rules=True)
        with serve_http(home, **CONFIRMING) as server:
            deliver(server, webhook, "first", ["a", "b"])
            deliver(server, webhook, "second", ["a", "c"])
            events = partial(client.schedules.events, webhook)
            anyio.run(eventually, lambda: [each.state for each in events()] == ["done", "done"])
    assert posts.read_text() == "c\n"


def restore(stored, home, database_url):
    home.mkdir()
    if database_url:
        with psycopg.connect(database_url) as connection:
            connection.execute(gzip.decompress((stored / "postgres.sql.gz").read_bytes()))
    else:
        for packed in stored.glob("*.db.gz"):
            (home / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))


@pytest.mark.anyio
@pytest.mark.parametrize("stored", sorted(killed_home.KILLED.iterdir()), ids=lambda path: path.name)
async def test_work_that_was_in_flight_finishes_and_repeats_nothing(
    stored, home, tmp_path, database_url
):
    restore(stored, home, database_url)
    posts = tmp_path / "posts"
    settings = {"fake_client_factory": killed_home.FACTORY, "tool_search": "keyword"}
    with ModelServer(killed_home.model) as models:
        env = {**models.env, "POSTS_FILE": str(posts)}
        async with serve(
            home, env=env, database_url=database_url, process_timeout=2, cell_timeout=3, **settings
        ) as session:
            answers = {}
            for run in (await session.call("smartspawn_run_list"))["runs"]:
                wanted = {"run_id": run["run_id"], "wait_seconds": 80}
                while "approvals" in (
                    result := await session.call("smartspawn_run_result", **wanted)
                ):
                    ids = [each["id"] for each in result["approvals"]]
                    run_cli(home, "approvals", "approve", *ids, database_url=database_url)
                assert result["status"] == "completed", result
                answers[run["task"]] = result["merged_output"] + result["summary"]

    assert len(answers) == 7
    assert "2 of 2 passed" in answers["Eval of suite.jsonl: single"]
    assert "Answer to a checked run" in answers["a checked run"]
    assert "passed the check" in answers["a checked run"]
    assert sorted(map(killed_home.topic, models.requests)) == [
        "a queued run",
        "a queued task",
        "collective cora/medium",
        "collective merge",
        "eval slow",
        "planner step 3",
        "planner step 4",
        "slow part",
        "swarm merge",
    ]
    assert posts.read_text() == "third\n"
    assert not (home / "runwright.steps.db").exists()


@pytest.mark.anyio
@pytest.mark.parametrize("confirm", [None, "off"], ids=["default", "off"])
async def test_live_schedules_go_on_from_their_state_unasked(
    home, tmp_path, database_url, confirm, monkeypatch
):
    restore(scheduled_home.SCHEDULED / "0.2.0", home, database_url)
    monkeypatch.setenv("POSTS_FILE", str(posts := tmp_path / "posts"))
    settings = scheduled_home.SETTINGS | {"database_url": database_url}
    posts.touch()

    def posted(name):
        return [int(line.split()[1]) for line in posts.read_text().splitlines() if name in line]

    with Api() as api:
        async with AsyncRunwright(home=home, **settings, serve_runs=False) as person:
            state = await person.saved.state("unasked")
            await person.saved.set_state("unasked", state | {"url": f"{api.url}/digest"})
            async with serve(home, **settings, confirm=confirm) as agent:
                await eventually(lambda: posted("unasked")[1:] and posted("ruled")[1:])
                assert posted("unasked")[:2] == posted("ruled")[:2] == [8, 9] and api.writes
                assert await person.approvals.list() == []

                listed = run_cli(home, "approvals", "rules", **settings).stdout
                assert "any request to 127.0.0.1, in saved tool unasked@1, when schedule" in listed
                if confirm is None:  # The rules are the schedule's. Another caller is asked.
                    code = "from sandbox_py.servers import saved\nawait saved.unasked()"
                    ran = await agent.call("code_run", code=code)
                    assert ran["state"] == "waiting"
                    await agent.call("code_result", executionId=ran["executionId"], stop=True)

                rules = [each for each in await person.approvals.rules() if each.schedule_id]
                await person.approvals.revoke(*(r.id for r in rules if r.server == "slack"))
                (asked,) = await person.approvals.wait(60)
                assert (asked.name, asked.within) == ("slack.slack_post_message", "unasked@1")
                await person.schedules.delete(rules[0].schedule_id)
                assert [each.within for each in await person.approvals.rules()] == ["ruled@1"]


@pytest.mark.anyio
async def test_a_schedules_rules_give_way_to_a_stricter_setting(home):
    restore(scheduled_home.SCHEDULED / "0.2.0", home, None)
    async with AsyncRunwright(home=home, **scheduled_home.SETTINGS, serve_runs=False) as person:
        await person.saved.delete("ruled")
        async with serve(home, **scheduled_home.SETTINGS, confirm="all"):
            assert [each.within for each in await person.approvals.wait(60)] == ["unasked@1"]


@pytest.mark.anyio
async def test_schedules_that_had_failed_are_incidents(home, database_url):
    restore(scheduled_home.SCHEDULED / "0.2.0", home, database_url)
    connect = psycopg.connect if database_url else sqlite3.connect
    with contextlib.closing(connect(database_url or home / "runwright.db")) as db:
        # This is what 0.2.0 stores at a second failure, and at the third, which pauses.
        db.execute("UPDATE schedules SET failures = 2")
        paused = "next_run = NULL, failures = 3, problem = 'Paused after 3 failed firings.'"
        db.execute(f"UPDATE schedules SET {paused} WHERE tool = 'ruled'")
        db.commit()
    async with AsyncRunwright(home=home, database_url=database_url, serve_runs=False) as person:
        found = {(each.tool, each.kind): each for each in await person.incidents()}
        assert {("unasked", "failing"), ("ruled", "paused")} <= found.keys()
        assert (await person.schedules.resume(found["ruled", "paused"].schedule_id)).next_run
        assert "paused" not in [each.kind for each in await person.incidents()]
