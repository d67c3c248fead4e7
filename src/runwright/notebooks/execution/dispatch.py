"""Finds the process that holds a notebook, or becomes it, and has a job done there."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from runwright.errors import Unavailable
from runwright.notebooks.execution import state
from runwright.notebooks.execution.installer import Installer
from runwright.notebooks.execution.jobs import Answer, Job
from runwright.notebooks.execution.relay import HolderEnded, Relay
from runwright.notebooks.execution.runner import Runner
from runwright.notebooks.model import CellOutput
from runwright.notebooks.outputs import interrupted
from runwright.sandbox.broker import Broker
from runwright.sandbox.service import Sandbox
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.store.presence import Presence

DRAIN_SECONDS = 1


class Dispatcher:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        presence: Presence,
        sandbox: Sandbox,
        broker_for: Callable[[str], Broker],
    ) -> None:
        self._settings = settings
        self._db = db
        self._presence = presence
        self._sandbox = sandbox
        self._installer = Installer(settings, db, sandbox)
        self._runner = Runner(settings, db, presence.id, sandbox, self._installer, broker_for)
        self._relay = Relay(settings, db, presence, self.submit)
        self._held: set[str] = set()
        self._arrivals: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def submit(self, user: str, job: Job) -> Answer:
        if job.kind == "discard":
            await self._discard_here(job.notebook_id)
            return Answer()
        while True:
            # Reads finish in any order; with the lock, jobs start in the order they came.
            async with self._arrivals.setdefault(job.notebook_id, asyncio.Lock()):
                target = await self._db.quick.read(partial(state.read_target, user=user, job=job))
                holder = await self._live_holder(user, job, target.holder)
            if holder == self._presence.id:
                return await self._perform_here(user, job, target)
            if holder is None:
                continue
            try:
                return await self._relay.ask(holder, user, job)
            except HolderEnded as ended:
                # A cell may have had effects, so it is never started a second time.
                if ended.had_started and job.kind == "execute":
                    return Answer(output=await self._interrupted_output(user, job))

    async def discard(self, user: str, notebook_id: str, holder: str | None) -> None:
        """End the kernel and remove the files of a notebook that was deleted."""
        with contextlib.suppress(HolderEnded, Unavailable):
            is_elsewhere = holder and holder != self._presence.id
            if holder and is_elsewhere and not await self._presence.dead_among([holder]):
                await self._relay.ask(holder, user, Job(kind="discard", notebook_id=notebook_id))
        await self._discard_here(notebook_id)

    async def is_running(self, user: str, notebook_id: str, cell_id: str) -> bool:
        here = self._runner.is_running(notebook_id, cell_id)
        return here or cell_id in await self._db.read(state.running_cells, user, notebook_id)

    async def settle(self, user: str, notebook_id: str) -> None:
        """Mark as interrupted the cells whose process died, or failed to store their end."""
        running = await self._db.read(state.running_cells, user, notebook_id)
        dead = await self._presence.dead_among(running.values())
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
        await self._runner.aclose()
        await self._relay.drain(DRAIN_SECONDS)

    async def _live_holder(self, user: str, job: Job, holder: str | None) -> str | None:
        """Where the job is to be done, or None if the holder has just changed."""
        me = self._presence.id
        if holder == me or (holder and not await self._presence.dead_among([holder])):
            return holder
        if holder:
            await self.settle(user, job.notebook_id)
        if job.kind in ("stop", "restart"):
            return me  # Nothing runs, so there is nothing to hold.
        await self._presence.announce()
        self._relay.listen()
        if job.notebook_id in self._held:
            # This process was taken for dead, and the notebook has moved on without it.
            await self._shut_down(job.notebook_id)
        self._held.add(job.notebook_id)
        return me if await self._db.write(state.claim, job.notebook_id, holder, me) else None

    async def _perform_here(self, user: str, job: Job, target: state.Target) -> Answer:
        if job.kind == "execute":
            return Answer(output=await self._runner.execute(user, job, target))
        if job.kind == "install":
            language = job.language or target.language
            versions = await self._installer.add(user, job.notebook_id, language, job.packages)
            return Answer(versions=versions)
        if job.kind == "stop":
            await self._runner.stop(job.notebook_id, job.cell_id)
        else:
            async with self._arrivals.setdefault(job.notebook_id, asyncio.Lock()):
                await self._shut_down(job.notebook_id)
                await self._db.write(state.release, job.notebook_id, target.holder)
        return Answer()

    async def _shut_down(self, notebook_id: str) -> None:
        await self._runner.stop(notebook_id)
        await self._sandbox.shut_down(notebook_id)
        self._installer.forget(notebook_id)
        self._held.discard(notebook_id)

    async def _discard_here(self, notebook_id: str) -> None:
        await self._shut_down(notebook_id)
        await self._installer.wait(notebook_id)
        await self._sandbox.delete(notebook_id)

    async def _interrupted_output(self, user: str, job: Job) -> CellOutput:
        await self.settle(user, job.notebook_id)
        stored = await self._db.read(state.read_output, job.notebook_id, job.cell_id)
        return stored if stored and stored.state == "interrupted" else interrupted(CellOutput())
