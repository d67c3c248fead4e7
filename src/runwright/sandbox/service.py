"""The one place where guest code runs."""

import asyncio
import dataclasses
import re
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from runwright.concurrency import TaskSet
from runwright.errors import InvalidInput, LimitExceeded, RunwrightError, Unavailable
from runwright.json_values import JsonObject
from runwright.rights import Rights
from runwright.sandbox.broker import Broker
from runwright.sandbox.environment import Environment, ToolNeeds, compile_guest_imports
from runwright.sandbox.jails import JailBackend
from runwright.sandbox.jails.running import JailSpec, open_jail
from runwright.sandbox.jails.scratch import remove_trees, sweep_abandoned
from runwright.sandbox.node import find_node
from runwright.sandbox.notebook.compiler import Compiler
from runwright.sandbox.notebook.kernel import Kernel
from runwright.sandbox.notebook.live import Ending, LiveNotebook, Workspace
from runwright.sandbox.notebook.pool import NotebookPool
from runwright.sandbox.notebook.scripts import Scripts
from runwright.sandbox.output import Output
from runwright.sandbox.plans import PlanPool
from runwright.sandbox.protocol.process import Execution
from runwright.sandbox.proxy import JailProxy
from runwright.sandbox.python import UserPython, find_python, mounted_interpreters
from runwright.sandbox.repeatable import random_seed, working_folder
from runwright.sandbox.results import PlanResult
from runwright.sandbox.selection import choose_jail, platform_jails, self_test
from runwright.settings.sandbox import SandboxSettings
from runwright.store.files import create_home
from runwright.unicode import to_utf8
from runwright.work import current_rights

T = TypeVar("T")


class Sandbox:
    """Runs cells, plans, checks and saved tools in jails.

    Code that fails gives a result. Only bad input, or a missing jail or Node, raises. Setting a
    call's `stop`, or cancelling the task that awaits it, ends the code.
    """

    def __init__(
        self,
        settings: SandboxSettings,
        rights: Rights,
        proxy: Callable[[], JailProxy] | None = None,
    ) -> None:
        self._settings = settings
        self._rights = rights
        self._proxy = proxy
        self._jail_choice: asyncio.Future[JailBackend] | None = None
        self._notebooks = NotebookPool(settings, lambda key: key in self._temporary)
        self._compiler: Compiler | None = None
        self._pools: dict[tuple[str, ToolNeeds, Rights], PlanPool] = {}
        self._temporary: dict[str, tuple[Workspace, list[Path], str | None]] = {}
        self._tasks = TaskSet()
        self._stops: set[asyncio.Event] = set()
        self._warming: dict[str, asyncio.Task[None]] = {}
        self._closed = False

    def prepare(self) -> asyncio.Future[JailBackend]:
        """Starts choosing a jail in a thread, so that the self-test runs during other imports."""
        if self._jail_choice is None:
            self._jail_choice = asyncio.get_running_loop().run_in_executor(None, self._choose)
            self._jail_choice.add_done_callback(self._on_jail_chosen)
        return self._jail_choice

    async def jail(self) -> JailBackend:
        return await asyncio.shield(self.prepare())

    async def check_jails(self) -> dict[str, str | None]:
        """Tests each jail of this platform. Returns its problem by name, or None if it works."""
        create_home(self._settings)
        return {each.name: await self_test(self._settings, each) for each in platform_jails()}

    def workspace(self, notebook_id: str) -> Workspace:
        if not re.fullmatch(r"[\w-]{1,100}", notebook_id, re.ASCII):
            raise InvalidInput("A notebook's id has only letters, digits, _ and -.")
        if notebook_id in self._temporary:
            return self._temporary[notebook_id][0]
        return Workspace(self._settings.home / "notebooks" / notebook_id)

    @asynccontextmanager
    async def temporary_notebook(
        self, needs: ToolNeeds, broker: Broker, name: str | None
    ) -> AsyncIterator[str]:
        """Gives the id of an empty notebook for one call of the tool `name`. It leaves nothing."""
        await self.jail()
        folders = await self._install(needs, (await self.notebook_environment()).python)
        notebook_id = secrets.token_hex(16)
        folder = await working_folder(self._settings.home, broker, name or notebook_id)
        self._temporary[notebook_id] = (Workspace(folder.path), folders, needs.timezone)

        async def remove() -> None:
            await self._notebooks.shut_down(notebook_id, "close_files", folder.empty)
            folder.release()
            del self._temporary[notebook_id]

        try:
            yield notebook_id
        finally:
            await asyncio.shield(self._tasks.start(remove()))

    def temp_folder(self, notebook_id: str) -> Path | None:
        """Returns the folder of a live notebook's temporary files."""
        return self._notebooks.temp_folder(notebook_id)

    def mount_notice(self, notebook_id: str) -> str | None:
        """Says what a mount that has changed means for a live notebook's next cell."""
        return self._notebooks.mount_notice(notebook_id)

    async def notebook_environment(self) -> Environment:
        """Returns the environment that every notebook starts with, and installs what it lacks."""
        settings = self._settings
        found = await asyncio.to_thread(self._find_environment, with_node=True)
        if not found.python and not settings.packages:
            return found
        from runwright.sandbox.packages import shared

        packages = await shared.install_shared(
            settings, settings.packages, found.python, "--packages"
        )
        support = await shared.install_kernel_needs(settings, found.python) if found.python else []
        return dataclasses.replace(found, packages=packages, support=support)

    @asynccontextmanager
    async def kernel(self, notebook_id: str, execution: Execution) -> AsyncIterator[Kernel]:
        """Give the notebook's kernel, which is started if need be, for one execution."""
        live = await self._live(notebook_id, execution.broker.user)
        with live.occupied(execution):
            yield live.kernel()

    @asynccontextmanager
    async def scripts(self, notebook_id: str, execution: Execution) -> AsyncIterator[Scripts]:
        """Give the notebook's Node processes, for one execution."""
        if not self._notebooks.has_node(notebook_id):
            await asyncio.to_thread(find_node, self._settings)
        compiler = await self._shared_compiler()
        live = await self._live(notebook_id, execution.broker.user)
        with live.occupied(execution):
            yield live.scripts(compiler)

    async def run_plan(
        self,
        body: str,
        *,
        broker: Broker,
        variables: JsonObject | None = None,
        timeout: float | None = None,
        output: Output | None = None,
    ) -> PlanResult:
        """Runs a script that may `await` and `return`. `variables` become its globals."""
        execution = self.execution(broker, timeout, output)
        order = {"source": body, "variables": variables or {}, "as_function": True}
        return await self._run_fresh(order, execution, "plan", ToolNeeds())

    async def run_program(
        self,
        source: str,
        *,
        broker: Broker,
        variables: JsonObject | None = None,
        timeout: float | None = None,
    ) -> PlanResult:
        """Runs a module, with top-level await. It succeeds only by reaching its end."""
        execution = self.execution(broker, timeout)
        order = {"source": source, "variables": variables or {}, "as_function": False}
        return await self._run_fresh(order, execution, "program", ToolNeeds())

    async def run_tool(
        self,
        source: str,
        call: JsonObject,
        *,
        name: str | None,
        needs: ToolNeeds,
        depth: int,
        broker: Broker,
        timeout: float,
    ) -> PlanResult:
        """Runs a saved tool with `guest/tool.py`. `depth` is how many tools it is nested in."""
        order, execution = {"source": source, "tool": call}, self.execution(broker, timeout)
        return await self._run_fresh(order, execution, f"tool {depth}", needs, name)

    def warm(self, notebook_id: str, user: str, runtime: Literal["python", "node"]) -> None:
        """Starts what the notebook's first cell will need, unless that would evict another
        notebook.
        """

        async def start() -> None:
            with suppress(RunwrightError):  # The first cell reports it.
                compiler = await self._shared_compiler()
                if self._notebooks.has_room(user) or self.is_live(notebook_id):
                    live = await self._live(notebook_id, user)
                    if runtime == "python":
                        live.kernel()
                    else:
                        live.scripts(compiler)

        if notebook_id not in self._warming:
            self._warming[notebook_id] = task = self._tasks.start(start())
            task.add_done_callback(lambda _: self._warming.pop(notebook_id))

    def is_live(self, notebook_id: str) -> bool:
        return notebook_id in self._notebooks

    @property
    def live_kernels(self) -> int:
        return len(self._notebooks)

    async def shut_down(self, notebook_id: str, *, drop_variables: bool = True) -> None:
        """Ends the notebook's kernel and running cells, and saves no variables.

        For a restart, with `drop_variables`, the kernel first closes the files that cells left
        open. Otherwise it is killed, and the variables that were saved earlier stay.
        """
        if drop_variables:
            await self._shut_down(notebook_id, "close_files", self.workspace(notebook_id).variables)
        else:
            await self._shut_down(notebook_id, "kill")

    async def delete(self, notebook_id: str) -> None:
        await self._shut_down(notebook_id, "kill", self.workspace(notebook_id).root)

    async def aclose(self) -> None:
        self._closed = True
        for stop in self._stops:
            stop.set()
        await self._notebooks.aclose()
        if self._jail_choice:
            await asyncio.wait([self._jail_choice])
        await self._tasks.wait()
        await asyncio.gather(*(pool.aclose() for pool in self._pools.values()))
        if self._compiler:
            await self._compiler.aclose()

    async def _shut_down(self, notebook_id: str, ending: Ending, *unwanted: Path) -> None:
        if warming := self._warming.get(notebook_id):
            await asyncio.wait([warming])
        await self._notebooks.shut_down(notebook_id, ending, partial(remove_trees, *unwanted))

    def _choose(self) -> JailBackend:
        create_home(self._settings)
        jail = asyncio.run(choose_jail(self._settings))
        with suppress(Unavailable):
            find_node(self._settings)  # This fills its cache, for the first cell.
        return jail

    def _on_jail_chosen(self, choosing: asyncio.Future[JailBackend]) -> None:
        if choosing.exception():
            self._jail_choice = None  # The user may install what was missing.
        elif not self._closed:
            self._tasks.start(asyncio.to_thread(sweep_abandoned, self._settings.home / "scratch"))
            self._tasks.start(asyncio.to_thread(compile_guest_imports))

    def check_timeout(self, timeout: float | None) -> None:
        most = self._settings.max_cell_timeout
        if timeout is not None and not 0 < timeout <= most:
            raise LimitExceeded(
                f"Give a timeout in seconds, above 0 and at most {most:g} "
                f"(RUNWRIGHT_MAX_CELL_TIMEOUT), not {timeout:g}."
            )

    def execution(
        self,
        broker: Broker,
        timeout: float | None,
        output: Output | None = None,
        stop: asyncio.Event | None = None,
    ) -> Execution:
        self.check_timeout(timeout)
        settings = self._settings
        output = output or Output(settings.kept_output_limit)
        return Execution(broker, timeout or settings.cell_timeout, output, stop or asyncio.Event())

    def check_source(self, source: str) -> None:
        if len(to_utf8(source)) > (limit := self._settings.source_limit):
            raise LimitExceeded(
                f"The code is larger than {limit.human_readable()} (RUNWRIGHT_SOURCE_LIMIT). "
                "Split it, or read its data from a file."
            )

    async def _live(self, notebook_id: str, user: str) -> LiveNotebook:
        async def prepare() -> Callable[[], LiveNotebook]:
            workspace, backend = self.workspace(notebook_id), await self.jail()
            environment = await self.notebook_environment()
            if temporary := self._temporary.get(notebook_id):
                packages, zone = [*temporary[1], *environment.packages], temporary[2]
                environment = dataclasses.replace(environment, packages=packages, timezone=zone)
            rights = current_rights(self._rights).of_jail
            spec = JailSpec(user, environment, proxy=self._proxy, rights=rights)
            return partial(LiveNotebook, self._settings, backend, workspace, spec)

        return await self._notebooks.get(notebook_id, user, prepare)

    async def _shared_compiler(self) -> Compiler:
        backend = await self.jail()
        self._compiler = self._compiler or Compiler(self._settings, backend)
        return self._compiler

    async def _run_fresh(
        self,
        order: JsonObject,
        execution: Execution,
        kind: str,
        needs: ToolNeeds,
        name: str | None = None,
    ) -> PlanResult:
        """Runs code in a new process. `name` decides the path of its working folder."""
        self.check_source(order["source"])
        broker = execution.broker
        seed = await random_seed(broker)
        folder = None
        if place := name or seed:
            folder = await working_folder(self._settings.home, broker, place, is_kept=bool(name))

        async def run() -> PlanResult:
            key = (broker.user, needs, current_rights(self._rights).of_jail)
            pool = self._pools.get(key) or await self._new_pool(*key)
            return await pool.run(order | {"seed": seed}, execution, kind, folder)

        try:
            return await self.stoppable(run(), execution.stop)
        finally:  # Stopped code ends a moment later, but its replay may want the folder at once.
            if folder:
                folder.release()

    async def _new_pool(self, user: str, needs: ToolNeeds, rights: Rights) -> PlanPool:
        settings, backend = self._settings, await self.jail()
        environment = await asyncio.to_thread(self._find_environment, with_node=False)
        environment = dataclasses.replace(environment, timezone=needs.timezone)
        import_ahead: list[str] = []
        if wanted := settings.plan_packages:
            from runwright.sandbox.packages import shared

            folders = await shared.install_shared(
                settings, wanted, environment.python, "--plan-packages"
            )
            environment = dataclasses.replace(environment, packages=folders)
            import_ahead = await asyncio.to_thread(shared.top_level_modules, wanted, folders)
        if own := await self._install(needs, environment.python):
            from runwright.sandbox.packages.shared import top_level_modules

            environment = dataclasses.replace(environment, packages=[*own, *environment.packages])
            import_ahead = await asyncio.to_thread(top_level_modules, needs.packages, own)
        spec = JailSpec(user, environment, warm_entry="plan", proxy=self._proxy, rights=rights)
        new_jail = partial(open_jail, settings, backend, spec)
        pool = PlanPool(new_jail, import_ahead, settings.max_parallel_code)
        return self._pools.setdefault((user, needs, rights), pool)

    async def _install(self, needs: ToolNeeds, python: UserPython | None) -> list[Path]:
        if not needs.packages:
            return []
        from runwright.sandbox.packages import shared

        return await shared.install_shared(
            self._settings, needs.packages, python, "The tool's packages", needs.pins
        )

    def _find_environment(self, *, with_node: bool) -> Environment:
        node = None
        with suppress(Unavailable):
            node = find_node(self._settings) if with_node else None
        interpreters = mounted_interpreters(self._settings, current_rights(self._rights))
        return Environment(find_python(self._settings), node=node, other_paths=interpreters)

    async def stoppable(self, work: Coroutine[Any, Any, T], stop: asyncio.Event) -> T:
        """Run work that must not be cancelled. If its caller is, this sets `stop` instead."""
        if self._closed:
            work.close()
            raise Unavailable("runwright is shutting down. Try again when it is back.")
        self._stops.add(stop)
        try:
            return await asyncio.shield(self._tasks.start(work, inherit_context=True))
        except asyncio.CancelledError:
            stop.set()
            raise
        finally:
            self._stops.discard(stop)
