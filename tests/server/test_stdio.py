"""`serve` as a child process: a clean wire, and a clean end."""

import json
import signal
import subprocess

import psutil
import pytest

from benchmarks.harness.stdio import RawClient
from tests.server.sample import SAMPLE
from tests.support.server import RUNWRIGHT, environment, run_cli

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def send(server, **message):
    server.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
    server.stdin.flush()


def test_stray_output_and_stray_input_leave_the_wire_clean(home):
    with subprocess.Popen([*SAMPLE, "serve"], env=environment(home), **PIPES) as server:
        client = RawClient(server)  # It fails on any line that is not JSON.
        server.stdin.write(b"\r\nnot json\n\xff\xfe\n")
        assert client.call("trouble", kind="noise") == {"value": None}
        output, errors = server.communicate(timeout=60)
    assert (server.returncode, output, errors.count(b"noise")) == (0, b"", 3)


@pytest.mark.parametrize("ending", ["end of input", signal.SIGTERM, signal.SIGINT])
def test_it_ends_with_its_kernels_while_a_cell_runs(home, ending):
    with subprocess.Popen([*RUNWRIGHT, "serve"], env=environment(home), **PIPES) as server:
        client = RawClient(server)
        notebook = client.call("notebook_create", title="T", language="python")["session"]
        cell = {"sessionId": notebook["sessionId"], "type": "code", "run": True}
        client.call("cell_create", **cell, content="import time")
        endless = {"name": "cell_create", "arguments": {**cell, "content": "time.sleep(600)"}}
        send(
            server,
            id="endless",
            method="tools/call",
            params=endless | {"_meta": {"progressToken": 1}},
        )
        assert json.loads(server.stdout.readline())["method"] == "notifications/progress"
        children = psutil.Process(server.pid).children(recursive=True)
        assert children
        if ending == "end of input":
            server.stdin.close()
        else:
            server.send_signal(ending)
        server.wait(20)
        assert psutil.wait_procs(children, timeout=20)[1] == []
        assert (server.stderr.read().decode(), server.returncode) == ("", 0)


def test_requests_that_are_piped_in_get_their_answers(home, gate):
    gate.open()
    client = {"name": "pipe", "version": "1"}
    opening = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    calls = [("initialize", opening), ("tools/call", {"name": "gate", "arguments": gate.arguments})]
    lines = [
        json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
        for number, (method, params) in enumerate(calls)
    ]
    piped = "\ufeff" + "\r\n".join(lines)
    output = subprocess.check_output(
        [*SAMPLE, "serve"], input=piped.encode(), env=environment(home)
    )
    _, answer = map(json.loads, output.splitlines())
    assert answer["result"]["structuredContent"] == {"value": "through"}


def test_an_unknown_toolset_is_bad_input(home):
    refused = run_cli(home, "serve", "--toolsets", "cod")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "cod." in refused.stderr and "notebooks" in refused.stderr


def test_a_line_over_the_limit_is_refused_at_once_and_not_kept(home):
    env = environment(home, notebook_size_limit=100_000, body_limit=1024)
    with subprocess.Popen([*SAMPLE, "serve"], env=env, **PIPES) as server:
        client = RawClient(server)
        memory = psutil.Process(server.pid).memory_info
        before = memory().rss
        server.stdin.write(b'{"id": 7, "params": {"id": 8, "text": "' + b"x" * 300_000)
        server.stdin.flush()
        refusal = json.loads(server.stdout.readline())
        assert refusal["id"] == 7 and "101,024 bytes" in refusal["error"]["message"]
        for _ in range(200):
            server.stdin.write(b"x" * 2**20)
        assert memory().rss < before + 100 * 2**20
        server.stdin.write(b"\n")
        send(server, method="ping", params={"id": 8, "text": "x" * 300_000}, id="last")
        refusal = json.loads(server.stdout.readline())
        assert (refusal["id"], refusal["error"]["code"]) == (None, -32700)
        assert "101,024 bytes" in refusal["error"]["message"]
        assert client.request("tools/list")["tools"]
