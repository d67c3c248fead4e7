"""Serves requests for a notebook's files where its kernel is, and finds those that a cell made."""

import asyncio
import os
import time
from functools import cached_property

from runwright.errors import LimitExceeded
from runwright.notebooks.execution.disk import DiskLimit
from runwright.notebooks.execution.requests import FileRequest, KernelReply
from runwright.notebooks.execution.services import Services
from runwright.notebooks.folder import MOST_ENTRIES, Folder
from runwright.notebooks.model import FileInfo
from runwright.sandbox.access import operator_folders

# A file's time comes from a clock that may be a tick behind.
CLOCK_TICK_NS = 20_000_000
MOST_REPORTED = 50
# Listing this many entries takes less time than waking a thread. That is never done for a
# --workdir, which may be on a slow disk.
FEW_ENTRIES = 20
PARTLY_SEEN = (
    f"`files` may miss some: it covers only the nearest {MOST_ENTRIES:,} entries of the working "
    "folder, which has more."
)


class KernelFiles:
    def __init__(self, services: Services, notebook_id: str, disk: DiskLimit) -> None:
        self._settings = services.settings
        self._sandbox = services.sandbox
        self._id = notebook_id
        self._disk = disk
        self._known: dict[str, int] = {}
        """The change time of each file that was lately reported or uploaded, by path."""
        self._saw_all = True
        """Whether the last search for changed files covered the whole folder."""

    async def perform(self, request: FileRequest) -> KernelReply:
        if request.action in ("write", "finish"):
            await self._check_room(request)
        return await asyncio.to_thread(self._perform, request)

    async def changed(self, since_ns: int) -> tuple[list[FileInfo], str | None]:
        """List the files that changed since `since_ns`, but for those that were reported.

        Also gives a notice if the list may lack some. An empty list gets that only once.
        """
        folder, until_ns = self._folder, time.time_ns()
        found, is_all = ({}, False) if self._settings.workdir else folder.scan(most=FEW_ENTRIES)
        if not is_all:
            found, is_all = await asyncio.to_thread(folder.scan)
        recent = _changed_between(found, since_ns, until_ns)
        known, self._known = self._known, {path: each.st_ctime_ns for path, each in recent.items()}
        new = [path for path, each in recent.items() if known.get(path) != each.st_ctime_ns]
        files = [FileInfo(path=path, size=recent[path].st_size) for path in new[:MOST_REPORTED]]
        saw_all_before, self._saw_all = self._saw_all, is_all
        if not is_all and (files or saw_all_before):
            return files, PARTLY_SEEN
        if len(new) > MOST_REPORTED:
            return files, f"`files` has {MOST_REPORTED} of the {len(new):,} files that changed."
        return files, None

    def is_empty(self) -> bool:
        return next(self._sandbox.workspace(self._id).work.glob("*"), None) is None

    def forget(self) -> None:
        self._known, self._saw_all = {}, True

    @cached_property
    def _folder(self) -> Folder:
        root = self._settings.workdir or self._sandbox.workspace(self._id).work
        return Folder(root, closed=self._settings.home)

    def _perform(self, request: FileRequest) -> KernelReply:
        operator_folders(self._settings)  # A --workdir that the jail refuses is refused here too.
        folder, path = self._folder, request.path
        if request.action == "list":
            return KernelReply(listing=folder.list_files(path))
        if request.action == "read":
            return KernelReply(chunk=folder.read(path, request.offset, request.length))
        if request.action == "delete":
            folder.delete(path)
        elif request.action == "abort":
            folder.abort(path, request.upload)
        else:
            is_last = request.action == "finish"
            folder.write(path, request.upload, request.offset, request.data, is_last=is_last)
            if is_last:
                now = time.time_ns()
                recent = _changed_between(folder.scan()[0], now - 1_000_000_000, now)
                if uploaded := recent.get(name := os.path.normpath(path)):
                    self._known[name] = uploaded.st_ctime_ns
        return KernelReply()

    async def _check_room(self, request: FileRequest) -> None:
        limit, is_first = self._settings.file_size_limit, request.offset == 0
        if max(request.length, request.offset + len(request.data)) > limit:
            most = limit.human_readable()
            raise LimitExceeded(f"A file may have {most} (--file-size-limit). Split or zip it.")
        size = max(len(request.data), request.length if is_first else 0)
        if size and not self._settings.workdir:
            await self._disk.reserve(size, measure=is_first)


def _changed_between(
    files: dict[str, os.stat_result], start_ns: int, end_ns: int
) -> dict[str, os.stat_result]:
    start_ns -= CLOCK_TICK_NS
    return {path: each for path, each in files.items() if start_ns <= each.st_ctime_ns <= end_ns}
