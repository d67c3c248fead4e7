"""Finds the process that holds a notebook, or becomes it, and has a request done there."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

from runwright.errors import DatabaseDown, InvalidInput, Unavailable
from runwright.notebooks.execution import state
from runwright.notebooks.execution.disk import DiskLimit
from runwright.notebooks.execution.files import KernelFiles
from runwright.notebooks.execution.installer import Installer
from runwright.notebooks.execution.queue import Queue
from runwright.notebooks.execution.relay import HolderEnded, Relay, ReplyLost
from runwright.notebooks.execution.requests import KernelReply, KernelRequest
from runwright.notebooks.execution.runner import OutputListener, Runner
from runwright.notebooks.model import CellOutput, KernelStatus
from runwright.notebooks.outputs import interrupted
from runwright.rights import Rights
from runwright.sandbox.broker import Broker
from runwright.sandbox.service import Sandbox
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.store.files import write_atomically
from runwright.store.presence import Presence

DRAIN_SECONDS = 1
MAY_HAVE_RUN = (
    "The database went down after this cell was sent to the process that holds its kernel, so it "
    "may have run. Read cell_output before you run it again."
)


class Router:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        presence: Presence,
        sandbox: Sandbox,
        broker_for: Callable[[str], Broker],
    ) -> None:
        self.profile = Rights.of(settings)
        self.queue = Queue(db, presence)
        self._settings = settings
        self._db = db
        self._presence = presence
        self._sandbox = sandbox
        self._disk = DiskLimit(settings, sandbox, self._is_busy, self._end_code)
        self._installer = Installer(settings, db, sandbox, self._disk)
        self._files = KernelFiles(settings, sandbox, self._disk)
        self._runner = Runner(
            settings, db, presence.id, sandbox, self._installer, self._files, self._disk, broker_for
        )
        self._relay = Relay(settings, db, presence, self.submit)
        self._held: set[str] = set()
        self._arrivals: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def submit(
        self, user: str, request: KernelRequest, listener: OutputListener | None = None
    ) -> KernelReply:
        """`listener` hears a cell only if it runs in this process."""
        if request.kind == "discard":
            await self._discard_here(request.notebook_id)
            return KernelReply()
        while True:
            # Reads finish in any order; with the lock, requests start in the order they came.
            async with self._arrivals.setdefault(request.notebook_id, asyncio.Lock()):
                target = await self._db.read(state.read_target, user, request)
                holder = await self._live_holder(user, request, target)
            if holder == self._presence.id:
                return await self._perform_here(user, request, target, listener)
            if holder is None:
                continue
            try:
                return await self._relay.ask(holder, user, request)
            except HolderEnded as ended:
                # A cell may have had effects, so it is never started a second time.
                if ended.had_started and request.kind == "execute":
                    return KernelReply(output=await self._interrupted_output(user, request))
            except ReplyLost:
                if request.kind != "execute":
                    raise
                return KernelReply(output=interrupted(CellOutput(), MAY_HAVE_RUN))

    async def discard(self, user: str, notebook_id: str, holder: str | None) -> None:
        """End the kernel and remove the files of a notebook that was deleted."""
        with contextlib.suppress(HolderEnded, Unavailable):
            is_elsewhere = holder and holder != self._presence.id
            if holder and is_elsewhere and not await self._presence.dead_among([holder]):
                await self._relay.ask(
                    holder, user, KernelRequest(kind="discard", notebook_id=notebook_id)
                )
        await self._discard_here(notebook_id)

    async def is_running(self, user: str, notebook_id: str, cell_id: str) -> bool:
        here = self._runner.is_running(notebook_id, cell_id)
        return here or cell_id in await self._db.read(state.running_cells, user, notebook_id)

    async def status(self, user: str, notebook_id: str) -> KernelStatus:
        holder, parts, restarted_at = await self._db.read(state.read_holder, user, notebook_id)
        work = await self._db.read(state.work_in_progress, user, notebook_id)
        is_held = holder and not await self._presence.dead_among([holder])
        differences = None
        if is_held and parts is not None:
            theirs = Rights.from_json(parts)
            differences = [theirs.describe(name) for name in theirs.differs_from(self.profile)]
        return KernelStatus(
            is_busy=any(work),
            place="nowhere"
            if not is_held
            else "here"
            if holder == self._presence.id
            else "elsewhere",
            differences=differences,
            restarted_at=restarted_at,
        )

    async def mark_interrupted(self, user: str, notebook_id: str) -> None:
        """Mark as interrupted the cells whose process died, or failed to store their end."""
        open_before = set(self.queue.open_batches)
        running, batches = await self._db.read(state.work_in_progress, user, notebook_id)
        dead = await self._presence.dead_among([*running.values(), *batches.values()])
        open_here = open_before | self.queue.open_batches
        if abandoned := [
            batch
            for batch, process in batches.items()
            if process in dead or (process == self._presence.id and batch not in open_here)
        ]:
            await self._db.write(state.abandon, self._settings, user, notebook_id, abandoned, dead)
        ended = {
            cell_id: process
            for cell_id, process in running.items()
            if process in dead
            or (process == self._presence.id and not self._runner.is_running(notebook_id, cell_id))
        }
        if ended:
            await self._db.write(state.interrupt, self._settings, user, notebook_id, ended)

    async def aclose(self) -> None:
        await self._relay.stop_listening()
        await self._disk.aclose()
        await self._runner.aclose()
        await self._relay.drain(DRAIN_SECONDS)

    async def _live_holder(
        self, user: str, request: KernelRequest, target: state.Target
    ) -> str | None:
        """Where the request is to be done, or None if the holder has just changed."""
        me, holder = self._presence.id, target.holder
        if holder == me or (holder and not await self._presence.dead_among([holder])):
            return holder
        if holder:
            await self.mark_interrupted(user, request.notebook_id)
        # Where the database may serve several homes, the kernel must start where an upload went.
        is_upload = request.file and request.file.upload and self._settings.database_url
        if request.kind in ("stop", "restart", "file") and not is_upload:
            return me  # Nothing runs, so there is nothing to hold.
        await self._presence.announce()
        self._relay.listen()
        if not await self._db.write(state.claim, request.notebook_id, holder, me, self.profile):
            return None
        # The notebook may have moved on without this process, which was taken for dead, or
        # without the variables that are saved in this home.
        marker = self._variables_marker(request.notebook_id)
        is_stale = marker.exists() and marker.read_text() != target.variables_in
        if is_stale or request.notebook_id in self._held:
            await self._shut_down(request.notebook_id)
        self._held.add(request.notebook_id)
        return me

    def _variables_marker(self, notebook_id: str) -> Path:
        """Names the last process that ran the notebook's kernel from this home."""
        return self._sandbox.workspace(notebook_id).root / ".variables-of"

    async def _perform_here(
        self,
        user: str,
        request: KernelRequest,
        target: state.Target,
        listener: OutputListener | None,
    ) -> KernelReply:
        if request.kind == "execute":
            notice = self._check_rights(request.profile)
            if target.variables_in != self._presence.id and str(target.filename).endswith(".py"):
                with contextlib.suppress(OSError):  # A cell may be the way to free a full disk.
                    marker = self._variables_marker(request.notebook_id)
                    write_atomically(marker, self._presence.id.encode())
            output = await self._runner.execute(user, request, target, listener)
            return KernelReply(output=output if output.success else output.with_notice(notice))
        if request.file:
            # Code may import a file that is put here, and --workdir is a right of its own.
            is_read = request.file.action in ("list", "read")
            if not is_read or "workdir" in self.profile.exceeds(request.profile or self.profile):
                self._check_rights(request.profile)
            return await self._files.perform(request.notebook_id, request.file)
        if request.kind == "install":
            self._check_rights(request.profile)
            language = request.language or target.language
            versions = await self._installer.add(
                user, request.notebook_id, language, request.packages
            )
            return KernelReply(versions=versions)
        if request.kind == "stop":
            await self._runner.stop(request.notebook_id, request.cell_id)
        else:
            async with self._arrivals.setdefault(request.notebook_id, asyncio.Lock()):
                await self._shut_down(request.notebook_id)
                # The page must not take a kernel from an agent, whose rights may differ.
                # And with equal rights, a move could only leave the files behind.
                has_files = not self._files.is_empty(request.notebook_id)
                stays = request.profile is None or (request.profile == self.profile and has_files)
                stays = stays and target.holder == self._presence.id
                await self._db.write(state.reset, request.notebook_id, target.holder, stays=stays)
                if stays:
                    self._held.add(request.notebook_id)
        return KernelReply()

    def _check_rights(self, allowed: Rights | None) -> str | None:
        """Refuses code that would gain rights here. Gives a notice if it has fewer."""
        if allowed is None or not (different := self.profile.differs_from(allowed)):
            return None
        more = self.profile.exceeds(allowed)
        here = ", ".join(map(self.profile.describe, more or different))
        cause = f"This notebook's kernel is in another runwright process, which has {here}."
        fix = (
            "Restart the notebook to move the kernel to your server, which drops its variables, "
            "or give both processes the same settings (settings.toml in the home)."
        )
        if more:
            raise InvalidInput(f"{cause} Code would have more rights there than on yours. {fix}")
        return f"{cause} If the cell needs more: {fix}"

    def _is_busy(self, notebook_id: str) -> bool:
        return self._runner.is_running(notebook_id, None)

    async def _end_code(self, notebook_id: str) -> None:
        """Its cells or, if none runs, the processes and threads that they have left."""
        if self._is_busy(notebook_id):
            await self._runner.stop(notebook_id)
        else:
            await self._sandbox.shut_down(notebook_id, drop_variables=False)

    async def _shut_down(self, notebook_id: str) -> None:
        await self._runner.stop(notebook_id)
        await self._sandbox.shut_down(notebook_id)
        self._runner.forget(notebook_id)
        self._files.forget(notebook_id)
        self._installer.forget(notebook_id)
        self._held.discard(notebook_id)

    async def _discard_here(self, notebook_id: str) -> None:
        await self._shut_down(notebook_id)
        await self._installer.wait(notebook_id)
        await self._sandbox.delete(notebook_id)
        self._disk.forget(notebook_id)

    async def _interrupted_output(self, user: str, request: KernelRequest) -> CellOutput:
        with contextlib.suppress(DatabaseDown):
            await self.mark_interrupted(user, request.notebook_id)
            stored = await self._db.read(state.read_output, request.notebook_id, request.cell_id)
            if stored and stored.state == "interrupted":
                return stored
        return interrupted(CellOutput())
