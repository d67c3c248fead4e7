"""`runwright run`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.approval_prompt import prompting
from runwright.cli.output import JsonFlag, print_json
from runwright.cli.running import with_app
from runwright.notebooks.model import Cell, CellOutput
from runwright.notebooks.parameters import parse_parameter

MAX_HELD_BYTES = 1 << 26
DROPPED = b"\nThe rest of what was printed during the question is left out.\n"

command = typer.Typer(add_completion=False)


class CellProgress:
    """Shows a progress bar on a terminal, and otherwise prints a line for each cell."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        self._is_terminal = sys.stderr.isatty()
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("")

    def show(self, cell: Cell, done: int, total: int) -> None:
        if self._is_terminal:
            self._bar.update(self._task, description=cell.filename, completed=done, total=total)
            self._bar.start()
        else:
            print(f"[{done + 1}/{total}] {cell.filename}", file=sys.stderr, flush=True)

    def hide(self) -> None:
        self._bar.live.stop()


class OutputPrinter:
    """Copies a cell's stdout and stderr to ours as they arrive, byte for byte."""

    def __init__(self, progress: CellProgress) -> None:
        self._progress = progress
        self._streamed: set[str] = set()
        self._error: OSError | None = None
        self._held: list[tuple[str, bytes]] | None = None
        self._room = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hold output back during an approval prompt, so that code can't write over it."""
        self._progress.hide()
        self._held, self._room = [], MAX_HELD_BYTES
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        held, self._held = self._held, None
        for name, data in held or ():
            self.write(name, data)

    def write(self, name: str, data: bytes) -> None:
        self._progress.hide()
        self._streamed.add(name)
        if self._held is not None:
            if self._room > 0:
                self._room -= len(data)
                self._held.append((name, data) if self._room > 0 else ("stderr", DROPPED))
            return
        stream = sys.stdout if name == "stdout" else sys.stderr
        try:
            stream.buffer.write(data)
            stream.buffer.flush()
        except OSError as error:  # Such as a closed pipe. Raised here, it would reach nobody.
            self._error = error

    def finish(self, result: CellOutput) -> None:
        """Print the parts of a cell's result that were not streamed through `write`."""
        self._release()
        for name, text in (("stdout", result.stdout), ("stderr", result.stderr)):
            if text and name not in self._streamed:
                self.write(name, text.encode())
        self._streamed.clear()
        if self._error:
            raise self._error
        if result.stderr[-1:] not in ("", "\n"):
            print(file=sys.stderr)
        lost = f"These variables are lost: {', '.join(result.lost)}" if result.lost else None
        for note in filter(None, (*(shown.text for shown in result.displays), result.notice, lost)):
            print(note.removesuffix("\n"), file=sys.stderr, flush=True)


@command.command()
@with_app
async def run(
    app: App,
    file: Annotated[Path, typer.Argument(help="A .src.md, an .ipynb or a Srcbook's folder.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save it here, as .src.md, .ipynb or .html."),
    ] = None,
    allow_errors: Annotated[
        bool, typer.Option("--allow-errors", help="Go on after a cell fails, and exit with 0.")
    ] = False,
    param: Annotated[
        list[str] | None,
        typer.Option("--param", "-p", metavar="NAME=VALUE", help="Set an input. Repeatable."),
    ] = None,
    background: Annotated[
        list[str] | None,
        typer.Option(metavar="FILENAME", help="Leave this server cell running. Repeatable."),
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Run a notebook from top to bottom. Cells' stdout goes to stdout, all else to stderr."""
    from runwright.notebooks.formats import files
    from runwright.notebooks.service import Caller
    from runwright.server.toolsets.notebooks.shapes import NotebookExecution

    parameters = dict(map(parse_parameter, param or []))
    if output:
        files.check_target(app.settings, files.full_path(output))
    notebooks, user = app.notebooks, app.settings.user
    progress = CellProgress()
    printer = OutputPrinter(progress)
    ran: list[tuple[Cell, CellOutput]] = []
    failed = []
    notebook = await notebooks.open_path(user, file, parameters=parameters, keep_outputs=False)
    stack = contextlib.AsyncExitStack()
    try:
        await stack.enter_async_context(prompting(app, printer.paused, says_notices=False))
        async for cell, result in notebooks.execute_all(
            user,
            notebook.id,
            allow_errors=allow_errors,
            background=background or (),
            on_start=progress.show,
            caller=Caller(listener=None if as_json else printer.write),
        ):
            progress.hide()
            if as_json:
                ran.append((cell, result))
            else:
                printer.finish(result)
            if cell.failed(result):
                failed.append(cell.filename)
                print(_failure(str(cell.filename), result), file=sys.stderr)
            elif result.exited and result.success:
                print(f"{cell.filename} ended the run with sys.exit.", file=sys.stderr)
    finally:
        await stack.aclose()
        progress.hide()
        try:
            if output:
                await notebooks.export_path(user, notebook.id, output)
        finally:
            await notebooks.delete(user, notebook.id)
    if as_json:
        print_json(NotebookExecution.of(ran, None))
    return 1 if failed and not allow_errors else 0


def _failure(filename: str, result: CellOutput) -> str:
    failure = f"{filename} failed with exit code {result.exit_code}."
    if result.timed_out:
        failure += " For more time, use --cell-timeout SECONDS."
        if not filename.endswith(".py"):
            failure += f" If it is a server, use --background {filename}."
    return failure
