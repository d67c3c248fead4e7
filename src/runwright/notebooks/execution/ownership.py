"""Finds the process that owns a notebook's kernel, or makes this process the kernel owner."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path

from runwright.notebooks.execution import state
from runwright.notebooks.execution.requests import KernelRequest
from runwright.notebooks.execution.services import Services
from runwright.notebooks.model import KernelStatus
from runwright.store.files import write_atomically


class KernelOwnership:
    def __init__(
        self,
        services: Services,
        user: str,
        notebook_id: str,
        drop_kernel: Callable[[], Awaitable[None]],
    ) -> None:
        """`drop_kernel` stops the notebook's cells in this process, and drops its variables."""
        self._services = services
        self._db = services.db
        self._me = services.presence.id
        self._user = user
        self._id = notebook_id
        self._drop_kernel = drop_kernel
        self._has_owned = False
        # Reads finish in any order. With this lock, requests start in the order they came.
        self._arrivals = asyncio.Lock()

    async def locate(self, request: KernelRequest) -> tuple[str, state.CellTarget]:
        """Give the process that must carry out the request, and what it needs to know."""
        async with self._arrivals:
            while True:
                target = await self._read_target(request)
                owner = target.kernel_owner
                if owner and await self._services.presence.is_alive(owner):
                    return owner, target
                if not self._needs_owner(request) or await self._claim(target):
                    return self._me, target

    async def restart(
        self, request: KernelRequest, target: state.CellTarget, has_files: bool
    ) -> None:
        """Drop the kernel. The next process to run a cell gets the new one, with two exceptions.

        A person on the page must not take a kernel from an agent, whose rights may differ. And if
        the rights match and the files are here, a move would only leave the files behind.
        """
        async with self._arrivals:
            await self._drop_kernel()
            stays = request.rights is None or (
                has_files and self._services.rights.match(request.rights)
            )
            self._has_owned = stays and target.kernel_owner == self._me
            await self._db.write(state.reset, self._id, target.kernel_owner, stays=self._has_owned)

    def mark_variables(self, target: state.CellTarget) -> None:
        """Note that the variables which are saved in this home are this process's from now on."""
        if target.variables_in != self._me:
            with contextlib.suppress(OSError):  # A cell may be the way to free a full disk.
                write_atomically(self._variables_marker(), self._me.encode())

    async def status(self, is_busy: bool) -> KernelStatus:
        owner, rights, restarted_at = await self._db.read(state.read_owner, self._user, self._id)
        is_owned = owner and await self._services.presence.is_alive(owner)
        is_known = is_owned and rights is not None
        return KernelStatus(
            is_busy=is_busy,
            place=("here" if owner == self._me else "elsewhere") if is_owned else "nowhere",
            differences=self._services.rights.differences(rights) if is_known else None,
            restarted_at=restarted_at,
        )

    async def _read_target(self, request: KernelRequest) -> state.CellTarget:
        """Read the request's notebook and cell."""
        return await self._db.look_up(state.read_target, self._user, request)

    def _needs_owner(self, request: KernelRequest) -> bool:
        """Whether the request makes this process the kernel owner of a notebook that has none."""
        # Where the database may serve several homes, the kernel must start where an upload went.
        is_upload = request.file and request.file.upload and self._services.settings.database_url
        return request.kind in ("execute", "install") or bool(is_upload)

    async def _claim(self, target: state.CellTarget) -> bool:
        """Become the kernel owner. Gives False if another process was quicker."""
        await self._services.presence.announce()
        self._services.operations.listen()
        claim = (self._id, target.kernel_owner, self._me, self._services.rights.stored)
        if not await self._db.write(state.claim, *claim):
            return False
        # The notebook may have moved on without this process, which was taken for dead, or
        # without the variables that are saved in this home.
        marker = self._variables_marker()
        if self._has_owned or (marker.exists() and marker.read_text() != target.variables_in):
            await self._drop_kernel()
        self._has_owned = True
        return True

    def _variables_marker(self) -> Path:
        """Give the file that names the last process that ran the kernel from this home."""
        return self._services.sandbox.workspace(self._id).root / ".variables-of"
