"""Plans, in runwright's sandbox."""

import os
import shutil
import sys
import textwrap
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcp_agent._client import client_for
from mcp_agent._modules import loader_for
from runwright import InvalidInput, Runwright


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

    It runs on `python_executable`, and can import the modules in `toolbox_root`.
    """
    if toolbox_root and (first_line := loader_for(Path(toolbox_root), code_body)):
        body = code_body.replace("\r\n", "\n")
        is_indented = body.lstrip("\n").startswith((" ", "\t"))
        code_body = f"{first_line}\n{textwrap.dedent(body) if is_indented else body}"
    with _client(user_id, python_executable) as client:
        ran = client.tools.run(code_body, timeout=timeout_sec)
    return SandboxResult(ran.success, ran.result, ran.logs.splitlines(), ran.error, ran.timed_out)


def _client(user: str, python: str | os.PathLike[str] | None) -> AbstractContextManager[Any]:
    """Return the shared client, or a temporary one if the plan needs another interpreter."""
    if not python or os.fspath(python) == sys.executable:
        return client_for(user)
    if not (found := shutil.which(python)):
        raise InvalidInput(f"python_executable {python} is no program. Give the path of a Python.")
    return Runwright(user=user, python=found)
