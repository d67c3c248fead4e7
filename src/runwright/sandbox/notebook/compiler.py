"""Strips types with one warm esbuild, which has a jail of its own."""

import asyncio
from pathlib import Path

from runwright.errors import Unavailable
from runwright.json_values import JsonObject
from runwright.sandbox.access import GUEST_CODE
from runwright.sandbox.broker import Broker
from runwright.sandbox.environment import Environment
from runwright.sandbox.jails import JailBackend
from runwright.sandbox.jails.running import JailSpec, RunningJail, open_jail
from runwright.sandbox.node import NodeInstall
from runwright.sandbox.protocol.process import Execution, GuestProcess
from runwright.settings.sandbox import SandboxSettings

ESBUILD = "esbuild@0.28.2"
TIMEOUT_SECONDS = 60


class CompileError(Exception):
    """A mistake in the cell's source. The message names its file and line."""


class Compiler:
    def __init__(self, settings: SandboxSettings, backend: JailBackend) -> None:
        self._settings = settings
        self._backend = backend
        self._lock = asyncio.Lock()
        self._jail: RunningJail | None = None
        self._process: GuestProcess | None = None

    async def compile(
        self, node: NodeInstall, filename: str, source: str, tsconfig: JsonObject | None
    ) -> str:
        order = {"filename": filename, "source": source, "tsconfig": tsconfig}
        execution = Execution(Broker(""), TIMEOUT_SECONDS)
        async with self._lock:
            if self._process is None or self._process.ended:
                self._process = await self._start(node)
            outcome = await self._process.run(order, execution)
        if outcome.done is None:
            cause = outcome.reason or execution.output.stderr.text()
            raise CompileError(f"{filename} could not be compiled. {cause}")
        if outcome.done.report:
            raise CompileError(outcome.done.report)
        return str(outcome.done.result)

    async def aclose(self) -> None:
        process, jail, self._process, self._jail = self._process, self._jail, None, None
        if process:
            process.close()
        if jail:
            await jail.aclose()

    async def _start(self, node: NodeInstall) -> GuestProcess:
        await self.aclose()
        folder = await self._installed_esbuild()
        spec = JailSpec("", Environment(node=node), readable=[folder])
        self._jail = open_jail(self._settings, self._backend, spec)
        command = [node.executable, GUEST_CODE / "node" / "compiler.mjs", folder]
        return GuestProcess(self._jail, {"command": list(map(str, command))})

    async def _installed_esbuild(self) -> Path:
        folder = self._settings.cache_dir / ESBUILD
        if not (folder / "node_modules" / "esbuild").exists():
            from runwright.sandbox.packages.install import install_node

            try:
                await install_node(self._settings, [ESBUILD], folder)
            except OSError as error:
                raise Unavailable(
                    f"esbuild can't be kept in {folder}: {error.strerror}. Set RUNWRIGHT_CACHE_DIR."
                ) from None
        return folder
