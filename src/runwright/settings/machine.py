"""Finds how much memory this machine, or the container on it, has."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMORY_LIMIT_FILES = ("memory.max", "memory.limit_in_bytes")


@cache
def total_memory() -> int:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in cgroup_folders():
        for name in MEMORY_LIMIT_FILES:
            with suppress(OSError, ValueError):  # No limit is written as "max".
                sizes.append(int((folder / name).read_text()))
    return min(sizes)


@cache
def cgroup_folders() -> list[Path]:
    """Returns the folders of this process's control groups and their parents, on Linux."""
    folders = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            own = CGROUPS / controllers / group.lstrip("/")
            folders += [folder for folder in (own, *own.parents) if folder.is_relative_to(CGROUPS)]
    return list(dict.fromkeys(folders))
