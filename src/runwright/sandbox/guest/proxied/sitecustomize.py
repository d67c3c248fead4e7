"""Leads Python's HTTP clients to the sandbox's proxy, in a jail that may call some hosts.

Every Python in such a jail imports this at its start. It adds two things:

- Where the jail allows no network sockets, a connection to the proxy is one end of a socket pair,
  which the host sends when it is asked on an inherited descriptor.
- A client that ignores `HTTPS_PROXY`, and connects straight to an allowed host, gets a tunnel.

None of this is a guard. Code that undoes it has only the same jail and the same proxy.
"""

from __future__ import annotations

import _posixsubprocess
import _socket
import errno
import importlib.util
import itertools
import os
import socket
import subprocess
import sys
from contextlib import suppress
from fnmatch import fnmatchcase
from importlib.machinery import PathFinder
from typing import Any

WEB_PORTS = (80, 443)
CONNECT_ATTEMPTS = 3
CONNECT_SECONDS = 60

_Real = _socket.socket
_real_init = socket.socket.__init__
_real_getaddrinfo = socket.getaddrinfo
_real_fork_exec = _posixsubprocess.fork_exec
_numbers = itertools.count(1)
_stand_ins: dict[str, str] = {}
"""The made-up address of each allowed host that was looked up, since a jail has no resolver."""


def _pair_source() -> int | None:
    """Returns the descriptor on which the host hands out connections, if this jail needs one."""
    return int(os.environ.get("SANDBOX_PROXY_FD", 0)) or None


def _proxy_address() -> tuple[str, int]:
    return "127.0.0.1", int(os.environ.get("SANDBOX_PROXY_PORT", 0))


def _is_pair(sock: socket.socket) -> bool:
    """Says whether a socket only passes for TCP, and is one end of a pair."""
    return sock.family == socket.AF_INET and _pair_source() is not None


def _is_allowed(host: str, port: Any) -> bool:
    """Says whether the operator has listed a host, at a port that is meant for HTTP."""
    is_name = not (host.replace(".", "").isdigit() or ":" in host or host in ("", "localhost"))
    for entry in os.environ.get("SANDBOX_HOSTS", "").split():
        pattern, _, listed_port = entry.rpartition(":")
        is_listed = host == pattern or (is_name and fnmatchcase(host, pattern))
        if is_listed and port in ([int(listed_port)] if listed_port else WEB_PORTS):
            return True
    return False


def _name(host: Any) -> str:
    name = (host.decode("latin-1") if isinstance(host, bytes) else str(host or "")).lower()
    return next((each for each in list(_stand_ins) if _stand_ins[each] == name), name.rstrip("."))


def _getaddrinfo(
    host: Any, port: Any, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
) -> Any:
    if not _is_allowed(name := _name(host), port):
        return _real_getaddrinfo(host, port, family, type, proto, flags)
    if name not in _stand_ins:
        # These addresses are reserved for tests of networks, so no real host has one.
        _stand_ins.setdefault(name, "198.18.{}.{}".format(*divmod(next(_numbers), 256)))
    address = _stand_ins[name]
    return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, port))]


def _init(
    self: socket.socket, family: int = -1, type: int = -1, proto: int = -1, fileno: Any = None
) -> None:
    is_tcp = family in (-1, socket.AF_INET) and type in (-1, socket.SOCK_STREAM)
    if is_tcp and fileno is None and _pair_source():
        # Until it connects, it is a dead end, which `getpeername` knows by this option.
        dead_end, other = socket.socketpair()
        with other:
            dead_end.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        family, type, fileno = socket.AF_INET, socket.SOCK_STREAM, dead_end.detach()
        proto = socket.IPPROTO_TCP
    _real_init(self, family, type, proto, fileno)


def _connect(self: socket.socket, address: Any) -> None:
    if self.family != socket.AF_INET or self.type != socket.SOCK_STREAM:
        return _Real.connect(self, address)
    host, port = _name(address[0]), address[1]
    needs_tunnel = (host, port) != _proxy_address() and _is_allowed(host, port)
    if not (needs_tunnel or _is_pair(self)):
        return _Real.connect(self, address)
    if not needs_tunnel and (host, port) != _proxy_address():
        raise _not_permitted()
    timeout = self.gettimeout()
    try:
        self.settimeout(None)
        if source := _pair_source():
            with _ask_for_connection(source) as connection:
                os.dup2(connection.fileno(), self.fileno(), inheritable=False)
        else:
            _Real.connect(self, _proxy_address())
        if needs_tunnel:
            _open_tunnel(self, f"{host}:{port}")
    finally:
        self.settimeout(timeout)
    return None


def _ask_for_connection(source: int) -> socket.socket:
    """Asks the host with one byte. Answers are all alike, so threads and forks can share them."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, os.dup(source)) as host:
        host.settimeout(CONNECT_SECONDS)
        for _ in range(CONNECT_ATTEMPTS):
            host.sendall(b"?")
            for descriptor in socket.recv_fds(host, 1, 1)[1]:
                connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, descriptor)
                connection.settimeout(None)
                # An interrupted caller leaves its answer behind, which may have been closed since.
                with suppress(BlockingIOError):
                    if not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                        connection.close()
                        continue
                return connection
    raise ConnectionRefusedError(errno.ECONNREFUSED, "The sandbox's proxy gave no connection")


def _open_tunnel(sock: socket.socket, target: str) -> None:
    # These go through the base class, since the socket may be waiting to speak TLS.
    _Real.sendall(sock, f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
    reply = b""
    while b"\r\n\r\n" not in reply and (piece := _Real.recv(sock, 4096)):
        reply += piece
    if not reply.startswith(b"HTTP/1.1 200"):
        cause = reply.partition(b"\r")[0].decode("latin-1")
        raise ConnectionRefusedError(errno.ECONNREFUSED, f"The sandbox's proxy refused: {cause}")


def _connect_ex(self: socket.socket, address: Any) -> int:
    try:
        _connect(self, address)
    except socket.gaierror:
        raise
    except OSError as error:
        return error.errno or errno.EAGAIN
    return 0


def _bind(self: socket.socket, address: Any) -> None:
    if _is_pair(self):
        raise _not_permitted()
    _Real.bind(self, address)


def _setsockopt(self: socket.socket, *option: Any) -> None:
    if not _is_pair(self):  # A pair has none of TCP's options.
        _Real.setsockopt(self, *option)


def _getsockname(self: socket.socket) -> Any:
    return ("127.0.0.1", 0) if _is_pair(self) else _Real.getsockname(self)


def _getpeername(self: socket.socket) -> Any:
    if not _is_pair(self):
        return _Real.getpeername(self)
    if self.getsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST):
        raise OSError(errno.ENOTCONN, os.strerror(errno.ENOTCONN))
    return _proxy_address()


def _not_permitted() -> OSError:
    return PermissionError(errno.EPERM, os.strerror(errno.EPERM))


def _fork_exec(command: Any, programs: Any, close_fds: bool, kept: Any, *others: Any) -> Any:
    """Starts a program, and lets it inherit the way to the proxy."""
    with suppress(OSError):  # This process itself may not have inherited it.
        if (source := _pair_source()) and os.fstat(source):
            kept = tuple(sorted({*kept, source}))
    return _real_fork_exec(command, programs, close_fds, kept, *others)


def _run_next_sitecustomize() -> None:
    """Runs the module that this one hides, such as Landlock's or the user's own."""
    later = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    if (spec := PathFinder.find_spec("sitecustomize", later)) and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


for _method in (_connect, _connect_ex, _bind, _setsockopt, _getsockname, _getpeername):
    setattr(socket.socket, _method.__name__[1:], _method)
socket.socket.__init__ = _init  # type: ignore[method-assign]
vars(socket).update(getaddrinfo=_getaddrinfo)
vars(_posixsubprocess).update(fork_exec=_fork_exec)
vars(subprocess).update(_fork_exec=_fork_exec, _HAVE_POSIX_SPAWN_CLOSEFROM=False)
_run_next_sitecustomize()
