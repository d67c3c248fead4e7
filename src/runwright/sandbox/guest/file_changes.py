"""Tells the host before a saved tool changes a mounted file in a way that a rerun would repeat.

Writing a file anew is no such change, unless the code has read that file first.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from .link import Link

NEW_CONTENT = os.O_TRUNC | os.O_EXCL


class FileWatch:
    """An audit hook. It sees Python's own file functions, and none of a compiled library's."""

    def __init__(self, folders: list[str], link: Link) -> None:
        self._folders = [os.path.join(folder, "") for folder in folders]
        self._link = link
        own = os.path.join(os.getcwd(), "")
        self._scratch = () if own in self._folders else own
        """The tool's own folder is emptied for each run, even if a mount is around it."""
        self._was_read_first: dict[str, bool] = {}

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            # A line in a log is about one attempt, so each attempt may add its own.
            if (path := self._mounted(arguments[0])) and not _is_logging():
                self._opens(path, arguments[2])
        elif event == "os.rename":
            if path := self._mounted(arguments[1]):
                self._opens(path, os.O_WRONLY | os.O_TRUNC)
        elif event == "sqlite3.connect":
            name = str(arguments[0]).removeprefix("file:")
            if name not in ("", ":memory:") and "mode=ro" not in name:
                self._tell(self._mounted(name))
        elif event in ("subprocess.Popen", "os.system"):
            command = f"{arguments[:3]} {os.getcwd() if self._scratch == () else ''}"
            self._tell(next((each for each in self._folders if each[:-1] in command), None))

    def _opens(self, path: str, flags: int) -> None:
        only_reads = not flags & (os.O_WRONLY | os.O_RDWR)
        was_read = self._was_read_first.setdefault(path, only_reads)
        edits = flags & os.O_APPEND or (flags & os.O_RDWR and not flags & NEW_CONTENT)
        if edits or (was_read and not only_reads):
            self._tell(path)

    def _mounted(self, name: Any) -> str | None:
        """Returns a file's real path, if that is in a folder which the code may change."""
        if isinstance(name, int) or (name := os.fsdecode(name)).endswith((".py", ".pyc")):
            return None
        path: str = os.path.realpath(name)
        is_inside = path.startswith(tuple(self._folders)) and not path.startswith(self._scratch)
        return path if is_inside else None

    def _tell(self, path: str | None) -> None:
        if path and not self._link.is_forked:
            self._link.ask("file_change", path=path)


def _is_logging() -> bool:
    return sys._getframe(2).f_globals.get("__name__") == "logging"
