"""A shortcut to SQLite for the two small transactions around a warm cell.

Handing them to a thread and back takes longer than doing them. Here they run on the event loop,
on a connection that never waits: if the database is busy or failing, they go the usual way.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from runwright.store.database import Database

T = TypeVar("T")


class QuickDatabase:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def read(self, query: Callable[[Connection], T]) -> T:
        if self._db.is_sqlite:
            with suppress(DBAPIError):
                return query(self._connection)
        return await self._db.read(query)

    async def write(self, change: Callable[[Connection], T]) -> T:
        if self._db.is_sqlite:
            with suppress(DBAPIError):
                return self._write_at_once(change)
        return await self._db.write(change)

    def close(self) -> None:
        if connection := vars(self).pop("_connection", None):
            connection.close()

    def _write_at_once(self, change: Callable[[Connection], T]) -> T:
        connection = self._connection
        try:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            result = change(connection)
            connection.commit()
        finally:
            connection.rollback()
        return result

    @cached_property
    def _connection(self) -> Connection:
        connection = self._db.engine.connect()
        connection.detach()
        connection.exec_driver_sql("PRAGMA busy_timeout = 0")
        # A checkpoint waits for the disk. The heartbeat's writes make them instead.
        connection.exec_driver_sql("PRAGMA wal_autocheckpoint = 0")
        return connection
