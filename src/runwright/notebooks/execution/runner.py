"""Runs cells in this process's sandbox, and stores their outputs as they come."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from runwright.errors import DatabaseDown, InvalidInput
from runwright.notebooks import storage
from runwright.notebooks.advice import advice
from runwright.notebooks.execution import state
from runwright.notebooks.execution.disk import DiskLimit
from runwright.notebooks.execution.files import KernelFiles
from runwright.notebooks.execution.installer import Installer
from runwright.notebooks.execution.requests import KernelRequest, cell_scopes, notebook_scope
from runwright.notebooks.filenames import DEPENDENCY_FILES, language_of
from runwright.notebooks.model import CellOutput, Display, Inputs, Language
from runwright.notebooks.outputs import checked_display, finished_output, interrupted, output_so_far
from runwright.sandbox import results
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import Output
from runwright.sandbox.results import STOPPED_EXIT_CODE, CellResult
from runwright.sandbox.service import Sandbox
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.unicode import without_surrogates
from runwright.work import Work

# A cell that ends sooner than this is stored once, when it has ended.
PUBLISH_SECONDS = 0.2
# For how long a result waits for the database. Later, its caller might give up and run it again.
STORE_SECONDS = 10
NOT_STORED = "The cell ran, but its output wasn't stored: {}."
TAKEN_OVER = (
    "The process that held this notebook's kernel has ended, so its variables are gone. "
    "Run the earlier cells again, or use notebook_execute."
)

OutputListener = Callable[[str, bytes], None]
"""Is given each piece of "stdout" and "stderr" as it comes."""


@dataclass(frozen=True, eq=False)
class CellRun:
    user: str
    request: KernelRequest
    target: state.Target
    filename: str
    live: Output
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    updates: dict[str, list[Display]] = field(default_factory=dict)
    """What it gave the displays of earlier cells, by cell."""


class Runner:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        process_id: str,
        sandbox: Sandbox,
        installer: Installer,
        files: KernelFiles,
        disk: DiskLimit,
        broker_for: Callable[[str], Broker],
    ) -> None:
        self._settings = settings
        self._db = db
        self._process_id = process_id
        self._sandbox = sandbox
        self._installer = installer
        self._files = files
        self._disk = disk
        self._broker_for = broker_for
        self._runs: dict[CellRun, asyncio.Task[str | None]] = {}
        self._display_ids: dict[str, dict[str, set[str]]] = {}
        """Those in each cell's latest output, by notebook and cell."""
        self._closing = False

    async def execute(
        self,
        user: str,
        request: KernelRequest,
        target: state.Target,
        listener: OutputListener | None,
    ) -> CellOutput:
        """Cancelling this stops the cell; its output so far is stored all the same."""
        if target.filename is None:
            raise InvalidInput("That cell is text, not code. Only a code cell can be run.")
        run = CellRun(
            user,
            request,
            target,
            target.filename,
            Output(self._settings.kept_output_limit, listener),
        )
        scopes = cell_scopes(request.notebook_id, request.cell_id, target.filename)
        scopes.append(notebook_scope(request.notebook_id))
        with Work(*([f"task:{request.task}"] if request.task else []), *scopes).entered():
            running = asyncio.create_task(self._output_of(run))
        storing = self._runs[run] = asyncio.create_task(self._store(run, running))
        storing.add_done_callback(lambda _: self._runs.pop(run))
        try:
            await asyncio.wait([running])
        finally:
            run.stop.set()
        await asyncio.wait([storing], timeout=STORE_SECONDS)
        problem = storing.result() if storing.done() else "the database doesn't answer"
        return running.result().with_notice(problem and NOT_STORED.format(problem))

    def is_running(self, notebook_id: str, cell_id: str | None) -> bool:
        return bool(self._runs_of(notebook_id, cell_id))

    async def stop(self, notebook_id: str, cell_id: str | None = None) -> None:
        """Stop a cell, or all of a notebook's, and wait until their outputs are stored."""
        await self._stop(self._runs_of(notebook_id, cell_id))

    def forget(self, notebook_id: str) -> None:
        self._display_ids.pop(notebook_id, None)

    async def aclose(self) -> None:
        self._closing = True
        with contextlib.suppress(TimeoutError):
            # Not `wait_for`, which starts a task: a run could end between the list and its use.
            async with asyncio.timeout(STORE_SECONDS):
                await self._stop(list(self._runs))
        for storing in self._runs.values():
            storing.cancel()

    def _runs_of(self, notebook_id: str, cell_id: str | None) -> list[CellRun]:
        requests = ((run, run.request) for run in self._runs)
        return [
            run
            for run, request in requests
            if request.notebook_id == notebook_id and cell_id in (None, request.cell_id)
        ]

    def _waits_for_kernel(self, run: CellRun) -> bool:
        runs = self._runs_of(run.request.notebook_id, None)
        in_kernel = [each for each in runs if each.filename.endswith(".py")]
        return run in in_kernel[1:]

    async def _stop(self, runs: list[CellRun]) -> None:
        for run in runs:
            run.stop.set()
        if runs:
            await asyncio.wait([self._runs[run] for run in runs])

    async def _output_of(self, run: CellRun) -> CellOutput:
        notebook_id, started = run.request.notebook_id, time.time_ns()
        notice = await self._disk.before_cell(notebook_id)
        result = await self._run(run)
        files = await self._files.changed(notebook_id, started)
        if await self._disk.after_cell(notebook_id, sum(file.size for file in files)):
            result = _with_line(
                run, result, f"Ended for using too much disk. {self._disk.explanation}"
            )
            result = replace(result, exit_code=1, stopped=False)
        elif result.exit_code and not result.stopped and not result.timed_out:
            result = await self._with_advice(run, result)
        output = finished_output(result, run.target.version, files).with_notice(notice)
        self._track_displays(run, output, result.updates)
        if run.filename.endswith(".py") and run.target.variables_in not in (None, self._process_id):
            output = output.with_notice(None if output.notice else TAKEN_OVER)
        return interrupted(output) if self._closing and result.stopped else output

    async def _with_advice(self, run: CellRun, result: CellResult) -> CellResult:
        try:
            extras = await self._db.read(storage.read_extras, run.request.notebook_id)
        except DatabaseDown:
            return result
        folder = Path(extras["folder"]) if "folder" in extras else None
        text = await asyncio.to_thread(advice, self._settings, folder, run.target.content, result)
        return result if text is None else _with_line(run, result, text)

    def _track_displays(
        self, run: CellRun, output: CellOutput, updates: list[results.Display]
    ) -> None:
        ids_by_cell = self._display_ids.pop(run.request.notebook_id, {})
        ids_by_cell.pop(run.request.cell_id, None)
        for update in map(checked_display, updates):
            for cell_id, ids in ids_by_cell.items():
                if update.display_id in ids:
                    run.updates.setdefault(cell_id, []).append(update)
        if own := {shown.display_id for shown in output.displays if shown.display_id}:
            ids_by_cell[run.request.cell_id] = own
        if ids_by_cell:
            self._display_ids[run.request.notebook_id] = ids_by_cell

    async def _store(self, run: CellRun, running: asyncio.Task[CellOutput]) -> str | None:
        """Store the output as it comes, and at the end. Gives the cause if the last write fails."""
        store = partial(state.store_output, settings=self._settings, process=self._process_id)
        store = partial(store, request=run.request)
        started, published, before = time.monotonic(), None, None
        pause = PUBLISH_SECONDS
        while not (await asyncio.wait([running], timeout=pause))[0]:
            woke, revision = time.monotonic(), run.live.revision
            if self._waits_for_kernel(run):
                started = woke
                continue
            if revision == published:
                continue
            so_far = output_so_far(run.live, run.target.version, (woke - started) * 1000)
            with contextlib.suppress(DatabaseDown):
                if published is None:
                    ids = (run.request.notebook_id, run.request.cell_id)
                    before = await self._db.read(state.read_output, *ids)
                if not await self._db.write(store, output=so_far):
                    run.stop.set()
                published = revision
            # A large output is stored less often.
            pause = max(PUBLISH_SECONDS, 10 * (time.monotonic() - woke))
        write = self._db.retrying(self._db.write)
        try:
            if running.exception():
                if published is not None:  # It was refused after all, which changes nothing.
                    await write(
                        store,
                        output=None if before and before.state == "running" else before,
                        was_slow=True,
                    )
                return None
            is_stored = await write(
                store,
                output=running.result(),
                in_kernel=run.filename.endswith(".py"),
                counts=bool(run.target.content.strip()),  # Jupyter doesn't count a blank cell.
                was_slow=published is not None,
                updates=run.updates,
            )
        except DatabaseDown as error:
            return str(error).partition(". Check")[0]
        return None if is_stored else "the notebook was deleted, or another process took it over"

    async def _run(self, run: CellRun) -> CellResult:
        notebook_id, language = run.request.notebook_id, language_of(run.filename)
        if ended := await self._install_first(run, language):
            return ended
        broker = self._broker_for(run.user)
        inputs = run.request.inputs or Inputs()
        if language == "python":
            run_python = partial(
                self._sandbox.run_python,
                notebook_id,
                broker=replace(broker, install=partial(self._installer.pip, run.user, notebook_id)),
                timeout=run.request.timeout,
                stop=run.stop,
            )
            before = await run_python(inputs.assignments) if inputs.assignments else None
            if before and before.exit_code:
                return before
            source = run.target.content.removeprefix("\ufeff")
            result = await run_python(source, name=run.filename, output=run.live)
            if before and before.notice:
                return replace(result, notice=before.notice, lost=before.lost + result.lost)
            return result

        async def sources(filename: str) -> str | None:
            if filename == run.filename:
                return run.target.content
            if filename in inputs.modules:
                return inputs.modules[filename]
            cell = await self._db.read(storage.find_file, notebook_id, filename)
            return cell.content if cell else None

        extras = await self._db.read(storage.read_extras, notebook_id)
        tsconfig = extras.get("srcbook", {}).get("tsconfig.json")
        return await self._sandbox.run_script(
            notebook_id,
            run.filename,
            sources,
            broker=broker,
            tsconfig=tsconfig if isinstance(tsconfig, dict) else None,
            timeout=run.request.timeout,
            output=run.live,
            stop=run.stop,
        )

    async def _install_first(self, run: CellRun, language: Language) -> CellResult | None:
        """Install what the notebook lists. Gives a result if that is the end of the run."""
        target, notebook_id = run.target, run.request.notebook_id
        is_list = run.filename in DEPENDENCY_FILES
        is_python = language == "python"
        revision = target.requirements_revision if is_python else target.package_json_revision
        if not is_list and self._installer.is_current(notebook_id, language, revision):
            return None
        started = time.monotonic()
        installing = asyncio.create_task(self._installer.catch_up(notebook_id, language, revision))
        stopped = asyncio.create_task(run.stop.wait())
        stopped.add_done_callback(lambda _: installing.cancel())
        await asyncio.wait([installing])
        stopped.cancel()
        took = (time.monotonic() - started) * 1000
        if installing.cancelled():
            why = "Stopped while packages were being installed.\n"
            return CellResult("", why, STOPPED_EXIT_CODE, took, stopped=True)
        listing = "".join(f"{version}\n" for version in installing.result())
        return CellResult(listing, "", 0, took) if is_list else None


def _with_line(run: CellRun, result: CellResult, line: str) -> CellResult:
    """Adds it to stderr, also for whoever listens."""
    run.live.stderr.write_line(without_surrogates(line))
    return replace(result, stderr=f"{result.stderr.rstrip()}\n{line}\n".lstrip("\n"))
