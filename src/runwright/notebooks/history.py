"""Stores the earlier versions of a notebook's cells, and its deleted cells."""

from sqlalchemy import Connection, delete, func, insert, select

from runwright.clock import now
from runwright.errors import NotFound
from runwright.notebooks.model import HistoryEntry
from runwright.store.tables.notebooks import AnyRow, cells, history

KEPT_CHARACTERS = 8_000_000
"""The size of one notebook's history. Beyond it, the oldest entries are deleted."""
ENTRY_OVERHEAD = 1000
COPIED = ("notebook_id", "owner", "position", "type", "filename", "version", "content", "extras")


def keep(connection: Connection, notebook: AnyRow, cell_id: str, *, deleted: bool) -> None:
    """Copy a cell that is about to be changed or deleted."""
    wanted = select(*cells.c[COPIED]).where(cells.c.notebook_id == notebook.id)
    cell = connection.execute(wanted.where(cells.c.id == cell_id)).one()
    if not cell.content.strip():
        return
    in_notebook = history.c.notebook_id == notebook.id
    total = connection.scalar(select(func.max(history.c.total_size)).where(in_notebook)) or 0
    total += len(cell.content) + len(cell.extras) + ENTRY_OVERHEAD
    entry = {"revision": notebook.revision, "cell_id": cell_id, "deleted": deleted}
    connection.execute(
        insert(history).values(**cell._asdict(), **entry, replaced_at=now(), total_size=total)
    )
    too_old = history.c.total_size <= total - KEPT_CHARACTERS
    connection.execute(delete(history).where(in_notebook, too_old))


def newest(
    connection: Connection, notebook_id: str, cell_id: str | None, before: int | None, limit: int
) -> list[HistoryEntry]:
    wanted = select(history, history.c.revision.label("id"))
    wanted = wanted.where(history.c.notebook_id == notebook_id)
    if cell_id:
        wanted = wanted.where(history.c.cell_id == cell_id)
    if before:
        wanted = wanted.where(history.c.revision < before)
    rows = connection.execute(wanted.order_by(history.c.revision.desc()).limit(limit))
    return [HistoryEntry.model_validate(row, from_attributes=True) for row in rows]


def find(connection: Connection, notebook_id: str, entry_id: int) -> AnyRow:
    wanted = (history.c.notebook_id == notebook_id) & (history.c.revision == entry_id)
    row = connection.execute(select(history).where(wanted)).first()
    if row is None:
        raise NotFound(f"The notebook's history has no entry {entry_id}. It may be too old.")
    return row


def content_at(connection: Connection, notebook_id: str, cell_id: str, version: int) -> str | None:
    wanted = select(history.c.content).where(
        history.c.notebook_id == notebook_id,
        history.c.cell_id == cell_id,
        history.c.version == version,
    )
    content: str | None = connection.scalar(wanted)
    return content


def last_version(connection: Connection, notebook_id: str, cell_id: str) -> int:
    wanted = (history.c.notebook_id == notebook_id) & (history.c.cell_id == cell_id)
    return connection.scalar(select(func.max(history.c.version)).where(wanted)) or 0
