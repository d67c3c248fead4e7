import asyncio
import importlib
import pkgutil
import sqlite3
import threading

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy.exc import IntegrityError

from runwright import InvalidInput, Unavailable
from runwright.store import tables
from runwright.store.schema import metadata

pytestmark = pytest.mark.anyio

for module in pkgutil.iter_modules(tables.__path__):
    importlib.import_module(f"{tables.__name__}.{module.name}")


async def test_migrations_build_the_declared_tables(make_app, database_url):
    with make_app(database_url=database_url).db.reading() as connection:
        # The full-text index differs by database, and is not declared.
        options = {"include_name": lambda name, *_: not str(name).startswith("search_fts")}
        assert (
            compare_metadata(MigrationContext.configure(connection, opts=options), metadata) == []
        )


def test_every_table_has_an_owner():
    assert [name for name, table in metadata.tables.items() if "owner" not in table.c] == []


async def test_the_home_is_private(make_app, home):
    make_app().db.close()
    assert home.stat().st_mode & 0o777 == 0o700


async def test_a_newer_database_is_refused_untouched(make_app, home):
    make_app().db.close()
    file = home / "runwright.db"
    connection = sqlite3.connect(file, isolation_level=None)
    connection.execute("UPDATE alembic_version SET version_num = '9999'")
    connection.close()
    before = file.read_bytes()
    with pytest.raises(Unavailable, match="newer runwright"):
        make_app().db.close()
    assert file.read_bytes() == before


async def test_a_file_that_is_no_database_is_named(make_app, home):
    home.mkdir()
    (home / "runwright.db").write_text("not a database " * 100)
    with pytest.raises(Unavailable, match=r"runwright\.db"):
        make_app().db.close()


@pytest.mark.parametrize("url", ["mysql://me:hunter2@localhost/db", "hunter2"])
async def test_a_bad_url_is_refused_without_showing_it(make_app, url):
    with pytest.raises(InvalidInput, match="RUNWRIGHT_DATABASE_URL") as refusal:
        make_app(database_url=url).db.close()
    assert "hunter2" not in str(refusal.value)


def run_all(connection, *statements):
    return [connection.exec_driver_sql(each) for each in statements][-1].scalars().all()


async def test_writes_go_on_after_a_commit_that_failed(make_app):
    db = make_app().db
    table = "CREATE TABLE t (n int PRIMARY KEY, m int REFERENCES t DEFERRABLE INITIALLY DEFERRED)"
    await db.write(run_all, table, "SELECT 1")
    with pytest.raises(IntegrityError):
        await db.write(run_all, "INSERT INTO t VALUES (1, 99) RETURNING n")
    assert await db.write(run_all, "INSERT INTO t VALUES (2, 2)", "SELECT n FROM t") == [2]


async def test_a_frozen_writer_loses_its_locks(make_app, postgres_url, monkeypatch):
    db = make_app(database_url=postgres_url).db
    await db.write(run_all, "CREATE TABLE t AS VALUES (0)", "SELECT 1")
    frozen = make_app(database_url=postgres_url).db
    monkeypatch.setattr("runwright.store.database.IDLE_TRANSACTION_SECONDS", 1)
    frozen.engine.dispose()
    add = "UPDATE t SET column1 = column1 + {} RETURNING column1".format
    with pytest.raises(Unavailable, match="try again"), frozen.writing() as connection:
        run_all(connection, add(10))
        assert await db.write(run_all, "SET LOCAL lock_timeout = '60s'", add(1)) == [1]
    assert await db.read(run_all, "SELECT column1 FROM t") == [1]


async def test_the_loser_of_a_deadlock_is_run_again(make_app, postgres_url):
    db = make_app(database_url=postgres_url).db
    await db.write(run_all, "CREATE TABLE t AS VALUES (1, 0), (2, 0)", "SELECT 1")
    add = "UPDATE t SET column2 = column2 + 1 WHERE column1 = {} RETURNING 1".format
    both_hold_one, tries = threading.Barrier(2), []

    def add_to_both(connection, first, second):
        tries.append(first)
        run_all(connection, add(first))
        if tries.count(first) == 1:
            both_hold_one.wait(30)
        run_all(connection, add(second))

    await asyncio.gather(db.write(add_to_both, 1, 2), db.write(add_to_both, 2, 1))
    assert len(tries) > 2
    assert await db.read(run_all, "SELECT column2 FROM t") == [2, 2]
