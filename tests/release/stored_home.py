"""Writes this release's home for later releases to open: `python -m tests.release.stored_home`."""

import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from runwright import Runwright, __version__
from runwright.testing import Answer, ModelServer
from tests.support.server import run_cli

HOMES = Path(__file__).with_name("homes")
CASE = {"id": "capital", "task": "The capital of France?", "check": "assert answer == 'Paris'"}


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
    (suite := scratch / "suite.jsonl").write_text(json.dumps(CASE))
    return {
        "notebook": notebook.id,
        "run": client.runs.ask(CASE["task"], "collective").run_id,
        "task": client.planner.do("Multiply 6 by 7").run_id,
        "eval": client.evals.run(suite).run_id,
        "other_notebook": client.as_user("ada").notebooks.create("Ada's").id,
    }


def write(destination):
    with tempfile.TemporaryDirectory() as folder, ModelServer(model) as models:
        home = Path(folder, "home")
        with Runwright(home=home, user="dev-local", **models.settings) as client:
            ids = fill(client, Path(folder))
        assert run_cli(home, "token", "create", "ada").returncode == 0
        destination.mkdir(parents=True)
        for database in home.glob("*.db"):
            with closing(sqlite3.connect(database)) as connection:
                # Without its free pages, which hold deleted rows that name this machine.
                connection.execute("VACUUM INTO ?", [str(destination / database.name)])
        for kept in (*home.glob("notebooks/*/work"), *home.glob("artifacts")):
            shutil.copytree(kept, destination / kept.relative_to(home))
    (destination / "ids.json").write_text(json.dumps(ids, indent=2) + "\n")


if __name__ == "__main__":
    write(HOMES / __version__)
