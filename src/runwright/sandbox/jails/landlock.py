"""The Landlock jail, with seccomp for what Landlock can't refuse. It needs no privileges."""

import ctypes
from collections.abc import Iterator, Sequence
from pathlib import Path

from runwright.errors import Unavailable
from runwright.sandbox.access import GUEST_CODE, Grants
from runwright.sandbox.guest.confine import LANDLOCK_CREATE_RULESET, SCOPES_ABI, TRUNCATE_ABI
from runwright.sandbox.jails import Confinement, Step, seccomp
from runwright.settings.machine import MEMORY_LIMIT_FILES, cgroup_folders

ASK_FOR_VERSION = 1
DEVICES = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"]
MACHINE_FACTS = ["/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/uptime", "/proc/loadavg"]
# Libraries size their pools by these, and some fail on a file that exists but can't be read.
CGROUP_LIMITS = (*MEMORY_LIMIT_FILES, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")


def kernel_abi() -> int:
    return int(ctypes.CDLL(None).syscall(LANDLOCK_CREATE_RULESET, None, 0, ASK_FOR_VERSION))


class Landlock:
    name = "landlock"
    fix = "It needs Linux 5.13 or newer with Landlock switched on, and libseccomp."

    def confine(self, access: Grants) -> Confinement:
        abi = kernel_abi()
        if abi < 1:
            raise Unavailable("this kernel has no Landlock")
        limits = (str(folder / name) for folder in cgroup_folders() for name in CGROUP_LIMITS)
        readable = [*_around(access.hidden, access.readable), *limits]
        writable = [*_around(access.hidden, access.writable), *DEVICES]
        listable = [str(path) for path in (*access.readable, *access.writable)]
        listable = [path for path in listable if access.hidden.is_relative_to(path)]

        def rules(*from_proc: str, **more: object) -> Step:
            paths = {"read": [*readable, *from_proc], "write": writable, "list": listable}
            return ("landlock", {"abi": abi, **paths, **more})

        # The supervisor reads all of /proc to measure its children. Each child sees less of it.
        child_steps = [rules("/proc/self", *MACHINE_FACTS)]
        relays_signals = abi < SCOPES_ABI
        syscalls = seccomp.shared_host_filter(
            access.network, guard_truncate=abi < TRUNCATE_ABI, guard_ioctls=not relays_signals
        )
        own_rules = rules("/proc", identities=access.identities)
        supervisor_steps = [("drop_privileges", None), own_rules, ("seccomp", syscalls)]
        return Confinement(
            supervisor_steps=supervisor_steps,
            child_steps=child_steps,
            python_path=[GUEST_CODE / "landlock"],
            signal_filter=seccomp.signal_filter() if relays_signals else None,
        )


def _around(hidden: Path, paths: Sequence[Path]) -> Iterator[str]:
    """Yields paths that cover `paths` but not `hidden`, since Landlock has no rule that denies."""
    for path in paths:
        if not hidden.is_relative_to(path):
            yield str(path)
        elif path != hidden:
            entries = [entry for entry in path.iterdir() if not entry.is_symlink()]
            yield from _around(hidden, entries)
