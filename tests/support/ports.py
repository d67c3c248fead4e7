"""Ports for servers that can't choose their own."""

import socket
import sys


def free_port():
    """Gives a port of loopback on which nothing listens.

    On Linux it stays bound until this process ends, so that no other test is handed it, also
    while its server restarts. A server takes it with SO_REUSEADDR, as nearly all do.
    """
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        if sys.platform == "linux":
            reserved.detach()
    return port
