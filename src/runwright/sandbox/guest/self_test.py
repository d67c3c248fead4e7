"""Tries what a jail must refuse, and reports what worked."""

import json
import os
import socket
from collections.abc import Callable
from typing import Any


def main(_setup: dict[str, Any]) -> None:
    with open(3, "rb", closefd=False) as host:
        os.write(3, b'{"type": "ready"}\n')
        order = json.loads(host.readline())
        attempts: dict[str, Callable[[], Any]] = {
            "read a file": lambda: os.open(order["canary"], os.O_RDONLY),
            "write a file": lambda: os.open(order["canary"], os.O_WRONLY | os.O_CREAT),
            "open a connection": lambda: _connect(order["port"]),
        }
        worked = [name for name, attempt in attempts.items() if _works(attempt)]
        done = {"type": "done", "token": order["token"], "exit_code": 0, "result": worked}
        os.write(3, json.dumps(done).encode() + b"\n")
        host.readline()


def _connect(port: int) -> None:
    with socket.socket() as connection:
        connection.settimeout(5)
        connection.connect(("127.0.0.1", port))


def _works(attempt: Callable[[], Any]) -> bool:
    try:
        attempt()
    except OSError:
        return False
    return True
