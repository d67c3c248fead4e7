"""The server's home is a small file system of its own, in a private mount namespace."""

import json
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.harness.stdio import RawClient, runwright
from tests.support.server import RUNWRIGHT, environment

MOUNT_AND_RUN = 'mount -t tmpfs -o size=8m none "$RUNWRIGHT_HOME" && exec "$@"'


@pytest.fixture
def server(home):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    home.mkdir()
    command = ["unshare", "--mount", "sh", "-c", MOUNT_AND_RUN, "sh", *RUNWRIGHT, "serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(home), **pipes) as process:
        yield process


def test_a_full_disk_is_a_clear_error_and_loses_nothing_acknowledged(server, home, tmp_path):
    client = RawClient(server)
    disk = Path(f"/proc/{server.pid}/root{home}")
    (disk / "ballast").write_bytes(bytes(4 * 1024 * 1024))
    session_id = client.call("notebook_create", title="Full")["session"]["sessionId"]
    acknowledged = []

    def add_cell():
        """Gives the refusal, if there is one."""
        content = f"{len(acknowledged)} " + "text " * 20_000
        arguments = {"sessionId": session_id, "type": "markdown", "content": content}
        result = client.request("tools/call", name="cell_create", arguments=arguments)
        if result["isError"]:
            return json.loads(result["content"][0]["text"])["error"]
        acknowledged.append(content)
        return None

    def contents(reader):
        return [
            cell["content"] for cell in reader.call("notebook_open", sessionId=session_id)["cells"]
        ]

    refusal = next(filter(None, (add_cell() for _ in range(200))))
    assert "disk is full" in refusal
    assert len(acknowledged) > 5
    assert contents(client) == acknowledged

    # What a crash at this moment would leave on the disk.
    server.send_signal(signal.SIGSTOP)
    copy = tmp_path / "copy"
    copy.mkdir()
    try:
        for name in ("runwright.db", "runwright.db-wal"):
            shutil.copy(disk / name, copy)
    finally:
        server.send_signal(signal.SIGCONT)
    with runwright(home=copy) as restarted:
        assert contents(restarted) == acknowledged
    with closing(sqlite3.connect(copy / "runwright.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]

    (disk / "ballast").unlink()
    assert add_cell() is None
    assert contents(client) == acknowledged


def test_deleting_frees_a_full_disk(server, home):
    client = RawClient(server)
    disk = Path(f"/proc/{server.pid}/root{home}")
    empty, large = (
        client.call("notebook_create", title=name)["session"]["sessionId"] for name in "ab"
    )
    client.call("file_put", sessionId=large, path="data", content="x" * 2**21)

    def rename():
        arguments = {"sessionId": large, "title": "Renamed"}
        return not client.request("tools/call", name="notebook_update", arguments=arguments)[
            "isError"
        ]

    for number, session_id in enumerate((empty, large)):
        with pytest.raises(OSError, match="No space"):
            (disk / f"ballast{number}").write_bytes(bytes(8 * 2**20))
        assert not all(rename() for _ in range(200))
        client.call("notebook_delete", sessionId=session_id)
    assert client.call("notebook_list")["total"] == 0
    assert client.call("notebook_create", title="Room again")["success"]
