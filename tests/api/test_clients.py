"""The blocking and the async client."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runwright import AsyncRunwright, InvalidInput, NotFound, Runwright, Unavailable


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Runwright(home=tmp_path_factory.mktemp("home"), user="Ada") as client:
        yield client


def test_the_blocking_client_works_from_threads_and_under_a_running_loop(client):
    notebook = client.notebooks.create("Shared")

    async def from_a_loop():
        return notebook.run("base = 100\nbase").value

    assert asyncio.run(from_a_loop()) == "100"
    with ThreadPoolExecutor(4) as threads:
        values = threads.map(lambda number: notebook.run(f"base + {number}").value, range(8))
        assert list(values) == [str(100 + number) for number in range(8)]


def test_users_share_a_client_but_no_data(client):
    notebook = client.notebooks.create("Ada's")
    bob = client.as_user("Bob")
    assert (client.user, bob.user) == ("ada", "bob")
    with pytest.raises(NotFound):
        bob.notebooks.get(notebook.id)


@pytest.mark.anyio
async def test_the_async_client_has_the_same_methods(home, client):
    async with AsyncRunwright(home=home) as other:
        notebook = await other.notebooks.create("Async")
        await notebook.add_markdown("Hello")
        assert [cell.content for cell in await notebook.cells()] == ["Hello"]
        assert dir(client.notebooks) == [name for name in dir(other.notebooks) if name[0] != "_"]


@pytest.mark.parametrize("setting", [{"cell_timeout": -1}, {"cell_timout": 1}])
def test_a_bad_setting_is_refused(setting):
    with pytest.raises(InvalidInput, match=r"cell.tim"):
        Runwright(**setting)


def test_closing_ends_the_calls_that_are_waiting(home):
    client = Runwright(home=home)
    notebook = client.notebooks.create("Long")
    cell = notebook.add_code("print('started', flush=True)\nimport time\ntime.sleep(600)")
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(notebook.execute, cell.id, timeout=600)
        while not getattr(notebook.output(cell.id), "stdout", ""):
            time.sleep(0.05)
        client.close()
        assert isinstance(waiting.exception(), Unavailable)
    with pytest.raises(Unavailable, match="closed"):
        notebook.cells()
    client.close()


def test_a_script_that_never_closes_its_client_ends_cleanly(home):
    script = f"""
import atexit, threading, runwright
atexit.register(lambda: print("runwright" in [each.name for each in threading.enumerate()]))
print(runwright.Runwright(home={str(home)!r}).notebooks.create("Left").run("1 + 1").value)
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "2\nFalse\n", "")


def test_the_page_names_every_method(client):
    page = (Path(__file__).parents[2] / "docs" / "python-api.md").read_text()
    areas = [getattr(client, name) for name in ("notebooks", "tools", "runs", "planner", "evals")]
    for area in [*areas, client.notebooks.create("Listed")]:
        methods = [name for name in dir(area) if callable(getattr(area, name))]
        assert methods
        assert [name for name in methods if f"`{name}(" not in page] == []
