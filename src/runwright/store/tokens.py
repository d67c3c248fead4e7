"""Bearer tokens. Only their hashes are stored, and nothing about them is cached."""

import hashlib
import secrets
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from sqlalchemy import ColumnElement, bindparam, delete, insert, select

from runwright.clock import now
from runwright.errors import NotFound
from runwright.settings.core import normalize_user
from runwright.store.database import Database
from runwright.store.tables.server import tokens
from runwright.unicode import to_utf8

PREFIX = "rw_"
HOW_TO_CREATE = "Make one on the server with `runwright token create USER`."

_PUBLIC = (tokens.c.id, tokens.c.owner.label("user"), *tokens.c["created_at", "can_approve"])
_BY_HASH = select(*_PUBLIC).where(tokens.c.sha256 == bindparam("sha256"))


class Token(BaseModel):
    """A token without its secret."""

    id: str
    user: str
    created_at: datetime
    can_approve: bool = True
    """False for an agent's token. Neither it nor its web sessions can answer approvals."""


class NewToken(Token):
    token: str


class Tokens:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def create(self, user: str, *, can_approve: bool = True) -> NewToken:
        token_id = secrets.token_hex(6)
        secret = f"{PREFIX}{token_id}_{secrets.token_hex(24)}"
        shared: dict[str, Any] = {"id": token_id, "created_at": now(), "can_approve": can_approve}
        new = NewToken(**shared, user=normalize_user(user), token=secret)
        entry = insert(tokens).values(**shared, owner=new.user, sha256=hash_secret(secret))
        await self._db.write_durably(entry.returning(tokens.c.id))
        return new

    async def verify(self, secret: str) -> Token | None:
        wanted = {"sha256": hash_secret(secret)}
        row = await self._db.read(lambda connection: connection.execute(_BY_HASH, wanted).first())
        return None if row is None else Token(**row._asdict())

    async def all(self) -> list[Token]:
        query = select(*_PUBLIC).order_by(tokens.c.owner, tokens.c.created_at)
        rows = await self._db.read(lambda connection: connection.execute(query).all())
        return [Token(**row._asdict()) for row in rows]

    async def revoke(self, which: str) -> list[Token]:
        """Deletes the token with this secret or id, or else all tokens of the user of this name."""
        name = which.strip().lower()
        one = (tokens.c.id == name) | (tokens.c.sha256 == hash_secret(which))
        if revoked := await self._delete(one) or await self._delete(tokens.c.owner == name):
            return revoked
        raise NotFound("That is no token, token id or user with one. See `runwright token list`.")

    async def _delete(self, condition: ColumnElement[bool]) -> list[Token]:
        rows = await self._db.write_durably(delete(tokens).where(condition).returning(*_PUBLIC))
        return [Token(**row._asdict()) for row in rows]


def hash_secret(secret: str) -> str:
    # A token has 192 random bits, so a slow or salted hash would add nothing.
    return hashlib.sha256(to_utf8(secret.strip())).hexdigest()
