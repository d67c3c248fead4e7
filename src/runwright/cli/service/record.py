"""The files by which a running service is seen from outside: its record and its log."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from pydantic import BaseModel

from runwright.settings.group import KIB, MIB

RECORD = "service.json"
LOG = "service.log"
LARGEST_LOG = 10 * MIB
SHOWN_LINES = 20


class RunningService(BaseModel, frozen=True):
    pid: int
    url: str
    user: str
    version: str
    since: datetime


@contextlib.contextmanager
def announcing(home: Path, service: RunningService) -> Iterator[None]:
    """Publishes the record. It counts while its file is locked, so no crash leaves a stale one."""
    with (draft := home / f"{RECORD}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(service.model_dump_json(), file=file, flush=True)
        draft.replace(home / RECORD)
        yield


def running_service(home: Path) -> RunningService | None:
    with contextlib.suppress(FileNotFoundError), (home / RECORD).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return RunningService.model_validate_json(file.read())
    return None


def log_size(home: Path) -> int:
    return (home / LOG).stat().st_size if (home / LOG).exists() else 0


def end_of_log(home: Path, after: int = 0) -> list[str]:
    """Returns the log's last lines, of those after a position."""
    with contextlib.suppress(FileNotFoundError), (home / LOG).open("rb") as file:
        file.seek(max(after, log_size(home) - 64 * KIB))
        return file.read().decode(errors="replace").splitlines()[-SHOWN_LINES:]
    return []


def rotate_log(home: Path) -> None:
    """Keeps one older log. The file is emptied in place, since the manager holds it open."""
    if log_size(home) > LARGEST_LOG:
        shutil.copyfile(home / LOG, home / f"{LOG}.1")
        os.truncate(home / LOG, 0)
