"""A notebook's folders, and the jail that holds its kernel and Node processes while it is live."""

import asyncio
import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from runwright.errors import Unavailable
from runwright.sandbox.jails import JailBackend
from runwright.sandbox.jails.running import JailSpec, open_jail
from runwright.sandbox.notebook.compiler import Compiler
from runwright.sandbox.notebook.kernel import Kernel
from runwright.sandbox.notebook.scripts import Scripts
from runwright.sandbox.protocol.process import Execution
from runwright.sandbox.python import OWN_VERSION, UserPython
from runwright.settings.sandbox import SandboxSettings
from runwright.work import innermost

PLOTS_AS_IMAGES = {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}

Ending = Literal["save", "close_files", "kill"]
"""How a kernel ends: it closes its files and saves its variables, only closes, or does neither."""


@dataclasses.dataclass(frozen=True)
class Workspace:
    """The folders of one notebook.

    Guests read all of `root`, and write only `work`, `guest_home` and `variables`, so the host must
    not trust anything in those three. `package.json` and `node_modules` go in `root`.
    """

    root: Path

    @property
    def sources(self) -> Path:
        return self.root / "src"

    def site_packages(self, python: UserPython | None) -> Path:
        """Returns the packages' folder for this version of Python, since wheels fit only one."""
        is_other = python and python.version != OWN_VERSION
        return self.root / ("site-packages" + (f"-{python.version}" if python and is_other else ""))

    @property
    def variables(self) -> Path:
        return self.root / "variables"

    @property
    def work(self) -> Path:
        return self.root / "work"

    @property
    def guest_home(self) -> Path:
        return self.root / "home"


class LiveNotebook:
    def __init__(
        self,
        settings: SandboxSettings,
        backend: JailBackend,
        workspace: Workspace,
        spec: JailSpec,
    ) -> None:
        """Opens the jail that `spec` describes, with the workspace's folders added."""
        self.user, environment = spec.user, spec.environment
        self.has_node = environment.node is not None
        self.running: dict[asyncio.Future[None], Execution] = {}
        """The executions in it, each by a future that completes at its end."""
        self._workspace = workspace
        packages = [workspace.site_packages(environment.python), *environment.packages]
        spec = dataclasses.replace(
            spec,
            environment=dataclasses.replace(
                environment, packages=packages, variables=PLOTS_AS_IMAGES
            ),
            readable=[workspace.root],
            writable=[workspace.guest_home, workspace.variables],
            work=workspace.work,
            home=workspace.guest_home,
        )
        self.jail = open_jail(settings, backend, spec)
        self._kernel: Kernel | None = None
        self._scripts: Scripts | None = None

    @property
    def waits_in_run(self) -> bool:
        """Whether a run waits in it. Such runs have a limit of their own, `max_waiting_runs`."""
        works = (execution.work for execution in self.running.values())
        return any(work.is_waiting and innermost(work.scopes, "run") for work in works)

    @contextmanager
    def occupied(self, execution: Execution) -> Iterator[None]:
        """During this block, the notebook is not stopped to make room for another."""
        ended: asyncio.Future[None] = asyncio.Future()
        self.running[ended] = execution
        try:
            yield
        finally:
            del self.running[ended]
            ended.set_result(None)

    def kernel(self) -> Kernel:
        self._kernel = self._kernel or Kernel(self.jail, self._workspace.variables)
        return self._kernel

    def scripts(self, compiler: Compiler) -> Scripts:
        if (node := self.jail.spec.environment.node) is None:
            raise Unavailable(
                "Node was installed after this notebook's kernel started. "
                "Restart it: notebook_execute with restart."
            )
        self._scripts = self._scripts or Scripts(self.jail, node, self._workspace.sources, compiler)
        return self._scripts

    async def aclose(self, ending: Ending) -> None:
        for execution in self.running.values():
            execution.stop.set()
        if self._kernel:
            self._kernel.begin_closing()
            if ending != "kill":
                await self._kernel.exit(save=ending == "save")
        await self.jail.aclose()
        if self.running:
            await asyncio.wait(self.running)
        for part in (self._kernel, self._scripts):
            if part:
                part.close()
