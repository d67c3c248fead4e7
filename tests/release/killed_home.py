"""Kills this release in mid-work, and keeps what it stored for later releases to finish.

`python -m tests.release.killed_home` writes it for SQLite and for Postgres.
"""

import contextlib
import gzip
import json
import os
import signal
import sqlite3
import subprocess
import tempfile
import time
from pathlib import Path

from sqlalchemy import create_engine, text

from benchmarks.harness.stdio import runwright
from runwright import __version__
from runwright.testing import Answer, ModelServer
from tests.support.postgres import own_postgres, postgres_programs
from tests.support.server import RUNWRIGHT, environment

KILLED = Path(__file__).with_name("killed")
FACTORY = "tests.release.killed_home:clients"
POST = "await call_tool('slack', 'slack_post_message', {{'channel': '#a', 'text': {!r}}})"
GRAPH = [{"id": "a", "task": "quick part"}, {"id": "b", "task": "slow part"}]
SUITE = [
    {"id": name, "task": f"eval {name}", "check": "assert answer"} for name in ("quick", "slow")
]


class Slack:
    def call(self, slug, payload):
        with open(os.environ["POSTS_FILE"], "a") as posts:
            print(payload.get("text") or payload["markdown_text"], file=posts)
        return {"successful": True, "data": {"ok": True}, "error": None}


def clients(user):
    return {"slack": Slack()}


def topic(request):
    """Which piece of work a request is for."""
    text = request.text
    if "Split this task" in text:
        return "swarm split"
    if "Merge the texts" in text:
        return "swarm merge" if "a swarm" in text else "collective merge"
    if "a collective" in text:
        return f"collective {request.model}"
    if "a planner task" in text:
        return f"planner step {1 + sum(each['role'] == 'tool' for each in request.messages)}"
    names = ("slow part", "quick part", "eval quick", "eval slow", "a checked run")
    return next(name for name in (*names, "a queued run", "a queued task") if name in text)


def model(request):
    return {
        "swarm split": json.dumps({"subtasks": GRAPH}),
        "planner step 1": Answer.call("run_code", code=POST.format("first")),
        "planner step 2": Answer.call(
            "run_code", code=f"{POST.format('second')}\nimport time\ntime.sleep(600)"
        ),
        "planner step 3": Answer.call(
            "run_code", code=f"{POST.format('second')}\n{POST.format('third')}"
        ),
        "planner step 4": Answer.call("finish", summary="Posted."),
        "a queued task": Answer.call("finish", summary="Done."),
    }.get(topic(request), f"Answer to {topic(request)}")


def stuck_model(request):
    stuck = topic(request) in ("collective cora/medium", "slow part", "eval slow")
    return Answer.hang() if stuck else model(request)


def work_and_die(folder, database_url):
    home, posts, suite = folder / "home", folder / "posts", folder / "suite.jsonl"
    suite.write_text("\n".join(map(json.dumps, SUITE)))
    # The check holds its run up during this one minute only, so that a test doesn't wait for it.
    check = f"import time\nif abs(time.time() - {int(time.time())}) < 60: time.sleep(600)"
    members = ["acme/large", "bolt/large", "cora/medium"]
    with ModelServer(stuck_model) as models:
        settings = {"fake_client_factory": FACTORY, "database_url": database_url}
        settings |= {"max_parallel_runs": 4, "tool_search": "keyword"}
        env = environment(home, {**models.env, "POSTS_FILE": str(posts)}, **settings)
        with (
            runwright(home=home, env=env) as server,
            subprocess.Popen([*RUNWRIGHT, "eval", suite], env=env) as evaluation,
        ):

            def create(task, **options):
                return server.call("smartspawn_run_create", task=task, **options)["run_id"]

            def finished_nodes():
                runs = server.call("smartspawn_run_list")["runs"]
                states = [server.call("smartspawn_run_status", run_id=r["run_id"]) for r in runs]
                return sum(state["progress"]["done_nodes"] for state in states)

            create("a collective", mode="collective", models=members)
            create("a swarm", mode="swarm")
            create("a checked run", check=check)
            server.call("agent_run", task="a planner task")
            while finished_nodes() < 6 or "second" not in posts.read_text():
                time.sleep(0.5)
            create("a queued run")
            server.call("agent_run", task="a queued task")
            time.sleep(3)
            os.kill(server.pid, signal.SIGKILL)
            evaluation.kill()
    return home


def forget_this_machine(url):
    engine = create_engine(url)
    with engine.begin() as connection:
        connection.execute(text("UPDATE processes SET machine = 'elsewhere'"))
    engine.dispose()


def write(destination, fill):
    """Stores the databases that `fill(folder, database_url)` leaves, on SQLite and Postgres."""
    destination.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as folder:
        home = fill(Path(folder), None)
        forget_this_machine(f"sqlite:///{home}/runwright.db")
        for database in home.glob("*.db"):
            with contextlib.closing(sqlite3.connect(database)) as connection:
                connection.execute("VACUUM INTO ?", [f"{database}.copy"])
            packed = gzip.compress(Path(f"{database}.copy").read_bytes(), mtime=0)
            (destination / f"{database.name}.gz").write_bytes(packed)
    with tempfile.TemporaryDirectory() as folder, own_postgres() as postgres:
        fill(Path(folder), postgres.url)
        forget_this_machine(postgres.url.replace("postgresql", "postgresql+psycopg"))
        command = [postgres_programs() / "pg_dump", "--inserts", "--no-owner", postgres.url]
        lines = subprocess.check_output(command).splitlines(keepends=True)
        sql = b"".join(line for line in lines if not line.startswith((b"\\", b"SET ", b"--")))
        (destination / "postgres.sql.gz").write_bytes(gzip.compress(sql, mtime=0))


if __name__ == "__main__":
    write(KILLED / __version__, work_and_die)
