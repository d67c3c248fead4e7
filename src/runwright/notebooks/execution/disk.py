"""Holds a notebook's files and packages to `--disk-limit`.

Adding up a folder is slow, and asking for the disk's free space is not. So a notebook is measured
again when the disk has lost as much as it had room for, and otherwise only now and then.
"""

import asyncio
import glob
import os
import shutil
import stat
import subprocess
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from runwright.errors import LimitExceeded
from runwright.nofollow import open_directory
from runwright.notebooks.execution.services import Services

BUSY_PAUSE_SECONDS, IDLE_PAUSE_SECONDS = 0.1, 1
REMEASURE_SECONDS = 10
# The kernel's own files change a little with every cell.
SLACK_BYTES = 256 * 1024
MOST_OVERRUNS = 3
DEEPEST_CLOSED_FOLDERS = 100


class DiskLimit:
    def __init__(
        self,
        services: Services,
        notebook_id: str,
        is_busy: Callable[[], bool],
        end_code: Callable[[], Awaitable[None]],
    ) -> None:
        """`end_code` is called when the notebook has grown too large."""
        self._settings = services.settings
        self._sandbox = services.sandbox
        self._tasks = services.tasks
        self._id = notebook_id
        self._is_busy = is_busy
        self._end_code = end_code
        self._watcher: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        self._free = 0
        """The disk's free space when it was last asked."""
        self._measured: int | None = None
        self._measured_at = 0.0
        self._growth = 0
        """The most that is known to have been written since the last measurement."""
        self._ceiling = 0
        """The bytes above which code is ended. Once the notebook is over the limit, this is its
        present size, so that a cell can still delete files."""
        self._has_overrun = False
        """The notebook has passed the ceiling, and no cell's output has said so yet."""
        self._overruns = 0
        """How many cells have passed the ceiling since the notebook was last within the limit."""

    @property
    def explanation(self) -> str:
        limit = self._settings.disk_limit.human_readable()
        return (
            f"A notebook's files and packages may take {limit}. "
            "That limit is --disk-limit (RUNWRIGHT_DISK_LIMIT). Delete some files."
        )

    async def before_cell(self) -> str | None:
        """Start to watch the disk use. Gives a notice if the kernel was ended between cells."""
        await self._update(force=self._overruns > 0)
        if self._overruns >= MOST_OVERRUNS:
            raise LimitExceeded(
                f"{self.explanation} Its cells have gone on writing, so none runs until then: use "
                "the web page, or empty a file with file_put."
            )
        if self._watcher is None or self._watcher.done():
            self._watcher = self._tasks.start(self._watch())
        was_ended, self._has_overrun = self._has_overrun, False
        return f"The kernel was ended between cells. {self.explanation}" if was_ended else None

    async def after_cell(self, written: int) -> bool:
        """Whether the notebook has grown past the limit during the cell."""
        self._growth += written
        await self._check()
        has_overrun, self._has_overrun = self._has_overrun, False
        self._overruns += has_overrun
        return has_overrun

    async def reserve(self, size: int, *, measure: bool) -> None:
        """Refuse an upload or an install for which there is no room."""
        self._growth += size
        if await self._update(force=measure) + size > self._settings.disk_limit:
            raise LimitExceeded(f"There is no room for that. {self.explanation}")

    def forget(self) -> None:
        """Measure anew. The linked files of an install take no free space, and so go unnoticed."""
        self._measured, self._has_overrun, self._overruns = None, False, 0

    async def _watch(self) -> None:
        while (is_busy := self._is_busy()) or self._sandbox.is_live(self._id):
            await asyncio.sleep(BUSY_PAUSE_SECONDS if is_busy else IDLE_PAUSE_SECONDS)
            is_due = time.monotonic() - self._measured_at > REMEASURE_SECONDS
            if await self._check(force=is_busy and is_due):
                await self._end_code()
                self._measured = None  # It has written more meanwhile.

    async def _check(self, *, force: bool = False) -> bool:
        """Whether the notebook has passed its ceiling since the last check."""
        used = await self._update(force=force)
        if used <= self._ceiling:
            return False
        self._has_overrun, self._ceiling = True, used + SLACK_BYTES
        return True

    async def _update(self, *, force: bool) -> int:
        """Give the bytes in use. They are measured again if they may be past the ceiling."""
        limit = self._settings.disk_limit
        async with self._lock:
            free = shutil.disk_usage(self._settings.home).free
            self._growth, self._free = self._growth + max(0, self._free - free), free
            if force or self._measured is None or self._measured + self._growth > self._ceiling:
                used = await asyncio.to_thread(self._measure)
                if used <= limit:
                    self._ceiling, self._overruns = limit, 0
                elif self._measured is None or used < self._measured:
                    self._ceiling = used + SLACK_BYTES
                self._measured, self._measured_at, self._growth = used, time.monotonic(), 0
            return self._measured

    def _measure(self) -> int:
        workspace = self._sandbox.workspace(self._id)
        temp = self._sandbox.temp_folder(self._id)
        folders = [each for each in (workspace.variables, workspace.root, temp) if each]
        sizes = _sizes([folder for folder in folders if folder.is_dir()], self._settings.home)
        deleted = _deleted_but_open(temp) if temp else 0
        # Saved variables have a limit of their own, and the old ones stay until the new are whole.
        variables = sizes.pop(str(workspace.variables), 0)
        excess = max(0, variables - 2 * self._settings.variables_size_limit)
        return sum(sizes.values()) + deleted + excess


def _sizes(folders: list[Path], home: Path) -> dict[str, int]:
    """Measure folders in bytes. `du` follows no link, takes any depth, and counts nothing twice."""
    if not folders:
        return {}
    report = _run("du", "-sk", *folders)
    if report.returncode:
        for folder in folders:
            _open_closed_folders(folder, home)
        report = _run("du", "-sk", *folders)
    rows = (os.fsdecode(line).partition("\t") for line in report.stdout.splitlines())
    return {name: int(size) * 1024 for size, _, name in rows if size.isdigit()}


def _open_closed_folders(top: Path, home: Path) -> None:
    """Give back the owner's right to read the folders that code has closed, which `du` skips."""
    for _ in range(DEEPEST_CLOSED_FOLDERS):
        found = _run("find", top, "-type", "d", "!", "-perm", "-500", "-prune", "-print0").stdout
        if not found:
            return
        for path in os.fsdecode(found).split("\0")[:-1]:
            *parents, name = Path(path).relative_to(top.parent).parts
            # Code may swap the folder for a link meanwhile, which `chmod` then refuses.
            with (
                suppress(OSError, ValueError, NotImplementedError),
                open_directory(top.parent, parents, home) as parent,
            ):
                mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
                os.chmod(name, stat.S_IMODE(mode) | 0o500, dir_fd=parent, follow_symlinks=False)


def _deleted_but_open(temp: Path) -> int:
    """Measure the deleted files that a jail's processes hold open. Only Linux shows those.

    `temp` is the jail's temporary folder. Its first process names the folder above in its command.
    """
    members = []
    for child in _children(os.getpid()):
        with suppress(OSError):
            if os.fsencode(f"{temp.parent}/") in Path(f"/proc/{child}/cmdline").read_bytes():
                members.append(child)
    sizes = {}
    for pid in members:
        members += _children(pid)
        for descriptor in glob.glob(f"/proc/{pid}/fd/*"):
            with suppress(OSError):
                file = os.stat(descriptor)
                if not file.st_nlink and file.st_dev == temp.stat().st_dev:
                    sizes[file.st_ino] = file.st_blocks * 512
    return sum(sizes.values())


def _children(pid: int) -> list[int]:
    """List a process's children. psutil would read every process of the machine for that."""
    found: list[int] = []
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError):
            found += map(int, Path(listing).read_bytes().split())
    return found


def _run(*command: str | Path) -> subprocess.CompletedProcess[bytes]:
    environment = {"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])}
    return subprocess.run(command, env=environment, capture_output=True)
