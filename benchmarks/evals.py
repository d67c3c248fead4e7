"""Scoring ready answers, against `multiprocessing` with one unsandboxed process for each.

BENCH_HUMANEVAL names HumanEval's file. Without it, a generated suite of the same size is used.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.rows import Row, at_least, at_most, within
from benchmarks.harness.timing import medians
from runwright import Runwright

WORKERS = 2
GENERATED_CASES = 164
PEER = "multiprocessing"

# A program of its own: a fork of this large process would be slower than the peer need be.
PEER_PROGRAM = """
import json, multiprocessing, sys, time
from multiprocessing.connection import wait

started = time.perf_counter()
cases = [json.loads(line) for line in open(sys.argv[1])]
running, passed = {}, 0
while cases or running:
    while cases and len(running) < int(sys.argv[2]):
        case = cases.pop(0)
        program = "{prompt}{canonical_solution}\\n{test}\\ncheck({entry_point})".format(**case)
        process = multiprocessing.get_context("fork").Process(target=exec, args=(program, {}))
        process.start()
        running[process.sentinel] = process
    for sentinel in wait(running):
        process = running.pop(sentinel)
        process.join()
        passed += process.exitcode == 0
print(json.dumps([passed, (time.perf_counter() - started) * 1000]))
"""


def rows():
    name, cases = _cases()
    with tempfile.TemporaryDirectory() as folder:
        suite, home = Path(folder, "suite.jsonl"), Path(folder, "home")
        suite.write_text("".join(f"{json.dumps(case)}\n" for case in cases))

        def peer():
            command = [sys.executable, "-c", PEER_PROGRAM, suite, str(WORKERS)]
            passed, milliseconds = json.loads(subprocess.check_output(command))
            assert passed == len(cases)
            return milliseconds

        with Runwright(home=home, eval_workers=WORKERS) as client:
            solved = client.evals.run(suite, samples=suite).passed
            yield Row(f"{name}: solutions that pass", solved, "", must=at_least(len(cases)))
            empty = [{"task_id": case["task_id"], "completion": "    pass\n"} for case in cases]
            unsolved = client.evals.run(suite, samples=empty).passed
            yield Row(f"{name}: bodies of `pass` that pass", unsolved, "", must=at_most(0))

            def ours():
                assert client.evals.run(suite, samples=suite).passed == len(cases)

            warm, floor = medians(ours, peer, rounds=7, warmup=1)
            yield Row(f"{name}: scoring", warm, peer=floor, peer_name=PEER, must=within(2))

        def our_command():
            flags = ["--samples", suite, "--home", home, "--eval-workers", str(WORKERS)]
            command = [sys.executable, "-m", "runwright", "eval", suite, *flags]
            subprocess.run(command, check=True, capture_output=True)

        def peer_command():
            peer()

        cold, floor = medians(our_command, peer_command, rounds=5, warmup=1)
        yield Row(f"{name}: the same, as a whole command", cold, peer=floor, peer_name=PEER)


def _cases():
    if path := os.environ.get("BENCH_HUMANEVAL"):
        with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
            return "HumanEval", [json.loads(line) for line in file]
    return "generated suite", [
        {
            "task_id": f"generated/{power}",
            "prompt": f'def total(n):\n    """The sum of i ** {power} for i below n."""\n',
            "entry_point": "total",
            "canonical_solution": f"    return sum(i ** {power} for i in range(n))\n",
            "test": f"def check(f):\n    assert f(500) - f(499) == 499 ** {power}\n",
        }
        for power in range(GENERATED_CASES)
    ]
