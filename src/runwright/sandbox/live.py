"""The notebooks that are live, and which one goes when there are too many."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

from runwright.errors import LimitExceeded, Unavailable
from runwright.sandbox.jails import Jail
from runwright.sandbox.kernel import LOST
from runwright.sandbox.node import Node, find_node
from runwright.sandbox.notebook import LiveNotebook
from runwright.sandbox.workspace import Workspace
from runwright.settings import Settings

EVICTED = (
    "This notebook's kernel was stopped to make room for others, so its variables are gone. "
    "Run the earlier cells again."
)


class LiveNotebooks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._live: OrderedDict[str, LiveNotebook] = OrderedDict()  # Least recently used first.
        self._notices: dict[str, str] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = False

    def __contains__(self, notebook_id: str) -> bool:
        return notebook_id in self._live

    def __len__(self) -> int:
        return len(self._live)

    def has_node(self, notebook_id: str) -> bool:
        return notebook_id in self and self._live[notebook_id].box.contents.node is not None

    def has_room(self, user: str) -> bool:
        return self._crowd(user) is None

    def take_notice(self, notebook_id: str) -> str | None:
        return self._notices.pop(notebook_id, None)

    async def get(
        self, notebook_id: str, user: str, jail: Jail, workspace_of: Callable[[str], Workspace]
    ) -> LiveNotebook:
        if notebook_id in self and not self._live[notebook_id].box.alive:
            self._retire(notebook_id, LOST)
        if notebook_id not in self:
            node = await asyncio.to_thread(self._node)
            if self._closed:
                raise Unavailable("runwright is shutting down. Try again when it is back.")
            if notebook_id not in self:
                self._make_room(user)
                workspace = workspace_of(notebook_id)
                self._live[notebook_id] = LiveNotebook(self._settings, jail, workspace, user, node)
        self._live.move_to_end(notebook_id)
        return self._live[notebook_id]

    async def shut_down(self, notebook_id: str) -> None:
        self._notices.pop(notebook_id, None)
        if notebook_id in self:
            await asyncio.shield(self._retire(notebook_id))

    async def aclose(self) -> None:
        self._closed = True
        for notebook_id in list(self._live):
            self._retire(notebook_id)
        await asyncio.gather(*self._closing)

    def _node(self) -> Node | None:
        with suppress(Unavailable):
            return find_node(self._settings)
        return None

    def _crowd(self, user: str) -> tuple[list[str], str] | None:
        """The notebooks of which one has to go before another starts, and the limit's name."""
        own = [key for key, live in self._live.items() if live.user == user]
        if len(own) >= self._settings.max_kernels_per_user:
            return own, "RUNWRIGHT_MAX_KERNELS_PER_USER"
        if len(self._live) >= self._settings.max_kernels:
            return list(self._live), "RUNWRIGHT_MAX_KERNELS"
        return None

    def _make_room(self, user: str) -> None:
        if crowd := self._crowd(user):
            candidates, limit = crowd
            idle = next((key for key in candidates if not self._live[key].running), None)
            if idle is None:
                raise LimitExceeded(
                    f"{len(candidates)} notebooks are running cells, which is the limit ({limit}). "
                    "Stop a cell, or wait for one."
                )
            self._retire(idle, EVICTED)

    def _retire(self, notebook_id: str, notice: str | None = None) -> asyncio.Task[None]:
        live = self._live.pop(notebook_id)
        if notice and live.has_variables:
            self._notices[notebook_id] = notice
        self._closing.add(task := asyncio.create_task(live.aclose()))
        task.add_done_callback(self._closing.discard)
        return task
