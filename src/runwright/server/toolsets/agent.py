"""The `agent` toolset, which hands a whole task to the planner."""

from typing import Any

from runwright.planner.budget import Budget
from runwright.runs.records import CreatedRun
from runwright.server.toolset import Arguments, Call, Toolset

toolset = Toolset()


class AgentTask(Arguments):
    task: str
    budget: Budget | None = None
    extra_context: dict[str, Any] | None = None
    continue_run_id: str | None = None


@toolset.tool(starts_run=True, destructive=True, open_world=True)
async def agent_run(call: Call, arguments: AgentTask) -> CreatedRun:
    """Have a planner model do a whole task with the user's Slack, Gmail and MCP servers. Returns at
    once: follow it with smartspawn_run_result, whose data.notebook_id has its steps. To answer its
    question (error_code needs_input) or go on from any ended task, give continue_run_id, and your
    reply as task."""
    return await call.app.planner.submit(
        call.user,
        arguments.task,
        arguments.budget,
        arguments.extra_context,
        continue_run_id=arguments.continue_run_id,
        can_ask=True,
    )
