"""Stores the earlier versions of a notebook's cells, and its deleted cells."""

from typing import Any

from sqlalchemy import Connection, Select, delete, func, insert, select

from runwright.clock import now
from runwright.errors import NotFound
from runwright.notebooks.model import HistoryEntry, NewCell
from runwright.store.tables.notebooks import AnyRow, cells, history

KEPT_CHARACTERS = 8_000_000
"""The size of one notebook's history. Beyond it, the oldest entries are deleted."""
ENTRY_OVERHEAD = 1000
LAST_POSITION = 2**62
COPIED = ("owner", "position", "type", "filename", "version", "content", "extras", "author")


def keep(connection: Connection, notebook: AnyRow, cell_id: str, *, deleted: bool) -> None:
    """Copy a cell that is about to be changed or deleted."""
    cell = connection.execute(_present(notebook.id, cell_id)).one()
    if cell.content.strip():
        _add(connection, notebook, cell_id, cell._asdict() | {"deleted": deleted})


def keep_unsaved(connection: Connection, user: str, notebook: AnyRow, edit: NewCell) -> None:
    """Store a person's edit beside its cell. If that is gone, the history knows where it was."""
    cell_id = str(edit.id)
    past = select(*history.c[COPIED]).filter_by(notebook_id=notebook.id, cell_id=cell_id)
    known = (
        connection.execute(_present(notebook.id, cell_id)).first()
        or connection.execute(past.order_by(history.c.revision.desc()).limit(1)).first()
    )
    unknown = {"owner": user, "position": LAST_POSITION, "version": 1, "extras": "{}"}
    cell = known._asdict() if known else unknown | edit.model_dump(include={"type", "filename"})
    typed = {"content": edit.content, "author": "person", "unsaved": True, "deleted": False}
    _add(connection, notebook, cell_id, cell | typed)


def _present(notebook_id: str, cell_id: str) -> Select[*tuple[Any, ...]]:
    return select(*cells.c[COPIED]).filter_by(notebook_id=notebook_id, id=cell_id)


def _add(connection: Connection, notebook: AnyRow, cell_id: str, entry: dict[str, Any]) -> None:
    in_notebook = history.c.notebook_id == notebook.id
    total = connection.scalar(select(func.max(history.c.total_size)).where(in_notebook)) or 0
    total += len(entry["content"]) + len(entry["extras"]) + ENTRY_OVERHEAD
    keys = {"notebook_id": notebook.id, "revision": notebook.revision, "cell_id": cell_id}
    connection.execute(insert(history).values(**entry, **keys, replaced_at=now(), total_size=total))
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
        ~history.c.unsaved,
    )
    content: str | None = connection.scalar(wanted)
    return content


def last_version(connection: Connection, notebook_id: str, cell_id: str) -> int:
    wanted = (history.c.notebook_id == notebook_id) & (history.c.cell_id == cell_id)
    return connection.scalar(select(func.max(history.c.version)).where(wanted)) or 0
