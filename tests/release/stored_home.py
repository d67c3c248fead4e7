"""Writes this release's home for later releases to open: `python -m tests.release.stored_home`."""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import httpx2

from runwright import Runwright, __version__
from runwright.testing import Answer, ModelServer
from tests.release.killed_home import FACTORY, forget_this_machine
from tests.support.server import PATIENCE_SECONDS, run_cli, serve_http

HOMES = Path(__file__).with_name("homes")
CASE = {"id": "capital", "task": "The capital of France?", "check": "assert answer == 'Paris'"}
CONFIRMING = {"fake_client_factory": FACTORY, "tool_search": "keyword"}
ANNOUNCE = """\
from sandbox_py import state
from sandbox_py.servers import slack

async def main(text: str) -> int:
    "Post a numbered message."
    state["posts"] += 1
    await slack.slack_post_message(channel="#a", text=f"{state['posts']}: {text}")
    return state["posts"]
"""
ORDERS = """\
from sandbox_py import each, job
from sandbox_py.servers import slack

async def announce(name):
    await slack.slack_post_message(channel="#a", text=name)
    assert name != "b"

async def main() -> None:
    "Announce each order."
    await each(job.event.json(), announce)
"""
WEBHOOK_SECRET = "the-secret-of-a-stored-home"


def model(request):
    results = [message for message in request.messages if message["role"] == "tool"]
    if "Multiply" not in json.dumps(request.messages):
        return "Paris"
    if results:
        return Answer.call("finish", summary="It is 42.")
    return Answer.call("run_code", code="return 6 * 7", label="product")


def fill(client, scratch):
    notebook = client.notebooks.create("Café 日本")
    notebook.add_markdown("## Notes")
    notebook.run("open('kept.txt', 'w').write('a file')\nprint('é')\n6 * 7", "first.py")
    notebook.run("console.log(6 * 7 as number)", "second.ts")
    notebook.run("1 / 0", "third.py")
    variables = client.notebooks.create("Variables")
    variables.run("rows = alias = [1, 'é']\ndef size(): return len(rows)")
    (suite := scratch / "suite.jsonl").write_text(json.dumps(CASE))
    return {
        "notebook": notebook.id,
        "variables": variables.id,
        "python": sys.implementation.cache_tag,
        "run": client.runs.ask(CASE["task"], "collective").run_id,
        "task": client.planner.do("Multiply 6 by 7").run_id,
        "eval": client.evals.run(suite).run_id,
        "other_notebook": client.as_user("ada").notebooks.create("Ada's").id,
    }


def leave_a_job_waiting(client):
    client.saved.save("announce", ANNOUNCE)
    client.saved.set_state("announce", {"posts": 6})
    schedule = client.schedules.create(
        "announce", "0 9 1 1 *", {"text": "é"}, timezone="Asia/Tokyo"
    )
    run_id = client.schedules.run(schedule.schedule_id)
    assert client.runs.wait(run_id).status == "waiting"
    (approval,) = client.approvals.list()
    return {"schedule": schedule.schedule_id, "firing": run_id, "approval": approval.id}


def deliver(server, schedule_id, delivery, names):
    headers = {"Authorization": f"Bearer {WEBHOOK_SECRET}", "Idempotency-Key": delivery}
    httpx2.post(
        f"{server.url}/hooks/{schedule_id}", json=names, headers=headers, timeout=PATIENCE_SECONDS
    ).raise_for_status()


def leave_an_event_failed(client, home):
    """Its first item is done, and its second has sent a write and then failed."""
    client.saved.save("orders", ORDERS)
    schedule_id = client.schedules.create("orders", webhook="token").schedule_id
    client.schedules.set_secret(schedule_id, WEBHOOK_SECRET)
    with serve_http(home, serve_runs=False) as server:
        deliver(server, schedule_id, "first", ["a", "b"])
    run_id = client.schedules.list()[0].last_run_id
    assert client.runs.wait(run_id).status == "waiting"
    client.approvals.approve(client.approvals.list()[0].id, always=True)
    assert client.runs.wait(run_id).status == "failed"
    return {"webhook": schedule_id}


def write(destination):
    with tempfile.TemporaryDirectory() as folder, ModelServer(model) as models:
        home = Path(folder, "home")
        with Runwright(home=home, user="dev-local", **models.settings) as client:
            ids = fill(client, Path(folder))
        patient = {"approval_hold": 0, "approval_ttl": 3650 * 86_400}
        with Runwright(home=home, user="dev-local", **CONFIRMING, **patient) as client:
            ids |= leave_a_job_waiting(client)
        os.environ["POSTS_FILE"] = str(Path(folder, "posts"))
        with Runwright(home=home, user="ada", **CONFIRMING) as client:
            ids |= leave_an_event_failed(client, home)
        assert run_cli(home, "token", "create", "ada").returncode == 0
        forget_this_machine(f"sqlite:///{home}/runwright.db")
        destination.mkdir(parents=True)
        for database in home.glob("*.db"):
            with closing(sqlite3.connect(database)) as connection:
                # Without its free pages, which hold deleted rows that name this machine.
                connection.execute("VACUUM INTO ?", [str(destination / database.name)])
        variables = home / "notebooks" / ids["variables"] / "variables"
        for kept in (*home.glob("notebooks/*/work"), variables, home / "artifacts"):
            shutil.copytree(kept, destination / kept.relative_to(home))
    (destination / "ids.json").write_text(json.dumps(ids, indent=2) + "\n")


if __name__ == "__main__":
    write(HOMES / __version__)
