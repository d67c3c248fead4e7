"""A notebook's session in this process: the one place where cells are run.

One process at a time owns a notebook's kernel. A session in any other process sends its requests
to the session there.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from runwright.errors import DatabaseDown, InvalidInput, RunwrightError, Unavailable
from runwright.notebooks import storage
from runwright.notebooks.advice import advice
from runwright.notebooks.execution import state
from runwright.notebooks.execution.disk import DiskLimit
from runwright.notebooks.execution.files import KernelFiles
from runwright.notebooks.execution.installer import Installer
from runwright.notebooks.execution.ownership import KernelOwnership
from runwright.notebooks.execution.requests import (
    CELL,
    RUN_ALL_CELL,
    Caller,
    KernelReply,
    KernelRequest,
    OutputListener,
    cell_scopes,
    kernel_scope,
    notebook_scope,
)
from runwright.notebooks.execution.services import Services
from runwright.notebooks.execution.writer import OutputWriter
from runwright.notebooks.model import DEPENDENCY_FILES, CellOutput, Display, Inputs, language_of
from runwright.notebooks.outputs import checked_display, checked_output, interrupted
from runwright.operations.active import ActiveOperation, CutShort
from runwright.operations.service import REQUEST, NotTaken, ReplyLost
from runwright.sandbox.broker import Broker
from runwright.sandbox.notebook.modules import Sources
from runwright.sandbox.output import Output
from runwright.sandbox.results import STOPPED_EXIT_CODE
from runwright.unicode import without_surrogates
from runwright.work import WorkContext

CellOperation = ActiveOperation[CellOutput]

NEVER_STARTED = "Stopped before it started.\n"
STOPPED_IN_INSTALL = "Stopped while packages were being installed.\n"
TAKEN_OVER = (
    "The process that held this notebook's kernel has ended, so its variables are gone. "
    "Run the earlier cells again, or use notebook_execute."
)
MAY_HAVE_RUN = (
    "The database went down after this cell was sent to the process that holds its kernel, so it "
    "may have run. Read cell_output before you run it again."
)


@dataclass(frozen=True)
class Code:
    """What a session runs: a stored cell, or a cell of a saved notebook."""

    filename: str
    source: str
    output: Output
    timeout: float | None
    inputs: Inputs
    read_file: Sources
    """Gives a script the other cells that it imports, by filename."""
    tsconfig: Any = None
    stop: asyncio.Event = field(default_factory=asyncio.Event)


def stopped(why: str = NEVER_STARTED) -> CellOutput:
    return CellOutput(stderr=why, exit_code=STOPPED_EXIT_CODE, stopped=True)


class NotebookSession:
    """Owns one notebook's kernel, the order of its cells, its disk use, files, installs and
    outputs."""

    def __init__(self, services: Services, user: str, notebook_id: str) -> None:
        self.id = notebook_id
        self.user = user
        self.ownership = KernelOwnership(services, user, notebook_id, self._drop_kernel)
        self._services = services
        self._settings = services.settings
        self._db = services.db
        self._operations = services.operations
        self._sandbox = services.sandbox
        self._disk = DiskLimit(services, notebook_id, lambda: bool(self._stops), self._end_code)
        self._files = KernelFiles(services, notebook_id, self._disk)
        self._installer = Installer(services, user, notebook_id, self._disk)
        self._writers: set[OutputWriter] = set()
        """One for each cell that waits or runs here, until its output is stored."""
        self._stops: set[asyncio.Event] = set()
        """One for each piece of code that is running."""
        self._display_ids: dict[str, set[str]] = {}
        """The display ids in each cell's latest output, by cell."""

    # A cell, in the order in which it passes these methods.

    def queue_cells(self, cell_ids: Sequence[str], kind: str = RUN_ALL_CELL) -> list[CellOperation]:
        """Make an operation for each cell. If they last, other processes see them as queued."""
        create = partial(self._operations.create, self.user, kind, subject=self.id, state="queued")
        operations = [create(part=cell_id) for cell_id in cell_ids]
        self._operations.store_if_lasting(*operations)
        return operations

    def start_cell(
        self,
        cell: str | CellOperation,
        timeout: float | None = None,
        caller: Caller | None = None,
        inputs: Inputs | None = None,
    ) -> CellOperation:
        """Start a cell, given its id or its operation from `queue_cells`.

        Cancelling the operation stops the cell. Its output so far is stored all the same.
        """
        self._sandbox.check_timeout(timeout)
        operation = self.queue_cells([cell], CELL)[0] if isinstance(cell, str) else cell
        fields = {"cell_id": operation.part, "timeout": timeout, "inputs": inputs}
        request = self._request("execute", caller, fields)
        run = partial(self.run_cell, operation, request, caller.listener if caller else None)
        self._operations.start(operation, run)
        return operation

    async def run_cell(
        self,
        operation: ActiveOperation[Any],
        request: KernelRequest,
        listener: OutputListener | None = None,
    ) -> CellOutput:
        """Do the work of a cell's operation, here or in the process that owns the kernel."""
        try:
            while True:
                owner, target = await self.ownership.locate(request)
                if owner == self._services.presence.id:
                    return await self._run_and_store(operation, request, target, listener)
                with contextlib.suppress(NotTaken):  # Its owner has ended, and never saw the cell.
                    return await self._run_elsewhere(operation, owner, request)
        except RunwrightError as error:
            with contextlib.suppress(DatabaseDown):
                await self._operations.refresh(operation)
            if not operation.detached:
                raise
            # The caller has been answered already, so the refusal becomes the cell's output.
            output = CellOutput(stderr=f"{error}\n", exit_code=1)
            await self._db.write(state.store_refusal, self._settings, self.user, request, output)
            return output

    async def _run_elsewhere(
        self, operation: ActiveOperation[Any], owner: str, request: KernelRequest
    ) -> CellOutput:
        """Send the cell to the kernel owner. Once taken there, it is never sent again."""
        try:
            reply = await self._operations.send(operation, owner, request.model_dump_json())
            return CellOutput.model_validate_json(reply)
        except ReplyLost:
            return interrupted(CellOutput(), MAY_HAVE_RUN)
        except CutShort as ended:
            if ended.state == "canceled":
                return stopped()
        with contextlib.suppress(DatabaseDown):
            await self.interrupt_abandoned()
            stored = await self._db.read(state.read_output, self.id, request.cell_id)
            if stored and stored.state == "interrupted":
                return stored
        return interrupted(CellOutput())

    async def _run_and_store(
        self,
        operation: ActiveOperation[Any],
        request: KernelRequest,
        target: state.CellTarget,
        listener: OutputListener | None,
    ) -> CellOutput:
        if target.filename is None:
            raise InvalidInput("That cell is text, not code. Only a code cell can be run.")
        rights_notice = self._services.rights.check(request.rights)
        live = Output(self._settings.kept_output_limit, listener)
        inputs = request.inputs or Inputs()
        code = Code(target.filename, target.content, live, request.timeout, inputs, self._read_file)
        writer = self._new_writer(operation, request, target, live)
        scopes = [f"task:{request.task}"] if request.task else []
        scopes += [*cell_scopes(self.id, request.cell_id, code.filename), notebook_scope(self.id)]
        try:
            with WorkContext(*scopes, on_notice=live.stderr.write_line).entered():
                output = await self._run_in_turn(writer, code, target)
        except BaseException:
            await writer.undo()
            raise
        if self._operations.is_closing and output.stopped:
            output = interrupted(output)
        output = output.model_copy(update={"cell_version": target.version})
        output = await writer.finish(output, self._display_updates(request.cell_id, output, live))
        return output if output.success else output.with_notice(rights_notice)

    async def _run_in_turn(
        self, writer: OutputWriter, code: Code, target: state.CellTarget
    ) -> CellOutput:
        """Wait for the cell's turn, install what it needs, and run it.

        Python cells share the kernel and so take turns. Scripts run side by side.
        """
        operation, is_python = writer.operation, code.filename.endswith(".py")
        why_stopped = NEVER_STARTED
        async with contextlib.AsyncExitStack() as stack:
            try:
                if is_python:
                    turn = self._operations.lock(kernel_scope(self.id))
                    await stack.enter_async_context(turn)
                    self.ownership.mark_variables(target)
                else:
                    extras = await self._db.read(storage.read_extras, self.id)
                    code = replace(code, tsconfig=extras.get("srcbook", {}).get("tsconfig.json"))
                writer.begin()
                why_stopped = STOPPED_IN_INSTALL
                if listing := await self._install_listed(code.filename, target):
                    return listing
            except asyncio.CancelledError:
                operation.task.uncancel()
                return stopped(why_stopped)
            finally:
                operation.on_cancel = code.stop.set  # From here on, there is an output to store.
            broker = self._services.broker_for(self.user)
            broker = replace(broker, install=self._installer.pip) if is_python else broker
            output = await self.run_code(code, broker)
        if output.exit_code and not output.stopped and not output.timed_out:
            output = await self._with_advice(code, output)
        was_taken_over = is_python and target.variables_in not in (None, self._services.presence.id)
        has_report = "variables" in (output.notice or "")  # The kernel has said what came back.
        return output.with_notice(TAKEN_OVER) if was_taken_over and not has_report else output

    async def run_code(self, code: Code, broker: Broker) -> CellOutput:
        """Run code in the notebook's jail, within its disk limit. This stores nothing.

        Never cancel this: set `code.stop`.
        """
        started = time.time_ns()
        self._stops.add(code.stop)
        try:
            notice = await self._disk.before_cell()
            mount_notice = self._sandbox.mount_notice(self.id)
            if code.filename.endswith(".py"):
                output = await self._run_python(code, broker)
            else:
                output = await self._run_script(code, broker)
            files, files_notice = await self._files.changed(started)
            has_overrun = await self._disk.after_cell(sum(file.size for file in files))
        finally:
            self._stops.discard(code.stop)
        output = checked_output(output, files).with_notice(notice).with_notice(files_notice)
        output = output.with_notice(mount_notice)
        if not has_overrun:
            return output
        why = f"Ended for using too much disk. {self._disk.explanation}"
        return _with_line(code, output, why).model_copy(update={"exit_code": 1, "stopped": False})

    async def _run_python(self, code: Code, broker: Broker) -> CellOutput:
        async def run(source: str, name: str, output: Output | None) -> CellOutput:
            self._sandbox.check_source(source)
            execution = self._sandbox.execution(broker, code.timeout, output, code.stop)
            async with self._sandbox.kernel(self.id, execution) as kernel:
                return await kernel.run(source, name, execution)

        steps: list[CellOutput] = []
        if changed := self._installer.changed_modules:
            execution = self._sandbox.execution(broker, None, None, code.stop)
            async with self._sandbox.kernel(self.id, execution) as kernel:
                steps.append(await changed.renew(kernel, execution, code.output))
        if code.inputs.assignments and all(step.success for step in steps):
            steps.append(await run(code.inputs.assignments, "cell.py", None))
        if all(step.success for step in steps):
            steps.append(await run(code.source.removeprefix("\ufeff"), code.filename, code.output))
        if not any(step.notice for step in steps[:-1]):
            return steps[-1]
        notice = " ".join(step.notice for step in steps if step.notice)
        lost = [name for step in steps for name in step.lost]
        return steps[-1].model_copy(update={"notice": notice, "lost": lost})

    async def _run_script(self, code: Code, broker: Broker) -> CellOutput:
        known = code.inputs.modules | {code.filename: code.source}

        async def sources(filename: str) -> str | None:
            return known[filename] if filename in known else await code.read_file(filename)

        tsconfig = code.tsconfig if isinstance(code.tsconfig, dict) else None
        execution = self._sandbox.execution(broker, code.timeout, code.output, code.stop)
        async with self._sandbox.scripts(self.id, execution) as scripts:
            return await scripts.run(code.filename, sources, tsconfig, execution)

    # Other requests for the kernel owner: to stop, install, restart, discard, or use a file.

    async def ask(self, kind: str, caller: Caller | None = None, **fields: Any) -> KernelReply:
        return await self.perform(self._request(kind, caller, fields))

    async def perform(self, request: KernelRequest) -> KernelReply:
        """Carry out a request, here or in the process that owns the kernel."""
        if request.kind == "discard":
            await self.discard(None)
            return KernelReply()
        while True:
            owner, target = await self.ownership.locate(request)
            if owner == self._services.presence.id:
                return await self._perform_here(request, target)
            if reply := await self._send(owner, request):
                return reply

    async def discard(self, owner: str | None) -> None:
        """End the kernel and remove the files of a deleted notebook, here and in its `owner`."""
        presence = self._services.presence
        with contextlib.suppress(Unavailable):
            if owner and owner != presence.id and await presence.is_alive(owner):
                await self._send(owner, KernelRequest(kind="discard", notebook_id=self.id))
        await self._drop_kernel()
        await self._installer.wait()
        await self._sandbox.delete(self.id)
        self._disk.forget()
        self._services.sessions_with_state.discard(self)

    async def interrupt_abandoned(self) -> None:
        """Mark as interrupted the cells whose process has died, or failed to store their end."""
        running, asked = await self._db.read(state.work_in_progress, self.user, self.id)
        await self._operations.interrupt_abandoned(asked)
        if lost := await self._services.presence.abandoned(running, self.is_running):
            ended = {cell_id: running[cell_id] for cell_id in lost}
            await self._db.write(state.interrupt, self._settings, self.user, self.id, ended)

    def is_running(self, cell_id: str) -> bool:
        """Whether the cell runs or waits for the kernel in this process."""
        return any(writer.cell_id == cell_id for writer in self._writers)

    def _request(self, kind: str, caller: Caller | None, fields: dict[str, Any]) -> KernelRequest:
        rights = None if caller and caller.on_page else self._services.rights.stored
        return KernelRequest(kind=kind, notebook_id=self.id, rights=rights, **fields)

    async def _send(self, owner: str, request: KernelRequest) -> KernelReply | None:
        """Send a request that is safe to repeat. Gives None if the owner ends meanwhile."""
        operation = self._operations.create(self.user, REQUEST)
        send = partial(self._operations.send, operation, owner, request.model_dump_json())
        self._operations.start(operation, send)
        try:
            return KernelReply.model_validate_json(await operation.result())
        except (NotTaken, CutShort):
            if self._operations.is_closing:
                raise Unavailable(
                    "runwright is shutting down. Try again when it is back."
                ) from None
            return None

    async def _perform_here(self, request: KernelRequest, target: state.CellTarget) -> KernelReply:
        rights = self._services.rights
        self._services.sessions_with_state.add(self)
        if request.file:
            # Code may import a file that is put here, and --workdir is a right of its own.
            if request.file.action not in ("list", "read") or rights.has_other_workdir(
                request.rights
            ):
                rights.check(request.rights)
            return await self._files.perform(request.file)
        if request.kind == "install":
            rights.check(request.rights)
            language = request.language or target.language
            return KernelReply(versions=await self._installer.add(language, request.packages))
        if request.kind == "stop":
            await self._stop_cells(request.cell_id)
        else:
            await self.ownership.restart(request, target, has_files=not self._files.is_empty())
        return KernelReply()

    async def _stop_cells(self, cell_id: str | None = None) -> None:
        """Stop one cell or all, and wait until their outputs are stored."""
        writers = [each for each in self._writers if cell_id in (None, each.cell_id)]
        for writer in writers:
            writer.operation.cancel()
        for writer in writers:
            await asyncio.wait([writer.done, writer.operation.task])

    async def _drop_kernel(self) -> None:
        await self._stop_cells()
        await self._sandbox.shut_down(self.id)
        self._display_ids.clear()
        self._files.forget()
        self._installer.forget()

    async def _end_code(self) -> None:
        """End the running cells or, if none runs, the processes and threads that they left."""
        for stop in self._stops:
            stop.set()
        if self._stops:
            await self._stop_cells()
        else:
            await self._sandbox.shut_down(self.id, drop_variables=False)

    # The parts of a cell's run.

    def _new_writer(
        self,
        operation: ActiveOperation[Any],
        request: KernelRequest,
        target: state.CellTarget,
        live: Output,
    ) -> OutputWriter:
        writer = OutputWriter(self._services, operation, request, target, live)
        self._services.sessions_with_state.add(self)
        self._writers.add(writer)
        writer.done.add_done_callback(lambda _: self._writers.discard(writer))
        return writer

    async def _install_listed(self, filename: str, target: state.CellTarget) -> CellOutput | None:
        """Install what the notebook lists. For the cell that is the list, gives its output."""
        language, is_list = language_of(filename), filename in DEPENDENCY_FILES
        is_python = language == "python"
        revision = target.requirements_revision if is_python else target.package_json_revision
        if not is_list and self._installer.is_current(language, revision):
            return None
        started = time.monotonic()
        versions = await self._installer.catch_up(language, revision)
        listing, took = "".join(f"{each}\n" for each in versions), time.monotonic() - started
        return CellOutput(stdout=listing, duration_ms=took * 1000) if is_list else None

    async def _read_file(self, filename: str) -> str | None:
        cell = await self._db.read(storage.find_file, self.id, filename)
        return cell.content if cell else None

    async def _with_advice(self, code: Code, output: CellOutput) -> CellOutput:
        try:
            extras = await self._db.read(storage.read_extras, self.id)
        except DatabaseDown:
            return output
        folder = Path(extras["folder"]) if "folder" in extras else None
        text = await asyncio.to_thread(advice, self._settings, folder, code.source, output)
        return output if text is None else _with_line(code, output, text)

    def _display_updates(
        self, cell_id: str, output: CellOutput, live: Output
    ) -> dict[str, list[Display]]:
        """Give the new content that a cell has for the displays of other cells, by cell."""
        self._display_ids.pop(cell_id, None)
        updates: dict[str, list[Display]] = {}
        for update in map(checked_display, live.updates.values()):
            for other, ids in self._display_ids.items():
                if update.display_id in ids:
                    updates.setdefault(other, []).append(update)
        if own := {shown.display_id for shown in output.displays if shown.display_id}:
            self._display_ids[cell_id] = own
        return updates


def _with_line(code: Code, output: CellOutput, line: str) -> CellOutput:
    """Add a line to stderr, also for whoever listens."""
    line = without_surrogates(line)
    code.output.stderr.write_line(line)
    return output.model_copy(update={"stderr": f"{output.stderr.rstrip()}\n{line}\n".lstrip("\n")})
