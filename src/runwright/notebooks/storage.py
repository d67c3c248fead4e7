"""Stores notebooks, and reads them and their cells. Each function is one transaction."""

import json
import secrets
from itertools import islice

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
from runwright.errors import NotFound
from runwright.json_values import JsonObject
from runwright.notebooks.model import (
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
        insert_cells(connection, settings, user, notebook_id, 1, placed, None)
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
    cell = find_cell(connection, user, notebook_id, cell_id)
    if cell is None:
        notebook_row(connection, user, notebook_id)
        raise no_cell(cell_id)
    return cell


def find_cell(connection: Connection, user: str, notebook_id: str, cell_id: str) -> Cell | None:
    names = {"notebook": notebook_id, "cell": cell_id, "user": user}
    row = connection.execute(_CELL, names).first()
    return None if row is None else _as_cell(row)


def read_cell_extras(
    connection: Connection, user: str, notebook_id: str, cell_id: str
) -> JsonObject:
    read_cell(connection, user, notebook_id, cell_id)
    text = connection.scalar(select(cells.c.extras).where(is_cell(notebook_id, cell_id)))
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


def searched_text(cell: Cell | NewCell) -> str:
    return f"{cell.filename or ''} {cell.content}"


def rename(connection: Connection, user: str, notebook_id: str, title: str) -> Notebook:
    touch(connection, user, notebook_id)
    extras = read_extras(connection, notebook_id)
    if "jupyter" in extras:
        extras["jupyter"]["metadata"]["title"] = title
    names = {"title": title, "folded_title": title.casefold(), "extras": json.dumps(extras)}
    connection.execute(update(notebooks).where(notebooks.c.id == notebook_id).values(names))
    word_search.replace_text(connection, user, notebook_id, None, title)
    return as_notebook(notebook_row(connection, user, notebook_id))


def _owned(user: str, notebook_id: str) -> ColumnElement[bool]:
    return (notebooks.c.id == notebook_id) & (notebooks.c.owner == user)


def is_cell(notebook_id: str, cell_id: str) -> ColumnElement[bool]:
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


def insert_cells(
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
        texts[cell_id] = searched_text(cell)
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


def ids_in_order(connection: Connection, notebook_id: str) -> list[str]:
    ids = select(cells.c.id).where(cells.c.notebook_id == notebook_id)
    return list(connection.scalars(ids.order_by(cells.c.position)))
