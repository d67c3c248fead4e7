"""Strips types with one warm esbuild, which has a jail of its own."""

import asyncio
from pathlib import Path

from runwright.errors import Unavailable
from runwright.sandbox.access import GUEST_CODE
from runwright.sandbox.box import Box, Contents, open_box
from runwright.sandbox.broker import Broker, JsonObject
from runwright.sandbox.jails import Jail
from runwright.sandbox.node import Node
from runwright.sandbox.output import Output
from runwright.sandbox.process import GuestProcess, Job
from runwright.settings import Settings

ESBUILD = "esbuild@0.28.2"
PATIENCE_SECONDS = 60


class CompileError(Exception):
    """The cell's own fault. The message names its file and line."""


class Compiler:
    def __init__(self, settings: Settings, jail: Jail) -> None:
        self._settings = settings
        self._jail = jail
        self._turn = asyncio.Lock()
        self._box: Box | None = None
        self._process: GuestProcess | None = None

    async def compile(
        self, node: Node, filename: str, source: str, tsconfig: JsonObject | None
    ) -> str:
        order = {"filename": filename, "source": source, "tsconfig": tsconfig}
        job = Job(Broker(""), PATIENCE_SECONDS, Output(4096), asyncio.Event())
        async with self._turn:
            if self._process is None or self._process.ended:
                self._process = await self._start(node)
            outcome = await self._process.run(order, job)
        if outcome.done is None:
            cause = outcome.reason or job.output.stderr.text()
            raise CompileError(f"{filename} could not be compiled. {cause}")
        if outcome.done.report:
            raise CompileError(outcome.done.report)
        return str(outcome.done.result)

    async def aclose(self) -> None:
        process, box, self._process, self._box = self._process, self._box, None, None
        if process:
            process.close()
        if box:
            await box.aclose()

    async def _start(self, node: Node) -> GuestProcess:
        await self.aclose()
        folder = await self._installed_esbuild()
        self._box = open_box(self._settings, self._jail, Contents("", readable=[folder], node=node))
        command = [node.executable, GUEST_CODE / "node" / "compiler.mjs", folder]
        return GuestProcess(self._box, {"command": list(map(str, command))})

    async def _installed_esbuild(self) -> Path:
        folder = self._settings.cache_dir / ESBUILD
        if not (folder / "installed").exists():
            from runwright.sandbox.packages import install_node

            try:
                folder.mkdir(parents=True, exist_ok=True)
                await install_node(self._settings, [ESBUILD], folder)
                (folder / "installed").touch()
            except OSError as error:
                raise Unavailable(
                    f"esbuild can't be kept in {folder}: {error.strerror}. Set RUNWRIGHT_CACHE_DIR."
                ) from None
        return folder
