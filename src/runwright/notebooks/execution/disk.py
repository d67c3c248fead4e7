"""Holds each notebook's files and packages to `--disk-limit`.

Adding up a folder is slow, and asking for the disk's free space is not. So a notebook is measured
again when the disk has lost as much as it had room for, and otherwise only now and then.
"""

import asyncio
import contextvars
import os
import shutil
import subprocess
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from runwright.errors import LimitExceeded
from runwright.sandbox.service import Sandbox
from runwright.settings import Settings

BUSY_PAUSE_SECONDS, IDLE_PAUSE_SECONDS = 0.1, 1
REMEASURE_SECONDS = 10
# The kernel's own files change a little with every cell.
SLACK_BYTES = 256 * 1024
MOST_OVERRUNS = 3


@dataclass
class DiskUsage:
    free: int
    """Of the disk, when it was last asked."""
    measured: int | None = None
    measured_at: float = 0
    growth: int = 0
    """The most that is known to have been written since."""
    ceiling: int = 0
    """The limit, or what it had when it passed that, so that a cell can still delete files."""
    has_overrun: bool = False
    """It has passed the ceiling, and no cell's output has said so yet."""
    overruns: int = 0
    """The cells that have done so since it was last within the limit."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class DiskLimit:
    def __init__(
        self,
        settings: Settings,
        sandbox: Sandbox,
        is_busy: Callable[[str], bool],
        end_code: Callable[[str], Awaitable[None]],
    ) -> None:
        """Both functions take a notebook's id. `end_code` is for one that has grown too large."""
        self._settings = settings
        self._sandbox = sandbox
        self._is_busy = is_busy
        self._end_code = end_code
        self._usage: dict[str, DiskUsage] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}

    @property
    def explanation(self) -> str:
        limit = self._settings.disk_limit.human_readable()
        return (
            f"A notebook's files and packages may take {limit}. "
            "That limit is --disk-limit (RUNWRIGHT_DISK_LIMIT). Delete some files."
        )

    async def before_cell(self, notebook_id: str) -> str | None:
        """Watches the notebook for as long as it is live. Gives a notice if it had to be ended."""
        usage = self._usage_of(notebook_id)
        await self._update(notebook_id, force=usage.overruns > 0)
        if usage.overruns >= MOST_OVERRUNS:
            raise LimitExceeded(
                f"{self.explanation} Its cells have gone on writing, so none runs until then: use "
                "the web page, or empty a file with file_put."
            )
        if notebook_id not in self._watchers:
            watching = self._watch(notebook_id)
            task = asyncio.create_task(watching, context=contextvars.Context())
            self._watchers[notebook_id] = task
            task.add_done_callback(lambda _: self._watchers.pop(notebook_id))
        was_ended, usage.has_overrun = usage.has_overrun, False
        return f"The kernel was ended between cells. {self.explanation}" if was_ended else None

    async def after_cell(self, notebook_id: str, written: int) -> bool:
        """Whether the notebook has grown past the limit during the cell."""
        usage = self._usage_of(notebook_id)
        usage.growth += written
        await self._check(notebook_id)
        has_overrun, usage.has_overrun = usage.has_overrun, False
        usage.overruns += has_overrun
        return has_overrun

    async def reserve(self, notebook_id: str, size: int, *, measure: bool) -> None:
        """Refuses an upload or an install for which there is no room."""
        self._usage_of(notebook_id).growth += size
        if await self._update(notebook_id, force=measure) + size > self._settings.disk_limit:
            raise LimitExceeded(f"There is no room for that. {self.explanation}")

    def forget(self, notebook_id: str) -> None:
        """After an install, whose linked files take no free space, or a deletion."""
        self._usage.pop(notebook_id, None)

    async def aclose(self) -> None:
        for watcher in (watchers := list(self._watchers.values())):
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)

    async def _watch(self, notebook_id: str) -> None:
        while (is_busy := self._is_busy(notebook_id)) or self._sandbox.is_live(notebook_id):
            await asyncio.sleep(BUSY_PAUSE_SECONDS if is_busy else IDLE_PAUSE_SECONDS)
            is_due = time.monotonic() - self._usage_of(notebook_id).measured_at > REMEASURE_SECONDS
            if await self._check(notebook_id, force=is_busy and is_due):
                await self._end_code(notebook_id)
                self._usage_of(notebook_id).measured = None  # It has written more meanwhile.

    async def _check(self, notebook_id: str, *, force: bool = False) -> bool:
        """Whether it has passed its ceiling just now."""
        usage = self._usage_of(notebook_id)
        used = await self._update(notebook_id, force=force)
        if used <= usage.ceiling:
            return False
        usage.has_overrun, usage.ceiling = True, used + SLACK_BYTES
        return True

    async def _update(self, notebook_id: str, *, force: bool) -> int:
        """The bytes that were last measured. It measures again if they may be past the ceiling."""
        usage, limit = self._usage_of(notebook_id), self._settings.disk_limit
        async with usage.lock:
            free = self._free_space()
            usage.growth, usage.free = usage.growth + max(0, usage.free - free), free
            if force or usage.measured is None or usage.measured + usage.growth > usage.ceiling:
                used = await asyncio.to_thread(self._measure, notebook_id)
                if used <= limit:
                    usage.ceiling, usage.overruns = limit, 0
                elif usage.measured is None or used < usage.measured:
                    usage.ceiling = used + SLACK_BYTES
                usage.measured, usage.measured_at, usage.growth = used, time.monotonic(), 0
            return usage.measured

    def _usage_of(self, notebook_id: str) -> DiskUsage:
        if notebook_id not in self._usage:
            self._usage[notebook_id] = DiskUsage(self._free_space())
        return self._usage[notebook_id]

    def _free_space(self) -> int:
        return shutil.disk_usage(self._settings.home).free

    def _measure(self, notebook_id: str) -> int:
        workspace = self._sandbox.workspace(notebook_id)
        temp = self._sandbox.temp_folder(notebook_id)
        sizes = _sizes(workspace.variables, workspace.root, *filter(None, [temp]))
        # Saved variables have a limit of their own, and the old ones stay until the new are whole.
        variables = sizes.pop(str(workspace.variables), 0)
        return sum(sizes.values()) + max(0, variables - 2 * self._settings.variables_size_limit)


def _sizes(*folders: Path) -> dict[str, int]:
    """Bytes by folder. `du` follows no link, takes any depth, and counts nothing twice."""
    if not (found := [folder for folder in folders if folder.is_dir()]):
        return {}
    environment = {"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])}
    report = subprocess.run(["du", "-sk", *found], env=environment, capture_output=True).stdout
    rows = (os.fsdecode(line).partition("\t") for line in report.splitlines())
    return {name: int(size) * 1024 for size, _, name in rows if size.isdigit()}
