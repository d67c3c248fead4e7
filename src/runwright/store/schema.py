"""The metadata that all tables share, and column types that act alike on both databases."""

from datetime import UTC, datetime

from sqlalchemy import Column, DateTime, Dialect, LargeBinary, MetaData, Text, TypeDecorator

from runwright.unicode import without_surrogates

metadata = MetaData(
    naming_convention={
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "pk": "pk_%(table_name)s",
    }
)


def owner_column(*, primary_key: bool = False) -> Column[str]:
    return Column("owner", Label(), nullable=False, primary_key=primary_key)


class Verbatim(TypeDecorator[str]):
    """Text that is read back exactly. It is stored as bytes, since Postgres refuses NUL in text."""

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> bytes | None:
        return None if value is None else value.encode(errors="surrogatepass")

    def process_result_value(self, value: bytes | None, dialect: Dialect) -> str | None:
        return None if value is None else value.decode(errors="surrogatepass")


class Label(TypeDecorator[str]):
    """Text for ids, names and titles. Characters that a database can't hold are replaced."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        if value is None:
            return None
        return without_surrogates(value).replace("\0", "\ufffd")


class Timestamp(TypeDecorator[datetime]):
    """A time in UTC. It is stored without a zone on both databases, since SQLite keeps none."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return None if value is None else value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return None if value is None else value.replace(tzinfo=UTC)
