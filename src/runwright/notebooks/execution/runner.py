"""Runs cells in this process's sandbox, and stores their outputs as they come."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from runwright.errors import InvalidInput, Unavailable
from runwright.notebooks import storage
from runwright.notebooks.execution import state
from runwright.notebooks.execution.installer import Installer
from runwright.notebooks.execution.jobs import Job
from runwright.notebooks.filenames import DEPENDENCY_FILES, language_of
from runwright.notebooks.model import CellOutput, Language
from runwright.notebooks.outputs import finished_output, interrupted, output_so_far
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import Output
from runwright.sandbox.results import STOPPED_EXIT_CODE, CellResult
from runwright.sandbox.service import Sandbox
from runwright.settings import Settings
from runwright.store.database import Database

# A cell that ends sooner than this is stored once, when it has ended.
PUBLISH_SECONDS = 0.2
SMALL_CHARACTERS = 20_000
TAKEN_OVER = (
    "The process that held this notebook's kernel has ended, so its variables are gone. "
    "Run the earlier cells again, or use notebook_execute."
)


@dataclass(frozen=True, eq=False)
class Run:
    user: str
    job: Job
    target: state.Target
    filename: str
    live: Output
    stop: asyncio.Event = field(default_factory=asyncio.Event)


class Runner:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        process_id: str,
        sandbox: Sandbox,
        installer: Installer,
        broker_for: Callable[[str], Broker],
    ) -> None:
        self._settings = settings
        self._db = db
        self._process_id = process_id
        self._sandbox = sandbox
        self._installer = installer
        self._broker_for = broker_for
        self._runs: dict[Run, asyncio.Task[CellOutput]] = {}
        self._closing = False

    async def execute(self, user: str, job: Job, target: state.Target) -> CellOutput:
        """Cancelling this stops the cell; its output so far is stored all the same."""
        if target.filename is None:
            raise InvalidInput("That cell is text, not code. Only a code cell can be run.")
        run = Run(user, job, target, target.filename, Output(self._settings.kept_output_limit))
        task = self._runs[run] = asyncio.create_task(self._run_and_store(run))
        task.add_done_callback(lambda _: self._runs.pop(run))
        try:
            return await asyncio.shield(task)
        finally:
            run.stop.set()

    def is_running(self, notebook_id: str, cell_id: str) -> bool:
        return bool(self._runs_of(notebook_id, cell_id))

    async def stop(self, notebook_id: str, cell_id: str | None = None) -> None:
        """Stop a cell, or all of a notebook's, and wait until their outputs are stored."""
        await self._stop(self._runs_of(notebook_id, cell_id))

    async def aclose(self) -> None:
        self._closing = True
        await self._stop(list(self._runs))

    def _runs_of(self, notebook_id: str, cell_id: str | None) -> list[Run]:
        jobs = ((run, run.job) for run in self._runs)
        return [
            run
            for run, job in jobs
            if job.notebook_id == notebook_id and cell_id in (None, job.cell_id)
        ]

    async def _stop(self, runs: list[Run]) -> None:
        for run in runs:
            run.stop.set()
        if runs:
            await asyncio.wait([self._runs[run] for run in runs])

    async def _run_and_store(self, run: Run) -> CellOutput:
        running = asyncio.create_task(self._run(run))
        await asyncio.wait([running], timeout=PUBLISH_SECONDS)
        if not running.done():
            with contextlib.suppress(Unavailable):  # The last write reports a failing database.
                await self._publish_until_done(run, running)
        result = await running
        output = finished_output(result, run.target.version)
        in_kernel = run.filename.endswith(".py")
        if in_kernel and run.target.variables_in not in (None, self._process_id):
            output = output.model_copy(update={"notice": TAKEN_OVER})
        if self._closing and result.stopped:
            output = interrupted(output)
        kernel_in = self._process_id if in_kernel else None
        is_blank = not run.target.content.strip()  # Jupyter doesn't count those.
        await self._store(run, output, kernel_in=kernel_in, is_new_run=not is_blank)
        return output

    async def _publish_until_done(self, run: Run, running: asyncio.Task[CellResult]) -> None:
        """Store the output so far, where other processes and a restart can see it."""
        started = time.monotonic() - PUBLISH_SECONDS
        before = await self._db.read(state.read_output, run.job.notebook_id, run.job.cell_id)
        published = None
        while not running.done():
            woke = time.monotonic()
            size = (run.live.stdout.size, run.live.stderr.size, len(run.live.displays))
            if size != published:
                so_far = output_so_far(run.live, run.target.version, (woke - started) * 1000)
                with contextlib.suppress(Unavailable):
                    await self._store(run, so_far, running_in=self._process_id)
                    published = size
            # A large output is stored less often.
            pause = max(PUBLISH_SECONDS, 10 * (time.monotonic() - woke))
            await asyncio.wait([running], timeout=pause)
        if running.exception():
            # It was refused after all, and a refused call changes nothing.
            await self._store(run, None if before and before.state == "running" else before)

    async def _store(
        self,
        run: Run,
        output: CellOutput | None,
        *,
        running_in: str | None = None,
        kernel_in: str | None = None,
        is_new_run: bool = False,
    ) -> None:
        store = partial(
            state.store_output,
            settings=self._settings,
            notebook_id=run.job.notebook_id,
            cell_id=run.job.cell_id,
            output=output,
            running_in=running_in,
            kernel_in=kernel_in,
            is_new_run=is_new_run,
        )
        await (self._db.quick if output and _is_small(output) else self._db).write(store)

    async def _run(self, run: Run) -> CellResult:
        notebook_id, language = run.job.notebook_id, language_of(run.filename)
        if ended := await self._install_first(run, language):
            return ended
        broker = self._broker_for(run.user)
        if language == "python":
            return await self._sandbox.run_python(
                notebook_id,
                run.target.content.removeprefix("\ufeff"),
                broker=replace(broker, install=partial(self._installer.pip, run.user, notebook_id)),
                name=run.filename,
                timeout=run.job.timeout,
                output=run.live,
                stop=run.stop,
            )

        async def sources(filename: str) -> str | None:
            if filename == run.filename:
                return run.target.content
            cell = await self._db.read(storage.find_file, notebook_id, filename)
            return cell.content if cell else None

        extras = await self._db.quick.read(partial(storage.read_extras, notebook_id=notebook_id))
        tsconfig = extras.get("srcbook", {}).get("tsconfig.json")
        return await self._sandbox.run_script(
            notebook_id,
            run.filename,
            sources,
            broker=broker,
            tsconfig=tsconfig if isinstance(tsconfig, dict) else None,
            timeout=run.job.timeout,
            output=run.live,
            stop=run.stop,
        )

    async def _install_first(self, run: Run, language: Language) -> CellResult | None:
        """Install what the notebook lists. Gives a result if that is the end of the run."""
        target, notebook_id = run.target, run.job.notebook_id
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


def _is_small(output: CellOutput) -> bool:
    parts = [output.stdout, output.stderr]
    parts += (part for shown in output.displays for part in shown.data.values())
    return all(isinstance(part, str) for part in parts) and sum(map(len, parts)) < SMALL_CHARACTERS
