"""The one place where guest code runs."""

import asyncio
import dataclasses
import re
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Literal, TypeVar

from runwright.errors import InvalidInput, LimitExceeded, RunwrightError, Unavailable
from runwright.sandbox.box import Box, Contents, open_box
from runwright.sandbox.broker import Broker, JsonObject
from runwright.sandbox.bytecode import compile_guest_imports
from runwright.sandbox.compiler import Compiler
from runwright.sandbox.jails import Jail
from runwright.sandbox.live import LiveNotebooks
from runwright.sandbox.modules import Sources
from runwright.sandbox.node import find_node
from runwright.sandbox.notebook import LiveNotebook
from runwright.sandbox.output import Output
from runwright.sandbox.plan_packages import install_plan_packages
from runwright.sandbox.plans import PlanPool
from runwright.sandbox.process import Job
from runwright.sandbox.results import CellResult, PlanResult
from runwright.sandbox.scratch import remove_trees, sweep_abandoned
from runwright.sandbox.selection import choose_jail, platform_jails, self_test
from runwright.sandbox.workspace import Workspace
from runwright.settings import Settings
from runwright.store.home import create_home

T = TypeVar("T")


class Sandbox:
    """Code that fails gives a result. Only bad input or a missing jail or Node raises.

    Setting a call's `stop`, or cancelling the task that awaits it, ends the code.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._choosing: asyncio.Future[Jail] | None = None
        self._notebooks = LiveNotebooks(settings)
        self._compiler: Compiler | None = None
        self._pools: dict[str, PlanPool] = {}
        self._tasks: dict[asyncio.Task[Any], asyncio.Event] = {}
        self._warming: dict[str, asyncio.Task[None]] = {}
        self._closed = False

    def prepare(self) -> asyncio.Future[Jail]:
        """Begin the self-test. It has a thread, so it goes on while the caller imports."""
        if self._choosing is None:
            self._choosing = asyncio.get_running_loop().run_in_executor(None, self._choose)
            self._choosing.add_done_callback(self._chosen)
        return self._choosing

    async def jail(self) -> Jail:
        return await asyncio.shield(self.prepare())

    async def check_jails(self) -> dict[str, str | None]:
        """Each jail of this platform, with what is wrong with it."""
        create_home(self._settings)
        return {jail.name: await self_test(self._settings, jail) for jail in platform_jails()}

    def workspace(self, notebook_id: str) -> Workspace:
        if not re.fullmatch(r"[\w-]{1,100}", notebook_id, re.ASCII):
            raise InvalidInput("A notebook's id has only letters, digits, _ and -.")
        return Workspace(self._settings.home / "notebooks" / notebook_id)

    async def run_python(
        self,
        notebook_id: str,
        source: str,
        *,
        broker: Broker,
        name: str = "cell.py",
        timeout: float | None = None,
        output: Output | None = None,
        stop: asyncio.Event | None = None,
    ) -> CellResult:
        """Runs in the notebook's kernel, after the cells that are already waiting for it."""
        self._check_source(source)
        job = self._job(broker, timeout, output, stop)
        result = await self._in_notebook(
            notebook_id, job, lambda live: live.kernel().run(source, name, job)
        )
        notice = self._notebooks.take_notice(notebook_id)
        return dataclasses.replace(result, notice=notice) if notice else result

    async def run_script(
        self,
        notebook_id: str,
        filename: str,
        sources: Sources,
        *,
        broker: Broker,
        tsconfig: JsonObject | None = None,
        timeout: float | None = None,
        output: Output | None = None,
        stop: asyncio.Event | None = None,
    ) -> CellResult:
        """Runs a TypeScript or JavaScript cell in a fresh process, beside any others."""
        job = self._job(broker, timeout, output, stop)
        if not self._notebooks.has_node(notebook_id):
            await asyncio.to_thread(find_node, self._settings)
        compiler = await self._shared_compiler()
        return await self._in_notebook(
            notebook_id,
            job,
            lambda live: live.scripts(compiler).run(filename, sources, tsconfig, job),
        )

    async def run_plan(
        self,
        body: str,
        *,
        broker: Broker,
        variables: JsonObject | None = None,
        timeout: float | None = None,
    ) -> PlanResult:
        """Runs the body of an async function. `variables` become its globals."""
        return await self._run_fresh(body, broker, variables, timeout, as_function=True)

    async def run_program(
        self,
        source: str,
        *,
        broker: Broker,
        variables: JsonObject | None = None,
        timeout: float | None = None,
    ) -> PlanResult:
        """Runs a module, with top-level await. It succeeds only by reaching its end."""
        return await self._run_fresh(source, broker, variables, timeout, as_function=False)

    def warm(self, notebook_id: str, user: str, runtime: Literal["python", "node"]) -> None:
        """Start what the notebook's first cell will need, unless that would stop another's."""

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
            self._warming[notebook_id] = task = self._start(start())
            task.add_done_callback(lambda _: self._warming.pop(notebook_id))

    def is_live(self, notebook_id: str) -> bool:
        return notebook_id in self._notebooks

    @property
    def live_kernels(self) -> int:
        return len(self._notebooks)

    async def shut_down(self, notebook_id: str) -> None:
        """Ends the notebook's kernel and running cells. Its files stay."""
        if warming := self._warming.get(notebook_id):
            await asyncio.wait([warming])
        await self._notebooks.shut_down(notebook_id)

    async def delete(self, notebook_id: str) -> None:
        await self.shut_down(notebook_id)
        await asyncio.to_thread(remove_trees, self.workspace(notebook_id).root)

    async def aclose(self) -> None:
        self._closed = True
        for stop in self._tasks.values():
            stop.set()
        await self._notebooks.aclose()
        if self._choosing:
            await asyncio.wait([self._choosing])
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(pool.aclose() for pool in self._pools.values()))
        if self._compiler:
            await self._compiler.aclose()

    def _choose(self) -> Jail:
        create_home(self._settings)
        jail = asyncio.run(choose_jail(self._settings))
        with suppress(Unavailable):
            find_node(self._settings)  # Its answer is remembered.
        return jail

    def _chosen(self, choosing: asyncio.Future[Jail]) -> None:
        if choosing.exception():
            self._choosing = None  # The user may install what was missing.
        elif not self._closed:
            self._start(asyncio.to_thread(sweep_abandoned, self._settings.home / "scratch"))
            self._start(asyncio.to_thread(compile_guest_imports))

    def _job(
        self,
        broker: Broker,
        timeout: float | None,
        output: Output | None = None,
        stop: asyncio.Event | None = None,
    ) -> Job:
        settings = self._settings
        if timeout is not None and not 0 < timeout <= settings.max_cell_timeout:
            raise LimitExceeded(
                f"A timeout is in seconds: more than 0 and at most {settings.max_cell_timeout:g} "
                f"(RUNWRIGHT_MAX_CELL_TIMEOUT), not {timeout:g}."
            )
        output = output or Output(settings.kept_output_limit)
        return Job(broker, timeout or settings.cell_timeout, output, stop or asyncio.Event())

    def _check_source(self, source: str) -> None:
        if len(source.encode(errors="replace")) > (limit := self._settings.source_limit):
            raise LimitExceeded(
                f"The code is larger than {limit.human_readable()} (RUNWRIGHT_SOURCE_LIMIT). "
                "Split it, or read its data from a file."
            )

    async def _live(self, notebook_id: str, user: str) -> LiveNotebook:
        jail = await self.jail()
        return await self._notebooks.get(notebook_id, user, jail, self.workspace)

    async def _in_notebook(
        self, notebook_id: str, job: Job, work: Callable[[LiveNotebook], Awaitable[CellResult]]
    ) -> CellResult:
        async def run() -> CellResult:
            live = await self._live(notebook_id, job.broker.user)
            with live.occupied(job.stop):
                return await work(live)

        return await self._stoppable(run(), job.stop)

    async def _shared_compiler(self) -> Compiler:
        jail = await self.jail()
        self._compiler = self._compiler or Compiler(self._settings, jail)
        return self._compiler

    async def _run_fresh(
        self,
        source: str,
        broker: Broker,
        variables: JsonObject | None,
        timeout: float | None,
        *,
        as_function: bool,
    ) -> PlanResult:
        self._check_source(source)
        job = self._job(broker, timeout)

        async def run() -> PlanResult:
            pool = self._pools.get(broker.user) or await self._new_pool(broker.user)
            return await pool.run(source, variables or {}, job, as_function=as_function)

        return await self._stoppable(run(), job.stop)

    async def _new_pool(self, user: str) -> PlanPool:
        settings, jail = self._settings, await self.jail()
        contents = Contents(user, preload=[".plan"])
        if settings.plan_packages:
            packages = await install_plan_packages(settings)
            contents = Contents(
                user,
                readable=[packages.folder],
                packages=packages.folder,
                preload=[".plan", *packages.modules],
            )

        def new_box() -> Box:
            return open_box(settings, jail, contents)

        return self._pools.setdefault(user, PlanPool(new_box, settings.max_parallel_code))

    def _start(
        self, work: Coroutine[Any, Any, T], stop: asyncio.Event | None = None
    ) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks[task] = stop or asyncio.Event()
        task.add_done_callback(self._tasks.pop)
        return task

    async def _stoppable(self, work: Coroutine[Any, Any, T], stop: asyncio.Event) -> T:
        """The work is a task of its own, so that it can tidy up after its caller has gone."""
        if self._closed:
            work.close()
            raise Unavailable("runwright is shutting down. Try again when it is back.")
        try:
            return await asyncio.shield(self._start(work, stop))
        except asyncio.CancelledError:
            stop.set()
            raise
