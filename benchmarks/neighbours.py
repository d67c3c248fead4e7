"""One user's warm cell on a shared server, while others load it."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness.rows import Row, within
from benchmarks.harness.sharing import live_cell, shared_server
from benchmarks.harness.streamable import MODERN, HttpClient
from benchmarks.harness.timing import medians

FLOODING_SERVER = [sys.executable, str(Path(__file__).with_name("harness") / "flooding_server.py")]
OPEN_AT_ONCE = 8
TURNS = 3
Connect = Callable[[], HttpClient]
Load = Callable[[Connect, Any], None]


def rows() -> Iterator[Row]:
    loads: dict[str, Load] = {
        "another user opens eight 2 MB notebooks": open_notebooks,
        "a server floods its pipe": flood,
        "another user's cells spin on every core": spin,
    }
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "mcp.json")
        entry = {"command": FLOODING_SERVER[0], "args": FLOODING_SERVER[1:]}
        config.write_text(json.dumps({"mcpServers": {"flooding": entry}}))
        with shared_server(2, "--mcp-config", str(config)) as (port, _, tokens):
            client = HttpClient(port, MODERN, tokens[0])
            execute = partial(client.call, "cell_execute", **live_cell(client, "print(1 + 1)"))
            for name, load in loads.items():
                alone, loaded = [], []
                for _ in range(TURNS):
                    alone += medians(execute, rounds=20, pause=0.02)
                    with meanwhile(load, partial(HttpClient, port, MODERN, tokens[1])):
                        loaded += medians(execute, rounds=20, pause=0.02)
                ours, peer = (sorted(each)[TURNS // 2] for each in (loaded, alone))
                yield Row(f"a warm cell while {name}", ours, "ms", peer, "alone", aim=within(3))


@contextmanager
def meanwhile(load: Load, connect: Connect) -> Iterator[None]:
    """In a process of its own, so that it doesn't hold the interpreter that keeps the time."""
    stop = multiprocessing.Event()
    process = multiprocessing.Process(target=load, args=(connect, stop))
    process.start()
    try:
        time.sleep(2)
        yield
        assert process.is_alive()
    finally:
        stop.set()
        process.join()
    assert process.exitcode == 0


def open_notebooks(connect: Connect, stop: Any) -> None:
    table = "".join(f"<tr><td>{row}</td><td>{row * 0.37:.2f}</td></tr>\n" for row in range(250))
    data = {"text/html": table.splitlines(True), "text/plain": ["A table"]}
    output = {"output_type": "display_data", "metadata": {}, "data": data}
    cell = {"cell_type": "code", "metadata": {}, "execution_count": 1, "outputs": [output]}
    cells = [cell | {"source": ["frame.describe()"]}] * (2_000_000 // len(json.dumps(cell)))
    content = json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells})

    def keep_opening(_: int) -> None:
        client = connect()
        while not stop.is_set():
            client.call("notebook_open", content=content)

    with ThreadPoolExecutor(OPEN_AT_ONCE) as threads:
        list(threads.map(keep_opening, range(OPEN_AT_ONCE)))


def flood(connect: Connect, stop: Any) -> None:
    client = connect()
    plan = "from sandbox_py.servers import flooding\nreturn await flooding.flood(on={})"
    assert client.call("code_run", code=plan.format(True))["result"]["successful"]
    stop.wait()
    client.call("code_run", code=plan.format(False), timeout=600)


def spin(connect: Connect, stop: Any) -> None:
    client = connect()
    cells = [live_cell(client, "while True: pass") for _ in range(os.cpu_count() or 1)]
    for cell in cells:
        assert client.call("cell_execute", **cell, timeout=600, wait=0)["state"] == "running"
    stop.wait()
    for cell in cells:
        client.call("notebook_delete", sessionId=cell["sessionId"])
