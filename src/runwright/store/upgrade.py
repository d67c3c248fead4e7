"""Brings a database to this release's schema, once, however many processes start together."""

from pathlib import Path

from sqlalchemy import Connection, Engine, inspect, text

from runwright.errors import Unavailable

MIGRATIONS = Path(__file__).parent / "migrations"
POSTGRES_LOCK_ID = 0x72756E77


def upgrade_schema(engine: Engine, home: Path) -> None:
    with engine.connect() as connection:
        if _is_current(connection) and not _lacks_wal(connection):
            return
    # Only a database that needs Alembic pays for importing it.
    from alembic import command
    from alembic.config import Config
    from filelock import FileLock

    with FileLock(home / "upgrade.lock"), engine.begin() as connection:
        if engine.dialect.name == "sqlite":
            # This takes effect only in a new file. `Database.shrink` converts an older one.
            connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(text("SELECT pg_advisory_xact_lock(:id)"), {"id": POSTGRES_LOCK_ID})
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, "head")
    if engine.dialect.name == "sqlite":  # Migration 0008 has copied what 0.1.0 kept in this file.
        steps = Path(str(engine.url.database)).with_suffix(".steps.db")
        for suffix in ("", "-wal", "-shm"):
            Path(f"{steps}{suffix}").unlink(missing_ok=True)


def _lacks_wal(connection: Connection) -> bool:
    """Whether this is a SQLite file with no write-ahead log, as a copy made by VACUUM INTO is."""
    is_sqlite = connection.dialect.name == "sqlite"
    return is_sqlite and connection.exec_driver_sql("PRAGMA journal_mode").scalar() != "wal"


def _is_current(connection: Connection) -> bool:
    if not inspect(connection).has_table("alembic_version"):
        return False
    revision = connection.scalar(text("SELECT version_num FROM alembic_version"))
    # A migration's file name starts with its revision, and revisions count up.
    known = sorted(file.name.partition("_")[0] for file in MIGRATIONS.glob("versions/[0-9]*.py"))
    if revision is not None and revision not in known:
        raise Unavailable(
            f"This database was written by a newer runwright (schema {revision}; this release "
            f"knows up to {known[-1]}). Upgrade runwright, or set RUNWRIGHT_HOME to another folder."
        )
    return bool(revision == known[-1])
