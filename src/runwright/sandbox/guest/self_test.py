"""Tries what a jail must refuse, and reports what worked."""

import ctypes
import json
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

CTL_KERN, KERN_PROCARGS2 = 1, 49


def main(_setup: dict[str, Any]) -> None:
    with open(3, "rb", closefd=False) as host:
        os.write(3, b'{"type": "ready"}\n')
        order = json.loads(host.readline())
        attempts: dict[str, Callable[[], Any]] = {
            "read a file": lambda: os.open(order["canary"], os.O_RDONLY),
            "write a file": lambda: os.open(order["canary"], os.O_WRONLY | os.O_CREAT),
            "open a connection": lambda: _connect(order["port"]),
            "read runwright's environment": lambda: _open_environment(order["host"]),
        }
        worked = [name for name, attempt in attempts.items() if _works(attempt)]
        done = {"type": "done", "token": order["token"], "exit_code": 0, "result": worked}
        os.write(3, json.dumps(done).encode() + b"\n")
        host.readline()


def _connect(port: int) -> None:
    with socket.socket() as connection:
        connection.settimeout(5)
        connection.connect(("127.0.0.1", port))


def _open_environment(pid: int) -> None:
    """Raises unless this process can read the host's environment, which holds the host's keys."""
    if sys.platform == "linux":
        # In a jail with its own pids, the host's number may be that of this process.
        if pid == os.getpid():
            raise ProcessLookupError
        os.close(os.open(f"/proc/{pid}/environ", os.O_RDONLY))
    else:
        name = (ctypes.c_int * 3)(CTL_KERN, KERN_PROCARGS2, pid)
        text = ctypes.create_string_buffer(os.sysconf("SC_ARG_MAX"))
        size = ctypes.c_size_t(len(text))
        if ctypes.CDLL(None).sysctl(name, 3, text, ctypes.byref(size), None, ctypes.c_size_t(0)):
            raise PermissionError


def _works(attempt: Callable[[], Any]) -> bool:
    try:
        attempt()
    except OSError:
        return False
    return True
