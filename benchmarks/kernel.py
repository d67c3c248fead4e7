"""The kernel with a large heap, and real data work against the same code as a script."""

import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import jupyter
from benchmarks.harness.rows import Row, within
from benchmarks.harness.stdio import RawClient, runwright
from benchmarks.harness.timing import medians, milliseconds_since
from tests.support.orders import CELLS, write_orders

PYTHON = "print(1+1)"
FILL_HEAP = "heap = bytearray(b'x') * 3 * 10**9"
NEW_ARRAY = "import numpy; array = numpy.ones(250_000_000)"
OVERWRITE = "array += 1"
OVERWRITES = 60
# Runs each line that it is sent, and answers with an empty one.
PLAIN_PYTHON = "import sys\nfor line in sys.stdin: exec(line); print(flush=True)"
MIB = 2**20


def rows() -> Iterator[Row]:
    yield from large_heap()
    yield from large_array()
    yield from data_job()


def large_heap() -> Iterator[Row]:
    with runwright() as client, jupyter.ipykernel(PYTHON, "2", setup=FILL_HEAP) as kernel:
        notebook = new_notebook(client)
        run(client, notebook, FILL_HEAP)
        ids = notebook | {"cellId": run(client, notebook, PYTHON)}
        ours, direct = medians(lambda: client.call("cell_execute", **ids), kernel, rounds=300)
    name = "a warm Python cell with a heap of 3 GB"
    yield Row(name, ours, peer=direct, peer_name="ipykernel", must=within(1))


def large_array() -> Iterator[Row]:
    """Cells overwrite an array for long enough to be followed by several snapshots."""

    def times(execute: Callable[[str], object]) -> list[float]:
        execute(NEW_ARRAY)
        took = []
        for _ in range(OVERWRITES):
            started = time.perf_counter()
            execute(OVERWRITE)
            took.append(milliseconds_since(started))
        return took

    with runwright() as client:
        notebook = new_notebook(client)
        ours = times(lambda source: run(client, notebook, source))
        client.call("notebook_delete", **notebook)
    command, pipe = [sys.executable, "-c", PLAIN_PYTHON], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as python:

        def execute(source: str) -> None:
            assert python.stdin and python.stdout
            python.stdin.write(f"{source}\n")
            assert python.stdout.readline()

        plain = times(execute)
    name, peer = "a cell that overwrites a 2 GB array", {"peer_name": "plain Python"}
    median, mean = statistics.median, statistics.mean
    yield Row(name, median(ours), peer=median(plain), **peer, must=within(1.5))
    yield Row(f"{name}, on average", mean(ours), peer=mean(plain), **peer, aim=within(1.5))
    yield Row(f"{name}, at worst", max(ours), peer=median(plain), **peer, aim=within(1.5))


def data_job() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        csv = Path(folder, "orders.csv")
        write_orders(csv, 200)
        cells = [f"CSV = {str(csv)!r}", *CELLS]

        def as_script() -> float:
            started = time.perf_counter()
            command = [sys.executable, "-c", "\n".join([*cells, "print('end', flush=True)"])]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as script:
                assert script.stdout and b"end\n" in script.stdout
                return time.perf_counter() - started

        def as_notebook(client: RawClient) -> float:
            started = time.perf_counter()
            notebook = new_notebook(client)
            for source in cells:
                run(client, notebook, source)
            took = time.perf_counter() - started
            client.call("notebook_delete", **notebook)
            return took

        for jail in ("bubblewrap", "landlock"):
            with runwright("--mount", folder, "--sandbox", jail) as client:
                contenders = (lambda: as_notebook(client), as_script)
                ours, script = medians(*contenders, rounds=3, warmup=1)
                memory = [
                    statistics.median(peak_memory(each, but=client.pid) for _ in range(3))
                    for each in contenders
                ]
            name, peer = f"200 MB of data work under {jail}", "a plain script"
            yield Row(name, ours, "s", script, peer, must=within(1.1))
            yield Row(f"{name}, peak", memory[0], "MiB", memory[1], peer, must=within(1.3))


def peak_memory(work: Callable[[], object], but: int) -> float:
    """Of all processes below this one, in MiB. A page that several share counts once."""
    worker, peak = threading.Thread(target=work), 0
    worker.start()
    while worker.is_alive():
        total = 0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss if process.pid != but else 0
        peak = max(peak, total)
        worker.join(0.02)
    return peak / MIB


def new_notebook(client: RawClient) -> dict[str, str]:
    session = client.call("notebook_create", title="Benchmark", language="python")["session"]
    return {"sessionId": session["sessionId"]}


def run(client: RawClient, notebook: dict[str, str], source: str) -> str:
    """Adds a cell and runs it. Gives its id."""
    arguments = {"type": "code", "content": source, "run": True, "timeout": 300}
    result = client.call("cell_create", **notebook, **arguments)
    assert result["success"], result["stderr"]
    return str(result["cell"]["id"])
