"""Turns the files that arrive in watched folders into events.

A scan compares a folder with what has been reported, so it also finds what came while nothing ran.
The system's notifications only say when to scan. Any number of processes may scan at once.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, select, update

from runwright.clock import now
from runwright.concurrency import TaskSet, wait_until_set
from runwright.errors import NotFound
from runwright.rights import Rights
from runwright.runs.engine.executor import log_fault
from runwright.saved.schedules import events
from runwright.saved.schedules.folders import FileStamp, Watch
from runwright.saved.schedules.ticks import LockedSchedule
from runwright.store.database import Database, replacing_insert
from runwright.store.tables.saved import WATCH_TOPIC, schedules, watched_files

QUIET_SECONDS = 2
"""How long a file must stay the same to count as whole."""
RESCAN_SECONDS = 30
"""Network drives send no notifications, and others can be lost."""
PATHS_IN_AN_EVENT = 100
KEEP_GONE = timedelta(days=30)
UNREADABLE = "The watched folder can't be read"

ChangeSchedule = Callable[[str, str, Callable[[LockedSchedule], None]], Awaitable[object]]

logger = logging.getLogger(__name__)

_FILE = watched_files.c
_ITS = _FILE.schedule_id == bindparam("schedule")
_KNOWN = select(watched_files).where(_ITS)
_HASHES = select(_FILE.path_hash).where(_ITS)
_MARK = update(watched_files).where(_ITS, _FILE.path_hash == bindparam("file"))
_PROBLEM = select(schedules.c.problem).where(schedules.c.id == bindparam("schedule"))
_WATCHES = select(*schedules.c["id", "owner", "watch", "rights"]).where(
    schedules.c.watch.is_not(None)
)


class FolderWatcher:
    def __init__(self, db: Database, rights: Rights, home: Path, change: ChangeSchedule) -> None:
        self._db = db
        self._rights = rights
        self._home = home
        self._change = change

    async def run(self) -> None:
        """Watches the folders that both their schedule and this process may read, for ever."""
        tasks, watched = TaskSet(), dict[tuple[str, str], Watch]()
        async with contextlib.aclosing(tasks):
            async for _ in self._db.changes(WATCH_TOPIC, every=RESCAN_SECONDS):
                rows = await self._db.read(lambda each: each.execute(_WATCHES).all())
                if (wanted := self._allowed(rows)) != watched:
                    await tasks.aclose()
                    watched, wakers = wanted, []
                    for (user, schedule_id), watch in watched.items():
                        wakers.append((watch, changed := asyncio.Event()))
                        tasks.start(self._follow(user, schedule_id, watch, changed))
                    for is_deep in {"/" in watch.pattern for watch in watched.values()}:
                        some = [each for each in wakers if ("/" in each[0].pattern) == is_deep]
                        tasks.start(_wake_on_changes(some, is_deep))

    def _allowed(self, rows: Sequence[Row[Any]]) -> dict[tuple[str, str], Watch]:
        return {
            (row.owner, row.id): watch
            for row in rows
            if (watch := Watch.parse(row.watch)).is_within(
                self._rights & Rights.from_json(row.rights)
            )
        }

    async def _follow(
        self, user: str, schedule_id: str, watch: Watch, changed: asyncio.Event
    ) -> None:
        unreported: dict[FileStamp, float] = {}
        changed.set()  # Notifications begin a moment after the first scan, so a second follows.
        while True:
            began = time.monotonic()
            try:
                unreported = await self._scan(user, schedule_id, watch, unreported)
            except NotFound:
                return
            except Exception as error:
                log_fault(f"Can't watch the folder of the schedule {schedule_id}", error)
                await asyncio.sleep(RESCAN_SECONDS)
            # A folder that is large and busy must not take all of the process's time.
            await asyncio.sleep(QUIET_SECONDS / 4 + min(4 * (time.monotonic() - began), 10))
            await wait_until_set(changed, QUIET_SECONDS / 4 if unreported else RESCAN_SECONDS)
            changed.clear()

    async def _scan(
        self, user: str, schedule_id: str, watch: Watch, unreported: dict[FileStamp, float]
    ) -> dict[FileStamp, float]:
        """Reports the new files that are whole. Returns the others, each with when it was seen."""
        change, this = partial(self._change, user, schedule_id), {"schedule": schedule_id}
        said = await self._db.read(lambda connection: connection.scalar(_PROBLEM, this))
        try:
            files = await asyncio.to_thread(watch.files, self._home)
        except OSError as error:
            if not said:
                problem = f"{UNREADABLE}: {watch.folder}: {error.strerror}."
                await change(lambda schedule: schedule.note_problem(problem))
            return {}
        if said and said.startswith(UNREADABLE):
            await change(lambda schedule: schedule.note_problem(None))
        new, moved = await self._db.read(_compare, schedule_id, files)
        moment = time.monotonic()
        seen = {file: unreported.get(file, moment) for file in new}
        quiet = [file for file in new if moment - seen[file] >= QUIET_SECONDS]
        whole = await asyncio.to_thread(lambda: set(filter(FileStamp.is_whole, quiet)))
        if whole or moved:
            await change(partial(_report, files=files, whole=whole))
        return {file: since for file, since in seen.items() if file not in whole}


def remember(
    connection: Connection, user: str, schedule_id: str, files: Iterable[FileStamp]
) -> None:
    """Stores files as reported."""
    place = {"owner": user, "schedule_id": schedule_id, "gone_at": None}
    rows = [
        place | {"path_hash": x.path_hash, "size": x.size, "mtime": x.mtime, "ctime": x.ctime}
        for x in files
    ]
    if rows:
        connection.execute(replacing_insert(connection.dialect.name, watched_files), rows)


def _compare(
    connection: Connection, schedule_id: str, files: list[FileStamp]
) -> tuple[list[FileStamp], dict[str, bool]]:
    """Returns the new files, and by hash those that have gone (True) or are back (False).

    A file that is back is new if it was moved or copied, and not if its drive was only away.
    """
    known = {row.path_hash: row for row in connection.execute(_KNOWN, {"schedule": schedule_id})}
    new, moved = [], {}
    for file in files:
        row = known.pop(file.path_hash, None)
        is_same = row is not None and (row.size, row.mtime) == (file.size, file.mtime)
        if row is None or not is_same or (row.gone_at and row.ctime != file.ctime):
            new.append(file)
        elif row.gone_at:
            moved[row.path_hash] = False
    return new, moved | {key: True for key, row in known.items() if not row.gone_at}


def _report(schedule: LockedSchedule, files: list[FileStamp], whole: set[FileStamp]) -> None:
    """Makes events of the whole files, unless another process has reported them meanwhile."""
    connection, row, this = schedule.connection, schedule.row, {"schedule": schedule.row.id}
    new, moved = _compare(connection, row.id, files)
    arrived = sorted(whole.intersection(new), key=lambda file: (file.mtime, file.path))
    paths = _join_open_events(schedule, arrived, files)
    remember(connection, row.owner, row.id, arrived)
    for start in range(0, len(paths), PATHS_IN_AN_EVENT):
        schedule.add_event({"paths": paths[start : start + PATHS_IN_AN_EVENT]})
    if moved:
        marks = [
            this | {"file": k, "gone_at": now() if gone else None} for k, gone in moved.items()
        ]
        connection.execute(_MARK, marks)
        long_gone = delete(watched_files).where(_ITS, _FILE.gone_at < now() - KEEP_GONE)
        connection.execute(long_gone, this)
    schedule.advance()


def _join_open_events(
    schedule: LockedSchedule, arrived: list[FileStamp], files: list[FileStamp]
) -> list[str]:
    """Leaves a changed file to the event that has yet to handle it, and returns the other paths.

    That event reads the file as it is now, so a second event would send its content twice. A failed
    one is tried again, without the files that have gone, since only it knows what it has sent.
    """
    connection, schedule_id = schedule.connection, schedule.row.id
    paths = [file.path for file in arrived]
    known = set(connection.scalars(_HASHES, {"schedule": schedule_id})) if arrived else set()
    if known.isdisjoint(file.path_hash for file in arrived):
        return paths
    schedule.record_last_firing()
    left = set(paths).difference(
        *events.paths_by_event(connection, schedule_id, "waiting").values()
    )
    there = {file.path for file in files}
    for event_id, its_paths in events.paths_by_event(connection, schedule_id, "failed").items():
        if not left.isdisjoint(its_paths):
            events.set_paths(connection, event_id, [path for path in its_paths if path in there])
            schedule.replay_event(event_id)
            left.difference_update(its_paths)
    return [path for path in paths if path in left]


async def _wake_on_changes(wakers: list[tuple[Watch, asyncio.Event]], is_deep: bool) -> None:
    from watchfiles import awatch

    options: dict[str, Any] = {"watch_filter": None, "step": 200, "ignore_permission_denied": True}
    folders = {watch.folder for watch, _ in wakers}
    while there := await asyncio.to_thread(lambda: [each for each in folders if each.is_dir()]):
        try:
            async for changes in awatch(*there, recursive=is_deep, **options):
                parents = {Path(path).parent for _, path in changes}
                for watch, changed in wakers:
                    if any(each.is_relative_to(watch.folder) for each in parents):
                        changed.set()
        except ExceptionGroup:  # A change couldn't be reported, as when a name isn't UTF-8.
            await asyncio.sleep(QUIET_SECONDS)
            for _, changed in wakers:
                changed.set()
        except (OSError, RuntimeError) as error:
            logger.warning("Watched folders are only scanned every %d s: %s", RESCAN_SECONDS, error)
            return
