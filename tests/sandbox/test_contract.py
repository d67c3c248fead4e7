"""One contract for each Linux jail, as root and as an ordinary user."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from functools import cache
from pathlib import Path

import pytest

from runwright.sandbox.jails.scratch import remove_trees
from tests.support.users import NOBODY, as_ordinary_user

CONTRACT = Path(__file__).with_name("contract.py")
# The older versions of Landlock lean on seccomp for signals and truncation.
JAILS = ["bubblewrap", "landlock", "landlock 2"]

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("node"), reason="Linux, Node"),
    pytest.mark.parametrize("who", ["root", "ordinary"]),
]


@cache
def report(jail, who):
    if who == "root" and os.geteuid() != 0:
        pytest.skip("needs root")
    if jail == "bubblewrap" and not shutil.which("bwrap"):
        pytest.skip("no bubblewrap")
    name, *version = jail.split()
    folder, secret = Path(tempfile.mkdtemp()), uuid.uuid4().hex
    command = [sys.executable, CONTRACT, name, folder, *version]
    if who == "ordinary" and os.geteuid() == 0:
        os.chown(folder, NOBODY, NOBODY)
        command = as_ordinary_user(command)
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder / "user"), "CANARY": secret}
    environment["PYTHONPATH"] = str(CONTRACT.parents[2])  # For `tests.support`.
    try:
        ran = subprocess.run(command, env=environment, capture_output=True, text=True, cwd="/")
    finally:
        remove_trees(folder)
    assert ran.returncode == 0, ran.stderr
    found = json.loads(ran.stdout)
    assert (found["uid"] == 0) == (who == "root")
    return found | {"secret": secret}


def test_with_no_jail_every_attempt_succeeds(who):
    escapes = report("none", who)["escapes"]
    assert len(escapes) > 50
    assert [name for name, escaped in escapes.items() if not escaped] == []


@pytest.mark.parametrize("jail", JAILS)
def test_no_attempt_gets_out(jail, who):
    found = report(jail, who)
    assert found["escapes"] == dict.fromkeys(report("none", who)["escapes"], False)
    assert found["secret"] not in json.dumps(found["environment"])


@pytest.mark.parametrize("jail", JAILS)
def test_a_hog_ends_its_own_cell_only(jail, who):
    found = report(jail, who)
    causes = {
        "memory": "--memory-limit",
        "shared_memory": "--memory-limit",
        "loop": "--cell-timeout",
        "processes": "--process-limit",
        "detached_processes": "--process-limit",
        "file_size": "--file-size-limit",
    }
    for name, (error, kept) in found["hogs"].items():
        assert causes[name.partition(":")[2]] in error, (name, error)
        assert kept == "42", name
    assert found["sleepers"] == 0
