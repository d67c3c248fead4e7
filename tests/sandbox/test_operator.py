"""The operator's flags, the choice of jail, and the limit on live kernels."""

import asyncio
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from runwright import InvalidInput, LimitExceeded, Unavailable
from runwright.sandbox.broker import Broker
from runwright.sandbox.jails import NoJail
from runwright.sandbox.output import Output
from runwright.sandbox.selection import self_test
from runwright.settings import load_settings

pytestmark = pytest.mark.anyio

ME = Broker("me")


async def test_flags_widen_the_jail(make_sandbox, jail, tmp_path, monkeypatch):
    for name in ("in", "out", "work"):
        (tmp_path / name).mkdir()
    (tmp_path / "in" / "a").write_text("1")
    monkeypatch.setenv("PASSED", "2")
    sandbox = make_sandbox(
        sandbox=jail,
        mount=[f"{tmp_path}/in", f"{tmp_path}/out:rw"],
        workdir=tmp_path / "work",
        pass_env=["PASSED"],
        allow_network=True,
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        source = f"""import os, pathlib, socket
socket.create_connection(('localhost', {listener.getsockname()[1]}))
pathlib.Path('../out/b').write_text(open('../in/a').read() + os.environ['PASSED'])
pathlib.Path('c').write_text('3')"""
        assert (await sandbox.run_python("n", source, broker=ME)).stderr == ""
    assert (tmp_path / "out/b").read_text() + (tmp_path / "work/c").read_text() == "123"


async def test_a_mount_around_the_home_does_not_open_it(make_sandbox, jail, tmp_path, home):
    home.mkdir()
    for folder in (tmp_path, home):
        (folder / "file").write_text("text")
    sandbox = make_sandbox(sandbox=jail, mount=[f"{tmp_path}:rw"])
    for folder, readable in ((tmp_path, True), (home, False)):
        assert (await sandbox.run_plan(f"open('{folder}/file')", broker=ME)).success == readable


async def test_a_refusal_says_what_the_operator_can_allow(make_sandbox, jail, tmp_path):
    (mounted := tmp_path / "mounted").mkdir()
    with closing(sqlite3.connect(mounted / "wal.db")) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE t (n)")
    sandbox = make_sandbox(sandbox=jail, mount=[str(mounted)])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        advice = {
            f"import socket; socket.create_connection({listener.getsockname()})": "--allow-network",
            f"open('{mounted}/new', 'w')": "--mount DIR:rw",
            f"import sqlite3 as s; s.connect('{mounted}/wal.db').execute('SELECT n FROM t')": "WAL",
            "open('/etc/passwd')": "add one with --mount DIR",
        }
        for source, flag in advice.items():
            assert (
                flag in (await sandbox.run_python("n", source, broker=ME)).stderr.splitlines()[-1]
            )
            assert flag in (await sandbox.run_plan(source, broker=ME)).error.splitlines()[-1]
    assert "operator" not in (await sandbox.run_plan(f"open('{mounted}/no')", broker=ME)).error


async def test_git_commits_in_a_mounted_repository(make_sandbox, jail, tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path / "repo"], check=True)
    sandbox = make_sandbox(sandbox=jail, workdir=tmp_path / "repo")
    source = "!echo 1 > a && git add a && git commit -qm first && git log --format='%an %s'"
    result = await sandbox.run_python("n", source, broker=ME)
    assert (result.stdout, result.notice) == ("runwright first\n", None)
    failed = await sandbox.run_python("n", "!git commit -qm second", broker=ME)
    assert (failed.exit_code, failed.notice) == (0, "`!git commit -qm second` exited with code 1.")


async def test_a_missing_mount_is_named(make_sandbox, tmp_path):
    with pytest.raises(InvalidInput, match="nowhere doesn't exist"):
        await make_sandbox(mount=[f"{tmp_path}/nowhere"]).run_plan("", broker=ME)


async def test_a_guest_cannot_change_a_shared_device(make_sandbox, jail):
    body = "import os\nopen('/dev/null', 'w').write('x')\nos.chmod('/dev/null', 0o666)"
    assert "line 3" in (await make_sandbox(sandbox=jail).run_plan(body, broker=ME)).error


async def test_the_self_test_fails_a_jail_that_holds_nothing(home):
    home.mkdir()
    problem = await self_test(load_settings(home=home), NoJail())
    assert "read a file and write a file and open a connection" in problem


async def test_with_no_working_jail_no_code_runs(make_sandbox):
    foreign = "seatbelt" if sys.platform == "linux" else "landlock"
    with pytest.raises(Unavailable, match="RUNWRIGHT_SANDBOX=auto"):
        await make_sandbox(sandbox=foreign).run_plan("", broker=ME)


async def test_the_least_recently_used_kernel_goes_and_its_variables_come_back(make_sandbox):
    sandbox = make_sandbox(max_kernels=2)
    for name in "abac":
        await sandbox.run_python(name, "x = 1; rows = (n for n in [1])", broker=ME)
    assert (await sandbox.run_python("a", "x", broker=ME)).notice is None
    evicted = await sandbox.run_python("b", "x", broker=ME)
    assert (evicted.value, evicted.lost) == ("1", ["rows"]) and "Lost: rows." in evicted.notice
    assert (await sandbox.run_python("b", "1", broker=ME)).notice is None


async def test_a_running_cell_is_not_stopped_to_make_room(make_sandbox):
    sandbox, output = make_sandbox(max_kernels_per_user=1), Output(1000)
    source = "import time; print(1); time.sleep(99)"
    busy = asyncio.create_task(sandbox.run_python("a", source, broker=ME, output=output))
    while not output.stdout.size:
        await asyncio.sleep(0.01)
    with pytest.raises(LimitExceeded, match="PER_USER"):
        await sandbox.run_python("b", "", broker=ME)
    assert (await sandbox.run_python("c", "1", broker=Broker("other"))).value == "1"
    await sandbox.delete("a")
    assert (await busy).stopped and not sandbox.workspace("a").root.exists()


async def test_a_deleted_notebooks_cell_is_stopped_also_on_a_busy_host(make_sandbox):
    sandbox, output = make_sandbox(), Output(1000)
    source = "import time; print(1); time.sleep(99)"
    busy = asyncio.create_task(sandbox.run_python("a", source, broker=ME, output=output))
    while not output.stdout.size:
        await asyncio.sleep(0.01)
    deleting = asyncio.create_task(sandbox.delete("a"))
    while not deleting.done():
        time.sleep(0.05)  # Holds up the loop, so the kill overtakes the stop.
        await asyncio.sleep(0)
    result = await busy
    assert (result.stopped, result.stderr) == (True, "Stopped.\n")


async def test_plans_have_the_plan_packages(make_sandbox):
    sandbox = make_sandbox(plan_packages=["tomli-w"])
    body = "import tomli_w\nreturn tomli_w.dumps({'a': 1})"
    assert (await sandbox.run_plan(body, broker=ME)).result == "a = 1\n"


HOST = """
import asyncio, sys
from runwright.sandbox.broker import Broker
from tests.support.cells import CellSandbox
from runwright.settings import load_settings
async def main():
    sandbox = CellSandbox(load_settings(home=sys.argv[1], sandbox=sys.argv[2]))
    source = "import subprocess; subprocess.Popen(['sleep', '99'], start_new_session=True)"
    await sandbox.run_python("n", source, broker=Broker("me"))
    await sandbox.run_plan("", broker=Broker("me"))
    print(flush=True)
    await sandbox.run_python("n", "while True: pass", broker=Broker("me"))
asyncio.run(main())
"""


async def test_no_guest_outlives_a_killed_host(home, jail):
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", HOST, home, jail, stdout=-1)
    await host.stdout.readline()
    guests = psutil.Process(host.pid).children(recursive=True)
    host.kill()
    await host.wait()
    assert len(guests) >= 4
    assert psutil.wait_procs(guests, timeout=20)[1] == []
