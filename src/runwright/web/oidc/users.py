"""Remembers whom the provider has signed in, to notice when `--oidc-allow` drops one of them."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import asdict

from sqlalchemy import Connection, select, update

from runwright.errors import Unavailable
from runwright.store.database import Database, replacing_insert
from runwright.store.notifications import INCIDENTS, notify
from runwright.store.tables.server import identities
from runwright.web.oidc.records import Identity

logger = logging.getLogger(__name__)


class KnownUsers:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._stored: dict[str, Identity] = {}

    async def remember(self, identity: Identity) -> None:
        """Stores the claims with which a user got in. If that fails, their next request does it."""

        def write(connection: Connection) -> None:
            row = {"owner": identity.user, "identity": asdict(identity), "is_listed": True}
            connection.execute(replacing_insert(connection.dialect.name, identities), row)

        if self._stored.get(identity.user) != identity:
            with contextlib.suppress(Unavailable):
                await self._db.write(write)
                self._stored[identity.user] = identity

    async def mark_unlisted(self, allows: Callable[[Identity], bool]) -> None:
        """Holds each user's last claims against the list, and logs those whom it has dropped."""

        def write(connection: Connection) -> list[Identity]:
            dropped = []
            for row in connection.execute(select(identities)).all():
                identity = Identity(**row.identity)
                if (is_listed := allows(identity)) != row.is_listed:
                    change = update(identities).filter_by(owner=row.owner)
                    connection.execute(change.values(is_listed=is_listed))
                    notify(connection, INCIDENTS)
                    dropped += [] if is_listed else [identity]
            return dropped

        for each in await self._db.write(write):
            logger.warning(
                "--oidc-allow no longer admits the user %s, who has %s. Any schedules and tokens "
                "of theirs go on: see `runwright --user %s status` and `runwright token list`.",
                *(each.user, each.describe(), each.user),
            )
