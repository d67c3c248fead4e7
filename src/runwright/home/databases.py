"""Copies a home's database into a backup's SQLite file, and back. These functions block."""

import contextlib
import importlib
import pkgutil
import sqlite3
from pathlib import Path

from sqlalchemy import Connection, Table, func, insert, literal, select

from runwright.errors import Conflict
from runwright.home.archive import DATABASE
from runwright.settings.core import CoreSettings
from runwright.store import tables
from runwright.store.database import Database
from runwright.store.durability import sync_on_commit
from runwright.store.schema import metadata

ROWS_AT_ONCE = 100


def opened_in(folder: Path, settings: CoreSettings) -> contextlib.closing[Database]:
    """Opens the SQLite file in a folder that is no home yet, and brings its schema up to date."""
    return contextlib.closing(
        Database(settings.model_copy(update={"home": folder, "database_url": None}))
    )


def snapshot(db: Database, folder: Path, settings: CoreSettings) -> None:
    """Copies the database as it is at one moment into `folder`. No writer waits for that."""
    with db.reading() as source:
        if db.is_sqlite:
            with contextlib.closing(sqlite3.connect(folder / DATABASE)) as file:
                source.connection.backup(file)
            return
        source.execution_options(isolation_level="REPEATABLE READ")
        with opened_in(folder, settings) as copy, copy.writing() as target:
            _copy_rows(source, target)


def load(copy: Database, db: Database) -> None:
    """Fills an empty database from a backup's, in one transaction."""
    with copy.reading() as source, db.writing() as target:
        if any(target.scalar(select(literal(1)).select_from(t).limit(1)) for t in _all_tables()):
            raise Conflict(
                f"The database at {db.url.set(query={})} has data, and a restore overwrites none. "
                "Create an empty one, and name it with RUNWRIGHT_DATABASE_URL."
            )
        _copy_rows(source, target)
        sync_on_commit(target)


def _copy_rows(source: Connection, target: Connection) -> None:
    for table in _all_tables():
        query = select(table).execution_options(yield_per=ROWS_AT_ONCE)
        for rows in source.execute(query).mappings().partitions():
            target.execute(insert(table), [dict(row) for row in rows])
        if target.dialect.name == "postgresql" and (key := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, key.name)
            target.execute(select(func.setval(sequence, func.max(key))))


def _all_tables() -> list[Table]:
    """Lists runwright's tables, each after those that it refers to."""
    for module in pkgutil.iter_modules(tables.__path__):
        importlib.import_module(f"{tables.__name__}.{module.name}")
    return metadata.sorted_tables
