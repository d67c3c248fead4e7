"""Runs the very commands that the deployment page gives."""

import re
import subprocess
from pathlib import Path

import pytest
from sqlalchemy import create_engine, make_url, text

from tests.support.server import environment, serve

pytestmark = pytest.mark.anyio

PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"
COMMANDS = dict(re.findall(r"^((?:Back up|Restore) .*):\n\n```sh\n([^`]*)", PAGE.read_text(), re.M))


def run_command(title, home, database_url, backup):
    (command,) = [command for each, command in COMMANDS.items() if each.startswith(title)]
    variables = environment(home, {"BACKUP": str(backup)}, database_url=database_url)
    subprocess.run(["sh", "-c", command], env=variables, check=True)


def empty_postgres(url):
    engine = create_engine(make_url(url).set(drivername="postgresql+psycopg"))
    with engine.begin() as connection:
        connection.execute(text("DROP SCHEMA IF EXISTS public, dbos CASCADE; CREATE SCHEMA public"))
    engine.dispose()


async def test_a_backup_of_a_live_server_restores(home, database_url, tmp_path):
    kind = "Postgres" if database_url else "SQLite"
    backup, new_home = tmp_path / "backup", tmp_path / "new home"
    backup.mkdir()
    async with serve(home, database_url=database_url) as session:
        created = await session.call("notebook_create", title="Kept", language="python")
        notebook = {"sessionId": created["session"]["sessionId"]}
        source = "print(open('data.txt', 'w', buffering=1).write('a line\\n'))"
        ran = await session.call("cell_create", **notebook, type="code", content=source, run=True)
        for title in (f"Back up {kind}", "Back up each home"):
            run_command(title, home, database_url, backup)
        await session.call("notebook_delete", **notebook)

    if database_url:
        empty_postgres(database_url)
    for title in ("Restore a home", f"Restore {kind}"):
        run_command(title, new_home, database_url, backup)
    async with serve(new_home, database_url=database_url) as session:
        stored = await session.call("cell_output", **notebook, cellId=ran["cell"]["id"])
        source = "print(open('data.txt').read(), end='')"
        read = await session.call("cell_create", **notebook, type="code", content=source, run=True)
    assert (stored["stdout"], read["stdout"]) == ("7\n", "a line\n")
