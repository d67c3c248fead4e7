"""What it costs to ask whether everything is all right, with one job and with a thousand."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.harness.rows import Row, within
from benchmarks.harness.timing import medians
from runwright import Runwright


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as home:
        status = [sys.executable, "-m", "runwright", "status", "--home", home]
        for count, jobs in ((1, "1 job"), (999, "1,000 jobs")):
            with Runwright(home=home) as client:
                client.saved.save("idle", "def main(): pass")
                for _ in range(count):
                    client.schedules.create("idle", "@yearly")
            ours, spawned = medians(
                lambda: subprocess.run(status, capture_output=True, check=True),
                lambda: subprocess.run([sys.executable, "-c", "import asyncio"], check=True),
                rounds=10,
                warmup=1,
            )
            name = f"runwright status, with {jobs}"
            yield Row(name, ours, peer=spawned, peer_name="python spawned", aim=within(6))
