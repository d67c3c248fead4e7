"""System call filters for the Linux jails, compiled here and loaded by the guest."""

import errno
import os
import socket
import tempfile
from functools import cache
from typing import Any

from runwright.errors import Unavailable
from runwright.sandbox.guest.confine import NEW_LISTENER

LOW_32_BITS = 0xFFFFFFFF
CLONE_NEWUSER = 0x10000000
SOCKET_TYPE_MASK = 0xF
AF_NETLINK = 16
FAMILY_COUNT = 46
TIOCSTI = 0x5412

OTHER_PROCESSES = "ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp"
KERNEL_FEATURES = """
    io_uring_setup io_uring_enter io_uring_register bpf perf_event_open userfaultfd syslog
    unshare setns mount umount2 pivot_root open_by_handle_at move_pages migrate_pages ioprio_set
"""
# These make state that outlives a process, or memory that no process is charged for.
SHARED_STATE = """
    keyctl add_key request_key mq_open mq_unlink shmget shmat shmctl
    semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
"""
# When these seem not to exist, callers fall back to calls that the filter can check.
PRETEND_ABSENT = "clone3 openat2 memfd_create memfd_secret"
# Calls newer than this filter are all refused. They include fchmodat2 and setxattrat.
NEWER_CALLS = range(451, 512)
OWN_PROCESS_ONLY = "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr"

# Landlock lets these through for files outside the jail.
FILE_METADATA = """
    chmod fchmod fchmodat chown fchown lchown fchownat utime utimes futimesat utimensat
    inotify_add_watch fanotify_mark
"""
EXTENDED_ATTRIBUTES = """
    setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr
    getxattr lgetxattr listxattr llistxattr
"""
TERMINAL_IOCTLS = range(0x5400, 0x5500)
RELAYED_SIGNALS = "kill tkill tgkill"
OTHER_SIGNALS = "rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal"
F_SETOWN, F_SETOWN_EX = 8, 15


class _Filter:
    """Allows every call but those refused."""

    def __init__(self) -> None:
        try:
            import pyseccomp
        except (ImportError, RuntimeError, OSError):
            raise Unavailable("libseccomp is not installed (apt install libseccomp2)") from None
        self._library = pyseccomp
        self._rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)

    def refuse(self, calls: str | range, *conditions: Any, error: int = errno.EPERM) -> None:
        for call in calls.split() if isinstance(calls, str) else calls:
            self._rules.add_rule(self._library.ERRNO(error), call, *conditions)

    def suspend(self, calls: str) -> None:
        """Makes these calls wait for an answer on the filter's listener."""
        for call in calls.split():
            self._rules.add_rule(self._library.NOTIFY, call)

    def number(self, call: str) -> int:
        return int(self._library.resolve_syscall(self._library.Arch.NATIVE, call))

    def argument(self, index: int, comparison: str, *values: int) -> Any:
        return self._library.Arg(index, getattr(self._library, comparison), *values)

    def bits(self, index: int, value: int, mask: int = LOW_32_BITS) -> Any:
        return self.argument(index, "MASKED_EQ", mask, value)

    def compiled(self) -> str:
        with tempfile.TemporaryFile() as file:
            self._rules.export_bpf(file)
            file.seek(0)
            return file.read().hex()


@cache
def namespaced_filter(network: bool) -> str:
    """Returns bubblewrap's filter.

    It refuses Unix sockets on the host's network, where the host's abstract sockets could be
    reached.
    """
    families = {socket.AF_INET, socket.AF_INET6, AF_NETLINK}
    return _common(families if network else {*families, socket.AF_UNIX}).compiled()


@cache
def shared_host_filter(network: bool, *, guard_truncate: bool, guard_ioctls: bool) -> str:
    """Returns Landlock's filter, for a guest that shares the host's files and network."""
    rules = _common({socket.AF_INET, socket.AF_INET6} if network else set())
    rules.refuse(FILE_METADATA)
    rules.refuse(EXTENDED_ATTRIBUTES, error=errno.EOPNOTSUPP)
    if guard_ioctls:
        _refuse_file_ioctls(rules)
    if guard_truncate:
        rules.refuse("truncate")
        for call, flags in (("open", 1), ("openat", 2)):
            for mode in (os.O_RDONLY, os.O_ACCMODE):
                rules.refuse(call, rules.bits(flags, mode | os.O_TRUNC, os.O_ACCMODE | os.O_TRUNC))
    return rules.compiled()


@cache
def signal_filter() -> dict[str, Any]:
    """Returns the filter that has the supervisor check each signal, where Landlock can't."""
    rules = _Filter()
    rules.suspend(RELAYED_SIGNALS)
    rules.refuse(OTHER_SIGNALS)
    for command in (F_SETOWN, F_SETOWN_EX):
        rules.refuse("fcntl", rules.bits(1, command))
    # With a listener of its own, a guest could answer its own calls.
    rules.refuse("seccomp", rules.bits(1, NEW_LISTENER, NEW_LISTENER))
    # The supervisor answers by ioctl, so this rule can't be in the filter that it shares.
    _refuse_file_ioctls(rules)
    numbers = {f"{call}_call": rules.number(call) for call in ("seccomp", "kill")}
    return {"program": rules.compiled(), **numbers}


def _refuse_file_ioctls(rules: _Filter) -> None:
    """Refuses all but terminal ioctls, since others can change a file that is open for reading."""
    for beyond in (("LT", TERMINAL_IOCTLS.start), ("GE", TERMINAL_IOCTLS.stop)):
        rules.refuse("ioctl", rules.argument(1, *beyond), error=errno.ENOTTY)


def _common(socket_families: set[int]) -> _Filter:
    rules = _Filter()
    rules.refuse(f"{OTHER_PROCESSES} {KERNEL_FEATURES} {SHARED_STATE}")
    rules.refuse(PRETEND_ABSENT, error=errno.ENOSYS)
    rules.refuse(NEWER_CALLS, error=errno.ENOSYS)
    rules.refuse("fallocate", error=errno.EOPNOTSUPP)  # It can reserve past the file size limit.
    rules.refuse("clone", rules.bits(0, CLONE_NEWUSER, CLONE_NEWUSER))
    rules.refuse("ioctl", rules.bits(1, TIOCSTI), error=errno.ENOTTY)
    rules.refuse(OWN_PROCESS_ONLY, rules.argument(0, "NE", 0))
    for index in (0, 1):
        rules.refuse("setpriority", rules.argument(index, "NE", 0))

    for family in set(range(FAMILY_COUNT)) - socket_families:
        rules.refuse("socket", rules.argument(0, "EQ", family))
    rules.refuse("socket", rules.argument(0, "GE", FAMILY_COUNT))
    rules.refuse("socketpair", rules.argument(0, "NE", socket.AF_UNIX))
    if socket.AF_UNIX not in socket_families:
        # A socket of a datagram pair can still send to any address.
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            rules.refuse("socketpair", rules.bits(1, kind, SOCKET_TYPE_MASK))
    return rules
