"""The `runs` toolset, which has Smart Spawn's seven tools."""

from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from runwright.operations.states import ACTIVE
from runwright.runs.records import (
    Artifact,
    CreatedRun,
    Health,
    ListedRun,
    RunProgress,
    RunResult,
    RunState,
    RunStatus,
)
from runwright.runs.request import RunRequest
from runwright.server.toolset import Arguments, Call, Toolset
from runwright.server.waiting import MayWait, approval_fields, follow, outcome_fields

MAX_WAIT_SECONDS = 3600
FOLLOW_WITH = "smartspawn_run_result and wait_seconds"
RESUME_SECONDS = 1
"""How long a waiting run may take to be queued again after its approval is answered."""

toolset = Toolset(
    instructions="smartspawn_run_create asks other models; smartspawn_run_result waits for them."
)


class RunRef(Arguments):
    run_id: str


class ResultArguments(RunRef):
    include_raw: bool = Field(False, description="Add each node's output")
    wait_seconds: float = Field(0, ge=0, le=MAX_WAIT_SECONDS, description="Wait for its end")


class ListArguments(Arguments):
    status: RunStatus | None = None
    limit: int = 20
    fold: bool = Field(True, description="Empty firings in a row as one")


class ArtifactRef(RunRef):
    node_id: str = Field(description="Or `merged` for the answer, `plan` for the graph")


class ProgressOrWait(MayWait, RunProgress):
    pass


class ResultOrWait(MayWait, RunResult):
    pass


class RunList(BaseModel):
    runs: list[ListedRun]


@toolset.tool(open_world=True, starts_run=True)
async def smartspawn_run_create(call: Call, arguments: RunRequest) -> CreatedRun:
    """Have one or several models do a task. Returns at once, costs money, survives a restart."""
    return await call.app.runs.create(call.user, arguments)


@toolset.tool(read_only=True)
async def smartspawn_run_status(call: Call, arguments: RunRef) -> ProgressOrWait:
    """A run's status, progress and last event."""
    run = await call.app.runs.status(call.user, arguments.run_id)
    return ProgressOrWait(**dict(run), **await _waiting(call, run))


@toolset.tool(read_only=True)
async def smartspawn_run_result(call: Call, arguments: ResultArguments) -> ResultOrWait:
    """A run's answer (null until there is one), summary, writes, artifacts and cost."""
    return await read_run(
        call, arguments.run_id, arguments.wait_seconds, FOLLOW_WITH, arguments.include_raw
    )


@toolset.tool(destructive=True, idempotent=True)
async def smartspawn_run_cancel(call: Call, arguments: RunRef) -> RunState:
    """Stop a run and its calls in flight. A finished run stays as it is."""
    return await call.app.runs.cancel(call.user, arguments.run_id)


@toolset.tool(read_only=True)
async def smartspawn_run_list(call: Call, arguments: ListArguments) -> RunList:
    """Your runs, newest first."""
    found = await call.app.runs.recent(call.user, **dict(arguments))
    return RunList(runs=found)


@toolset.tool(read_only=True)
async def smartspawn_artifact_get(call: Call, arguments: ArtifactRef) -> Artifact:
    """One artifact of a run, with its size and SHA-256 sum."""
    return await call.app.runs.artifact(call.user, arguments.run_id, arguments.node_id)


@toolset.tool(read_only=True, open_world=True)
async def smartspawn_health(call: Call) -> Health:
    """Whether runs can work here, and what is missing."""
    return await call.app.runs.health()


async def read_run(
    call: Call, run_id: str, wait: float | None, follow_with: str, include_raw: bool = False
) -> ResultOrWait:
    """Follow a run, and give its result. `follow_with` tells the agent how to wait for longer."""
    await follow(call, partial(_outlast_approvals, call, run_id), wait, [f"run:{run_id}"])
    run = await call.app.runs.result(call.user, run_id, include_raw=include_raw)
    return ResultOrWait(**dict(run), **await _waiting(call, run, follow_with))


async def _outlast_approvals(call: Call, run_id: str) -> None:
    """Wait until the run ends, or waits for something other than an approval."""
    runs, approvals, ids = call.app.runs, call.app.approvals, (call.user, run_id)
    while await runs.wait(*ids, while_in=ACTIVE) == "waiting":
        if pending := await approvals.pending_ids(call.user, f"run:{run_id}"):
            await approvals.settled(call.user, pending)
            continue
        status = await runs.wait(*ids, RESUME_SECONDS, while_in=["waiting"])
        if status == "waiting" and not await approvals.pending_ids(call.user, f"run:{run_id}"):
            return


async def _waiting(call: Call, run: RunState, follow_with: str = FOLLOW_WITH) -> dict[str, Any]:
    if run.status != "waiting":
        return await outcome_fields(call, f"run:{run.run_id}")
    fields = await approval_fields(call, [f"run:{run.run_id}"], follow_with)
    return {name: value for name, value in fields.items() if name != "state"}
