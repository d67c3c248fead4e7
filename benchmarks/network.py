"""Requests through the sandbox's proxy, with a secret, against the same client with no sandbox."""

import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import trustme

from benchmarks.harness.rows import Row, at_most, within
from benchmarks.harness.stdio import runwright
from benchmarks.harness.timing import medians
from benchmarks.kernel import MIB, new_notebook, run
from tests.support.api import Api

KEY = "sk-live-4f9Xq27LmZp0Tw81c3VbN6hJd5RyK2"
CLIENT = """
import os, statistics, time, httpx, requests
URL, AUTH = os.environ["API_URL"], {"Authorization": "Bearer " + os.environ["API_KEY"]}
clients = {"requests": requests.Session(), "httpx": httpx.Client()}

def timed(work):
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000

def small(name):
    def get():
        clients[name].get(URL + "/rates", headers=AUTH).raise_for_status()
    return statistics.median(timed(get) for _ in range(100))

def download():
    def get():
        reply = clients["requests"].get(URL + "/large?megabytes=500", headers=AUTH, stream=True)
        assert sum(map(len, reply.iter_content(1 << 20))) == 500_000_000
    return timed(get)
"""
ANSWER_EACH_LINE = "\nimport sys\nfor line in sys.stdin: print(eval(line), flush=True)"

Measure = Callable[[str], float]


def rows() -> Iterator[Row]:
    authority = trustme.CA()
    with Api(KEY, authority) as api, tempfile.TemporaryDirectory() as folder:
        authority.cert_pem.write_to_path(trusted := str(Path(folder, "authority.pem")))
        variables = {"API_URL": api.url, "API_KEY": KEY, "SSL_CERT_FILE": trusted}
        flags = ("--sandbox", "bubblewrap", "--secret", f"API_KEY@{api.host}")
        with (
            runwright(*flags, "--pass-env", "API_URL", env=variables) as client,
            plain_python(variables | {"REQUESTS_CA_BUNDLE": trusted}) as direct,
        ):
            notebook = new_notebook(client)
            run(client, notebook, CLIENT)

            def proxied(call: str) -> float:
                cell = {"type": "code", "content": f"print({call})", "run": True, "timeout": 300}
                return float(client.call("cell_create", **notebook, **cell)["stdout"])

            def compare(call: str, rounds: int) -> list[float]:
                return medians(lambda: proxied(call), lambda: direct(call), rounds=rounds, warmup=1)

            for name in ("requests", "httpx"):
                ours, peer = compare(f"small({name!r})", 15)
                title = f"a small request by {name}, through the proxy"
                yield Row(title, ours, "ms", peer, "direct", must=within(3))
            with growth(client.pid) as sizes:
                ours, peer = compare("download()", 7)
            yield Row("500 MB through the proxy", ours, "ms", peer, "direct", must=within(2))
            added = (max(sizes) - sizes[0]) / MIB
            yield Row("what that adds to the server's memory", added, "MiB", must=at_most(50))


@contextmanager
def plain_python(variables: dict[str, str]) -> Iterator[Measure]:
    command, pipe = [sys.executable, "-c", CLIENT + ANSWER_EACH_LINE], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=variables) as process:

        def measure(call: str) -> float:
            assert process.stdout
            print(call, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield measure


@contextmanager
def growth(pid: int) -> Iterator[list[int]]:
    """A process's memory, 20 times a second."""
    memory, done = psutil.Process(pid).memory_info, threading.Event()
    sizes = [memory().rss]

    def watch() -> None:
        while not done.wait(0.05):
            sizes.append(memory().rss)

    threading.Thread(target=watch).start()
    try:
        yield sizes
    finally:
        done.set()
