"""A notebook's kernel owner, and its cells' outputs and activity, in the database.

A warm cell costs one statement before it runs and one transaction after. Their statements are
built once, since building one takes longer than running it.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, ScalarSelect, bindparam, func, select, update

from runwright.clock import now
from runwright.errors import NotFound
from runwright.json_values import JsonObject
from runwright.notebooks import storage
from runwright.notebooks.execution.requests import RUN_ALL_CELL, KernelRequest
from runwright.notebooks.model import (
    PACKAGE_JSON,
    REQUIREMENTS,
    Activity,
    CellOutput,
    Display,
    Language,
)
from runwright.notebooks.outputs import interrupted, output_columns, with_updates
from runwright.notebooks.storage import ids_in_order
from runwright.operations import records
from runwright.operations.records import Operation
from runwright.operations.states import State
from runwright.settings.sandbox import SandboxSettings
from runwright.store.notifications import notify
from runwright.store.tables.notebooks import AnyRow, cells, notebooks, outputs
from runwright.store.tables.operations import operations


@dataclass(frozen=True)
class CellTarget:
    """What a request needs to know of its notebook, and of its cell if it has one."""

    kernel_owner: str | None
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
    select(notebooks.c.kernel_owner, notebooks.c.variables_in, notebooks.c.language)
    .add_columns(cells.c.filename, cells.c.content, cells.c.version)
    .add_columns(_revision_of(REQUIREMENTS), _revision_of(PACKAGE_JSON))
    .outerjoin(cells, (cells.c.notebook_id == notebooks.c.id) & (cells.c.id == bindparam("cell")))
    .where(notebooks.c.id == bindparam("notebook"), notebooks.c.owner == bindparam("user"))
)
_COUNT_CHANGE = (
    update(notebooks)
    .where(
        notebooks.c.id == bindparam("notebook"), notebooks.c.kernel_owner == bindparam("process")
    )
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
_MARK_OUTPUTS = update(outputs).where(
    outputs.c.notebook_id == bindparam("notebook"),
    outputs.c.cell_id.in_(bindparam("cells", expanding=True)),
    outputs.c.running_in.is_(None),
)


def topic(notebook_id: str) -> str:
    """Name the topic that is notified when one of the notebook's cells stops waiting or running."""
    return f"notebook:{notebook_id}"


def read_target(connection: Connection, user: str, request: KernelRequest) -> CellTarget:
    names = {"user": user, "notebook": request.notebook_id, "cell": request.cell_id}
    row = connection.execute(_READ_TARGET, names).first()
    if row is None:
        raise storage.no_notebook(request.notebook_id)
    if request.kind in ("execute", "stop") and row.version is None:
        raise storage.no_cell(request.cell_id)
    return CellTarget(*row)


def claim(
    connection: Connection, notebook_id: str, seen: str | None, process: str, rights: JsonObject
) -> bool:
    """Become the kernel owner, unless another process was quicker."""
    change = update(notebooks).where(_owned_by(notebook_id, seen))
    change = change.values(kernel_owner=process, kernel_rights=rights)
    return bool(connection.execute(change).rowcount)


def read_owner(connection: Connection, user: str, notebook_id: str) -> AnyRow:
    wanted = select(*notebooks.c["kernel_owner", "kernel_rights", "restarted_at"])
    row = connection.execute(wanted.filter_by(id=notebook_id, owner=user)).first()
    if row is None:
        raise storage.no_notebook(notebook_id)
    return row


def reset(connection: Connection, notebook_id: str, seen: str | None, *, stays: bool) -> None:
    """Record a restart. Unless the kernel `stays`, the next process to run a cell gets it."""
    fresh = {"kernel_owner": seen if stays else None, "variables_in": None, "execution_count": 0}
    change = update(notebooks).where(_owned_by(notebook_id, seen)).returning(notebooks.c.revision)
    change = change.values(**fresh, restarted_at=now(), revision=notebooks.c.revision + 1)
    if revision := connection.scalar(change):
        current = outputs.c.brief.is_not(None) & outputs.c.stale.is_(None)
        marking = update(outputs).where(outputs.c.notebook_id == notebook_id, current)
        connection.execute(marking.values(stale="restarted", revision=revision))


def _owned_by(notebook_id: str, kernel_owner: str | None) -> ColumnElement[bool]:
    return (notebooks.c.id == notebook_id) & notebooks.c.kernel_owner.is_not_distinct_from(
        kernel_owner
    )


def store_output(
    connection: Connection,
    settings: SandboxSettings,
    process: str,
    request: KernelRequest,
    output: CellOutput | None,
    *,
    in_kernel: bool = False,
    counts: bool = False,
    was_slow: bool = False,
    updates: Mapping[str, list[Display]] = {},
) -> bool:
    """Store a cell's output. Gives False instead if `process` no longer owns the kernel.

    `in_kernel` notes where the variables are, and `counts` gives the output an execution count.
    A cell that `was_slow` may have readers who wait for it.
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
    """Give the process of each cell whose output is stored as running, by the cell's id."""
    running = select(outputs.c.cell_id, outputs.c.running_in).where(
        outputs.c.notebook_id == notebook_id, outputs.c.running_in > "", outputs.c.owner == user
    )
    return {row.cell_id: row.running_in for row in connection.execute(running)}


def unfinished_cells(connection: Connection, user: str, notebook_id: str) -> list[Operation]:
    its_own = (operations.c.subject == notebook_id) & (operations.c.owner == user)
    return records.unfinished(connection, its_own, operations.c.part.is_not(None))


def work_in_progress(
    connection: Connection, user: str, notebook_id: str
) -> tuple[dict[str, str], list[Operation]]:
    """Give `running_cells` and `unfinished_cells`."""
    # In this order, a cell that starts between the reads is not missed.
    unfinished = unfinished_cells(connection, user, notebook_id)
    return running_cells(connection, user, notebook_id), unfinished


def read_activity(connection: Connection, user: str, notebook_id: str) -> Activity:
    running, unfinished = work_in_progress(connection, user, notebook_id)
    queued = {each.part for each in unfinished if each.state == "queued"}
    order = ids_in_order(connection, notebook_id) if queued or running else []
    return Activity(
        running=[cell_id for cell_id in order if cell_id in running],
        queued=[cell_id for cell_id in order if cell_id in queued and cell_id not in running],
    )


def on_cells_changed(
    settings: SandboxSettings,
    connection: Connection,
    changed: Sequence[Operation],
    ending: State | None,
) -> None:
    """Bring outputs in line with cell operations that have been stored, or have ended.

    A cell that was running needs nothing here, since its stored output shows its state.
    """
    queued = [each for each in changed if each.state == "queued"]
    for user, notebook_id in sorted({(each.owner, str(each.subject)) for each in queued}):
        try:
            notebook = storage.touch(connection, user, notebook_id)
        except NotFound:
            continue
        own = [each for each in queued if each.subject == notebook_id]
        # The new revision makes the page draw these cells again.
        _mark(connection, notebook, [str(each.part) for each in own])
        if ending in ("canceled", "interrupted"):
            skipped = [str(each.part) for each in own if each.kind == RUN_ALL_CELL]
            _mark(connection, notebook, skipped, stale="skipped")
        if ending == "interrupted":
            # Whoever follows such a cell must not take an earlier output for this run's.
            followed = {str(each.part) for each in own if each.kind != RUN_ALL_CELL}
            for cell_id in followed - set(running_cells(connection, user, notebook_id)):
                _set_output(connection, settings, notebook, cell_id, interrupted(CellOutput()))
        if ending:
            notify(connection, topic(notebook_id))


def mark_skipped(
    connection: Connection, user: str, notebook_id: str, cell_ids: Collection[str]
) -> None:
    """Note that a run of all cells will not get to these."""
    _mark(connection, storage.touch(connection, user, notebook_id), cell_ids, stale="skipped")


def _mark(
    connection: Connection, notebook: AnyRow, cell_ids: Collection[str], **values: str
) -> None:
    these = {"notebook": notebook.id, "cells": list(cell_ids)}
    connection.execute(_MARK_OUTPUTS, these | {"revision": notebook.revision, **values})


def interrupt(
    connection: Connection,
    settings: SandboxSettings,
    user: str,
    notebook_id: str,
    ended: dict[str, str],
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
    settings: SandboxSettings,
    user: str,
    request: KernelRequest,
    output: CellOutput,
) -> None:
    """Store why a cell couldn't be started. Any process may, unless the cell is running."""
    notebook_id, cell_id = request.notebook_id, request.cell_id
    notebook = storage.touch(connection, user, notebook_id)
    cell = storage.read_cell(connection, user, notebook_id, cell_id)
    if cell_id not in running_cells(connection, user, notebook_id):
        output = output.model_copy(update={"cell_version": cell.version})
        _set_output(connection, settings, notebook, cell_id, output)


def _set_output(
    connection: Connection,
    settings: SandboxSettings,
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
