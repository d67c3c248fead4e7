"""Who holds a notebook, and its cells' outputs, in the database.

A warm cell costs one statement before it runs and one transaction after. Their statements are
built once, since building one takes longer than running it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    ScalarSelect,
    bindparam,
    delete,
    func,
    select,
    update,
)

from runwright.clock import now
from runwright.notebooks import storage
from runwright.notebooks.execution.queue import remove, remove_from_run_all, topic
from runwright.notebooks.execution.requests import KernelRequest
from runwright.notebooks.filenames import PACKAGE_JSON, REQUIREMENTS
from runwright.notebooks.model import Activity, CellOutput, Display, Language
from runwright.notebooks.ordering import AnyRow, ids_in_order
from runwright.notebooks.outputs import interrupted, output_columns, with_updates
from runwright.rights import Rights
from runwright.settings import Settings
from runwright.store.notifications import notify
from runwright.store.tables.notebooks import cells, notebooks, outputs, queue


@dataclass(frozen=True)
class Target:
    """What a request needs to know of its notebook, and of its cell if it has one."""

    holder: str | None
    variables_in: str | None
    language: Language
    filename: str | None
    content: str
    version: int
    requirements_revision: int | None
    package_json_revision: int | None


def _revision_of(filename: str) -> ScalarSelect[Any]:
    listed = cells.alias()
    wanted = (listed.c.notebook_id == notebooks.c.id) & (listed.c.filename == filename)
    return select(listed.c.revision).where(wanted).scalar_subquery()


_READ_TARGET = (
    select(notebooks.c.holder, notebooks.c.variables_in, notebooks.c.language)
    .add_columns(cells.c.filename, cells.c.content, cells.c.version)
    .add_columns(_revision_of(REQUIREMENTS), _revision_of(PACKAGE_JSON))
    .outerjoin(cells, (cells.c.notebook_id == notebooks.c.id) & (cells.c.id == bindparam("cell")))
    .where(notebooks.c.id == bindparam("notebook"), notebooks.c.owner == bindparam("user"))
)
_COUNT_CHANGE = (
    update(notebooks)
    .where(notebooks.c.id == bindparam("notebook"), notebooks.c.holder == bindparam("process"))
    .values(
        revision=notebooks.c.revision + 1,
        execution_count=notebooks.c.execution_count + bindparam("runs"),
        variables_in=func.coalesce(bindparam("kernel_in"), notebooks.c.variables_in),
    )
    .returning(notebooks.c.id, notebooks.c.revision, notebooks.c.execution_count)
)
_SET_OUTPUT = update(outputs).where(
    outputs.c.notebook_id == bindparam("notebook"), outputs.c.cell_id == bindparam("cell")
)


def read_target(connection: Connection, user: str, request: KernelRequest) -> Target:
    names = {"user": user, "notebook": request.notebook_id, "cell": request.cell_id}
    row = connection.execute(_READ_TARGET, names).first()
    if row is None:
        raise storage.no_notebook(request.notebook_id)
    if request.kind in ("execute", "stop") and row.version is None:
        raise storage.no_cell(request.cell_id)
    return Target(*row)


def claim(
    connection: Connection, notebook_id: str, seen: str | None, process: str, profile: Rights
) -> bool:
    """Become the holder, unless another process was quicker."""
    change = update(notebooks).where(_held_by(notebook_id, seen))
    change = change.values(holder=process, holder_profile=profile.to_json())
    return bool(connection.execute(change).rowcount)


def read_holder(connection: Connection, user: str, notebook_id: str) -> AnyRow:
    wanted = select(*notebooks.c["holder", "holder_profile", "restarted_at"])
    row = connection.execute(wanted.filter_by(id=notebook_id, owner=user)).first()
    if row is None:
        raise storage.no_notebook(notebook_id)
    return row


def reset(connection: Connection, notebook_id: str, seen: str | None, *, stays: bool) -> None:
    """After a restart. Unless it `stays`, the next process to run a cell gets the kernel."""
    fresh = {"holder": seen if stays else None, "variables_in": None, "execution_count": 0}
    change = update(notebooks).where(_held_by(notebook_id, seen)).returning(notebooks.c.revision)
    change = change.values(**fresh, restarted_at=now(), revision=notebooks.c.revision + 1)
    if revision := connection.scalar(change):
        current = outputs.c.brief.is_not(None) & outputs.c.stale.is_(None)
        marking = update(outputs).where(outputs.c.notebook_id == notebook_id, current)
        connection.execute(marking.values(stale="restarted", revision=revision))


def _held_by(notebook_id: str, holder: str | None) -> ColumnElement[bool]:
    return (notebooks.c.id == notebook_id) & notebooks.c.holder.is_not_distinct_from(holder)


def store_output(
    connection: Connection,
    settings: Settings,
    process: str,
    request: KernelRequest,
    output: CellOutput | None,
    *,
    in_kernel: bool = False,
    counts: bool = False,
    was_slow: bool = False,
    updates: Mapping[str, list[Display]] = {},
) -> bool:
    """Stores nothing, and gives False, unless `process` still holds the notebook.

    `in_kernel` notes where the variables are, and `counts` gives the output an execution count.
    A cell that `was_slow` may be in the queue, and have readers who wait for it.
    `updates` has new content for the displays of other cells, by cell.
    """
    change = {"runs": int(counts), "kernel_in": process if in_kernel else None, "updated_at": now()}
    fence = {"notebook": request.notebook_id, "process": process}
    notebook = connection.execute(_COUNT_CHANGE, change | fence).first()
    if notebook is None:
        return False
    if output and counts:
        output = output.model_copy(update={"execution_count": notebook.execution_count})
    running_in = process if output and output.state == "running" else None
    _set_output(connection, settings, notebook, request.cell_id, output, running_in)
    if was_slow:
        entry = (queue.c.batch == request.batch) & (queue.c.cell_id == request.cell_id)
        connection.execute(delete(queue).where(queue.c.notebook_id == notebook.id, entry))
        notify(connection, topic(notebook.id))
    for cell_id, displays in updates.items():
        earlier = read_output(connection, notebook.id, cell_id)
        if earlier and earlier.state != "running":
            updated = with_updates(earlier, displays, settings.kept_output_limit)
            row = {"notebook": notebook.id, "cell": cell_id, "revision": notebook.revision}
            connection.execute(_SET_OUTPUT, row | output_columns(settings, updated))
    return True


def read_output(connection: Connection, notebook_id: str, cell_id: str) -> CellOutput | None:
    whole = select(func.coalesce(outputs.c.whole, outputs.c.brief))
    text = connection.scalar(
        whole.where(outputs.c.notebook_id == notebook_id, outputs.c.cell_id == cell_id)
    )
    return CellOutput.model_validate_json(text) if text else None


def running_cells(connection: Connection, user: str, notebook_id: str) -> dict[str, str]:
    """The process of each cell that is stored as running, by the cell's id."""
    running = select(outputs.c.cell_id, outputs.c.running_in).where(
        outputs.c.notebook_id == notebook_id, outputs.c.running_in > "", outputs.c.owner == user
    )
    return {row.cell_id: row.running_in for row in connection.execute(running)}


def work_in_progress(
    connection: Connection, user: str, notebook_id: str
) -> tuple[dict[str, str], dict[str, str]]:
    """`running_cells`, and the process of each batch in the queue."""
    batches = select(queue.c.batch, queue.c.process).distinct()
    rows = connection.execute(
        batches.where(queue.c.notebook_id == notebook_id, queue.c.owner == user)
    )
    return running_cells(connection, user, notebook_id), {row.batch: row.process for row in rows}


def read_activity(connection: Connection, user: str, notebook_id: str) -> Activity:
    # In this order, a cell that starts or ends between the reads is never missed while it lasts.
    waiting = select(queue.c.cell_id).where(
        queue.c.notebook_id == notebook_id, queue.c.owner == user
    )
    queued = set(connection.scalars(waiting))
    running = running_cells(connection, user, notebook_id)
    order = ids_in_order(connection, notebook_id) if queued or running else []
    return Activity(
        running=[cell_id for cell_id in order if cell_id in running],
        queued=[cell_id for cell_id in order if cell_id in queued and cell_id not in running],
    )


def abandon(
    connection: Connection,
    settings: Settings,
    user: str,
    notebook_id: str,
    batches: list[str],
    dead: set[str],
) -> None:
    """Empty the queue of batches that nobody works on."""
    notebook = storage.touch(connection, user, notebook_id)
    # Whoever follows such a cell must not take an earlier output for this run's.
    promised = select(queue.c.cell_id).where(
        queue.c.notebook_id == notebook_id, queue.c.alone, queue.c.process.in_(dead)
    )
    running = running_cells(connection, user, notebook_id)
    for cell_id in set(connection.scalars(promised)) - set(running):
        _set_output(connection, settings, notebook, cell_id, interrupted(CellOutput()))
    remove_from_run_all(connection, user, notebook_id, queue.c.batch.in_(batches))
    remove(connection, user, notebook_id, queue.c.batch.in_(batches))


def interrupt(
    connection: Connection, settings: Settings, user: str, notebook_id: str, ended: dict[str, str]
) -> None:
    """Close the outputs of those `running_cells` whose end will never be stored."""
    notebook = storage.touch(connection, user, notebook_id)
    for cell_id, process in running_cells(connection, user, notebook_id).items():
        if ended.get(cell_id) == process and (
            output := read_output(connection, notebook_id, cell_id)
        ):
            _set_output(connection, settings, notebook, cell_id, interrupted(output))


def store_refusal(
    connection: Connection,
    settings: Settings,
    user: str,
    notebook_id: str,
    cell_id: str,
    output: CellOutput,
) -> None:
    """Why a cell couldn't be started. Any process may store that, unless the cell is running."""
    notebook = storage.touch(connection, user, notebook_id)
    cell = storage.read_cell(connection, user, notebook_id, cell_id)
    if cell_id not in running_cells(connection, user, notebook_id):
        output = output.model_copy(update={"cell_version": cell.version})
        _set_output(connection, settings, notebook, cell_id, output)


def _set_output(
    connection: Connection,
    settings: Settings,
    notebook: AnyRow,
    cell_id: str,
    output: CellOutput | None,
    running_in: str | None = None,
) -> None:
    row = {"notebook": notebook.id, "cell": cell_id, "revision": notebook.revision}
    connection.execute(
        _SET_OUTPUT,
        row | {"running_in": running_in, "stale": None} | output_columns(settings, output),
    )
