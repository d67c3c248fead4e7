"""Stores notebooks and cells in the database. Each function is one read or one transaction.

Work on one cell reads and writes a fixed number of rows, however long the notebook is.
"""

import json
import secrets
from collections.abc import Sequence
from itertools import islice
from pathlib import PurePath

from sqlalchemy import (
    ColumnElement,
    Connection,
    bindparam,
    case,
    delete,
    func,
    insert,
    null,
    select,
    update,
)

from runwright.clock import now
from runwright.errors import Conflict, InvalidInput, NotFound
from runwright.json_values import JsonObject
from runwright.notebooks import history
from runwright.notebooks.checks import check_cell_count
from runwright.notebooks.model import (
    DEPENDENCY_FILES,
    Author,
    Cell,
    CellOutput,
    Changes,
    Document,
    Format,
    NewCell,
    Notebook,
    NotebookPage,
    Stale,
    free_filename,
    tags_in,
)
from runwright.notebooks.outputs import output_columns
from runwright.settings.notebooks import DocumentSettings
from runwright.store import search as word_search
from runwright.store.database import upsert
from runwright.store.tables.notebooks import AnyRow, cells, notebooks, outputs
from runwright.store.tables.operations import operations

NOTEBOOK_COLUMNS = [
    column for column in notebooks.c if column.name not in ("extras", "kernel_rights")
]
CELL_COLUMNS = (
    *cells.c["id", "type", "content", "filename", "version", "unread"],
    # The extras of a Markdown cell are left out, since they can hold large attachments.
    case((cells.c.type == "code", cells.c.extras)).label("code_extras"),
)
OUTPUTS_AT_ONCE = 20
"""Outputs in one insert. As JSON, all those of a large file would take several times its size."""

# Every edit runs these, and building a statement costs more than running it.
_TOUCH = (
    update(notebooks)
    .where(notebooks.c.id == bindparam("notebook"), notebooks.c.owner == bindparam("user"))
    .values(revision=notebooks.c.revision + 1)
    .returning(*NOTEBOOK_COLUMNS)
)
_CELLS = select(*CELL_COLUMNS).where(cells.c.notebook_id == bindparam("notebook"))
_CELL = _CELLS.where(cells.c.id == bindparam("cell"), cells.c.owner == bindparam("user"))
_FILE = _CELLS.where(cells.c.filename == bindparam("filename"))
_ADD_CELLS, _ADD_OUTPUTS = insert(cells), insert(outputs)

POSITION_GAP = 2**32
"""Cells are ordered by positions this far apart, so that a new cell fits between two others."""

_CHANGE = update(notebooks).where(notebooks.c.id == bindparam("notebook"))
_POSITIONS = select(cells.c.position).where(cells.c.notebook_id == bindparam("notebook"))
_LAST = _POSITIONS.order_by(cells.c.position.desc()).limit(1)


class CellChanged(Conflict):
    """An edit was based on an older version of the cell than `present`."""

    def __init__(self, message: str, present: Cell) -> None:
        super().__init__(message)
        self.present = present


def no_notebook(notebook_id: str) -> NotFound:
    return NotFound(f"There is no notebook {notebook_id[:80]!r}. notebook_list shows the ids.")


def no_cell(cell_id: str) -> NotFound:
    return NotFound(f"The notebook has no cell {cell_id[:80]!r}. notebook_open shows the ids.")


def notebook_row(connection: Connection, user: str, notebook_id: str) -> AnyRow:
    row = connection.execute(select(*NOTEBOOK_COLUMNS).where(_owned(user, notebook_id))).first()
    if row is None:
        raise no_notebook(notebook_id)
    return row


def touch(connection: Connection, user: str, notebook_id: str) -> AnyRow:
    """Start a change: check the owner, lock the notebook and increase its revision."""
    values = {"notebook": notebook_id, "user": user, "updated_at": now()}
    row = connection.execute(_TOUCH, values).first()
    if row is None:
        raise no_notebook(notebook_id)
    return row


def as_notebook(row: AnyRow) -> Notebook:
    return Notebook.model_validate(row, from_attributes=True)


def create(
    connection: Connection,
    settings: DocumentSettings,
    user: str,
    notebook_id: str,
    document: Document,
) -> Notebook:
    """Store a document whose code cells have filenames, unless the id is there already."""
    entry = upsert(connection, notebooks).values(
        id=notebook_id,
        owner=user,
        title=document.title,
        folded_title=document.title.casefold(),
        language=document.language,
        extras=json.dumps(document.extras),
        cell_count=len(document.cells),
        last_file_number=sum(cell.type == "code" for cell in document.cells),
        revision=1,
        order_revision=1,
        execution_count=0,
        updated_at=now(),
    )
    if connection.scalar(entry.on_conflict_do_nothing().returning(notebooks.c.id)):
        placed = {index * POSITION_GAP: cell for index, cell in enumerate(document.cells)}
        _insert_cells(connection, settings, user, notebook_id, 1, placed, None)
        word_search.add_texts(connection, user, notebook_id, {None: document.title})
    return as_notebook(notebook_row(connection, user, notebook_id))


def remove(connection: Connection, user: str, notebook_id: str) -> str | None:
    """Delete a notebook. Gives the process that owned its kernel."""
    kernel_owner: str | None = touch(connection, user, notebook_id).kernel_owner
    connection.execute(delete(notebooks).where(notebooks.c.id == notebook_id))
    return kernel_owner


def search(
    connection: Connection, user: str, query: str, limit: int, offset: int, in_cells: bool
) -> NotebookPage:
    words = query.casefold().split()
    wanted = [notebooks.c.folded_title.contains(word, autoescape=True) for word in words]
    if words and in_cells:
        wanted = word_search.notebooks_with(connection, user, query)
    found = select(*NOTEBOOK_COLUMNS).where(notebooks.c.owner == user, *wanted)
    page = found.order_by(notebooks.c.updated_at.desc()).limit(limit).offset(offset)
    return NotebookPage(
        notebooks=[as_notebook(row) for row in connection.execute(page)],
        total=connection.execute(found.with_only_columns(func.count())).scalar_one(),
    )


def read_extras(connection: Connection, notebook_id: str) -> JsonObject:
    text = connection.scalar(select(notebooks.c.extras).where(notebooks.c.id == notebook_id))
    return dict(json.loads(text or "{}"))


def add_digests(connection: Connection, notebook_id: str, digests: dict[str, str]) -> None:
    """Note the files that an export has written. That doesn't count as a change of the notebook."""
    is_this = notebooks.c.id == notebook_id
    connection.execute(select(notebooks.c.id).where(is_this).with_for_update()).close()
    extras = read_extras(connection, notebook_id)
    extras["digests"] = extras.get("digests", {}) | digests
    connection.execute(update(notebooks).where(is_this).values(extras=json.dumps(extras)))


def read_cell(connection: Connection, user: str, notebook_id: str, cell_id: str) -> Cell:
    cell = _find_cell(connection, user, notebook_id, cell_id)
    if cell is None:
        notebook_row(connection, user, notebook_id)
        raise no_cell(cell_id)
    return cell


def _find_cell(connection: Connection, user: str, notebook_id: str, cell_id: str) -> Cell | None:
    names = {"notebook": notebook_id, "cell": cell_id, "user": user}
    row = connection.execute(_CELL, names).first()
    return None if row is None else _as_cell(row)


def read_cell_extras(
    connection: Connection, user: str, notebook_id: str, cell_id: str
) -> JsonObject:
    read_cell(connection, user, notebook_id, cell_id)
    text = connection.scalar(select(cells.c.extras).where(_cell(notebook_id, cell_id)))
    return dict(json.loads(text or "{}"))


def find_file(connection: Connection, notebook_id: str, filename: str) -> Cell | None:
    row = connection.execute(_FILE, {"notebook": notebook_id, "filename": filename}).first()
    return None if row is None else _as_cell(row)


def read_cells(connection: Connection, user: str, notebook_id: str) -> list[Cell]:
    notebook_row(connection, user, notebook_id)
    rows = connection.execute(_CELLS.order_by(cells.c.position), {"notebook": notebook_id})
    return [_as_cell(row) for row in rows.all()]


def read_changes(connection: Connection, user: str, notebook_id: str, since: int) -> Changes:
    # In this order, a change made between the reads is given again next time, never missed.
    notebook = notebook_row(connection, user, notebook_id)
    order, changed = None, []
    if notebook.order_revision > since:
        order = ids_in_order(connection, notebook_id)
    if notebook.revision > since:
        edited = select(cells.c.id).where(
            cells.c.notebook_id == notebook_id, cells.c.revision > since
        )
        ran = select(outputs.c.cell_id).where(
            outputs.c.notebook_id == notebook_id, outputs.c.revision > since
        )
        wanted = select(*CELL_COLUMNS, cells.c.position, *outputs.c["brief", "stale", "running_in"])
        wanted = wanted.outerjoin(outputs)
        wanted = wanted.where(cells.c.notebook_id == notebook_id, cells.c.id.in_(edited.union(ran)))
        rows = sorted(connection.execute(wanted), key=lambda row: row.position)
        is_queued = (operations.c.subject == notebook_id) & (operations.c.state == "queued")
        queued = set(connection.scalars(select(operations.c.part).where(is_queued)))
        queued |= {row.id for row in rows if row.running_in}
        changed = [_as_cell(row, row.brief, row.stale, queued=row.id in queued) for row in rows]
    return Changes(notebook=as_notebook(notebook), order=order, cells=changed)


def read_document(connection: Connection, user: str, notebook_id: str, format: Format) -> Document:
    """Read a whole notebook for export, with outputs only if the format keeps them."""
    notebook = notebook_row(connection, user, notebook_id)
    output = func.coalesce(outputs.c.whole, outputs.c.brief) if format != "srcmd" else null()
    wanted = select(*CELL_COLUMNS, cells.c.extras, output.label("output")).outerjoin(outputs)
    wanted = wanted.where(cells.c.notebook_id == notebook_id).order_by(cells.c.position)
    return Document(
        title=notebook.title,
        language=notebook.language,
        extras=read_extras(connection, notebook_id),
        cells=[
            NewCell(
                id=row.id,
                type=row.type,
                content=row.content,
                filename=row.filename,
                extras=json.loads(row.extras),
                output=_exported_output(row.output, format) if row.output else None,
            )
            for row in connection.execute(wanted)
        ],
    )


def _exported_output(stored: str, format: Format) -> CellOutput:
    output = CellOutput.model_validate_json(stored)
    if format == "ipynb" and output.jupyter is not None:
        # These fields repeat what `jupyter` holds, and would double the memory.
        return output.model_copy(update={"stdout": "", "stderr": "", "displays": []})
    return output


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
    if cell.id and (present := _find_cell(connection, user, notebook_id, cell.id)):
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
    _insert_cells(connection, settings, user, notebook_id, notebook.revision, placed, author)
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
    for cell in new:
        add_cell(connection, settings, user, notebook_id, cell, None, "agent")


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
        change = update(cells).where(_cell(notebook_id, cell_id))
        connection.execute(change.values(revision=notebook.revision, **edit))
        word_search.replace_text(connection, user, notebook_id, cell_id, _searched_text(edited))
    return edited


def _extension(filename: str | None) -> str:
    return PurePath(filename or "").suffix


def _searched_text(cell: Cell | NewCell) -> str:
    return f"{cell.filename or ''} {cell.content}"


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


def move_cell(
    connection: Connection, user: str, notebook_id: str, cell_id: str, index: int
) -> None:
    notebook = touch(connection, user, notebook_id)
    read_cell(connection, user, notebook_id, cell_id)
    _check_index(index, notebook.cell_count - 1)
    change = update(cells).where(_cell(notebook_id, cell_id))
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
    connection.execute(delete(cells).where(_cell(notebook_id, cell_id)))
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
    this = _cell(notebook_id, entry.cell_id)
    present = _find_cell(connection, user, notebook_id, entry.cell_id)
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
        same = _cell(notebook_id, cell.id) & (cells.c.version == cell.version)
        connection.execute(update(cells).where(same).values(unread=False))


def rename(connection: Connection, user: str, notebook_id: str, title: str) -> Notebook:
    touch(connection, user, notebook_id)
    extras = read_extras(connection, notebook_id)
    if "jupyter" in extras:
        extras["jupyter"]["metadata"]["title"] = title
    names = {"title": title, "folded_title": title.casefold(), "extras": json.dumps(extras)}
    connection.execute(update(notebooks).where(notebooks.c.id == notebook_id).values(names))
    word_search.replace_text(connection, user, notebook_id, None, title)
    return as_notebook(notebook_row(connection, user, notebook_id))


def _check_free(connection: Connection, notebook_id: str, filename: str) -> None:
    if find_file(connection, notebook_id, filename):
        raise InvalidInput(
            f"The notebook already has {filename}. Update that cell, or rename this."
        )


def _owned(user: str, notebook_id: str) -> ColumnElement[bool]:
    return (notebooks.c.id == notebook_id) & (notebooks.c.owner == user)


def _cell(notebook_id: str, cell_id: str) -> ColumnElement[bool]:
    return (cells.c.notebook_id == notebook_id) & (cells.c.id == cell_id)


def _as_cell(
    row: AnyRow, output: str | None = None, stale: Stale | None = None, *, queued: bool = False
) -> Cell:
    return Cell(
        id=row.id,
        type=row.type,
        content=row.content,
        filename=row.filename,
        version=row.version,
        unread=row.unread,
        queued=queued,
        stale=stale,
        output=CellOutput.model_validate_json(output) if output else None,
        tags=tags_in(json.loads(row.code_extras or "{}")),
    )


def _insert_cells(
    connection: Connection,
    settings: DocumentSettings,
    user: str,
    notebook_id: str,
    revision: int,
    by_position: dict[int, NewCell],
    author: Author | None,
) -> None:
    shared = {"notebook_id": notebook_id, "owner": user, "revision": revision}
    cell_rows, code = [], {}
    texts: dict[str | None, str] = {}
    for position, cell in by_position.items():
        cell_id = cell.id or secrets.token_hex(6)
        own = {"id": cell_id, "position": position, "version": 1, "extras": json.dumps(cell.extras)}
        own["author"] = author
        cell_rows.append(shared | own | cell.model_dump(include={"type", "filename", "content"}))
        texts[cell_id] = _searched_text(cell)
        if cell.type == "code":
            code[cell_id] = cell.output
    if cell_rows:
        connection.execute(_ADD_CELLS, cell_rows)
    word_search.add_texts(connection, user, notebook_id, texts)
    output_rows = (
        shared
        | {
            "cell_id": cell_id,
            "stale": "imported" if output and output.jupyter is not None else None,
        }
        | output_columns(settings, output)
        for cell_id, output in code.items()
    )
    while batch := list(islice(output_rows, OUTPUTS_AT_ONCE)):
        connection.execute(_ADD_OUTPUTS, batch)


def _record_reordering(connection: Connection, notebook: AnyRow, **values: int) -> None:
    """Record that the order has changed, and set the notebook's other columns in `values`."""
    row = {"notebook": notebook.id, "order_revision": notebook.revision}
    connection.execute(_CHANGE, row | values)


def _check_index(index: int, last: int) -> None:
    if not 0 <= index <= last:
        raise InvalidInput(f"Index {index} is outside the notebook. Give one from 0 to {last}.")


def ids_in_order(connection: Connection, notebook_id: str) -> list[str]:
    ids = select(cells.c.id).where(cells.c.notebook_id == notebook_id)
    return list(connection.scalars(ids.order_by(cells.c.position)))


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
