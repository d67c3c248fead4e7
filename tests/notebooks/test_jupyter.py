"""What runs in Jupyter runs here, and is saved as nbclient saves it."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
import zmq
from nbclient import NotebookClient
from nbclient.output_widget import OutputWidget
from nbformat.v4 import new_code_cell, new_notebook

from runwright.app import App
from runwright.notebooks.formats.ipynb import WIDGET_STATE
from runwright.notebooks.model import NewCell
from runwright.settings import load_settings
from tests.support.server import run_cli, serve
from tests.web.support import new_notebook as create_over_mcp

MORE_SAMPLES = os.environ.get("TEST_NOTEBOOKS")
"""A folder of more notebooks to compare, such as those of nbclient's own tests."""
OWN_SAMPLE = [
    "import sys\nfrom IPython.display import *\nprint('a', file=sys.stderr, flush=True)\n"
    "display(1, metadata={'x': 1}); print('b', flush=True); 2",
    "shown = display('first', display_id=True)",
    "print('gone'); clear_output(); print('stays'); clear_output(wait=True)",
    "shown.update('second')",
    "",
    "import ipywidgets as w\nbox, slider = w.Output(), w.IntSlider(3)\ndisplay(box, slider)",
    "slider.value = 4\nwith box: print('inside')",
    "print('before', file=sys.stderr, flush=True); {}['key']",
    "1 +",
    "len?",
    "%no_such_magic",
    "input('Name? ')",
    "import matplotlib.pyplot as plt\nplt.plot([1, 2]); missing",
]


@pytest.fixture(autouse=True)
def keep_nbclient_awake(monkeypatch):
    """Keeps nbclient from missing a cell's reply, for which it would then wait for ever.

    An output widget sends on the socket behind asyncio's back. If the reply is there already, that
    uses up its signal. Asking for the socket's events makes pyzmq look again.
    """
    send = OutputWidget.send

    def send_and_look_again(widget, *arguments):
        send(widget, *arguments)
        widget.kernel_client.shell_channel.socket.get(zmq.EVENTS)

    monkeypatch.setattr(OutputWidget, "send", send_and_look_again)


def essence(notebook):
    """Without what differs between two runs of nbclient: ids, and where a stream is split."""

    def without_ids(value):
        return re.sub(r"(?<![0-9a-zA-Z])[0-9a-f]{32}\b", "ID", json.dumps(value, sort_keys=True))

    cells = []
    for cell in notebook.cells:
        outputs = []
        for output in cell.get("outputs", []):
            if output.output_type == "error":
                outputs.append({"ename": output.ename})
            elif outputs and "name" in output and outputs[-1].get("name") == output.name:
                outputs[-1]["text"] += output.text
            else:
                outputs.append(dict(output))
        cells.append((cell.get("execution_count"), list(map(without_ids, outputs))))
    widgets = notebook.metadata.get("widgets", {}).get(WIDGET_STATE, {}).get("state", {})
    return cells, sorted(map(without_ids, widgets.values()))


def assert_saved_as_by_nbclient(home, path):
    saved = home.with_name("saved.ipynb")
    flags = ["--workdir", path.parent, "--python", sys.prefix, "--allow-errors", "--output", saved]
    ran = run_cli(home, "run", path, *flags, cell_timeout=120)
    assert ran.returncode == 0, ran.stderr
    expected = nbformat.read(path, 4)
    resources = {"metadata": {"path": path.parent}}
    NotebookClient(
        expected, kernel_name="python3", allow_errors=True, resources=resources
    ).execute()
    assert essence(nbformat.read(saved, 4)) == essence(expected)


def write_notebook(folder, sources):
    folder.mkdir(exist_ok=True)
    nbformat.write(new_notebook(cells=list(map(new_code_cell, sources))), folder / "a.ipynb")
    return folder / "a.ipynb"


def test_order_clearing_updates_and_widgets_are_saved_as_by_nbclient(home, tmp_path):
    assert_saved_as_by_nbclient(home, write_notebook(tmp_path / "book", OWN_SAMPLE))


if MORE_SAMPLES:

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "name", sorted(path.name for path in Path(MORE_SAMPLES).glob("*.ipynb"))
    )
    def test_other_notebooks(home, tmp_path, name):
        assert_saved_as_by_nbclient(home, shutil.copytree(MORE_SAMPLES, tmp_path / "book") / name)


@pytest.mark.parametrize(("code", "exit_code"), [("0", 0), ("3", 1)])
def test_sys_exit_ends_the_run(home, tmp_path, code, exit_code):
    path = write_notebook(tmp_path / "book", [f"import sys; sys.exit({code})", "print('RAN')"])
    ran = run_cli(home, "run", path)
    assert (ran.returncode, ran.stdout) == (exit_code, "")


def test_what_is_beside_the_notebook_names_workdir_and_never_pip(home, tmp_path):
    beside = [
        "import helpers",
        "from shapes.round import circle",
        "import sys; sys.path.append('src'); import deep",
        "open('my sales.csv')",
        "import numpy; numpy.loadtxt('./data/a.txt')",
        "import duckdb; duckdb.sql(\"from 'data/*.txt'\")",
        "import sqlite3; sqlite3.connect('shop.db').execute('select * from t')",
        "%run helpers.py",
        "open('../above.csv')",
    ]
    others = ["import not_anywhere", "open('nowhere.csv')", "{}['data']"]
    path = write_notebook(tmp_path / "my book", beside + others)
    for name in (
        "helpers.py",
        "shapes/round.py",
        "src/deep.py",
        "my sales.csv",
        "data/a.txt",
        "shop.db",
    ):
        (path.parent / name).parent.mkdir(exist_ok=True)
        (path.parent / name).touch()
    ran = run_cli(home, "run", path, "--allow-errors", "--json", cell_timeout=120)
    errors = [cell["stderr"] for cell in json.loads(ran.stdout)["cells"]]
    assert [f"--workdir '{path.parent}'" in text for text in errors] == [True] * len(beside) + [
        False
    ] * 3
    assert ["pip install" in text for text in errors] == [False] * len(beside) + [
        True,
        False,
        False,
    ]

    path = write_notebook(path.parent, beside[:1])
    assert run_cli(home, "run", path).stderr.count("--workdir") == 1
    assert run_cli(home, "run", path, "--workdir", path.parent).returncode == 0


@pytest.mark.anyio
async def test_variables_outlast_the_server_but_not_a_restart(home):
    async def run(source):
        return await server.call(
            "cell_create", sessionId=book, type="code", content=source, run=True
        )

    async with serve(home) as server:
        book, _ = await create_over_mcp(server)
        await run("import threading; n, lock = 41, threading.Lock()")
    async with serve(home) as server:
        first = await run("n + 1")
        assert (first["value"], first["lost"]) == ("42", ["lock"])
        assert "are gone" not in first["notice"]
        crashed = await run("lock = threading.Lock()") and await run("import os; os._exit(9)")
        assert (crashed["restored"], crashed["lost"]) == (True, ["lock"])
    async with serve(home) as server:
        for cell in (await server.call("notebook_open", sessionId=book))["cells"]:
            await server.call("cell_delete", sessionId=book, cellId=cell["id"])
        await server.call("notebook_execute", sessionId=book, restart=True)
        after = await run("n")
        assert "NameError" in after["stderr"] and not {"lost", "notice"} & set(after)


@pytest.mark.anyio
async def test_variables_saved_before_another_machine_took_over_are_not_loaded(
    home, tmp_path, postgres_url
):
    async def run(its_home, source):
        async with App(load_settings(home=its_home, database_url=postgres_url)) as app:
            await app.notebooks.create("ada", "a", "python", notebook_id="book")
            cell = await app.notebooks.add_cell("ada", "book", NewCell(type="code", content=source))
            return await app.notebooks.execute("ada", "book", cell.id)

    await run(home, "n = 'old'")
    await run(tmp_path / "elsewhere", "n = 'new'")
    back = await run(home, "n")
    assert back.error.name == "NameError" and "variables are gone" in back.notice
