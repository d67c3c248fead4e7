"""The shared server: a warm cell over HTTP, a large file, and many users at once."""

import hashlib
import itertools
import os
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import httpx2
import psutil

from benchmarks.harness.rows import Row, at_most, within
from benchmarks.harness.sharing import live_cell, shared_server
from benchmarks.harness.stdio import BARE_SERVER
from benchmarks.harness.streamable import LEGACY, MODERN, HttpClient, http_server
from benchmarks.harness.timing import medians, milliseconds_since
from runwright.settings.group import MIB

USERS = 30
SECONDS = 60


def rows() -> Iterator[Row]:
    yield from warm_cell()
    yield from large_file()
    yield from many_users(USERS, SECONDS)


def warm_cell() -> Iterator[Row]:
    with shared_server(1) as (port, _, tokens), http_server(BARE_SERVER) as (bare_port, _):
        for version in (LEGACY, MODERN):
            client, floor = HttpClient(port, version, tokens[0]), HttpClient(bare_port, version)
            execute = partial(client.call, "cell_execute", **live_cell(client, "print(1 + 1)"))
            assert execute()["stdout"] == "2\n"
            ours, peer = medians(execute, partial(floor.call, "empty"), rounds=300)
            name = f"a warm cell over HTTP, {version}"
            yield Row(name, ours, "ms", peer, "empty call, bare mcp", must=within(3))


def large_file() -> Iterator[Row]:
    """The server's memory is read after each MiB, from before its first transfer."""
    piece, sent, received = os.urandom(MIB), hashlib.sha256(), hashlib.sha256()
    with shared_server(1) as (port, pid, (token,)):
        notebook = live_cell(HttpClient(port, MODERN, token), "1")["sessionId"]
        address = f"http://127.0.0.1:{port}/notebooks/{notebook}/files/large.bin"
        headers, memory = {"Authorization": f"Bearer {token}"}, psutil.Process(pid).memory_info
        sizes = [memory().rss]

        def pieces() -> Iterator[bytes]:
            for each in itertools.repeat(piece, 1024):
                sent.update(each)
                sizes.append(memory().rss)
                yield each

        httpx2.put(address, content=pieces(), headers=headers, timeout=120).raise_for_status()
        with httpx2.stream("GET", address, headers=headers, timeout=120) as response:
            for each in response.iter_bytes(MIB):
                received.update(each)
                sizes.append(memory().rss)
    assert received.digest() == sent.digest()
    added = (max(sizes) - sizes[0]) / MIB
    yield Row("what 1 GiB in and out adds to the server's memory", added, "MiB", must=at_most(100))


@dataclass
class _Tally:
    times: list[float] = field(default_factory=list)
    errors: int = 0
    wrong: int = 0


def many_users(users: int, seconds: float) -> Iterator[Row]:
    """Each runs cells back to back. The source is the same for all, and the variables differ."""
    ready = threading.Barrier(users, timeout=300)

    def work(number: int, token: str) -> _Tally:
        client = HttpClient(port, (LEGACY, MODERN)[number % 2], token)
        cell = live_cell(
            client, "count += 1; print(name, count)", f"name, count = 'user-{number}', 0"
        )
        tally = _Tally()
        ready.wait()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            started = time.perf_counter()
            try:
                result = client.call("cell_execute", **cell)
            except AssertionError:
                tally.errors += 1
                continue
            tally.times.append(milliseconds_since(started))
            tally.errors += not result["success"]
            tally.wrong += result["stdout"] != f"user-{number} {len(tally.times)}\n"
        return tally

    with shared_server(users) as (port, pid, tokens), ThreadPoolExecutor(users) as threads:
        tallies = list(threads.map(work, range(users), tokens))
        server = psutil.Process(pid)
        own_memory = server.memory_info().rss / MIB
        kernel_memory = sum(map(_share_of_memory, server.children(recursive=True))) / users / MIB

    times = [each for tally in tallies for each in tally.times]
    percentiles = statistics.quantiles(times, n=100)
    name = f"{users} users for {seconds:g} s"
    yield Row(f"{name}: errors", sum(each.errors for each in tallies), "", must=at_most(0))
    yield Row(f"{name}: wrong outputs", sum(each.wrong for each in tallies), "", must=at_most(0))
    yield Row(f"{name}: cells", len(times) / seconds, "/s")
    yield Row(f"{name}: p50", percentiles[49])
    yield Row(f"{name}: p99", percentiles[98])
    yield Row(f"{name}: memory for each kernel and its snapshot", kernel_memory, "MiB")
    yield Row(f"{name}: the server's memory", own_memory, "MiB")


def _share_of_memory(process: psutil.Process) -> int:
    """Pages that processes share are split among them, where the system can tell."""
    with suppress(psutil.Error):
        memory = process.memory_full_info()
        return getattr(memory, "pss", memory.uss)
    return 0
