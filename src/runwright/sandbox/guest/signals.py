"""Sends a guest's signals for it, where Landlock is too old to keep them inside the jail.

A seccomp filter suspends each `kill` of the guest, and reports it on a listener that only the
supervisor holds. The supervisor delivers the signal if the target belongs to that guest.
"""

import ctypes
import errno
import fcntl
import os
import select
import signal
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from . import confine, processes

PIDFD_SEND_SIGNAL, PIDFD_OPEN = 424, 434
RECEIVE, REPLY = 0xC0502100, 0xC0182101
LET_THROUGH = 1
DYING_MILLISECONDS = 5
# A suspended call has its id, the calling thread, its number, and its first two arguments.
CALL = struct.Struct("=QI4xi12xQQ32x")
# An answer has the call's id, its result, its negated error number, and flags.
ANSWER = struct.Struct("=QqiI")

_libc = ctypes.CDLL(None, use_errno=True)


def fork(rules: dict[str, Any]) -> tuple[int, int | None]:
    """Forks a child under the signal filter. Returns the pid and, in the parent, the listener."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if pid := os.fork():
            theirs.close()
            return pid, next(iter(socket.recv_fds(ours, 1, 1)[1]), None)
        try:
            if (listener := confine.seccomp_with_listener(rules)) is not None:
                socket.send_fds(theirs, [b"!"], [listener])
                os.close(listener)
        except BaseException:
            os._exit(1)
    return 0, None


def answer(listener: int, kill_call: int, find_own: Callable[[], list[int]]) -> None:
    """Answers one suspended call. `find_own` gives the processes that the guest may signal."""
    # `select` also reports a listener whose guests have ended, and receiving would then block.
    if not _is_readable(listener, 0):
        return
    # Either ioctl fails if the call was interrupted.
    with suppress(OSError), ExitStack() as stack:
        fcntl.ioctl(listener, RECEIVE, received := bytearray(CALL.size))
        call_id, thread, call, *arguments = CALL.unpack(received)
        target, number = (ctypes.c_int(each).value for each in arguments)
        # The caller and its process group, which 0 names, can't become anything outside the jail.
        caller = processes.process_of(thread)
        if target in (0, thread, caller):
            fcntl.ioctl(listener, REPLY, ANSWER.pack(call_id, 0, 0, LET_THROUGH))
            return
        handles, error = {}, errno.EPERM
        if call == kill_call and target != -1:
            try:
                handles, error = _open_targets(target, number, find_own, stack), 0
            except OSError as refusal:
                error = refusal.errno or errno.EPERM
        for pid, handle in handles.items():
            if pid == caller:  # This is sent after the reply, or it could interrupt the call.
                stack.callback(_send, handle, number)
            else:
                _send(handle, number)
        if number and handles:
            # A child that died just after the reply could interrupt the guest's next `kill`.
            _is_readable(next(iter(handles.values())), DYING_MILLISECONDS)
        fcntl.ioctl(listener, REPLY, ANSWER.pack(call_id, 0, -error, 0))


def _is_readable(descriptor: int, milliseconds: int) -> bool:
    waiting = select.poll()
    waiting.register(descriptor, select.POLLIN)
    return any(events & select.POLLIN for _, events in waiting.poll(milliseconds))


def _send(handle: int, number: int) -> None:
    _libc.syscall(PIDFD_SEND_SIGNAL, handle, number, None, 0)


def _open_targets(
    target: int, number: int, find_own: Callable[[], list[int]], stack: ExitStack
) -> dict[int, int]:
    """Opens a pidfd for each of the guest's processes that `target` names, or raises as `kill`."""
    if not 0 <= number < signal.NSIG:
        raise OSError(errno.EINVAL, "no such signal")
    named = [target] if target > 0 else [p for p in find_own() if processes.group_of(p) == -target]
    handles = {}
    for pid in named:
        if (handle := _libc.syscall(PIDFD_OPEN, pid, 0)) >= 0:
            stack.callback(os.close, handle)
            handles[pid] = handle
        elif ctypes.get_errno() != errno.ESRCH:
            raise OSError(errno.EPERM, "the process could not be opened")
    # Ownership is checked after the pidfds are open, so a pid that is reused gets no signal.
    if own := {pid: handles[pid] for pid in handles.keys() & find_own()}:
        return own
    is_foreign = any(processes.group_of(pid) is not None for pid in handles)
    raise OSError(errno.EPERM if is_foreign else errno.ESRCH, "not a process of this guest")
