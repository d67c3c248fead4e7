"""Notebooks, for every interface."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from runwright import tracing
from runwright.errors import DatabaseDown, InvalidInput
from runwright.notebooks import edits, history, storage
from runwright.notebooks.checks import (
    check_cell,
    check_content,
    check_id,
    checked_document,
    checked_title,
)
from runwright.notebooks.execution import state
from runwright.notebooks.execution.requests import (
    CELL,
    RUN_ALL_CELL,
    FileRequest,
    KernelReply,
    KernelRequest,
)
from runwright.notebooks.execution.requests import Caller as Caller
from runwright.notebooks.execution.run_all import RunAll, withdraw_queued
from runwright.notebooks.execution.services import KernelRights, Services
from runwright.notebooks.execution.session import NotebookSession
from runwright.notebooks.model import (
    SKIP_TAG,
    Activity,
    Author,
    Cell,
    CellOutput,
    Changes,
    Document,
    Format,
    HistoryEntry,
    KernelStatus,
    Language,
    NewCell,
    Notebook,
    NotebookPage,
    Replace,
    check_filename,
)
from runwright.notebooks.parameters import with_parameters
from runwright.notebooks.reserve import DiskReserve
from runwright.notebooks.transfer import NotebookFiles
from runwright.operations.active import ActiveOperation
from runwright.operations.service import REQUEST, Kind, Operations
from runwright.rights import Rights
from runwright.sandbox.broker import Broker
from runwright.sandbox.service import Sandbox
from runwright.settings.notebooks import DocumentSettings
from runwright.store.database import Database
from runwright.store.presence import Presence

MAX_PAGE = 1000
HISTORY_PAGE = 20
MAX_SEARCH_LENGTH = 500
MAX_INTEGER = 2**31 - 1
MOST_KERNELS_FOR_WARMING = 4
LIVENESS_SECONDS = 0.5
LONGEST_REST_SECONDS = 1
QUEUED = "It is waiting for its turn."


class Notebooks:
    """Stores, edits and runs notebooks. Another user's notebook looks like a missing one."""

    def __init__(
        self,
        settings: DocumentSettings,
        rights: Rights,
        db: Database,
        presence: Presence,
        operations: Operations,
        sandbox: Sandbox,
        broker_for: Callable[[str], Broker],
    ) -> None:
        self._settings = settings
        self._db = db
        self._sandbox = sandbox
        self._reserve = DiskReserve(settings.home)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._operations = operations
        ours = KernelRights(rights)
        self._services = Services(settings, db, presence, operations, sandbox, broker_for, ours)
        self._sessions = WeakValueDictionary[tuple[str, str], NotebookSession]()
        cells = Kind(self._serve, partial(state.on_cells_changed, settings))
        operations.kinds |= {CELL: cells, RUN_ALL_CELL: cells, REQUEST: Kind(self._serve)}

    def session(self, user: str, notebook_id: str) -> NotebookSession:
        """Give the object that runs the notebook's cells. Each request to it checks the user."""
        if (session := self._sessions.get((user, notebook_id))) is None:
            session = NotebookSession(self._services, user, notebook_id)
            self._sessions[user, notebook_id] = session
        return session

    async def create(
        self,
        user: str,
        title: str,
        language: Language = "typescript",
        *,
        cells: Sequence[NewCell] = (),
        notebook_id: str | None = None,
    ) -> Notebook:
        """Create a notebook. If one with `notebook_id` exists, give that one unchanged."""
        document = Document(title=title, language=language, cells=list(cells))
        return await self._store(user, document, notebook_id)

    async def open_content(
        self, user: str, content: str | bytes, name: str | None = None
    ) -> Notebook:
        """Store a notebook from the text of a `.src.md` or `.ipynb` file."""
        from runwright.notebooks.formats import files

        async with self._conversion_turn(user):
            document = await asyncio.to_thread(files.parse, self._settings, content, name)
            return await self._store(user, document)

    async def open_path(
        self,
        user: str,
        path: str | Path,
        *,
        parameters: Mapping[str, Any] | None = None,
        keep_outputs: bool = True,
    ) -> Notebook:
        """Store a copy of a file or a Srcbook's folder. Not for remote users."""
        from runwright.notebooks.formats import files

        document = await asyncio.to_thread(files.load, self._settings, files.full_path(path))
        if not keep_outputs:
            cells = [
                cell if SKIP_TAG in cell.tags else cell.model_copy(update={"output": None})
                for cell in document.cells
            ]
            document = document.model_copy(update={"cells": cells})
        return await self._store(user, with_parameters(document, parameters or {}))

    async def export(self, user: str, notebook_id: str, format: Format = "srcmd") -> str:
        from runwright.notebooks.formats import files

        await self.session(user, notebook_id).interrupt_abandoned()
        async with self._conversion_turn(user):
            document = await self._db.read(storage.read_document, user, notebook_id, format)
            return await asyncio.to_thread(files.render, self._settings, document, format)

    async def export_path(
        self,
        user: str,
        notebook_id: str,
        path: str | Path,
        format: Format | None = None,
        replace: Replace = "unedited",
    ) -> tuple[Format, str | None]:
        """Write a file, or the folder form into a folder. Not for remote users.

        Gives the format, which follows the name unless it is given, and a short file's text.
        """
        from runwright.notebooks.formats import files

        target = files.full_path(path)
        await self.session(user, notebook_id).interrupt_abandoned()
        format = await asyncio.to_thread(files.check_target, self._settings, target, format)
        document = await self._db.read(storage.read_document, user, notebook_id, format)
        save = partial(files.save, self._settings, document, target, format, replace)
        text, digests = await asyncio.to_thread(save)
        with contextlib.suppress(DatabaseDown):  # The file is written, so the call has succeeded.
            await self._db.write(storage.add_digests, notebook_id, digests)
        return format, text

    async def search(
        self,
        user: str,
        query: str = "",
        limit: int = 50,
        offset: int = 0,
        *,
        in_cells: bool = False,
    ) -> NotebookPage:
        """Find the notebooks whose title has every word of `query`, last changed first.

        With `in_cells`, each word must start a word of the title or of any cell.
        """
        if not 1 <= limit <= MAX_PAGE or not 0 <= offset <= MAX_INTEGER:
            raise InvalidInput(f"Give a limit from 1 to {MAX_PAGE}, and an offset of 0 or more.")
        if len(query) > MAX_SEARCH_LENGTH:
            raise InvalidInput(f"Search with at most {MAX_SEARCH_LENGTH} characters.")
        return await self._db.read(storage.search, user, query, limit, offset, in_cells)

    async def get(self, user: str, notebook_id: str) -> Notebook:
        return storage.as_notebook(await self._db.read(storage.notebook_row, user, notebook_id))

    async def rename(self, user: str, notebook_id: str, title: str) -> Notebook:
        return await self._db.write(storage.rename, user, notebook_id, checked_title(title))

    async def changes(self, user: str, notebook_id: str, since: int = 0) -> Changes:
        """Give what any process changed after revision `since`. With 0, that is everything."""
        await self.session(user, notebook_id).interrupt_abandoned()
        return await self._db.read(storage.read_changes, user, notebook_id, since)

    async def delete(self, user: str, notebook_id: str) -> None:
        async def remove_files() -> None:
            await self.get(user, notebook_id)
            await self.session(user, notebook_id).discard(None)

        remove = partial(self._db.write, storage.remove, user, notebook_id)
        kernel_owner = await self._reserve.spend_on(remove, remove_files)
        await self.session(user, notebook_id).discard(kernel_owner)
        await self._reserve.fill()

    async def cells(self, user: str, notebook_id: str) -> list[Cell]:
        """List the cells in order, without their outputs."""
        return await self._db.read(storage.read_cells, user, notebook_id)

    async def cell(self, user: str, notebook_id: str, cell_id: str) -> Cell:
        return await self._db.read(storage.read_cell, user, notebook_id, cell_id)

    async def cell_extras(self, user: str, notebook_id: str, cell_id: str) -> dict[str, Any]:
        """Give what the imported file held for a cell besides its source, such as attachments."""
        return await self._db.read(storage.read_cell_extras, user, notebook_id, cell_id)

    async def file(self, user: str, notebook_id: str, filename: str) -> Cell | None:
        await self.get(user, notebook_id)
        return await self._db.read(storage.find_file, notebook_id, filename)

    async def add_cell(
        self,
        user: str,
        notebook_id: str,
        cell: NewCell,
        index: int | None = None,
        author: Author = "program",
    ) -> Cell:
        """Add a cell at `index`, or at the end. If `cell.id` exists, give that cell unchanged."""
        check_cell(self._settings, cell)
        return await self._db.write(
            edits.add_cell, self._settings, user, notebook_id, cell, index, author
        )

    async def append_cells(self, user: str, notebook_id: str, cells: Sequence[NewCell]) -> None:
        """Add an agent's cells at the end in one transaction, and skip those whose ids exist."""
        await self._db.write(self.append_within, user, notebook_id, cells)

    def append_within(
        self, connection: Connection, user: str, notebook_id: str, cells: Sequence[NewCell]
    ) -> None:
        """Is `append_cells` in the caller's transaction. If it refuses a cell, it adds none."""
        for cell in cells:
            check_cell(self._settings, cell)
        edits.append_cells(connection, self._settings, user, notebook_id, cells)

    async def update_cell(
        self,
        user: str,
        notebook_id: str,
        cell_id: str,
        content: str,
        version: int | None = None,
        *,
        filename: str | None = None,
        author: Author = "program",
    ) -> Cell:
        """Replace a cell's content. Raises `CellChanged` if it has changed since `version`.

        With no version, that is raised for an agent that hasn't read a person's edit.
        """
        check_content(self._settings, content)
        if filename:
            check_filename(filename)
        edit = (user, notebook_id, cell_id, content, version)
        return await self._db.write(edits.update_cell, *edit, filename=filename, author=author)

    async def mark_read(self, notebook_id: str, given: Iterable[Cell]) -> None:
        """Note that an agent has been given these cells."""
        if unread := [cell for cell in given if cell.unread]:
            # On a full disk the agent can still read. Its next edit is then refused once more.
            with contextlib.suppress(DatabaseDown):
                await self._db.write(edits.mark_read, notebook_id, unread)

    async def history(
        self, user: str, notebook_id: str, cell_id: str | None = None, before: int | None = None
    ) -> list[HistoryEntry]:
        """List earlier versions and deleted cells, newest first, from below entry `before`."""
        await self.get(user, notebook_id)
        before = before and min(max(before, 1), MAX_INTEGER)
        found = await self._db.read(history.newest, notebook_id, cell_id, before, HISTORY_PAGE)
        if cell_id and not found and not before:
            await self.cell(user, notebook_id, cell_id)
        return found

    async def restore(
        self, user: str, notebook_id: str, entry_id: int, author: Author = "program"
    ) -> Cell:
        """Bring back an entry of the history. What it replaces is kept in turn."""
        ids = (user, notebook_id, min(max(entry_id, 0), MAX_INTEGER))
        return await self._db.write(edits.restore, self._settings, *ids, author)

    async def set_aside(self, user: str, notebook_id: str, edit: NewCell) -> int:
        """Put a person's unsaved edit of cell `edit.id` into the history. Gives the entry's id."""
        check_cell(self._settings, edit)
        return await self._db.write(edits.set_aside, user, notebook_id, edit)

    async def move_cell(self, user: str, notebook_id: str, cell_id: str, index: int) -> None:
        """Move a cell, so that it is at `index` afterwards."""
        await self._db.write(edits.move_cell, user, notebook_id, cell_id, index)

    async def delete_cell(
        self, user: str, notebook_id: str, cell_id: str, *, keep: bool = True
    ) -> None:
        """Stop and delete a cell. With `keep`, it stays in the history."""
        is_here = self.session(user, notebook_id).is_running(cell_id)
        if is_here or cell_id in await self._db.read(state.running_cells, user, notebook_id):
            await self.stop(user, notebook_id, cell_id)
        await self._db.write(edits.delete_cell, user, notebook_id, cell_id, keep=keep)

    def files(self, user: str, notebook_id: str, caller: Caller | None = None) -> NotebookFiles:
        def send(file: FileRequest) -> Awaitable[KernelReply]:
            submit = partial(self.session(user, notebook_id).ask, "file", caller, file=file)
            return self._reserve.spend_on(submit) if file.action == "delete" else submit()

        return NotebookFiles(send)

    def warm(self, user: str, notebook: Notebook) -> None:
        """Start what a new notebook's first cell will need, unless many kernels are live."""
        if self._sandbox.live_kernels < MOST_KERNELS_FOR_WARMING:
            is_python = notebook.language == "python"
            self._sandbox.warm(notebook.id, user, "python" if is_python else "node")

    async def execute(
        self,
        user: str,
        notebook_id: str,
        cell_id: str,
        timeout: float | None = None,
        caller: Caller | None = None,
    ) -> CellOutput:
        """Run a cell and store its output. Cancelling this stops the cell."""
        return await self.session(user, notebook_id).start_cell(cell_id, timeout, caller).result()

    def execute_all(
        self,
        user: str,
        notebook_id: str,
        *,
        restart: bool = False,
        allow_errors: bool = False,
        timeout: float | None = None,
        background: Collection[str] = (),
        parameters: Mapping[str, Any] | None = None,
        on_start: Callable[[Cell, int, int], object] | None = None,
        caller: Caller | None = None,
    ) -> AsyncIterator[tuple[Cell, CellOutput]]:
        """Run the code cells in order, up to `sys.exit(0)`, or a failure unless `allow_errors`.

        Cells named in `background` go on until the others have run, and are given last.
        `on_start` gets each cell, how many have run before it, and how many there are.
        """
        session = self.session(user, notebook_id)
        run = RunAll(self._services, session, allow_errors, timeout, background, on_start, caller)
        return run.outputs(restart, parameters or {})

    async def activity(self, user: str, notebook_id: str) -> Activity:
        """List the cells that are running or waiting to, in any process."""
        await self.session(user, notebook_id).interrupt_abandoned()
        return await self._db.read(state.read_activity, user, notebook_id)

    async def kernel_status(self, user: str, notebook_id: str) -> KernelStatus:
        running, unfinished = await self._db.read(state.work_in_progress, user, notebook_id)
        is_busy = bool(running) or any(each.state == "queued" for each in unfinished)
        return await self.session(user, notebook_id).ownership.status(is_busy)

    async def output(
        self, user: str, notebook_id: str, cell_id: str, wait: float = 0
    ) -> CellOutput | None:
        """Give the stored output of the cell's latest run, or None if it has not run.

        Waits up to `wait` seconds for a running or queued cell to end. A queued one is `running`.
        """
        deadline = time.monotonic() + wait
        # A process that dies notifies nobody.
        async for _ in self._db.changes(
            state.topic(notebook_id), every=min(wait, LIVENESS_SECONDS)
        ):
            await self.cell(user, notebook_id, cell_id)
            active = await self.activity(user, notebook_id)
            if cell_id not in active.running + active.queued or time.monotonic() >= deadline:
                break
        if cell_id in active.queued:
            return CellOutput(state="running", exit_code=None, notice=QUEUED)
        return await self._db.read(state.read_output, notebook_id, cell_id)

    async def stored_output(self, user: str, notebook_id: str, cell_id: str) -> CellOutput | None:
        """Give a cell's stored output. For a queued cell, that is the one of its last run."""
        await self.cell(user, notebook_id, cell_id)
        return await self._db.read(state.read_output, notebook_id, cell_id)

    async def stop(self, user: str, notebook_id: str, cell_id: str) -> None:
        """Stop a cell, if it is running or waiting to."""
        await withdraw_queued(self._services, user, notebook_id, cell_id)
        await self.session(user, notebook_id).ask("stop", cell_id=cell_id)

    async def stop_all(self, user: str, notebook_id: str) -> None:
        """Stop all cells. Those that wait go first, or each would start in turn."""
        await self.get(user, notebook_id)
        await withdraw_queued(self._services, user, notebook_id, None)
        active = await self.activity(user, notebook_id)
        for cell_id in (*active.queued, *active.running):
            await self.stop(user, notebook_id, cell_id)

    async def restart(self, user: str, notebook_id: str, caller: Caller | None = None) -> None:
        """Stop all cells and drop the variables. Files and packages stay."""
        await self.session(user, notebook_id).ask("restart", caller)

    async def install(
        self, user: str, notebook_id: str, packages: Sequence[str], language: Language | None = None
    ) -> list[str]:
        """Install packages and add them to the dependency cell. Gives the versions of its list."""
        names = [packages] if isinstance(packages, str) else list(packages)
        session = self.session(user, notebook_id)
        return (await session.ask("install", packages=names, language=language)).versions

    async def aclose(self) -> None:
        """End the sessions' tasks. Close the operations first, since that stops the cells."""
        await self._services.tasks.aclose()

    @contextlib.asynccontextmanager
    async def _conversion_turn(self, user: str) -> AsyncIterator[None]:
        """Let a user convert one file at a time, since each conversion slows all other calls.

        In a burst, each conversion is followed by a pause as long as it took.
        """
        lock = self._turns.setdefault(user, asyncio.Lock())
        is_burst = lock.locked()
        async with lock:
            started = time.monotonic()
            yield
            if is_burst:
                await asyncio.sleep(min(time.monotonic() - started, LONGEST_REST_SECONDS))

    async def _store(
        self, user: str, document: Document, notebook_id: str | None = None
    ) -> Notebook:
        notebook_id = notebook_id or secrets.token_hex(8)
        check_id(notebook_id)
        await self._reserve.fill()
        document = await asyncio.to_thread(checked_document, self._settings, document)
        return await self._db.write(storage.create, self._settings, user, notebook_id, document)

    async def _serve(self, operation: ActiveOperation[Any], sent: str) -> str:
        """Carry out a request that another process has sent to this kernel owner."""
        request = KernelRequest.model_validate_json(sent)
        session = self.session(operation.owner, request.notebook_id)
        is_cell = request.kind == "execute"
        with tracing.under(request.trace):
            reply = await (
                session.run_cell(operation, request) if is_cell else session.perform(request)
            )
        return reply.model_dump_json(exclude_defaults=True)
