"""The tools for notebooks and their cells."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from runwright.errors import Conflict, InvalidInput, RunwrightError
from runwright.notebooks import model
from runwright.notebooks.edits import CellChanged
from runwright.notebooks.execution.requests import cell_scopes, kernel_scope
from runwright.notebooks.execution.writer import PUBLISH_SECONDS
from runwright.notebooks.outputs import clipped, readable
from runwright.sandbox.output import clip
from runwright.server.results import attach_images
from runwright.server.toolset import Call
from runwright.server.toolsets.notebooks import shapes
from runwright.server.toolsets.notebooks.shapes import (
    Acknowledged,
    CamelArguments,
    CellRef,
    Language,
    NotebookRef,
    toolset,
)
from runwright.server.waiting import (
    Wait,
    answer_in_time,
    approval_fields,
    code_result,
    follow,
    seconds_to_wait,
    wait_or_detach,
)
from runwright.settings.group import AnyCase

LEAST_SHARE_OF_OUTPUT = 200
JUST_STARTED = model.CellOutput(state="running", exit_code=None)
Timeout = Annotated[float | None, Field(description="Seconds")]
Echo = Annotated[bool, Field(description="Send the text back")]


class CreateNotebook(CamelArguments):
    title: str
    language: Language = "typescript"


class ListNotebooks(CamelArguments):
    limit: int = 50
    offset: int = 0
    query: str = Field("", description="Words of the title")


class OpenNotebook(CamelArguments):
    path: str | None = Field(None, description=".src.md, .ipynb or a Srcbook folder")
    session_id: str | None = None
    content: str | None = Field(None, description="Text of a .src.md or .ipynb")


class ExportNotebook(NotebookRef):
    format: Annotated[model.Format, AnyCase] | None = None
    path: str | None = None
    overwrite: bool = False
    echo: Echo = True


class ExecuteNotebook(NotebookRef):
    restart: bool = Field(False, description="Drop the variables first")
    timeout: float | None = Field(None, description="Seconds for each cell")
    parameters: dict[str, Any] = Field({}, description="Variables to set for this run")
    wait: Wait = None


class CreateCell(NotebookRef):
    type: Annotated[Literal["code", "markdown"], AnyCase]
    content: str
    index: int | None = Field(None, description="From 0; default: the end")
    filename: str | None = None
    run: bool = False
    timeout: Timeout = None
    wait: Wait = None
    echo: Echo = True


class UpdateCell(CellRef):
    content: str
    filename: str | None = Field(None, description="Renames it")
    version: int | None = Field(None, description="Refuse if changed since")
    run: bool = False
    timeout: Timeout = None
    wait: Wait = None
    echo: Echo = True


class RenameNotebook(NotebookRef):
    title: str


class ReadHistory(NotebookRef):
    cell_id: str | None = None
    before: int | None = Field(None, description="An entry's id")
    restore: int | None = Field(None, description="An entry's id")


class MoveCell(CellRef):
    new_index: int


class ExecuteCell(CellRef):
    timeout: Timeout = None
    wait: Wait = None


class ReadOutput(CellRef):
    offset: int = Field(0, ge=0)
    wait: float | None = Field(None, ge=0, description="Seconds")


class InstallPackages(NotebookRef):
    packages: list[str]
    language: Language | None = Field(None, description="Default: the notebook's")
    wait: Wait = None


@toolset.tool()
async def notebook_create(call: Call, arguments: CreateNotebook) -> shapes.Created:
    """Create an empty notebook. language is its cells' default."""
    notebook = await call.app.notebooks.create(call.user, arguments.title, arguments.language)
    call.app.notebooks.warm(call.user, notebook)
    return shapes.Created(success=True, session=shapes.NotebookInfo.of(notebook))


@toolset.tool(read_only=True)
async def notebook_list(call: Call, arguments: ListNotebooks) -> shapes.NotebookList:
    """List notebooks, last changed first."""
    limit, offset = arguments.limit, arguments.offset
    page = await call.app.notebooks.search(call.user, arguments.query, limit, offset)
    found = [shapes.NotebookInfo.of(notebook) for notebook in page.notebooks]
    return shapes.NotebookList(
        success=True, notebooks=found, total=page.total, limit=limit, offset=offset
    )


@toolset.tool()
async def notebook_open(call: Call, arguments: OpenNotebook) -> shapes.Opened:
    """Get a notebook and its cells by one of sessionId, path or content. The last two store a
    copy; the file is never changed."""
    notebooks = call.app.notebooks
    # Models often fill the arguments that they don't need with empty text.
    match arguments.session_id or None, arguments.path or None, arguments.content or None:
        case str(session_id), None, None:
            notebook = await notebooks.get(call.user, session_id)
        case None, str(path), None:
            _refuse_remote_path(call, "Send the file's text as content.")
            notebook = await notebooks.open_path(call.user, path)
        case None, None, str(content):
            notebook = await notebooks.open_content(call.user, content)
        case _:
            raise InvalidInput("Give exactly one of path, sessionId and content.")
    stored = await notebooks.cells(call.user, notebook.id)
    await notebooks.mark_read(notebook.id, stored)
    cells = [shapes.CellInfo.of(cell) for cell in stored]
    activity = dict(await notebooks.activity(call.user, notebook.id))
    return shapes.Opened(
        success=True, session=shapes.NotebookInfo.of(notebook), cells=cells, **activity
    )


@toolset.tool(idempotent=True)
async def notebook_update(call: Call, arguments: RenameNotebook) -> shapes.Created:
    """Rename a notebook."""
    notebook = await call.app.notebooks.rename(call.user, arguments.session_id, arguments.title)
    return shapes.Created(success=True, session=shapes.NotebookInfo.of(notebook))


@toolset.tool(destructive=True, idempotent=True)
async def notebook_restart(call: Call, arguments: NotebookRef) -> Acknowledged:
    """Stop its cells and drop its variables. Files and packages stay."""
    await call.app.notebooks.restart(call.user, arguments.session_id)
    return Acknowledged(success=True)


@toolset.tool(destructive=True, idempotent=True)
async def notebook_delete(call: Call, arguments: NotebookRef) -> Acknowledged:
    """Delete a notebook, with its outputs, files and packages."""
    await call.app.notebooks.delete(call.user, arguments.session_id)
    return Acknowledged(success=True)


@toolset.tool(destructive=True, idempotent=True)
async def notebook_export(call: Call, arguments: ExportNotebook) -> shapes.ExportedNotebook:
    """Export as .src.md (default), or with outputs as .ipynb or .html. With path, write that
    file. Replacing an edited or other notebook needs overwrite."""
    notebooks, format, path = call.app.notebooks, arguments.format, arguments.path or None
    cells = await notebooks.cells(call.user, arguments.session_id)
    text: str | None
    if path is None:
        format = format or "srcmd"
        text = await notebooks.export(call.user, arguments.session_id, format)
    else:
        _refuse_remote_path(call, "Leave it out to get the text.")
        replace: model.Replace = "any" if arguments.overwrite else "seen"
        format, text = await notebooks.export_path(
            call.user, arguments.session_id, path, format, replace
        )
    if path and not arguments.echo:
        text = None
    if text is not None:
        await notebooks.mark_read(arguments.session_id, cells)
    key = "markdown" if format == "srcmd" else format
    return shapes.ExportedNotebook(success=True, path=path, **{key: text})


@toolset.tool(open_world=True, task=True)
async def notebook_execute(call: Call, arguments: ExecuteNotebook) -> shapes.NotebookExecution:
    """Run all code cells in order, up to the first that fails."""
    notebooks, limit = call.app.notebooks, call.app.settings.result_output_limit
    started: list[model.Cell] = []
    ran: list[tuple[model.Cell, model.CellOutput]] = []

    def on_start(cell: model.Cell, done: int, total: int) -> None:
        started.append(cell)
        call.progress(f"{cell.filename} ({done + 1}/{total})")

    def summarize(cells: list[tuple[model.Cell, model.CellOutput]]) -> shapes.NotebookExecution:
        printing = sum(
            1 for _, output in cells if output.stdout or output.stderr or output.displays
        )
        share = max(limit // (printing or 1), LEAST_SHARE_OF_OUTPUT)
        return shapes.NotebookExecution.of(cells, share)

    def so_far(execution_id: str) -> shapes.NotebookExecution:
        is_running = started and all(cell is not started[-1] for cell, _ in ran)
        current = [(started[-1], JUST_STARTED)] if is_running else []
        running = {"success": False, "state": "running", "failed_cell_id": None}
        return summarize(ran + current).model_copy(update=running | {"execution_id": execution_id})

    async def work() -> shapes.NotebookExecution:
        running = notebooks.execute_all(
            call.user,
            arguments.session_id,
            restart=arguments.restart,
            timeout=arguments.timeout,
            parameters=arguments.parameters,
            on_start=on_start,
        )
        try:
            async for cell, output in running:
                ran.append((cell, clipped(attach_images(call, output), limit)))
        except RunwrightError as error:
            if not ran:
                raise
            # A refusal would say that nothing has run, and hide what has.
            ran.append((started[-1], model.CellOutput(stderr=f"{error}\n", exit_code=1)))
        return summarize(ran)

    behind = [kernel_scope(arguments.session_id)]
    return await answer_in_time(call, arguments.wait, work, so_far, behind)


@toolset.tool(open_world=True)
async def cell_create(call: Call, arguments: CreateCell) -> shapes.EditedAndRun | shapes.Edited:
    """Add a cell; run=true executes it, and shows a plot or chart. A code cell's filename sets its
    language (.py .ts .js); package.json or requirements.txt lists dependencies."""
    notebooks, session_id = call.app.notebooks, arguments.session_id
    if call.resumed is not None:
        cell = await notebooks.cell(call.user, session_id, call.resumed)
        return await _edited(call, arguments, cell)
    new = model.NewCell(
        type=arguments.type, content=arguments.content, filename=arguments.filename or None
    )
    cell = await notebooks.add_cell(call.user, session_id, new, arguments.index, "agent")
    try:
        return await _edited(call, arguments, cell)
    except RunwrightError:
        await notebooks.delete_cell(call.user, session_id, cell.id, keep=False)
        raise


@toolset.tool(destructive=True, open_world=True)
async def cell_update(call: Call, arguments: UpdateCell) -> shapes.EditedAndRun | shapes.Edited:
    """Replace a cell's content; run=true executes it."""
    notebooks, ids = call.app.notebooks, (call.user, arguments.session_id, arguments.cell_id)
    if call.resumed is not None:
        return await _edited(call, arguments, await notebooks.cell(*ids))
    before = await notebooks.cell(*ids) if arguments.run else None
    edit = (arguments.content, arguments.version)
    async with _with_present_text(call, arguments):
        cell = await notebooks.update_cell(*ids, *edit, filename=arguments.filename, author="agent")
    try:
        return await _edited(call, arguments, cell)
    except RunwrightError:
        if before:
            await notebooks.update_cell(
                *ids, before.content, cell.version, filename=before.filename
            )
        raise


@toolset.tool(destructive=True, idempotent=True)
async def cell_delete(call: Call, arguments: CellRef) -> Acknowledged:
    """Delete a cell."""
    await call.app.notebooks.delete_cell(call.user, arguments.session_id, arguments.cell_id)
    return Acknowledged(success=True)


@toolset.tool(idempotent=True)
async def cell_history(call: Call, arguments: ReadHistory) -> shapes.History | shapes.Edited:
    """List earlier versions of cells and deleted cells, newest first, or restore one."""
    notebooks, ids = call.app.notebooks, (call.user, arguments.session_id)
    if arguments.restore:
        async with _with_present_text(call, arguments):
            cell = await notebooks.restore(*ids, arguments.restore, "agent")
        return shapes.Edited(success=True, cell=shapes.CellInfo.of(cell))
    found = await notebooks.history(*ids, arguments.cell_id, arguments.before)
    share = max(call.app.settings.result_output_limit // (len(found) or 1), LEAST_SHARE_OF_OUTPUT)
    entries = [
        shapes.HistoryItem(**entry.model_dump() | {"content": clip(entry.content, share)})
        for entry in found
    ]
    return shapes.History(success=True, entries=entries)


@toolset.tool(idempotent=True)
async def cell_move(call: Call, arguments: MoveCell) -> Acknowledged:
    """Move a cell to newIndex, counted from 0."""
    await call.app.notebooks.move_cell(
        call.user, arguments.session_id, arguments.cell_id, arguments.new_index
    )
    return Acknowledged(success=True)


@toolset.tool(open_world=True, task=True)
async def cell_execute(call: Call, arguments: ExecuteCell) -> shapes.Executed:
    """Run a code cell, for 30 s unless given a timeout. Python is IPython: variables last, value is
    the last expression, plots come as images. Top-level await works."""
    output = await _execute(call, arguments, arguments.cell_id)
    limit = call.app.settings.result_output_limit
    waiting = await _waiting(call, arguments.session_id, arguments.cell_id, output)
    return shapes.Executed.of(output, limit, cell_id=arguments.cell_id, **waiting)


@toolset.tool(idempotent=True)
async def cell_stop(call: Call, arguments: CellRef) -> Acknowledged:
    """Stop a running cell. Variables from before it are kept."""
    await call.app.notebooks.stop(call.user, arguments.session_id, arguments.cell_id)
    return Acknowledged(success=True)


@toolset.tool(read_only=True)
async def cell_output(call: Call, arguments: ReadOutput) -> shapes.OutputPage:
    """Read a cell's stored output from a character offset, also while it runs. Go on with
    nextOffset until null."""
    notebooks, ids = call.app.notebooks, (call.user, arguments.session_id, arguments.cell_id)

    async def until_ended_or_printing() -> None:
        output = await notebooks.output(*ids, 0 if arguments.wait is None else math.inf)
        while output and output.state == "running" and not _reaches(output, arguments.offset):
            output = await notebooks.output(*ids, PUBLISH_SECONDS)

    await follow(call, until_ended_or_printing, arguments.wait, partial(_scopes, call, *ids[1:]))
    output = await notebooks.output(*ids)
    if output and arguments.offset == 0:
        output = attach_images(call, output)
    page = shapes.OutputPage.at(arguments.offset, output, call.app.settings.result_output_limit)
    waiting = await _waiting(call, arguments.session_id, arguments.cell_id, output)
    return page.model_copy(update=waiting)


@toolset.tool(idempotent=True, open_world=True, task=True)
async def deps_install(call: Call, arguments: InstallPackages) -> shapes.Installed:
    """Install PyPI or npm packages (pandas>=2, zod@4) for one notebook, and list them in its
    requirements.txt or package.json cell."""

    async def work() -> shapes.Installed:
        versions = await call.app.notebooks.install(
            call.user, arguments.session_id, arguments.packages, arguments.language
        )
        return shapes.Installed(success=True, installed=arguments.packages, versions=versions)

    def so_far(execution_id: str) -> shapes.Installed:
        return shapes.Installed(
            success=False, state="running", execution_id=execution_id, installed=[], versions=[]
        )

    return await answer_in_time(call, arguments.wait, work, so_far)


toolset.tool(idempotent=True)(code_result)


async def _execute(
    call: Call, arguments: CreateCell | UpdateCell | ExecuteCell, cell_id: str
) -> model.CellOutput:
    """Run a cell, and give its output or what it has when the wait is over.

    The cell needs no task to be followed, since its output is stored.
    """
    notebook_id, wait = arguments.session_id, seconds_to_wait(call, arguments.wait)
    notebooks, ids = call.app.notebooks, (call.user, notebook_id, cell_id)
    if wait is not None and call.resumed is not None:
        until_ended, stop = partial(notebooks.output, *ids, math.inf), partial(notebooks.stop, *ids)
        await follow(call, until_ended, wait, partial(_scopes, call, notebook_id, cell_id), stop)
        return attach_images(call, await notebooks.output(*ids) or JUST_STARTED)
    call.check_limit()
    operation = notebooks.session(call.user, notebook_id).start_cell(cell_id, arguments.timeout)
    if wait is not None:
        await wait_or_detach(call, operation, wait, partial(_scopes, call, notebook_id, cell_id))
        so_far = None
        if not operation.task.done():
            with suppress(RunwrightError):  # It is running, so the call must not be refused now.
                so_far = await notebooks.output(*ids)
        if not operation.has_ended:
            is_running = so_far and so_far.state == "running"
            return attach_images(call, so_far if so_far and is_running else JUST_STARTED)
    return attach_images(call, await operation.result())


def _reaches(output: model.CellOutput, offset: int) -> bool:
    """Whether the output has any text from that offset on."""
    return any(len(text) > offset for text in shapes.paged_texts(readable(output)))


async def _scopes(call: Call, notebook_id: str, cell_id: str) -> list[str]:
    cell = await call.app.notebooks.cell(call.user, notebook_id, cell_id)
    return cell_scopes(notebook_id, cell_id, str(cell.filename))


async def _waiting(
    call: Call, notebook_id: str, cell_id: str, output: model.CellOutput | None
) -> dict[str, Any]:
    """Give the result's fields for the approvals that a running cell waits for."""
    call.work_id = cell_id
    with suppress(RunwrightError):  # It is running, so the call must not be refused now.
        if output and output.state == "running":
            scopes = await _scopes(call, notebook_id, cell_id)
            return await approval_fields(call, scopes, "cell_output and a wait")
    return {}


async def _edited(
    call: Call, arguments: CreateCell | UpdateCell, cell: model.Cell
) -> shapes.EditedAndRun | shapes.Edited:
    """Report an edit, and run the cell if asked. If that is refused, the caller undoes the edit."""
    shown = shapes.CellInfo.of(cell, echo=arguments.echo)
    if not arguments.run or cell.type != "code":
        return shapes.Edited(success=True, cell=shown)
    output, limit = await _execute(call, arguments, cell.id), call.app.settings.result_output_limit
    waiting = await _waiting(call, arguments.session_id, cell.id, output)
    return shapes.EditedAndRun.of(output, limit, cell=shown, **waiting)


@asynccontextmanager
async def _with_present_text(call: Call, notebook: NotebookRef) -> AsyncIterator[None]:
    """Add the cell's present text to a conflict, and mark it read so the next edit passes."""
    try:
        yield
    except CellChanged as changed:
        cell = changed.present
        await call.app.notebooks.mark_read(notebook.session_id, [cell])
        text = clip(cell.content, call.app.settings.result_output_limit, "notebook_open has all")
        raise Conflict(
            f"{changed} Nothing was saved: send an edit that keeps what is new. "
            f"Its present text, version {cell.version}:\n\n{text}"
        ) from None


def _refuse_remote_path(call: Call, fix: str) -> None:
    if call.remote:
        raise InvalidInput(f"path is refused over HTTP, where the files are the server's. {fix}")
