"""Every view reads the same incidents, and each names its cause and its fix."""

import asyncio
import errno
import json
import logging
import tempfile

import httpx2
import pytest

from runwright import AsyncRunwright
from tests.alerts.support import CHECK, fire, kinds, passes
from tests.approvals.support import answer, waiting
from tests.saved.support import YEARLY, save
from tests.support.server import (
    GENERATIONS,
    PATIENCE_SECONDS,
    eventually,
    run_cli,
    serve,
    serve_http,
)
from tests.tools.support import write_config

pytestmark = pytest.mark.anyio


async def command(home, *arguments, **settings):
    return await asyncio.to_thread(run_cli, home, *arguments, user="ada", **settings)


async def test_every_view_shows_a_failing_job_to_its_own_user(make_app, home):
    app = make_app()
    await save(app, "check", CHECK)
    schedule = await app.schedules.create("ada", "check", YEARLY)
    await fire(app, schedule)
    well = await command(home, "status")
    assert well.returncode == 0 and "No service is running" in well.stdout
    assert "stopped" in well.stdout and "runwright service install" in well.stdout
    assert "secrets set RUNWRIGHT_NOTIFY" in well.stdout

    await app.saved.set_state("ada", "check", {"broken": True})
    failed = await fire(app, schedule)
    status = await command(home, "status", "--json")
    (incident,) = json.loads(status.stdout)["incidents"]
    assert (status.returncode, incident["tool"], incident["kind"]) == (1, "check", "failing")
    assert "KeyError: 'title" in incident["cause"] and failed.run_id in incident["fix"]
    (job,) = json.loads(status.stdout)["jobs"]
    assert job["health"] == "failing" and job["last_success"] and job["next_run"]
    doctor = await command(home, "doctor")
    assert doctor.returncode == 1 and "check fails" in doctor.stdout
    async with AsyncRunwright(home=home, user="ada") as client:
        assert [each.cause for each in await client.incidents()] == [incident["cause"]]
        assert (await client.as_user("eve").status()).ok

    async with serve(home, user="ada", serve_runs=False) as session:
        assert session.client.instructions.startswith("Tell the user of these open incidents: che")
        assert "KeyError" not in session.client.instructions
        assert (await session.call("schedule_list"))["incidents"][0]["cause"] == incident["cause"]
    with serve_http(home) as server:
        for generation in GENERATIONS:
            async with server.connect("ada", generation) as session:
                if generation == "legacy":
                    assert "check fails" in session.client.instructions
                else:
                    told = await session.request("server/discover")
                    assert "check fails" in told["instructions"] and told["cacheScope"] == "private"
        async with server.connect("eve") as session:
            assert "incident" not in session.client.instructions
        async with httpx2.AsyncClient(base_url=server.url, timeout=PATIENCE_SECONDS) as http:
            assert 'runwright_incidents{kind="failing"} 1.0' in (await http.get("/metrics")).text
            for user in ("ada", "eve"):
                headers = {"Authorization": f"Bearer {await server.token(user)}"}
                page = await http.get("/", headers=headers | {"Accept": "text/html"})
                assert ("check fails" in page.text) == (user == "ada")
        assert "KeyError" not in server.wait_for_log("Incident: check fails")["message"]


async def test_a_missed_tick_is_seen_with_no_process_and_ends_with_one(
    make_app, clock, database_url
):
    clock.set(clock.now().replace(hour=12))
    app = make_app(database_url=database_url)
    await save(app, "check", CHECK)
    await app.schedules.create("ada", "check", "@daily", timezone="UTC")
    paused = await app.schedules.create("ada", "check", "@daily", timezone="UTC")
    await app.schedules.pause("ada", paused.schedule_id)
    assert await kinds(app) == []
    clock.advance(days=1)
    (missed,) = await app.incidents.open("ada")
    assert (missed.kind, missed.tool) == ("missed", "check")
    assert "no runwright process is running" in missed.cause and "service install" in missed.fix

    await app.runs.start("service")

    async def health():
        status = await app.incidents.status("ada")
        return status.ok and [job.health for job in status.jobs] == ["ok", "paused"] and status

    assert (await eventually(health)).served_by == "service"


async def test_deleting_a_tool_that_a_job_reaches_is_an_incident_at_once(make_app, home):
    app = make_app()
    calling = "from sandbox_py.servers import saved\nasync def main(): await saved.{}()"
    for name in ("leaf", "unused"):
        await save(app, name, "def main(): pass")
    await save(app, "middle", calling.format("leaf"))
    await save(app, "outer", calling.format("middle"), uses=["saved.*"])
    await app.schedules.create("ada", "outer", YEARLY)
    await app.saved.delete("ada", "unused")
    assert await kinds(app) == []

    deleted = await command(home, "tools", "delete", "leaf")
    assert "The job outer will fail. It calls the saved tool leaf" in deleted.stderr
    assert await kinds(app) == ["missing_tool"]
    await save(app, "middle", "def main(): pass")
    assert await kinds(app) == []


async def test_a_refused_key_is_named_even_if_the_code_goes_on(
    make_app, home, receiver, monkeypatch
):
    monkeypatch.setenv("API_KEY", "the-revoked-key")
    app = make_app(secret=f"API_KEY@{receiver.host}")
    code = f"""
        import os
        from sandbox_py import fetch
        async def main():
            headers = {{"Key": os.environ["API_KEY"]}}
            return (await fetch("{receiver.url("api")}", headers=headers)).ok
    """
    await save(app, "rates", code)
    schedule = await app.schedules.create("ada", "rates", YEARLY)
    receiver.status["api"] = 401
    assert (await fire(app, schedule)).status == "completed"
    (incident,) = await app.incidents.open("ada")
    assert incident.kind == "sign_in" and "runwright secrets set API_KEY" in incident.fix
    doctor = await command(home, "doctor", "--json", secret=f"API_KEY@{receiver.host}")
    checks = {each["name"]: each["status"] for each in json.loads(doctor.stdout)["checks"]}
    assert checks[f"secret API_KEY@{receiver.host}"] == "failed"
    receiver.status.clear()
    await fire(app, schedule)
    assert await kinds(app) == []


async def test_a_lapsed_sign_in_names_the_command(make_app, home, receiver):
    write_config(home, crm={"url": receiver.url("mcp")})
    receiver.status["mcp"] = 401
    app = make_app()
    code = "from sandbox_py import call_tool\nasync def main(): await call_tool('crm', 'find')"
    await save(app, "leads", code)
    await fire(app, await app.schedules.create("ada", "leads", YEARLY))
    (incident,) = await app.incidents.open("ada")
    assert (incident.kind, incident.fix[:36]) == ("sign_in", "Sign in again: `runwright login crm`")


async def test_questions_are_incidents_and_a_denial_is_none(make_app, shop):
    app = make_app()
    code = "from sandbox_py import call_tool\nasync def main(): await call_tool('shop', {})"
    await save(app, "post", code.format("'post', dict(channel='#a', text='hi')"))
    firing = asyncio.create_task(fire(app, await app.schedules.create("ada", "post", YEARLY)))
    (asked,) = await waiting(app)
    (incident,) = await app.incidents.open("ada")
    assert (incident.kind, incident.tool) == ("approval", "post") and asked.id in incident.cause
    await answer(app, asked, approve=False)
    await firing
    assert await kinds(app) == []

    await save(app, "crash", code.format("'die'").replace("await", "return await"))
    firing = asyncio.create_task(fire(app, await app.schedules.create("ada", "crash", YEARLY)))
    await answer(app, *await waiting(app))
    assert (await firing).status == "completed" and await kinds(app) == ["outcome"]
    await answer(app, *await waiting(app), skip=True)
    assert await kinds(app) == []


async def test_a_full_disk_is_told_without_the_database(make_app, receiver, clock, caplog):
    def full(*_args, **_options):
        raise OSError(errno.ENOSPC, "No space left on device")

    caplog.set_level(logging.INFO, "runwright")
    apps = [make_app(user="ada", notify=receiver.apprise("chat")) for _ in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        for app in apps:
            await app.presence.announce()
            app.alerts.start(is_serving=True)
        patch.setattr(tempfile, "TemporaryFile", full)
        assert await kinds(app) == ["storage"]
        (told,) = await passes(clock, lambda: receiver.taken["chat"], seconds=21)
        assert "No space left" in told["message"] and "No space left" in caplog.text
    await passes(clock, lambda: receiver.taken["chat"][1:], seconds=21)
    assert receiver.titles() == [
        "runwright can't store its work",
        "runwright can store its work again",
    ]


async def test_status_reports_a_database_that_cannot_be_opened(home):
    home.mkdir()
    (home / "runwright.db").write_bytes(b"no database" * 100)
    status = await command(home, "status", "--json")
    (incident,) = json.loads(status.stdout)["incidents"]
    assert (status.returncode, incident["kind"]) == (1, "storage")
