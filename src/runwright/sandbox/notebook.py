"""A notebook's live side: one jail that holds its kernel and its Node processes."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runwright.errors import Unavailable
from runwright.sandbox.box import Contents, open_box
from runwright.sandbox.compiler import Compiler
from runwright.sandbox.jails import Jail
from runwright.sandbox.kernel import Kernel
from runwright.sandbox.node import Node
from runwright.sandbox.scripts import Scripts
from runwright.sandbox.workspace import Workspace
from runwright.settings import Settings

PLOTS_AS_IMAGES = {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}


class LiveNotebook:
    def __init__(
        self, settings: Settings, jail: Jail, workspace: Workspace, user: str, node: Node | None
    ) -> None:
        self.user = user
        self.running: dict[asyncio.Task[Any], asyncio.Event] = {}
        """The work in it, each with the event that stops it."""
        self._workspace = workspace
        contents = Contents(
            user,
            readable=[workspace.root],
            writable=[workspace.guest_home],
            work=workspace.work,
            home=workspace.guest_home,
            packages=workspace.site_packages,
            node=node,
            environment=PLOTS_AS_IMAGES,
        )
        self.box = open_box(settings, jail, contents)
        self._kernel: Kernel | None = None
        self._scripts: Scripts | None = None

    @property
    def has_variables(self) -> bool:
        return self._kernel is not None and self._kernel.has_variables

    @contextmanager
    def occupied(self, stop: asyncio.Event) -> Iterator[None]:
        """While the current task works here, the notebook is not stopped to make room."""
        task = asyncio.current_task()
        assert task is not None
        self.running[task] = stop
        try:
            yield
        finally:
            del self.running[task]

    def kernel(self) -> Kernel:
        self._kernel = self._kernel or Kernel(self.box)
        return self._kernel

    def scripts(self, compiler: Compiler) -> Scripts:
        if (node := self.box.contents.node) is None:
            raise Unavailable(
                "Node was installed after this notebook's kernel started. "
                "Restart it: notebook_execute with restart."
            )
        self._scripts = self._scripts or Scripts(self.box, node, self._workspace, compiler)
        return self._scripts

    async def aclose(self) -> None:
        for stop in self.running.values():
            stop.set()
        await self.box.aclose()
        await asyncio.gather(*self.running, return_exceptions=True)
        for part in (self._kernel, self._scripts):
            if part:
                part.close()
