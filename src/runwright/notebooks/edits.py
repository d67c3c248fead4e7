"""Adds, edits, moves, deletes and restores a notebook's cells. Each function is one transaction.

An edit reads and writes a fixed number of rows, however long the notebook is.
"""

import json
import secrets
from collections.abc import Sequence
from pathlib import PurePath

from sqlalchemy import (
    Connection,
    bindparam,
    delete,
    func,
    select,
    update,
)

from runwright.errors import Conflict, InvalidInput
from runwright.json_values import JsonObject
from runwright.notebooks import history
from runwright.notebooks.checks import check_cell_count
from runwright.notebooks.model import (
    DEPENDENCY_FILES,
    Author,
    Cell,
    NewCell,
    free_filename,
)
from runwright.notebooks.storage import (
    POSITION_GAP,
    find_cell,
    find_file,
    insert_cells,
    is_cell,
    read_cell,
    searched_text,
    touch,
)
from runwright.settings.notebooks import DocumentSettings
from runwright.store import search as word_search
from runwright.store.tables.notebooks import AnyRow, cells, notebooks

_CHANGE = update(notebooks).where(notebooks.c.id == bindparam("notebook"))
_POSITIONS = select(cells.c.position).where(cells.c.notebook_id == bindparam("notebook"))
_LAST = _POSITIONS.order_by(cells.c.position.desc()).limit(1)


class CellChanged(Conflict):
    """An edit was based on an older version of the cell than `present`."""

    def __init__(self, message: str, present: Cell) -> None:
        super().__init__(message)
        self.present = present


def add_cell(
    connection: Connection,
    settings: DocumentSettings,
    user: str,
    notebook_id: str,
    cell: NewCell,
    index: int | None,
    author: Author = "program",
) -> Cell:
    notebook = touch(connection, user, notebook_id)
    if cell.id and (present := find_cell(connection, user, notebook_id, cell.id)):
        return present
    check_cell_count(settings, notebook.cell_count + 1)
    filename, number = cell.filename, notebook.last_file_number
    if filename:
        _check_free(connection, notebook_id, filename)
    if cell.type == "code" and not filename:
        filename, number = free_filename(
            notebook.language, number, lambda name: bool(find_file(connection, notebook_id, name))
        )
    cell_id = cell.id or secrets.token_hex(6)
    place = notebook.cell_count if index is None else index
    _check_index(place, notebook.cell_count)
    position = _free_position(connection, notebook, place)
    placed = {position: cell.model_copy(update={"id": cell_id, "filename": filename})}
    insert_cells(connection, settings, user, notebook_id, notebook.revision, placed, author)
    _record_reordering(
        connection, notebook, cell_count=notebook.cell_count + 1, last_file_number=number
    )
    return Cell(id=cell_id, type=cell.type, content=cell.content, filename=filename, version=1)


def append_cells(
    connection: Connection,
    settings: DocumentSettings,
    user: str,
    notebook_id: str,
    new: Sequence[NewCell],
) -> None:
    """Add the cells whose ids are new. Each has an id, and each code cell has a filename."""
    notebook = touch(connection, user, notebook_id)
    new = [cell for cell in new if not find_cell(connection, user, notebook_id, str(cell.id))]
    if not new:
        return
    check_cell_count(settings, count := notebook.cell_count + len(new))
    for filename in filter(None, (cell.filename for cell in new)):
        _check_free(connection, notebook_id, filename)
    first = _free_position(connection, notebook, notebook.cell_count)
    placed = {first + index * POSITION_GAP: cell for index, cell in enumerate(new)}
    insert_cells(connection, settings, user, notebook_id, notebook.revision, placed, "agent")
    _record_reordering(connection, notebook, cell_count=count)


def update_cell(
    connection: Connection,
    user: str,
    notebook_id: str,
    cell_id: str,
    content: str,
    version: int | None,
    *,
    filename: str | None = None,
    author: Author = "program",
) -> Cell:
    notebook = touch(connection, user, notebook_id)
    cell = read_cell(connection, user, notebook_id, cell_id)
    edit: JsonObject = {}
    if filename and filename != cell.filename:
        if cell.type != "code":
            raise InvalidInput("Only a code cell has a filename. Leave it out.")
        _check_free(connection, notebook_id, filename)
        edit["filename"] = filename
    if content != cell.content:
        _check_unchanged(connection, notebook_id, cell, version, author)
    # In another language the same text is other code, so its output is out of date.
    if content != cell.content or (edit and _extension(filename) != _extension(cell.filename)):
        history.keep(connection, notebook, cell_id, deleted=False)
        unread = author == "person" or (author == "program" and cell.unread)
        edit |= {"content": content, "version": cell.version + 1, "unread": unread}
    edited = cell.model_copy(update=edit)
    if edit:
        edit |= {"author": author} if content != cell.content else {}
        change = update(cells).where(is_cell(notebook_id, cell_id))
        connection.execute(change.values(revision=notebook.revision, **edit))
        word_search.replace_text(connection, user, notebook_id, cell_id, searched_text(edited))
    return edited


def move_cell(
    connection: Connection, user: str, notebook_id: str, cell_id: str, index: int
) -> None:
    notebook = touch(connection, user, notebook_id)
    read_cell(connection, user, notebook_id, cell_id)
    _check_index(index, notebook.cell_count - 1)
    change = update(cells).where(is_cell(notebook_id, cell_id))
    # With the cell put first for a moment, the others' indexes are known without counting.
    connection.execute(change.values(position=_free_position(connection, notebook, 0)))
    connection.execute(change.values(position=_free_position(connection, notebook, index + 1)))
    _record_reordering(connection, notebook)


def delete_cell(
    connection: Connection, user: str, notebook_id: str, cell_id: str, *, keep: bool
) -> None:
    notebook = touch(connection, user, notebook_id)
    read_cell(connection, user, notebook_id, cell_id)
    if keep:
        history.keep(connection, notebook, cell_id, deleted=True)
    connection.execute(delete(cells).where(is_cell(notebook_id, cell_id)))
    _record_reordering(connection, notebook, cell_count=notebook.cell_count - 1)


def restore(
    connection: Connection,
    settings: DocumentSettings,
    user: str,
    notebook_id: str,
    entry_id: int,
    author: Author,
) -> Cell:
    """Bring back an entry of the history, as a new version or where its cell used to be."""
    touch(connection, user, notebook_id)
    entry = history.find(connection, notebook_id, entry_id)
    this = is_cell(notebook_id, entry.cell_id)
    present = find_cell(connection, user, notebook_id, entry.cell_id)
    if not present and entry.filename in DEPENDENCY_FILES:  # It can't have another name.
        present = find_file(connection, notebook_id, entry.filename)
    if present:
        ids = (user, notebook_id, present.id)
        return update_cell(connection, *ids, entry.content, None, author=author)
    filename = entry.filename
    while filename and find_file(connection, notebook_id, filename):
        filename = f"old-{filename}"
    fields = {"type": entry.type, "content": entry.content, "extras": json.loads(entry.extras)}
    cell = NewCell(id=entry.cell_id, filename=filename, **fields)
    before = (cells.c.notebook_id == notebook_id) & (cells.c.position < entry.position)
    index = connection.scalar(select(func.count()).where(before))
    add_cell(connection, settings, user, notebook_id, cell, index, author)
    version = history.last_version(connection, notebook_id, entry.cell_id) + 1
    connection.execute(update(cells).where(this).values(version=version, unread=author == "person"))
    return read_cell(connection, user, notebook_id, entry.cell_id)


def set_aside(connection: Connection, user: str, notebook_id: str, edit: NewCell) -> int:
    notebook = touch(connection, user, notebook_id)
    history.keep_unsaved(connection, user, notebook, edit)
    return int(notebook.revision)


def mark_read(connection: Connection, notebook_id: str, given: list[Cell]) -> None:
    """Record that an agent has read these cells. One that was edited since stays unread."""
    for cell in given:
        same = is_cell(notebook_id, cell.id) & (cells.c.version == cell.version)
        connection.execute(update(cells).where(same).values(unread=False))


def _extension(filename: str | None) -> str:
    return PurePath(filename or "").suffix


def _check_unchanged(
    connection: Connection, notebook_id: str, cell: Cell, version: int | None, author: Author
) -> None:
    if version is None and author == "agent" and cell.unread:
        raise CellChanged("A person has changed this cell since you last read it.", cell)
    if version is None or version == cell.version:
        return
    # An edit that was undone has left a new version with the same text.
    if (
        version > cell.version
        or history.content_at(connection, notebook_id, cell.id, version) != cell.content
    ):
        raise CellChanged(
            f"The cell was changed after version {version}, and is now at {cell.version}. "
            "Read it again, and make the edit on top of that.",
            cell,
        )


def _check_free(connection: Connection, notebook_id: str, filename: str) -> None:
    if find_file(connection, notebook_id, filename):
        raise InvalidInput(
            f"The notebook already has {filename}. Update that cell, or rename this."
        )


def _check_index(index: int, last: int) -> None:
    if not 0 <= index <= last:
        raise InvalidInput(f"Index {index} is outside the notebook. Give one from 0 to {last}.")


def _record_reordering(connection: Connection, notebook: AnyRow, **values: int) -> None:
    """Record that the order has changed, and set the notebook's other columns in `values`."""
    row = {"notebook": notebook.id, "order_revision": notebook.revision}
    connection.execute(_CHANGE, row | values)


def _free_position(connection: Connection, notebook: AnyRow, index: int) -> int:
    """Give an unused position just before the cell that is now at `index`."""
    names = {"notebook": notebook.id}
    if index == notebook.cell_count:
        return int(connection.scalar(_LAST, names) or 0) + POSITION_GAP
    pair = _POSITIONS.order_by(cells.c.position).offset(max(index - 1, 0)).limit(2)
    found: list[int] = list(connection.scalars(pair, names))
    if index == 0:
        return found[0] - POSITION_GAP
    before, after = found
    if after - before < 2:
        later = update(cells).where(cells.c.notebook_id == notebook.id, cells.c.position >= after)
        connection.execute(later.values(position=cells.c.position + POSITION_GAP))
        after += POSITION_GAP
    return (before + after) // 2
