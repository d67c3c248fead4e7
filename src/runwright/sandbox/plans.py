"""Warm jails for plans. Each runs one plan at a time, and is emptied before the next."""

import asyncio
import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

from runwright.concurrency import TaskSet
from runwright.errors import RunwrightError, Unavailable
from runwright.json_values import JsonObject
from runwright.sandbox.access import has_stale_folder
from runwright.sandbox.jails.running import RunningJail
from runwright.sandbox.jails.scratch import NamedFolder, remove_trees
from runwright.sandbox.protocol.process import Execution, GuestOutcome, GuestProcess
from runwright.sandbox.results import PlanResult
from runwright.work import Slots, innermost

IDLE_SECONDS = 600
# While one jail is being emptied, the other takes the next plan.
FEWEST_JAILS = 2
WAITS_BEFORE_SPARE = 8
"""How many plans wait for an emptied jail before a second is started, which costs far more."""
MOST_WAITING = 32
"""How many plans of one run, or of none, may wait for approval. Each keeps its jail."""


class PlanJail:
    def __init__(self, jail: RunningJail, import_ahead: list[str]) -> None:
        self.jail = jail
        self._order = {"entry": "plan", "alone": True, "import_ahead": import_ahead}
        self._mount_points: list[Path] | None = None
        self._process: GuestProcess | None = None

    async def renew(self) -> None:
        """End every process of the last plan, remove its files, and fork the next."""
        if self._process:
            self._process.close(kill=False)
        self._process = GuestProcess(self.jail, self._order, merged=True)
        await self._process.ready()
        scratch = self.jail.scratch
        if self._mount_points is None:
            self._mount_points = list(scratch.temp.iterdir())
        if self._leftovers():
            await asyncio.to_thread(remove_trees, *self._leftovers())
            if self._leftovers():
                raise Unavailable("The files of the last plan could not be removed.")

    @property
    def usable(self) -> bool:
        return self._process is not None and not self._process.ended

    async def run(self, order: JsonObject, execution: Execution) -> GuestOutcome:
        assert self._process is not None
        return await self._process.run(order, execution)

    async def aclose(self) -> None:
        if self._process:
            self._process.close(kill=False)
        await self.jail.aclose()

    def _leftovers(self) -> list[Path]:
        kept = self._mount_points or []
        found = []
        for folder in (self.jail.scratch.work, self.jail.scratch.temp, *kept):
            if os.path.isdir(folder):
                if os.stat(folder).st_mode & 0o700 != 0o700:
                    os.chmod(folder, 0o755)
                found += [folder / name for name in os.listdir(folder)]
        return [path for path in found if path not in kept]


class PlanPool:
    """The warm jails for one user's plans that have the same packages and rights."""

    def __init__(
        self, open_jail: Callable[[], RunningJail], import_ahead: list[str], most_at_once: int
    ) -> None:
        self._import_ahead = import_ahead
        self._open_jail = open_jail
        self._next_jails: list[asyncio.Task[PlanJail]] = []
        self._slots: dict[str, Slots] = defaultdict(lambda: Slots(most_at_once, math.inf))
        self._shares: WeakValueDictionary[object, Slots] = WeakValueDictionary()
        self._most_at_once = most_at_once
        self._expiry: asyncio.TimerHandle | None = None
        self._jail_count = 0
        self._waits = 0
        self._closing = TaskSet()

    async def run(
        self, order: JsonObject, execution: Execution, kind: str, folder: NamedFolder | None
    ) -> PlanResult:
        """Runs a plan in a free jail, whose working folder is meanwhile in `folder`.

        Each `kind` has its own slots, since one may wait for another. A plan that waits always
        gives up its slot. It keeps a place in its own run's share, so it holds up no other run.
        """
        work = execution.work
        key = (kind, innermost(work.scopes, "run"))
        share = self._shares.setdefault(key, Slots(self._most_at_once, MOST_WAITING))
        with contextlib.ExitStack() as stack:
            stack.callback(await share.acquire(work))
            stack.callback(await self._slots[kind].acquire(work))
            jail = await self._take()
            stack.callback(self._put_back, jail)
            if folder and jail.jail.can_move_work:
                folder.borrow_work(jail.jail.scratch)
                stack.callback(folder.return_work)
            return _result(await jail.run(order, execution), execution)

    async def aclose(self) -> None:
        self._expire()
        await self._closing.wait()

    async def _take(self) -> PlanJail:
        """Takes a jail. One that was started earlier is passed over if a mount has changed."""
        earlier = set(self._next_jails)
        while True:
            must_wait = not any(task.done() for task in self._next_jails)
            self._waits += must_wait
            needs_spare = self._waits > WAITS_BEFORE_SPARE and self._jail_count < FEWEST_JAILS
            if not self._next_jails or (must_wait and needs_spare):
                self._add_jail(None)
            task = next((task for task in self._next_jails if task.done()), self._next_jails[0])
            self._next_jails.remove(task)
            try:
                jail = await task
            except RunwrightError:
                self._jail_count -= 1
                if task in earlier:
                    continue
                raise
            if jail.usable and not (task in earlier and has_stale_folder(jail.jail.grants)):
                return jail
            self._jail_count -= 1
            await jail.aclose()

    def _put_back(self, jail: PlanJail) -> None:
        """Keeps a used jail warm, unless it holds a dry run's changes or enough are idle."""
        has_room = len(self._next_jails) < max(self._most_at_once, FEWEST_JAILS)
        if has_room and not jail.jail.grants.throwaway:
            self._add_jail(jail)
        else:
            self._jail_count -= 1
            self._closing.start(jail.aclose())

    def _add_jail(self, jail: PlanJail | None) -> None:
        self._jail_count += jail is None
        self._next_jails.append(asyncio.create_task(self._prepare(jail)))
        if self._expiry:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._expire)

    async def _prepare(self, used: PlanJail | None) -> PlanJail:
        jail = used or PlanJail(self._open_jail(), self._import_ahead)
        try:
            await jail.renew()
        except (Unavailable, OSError):
            await jail.aclose()
            if used is None:
                raise
            return await self._prepare(None)
        return jail

    def _expire(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._jail_count = 0
        while self._next_jails:
            self._closing.start(_close(self._next_jails.pop()))


async def _close(prepared: asyncio.Task[PlanJail]) -> None:
    (jail,) = await asyncio.gather(prepared, return_exceptions=True)
    if isinstance(jail, PlanJail):
        await jail.aclose()


def _result(outcome: GuestOutcome, execution: Execution) -> PlanResult:
    done = outcome.done
    success = done is not None and outcome.exit_code == 0
    early = f"It exited with code {outcome.exit_code} before its end."
    report = ((done and done.report) or "") + (outcome.reason or "")
    return PlanResult(
        success=success,
        result=done.result if done and success else None,
        logs=execution.output.stdout.text(),
        error=None if success else report or early,
        timed_out=outcome.timed_out,
        tool_calls=outcome.tool_calls,
        duration_ms=outcome.duration_ms,
    )
