"""Browser sessions and one-time sign-in links. Only the hashes of their secrets are stored."""

import secrets
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy import ColumnElement, Connection, delete, insert, select

from runwright.clock import now
from runwright.store.database import Database
from runwright.store.tables.web import web_sessions
from runwright.store.tokens import hash_secret


@dataclass(frozen=True)
class Session:
    user: str
    token_id: str | None
    """None if it began with a link."""


class Sessions:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def open(self, session: Session, lifetime: timedelta, *, is_link: bool = False) -> str:
        """Gives the secret."""
        secret = secrets.token_urlsafe(32)
        entry = insert(web_sessions).values(
            sha256=hash_secret(secret),
            owner=session.user,
            token_id=session.token_id,
            is_link=is_link,
            expires_at=now() + lifetime,
        )

        def store(connection: Connection) -> None:
            connection.execute(delete(web_sessions).where(web_sessions.c.expires_at < now()))
            connection.execute(entry)

        await self._db.write(store)
        return secret

    async def find(self, secret: str) -> Session | None:
        query = select(*web_sessions.c["owner", "token_id"]).where(_valid(secret, is_link=False))
        row = await self._db.read(lambda connection: connection.execute(query).first())
        return None if row is None else Session(*row)

    async def end(self, secret: str, *, is_link: bool = False) -> Session | None:
        """Gives what it ended. Of two callers with one secret, only one gets it."""
        change = delete(web_sessions).where(_valid(secret, is_link=is_link))
        ended = change.returning(*web_sessions.c["owner", "token_id"])
        rows = await self._db.write_durably(ended)
        return Session(*rows[0]) if rows else None


def _valid(secret: str, *, is_link: bool) -> ColumnElement[bool]:
    columns = web_sessions.c
    is_current = (columns.is_link == is_link) & (columns.expires_at > now())
    return (columns.sha256 == hash_secret(secret)) & is_current
