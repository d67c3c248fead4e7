"""A job that can't go on is an incident, and an incident ends when nothing is left to do."""

import asyncio
import contextlib
import itertools
import logging
import socket
import sqlite3
import subprocess

import pytest

from runwright import AsyncRunwright
from runwright.alerts import service
from runwright.saved.schedules.webhooks import HookRequest
from runwright.store import database
from tests.alerts.support import CHECK, fire, kinds, passes
from tests.approvals.support import answer, waiting
from tests.approvals.test_runs import suspended
from tests.saved.support import YEARLY, save, settled
from tests.support.ports import free_port
from tests.support.postgres import own_postgres, postgres_programs
from tests.support.server import RUNWRIGHT, environment, eventually

pytestmark = pytest.mark.anyio

POST = "from sandbox_py.servers import shop\nasync def main(): await shop.post('#a', 'hi')"


async def deliver(app, hook, body=b"{}"):
    request = HookRequest({"authorization": f"Bearer {hook.secret}"}, {}, body)
    await app.triggers.receive(await app.triggers.verify(hook.schedule_id, request))


@contextlib.contextmanager
def running_service(home, **settings):
    with (log := home / "log").open("w") as output:
        command, env = [*RUNWRIGHT, "service", "run"], environment(home, user="ada", **settings)
        with subprocess.Popen(command, env=env, stderr=output) as process:
            try:
                yield log
            finally:
                process.terminate()


async def test_a_folder_that_no_process_may_read_is_told(make_app, tmp_path, receiver, clock):
    (inbox := tmp_path / "in").mkdir()
    maker = make_app(mount=[str(inbox)])
    await save(maker, "check", CHECK)
    made = await maker.schedules.create("ada", "check", watch=str(inbox))
    app = make_app(user="ada", notify=receiver.apprise("chat"))
    await app.runs.start("service")
    (told,) = await passes(clock, lambda: receiver.taken["chat"], seconds=21)
    assert f"Nothing watches {inbox}" in told["message"] and await kinds(app) == ["unserved"]

    await maker.runs.start()
    assert await kinds(app) == []
    await app.schedules.edit("ada", made.schedule_id)  # Now the schedule itself lacks the folder.
    assert await kinds(app) == ["unserved"]
    await app.schedules.pause("ada", made.schedule_id)
    assert await kinds(app) == []


async def test_a_webhook_needs_a_port_and_a_secret(make_app, home, tmp_path):
    app = make_app()
    await save(app, "check", CHECK)
    hook = await app.schedules.create("ada", "check", webhook="token")
    taken = socket.create_server(("127.0.0.1", free_port()))
    with taken, running_service(home, port=taken.getsockname()[1]) as log:
        await eventually(lambda: "Can't listen" in log.read_text())
        (deaf,) = await app.incidents.open("ada")
        assert deaf.kind == "unserved" and "deliveries are lost" in deaf.cause
        taken.close()
        await eventually(lambda: "Serving the page" in log.read_text())
        assert await kinds(app) == []
        assert (await app.schedules.create("ada", "check", YEARLY)).notice is None
    assert "Incident" not in log.read_text()

    async with AsyncRunwright(home=home) as old, AsyncRunwright(home=tmp_path / "new") as new:
        await new.restore((await old.backup(tmp_path / "backup")).file)
    (refusing,) = await make_app(home=tmp_path / "new").incidents.open("ada")
    assert refusing.kind == "no_secret" and f"secret {hook.schedule_id} --set" in refusing.fix


async def test_a_firing_that_waits_hides_no_missed_tick(make_app, shop, clock, caplog):
    app = make_app(approval_hold=0)
    await save(app, "post", POST)
    made = await app.schedules.create("ada", "post", "@daily")
    firing = await app.schedules.run_now("ada", made.schedule_id)
    await app.runs.wait("ada", firing, while_in=["queued", "running"])
    (asked,) = await suspended(app, firing)
    await app.aclose()
    clock.set(asked.expires_at)
    app = make_app()
    assert await kinds(app) == ["missed"]

    await app.runs.cancel("ada", firing)
    caplog.set_level(logging.INFO, "runwright")
    app.alerts.start(is_serving=True)  # A process that has just started gets time to catch up.
    await app.runs.start("service")
    await eventually(lambda: "post waits for approval" in caplog.text)
    assert "overdue" not in caplog.text


async def test_an_incident_ends_with_the_last_thing_that_failed(make_app, shop, receiver, clock):
    app = make_app(allow_host=[receiver.host])
    code = f"""
        from sandbox_py import each, fetch, job
        from sandbox_py.servers import shop
        async def main():
            if job.event and job.event.body == b"bad":
                return await each([1], lambda n: n / 0)
            await fetch("{receiver.url("api")}")
            await shop.post("#a", "hi")
    """
    await save(app, "post", code)
    await app.runs.start("service")
    await app.presence.announce_webhooks()
    hook = await app.schedules.create("ada", "post", webhook="token")
    timed = await app.schedules.create("ada", "post", YEARLY)

    async def cancel(app, asked):
        await app.runs.cancel("ada", asked.run_id)

    async def deny(app, asked):
        await answer(app, asked, approve=False)

    for made, firings, give_up in [(hook, 2, cancel), (hook, 4, deny), (timed, 2, deny)]:
        receiver.status["api"] = 503
        await (fire(app, made) if made.cron else deliver(app, made))
        failing = await settled(app, made, firings - 1)
        assert await kinds(app) == ["failing"]
        receiver.status.clear()
        clock.set(failing.retry_at)
        await give_up(app, *await waiting(app))
        assert (await settled(app, made, firings)).failures == 0 and await kinds(app) == []

    await deliver(app, hook, b"bad")
    problem = (await settled(app, hook, 5)).problem
    assert "1 item failed. 1: ZeroDivisionError: division by zero. Mend" in problem


async def test_a_success_by_hand_leaves_a_paused_job_an_incident(make_app, receiver):
    app = make_app(user="ada", max_schedule_failures=1, notify=receiver.apprise("chat"))
    await save(app, "check", CHECK)
    made = await app.schedules.create("ada", "check", YEARLY)
    for state in ({"broken": True}, {}):
        await app.saved.set_state("ada", "check", state)
        await fire(app, made)
        await receiver.gets(1)
    (incident,) = await app.incidents.open("ada")
    assert incident.kind == "paused" and "succeeded, but it is still paused" in incident.cause
    await app.schedules.pause("ada", made.schedule_id)
    await eventually(lambda: "The incident of check is closed" in receiver.titles())
    assert "check works again" not in receiver.titles()


@pytest.mark.skipif(not postgres_programs(), reason="needs Postgres's programs")
async def test_an_event_that_the_databases_outage_cuts_short_is_tried_again(
    make_app, shop, tmp_path, clock, monkeypatch, caplog
):
    monkeypatch.setattr(database, "OUTAGE_SECONDS", 0.1)
    (signs := tmp_path / "signs").mkdir()
    code = f"""
        import asyncio, pathlib
        from sandbox_py import job
        from sandbox_py.servers import shop

        async def meet(ours, theirs):
            pathlib.Path("{signs}", ours).touch()
            while not pathlib.Path("{signs}", theirs).exists():
                await asyncio.sleep(0.02)

        async def main():
            await shop.post("#a", job.event.body.decode() + "a")
            await meet("halfway", "down")
            try:
                await shop.post("#a", job.event.body.decode() + "b")
            finally:
                await meet("tried", "up")
    """
    with own_postgres() as postgres:
        app = make_app(database_url=postgres.url, mount=[f"{signs}:rw"])
        await save(app, "post", code)
        hook = await app.schedules.create("ada", "post", webhook="token")
        await app.runs.start("service")
        await deliver(app, hook, b"1")
        await answer(app, *await waiting(app), always=True)
        await deliver(app, hook, b"2")
        await eventually((signs / "halfway").exists)
        postgres.crash()
        (signs / "down").touch()
        await eventually((signs / "tried").exists)
        assert await kinds(app) == ["storage"]
        await asyncio.to_thread(postgres.start)
        (signs / "up").touch()
        failing = await settled(app, hook, 1)
        assert "The database at" in failing.problem and "--allow-host" not in failing.problem
        clock.set(failing.retry_at)
        assert (await settled(app, hook, 3)).problem is None
        await app.aclose()
    assert shop.posts == ["1a", "1b", "2a", "2b"]
    repeats = [each for each in caplog.messages if each.startswith("Can't look for schedules")]
    assert all(one != other for one, other in itertools.pairwise(repeats))


async def test_a_service_that_starts_with_no_database_tells_and_waits(home, receiver, clock):
    home.mkdir()
    settings = {"database_url": f"sqlite:///{home}/drive/a.db", "notify": receiver.apprise("chat")}
    with running_service(home, port=0, **settings) as log:
        (told,) = await passes(clock, lambda: receiver.taken["chat"], seconds=21)
        assert "unable to open" in told["message"]
        (home / "drive").mkdir()
        await eventually(lambda: "Serving the page" in log.read_text())
    assert receiver.titles()[1:] == ["runwright can store its work again"]


async def test_a_database_that_hangs_is_told(make_app, home, receiver, clock, monkeypatch):
    monkeypatch.setattr(service, "ANSWER_SECONDS", 0.1)
    app = make_app(user="ada", notify=receiver.apprise("chat"))
    await app.presence.announce()
    with contextlib.closing(sqlite3.connect(home / "runwright.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        app.alerts.start(is_serving=True)
        (told,) = await passes(clock, lambda: receiver.taken["chat"], seconds=21)
    assert "The database doesn't answer" in told["message"]


async def test_a_running_process_outlasts_a_bad_file_of_secrets(make_app, home, receiver, caplog):
    async with AsyncRunwright(home=home) as client:
        await client.secrets.set("RUNWRIGHT_NOTIFY", receiver.apprise("chat"))
    app = make_app(user="ada")
    await save(app, "check", CHECK)
    await app.saved.set_state("ada", "check", {"broken": True})
    hook = await app.schedules.create("ada", "check", webhook="token")
    await app.runs.start("service")
    (home / "secrets.json").write_text('{\n"KEY": "tok-1234",\n}')
    await deliver(app, hook)
    assert (await receiver.gets(1))["title"] == "check fails"
    assert "keeps its old secrets" in caplog.text and "line 3" in caplog.text
    assert "tok-1234" not in caplog.text


async def test_an_incident_with_no_firing_is_told_beside_a_failed_call_of_no_run(
    make_app, shop, tmp_path, receiver
):
    (inbox := tmp_path / "in").mkdir()
    app = make_app(user="ada", mount=[str(tmp_path)], notify=receiver.apprise("chat"))
    assert not (await app.tools.for_user("ada").call("shop", "gone", {}))["successful"]
    await app.tools.for_user("ada").gate.journal.latest(1, None)
    await save(app, "check", CHECK)
    await app.schedules.create("ada", "check", watch=str(inbox))
    inbox.rmdir()
    await app.runs.start("service")
    assert "The watched folder can't be read" in (await receiver.gets(1))["message"]


async def test_a_firing_behind_a_run_that_no_process_can_serve_is_an_incident(
    make_app, shop, tmp_path
):
    (workdir := tmp_path / "work").mkdir()
    other = make_app(workdir=workdir, approval_hold=0)
    await save(other, "post", "from sandbox_py import state\n" + POST)
    ahead = await other.saved.start("ada", "post", {})
    await other.runs.wait("ada", ahead, while_in=["queued", "running"])
    (asked,) = await suspended(other, ahead)
    await other.aclose()
    app = make_app()
    made = await app.schedules.create("ada", "post", YEARLY)
    await app.runs.start("service")
    await answer(app, asked)
    firing = await app.schedules.run_now("ada", made.schedule_id)
    (incident,) = await eventually(lambda: app.incidents.open("ada"))
    assert (incident.kind, incident.run_id) == ("unserved", firing)
    assert "--workdir" in incident.cause and f"runs cancel {ahead}" in incident.fix
    await app.runs.cancel("ada", ahead)
    await waiting(app)
    assert await kinds(app) == ["approval"]
