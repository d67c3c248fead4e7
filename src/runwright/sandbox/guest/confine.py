"""The steps by which a process gives up its privileges. Each jail back end lists those it needs."""

import ctypes
import os
import stat
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

PR_SET_DUMPABLE = 4
PR_SET_SECCOMP = 22
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
SECCOMP_MODE_FILTER = 2
SECCOMP_SET_MODE_FILTER, NEW_LISTENER, WAIT_KILLABLE = 1, 8, 32
CAPABILITY_VERSION_3 = 0x20080522
REMOUNT_READ_ONLY = 0x1 | 0x2 | 0x20 | 0x1000  # MS_RDONLY, MS_NOSUID, MS_REMOUNT, MS_BIND

LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 444, 445, 446
RULE_PATH_BENEATH = 1
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_DEVICES = 1 << 6 | 1 << 11
TRUNCATE = 1 << 14
TRUNCATE_ABI, SCOPES_ABI = 3, 6
SCOPE_SOCKETS_AND_SIGNALS = 3

_libc = ctypes.CDLL(None, use_errno=True)


class _Program(ctypes.Structure):
    _fields_ = (("instructions", ctypes.c_ushort), ("code", ctypes.c_char_p))

    @classmethod
    def from_hex(cls, text: str) -> "_Program":
        code = bytes.fromhex(text)
        return cls(len(code) // 8, code)


def apply(steps: Iterable[Sequence[Any]]) -> None:
    for name, argument in steps:
        STEPS[name](argument)


def prctl(option: int, value: int, pointer: object = None) -> None:
    _checked("prctl", _libc.prctl(option, ctypes.c_ulong(value), pointer, None, None))


def drop_privileges(_: None) -> None:
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    header = ctypes.create_string_buffer(struct.pack("Ii", CAPABILITY_VERSION_3, 0))
    _checked("capset", _libc.capset(header, bytes(24)))


def check_folders(identities: dict[str, list[int]]) -> None:
    """Raises if a mounted folder's device and inode are not those that the host saw."""
    for path in identities:
        _check_identity(path, os.stat(path), identities)


def _check_identity(path: str, status: os.stat_result, identities: dict[str, list[int]]) -> None:
    if path in identities and identities[path] != [status.st_dev, status.st_ino]:
        raise RuntimeError(f"{path} was replaced while the jail started.")


def freeze_devices(_: None) -> None:
    """Remounts each device read-only. It still takes writes, but its mode can't be changed."""
    for entry in os.scandir(b"/dev"):
        if stat.S_ISCHR(entry.stat(follow_symlinks=False).st_mode):
            flags = ctypes.c_ulong(REMOUNT_READ_ONLY)
            _checked("mount", _libc.mount(None, entry.path, None, flags, None))


def seccomp(program_hex: str) -> None:
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.byref(_Program.from_hex(program_hex)))


def seccomp_with_listener(rules: dict[str, Any]) -> int | None:
    """Loads a filter, and returns the descriptor that reports the calls that it suspends.

    Linux allows a process one listener, and some containers have taken it. The result is then None,
    and those calls fail.
    """
    program = ctypes.byref(_Program.from_hex(rules["program"]))
    # Since Linux 5.19, a call that is being answered can be kept from being interrupted.
    for flags in (NEW_LISTENER | WAIT_KILLABLE, NEW_LISTENER):
        listener = _libc.syscall(rules["seccomp_call"], SECCOMP_SET_MODE_FILTER, flags, program)
        if listener >= 0:
            return int(listener)
    seccomp(rules["program"])
    return None


def landlock(rules: dict[str, Any]) -> None:
    abi = rules["abi"]
    handled = (1 << (12 + min(abi, TRUNCATE_ABI))) - 1  # ABI 1 has 13 rights; 2 and 3 add one each.
    scopes = SCOPE_SOCKETS_AND_SIGNALS if abi >= SCOPES_ABI else 0
    attributes = struct.pack("QQQ", handled, 0, scopes)
    size = ctypes.c_size_t(len(attributes))
    ruleset = _checked("landlock", _libc.syscall(LANDLOCK_CREATE_RULESET, attributes, size, 0))
    rights_of = {
        "list": READ_DIR,
        "read": EXECUTE | READ_FILE | READ_DIR,
        "write": handled & ~MAKE_DEVICES,
    }
    for kind, rights in rights_of.items():
        for path in rules[kind]:
            _allow(ruleset, path, rights, rules.get("identities", {}))
    _checked("landlock", _libc.syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int, identities: dict[str, list[int]]) -> None:
    try:
        target = os.open(path, os.O_PATH)
    except OSError:
        return  # A path that can't be opened gets no rule, and so stays forbidden.
    _check_identity(path, status := os.fstat(target), identities)
    if not stat.S_ISDIR(status.st_mode):
        rights &= EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
    rule = struct.pack("=Qi", rights, target)
    _checked(path, _libc.syscall(LANDLOCK_ADD_RULE, ruleset, RULE_PATH_BENEATH, rule, 0))
    os.close(target)


def seatbelt(profile: str) -> None:
    problem = ctypes.c_char_p()
    library = ctypes.CDLL("/usr/lib/libSystem.dylib")
    if library.sandbox_init(profile.encode(), ctypes.c_uint64(0), ctypes.byref(problem)):
        raise OSError(f"sandbox_init: {problem.value!r}")


def _checked(what: str, result: int) -> int:
    if result < 0:
        error = ctypes.get_errno()
        raise OSError(error, f"{what}: {os.strerror(error)}")
    return result


STEPS: dict[str, Callable[[Any], None]] = {
    step.__name__: step
    for step in (check_folders, drop_privileges, freeze_devices, seccomp, landlock, seatbelt)
}
