"""Plans, in runwright's sandbox."""

import json
import os
import subprocess
import sys
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcp_agent._client import client_for
from mcp_agent._modules import loader_for
from runwright import InvalidInput, Runwright
from runwright.sandbox.access import library_folders
from runwright.settings import load_settings

ASK = (
    "import json, site, sys; "
    "print(json.dumps([sys.implementation.cache_tag, site.getsitepackages()]))"
)
ASK_SECONDS = 30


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

    It can import the modules in `toolbox_root`, and the packages of `python_executable`.
    """
    packages = _packages_of(python_executable) if python_executable else []
    setup = [
        f"__import__('sys').path[:0] = {packages!r}" if packages else "",
        loader_for(Path(toolbox_root), code_body) if toolbox_root else "",
    ]
    if first_line := "; ".join(filter(None, setup)):
        body = code_body.replace("\r\n", "\n")
        is_indented = body.lstrip("\n").startswith((" ", "\t"))
        code_body = f"{first_line}\n{textwrap.dedent(body) if is_indented else body}"
    with _reading(packages, user_id) if packages else client_for(user_id) as client:
        ran = client.tools.run(code_body, timeout=timeout_sec)
    return SandboxResult(ran.success, ran.result, ran.logs.splitlines(), ran.error, ran.timed_out)


def _reading(folders: list[str], user: str) -> Runwright:
    """A client for one plan, so that no other plan can read these folders."""
    return Runwright(user=user, mount=[*load_settings(user=user).mount, *folders])


def _packages_of(python: str | os.PathLike[str]) -> list[str]:
    """The folders of its packages that plans don't have anyway."""
    if os.fspath(python) == sys.executable:
        return []
    try:
        answer = subprocess.check_output([python, "-I", "-c", ASK], timeout=ASK_SECONDS)
        version, folders = json.loads(answer)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        cause = getattr(error, "strerror", None) or "it gave no answer"
        raise InvalidInput(f"python_executable {python} is no working Python: {cause}.") from None
    if version != sys.implementation.cache_tag:
        warnings.warn(
            f"python_executable is ignored: it is {version}, and plans run on "
            f"{sys.implementation.cache_tag}. RUNWRIGHT_PLAN_PACKAGES adds packages.",
            stacklevel=3,
        )
        return []
    found = (Path(folder).resolve() for folder in folders)
    return [str(path) for path in found if path.is_dir() and path not in library_folders()]
