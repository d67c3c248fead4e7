"""Runs of a job that does nothing, beside a Prefect flow and beside spawning Python as cron would.

Each run is stored and recorded, and its code gets a fresh process in a jail. Prefect's flow runs in
its caller's process, and reports to the server that Prefect starts for it on loopback.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness.peers import python_peer, timed_program
from benchmarks.harness.rows import Row, scales, within
from benchmarks.harness.timing import medians
from runwright import Runwright

JOB = "def main():\n    return 1"
AT_ONCE, RUNS, SPAWNS = 4, 100, 10
FLOW = f"from prefect import flow\n@flow\n{JOB}\ndef work(): assert main() == 1"
PREFECT_QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "PREFECT_LOGGING_LEVEL": "ERROR",
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
}


def rows() -> Iterator[Row]:
    prefect = python_peer("prefect", "prefect==3.10.0")
    with tempfile.TemporaryDirectory() as folder, Runwright(home=Path(folder, "ours")) as client:
        client.saved.save("trivial", JOB)

        def run(_number: int = 0) -> None:
            assert client.runs.wait(client.saved.start("trivial")).status == "completed"

        def spawn() -> None:
            for _ in range(SPAWNS):
                subprocess.run([sys.executable, "-c", "import asyncio"], check=True)

        with ThreadPoolExecutor(AT_ONCE) as callers:
            many, spawned = medians(
                lambda: list(callers.map(run, range(RUNS))), spawn, rounds=5, warmup=1
            )
        rates = (1000 * RUNS / many, "runs/s", 1000 * SPAWNS / spawned)
        yield Row(f"trivial runs, {AT_ONCE} at once", *rates, "spawning Python", scales(5))
        with timed_program(prefect, FLOW, {"HOME": folder} | PREFECT_QUIET) as flow:
            ours, theirs = medians(run, flow, rounds=30, pause=0.2)
    yield Row("a trivial run, start to end", ours, "ms", theirs, "a Prefect flow", within(0.19))
