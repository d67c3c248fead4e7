"""`ask` shows an answer while it is written, and gives stdout only the final one."""

import contextlib
import os
import pty
import subprocess
import threading

import pytest

from runwright.testing import Answer, ModelServer
from tests.support.server import RUNWRIGHT, environment


@pytest.mark.parametrize("open_stderr", [os.pipe, pty.openpty], ids=["pipe", "terminal"])
@pytest.mark.usefixtures("cold_start")
def test_text_is_seen_before_the_model_ends_and_a_lost_start_stays_off_stdout(home, open_stderr):
    gate = threading.Event()
    reading, writing = open_stderr()
    with ModelServer() as server, open(reading, "rb", buffering=0) as stderr:
        server.queue(Answer("A false start\x1b[2J", rest="!", gate=gate, drop=True), "The answer")
        env = environment(home, server.env | {"TERM": "xterm"}, retry_delay=0)
        with subprocess.Popen(
            [*RUNWRIGHT, "ask", "Say it"], env=env, stdout=subprocess.PIPE, stderr=writing
        ) as process:
            os.close(writing)
            shown = b""
            while b"A false start" not in shown and (more := stderr.read(4096)):
                shown += more
            gate.set()
            draining = threading.Thread(target=_drain, args=[stderr])
            draining.start()
            assert process.stdout.read() == b"The answer\n"
        draining.join()
    assert b"A false start" in shown and b"\x1b[2J" not in shown


def test_a_task_that_powershell_piped_in_reaches_the_model_as_text(home):
    with ModelServer() as server:
        server.queue("Done")
        task = "Grüße\r\nan alle".encode("utf-16")
        env = environment(home, server.env)
        subprocess.run([*RUNWRIGHT, "ask", "-q"], env=env, input=task, check=True)
        assert "Grüße\\nan alle" in str(server.requests)


def _drain(stream):
    with contextlib.suppress(OSError):  # How a terminal ends.
        stream.readall()
