"""A guest can signal its own processes and no others, also where Landlock has no rule for that."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest

from runwright.sandbox.broker import Broker
from runwright.sandbox.jails import landlock
from runwright.sandbox.output import Output
from runwright.settings import load_settings
from tests.support.cells import CellSandbox

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="Landlock")]

ME = Broker("me")
PRELUDE = """
import asyncio, concurrent.futures, ctypes, errno, fcntl, multiprocessing, os, signal, subprocess
import threading
def sleeper(**options): return subprocess.Popen(['sleep', '600'], **options)
def outcome(action, *arguments, **options):
    try: action(*arguments, **options)
    except Exception as error: return type(error).__name__
"""
# Each with what plain Python prints.
PROGRAMS = {
    "pool": (
        "with multiprocessing.Pool(2) as pool:\n"
        "    pool.apply_async(signal.pause); print(pool.map(abs, [-1]))",
        "[1]",
    ),
    "broken executor": (
        "with concurrent.futures.ProcessPoolExecutor(2) as pool:\n"
        "    jobs = pool.submit(signal.pause), pool.submit(os._exit, 1)\n"
        "    print(outcome(jobs[0].result))",
        "BrokenProcessPool",
    ),
    "timeout": ("print(outcome(subprocess.run, ['sleep', '600'], timeout=0.01))", "TimeoutExpired"),
    "asyncio": (
        "child = await asyncio.create_subprocess_exec('sleep', '600')\n"
        "child.terminate(); print(await child.wait())",
        "-15",
    ),
    "from a thread": (
        "child = sleeper(); threading.Thread(target=child.kill).start(); print(child.wait())",
        "-9",
    ),
    "detached group": (
        "child = subprocess.Popen('sleep 600 & echo; wait', shell=True, stdout=-1,"
        " start_new_session=True)\n"
        "child.stdout.readline(); os.killpg(child.pid, 9)\n"
        "print(child.stdout.read(), child.wait())",
        "b'' -9",
    ),
    "own group": (
        "print(subprocess.call('kill -TERM -$$; sleep 600', shell=True, start_new_session=True))",
        "-15",
    ),
    "by a shell": ("child = sleeper(); os.system(f'kill {child.pid}'); print(child.wait())", "-15"),
    "timeout command": ("print(subprocess.call(['timeout', '0.01', 'sleep', '600']))", "124"),
    "itself": (
        "got = []; signal.signal(signal.SIGUSR1, lambda *_: got.append(1))\n"
        "os.kill(os.getpid(), signal.SIGUSR1); signal.raise_signal(signal.SIGUSR1); print(got)",
        "[1, 1]",
    ),
    "errors": (
        "child = sleeper()\n"
        "print(outcome(os.kill, child.pid, 0), outcome(os.kill, child.pid, 99))\n"
        "child.kill(); child.wait(); print(outcome(os.kill, child.pid, 0))",
        "None OSError\nProcessLookupError",
    ),
}


@pytest.fixture(scope="module")
async def old(tmp_path_factory):
    """Landlock as Linux 6.8 has it."""
    with pytest.MonkeyPatch.context() as patch:
        abi = min(4, landlock.kernel_abi())
        patch.setattr(landlock, "kernel_abi", lambda: abi)
        sandbox = CellSandbox(
            load_settings(home=tmp_path_factory.mktemp("home"), sandbox="landlock")
        )
        yield sandbox
        await sandbox.aclose()


@pytest.mark.parametrize("name", PROGRAMS)
async def test_cells_and_plans_signal_their_own_processes(old, name):
    source, printed = PROGRAMS[name]
    cell = await old.run_python("n", PRELUDE + source, broker=ME, timeout=30)
    assert (cell.stdout, cell.stderr) == (printed + "\n", "")
    plan = await old.run_plan(PRELUDE + source, broker=ME, timeout=30)
    assert (plan.logs, plan.error) == (printed + "\n", None)


@pytest.mark.skipif(not shutil.which("node"), reason="no Node")
async def test_node_kills_its_child_but_not_the_notebooks_kernel(old):
    kernel = (await old.run_python("n", "import os; os.getpid()", broker=ME)).value

    async def sources(_name):
        return f"""
import {{ spawn }} from 'child_process';
try {{ process.kill({kernel}, 0) }} catch (error) {{ console.log(error.code) }}
spawn('sleep', ['600']).on('exit', (_, signal) => console.log(signal)).kill();"""

    result = await old.run_script("n", "a.js", sources, broker=ME, timeout=30)
    assert (result.stdout, result.stderr) == ("EPERM\nSIGTERM\n", "")


async def test_no_other_process_gets_a_signal(old):
    neighbour = (await old.run_python("other", "import os; os.getpid()", broker=ME)).value
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as outside:
        source = f"""
print(*(outcome(os.kill, pid, 0) for pid in (os.getppid(), {neighbour})))
print(outcome(os.kill, {outside.pid}, 9), outcome(os.killpg, {outside.pid}, 9))
print(outcome(fcntl.fcntl, os.pipe()[0], fcntl.F_SETOWN, {outside.pid}))
print(ctypes.CDLL(None).tgkill({outside.pid}, {outside.pid}, 9))"""
        result = await old.run_python("n", PRELUDE + source, broker=ME)
    refused = "PermissionError"
    assert result.stdout.split() == [*[refused] * 3, "ProcessLookupError", refused, "-1"]
    assert outside.returncode == 0


async def test_a_guest_has_no_listener_and_no_ioctls_on_files(old):
    source = """
import pyseccomp
links = [f'/proc/self/fd/{n}' for n in range(100)]
print(any('seccomp' in os.readlink(link) for link in links if os.path.islink(link)))
libc = ctypes.CDLL(None, use_errno=True)
libc.syscall(pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, 'seccomp'), 1, 8, None)
print(errno.errorcode[ctypes.get_errno()])
block_size = 2
print(outcome(fcntl.ioctl, os.open('.', os.O_RDONLY), block_size, bytes(8)))"""
    result = await old.run_python("n", PRELUDE + source, broker=ME)
    assert result.stdout.split() == ["False", "EPERM", "OSError"], result.stderr


async def test_a_cell_that_signals_without_end_can_be_stopped(old):
    source, output, stop = (
        "print(1)\nwhile True: os.kill(os.getpid(), 0)",
        Output(9999),
        asyncio.Event(),
    )
    running = asyncio.create_task(
        old.run_python("n", PRELUDE + source, broker=ME, output=output, stop=stop)
    )
    while not output.stdout.size:
        await asyncio.sleep(0.01)
    stop.set()
    assert (await running).stopped


IN_A_CONTAINER = """
import asyncio, json, sys, pyseccomp
from runwright.sandbox.broker import Broker
from runwright.sandbox.jails import landlock
from runwright.app import App
from runwright.settings import load_settings
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.add_rule(pyseccomp.NOTIFY, "acct")
rules.load()
landlock.kernel_abi = lambda: 4
async def main():
    sandbox = App(load_settings(home=sys.argv[1], sandbox="landlock")).sandbox
    source = "import os; print(1); os.kill(os.getppid(), 0)"
    plan = await sandbox.run_plan(source, broker=Broker(""))
    await sandbox.aclose()
    print(json.dumps([plan.logs, plan.error]))
asyncio.run(main())
"""


def test_where_the_listener_is_taken_code_runs_and_sends_no_signals(home):
    logs, error = json.loads(subprocess.check_output([sys.executable, "-c", IN_A_CONTAINER, home]))
    assert logs == "1\n" and "Function not implemented" in error
