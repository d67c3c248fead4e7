"""Runs a notebook's TypeScript and JavaScript cells, each on a Node that was started ahead."""

import asyncio
import re
from collections import deque
from functools import partial
from pathlib import Path

from runwright.errors import LimitExceeded
from runwright.json_values import JsonObject
from runwright.sandbox.access import GUEST_CODE
from runwright.sandbox.jails.running import RunningJail
from runwright.sandbox.node import NodeInstall
from runwright.sandbox.notebook.compiler import CompileError, Compiler
from runwright.sandbox.notebook.modules import SERVERS, Modules, Sources
from runwright.sandbox.protocol.process import Execution, GuestOutcome, GuestProcess
from runwright.sandbox.results import CellOutput
from runwright.settings.group import MIB

SPARES = 2
# Starting Node takes a core, so it waits until the reply to the last cell has gone.
REFILL_DELAY_SECONDS = 0.01
OWN_FRAMES = re.compile(
    rf"^ +at .*(node:internal/|{re.escape(GUEST_CODE.as_uri())}).*?( {{)?\n", re.MULTILINE
)


class Scripts:
    def __init__(
        self, jail: RunningJail, node: NodeInstall, folder: Path, compiler: Compiler
    ) -> None:
        self._jail = jail
        self._node = node
        self._folder = folder
        self._modules = Modules(self._folder, partial(compiler.compile, node))
        self._spares: deque[GuestProcess] = deque()
        self._running = 0
        self._refill()

    async def run(
        self, filename: str, sources: Sources, tsconfig: JsonObject | None, execution: Execution
    ) -> CellOutput:
        if self._running >= (most := self._jail.settings.max_parallel_code):
            raise LimitExceeded(
                f"{most} cells of this notebook are running, which is the limit "
                "(RUNWRIGHT_MAX_PARALLEL_CODE). Stop one, or wait for it."
            )
        self._running += 1
        try:
            entry = await self._modules.lay_out(filename, sources, tsconfig, execution.broker.tools)
            outcome = await self._run_file(str(entry), execution)
        except CompileError as error:
            outcome = GuestOutcome(exit_code=1, reason=str(error).rstrip())
        finally:
            self._running -= 1
        result = outcome.as_cell(execution.output)
        if result.exit_code == 0:
            return result
        return result.model_copy(update={"stderr": self._tidied(result.stderr)})

    def close(self) -> None:
        while self._spares:
            self._spares.pop().close()

    async def _run_file(self, path: str, execution: Execution) -> GuestOutcome:
        while self._spares and self._spares[0].ended:
            self._spares.popleft().close()
        process = self._spares.popleft() if self._spares else self._start()
        # If the cell takes long, the next spare Node is started while it runs.
        asyncio.get_running_loop().call_later(5 * REFILL_DELAY_SECONDS, self._refill)
        try:
            order = {"path": path, "network": self._jail.network}
            return await process.run(order, execution)
        finally:
            process.close()
            asyncio.get_running_loop().call_later(REFILL_DELAY_SECONDS, self._refill)

    def _refill(self) -> None:
        while self._jail.alive and len(self._spares) < SPARES:
            self._spares.append(self._start())

    def _start(self) -> GuestProcess:
        heap = f"--max-old-space-size={self._jail.settings.memory_limit // MIB}"
        runner = GUEST_CODE / "node" / "runner.mjs"
        command = [str(self._node.executable), "--enable-source-maps", heap, str(runner)]
        return GuestProcess(self._jail, {"command": command})

    def _tidied(self, report: str) -> str:
        """Rewrites a stack trace to name cells by their filenames, without Node's own frames."""
        report = OWN_FRAMES.sub(lambda frame: "{\n" if frame[2] else "", report)
        for folder in (self._folder.as_uri(), str(self._folder)):
            report = report.replace(f"{folder}/", "")
        if f"'{SERVERS}' does not provide" in report:
            known = ", ".join(self._modules.servers or ["none"])
            report += f"The servers are: {known}. To add one, list it in the home's mcp.json.\n"
        return re.sub(r"(\.[cm]?ts)\.[cm]js\b", r"\1", report)
