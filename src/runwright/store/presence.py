"""Tracks which processes are alive, so that a live one can take over the work of a dead one."""

import asyncio
import contextlib
import fcntl
import functools
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection, Row, bindparam, delete, select, update

from runwright.errors import DatabaseDown
from runwright.settings.core import CoreSettings
from runwright.store.database import Database, insert_if_new
from runwright.store.tables.operations import processes

if TYPE_CHECKING:
    from filelock import BaseFileLock

K = TypeVar("K")

BEATS_PER_TIMEOUT = 5

_NAMED = select(processes).where(processes.c.id.in_(bindparam("ids", expanding=True)))
_BEAT = (
    update(processes)
    .where(processes.c.id == bindparam("process"))
    .values(beats=processes.c.beats + 1)
)


class Presence:
    """Registers this process, and tells whether others are alive.

    A process that shares this home and machine is dead exactly when its lock file is free. That is
    known at once, and a paused process is not mistaken for a dead one. Any other process is dead
    once its count of heartbeats has not changed for `process_timeout`, so clocks need not agree.
    """

    def __init__(self, settings: CoreSettings, db: Database) -> None:
        self.id = uuid.uuid4().hex
        self._settings = settings
        self._db = db
        self._machine = f"{socket.gethostname()}:{settings.home}"
        self._last_change: dict[str, tuple[int, float]] = {}
        self._takes_webhooks = False
        self._closed = threading.Event()
        self._heartbeat: threading.Thread | None = None

    @functools.cached_property
    def _own_lock(self) -> "BaseFileLock":
        from filelock import FileLock

        return FileLock(self._lock_file(self.id), thread_local=False)

    async def announce(self) -> str:
        """Registers this process and returns its id. Call it before storing that id on work."""
        if self._heartbeat is None:
            if not self._own_lock.is_locked:
                self._own_lock.acquire()
            await self._db.write(self._beat)
        if self._heartbeat is None:
            # A thread, so that a busy event loop doesn't make this process look dead.
            self._heartbeat = threading.Thread(
                target=self._keep_beating, name="heartbeat", daemon=True
            )
            self._heartbeat.start()
        return self.id

    async def announce_webhooks(self) -> None:
        """Lets the others know that this process now takes the deliveries of webhooks."""
        self._takes_webhooks = True
        await self.announce()
        with contextlib.suppress(DatabaseDown):  # Then a later heartbeat stores it.
            await self._db.write(self._beat)

    async def abandoned(
        self, work: Mapping[K, str | None], is_active_here: Callable[[K], bool] = lambda _: True
    ) -> set[K]:
        """Find the work that no process is doing. `work` maps each piece to its process, if any.

        A piece is abandoned if its process has ended. It also is if it names this process and is
        not `is_active_here`, as happens when its end could not be stored.
        """
        dead = await self.dead_among({process for process in work.values() if process})
        return {
            key
            for key, process in work.items()
            if process in dead or (process == self.id and not is_active_here(key))
        }

    async def is_alive(self, process: str) -> bool:
        return not await self.dead_among([process])

    async def dead_among(self, ids: Collection[str]) -> set[str]:
        """Returns the ids of ended processes. One on another machine takes repeated calls."""
        others = list(set(ids) - {self.id})
        if not others:
            return set()
        try:
            rows = await self._db.read(lambda db: db.execute(_NAMED, {"ids": others}).all())
            ended = {row.id for row in rows if not self._shows_life(row)}
            if ended:
                await self._db.write(self._forget, ended)
        except DatabaseDown:
            self._last_change.clear()  # Nobody can beat while the database is down.
            raise
        return ended | (set(others) - {row.id for row in rows})

    async def aclose(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        if self._heartbeat is not None:
            await asyncio.to_thread(self._heartbeat.join)
            try:
                await self._db.write(self._forget, {self.id})
            except DatabaseDown:
                return  # The others will find the entry stale.
            finally:
                self._own_lock.release()

    def _shows_life(self, process: Row[Any]) -> bool:
        lock_file = self._lock_file(process.id)
        # Containers can share a host name and a home's path, and still have homes of their own.
        if process.machine == self._machine:
            try:
                with lock_file.open("rb") as file:
                    # Take a shared lock, or two readers would mistake each other for the owner.
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return False
            except BlockingIOError:
                return True
            except FileNotFoundError:
                pass
        beats, since = self._last_change.get(process.id, (None, 0.0))
        if beats != process.beats:
            self._last_change[process.id] = (process.beats, time.monotonic())
            return True
        return time.monotonic() - since < self._settings.process_timeout

    def _keep_beating(self) -> None:
        while not self._closed.wait(self._settings.process_timeout / BEATS_PER_TIMEOUT):
            try:
                with self._db.writing() as connection:
                    self._beat(connection)
            except DatabaseDown:
                self._last_change.clear()

    def _beat(self, connection: Connection) -> None:
        news = {"takes_webhooks": self._takes_webhooks}
        if not connection.execute(_BEAT, news | {"process": self.id}).rowcount:
            place = {"owner": self._settings.user, "machine": self._machine, "pid": os.getpid()}
            entry = insert_if_new(connection.dialect.name, processes)
            connection.execute(entry, {"id": self.id, "beats": 0, **place, **news})

    def _forget(self, connection: Connection, ids: set[str]) -> None:
        connection.execute(delete(processes).where(processes.c.id.in_(ids)))
        for process_id in ids:
            self._last_change.pop(process_id, None)
            self._lock_file(process_id).unlink(missing_ok=True)

    def _lock_file(self, process_id: str) -> Path:
        return self._settings.home / "processes" / f"{process_id}.lock"
