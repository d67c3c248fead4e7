"""A shortcut to SQLite for small transactions on a hot path.

Handing them to a thread and back takes longer than doing them. Here they run on the event loop,
on a connection that never waits: if the database is busy or failing, they go the usual way.
Everyone shares that connection, since another's write would empty its page cache.
"""

import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

if TYPE_CHECKING:
    from runwright.store.database import Database

P = ParamSpec("P")
T = TypeVar("T")

# A checkpoint waits for the disk, so it is left to the heartbeat's writes, unless ours come so
# thick that those never catch up.
MOST_LOG_PAGES = 10_000


class QuickDatabase:
    def __init__(self, db: "Database") -> None:
        self.is_sqlite = db.is_sqlite
        self._db = db

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        if self.is_sqlite:
            with suppress(DBAPIError):
                return query(self._connection, *args, **kwargs)
        return await self._db.read(query, *args, **kwargs)

    async def write(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        if self.is_sqlite:
            with suppress(DBAPIError, sqlite3.Error):
                connection = self._connection
                driver: Any = connection.connection.dbapi_connection
                try:
                    if not connection.in_transaction():  # A read leaves SQLAlchemy's open.
                        connection.begin()
                    driver.execute("BEGIN IMMEDIATE")
                    result = change(connection, *args, **kwargs)
                    connection.commit()
                finally:
                    connection.rollback()
                return result
        return await self._db.write(change, *args, **kwargs)

    def close(self) -> None:
        if connection := vars(self).pop("_connection", None):
            connection.close()

    @cached_property
    def _connection(self) -> Connection:
        connection = self._db.engine.connect()
        connection.detach()
        connection.exec_driver_sql("PRAGMA busy_timeout = 0")
        connection.exec_driver_sql(f"PRAGMA wal_autocheckpoint = {MOST_LOG_PAGES}")
        return connection
