"""Shows every process which cells have been asked to run, and have not ended.

Without it, a reader would take the last output of a cell that waits for the one that is to come.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Collection, Iterable

from sqlalchemy import ColumnElement, Connection, delete, insert, literal, select, update

from runwright.errors import DatabaseDown, NotFound
from runwright.notebooks import storage
from runwright.store.database import Database
from runwright.store.notifications import notify
from runwright.store.presence import Presence
from runwright.store.tables.notebooks import cells, outputs, queue

# A cell that ends sooner costs no write here.
DELAY_SECONDS = 0.2


class Batch:
    """The cells of one call: a single one, or all of a notebook's."""

    def __init__(
        self,
        db: Database,
        presence: Presence,
        user: str,
        notebook_id: str,
        cell_ids: Collection[str],
    ) -> None:
        self.id = secrets.token_hex(8)
        self.user = user
        self.notebook_id = notebook_id
        self._db = db
        self._presence = presence
        self._pending = set(cell_ids)
        self._is_alone = len(cell_ids) == 1
        self._storing: asyncio.Task[bool] | None = None

    def store(self) -> asyncio.Task[bool]:
        """Gives whether that worked. Only the first call writes."""
        self._storing = self._storing or asyncio.create_task(self._store())
        return self._storing

    async def was_removed(self, cell_id: str) -> bool:
        """Whether the cell has been stopped or deleted while it waited."""
        if not await self._is_stored():
            return False
        this = (queue.c.notebook_id == self.notebook_id) & (queue.c.cell_id == cell_id)
        wanted = select(queue.c.batch).where(this, queue.c.batch == self.id)
        return not await self._db.read(Connection.scalar, wanted)

    async def remove(self, cell_id: str | None = None) -> None:
        """One cell, or all that are left."""
        ended = self._pending & {cell_id} if cell_id else set(self._pending)
        self._pending -= ended
        if ended and await self._is_stored():
            these = (queue.c.batch == self.id) & queue.c.cell_id.in_(ended)
            # If this fails, the next reader in this process finds the rows abandoned.
            with contextlib.suppress(DatabaseDown, NotFound):
                await self._db.write(remove, self.user, self.notebook_id, these)

    async def skip(self, cell_ids: Iterable[str]) -> None:
        """Note that their turn will not come."""
        if skipped := list(cell_ids):
            with contextlib.suppress(DatabaseDown, NotFound):
                await self._db.write(mark_skipped, self.user, self.notebook_id, skipped)

    async def _is_stored(self) -> bool:
        return self._storing is not None and await asyncio.shield(self._storing)

    async def _store(self) -> bool:
        try:
            process = await self._presence.announce()
            await self._db.write(self._insert, process, list(self._pending))
        except (DatabaseDown, NotFound):
            return False
        return True

    def _insert(self, connection: Connection, process: str, cell_ids: list[str]) -> None:
        revision = storage.touch(connection, self.user, self.notebook_id).revision
        shared = map(literal, (self.id, process, self._is_alone))
        rows = select(*cells.c["notebook_id", "id", "owner"], *shared)
        rows = rows.where(cells.c.notebook_id == self.notebook_id, cells.c.id.in_(cell_ids))
        names = ["notebook_id", "cell_id", "owner", "batch", "process", "alone"]
        connection.execute(insert(queue).from_select(names, rows))
        _mark_changed(connection, self.notebook_id, revision, queue.c.batch == self.id)


class Queue:
    def __init__(self, db: Database, presence: Presence) -> None:
        self.open_batches: set[str] = set()
        self._db = db
        self._presence = presence

    @contextlib.asynccontextmanager
    async def batch(
        self, user: str, notebook_id: str, cell_ids: Collection[str]
    ) -> AsyncIterator[Batch]:
        batch = Batch(self._db, self._presence, user, notebook_id, cell_ids)
        timer = asyncio.get_running_loop().call_later(DELAY_SECONDS, batch.store)
        self.open_batches.add(batch.id)
        try:
            yield batch
        finally:
            timer.cancel()
            try:
                await batch.remove()
            finally:
                self.open_batches.discard(batch.id)


def topic(notebook_id: str) -> str:
    """Notified when one of its cells stops waiting or running."""
    return f"notebook:{notebook_id}"


def remove(connection: Connection, user: str, notebook_id: str, which: ColumnElement[bool]) -> None:
    revision = storage.touch(connection, user, notebook_id).revision
    _mark_changed(connection, notebook_id, revision, which)
    connection.execute(delete(queue).where(queue.c.notebook_id == notebook_id, which))
    notify(connection, topic(notebook_id))


def remove_from_run_all(
    connection: Connection, user: str, notebook_id: str, which: ColumnElement[bool]
) -> None:
    """Until its turn comes, only the queue knows of such a cell."""
    which = which & ~queue.c.alone
    waiting = select(queue.c.cell_id).where(queue.c.notebook_id == notebook_id, which)
    mark_skipped(connection, user, notebook_id, connection.scalars(waiting).all())
    remove(connection, user, notebook_id, which)


def withdraw(
    connection: Connection, user: str, notebook_id: str, cell_ids: Collection[str]
) -> None:
    remove_from_run_all(connection, user, notebook_id, queue.c.cell_id.in_(cell_ids))


def mark_skipped(
    connection: Connection, user: str, notebook_id: str, cell_ids: Collection[str]
) -> None:
    """A run of all cells will not get to these."""
    revision = storage.touch(connection, user, notebook_id).revision
    these = (outputs.c.notebook_id == notebook_id) & outputs.c.cell_id.in_(cell_ids)
    change = update(outputs).where(these, outputs.c.running_in.is_(None))
    connection.execute(change.values(stale="skipped", revision=revision))


def _mark_changed(
    connection: Connection, notebook_id: str, revision: int, which: ColumnElement[bool]
) -> None:
    """So that the page draws those cells again."""
    queued = select(queue.c.cell_id).where(queue.c.notebook_id == notebook_id, which)
    changed = (outputs.c.notebook_id == notebook_id) & outputs.c.cell_id.in_(queued)
    connection.execute(update(outputs).where(changed).values(revision=revision))
