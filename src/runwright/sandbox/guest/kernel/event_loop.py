"""The kernel's event loop, which runs between cells and during those that `await`.

Jupyter runs every cell inside its loop, so `asyncio.create_task` works there and `asyncio.run`
doesn't. Here both work: in other cells the loop stands still, but is found by those who ask for it.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import Coroutine
from typing import Any

_get_running_loop = asyncio.get_running_loop


class KernelLoop:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self._loop = asyncio.new_event_loop()
        self._owner = (os.getpid(), threading.get_ident())

        def for_cells() -> asyncio.AbstractEventLoop:
            # Libraries that refuse to work inside a loop, as Django does, must not find one.
            is_cell = sys._getframe(1).f_globals is namespace
            return self._running_or_own() if is_cell else _get_running_loop()

        vars(asyncio).update(get_running_loop=for_cells)
        vars(asyncio.events).update(get_running_loop=self._running_or_own)

    def current(self) -> asyncio.AbstractEventLoop:
        """Makes the kernel's loop the current one again, since a cell may close or unset it."""
        if self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        return self._loop

    def run(self, cell: Coroutine[Any, Any, Any]) -> Any:
        loop = self.current()
        task = loop.create_task(cell)
        try:
            return loop.run_until_complete(task)
        except KeyboardInterrupt:
            task.cancel()
        return loop.run_until_complete(task)

    def _running_or_own(self) -> asyncio.AbstractEventLoop:
        try:
            return _get_running_loop()
        except RuntimeError:
            if (os.getpid(), threading.get_ident()) != self._owner:
                raise
        return self.current()
