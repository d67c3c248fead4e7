"""The `saved` toolset: keep working code as a tool, and run it on a schedule with no model."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from runwright.alerts.records import Incident
from runwright.errors import InvalidInput
from runwright.json_values import OMIT_IF_EMPTY, OMIT_IF_NONE, JsonObject
from runwright.saved.dry.results import Comparison, HeldWrite
from runwright.saved.records import NewSchedule, NewTool, Schedule
from runwright.saved.reports.overview_records import ToolOverview
from runwright.server.schemas import parse_arguments
from runwright.server.toolset import Arguments, Call, Toolset
from runwright.server.toolsets.runs import ResultOrWait, read_run
from runwright.server.waiting import (
    MayWait,
    State,
    Wait,
    answer_in_time,
    code_result,
    seconds_to_wait,
)

toolset = Toolset(
    instructions="For a job that runs with no model, every morning, on a webhook or on new files, "
    "give tool_save the code and a schedule: the user is asked once. Code calls saved tools on "
    "the server `saved`."
)


class FollowableResult(MayWait):
    """The base of a result that has its other fields only once the work has finished."""

    model_config = ConfigDict(validate_by_name=True)

    state: State | None = OMIT_IF_NONE
    execution_id: str | None = Field(None, alias="executionId", exclude_if=lambda id_: id_ is None)


Result = TypeVar("Result", bound=FollowableResult)


class ToolToSave(Arguments):
    name: str
    code: str | None = None
    session_id: str | None = Field(None, alias="sessionId")
    run_id: str | None = None
    description: str | None = None
    example: JsonObject | None = Field(
        None, description="Arguments. Saved only if this dry run succeeds"
    )
    uses: list[str] | None = Field(
        None, description="SERVER.TOOL globs and host:HOST. Unset: the example's"
    )
    schedule: JsonObject | None = Field(None, description="schedule_create's arguments")
    wait: Wait = None


class Saved(FollowableResult):
    version: int | None = OMIT_IF_NONE
    signature: str | None = OMIT_IF_NONE
    uses: list[str] | None = OMIT_IF_NONE
    example_result: Any = OMIT_IF_NONE
    writes: list[HeldWrite] | None = OMIT_IF_NONE
    problems: list[str] | None = OMIT_IF_NONE
    schedule: Schedule | None = OMIT_IF_NONE
    notes: list[str] | None = OMIT_IF_NONE


class ToolRef(Arguments):
    name: str | None = None
    version: int | None = None
    run_id: str | None = None
    wait: float | None = Field(None, ge=0, description="Seconds, for run_id")


class ToolToTest(Arguments):
    name: str
    code: str | None = None
    arguments: JsonObject | None = None
    against: int | None = None


class Tested(FollowableResult):
    success: bool | None = OMIT_IF_NONE
    result: Any = None
    error: str | None = None
    stopped: str | None = OMIT_IF_NONE
    writes: list[HeldWrite] | None = OMIT_IF_NONE
    problems: list[str] | None = OMIT_IF_NONE
    logs: str | None = OMIT_IF_NONE
    notes: list[str] | None = OMIT_IF_NONE
    runs: list[Comparison] | None = OMIT_IF_NONE


class ScheduleToCreate(Arguments):
    tool: str
    cron: str | None = Field(None, description="Five fields, or six with seconds first")
    webhook: Literal["github", "stripe", "slack", "standard", "token"] | None = None
    watch: str | None = Field(None, description="Folder or glob")
    arguments: JsonObject | None = None
    timezone: str | None = Field(None, description="IANA name")


class Scheduled(FollowableResult):
    schedule_id: str | None = OMIT_IF_NONE
    next_run: datetime | None = OMIT_IF_NONE
    url: str | None = OMIT_IF_NONE
    meaning: str | None = OMIT_IF_NONE
    timezone: str | None = OMIT_IF_NONE
    notice: str | None = OMIT_IF_NONE


class ScheduleRef(Arguments):
    schedule_id: str


class ScheduleChanges(ScheduleRef):
    cron: str | None = None
    timezone: str | None = None
    arguments: JsonObject | None = None
    paused: bool | None = None
    run_now: bool | None = None


class UpdatedSchedule(Scheduled):
    """The schedule. `paused` stands for its state, since `state` is that of the call."""

    tool: str | None = OMIT_IF_NONE
    cron: str | None = OMIT_IF_NONE
    arguments: JsonObject | None = OMIT_IF_NONE
    paused: bool | None = OMIT_IF_NONE
    last_run_id: str | None = OMIT_IF_NONE
    last_status: str | None = OMIT_IF_NONE
    failures: int | None = OMIT_IF_NONE
    problem: str | None = OMIT_IF_NONE


class ScheduleList(BaseModel, defer_build=True):
    schedules: list[Schedule]
    incidents: list[Incident] = OMIT_IF_EMPTY


class SchedulesLeft(FollowableResult):
    schedules: list[Schedule] | None = OMIT_IF_NONE


@toolset.tool(destructive=True, open_world=True, task=True)
async def tool_save(call: Call, arguments: ToolToSave) -> Saved:
    """Save a tool or a new version, from one of: code, a Python module with a typed
    `async def main(...)`, a docstring and any packages in a PEP 723 block; a notebook; a finished
    agent_run. With a schedule it is a job that runs daily, every morning or on events. For items,
    `from sandbox_py import each, job, state` and
    `await each(items, async_fn, key=lambda item: item["id"])`: it skips keys that any run has
    finished, and gives the new results. Let an item raise: the rest go on, and it is retried next
    run with no write sent twice. So build writes from the item alone, not the clock. `state` is a
    JSON dict kept if a run succeeds. `job.since` and `job.scheduled_at` are the datetimes of the
    last good tick (or None) and this one."""
    app, given = call.app, arguments.model_dump(include={"description", "example", "uses"})
    sources = (arguments.code, arguments.session_id, arguments.run_id)
    if sum(map(bool, sources)) != 1:
        raise InvalidInput("Give one of code, sessionId and run_id.")
    if arguments.schedule is not None:
        when = dict(
            parse_arguments(ScheduleToCreate, {"tool": arguments.name} | arguments.schedule)
        )
        if when.pop("tool") != arguments.name:
            raise InvalidInput("The schedule is for the tool that is saved. Leave its tool out.")
        given["schedule"] = NewSchedule(**when)

    async def work() -> JsonObject:
        if arguments.run_id:
            saved = await app.planner.save(call.user, arguments.run_id, arguments.name, **given)
        else:
            code = arguments.code or await app.saved.notebook_as_file(
                call.user, str(arguments.session_id)
            )
            new = NewTool(arguments.name, code, **given)
            saved = await app.saved.save(call.user, new, by_model=True)
        return saved.model_dump()

    return await fields_in_time(call, arguments.wait, work, Saved)


@toolset.tool(read_only=True)
async def tool_get(call: Call, arguments: ToolRef) -> ToolOverview | ResultOrWait:
    """A saved tool's code, state, schedules, incidents and runs, or with run_id one firing's result
    and writes. Once a mend is saved, it catches up by itself."""
    if arguments.run_id:
        return await read_run(call, arguments.run_id, arguments.wait, "tool_get, run_id and a wait")
    if not arguments.name:
        raise InvalidInput("Give a saved tool's name, or a firing's run_id.")
    found = await call.app.saved.overview(call.user, arguments.name, arguments.version)
    return found.fitted(call.app.settings.result_limit, call.app.settings.pass_env)


@toolset.tool(read_only=True, open_world=True)
async def tool_test(call: Call, arguments: ToolToTest) -> Tested:
    """Dry-run and type-check a saved tool, or new code for it. Reads are real; writes are listed,
    not made. With against, replay that many past runs, the last failure too, and compare."""

    async def work() -> JsonObject:
        return (await call.app.saved.test(call.user, **dict(arguments))).model_dump()

    return await fields_in_time(call, None, work, Tested)


@toolset.tool(open_world=True)
async def schedule_create(call: Call, arguments: ScheduleToCreate) -> Scheduled:
    """Run a saved tool by one of cron (as every morning), webhook (`job.event.json()`, `.headers`)
    and watch (`job.event.paths`). tool_get reads its firings. Tell the user the notice."""

    async def work() -> JsonObject:
        will_serve = call.app.settings.serve_runs
        made = await call.app.schedules.create(
            call.user, **dict(arguments), by_model=True, will_serve=will_serve
        )
        return made.model_dump(exclude={"state"})

    return await fields_in_time(call, None, work, Scheduled)


@toolset.tool(destructive=True, open_world=True)
async def schedule_update(call: Call, arguments: ScheduleChanges) -> UpdatedSchedule:
    """Change, pause, resume or fire a schedule."""

    async def work() -> JsonObject:
        given = {name: value for name, value in arguments if value is not None}
        changed = await call.app.schedules.update(call.user, **given)
        return changed.model_dump(exclude={"state"}) | {"paused": changed.state == "paused"}

    return await fields_in_time(call, None, work, UpdatedSchedule)


@toolset.tool(read_only=True)
async def schedule_list(call: Call) -> ScheduleList:
    """Your schedules, with their next times and last runs, and open incidents."""
    schedules = await call.app.schedules.all(call.user)
    return ScheduleList(schedules=schedules, incidents=await call.app.incidents.open(call.user))


@toolset.tool(destructive=True)
async def schedule_delete(call: Call, arguments: ScheduleRef) -> SchedulesLeft:
    """Delete a schedule. Gives those that are left."""

    async def work() -> JsonObject:
        await call.app.schedules.delete(call.user, arguments.schedule_id, by_model=True)
        return {"schedules": await call.app.schedules.all(call.user)}

    return await fields_in_time(call, None, work, SchedulesLeft)


toolset.tool(idempotent=True)(code_result)


@toolset.resource("runwright://saved/{tool}", "text/plain")
async def saved_tool(call: Call, tool: str) -> str:
    """A saved tool's file, which tool_save takes as code."""
    return (await call.app.saved.get(call.user, tool)).code


async def fields_in_time(
    call: Call,
    wait: float | None,
    work: Callable[[], Awaitable[JsonObject]],
    shape: type[Result],
) -> Result:
    """Call `answer_in_time` for work that gives the fields of a `shape`."""
    state = None if seconds_to_wait(call, wait) is None else "finished"

    async def finish() -> Result:
        return shape.model_validate(await work() | {"state": state})

    def so_far(execution_id: str) -> Result:
        return shape.model_validate({"state": "running", "executionId": execution_id})

    return await answer_in_time(call, wait, finish, so_far)
