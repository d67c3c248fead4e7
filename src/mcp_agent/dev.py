"""For scripts that have one user."""

import os
from typing import Any

from mcp_agent.agent import MCPTaskResult, execute_mcp_task
from runwright.settings.core import normalize_user


def resolve_dev_user(user_id: str | None = None) -> str:
    """The argument, else TB_USER_ID, else RUNWRIGHT_USER, else `dev-local`."""
    if user_id is None:
        user_id = os.environ.get("TB_USER_ID") or os.environ.get("RUNWRIGHT_USER") or "dev-local"
    return normalize_user(user_id)


def run_dev_task(task: str, *, user_id: str | None = None, **kwargs: Any) -> MCPTaskResult:
    return execute_mcp_task(task, user_id=resolve_dev_user(user_id), **kwargs)
