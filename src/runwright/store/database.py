"""Connections and transactions, for SQLite and Postgres alike."""

import asyncio
import fcntl
import functools
import importlib
import json
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    Executable,
    Insert,
    Row,
    Table,
    create_engine,
    event,
    make_url,
)
from sqlalchemy.exc import ArgumentError, DatabaseError, DBAPIError, OperationalError

from runwright.errors import DatabaseDown, InvalidInput, Unavailable
from runwright.settings.core import CoreSettings
from runwright.store.durability import WriteAheadLog, configure_sqlite, sync_on_commit
from runwright.store.files import create_home
from runwright.store.notifications import Notifications
from runwright.store.upgrade import upgrade_schema

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql, sqlite
    from tenacity import RetryCallState

P = ParamSpec("P")
T = TypeVar("T")

BUSY_TIMEOUT_SECONDS = 60
THREADS = 8
DBOS_CONNECTIONS = 4
OUTAGE_SECONDS = 60
IDLE_TRANSACTION_SECONDS = 60
"""Postgres then ends the transaction of a process that froze or lost power, and frees its locks."""
TRIES_IN_DEADLOCK = 4
PAGES_AT_ONCE = 500
LARGEST_REWRITE = 1_000_000_000
"""The most live bytes in a file that is rewritten. More could outlast `BUSY_TIMEOUT_SECONDS`."""

logger = logging.getLogger(__name__)


class Database:
    """Opens the database and brings its schema up to date.

    Async code passes a function of a connection to `read` or `write`, which run it off the event
    loop. On SQLite a write holds the one write lock from its start. On Postgres it is READ
    COMMITTED, so lock the rows that you read in order to change them (`with_for_update`).
    """

    def __init__(self, settings: CoreSettings) -> None:
        self.on_write: Callable[[], None] | None = None
        """Is called on the event loop after each `write`."""
        self.url = _database_url(settings, create_home(settings))
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = make_engine(self.url)
        self._readers = ThreadPoolExecutor(THREADS, "db")
        # Writers that queue here are woken at once; SQLite's own busy handler sleeps and polls.
        self._writers = ThreadPoolExecutor(1, "db-write") if self.is_sqlite else self._readers
        with ExitStack() as stack, self._explained():
            # A shared lock on the home tells `restore` that it is in use, and waits for a restore.
            stack.callback(os.close, folder := os.open(settings.home, os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_SH)
            upgrade_schema(self.engine, settings.home)
            self._log = WriteAheadLog(self.engine) if self.is_sqlite else None
            self._home_lock = stack.pop_all()
        self._notifications = Notifications(self.url)
        # SQLite drops a connection's cache when another one writes, so the writer keeps its own.
        self._writer = self.engine.connect() if self.is_sqlite else None

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._explained(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """Opens the transaction of `write`, for code that already has a thread of its own."""
        with self.reading() as connection, self._transaction(connection):
            yield connection

    async def read(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def run() -> T:
            with self.reading() as connection:
                return query(connection, *args, **kwargs)

        return await asyncio.get_running_loop().run_in_executor(self._readers, run)

    async def look_up(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Is `read` for a few rows that are found by their key.

        On SQLite it runs on the event loop: it takes no lock, and less time than waking a thread.
        """
        if not self.is_sqlite:
            return await self.read(query, *args, **kwargs)
        with self._explained(), self._on_loop.begin():
            return query(self._on_loop, *args, **kwargs)

    async def write(
        self, change: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `change` in one transaction. It goes ahead even if the caller is cancelled.

        If Postgres undoes it to end a deadlock, it is run again.
        """

        def run(tries: int = TRIES_IN_DEADLOCK) -> tuple[T, Future[None] | None]:
            writing = self._transaction(self._writer) if self._writer else self.writing()
            try:
                with writing as connection:
                    result = change(connection, *args, **kwargs)
                    must_sync = connection.info["must_sync"]
            except DatabaseDown as error:
                if tries > 1 and _is_deadlock(error):
                    return run(tries - 1)
                raise
            return result, self._log.sync() if must_sync and self._log else None

        loop = asyncio.get_running_loop()
        writing = loop.run_in_executor(self._writers, run)
        # A cancelled caller no longer wants the error, and asyncio would log it as overlooked.
        writing.add_done_callback(lambda done: done.cancelled() or done.exception())
        result, syncing = await asyncio.shield(writing)
        if syncing:
            await asyncio.shield(asyncio.wrap_future(syncing))
        if self.on_write:
            self.on_write()
        return result

    async def write_durably(self, statement: Executable) -> Sequence[Row[*tuple[Any, ...]]]:
        """Runs one statement, and gives the rows that it returns once it is on disk."""

        def change(connection: Connection) -> Sequence[Row[*tuple[Any, ...]]]:
            sync_on_commit(connection)
            return connection.execute(statement).all()

        return await self.write(change)

    async def shrink(self) -> bool:
        """Returns some of SQLite's free pages to the file system, and says whether more are left.

        On Postgres that is autovacuum's job.
        """

        def run(log: WriteAheadLog) -> bool:
            with self.reading() as connection:
                has_more = _release_pages(connection)
                (log.checkpoint_if_full if has_more else log.empty)()
            return has_more

        loop = asyncio.get_running_loop()
        return self._log is not None and await loop.run_in_executor(self._writers, run, self._log)

    def retrying(self, operation: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
        """Makes work in progress outlast a restart of Postgres: `db.retrying(db.write)(change)`.

        The operation must be safe to repeat, since a commit can succeed while its answer is lost.
        """
        if self.is_sqlite:  # There is no server that could come back.
            return operation
        from tenacity import retry, stop_after_delay, wait_exponential

        pause = wait_exponential(0.1, max=1)
        policy = retry(
            retry=_is_outage, wait=pause, stop=stop_after_delay(OUTAGE_SECONDS), reraise=True
        )
        return policy(operation)

    def changes(self, topic: str, *, every: float = 5) -> AsyncIterator[None]:
        """Yields at once, then after each `notify(connection, topic)`, or else `every` seconds.

        Read what you wait for in the loop's body. No change after that read is missed.
        """
        return self._notifications.changes(topic, every)

    def close(self) -> None:
        self._writers.shutdown()
        self._readers.shutdown()
        for connection in filter(None, (self._writer, vars(self).pop("_on_loop", None))):
            connection.close()
        if self._log:
            self._log.close()
        self._notifications.close()
        self.engine.dispose()
        self._home_lock.close()

    @functools.cached_property
    def _on_loop(self) -> Connection:
        """The connection for look-ups. Taking one from the pool would add half to their time."""
        return self.engine.connect()

    @contextmanager
    def _transaction(self, connection: Connection) -> Iterator[Connection]:
        notified: set[int] = set()
        with self._explained(), ExitStack() as stack:
            if self.is_sqlite:  # A commit that fails can leave its transaction open.
                stack.callback(connection.connection.rollback)
            stack.enter_context(connection.begin())
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            connection.info.update(notified=notified, must_sync=False)
            yield connection
        if notified:
            self._notifications.committed(notified)
        if self._log:
            self._log.checkpoint_if_full()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            # The other subclasses, such as IntegrityError, are for the caller to handle.
            is_down = type(error) in (OperationalError, DatabaseError)
            if not (is_down or error.connection_invalidated):
                raise
            cause = str(error.orig).partition("\n")[0]
            raise DatabaseDown(
                f"The database at {self.url.set(query={})} failed: {cause}. Check that it is "
                "reachable and writable and that its disk has room, then try again."
            ) from error


def _release_pages(connection: Connection) -> bool:
    run = connection.exec_driver_sql
    names = ("freelist_count", "page_count", "page_size", "auto_vacuum")
    free, total, size, is_incremental = (run(f"PRAGMA {name}").scalar_one() for name in names)
    if is_incremental and free:
        run("BEGIN IMMEDIATE")
        for _ in range(min(free, PAGES_AT_ONCE)):  # The driver frees only one page a statement.
            run("PRAGMA incremental_vacuum(1)").close()
        connection.commit()
        return bool(free > PAGES_AT_ONCE)
    # A file from 0.2.0 must be rewritten once, while writers wait, before it can shrink in steps.
    if free > total / 10 and (total - free) * size <= LARGEST_REWRITE:
        run("PRAGMA auto_vacuum = INCREMENTAL")
        run("VACUUM")
    return False


def _is_deadlock(error: DatabaseDown) -> bool:
    cause = error.__cause__
    return isinstance(cause, DBAPIError) and getattr(cause.orig, "sqlstate", None) == "40P01"


def _is_outage(attempt: "RetryCallState") -> bool:
    error = attempt.outcome.exception() if attempt.outcome else None
    task = asyncio.current_task()
    # A task that is cleaning up after its cancellation must not linger.
    if not isinstance(error, DatabaseDown) or (task and task.cancelling()):
        return False
    logger.warning("Waiting for the database: %s", error)
    return True


def upsert(connection: Connection, table: Table) -> "sqlite.Insert | postgresql.Insert":
    """Returns an INSERT that has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    return _dialect_insert(connection.dialect.name, table)


@functools.cache
def replacing_insert(dialect: str, table: Table) -> Insert:
    """Returns an INSERT that replaces any old row. It is cached, since building it is slow."""
    insert = _dialect_insert(dialect, table)
    others = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=others)


@functools.cache
def insert_if_new(dialect: str, table: Table) -> Insert:
    """Returns an INSERT that leaves any old row as it is."""
    return _dialect_insert(dialect, table).on_conflict_do_nothing()


def _dialect_insert(dialect: str, table: Table) -> "sqlite.Insert | postgresql.Insert":
    return importlib.import_module(f"sqlalchemy.dialects.{dialect}").insert(table)  # type: ignore[no-any-return]


def _database_url(settings: CoreSettings, home: Path) -> URL:
    if settings.database_url is None:
        return URL.create("sqlite", database=str(home / "runwright.db"))
    refusal = InvalidInput(
        "RUNWRIGHT_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST/NAME or "
        "sqlite:///FILE. Unset it to use SQLite in the home."
    )
    try:
        url = make_url(settings.database_url.get_secret_value())
    except (ArgumentError, ValueError):
        raise refusal from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database and url.database != ":memory:":
        return url
    raise refusal


def make_engine(url: URL, *, for_dbos: bool = False) -> Engine:
    """Creates a pool of connections. On the pool for DBOS, the driver begins transactions."""
    if url.get_backend_name() == "sqlite":
        isolation_level = "IMMEDIATE" if for_dbos else None
        engine = create_engine(
            url,
            connect_args={"timeout": BUSY_TIMEOUT_SECONDS, "isolation_level": isolation_level},
            pool_size=THREADS + 1,
            pool_use_lifo=True,  # The last connection used has the most statements prepared.
            max_overflow=-1,
            json_serializer=json.JSONEncoder(separators=(",", ":")).encode,
            hide_parameters=True,
        )
        event.listen(engine, "connect", configure_sqlite)
        return engine
    try:
        engine = create_engine(
            url,
            connect_args={"connect_timeout": 10},
            pool_size=DBOS_CONNECTIONS if for_dbos else THREADS,
            max_overflow=0 if for_dbos else 10,
            pool_pre_ping=True,
            hide_parameters=True,
        )
    except ImportError:
        raise Unavailable("Postgres needs psycopg. Install runwright's extra `postgres`.") from None
    event.listen(engine, "connect", _configure_postgres)
    return engine


def _configure_postgres(connection: Any, _record: object) -> None:
    connection.execute(f"SET idle_in_transaction_session_timeout = '{IDLE_TRANSACTION_SECONDS}s'")
    connection.commit()
