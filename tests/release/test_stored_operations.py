"""The tasks and queued cells that 0.2.0 stored can still be read."""

import json

import pytest
import sqlalchemy as sa

from tests.release.scheduled_home import SCHEDULED
from tests.release.test_stored_homes import restore
from tests.support.server import serve
from tests.support.tasks import TaskClient

pytestmark = pytest.mark.anyio

RESULT = {"content": [{"type": "text", "text": "é"}], "structuredContent": {"result": "é"}}
TASKS = {
    "completed": ("completed", None, RESULT | {"isError": False}),
    "refused": ("completed", "Bad input.", {"content": [], "isError": True}),
    "cancelled": ("cancelled", "The task was cancelled.", {"logs": "so far"}),
    "working": ("working", "Step 1", {"logs": "so far"}),
}


def store_as_0_2_0(url):
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    then = "2027-01-01 00:00:00.000000"

    def add(table, **row):
        row["owner"] = "dev-local"
        names, values = ", ".join(row), ", ".join(f":{name}" for name in row)
        connection.execute(sa.text(f"INSERT INTO {table} ({names}) VALUES ({values})"), row)

    with engine.begin() as connection:
        for name, (state, message, result) in TASKS.items():
            expiry = None if state == "working" else "2999-01-01 00:00:00.000000"
            times = {"created_at": then, "updated_at": then, "expires_at": expiry}
            row = {"id": name, "state": state, "message": message, "process": "gone", **times}
            add("tasks", **row, keep_seconds=1e6, result=json.dumps(result).encode())
        counts = {"cell_count": 2, "last_file_number": 2, "execution_count": 0, "order_revision": 1}
        names = {"id": "book", "title": "a", "folded_title": "a", "language": "python"}
        add(
            "notebooks", **names, **counts, revision=1, extras=b"{}", updated_at=then, holder="gone"
        )
        for position, name in enumerate(("alone", "of_all")):
            cell = {"id": name, "position": position, "type": "code", "filename": f"{name}.py"}
            texts = {"content": b"1", "extras": b"{}"}
            add("notebook_cells", notebook_id="book", **cell, **texts, version=1, revision=1)
            ids = {"notebook_id": "book", "cell_id": name}
            add("notebook_outputs", **ids, revision=1)
            add("notebook_queue", **ids, batch=name, process="gone", alone=name == "alone")
    engine.dispose()


async def test_tasks_and_queued_cells_are_carried_over(home, database_url, make_app):
    restore(SCHEDULED / "0.2.0", home, database_url)
    store_as_0_2_0(database_url or f"sqlite:///{home}/runwright.db")
    async with serve(home, database_url=database_url, tasks=True, serve_runs=False) as server:
        assert await server.call("code_result", executionId="completed") == {"result": "é"}
        assert "Bad input." in await server.refused("code_result", executionId="refused")
        for name, error in (("cancelled", "cancelled"), ("working", "interrupted")):
            ended = await server.call("code_result", executionId=name)
            assert ended["logs"] == "so far" and error in ended["error"]
        statuses = [(await TaskClient(server).get(name))["status"] for name in TASKS]
        assert statuses == ["completed", "failed", "cancelled", "failed"]
    notebooks = make_app(database_url=database_url).notebooks
    alone, of_all = (await notebooks.changes("dev-local", "book")).cells
    assert (alone.output.state, of_all.output, of_all.stale) == ("interrupted", None, "skipped")
