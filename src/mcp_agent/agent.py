"""The planner."""

from typing import Any, NotRequired, TypedDict, cast

from mcp_agent._client import client_for
from runwright.planner.budget import Budget

__all__ = ["Budget", "MCPTaskResult", "execute_mcp_task"]


class MCPTaskResult(TypedDict):
    success: bool
    status: str
    final_summary: str
    raw_outputs: dict[str, Any]
    budget_usage: dict[str, Any]
    cost: dict[str, Any]
    logs: list[dict[str, Any]]
    steps: list[dict[str, Any]]
    user_id: str
    run_id: str
    notebook_id: str | None
    report: NotRequired[str]
    error: NotRequired[str]
    error_code: NotRequired[str]


def execute_mcp_task(
    task: str,
    *,
    user_id: str,
    budget: Budget | None = None,
    extra_context: dict[str, Any] | None = None,
) -> MCPTaskResult:
    """Carry out a task and wait for it, from any thread. Only bad arguments raise `ValueError`."""
    with client_for(user_id) as client:
        result = client.planner.do(task, budget=budget, extra_context=extra_context)
    return cast(MCPTaskResult, result.model_dump())
