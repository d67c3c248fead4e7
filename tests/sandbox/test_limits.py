"""Limits count what is used, and name their flag. `test_contract.py` has the hogs."""

import asyncio
import os
import subprocess
import uuid

import psutil
import pytest

from runwright.sandbox.broker import Broker
from runwright.sandbox.guest import processes
from runwright.settings import load_settings

pytestmark = pytest.mark.anyio

ME = Broker("me")
MIB = 2**20


def running(mark):
    return [
        each for each in psutil.process_iter(["cmdline"]) if mark in (each.info["cmdline"] or [])
    ]


def run_node(sandbox, source, **options):
    async def sources(_name):
        return source

    return sandbox.run_script("n", "a.js", sources, broker=ME, **options)


async def test_what_is_reserved_or_mapped_from_a_file_does_not_count(make_sandbox, jail):
    sandbox = make_sandbox(sandbox=jail, memory_limit=256 * MIB)
    source = """
import mmap, threading
open("big", "wb").truncate(400 << 20)
with open("big", "rb") as file:
    mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
reserved = mmap.mmap(-1, 1 << 30, mmap.MAP_PRIVATE)
end = threading.Event()
for _ in range(300): threading.Thread(target=end.wait).start()
end.set()
mapped.find(b"x")
"""
    assert (await sandbox.run_python("n", source, broker=ME, timeout=120)).value == "-1"


async def test_a_fast_allocation_is_ended_long_before_it_is_done(make_sandbox, jail):
    sandbox = make_sandbox(sandbox=jail, memory_limit=256 * MIB)
    source = "hog = []\nfor n in range(40): hog.append(b'x' * 10**8); print(n)"
    result = await sandbox.run_python("n", source, broker=ME, timeout=120)
    assert "--memory-limit" in result.stderr and len(result.stdout.split()) < 20


async def test_code_is_ended_before_the_machine_runs_out(make_sandbox):
    sandbox = make_sandbox(memory_reserve=2**50)
    assert (await sandbox.run_plan("return 1", broker=ME)).result == 1
    assert "--memory-reserve" in (await sandbox.run_plan("x = b'x' * 10**9", broker=ME)).error
    score = await sandbox.run_plan("return open('/proc/self/oom_score_adj').read()", broker=ME)
    assert score.result == "1000\n"


def test_the_default_memory_follows_the_machine():
    assert load_settings().memory_limit >= 2048 * MIB
    assert load_settings().memory_limit <= max(2048 * MIB, psutil.virtual_memory().total / 2)


async def test_a_detached_process_counts_with_the_others(make_sandbox, jail):
    sandbox = make_sandbox(sandbox=jail, memory_limit=256 * MIB)
    hog = "import sys, time; x = b'x' * (150 << 20); open('full', 'w'); time.sleep(99)"
    source = f"""
import os, time
os.system('''setsid python -c "{hog}" &''')
while not os.path.exists("full"): time.sleep(0.01)
x = b"x" * (150 << 20)
"""
    assert "--memory-limit" in (await sandbox.run_python("n", source, broker=ME)).stderr


async def test_a_timeout_ends_what_its_cell_detached_and_nothing_older(make_sandbox, jail):
    sandbox = make_sandbox(sandbox=jail)
    old, new, node = (str(uuid.uuid4().int % 10**8) for _ in range(3))
    await sandbox.run_python("n", f"!setsid sleep {old} &", broker=ME)
    python = f"import os, time\nos.system('setsid sleep {new} &')\ntime.sleep(99)"
    script = (
        "import {spawn} from 'child_process';"
        f"spawn('sh', ['-c', 'sleep {node} &'], {{detached: true, stdio: 'inherit'}});"
        "setInterval(() => {}, 99)"
    )
    for mark, work in (
        (new, lambda stop: sandbox.run_python("n", python, broker=ME, stop=stop)),
        (node, lambda stop: run_node(sandbox, script, stop=stop)),
    ):
        task = asyncio.create_task(work(stop := asyncio.Event()))
        while not running(mark):
            await asyncio.sleep(0.05)
        stop.set()
        assert (await task).stopped and not running(mark) and running(old)


def test_psutil_tells_the_same_as_proc():
    """macOS has only psutil."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert child.pid in processes._children_by_scan([])(os.getpid())
        assert processes._state_by_psutil(child.pid).is_running
        assert processes._resident_by_psutil(child.pid) >= processes.memory_used([child.pid], 2**40)
    assert not processes._state_by_psutil(child.pid).is_running
