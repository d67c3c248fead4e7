"""Tests a tool's code, saved or not: a dry run or its past runs, and a type check beside it."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any

from sqlalchemy import Connection, Row, select

from runwright.clock import now
from runwright.concurrency import alongside
from runwright.errors import InvalidInput, NotFound, Unavailable
from runwright.gate.carried import OF_FIRING
from runwright.rights import Rights
from runwright.sandbox.output import clip, shortened
from runwright.sandbox.service import Sandbox
from runwright.saved import notebook, tool_run
from runwright.saved.dry import recording
from runwright.saved.dry.past import PastRunTest
from runwright.saved.dry.results import DryRunResult
from runwright.saved.dry.run import DryRun, DryServices
from runwright.saved.dry.type_check import TypeReport, check_types
from runwright.saved.grants import grants_behind, how_to_grant
from runwright.saved.records import CallOutcome, Definition, EventState, Firing
from runwright.saved.runner import Invocation
from runwright.saved.schedules import events, ticks
from runwright.store.tables.saved import schedule_events
from runwright.work import WorkContext, current_rights, given_rights

MOST_PAST_RUNS = 1000
OPEN_STATES: tuple[EventState, ...] = ("waiting", "running", "failed")


class ToolTests:
    def __init__(self, services: DryServices, sandbox: Sandbox) -> None:
        self._services = services
        self._sandbox = sandbox

    async def has_jail(self) -> bool:
        return (await self._sandbox.jail()).name != "none"

    @contextlib.asynccontextmanager
    async def without_writes(self, *, needs_jail: bool = True) -> AsyncIterator[None]:
        """Runs a block with the rights of a dry run, which only a jail can enforce."""
        if needs_jail and not await self.has_jail():
            raise Unavailable(
                "With --sandbox none, nothing can keep code from writing, so there are no dry "
                "runs. Use a sandbox, or save the tool and call it."
            )
        rights = given_rights() or self._services.runner.rights
        with WorkContext(rights=dataclasses.replace(rights, dry_run=True)).entered():
            yield

    async def check_types(self, user: str, tools: Mapping[str, Definition]) -> TypeReport:
        files = {
            name: notebook.python_cells(self._services.settings, each)
            if each.is_notebook
            else [(f"{name}.py", each.code)]
            for name, each in tools.items()
        }
        return await check_types(self._sandbox, self._services.tools.for_user(user), files)

    async def dry_run(
        self,
        user: str,
        invocation: Invocation,
        firing: Firing | None = None,
        carried_job: str | None = None,
    ) -> tuple[DryRunResult, CallOutcome]:
        """Runs the code on today's state and reads. Also returns the outcome of its call."""
        async with self._checking(user, invocation) as checking, self.without_writes():
            run = DryRun(self._services, user, invocation)
            ran = await run.execute(None, firing, carried_job=carried_job)
            result = self._result(run, ran, await checking)
            notes = [*run.notes, *_withheld(run.rights), *result.notes]
            error = result.error or ""
            flags = grants_behind(error, invocation.definition, run.rights, user)
        if flags := [each for each in flags if each not in error]:
            notes.insert(0, how_to_grant(flags))
        return result.model_copy(update={"notes": notes}), ran

    async def next_firing(
        self, user: str, invocation: Invocation, schedule_id: str
    ) -> DryRunResult:
        """Dry-runs what a schedule would do if it were fired now, which may be a retry."""
        settings, name = self._services.settings, invocation.name
        row, firing, job = await self._services.db.read(_next_firing, user, name, schedule_id)
        notes = await self._services.db.read(_untried_events, schedule_id)
        tool, stored = invocation.definition.unsaved(name), json.loads(row.arguments)
        arguments = tool_run.checked_arguments(settings, tool, stored)
        given, ours = Rights.from_json(row.rights), current_rights(self._services.runner.rights)
        with WorkContext(rights=given & ours).entered():
            invocation = dataclasses.replace(invocation, arguments=arguments)
            result, _ = await self.dry_run(user, invocation, firing, job)
        if lost := ", ".join(map(given.describe, given.exceeds(ours))):
            note = f"The schedule was made with {lost}. This process isn't, so the test had less."
            notes.append(note)
        return result.model_copy(update={"notes": notes + result.notes})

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
            notes = ["The test ended at the first timeout."] if len(tests) < len(past) else []
            compared = [(test, ran, test.compare(ran)) for test, ran in tests]
            # No code can succeed on an outage's answers, so such a run says nothing about a mend.
            telling = [(t, ran, r) for t, ran, r in compared if not (r.same and t.met_outage(ran))]
            if telling and (left_out := len(compared) - len(telling)):
                notes.append(f"Runs that failed only by an outage are left out: {left_out}.")
                compared = telling
            runs = [run for _, _, run in compared]
            result, rights = self._result(*compared[0][:2], types), compared[0][0].rights
            ending = {}
            if failed := [(test, ran, run) for test, ran, run in compared if not run.success]:
                test, ran, run = failed[0]
                intro = f"It fails on {len(failed)} of {len(runs)} runs. On run {run.run_id}:\n"
                error = intro + (self._result(test, ran, types).error or "")
                ending = {"success": False, "error": error, "stopped": test.how_far(ran)}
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

    def _checking(
        self, user: str, invocation: Invocation
    ) -> contextlib.AbstractAsyncContextManager[asyncio.Task[TypeReport]]:
        """Runs the type check beside a block."""
        return alongside(self.check_types(user, {invocation.name: invocation.definition}))

    def _result(self, run: DryRun, ran: CallOutcome, types: TypeReport) -> DryRunResult:
        limit = self._services.settings.result_output_limit
        return DryRunResult(
            success=ran.success,
            result=shortened(ran.result, limit),
            error=None if ran.success else clip(ran.error or "", limit).strip(),
            stopped=run.how_far(ran),
            writes=run.writes,
            already_sent=run.already_sent,
            problems=types.problems,
            logs=clip(ran.logs, limit),
            notes=[*(f"A call failed: {x}" for x in dict.fromkeys(ran.failed_calls)), *types.notes],
        )


def _next_firing(
    connection: Connection, user: str, tool: str, schedule_id: str
) -> tuple[Row[Any], Firing, str]:
    """Returns a schedule's row, its open tick or first event, and the job of that one's writes."""
    rows = ticks.schedules_of_tool(connection, user, tool)
    if (row := next((each for each in rows if each.id == schedule_id), None)) is None:
        ids = ", ".join(each.id for each in rows[:10]) or "none"
        raise NotFound(f"{tool} has no schedule with the id {schedule_id[:100]!r}. It has: {ids}.")
    if row.cron:
        firing = Firing(row.open_tick or now(), row.timezone, row.succeeded_tick)
        return row, firing, OF_FIRING + row.id
    query = select(schedule_events).filter_by(schedule_id=row.id).order_by(schedule_events.c.number)
    is_open = schedule_events.c.state.in_(OPEN_STATES)
    if (event := connection.execute(query.where(is_open).limit(1)).first()) is None:
        raise InvalidInput(
            "This schedule fires for events, and none waits or has failed. Test against past runs."
        )
    firing = Firing(event.received_at, row.timezone, row.succeeded_tick, json.loads(event.content))
    return row, firing, OF_FIRING + event.id


def _untried_events(connection: Connection, schedule_id: str) -> list[str]:
    """Says so if more events are open than the one that a dry run tries."""
    count = sum(events.count(connection, schedule_id, state) for state in OPEN_STATES)
    note = f"This is only the first of {count:,} open events. The others make their own writes."
    return [note] if count > 1 else []


def _withheld(rights: Rights) -> list[str]:
    """Names the rights that a dry run has less of than a real one."""
    notes = []
    if writable := [str(folder) for folder, may_write in rights.folders.items() if may_write]:
        notes.append(f"Changes to {', '.join(writable)} are not kept, listed or compared.")
    if rights.allow_network:
        notes.append(
            "The open network is withheld. Only HTTP requests to the hosts in `uses` get through, "
            "and only if they read."
        )
    return notes
