import importlib
import pkgutil
import sqlite3

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from runwright.errors import InvalidInput, Unavailable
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
