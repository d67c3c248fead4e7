"""Plans, in runwright's sandbox."""

import os
import sys
import warnings
from dataclasses import dataclass
from typing import Any

from mcp_agent._client import client_for


@dataclass
class SandboxResult:
    success: bool
    result: Any
    logs: list[str]
    error: str | None
    timed_out: bool


def run_python_plan(
    code_body: str,
    *,
    user_id: str,
    toolbox_root: str | os.PathLike[str] | None = None,
    timeout_sec: float = 30,
    python_executable: str | os.PathLike[str] | None = None,
) -> SandboxResult:
    """Run the body of an async function.

    `toolbox_root` is not read: the plan's `sandbox_py` is made from the user's tools as they are.
    """
    if python_executable and os.path.realpath(python_executable) != os.path.realpath(
        sys.executable
    ):
        warnings.warn(
            "python_executable is ignored: plans run on runwright's own Python. "
            "RUNWRIGHT_PLAN_PACKAGES adds packages.",
            stacklevel=2,
        )
    with client_for(user_id) as client:
        ran = client.tools.run(code_body, timeout=timeout_sec)
    return SandboxResult(ran.success, ran.result, ran.logs.splitlines(), ran.error, ran.timed_out)
