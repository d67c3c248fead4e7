"""Keeps the live notebooks, and evicts the least recently used when there are too many."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from pathlib import Path

from runwright.errors import LimitExceeded, Unavailable
from runwright.sandbox.access import has_stale_folder
from runwright.sandbox.notebook.live import Ending, LiveNotebook
from runwright.settings.sandbox import SandboxSettings
from runwright.work import current_scopes, innermost

ROOM_POLL_SECONDS = 0.05
RESTARTED = "A mount was replaced, so the notebook's processes were started anew."
SEES_OLD_MOUNT = "A mount was replaced or deleted. Code sees that only once no cell is running."

Start = Callable[[], LiveNotebook]


class NotebookPool:
    def __init__(self, settings: SandboxSettings, is_held: Callable[[str], bool]) -> None:
        """`is_held` says whether a notebook must stay live between its cells."""
        self._is_held = is_held
        self._settings = settings
        self._live: OrderedDict[str, LiveNotebook] = OrderedDict()  # Least recently used first.
        self._closing: dict[str, asyncio.Task[None]] = {}
        self._closed = False

    def __contains__(self, notebook_id: str) -> bool:
        return notebook_id in self._live

    def __len__(self) -> int:
        return len(self._live)

    def has_node(self, notebook_id: str) -> bool:
        return notebook_id in self and self._live[notebook_id].has_node

    def temp_folder(self, notebook_id: str) -> Path | None:
        live = self._live.get(notebook_id)
        return live.jail.scratch.temp if live else None

    def mount_notice(self, notebook_id: str) -> str | None:
        """Says what a mount that has changed means for the next cell, if there is one."""
        if not self._has_stale_mount(notebook_id):
            return None
        return SEES_OLD_MOUNT if self._is_in_use(notebook_id) else RESTARTED

    def has_room(self, user: str) -> bool:
        return self._eviction_candidates(user) is None

    async def get(
        self, notebook_id: str, user: str, prepare: Callable[[], Awaitable[Start]]
    ) -> LiveNotebook:
        needs_new_mounts = self._has_stale_mount(notebook_id) and not self._is_in_use(notebook_id)
        if needs_new_mounts or (notebook_id in self and not self._live[notebook_id].jail.alive):
            self._retire(notebook_id)
        if notebook_id not in self:
            start = await prepare()
            await self._until_closed(notebook_id)  # Its variables are still being saved.
            # Nobody is there to try a run again, so it waits for room, within its time limit.
            while innermost(current_scopes(), "run") and self._is_full(user) and not self._closed:
                await asyncio.sleep(ROOM_POLL_SECONDS)
            if self._closed:
                raise Unavailable("runwright is shutting down. Try again when it is back.")
            if notebook_id not in self:
                self._make_room(user)
                self._live[notebook_id] = start()
        self._live.move_to_end(notebook_id)
        return self._live[notebook_id]

    async def shut_down(self, notebook_id: str, ending: Ending, then: Callable[[], None]) -> None:
        """Ends the notebook's processes, and calls `then` in a thread before any restart."""
        await self._until_closed(notebook_id)
        self._retire(notebook_id, ending, then)
        await self._until_closed(notebook_id)

    async def aclose(self) -> None:
        self._closed = True
        for notebook_id in list(self._live):
            self._retire(notebook_id)
        await asyncio.gather(*self._closing.values())

    def _eviction_candidates(self, user: str) -> tuple[list[str], str] | None:
        """At a limit, returns the notebooks of which one must go and the limit's name.

        Else None.
        """
        counted = [key for key, live in self._live.items() if not live.waits_in_run]
        own = [key for key in counted if self._live[key].user == user]
        if len(own) >= self._settings.max_kernels_per_user:
            return own, "RUNWRIGHT_MAX_KERNELS_PER_USER"
        if len(counted) >= self._settings.max_kernels:
            return counted, "RUNWRIGHT_MAX_KERNELS"
        return None

    def _has_stale_mount(self, notebook_id: str) -> bool:
        return notebook_id in self and has_stale_folder(self._live[notebook_id].jail.grants)

    def _is_in_use(self, notebook_id: str) -> bool:
        return bool(self._live[notebook_id].running) or self._is_held(notebook_id)

    def _is_full(self, user: str) -> bool:
        found = self._eviction_candidates(user)
        return found is not None and all(map(self._is_in_use, found[0]))

    def _make_room(self, user: str) -> None:
        if found := self._eviction_candidates(user):
            candidates, limit = found
            idle = next((key for key in candidates if not self._is_in_use(key)), None)
            if idle is None:
                raise LimitExceeded(
                    f"{len(candidates)} notebooks are running cells, which is the limit ({limit}). "
                    "Stop a cell, or wait for one."
                )
            self._retire(idle)

    def _retire(
        self, notebook_id: str, ending: Ending = "save", then: Callable[[], None] | None = None
    ) -> None:
        live = self._live.pop(notebook_id, None)

        async def close() -> None:
            try:
                if live:
                    await live.aclose(ending)
                if then:
                    await asyncio.to_thread(then)
            finally:
                del self._closing[notebook_id]

        self._closing[notebook_id] = asyncio.create_task(close())

    async def _until_closed(self, notebook_id: str) -> None:
        while closing := self._closing.get(notebook_id):
            await asyncio.wait([closing])
