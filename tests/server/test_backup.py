"""Runs the very commands that the deployment page gives."""

import re
import subprocess
from pathlib import Path

import pytest
from sqlalchemy import create_engine, make_url, text

from runwright.testing import ModelServer
from tests.support.server import environment, serve

pytestmark = pytest.mark.anyio

PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"
COMMANDS = dict(re.findall(r"^((?:Back up|Restore) .*):\n\n```sh\n([^`]*)", PAGE.read_text(), re.M))


def run_command(title, home, database_url, backup):
    (command,) = [command for each, command in COMMANDS.items() if each.startswith(title)]
    variables = environment(home, {"BACKUP": str(backup)}, database_url=database_url)
    subprocess.run(["sh", "-ec", command], env=variables, check=True)


def empty_postgres(url):
    engine = create_engine(make_url(url).set(drivername="postgresql+psycopg"))
    with engine.begin() as connection:
        connection.execute(text("DROP SCHEMA IF EXISTS public, dbos CASCADE; CREATE SCHEMA public"))
    engine.dispose()


@pytest.fixture
def models():
    with ModelServer(lambda _request: "An answer") as server:
        yield server


async def test_a_backup_of_a_live_server_restores(home, database_url, models, tmp_path):
    kind = "Postgres" if database_url else "SQLite"
    backup, new_home = tmp_path / "backup", tmp_path / "new home"
    backup.mkdir()
    async with serve(home, database_url=database_url, env=models.env) as session:
        created = await session.call("notebook_create", title="Kept", language="python")
        notebook = {"sessionId": created["session"]["sessionId"]}
        source = "print(open('data.txt', 'w', buffering=1).write('a line\\n'))"
        ran = await session.call("cell_create", **notebook, type="code", content=source, run=True)
        run_id = (await session.call("smartspawn_run_create", task="Ask", mode="single"))["run_id"]
        await session.call("smartspawn_run_result", run_id=run_id, wait_seconds=60)
        for title in (f"Back up {kind}", "Back up each home"):
            run_command(title, home, database_url, backup)
        await session.call("notebook_delete", **notebook)

    if database_url:
        empty_postgres(database_url)
    for title in ("Restore a home", f"Restore {kind}"):
        run_command(title, new_home, database_url, backup)
    async with serve(new_home, database_url=database_url, process_timeout=0.5) as session:
        stored = await session.call("cell_output", **notebook, cellId=ran["cell"]["id"])
        source = "print(open('data.txt').read(), end='')"
        read = await session.call("cell_create", **notebook, type="code", content=source, run=True)
        answer = await session.call("smartspawn_artifact_get", run_id=run_id, node_id="merged")
        assert database_url or (new_home / "runwright.db-wal").exists()
    assert (stored["stdout"], read["stdout"]) == ("7\n", "a line\n")
    assert answer["content"] == "An answer"
