"""Notebooks in the Python API."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import anyio

from runwright.api.approvals import log_pending_approvals
from runwright.api.base import UserApi
from runwright.app import App
from runwright.errors import InvalidInput
from runwright.notebooks.execution.requests import notebook_scope
from runwright.notebooks.model import (
    Cell,
    CellOutput,
    FileListing,
    Format,
    HistoryEntry,
    Language,
    NewCell,
    NotebookPage,
)
from runwright.notebooks.transfer import PIECE_BYTES
from runwright.unicode import to_utf8


class NotebookHandle(UserApi):
    """One stored notebook. `id` is the `sessionId` of the MCP tools."""

    def __init__(self, app: App, user: str, notebook_id: str) -> None:
        super().__init__(app, user)
        self.id = notebook_id
        self._notebooks = app.notebooks
        self._ids = (user, notebook_id)

    async def cells(self) -> list[Cell]:
        """The cells in order, each with its latest `output`, clipped."""
        return (await self._notebooks.changes(*self._ids)).cells

    async def add_code(
        self, content: str, filename: str | None = None, index: int | None = None
    ) -> Cell:
        """Add a code cell. The filename's extension sets its language."""
        cell = NewCell(type="code", content=content, filename=filename)
        return await self._notebooks.add_cell(*self._ids, cell, index)

    async def add_markdown(self, content: str, index: int | None = None) -> Cell:
        """Add a Markdown cell."""
        cell = NewCell(type="markdown", content=content)
        return await self._notebooks.add_cell(*self._ids, cell, index)

    async def update_cell(self, cell_id: str, content: str, version: int | None = None) -> Cell:
        """Replace a cell's content. Raises `Conflict` if it has changed since `version`."""
        return await self._notebooks.update_cell(*self._ids, cell_id, content, version)

    async def rename_cell(self, cell_id: str, filename: str) -> Cell:
        """Give a code cell another filename."""
        cell = await self._notebooks.cell(*self._ids, cell_id)
        edit = (*self._ids, cell_id, cell.content, cell.version)
        return await self._notebooks.update_cell(*edit, filename=filename)

    async def history(
        self, cell_id: str | None = None, before: int | None = None
    ) -> list[HistoryEntry]:
        """List the 20 latest replaced or deleted cells. For more, set `before` to the last id."""
        return await self._notebooks.history(*self._ids, cell_id, before)

    async def restore(self, entry_id: int) -> Cell:
        """Bring back an entry of `history`."""
        return await self._notebooks.restore(*self._ids, entry_id)

    async def rename(self, title: str) -> None:
        """Give the notebook another title."""
        await self._notebooks.rename(*self._ids, title)

    async def move_cell(self, cell_id: str, index: int) -> None:
        """Move a cell to `index`, counted from 0."""
        await self._notebooks.move_cell(*self._ids, cell_id, index)

    async def delete_cell(self, cell_id: str) -> None:
        """Delete a cell."""
        await self._notebooks.delete_cell(*self._ids, cell_id)

    async def run(
        self, code: str, filename: str | None = None, timeout: float | None = None
    ) -> CellOutput:
        """Add a code cell and run it."""
        return await self.execute((await self.add_code(code, filename)).id, timeout)

    async def execute(self, cell_id: str, timeout: float | None = None) -> CellOutput:
        """Run a cell. Code that fails is a result whose `success` is false, not an exception."""
        with self._log_pending_approvals():
            return await self._notebooks.execute(*self._ids, cell_id, timeout)

    async def execute_all(
        self,
        restart: bool = False,
        allow_errors: bool = False,
        timeout: float | None = None,
        background: Sequence[str] = (),
        parameters: Mapping[str, Any] | None = None,
    ) -> list[Cell]:
        """Run the code cells in order. Gives those that ran, each with its whole `output`.

        Script cells whose filenames are in `background` go on until the others have run.
        `parameters` set inputs for this run alone.
        """
        running = self._notebooks.execute_all(
            *self._ids,
            restart=restart,
            allow_errors=allow_errors,
            timeout=timeout,
            background=background,
            parameters=parameters,
        )
        with self._log_pending_approvals():
            return [cell.model_copy(update={"output": output}) async for cell, output in running]

    async def output(self, cell_id: str, wait: float = 0) -> CellOutput | None:
        """All that is kept of a cell's latest run. Waits up to `wait` seconds for it to end."""
        return await self._notebooks.output(*self._ids, cell_id, wait)

    async def stop(self, cell_id: str) -> None:
        """Stop a running cell."""
        await self._notebooks.stop(*self._ids, cell_id)

    async def restart(self) -> None:
        """Drop the variables. Files and packages stay."""
        await self._notebooks.restart(*self._ids)

    async def install(self, packages: Sequence[str], language: Language | None = None) -> list[str]:
        """Install from PyPI or npm, for this notebook alone. Gives the installed versions."""
        return await self._notebooks.install(*self._ids, packages, language)

    async def files(self, folder: str = "") -> FileListing:
        """The files in the folder where its cells run, or in one below that."""
        return await self._notebooks.files(*self._ids).list(folder)

    async def put_file(self, path: str, content: bytes | str | Path) -> int:
        """Write bytes, text or a copy of a `Path` to the notebook's folder. Return its size."""
        files = self._notebooks.files(*self._ids)
        if not isinstance(content, Path):
            return await files.write(
                path, to_utf8(content) if isinstance(content, str) else content
            )

        async def pieces(source: Path) -> AsyncIterator[bytes]:
            try:
                async with await anyio.open_file(source.expanduser(), "rb") as file:
                    while piece := await file.read(PIECE_BYTES):
                        yield piece
            except OSError as error:
                raise InvalidInput(f"Can't read {source}: {error.strerror}.") from None

        return await files.write(path, pieces(content))

    async def get_file(self, path: str) -> bytes:
        """Read a whole file from the notebook's folder."""
        files = self._notebooks.files(*self._ids)
        return b"".join([piece async for piece in files.stream(path, await files.read(path))])

    async def delete_file(self, path: str) -> None:
        """Delete a file from the notebook's folder."""
        await self._notebooks.files(*self._ids).delete(path)

    async def export(self, format: Format = "srcmd") -> str:
        """The text of a `.src.md`, `.ipynb` or `.html` file."""
        return await self._notebooks.export(*self._ids, format)

    async def save(self, path: str | Path) -> None:
        """Export to a file, in the format of its extension. It overwrites only a notebook."""
        await self._notebooks.export_path(*self._ids, path)

    async def delete(self) -> None:
        """Delete the notebook, with its outputs, files and packages."""
        await self._notebooks.delete(*self._ids)

    def _log_pending_approvals(self) -> AbstractContextManager[None]:
        return log_pending_approvals(self._app, self._user, [notebook_scope(self.id)])


class NotebooksApi(UserApi):
    """Notebooks whose cells run in the sandbox."""

    async def create(self, title: str, language: Language = "python") -> NotebookHandle:
        """Create an empty notebook."""
        notebook = await self._app.notebooks.create(self._user, title, language)
        return NotebookHandle(self._app, self._user, notebook.id)

    async def open(
        self, path: str | Path, parameters: Mapping[str, Any] | None = None
    ) -> NotebookHandle:
        """Store a copy of a `.src.md`, an `.ipynb` or a Srcbook's folder, with inputs set."""
        notebook = await self._app.notebooks.open_path(self._user, path, parameters=parameters)
        return NotebookHandle(self._app, self._user, notebook.id)

    async def get(self, notebook_id: str) -> NotebookHandle:
        """A stored notebook, by its id."""
        notebook = await self._app.notebooks.get(self._user, notebook_id)
        return NotebookHandle(self._app, self._user, notebook.id)

    async def search(self, query: str = "", limit: int = 50, offset: int = 0) -> NotebookPage:
        """The notebooks whose title has every word of `query`, last changed first."""
        return await self._app.notebooks.search(self._user, query, limit, offset)
