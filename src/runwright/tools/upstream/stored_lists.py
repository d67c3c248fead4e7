"""Lists of tools on disk, so that a search needn't start every server."""

import contextlib
import time
from pathlib import Path

from pydantic import TypeAdapter

from runwright.store.files import write_atomically
from runwright.tools.source import Tool

TOOLS = TypeAdapter(tuple[Tool, ...])


class StoredList:
    """Only a cache: if it can't be read or written, the server is asked."""

    def __init__(self, home: Path, fingerprint: str) -> None:
        self._path = home / "tool-lists" / f"{fingerprint}.json"

    def read(self) -> tuple[tuple[Tool, ...], float] | None:
        """The tools, and the time at which they were listed."""
        try:
            return TOOLS.validate_json(self._path.read_bytes()), self._path.stat().st_mtime
        except (OSError, ValueError):
            return None

    def write(self, tools: tuple[Tool, ...], keep_seconds: float) -> None:
        folder = self._path.parent
        with contextlib.suppress(OSError, ValueError):
            folder.mkdir(exist_ok=True)
            # Every edit of an entry leaves a list that nothing will read again.
            for other in folder.iterdir():
                if other.stat().st_mtime < time.time() - keep_seconds:
                    other.unlink(missing_ok=True)
            write_atomically(self._path, TOOLS.dump_json(tools))

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
