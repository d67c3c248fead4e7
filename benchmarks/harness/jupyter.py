"""The Jupyter peers, each with its settings and files in a folder of its own."""

import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness.peers import python_peer
from benchmarks.harness.stdio import RawClient, stdio

PINS = (
    "ipykernel==7.4.0",
    "jupyter-mcp-server==2.2.4",
    "jupyterlab==4.7.0",
    "jupyter-collaboration==5.0.4",
    "httpx",  # jupyter-mcp-server imports it, but doesn't list it.
)
# Runs in the peers' environment, and times each cell there so that our pipe isn't counted.
DRIVER = """
import sys, time
from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel(stderr=open("kernel.log", "w"))
client.execute_interactive(sys.argv[1])
for code in sys.stdin:
    messages = []
    started = time.perf_counter()
    client.execute_interactive(code, output_hook=messages.append)
    took = (time.perf_counter() - started) * 1000
    print(took, "".join(each["content"].get("text", "") for each in messages).strip(), flush=True)
client.stop_channels()
manager.shutdown_kernel()
"""
NOTEBOOK = '{"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}'


def install() -> Path:
    return python_peer("jupyter", *PINS)


@contextmanager
def ipykernel(code: str, expected: str, setup: str = "") -> Iterator[Callable[[], float]]:
    """Gives a function that runs one line of code through jupyter_client, and times itself."""
    pipe, command = subprocess.PIPE, [install(), "-c", DRIVER, setup]
    with (
        _private_folder() as (folder, env),
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, cwd=folder, env=env
        ) as driver,
    ):

        def run() -> float:
            assert driver.stdin and driver.stdout
            print(code, file=driver.stdin, flush=True)
            took, printed = driver.stdout.readline().split()
            assert printed == expected
            return float(took)

        yield run


@contextmanager
def jupyter_mcp_server(code: str, expected: str) -> Iterator[Callable[[], None]]:
    """Starts JupyterLab and the server side by side. Gives a function that runs a stored cell."""
    programs, token, port = install().parent, secrets.token_hex(), _free_port()
    lab = [str(programs / "jupyter-lab"), "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    lab += [f"--port={port}", "--LabApp.extension_manager=readonly", "--LabApp.news_url="]
    with _private_folder() as (folder, env), (folder / "log").open("w") as log:
        (folder / "bench.ipynb").write_text(NOTEBOOK)
        env |= {"JUPYTER_URL": f"http://127.0.0.1:{port}", "JUPYTER_TOKEN": token}
        server = ["sh", "-c", 'exec "$0" 2>"$1"', str(programs / "jupyter-mcp-server")]
        with subprocess.Popen(lab, cwd=folder, env=env, stdout=log, stderr=log) as process:
            try:
                with stdio([*server, str(folder / "server.log")], env) as client:
                    _wait_for(port, process)
                    try:
                        yield _stored_cell(client, code, expected)
                    finally:
                        # Once it has a kernel, it doesn't end when its input does.
                        os.kill(client.pid, signal.SIGKILL)
            finally:
                process.terminate()


def _stored_cell(client: RawClient, code: str, expected: str) -> Callable[[], None]:
    client.call("use_notebook", notebook_name="bench", notebook_path="bench.ipynb")
    client.call("insert_cell", cell_index=0, cell_type="code", cell_source=code)

    def run() -> None:
        result = client.request("tools/call", name="execute_cell", arguments={"cell_index": 0})
        assert result["content"][0]["text"].strip() == expected, result

    return run


@contextmanager
def _private_folder() -> Iterator[tuple[Path, dict[str, str]]]:
    with tempfile.TemporaryDirectory() as folder:
        names = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
        own = dict.fromkeys(names, folder) | {"OTEL_SDK_DISABLED": "true"}
        path = os.pathsep.join([str(install().parent), os.environ["PATH"]])
        yield Path(folder), os.environ | own | {"PATH": path}


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_for(port: int, process: "subprocess.Popen[bytes]") -> None:
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)
    raise RuntimeError("JupyterLab ended before it listened.")
