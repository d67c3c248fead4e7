"""Tests a tool's code, saved or not: a dry run or its past runs, and a type check beside it."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator

from runwright.concurrency import cancel_and_wait
from runwright.errors import InvalidInput, Unavailable
from runwright.rights import Rights
from runwright.sandbox.output import clip
from runwright.sandbox.service import Sandbox
from runwright.saved import notebook, tool_run
from runwright.saved.dry import recording
from runwright.saved.dry.past import PastRunTest
from runwright.saved.dry.results import DryRunResult
from runwright.saved.dry.run import DryRun, DryServices
from runwright.saved.dry.type_check import TypeReport, check_types
from runwright.saved.records import CallOutcome, Definition
from runwright.saved.runner import Invocation
from runwright.work import WorkContext, given_rights

MOST_PAST_RUNS = 1000


class ToolTests:
    def __init__(self, services: DryServices, sandbox: Sandbox) -> None:
        self._services = services
        self._sandbox = sandbox

    @contextlib.asynccontextmanager
    async def without_writes(self) -> AsyncIterator[None]:
        """Runs a block with the rights of a dry run. Raises if no jail would enforce them."""
        if (await self._sandbox.jail()).name == "none":
            raise Unavailable(
                "With --sandbox none, nothing can keep code from writing, so there are no dry "
                "runs. Use a sandbox, or save the tool with no example and call it."
            )
        rights = given_rights() or Rights.of(self._services.settings)
        with WorkContext(rights=dataclasses.replace(rights, dry_run=True)).entered():
            yield

    async def check_types(self, user: str, name: str, definition: Definition) -> TypeReport:
        files = [(f"{name}.py", definition.code)]
        if definition.is_notebook:
            files = notebook.python_cells(self._services.settings, definition)
        return await check_types(self._sandbox, self._services.tools.for_user(user), name, files)

    async def dry_run(self, user: str, invocation: Invocation) -> tuple[DryRunResult, CallOutcome]:
        """Runs the code on today's state and reads. Also returns the outcome of its call."""
        async with self._checking(user, invocation) as checking, self.without_writes():
            run = DryRun(self._services, user, invocation)
            ran = await run.execute()
            result = self._result(run, ran, await checking)
            notes = [*run.notes, *_withheld(run.rights), *result.notes]
        return result.model_copy(update={"notes": notes}), ran

    async def against_past(self, user: str, invocation: Invocation, count: int) -> DryRunResult:
        """Runs the code on the input of each of `count` past runs, and compares what it does."""
        if not 1 <= count <= MOST_PAST_RUNS:
            raise InvalidInput(f"against is a number of runs, from 1 to {MOST_PAST_RUNS:,}.")
        async with self._checking(user, invocation) as checking, self.without_writes():
            past = await self._services.db.read(recording.latest, user, invocation.name, count)
            tests = []
            for each in past:
                tests.append(await self._repeat(user, invocation, each))
                if tests[-1][1].error_code == "timeout":  # Each of the rest might take as long.
                    break
            types = await checking
            if not tests:
                error = (
                    f"{invocation.name} has no recorded run. Its firings and the runs that you "
                    "start are recorded, and direct calls are not. Test it without against."
                )
                return DryRunResult(success=False, error=error, runs=[], **vars(types))
            runs = [test.compare(ran) for test, ran in tests]
            result, rights = self._result(*tests[0], types), tests[0][0].rights
            failed = [(t, ran, r) for (t, ran), r in zip(tests, runs, strict=True) if not r.success]
            ending = {}
            if failed:
                test, ran, run = failed[0]
                intro = f"It fails on {len(failed)} of {len(runs)} runs. On run {run.run_id}:\n"
                error = intro + (self._result(test, ran, types).error or "")
                ending = {"success": False, "error": error, "stopped": test.how_far(ran)}
        notes = [f"Only {len(past)} of its runs have a recording."] if len(past) < count else []
        notes += ["The test ended at the first timeout."] if len(runs) < len(past) else []
        if rights.folders:
            folders = ", ".join(map(str, rights.folders))
            notes.append(f"The files in {folders} are today's: their old content isn't recorded.")
        notes += [*_withheld(rights), *types.notes]
        return result.model_copy(update={"runs": runs, "notes": notes, **ending})

    async def _repeat(
        self, user: str, invocation: Invocation, past: recording.RecordedRun
    ) -> tuple[PastRunTest, CallOutcome]:
        arguments = past.content["arguments"]
        invocation = dataclasses.replace(invocation, arguments=arguments)
        test = PastRunTest(self._services, user, invocation, past)
        return test, await test.repeat()

    @contextlib.asynccontextmanager
    async def _checking(
        self, user: str, invocation: Invocation
    ) -> AsyncIterator[asyncio.Task[TypeReport]]:
        task = asyncio.create_task(self.check_types(user, invocation.name, invocation.definition))
        try:
            yield task
        finally:
            if not task.done():
                await cancel_and_wait(task)

    def _result(self, run: DryRun, ran: CallOutcome, types: TypeReport) -> DryRunResult:
        limit = self._services.settings.result_output_limit
        return DryRunResult(
            success=ran.success,
            result=tool_run.shortened(ran.result, limit),
            error=None if ran.success else clip(ran.error or "", limit).strip(),
            stopped=run.how_far(ran),
            writes=run.writes,
            problems=types.problems,
            logs=clip(ran.logs, limit),
            notes=[*(f"A call failed: {each}" for each in ran.failed_calls), *types.notes],
        )


def _withheld(rights: Rights) -> list[str]:
    """Names the rights that a dry run has less of than a real one."""
    notes = []
    if writable := [str(folder) for folder, may_write in rights.folders.items() if may_write]:
        notes.append(f"Changes to {', '.join(writable)} are not kept, and not listed as writes.")
    if rights.allow_network:
        notes.append(
            "The open network is withheld. Only HTTP requests to the hosts in `uses` get through, "
            "and only if they read."
        )
    return notes
