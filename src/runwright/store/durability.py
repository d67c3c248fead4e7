"""Makes chosen commits outlast a power cut, and keeps SQLite's write-ahead log safe."""

import contextlib
import fcntl
import itertools
import os
import sqlite3
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor

from sqlalchemy import Connection, Engine, text
from sqlalchemy.exc import DBAPIError

from runwright.errors import DatabaseDown

# This is under SQLite's default of 1,000 pages, at which other programs would checkpoint.
LOG_BYTES = 4_000_000
TRIES_TO_EMPTY = 10

# Every value but `off` already flushes, and may also wait for a standby.
_COMMIT_SYNCHRONOUSLY = text(
    "SELECT set_config('synchronous_commit', 'on', true) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)


def sync_on_commit(connection: Connection) -> None:
    """Makes the enclosing `db.write` return only once its transaction is on disk.

    Both databases keep one ordered log, so every earlier commit, by any process, is then on disk
    too. Use it for a change whose loss would repeat a write, or allow one that a person forbade.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(_COMMIT_SYNCHRONOUSLY)
    connection.info["must_sync"] = True


def configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    """Sets up a new connection, be it ours or DBOS's."""
    connection.execute("PRAGMA foreign_keys = ON")
    # Deleted rows may hold credentials, so they are overwritten in the file.
    connection.execute("PRAGMA secure_delete = ON")
    # A commit then outlives the process with no sync. `WriteAheadLog.sync` adds one where needed.
    connection.execute("PRAGMA synchronous = NORMAL")
    # On macOS, a plain fsync leaves the data in the drive's cache.
    connection.execute("PRAGMA fullfsync = ON")
    # `WriteAheadLog.checkpoint_if_full` takes the place of automatic checkpoints.
    connection.execute("PRAGMA wal_autocheckpoint = 0")
    connection.execute(f"PRAGMA journal_size_limit = {LOG_BYTES}")


class WriteAheadLog:
    """Syncs and checkpoints the log of one SQLite database."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        with engine.connect() as connection:
            main = connection.exec_driver_sql("PRAGMA database_list").all()[0]
        self._path = f"{main.file}-wal"
        self._thread = ThreadPoolExecutor(1, "db-sync")
        self._tickets = itertools.count(1)
        self._synced_up_to = 0

    def sync(self) -> Future[None]:
        """Puts all commits so far on disk. Callers that wait together share one sync.

        `synchronous = FULL` would sync while it holds the write lock, so every other writer would
        wait for the disk too.
        """
        return self._thread.submit(self._sync, next(self._tickets))

    def checkpoint_if_full(self) -> None:
        """Copies a full log into the database, while no one can write.

        SQLite before 3.51.3 can lose commits if a writer restarts the log just as a checkpoint
        begins (its "WAL-reset bug"), and an automatic checkpoint doesn't keep writers out. Here
        one connection holds the write lock while another checkpoints. The next writer restarts
        the log and cuts its file to `LOG_BYTES`. After a failure, the next commit tries again.
        """
        with contextlib.suppress(OSError, DBAPIError):
            if os.path.getsize(self._path) > LOG_BYTES:
                self._checkpoint()

    def empty(self) -> None:
        """Copies the log into the database and cuts it, so that no deleted row is left in it.

        A write restarts the log only while no reader is using it, so this tries several times.
        """
        with self._engine.connect() as connection:
            page = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
            connection.exec_driver_sql("PRAGMA journal_size_limit = 0")
            try:
                for _ in range(TRIES_TO_EMPTY):
                    self._checkpoint()
                    connection.exec_driver_sql("PRAGMA user_version = 0")  # It changes nothing.
                    if os.path.getsize(self._path) < 2 * page:
                        return
                    time.sleep(0.02)
            finally:
                connection.exec_driver_sql(f"PRAGMA journal_size_limit = {LOG_BYTES}")

    def close(self) -> None:
        self._thread.shutdown()

    def _checkpoint(self) -> None:
        with self._engine.begin() as locker, self._engine.connect() as copier:
            locker.exec_driver_sql("BEGIN IMMEDIATE")
            copier.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").all()

    def _sync(self, ticket: int) -> None:
        if ticket < self._synced_up_to:
            return
        covered = next(self._tickets)
        try:
            # SQLite takes no lock on this file, so closing it here releases none.
            with open(self._path, "rb+", buffering=0) as log:
                os.fsync(log)
                if sys.platform == "darwin":
                    with contextlib.suppress(OSError):  # Not every file system has it.
                        fcntl.fcntl(log, fcntl.F_FULLFSYNC)
        except OSError as error:
            raise DatabaseDown(
                f"Can't write {self._path} to disk: {error.strerror}. Check the disk and that it "
                "has room, then try again."
            ) from error
        self._synced_up_to = covered
