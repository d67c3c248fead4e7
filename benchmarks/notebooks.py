"""Cells through stdio, with the sandbox on and outputs stored."""

import base64
import itertools
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.harness import jupyter
from benchmarks.harness.peers import node_peer
from benchmarks.harness.rows import Row, at_most, faster, within
from benchmarks.harness.stdio import RawClient, bare, runwright
from benchmarks.harness.timing import medians, milliseconds_since

PYTHON = "print(1+1)"
TYPESCRIPT = "const two: number = 1 + 1; console.log(two)"
PRINT_A_GIB = "line = 'x' * 1023\nfor _ in range(1024): print('\\n'.join([line] * 1024))"
MIB = 2**20


def rows() -> Iterator[Row]:
    jupyter.install()
    yield from warm_python()
    yield from typescript()
    yield from start_up()
    yield from long_notebook()
    yield from memory()
    yield large_export()


def warm_python() -> Iterator[Row]:
    name = "a warm Python cell"
    with runwright() as client, bare() as floor, jupyter.ipykernel(PYTHON, "2") as kernel:
        run = cell(client, "python", PYTHON)
        ours, direct, empty = medians(run, kernel, lambda: floor.call("empty"), rounds=300)
        yield Row(name, ours, peer=direct, peer_name="ipykernel", must=within(1))
        yield Row(name, ours, peer=empty, peer_name="empty call", aim=within(2))
        # With no turn for another in between, work done after a reply delays the next cell.
        (ours,), (direct,) = medians(run), medians(kernel)
        yield Row(f"{name}, back to back", ours, peer=direct, peer_name="ipykernel", must=within(1))
        with jupyter.jupyter_mcp_server(PYTHON, "2") as other:
            ours, theirs = medians(run, other, rounds=7, warmup=1)
        yield Row(name, ours, peer=theirs, peer_name="jupyter-mcp-server")


def typescript() -> Iterator[Row]:
    tsx = node_peer("tsx", "tsx@4.23.16") / ".bin" / "tsx"
    with runwright() as client, tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "cell.ts")
        # New code each time, so that neither side answers from a cache of compiled code.
        sources = (f"{TYPESCRIPT} // {n}" for n in itertools.count())
        ids = new_cell(client, "typescript", TYPESCRIPT)

        def spawn() -> None:
            file.write_text(next(sources))
            assert subprocess.check_output([tsx, file]) == b"2\n"

        def edit_and_run() -> None:
            result = client.call("cell_update", **ids, content=next(sources), run=True)
            assert result["stdout"] == "2\n", result

        def run_after_edit() -> float:
            client.call("cell_update", **ids, content=next(sources))
            started = time.perf_counter()
            execute(client, ids)
            return milliseconds_since(started)

        ours, spawned = medians(run_after_edit, spawn, rounds=12, warmup=2, pause=0.5)
        (in_a_row,) = medians(edit_and_run, rounds=60)
    peer = {"peer": spawned, "peer_name": "spawning tsx"}
    yield Row("a TS cell, one a second", ours, **peer, must=faster(20), aim=faster(40))
    yield Row("TS cells back to back", in_a_row, **peer, must=faster(4))


def start_up() -> Iterator[Row]:
    def first_result(home: Path | None) -> float:
        started = time.perf_counter()
        with runwright(home=home) as client:
            cell(client, "python", PYTHON)()
            return milliseconds_since(started)

    def first_empty_call() -> float:
        started = time.perf_counter()
        with bare() as floor:
            floor.call("empty")
            return milliseconds_since(started)

    def first_of_jupyter() -> float:
        started = time.perf_counter()
        with jupyter.jupyter_mcp_server(PYTHON, "2") as run:
            run()
            return milliseconds_since(started)

    with tempfile.TemporaryDirectory() as home:
        contenders = (lambda: first_result(Path(home)), lambda: first_result(None))
        ours, new_home, floor = medians(*contenders, first_empty_call, rounds=7, warmup=1)
    (theirs,) = medians(first_of_jupyter, rounds=3, warmup=0)
    name, peer = "start to first Python result", {"peer": floor, "peer_name": "bare server"}
    yield Row(name, ours, **peer, must=within(2), aim=within(1.3))
    yield Row(f"{name}, on a new home", new_home, **peer, must=within(2))
    yield Row(name, ours, peer=theirs, peer_name="jupyter-mcp-server with JupyterLab")


def long_notebook() -> Iterator[Row]:
    with runwright() as client:
        long, short = (work_on_middle_cell(client, size) for size in (2000, 20))
        for name in long:
            ours, peer = medians(long[name], short[name])
            yield Row(f"{name} among 2,000", ours, peer=peer, peer_name="among 20", must=within(2))


def work_on_middle_cell(client: RawClient, size: int) -> dict[str, Callable[[], object]]:
    cells = "".join(f"###### c{n}.py\n```\n{PYTHON}\n```\n" for n in range(size))
    content = f'<!-- srcbook:{{"language":"python"}} -->\n# Long\n{cells}'
    opened = client.call("notebook_open", content=content)
    notebook = {"sessionId": opened["session"]["sessionId"]}
    ids = notebook | {"cellId": opened["cells"][size // 2]["id"]}
    edits = (f"{PYTHON} # {n}" for n in itertools.count())

    def insert_move_and_delete() -> None:
        added = client.call("cell_create", **notebook, type="code", content="", index=size // 2)
        client.call("cell_move", **notebook, cellId=added["cell"]["id"], newIndex=size - 1)
        client.call("cell_delete", **notebook, cellId=added["cell"]["id"])

    return {
        "editing a cell": lambda: client.call("cell_update", **ids, content=next(edits)),
        "running a cell": lambda: execute(client, ids),
        "inserting, moving and deleting a cell": insert_move_and_delete,
    }


def memory() -> Iterator[Row]:
    with runwright() as client:
        server = psutil.Process(client.pid)
        cell(client, "python", PYTHON)()
        yield Row(
            "the server's memory, idle", server.memory_info().rss / MIB, "MiB", must=at_most(150)
        )
        ids = new_cell(client, "python", PRINT_A_GIB)
        result = client.call("cell_execute", **ids, timeout=600)
        assert result["success"] and result["truncated"], result["stderr"]
        after = server.memory_info().rss / MIB
        yield Row("the server's memory after a cell printed 1 GiB", after, "MiB", must=at_most(300))


def large_export() -> Row:
    """A fresh server exports it, so that the peak is not that of opening it."""
    picture = {"image/png": base64.b64encode(os.urandom(MIB * 3 // 16)).decode()}
    output = {"output_type": "display_data", "metadata": {}, "data": picture}
    plot = {"cell_type": "code", "source": "plot()", "outputs": [output]}
    notebook = {"nbformat": 4, "nbformat_minor": 4, "cells": [plot] * 85 * 4}
    with tempfile.TemporaryDirectory() as folder:
        home, opened, saved = (Path(folder, name) for name in ("home", "in.ipynb", "out.ipynb"))
        opened.write_text(json.dumps(notebook))
        with runwright(home=home) as client:
            session = client.call("notebook_open", path=str(opened))["session"]
        with runwright(home=home) as client:
            client.call("notebook_export", sessionId=session["sessionId"], path=str(saved))
            status = Path(f"/proc/{client.pid}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) / 1024
        size = saved.stat().st_size / MIB
    return Row(
        "the server's peak as it exports an .ipynb", peak, "MiB", size, "file", aim=within(4)
    )


def new_cell(client: RawClient, language: str, content: str) -> dict[str, str]:
    session = client.call("notebook_create", title="Benchmark", language=language)["session"]
    ids = {"sessionId": session["sessionId"]}
    added = client.call("cell_create", **ids, type="code", content=content)
    return ids | {"cellId": added["cell"]["id"]}


def cell(client: RawClient, language: str, content: str) -> Callable[[], None]:
    ids = new_cell(client, language, content)
    return lambda: execute(client, ids)


def execute(client: RawClient, ids: dict[str, str]) -> None:
    result = client.call("cell_execute", **ids)
    assert result["stdout"] == "2\n", result
