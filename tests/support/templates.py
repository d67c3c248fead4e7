"""Databases that are migrated once and then copied, since migrating is half of an app's start."""

import contextlib
import os
import shutil
import tempfile
import uuid
from pathlib import Path

from sqlalchemy import Engine, create_engine, event, make_url, text

from runwright.settings import load_settings
from runwright.store.database import Database

SQLITE_TEMPLATE = "TEST_SQLITE_TEMPLATE"
"""The variable that names the file to copy. Forked processes read it too."""


def migrate(home, url):
    """Creates runwright's tables and those of DBOS."""
    from dbos import DBOS

    Database(load_settings(home=home, database_url=url)).close()
    DBOS.migrate(url)


@event.listens_for(Engine, "do_connect")
def copy_sqlite_template(dialect, _record, arguments, _options):
    """Puts a copy of the template where a home's first connection would create an empty file."""
    if dialect.name != "sqlite" or not (template := os.environ.get(SQLITE_TEMPLATE)):
        return
    file = Path(arguments[0])
    if file.name == "runwright.db" and not file.exists():
        # Another process may be first. Any other failure is for runwright to meet and report.
        with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=file.parent) as copy:
            shutil.copy(template, copy.name)
            os.link(copy.name, file)


@contextlib.contextmanager
def postgres_database(template="template1"):
    """Gives the URL of a new database on the server that TEST_POSTGRES_URL names."""
    server = make_url(os.environ["TEST_POSTGRES_URL"])
    admin = create_engine(server.set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT")
    name = f"test_{uuid.uuid4().hex}"
    with admin.connect() as connection:
        connection.execute(text(f"CREATE DATABASE {name} TEMPLATE {template}"))
        yield server.set(database=name).render_as_string(hide_password=False)
        connection.execute(text(f"DROP DATABASE {name} WITH (FORCE)"))
    admin.dispose()
