"""A terminal in tmux, and a network from which nothing can leave."""

import contextlib
import ctypes
import os
import subprocess
import time

import psutil

from tests.support.server import PATIENCE_SECONDS

CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def only_loopback():
    """Moves this thread, and all that it starts, into a network namespace of its own."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as before:
        if libc.unshare(CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "No network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(before.fileno(), CLONE_NEWNET) == 0


class Terminal:
    """Runs a command on a tmux server of its own, with only the given variables."""

    def __init__(self, command, cwd, env, columns=80, rows=24):
        self._env = env
        self._name = f"runwright-{os.getpid()}-{time.monotonic_ns()}"
        # In a PID namespace, the command's daemons end with it.
        contained = ["unshare", "--pid", "--kill-child", "--mount-proc", *command]
        size = ["-x", str(columns), "-y", str(rows)]
        stay = ["start-server", ";", "set", "-g", "remain-on-exit", "on", ";"]
        self._tmux(*stay, "new-session", "-d", *size, "-c", cwd, *contained)

    def screen(self):
        return self._tmux("capture-pane", "-p")

    def wait_for(self, text):
        """Gives the screen once it shows the text."""
        return self.wait_until(lambda: text in (screen := self.screen()) and screen)

    def wait_until(self, probe, seconds=0):
        """Gives the probe's first true result. `seconds` is how long that is meant to take."""
        deadline = time.monotonic() + seconds + PATIENCE_SECONDS
        while not (found := probe()):
            assert time.monotonic() < deadline, self.screen()
            time.sleep(0.1)
        return found

    def press(self, *keys):
        self._tmux("send-keys", *keys)

    def press_and_see(self, key):
        """Presses a key, and waits until the lower half of the screen has changed."""

        def lower_half():
            lines = self.screen().splitlines()
            return lines[len(lines) // 2 :]

        before = lower_half()
        self.press(key)
        self.wait_until(lambda: lower_half() != before)

    def close(self):
        server = psutil.Process(int(self._tmux("display-message", "-p", "#{pid}")))
        for process in server.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._tmux("kill-server")

    def _tmux(self, *words):
        command = ["tmux", "-u", "-f", os.devnull, "-L", self._name, *map(str, words)]
        return subprocess.check_output(command, env=self._env, text=True)
