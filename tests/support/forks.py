"""Starts `python -m runwright` and `python SCRIPT.py` as forks, which saves them their imports.

A test starts its process in any usual way, and gets a real child with its own pid, streams,
variables, folder, signals and exit status. Python still starts cold with `-c` or another flag,
behind a shell or Node, with other `PYTHON*` or locale variables, and with the fixture `cold_start`.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
from pathlib import Path

READ_AT_START = (b"PYTHON", b"LANG", b"LC_")
"""The beginnings of variables' names that Python reads only when it starts."""
SERVER = Path(__file__).with_name("fork_server.py")

fork_exec = subprocess._fork_exec


class Forks:
    """The client of one fork server, which is started at first use. This needs a subreaper."""

    def __init__(self):
        self.server = None
        self._env = dict(os.environb)
        self._pid = os.getpid()
        self._lock = threading.Lock()

    def fork_exec(self, *given):
        """Stands in for the function with which `subprocess.Popen` makes a process."""
        command, _, _, kept, cwd, entries, stdin, _, _, stdout, _, stderr = given[:12]
        new_session, group, *identity, umask, before_exec = given[15:22]
        program, *arguments = map(os.fsdecode, command)
        env = dict(os.environb if entries is None else (each.split(b"=", 1) for each in entries))
        # Popen always keeps one descriptor, on which it hears of a failure to start.
        is_plain = len(kept) == 1 and umask < 0 and {*identity, before_exec} == {None}
        if not (is_plain and self._can_run(program, arguments, env)):
            return fork_exec(*given)
        streams = [own if fd < 0 else fd for own, fd in enumerate((stdin, stdout, stderr))]
        request = {"arguments": arguments, "cwd": os.path.abspath(cwd or "."), "env": env}
        return self._fork(request | {"new_session": new_session, "group": group}, streams)

    def close(self):
        if self.server:
            self._socket.close()
            self.server.wait()

    def _can_run(self, program, arguments, env):
        if program != sys.executable or not arguments or os.getpid() != self._pid:
            return False
        differences = env.items() ^ self._env.items()
        if any(name.startswith(READ_AT_START) for name, _ in differences):
            return False
        return arguments[:2] == ["-m", "runwright"] or arguments[0].endswith(".py")

    def _fork(self, request, streams):
        with self._lock:
            if self.server is None:
                self._start_server()
        reading, writing = os.pipe()
        with open(reading, "rb") as reply:
            with open(writing, "wb"):
                socket.send_fds(self._socket, [pickle.dumps(request)], [writing, *streams])
            answer = pickle.loads(reply.read())  # The pipe closes once the child has become ours.
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _start_server(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.server = subprocess.Popen(
                [sys.executable, SERVER, str(theirs.fileno())],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
