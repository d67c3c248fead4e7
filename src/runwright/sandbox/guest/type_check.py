"""Runs `ty` on a tool's code, in a folder that has only that code, `sandbox_py` and stubs."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path

NEWEST_MINOR = 15


def check(program: str, files: dict[str, str]) -> str:
    """Returns the diagnostics of the files that are no stubs, one a line."""
    modules = [name for name in files if name.endswith(".py")]
    own = (Path(__file__).parent / "sandbox_py" / "__init__.py").read_text("utf-8")
    files = {"sandbox_py/__init__.py": f"{own}\nfrom . import servers\n", "ty.toml": "", **files}
    version = f"3.{min(sys.version_info.minor, NEWEST_MINOR)}"
    options = ["--output-format=concise", f"--python-version={version}", "--exit-zero"]
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text, "utf-8")
        # With no PATH it finds no packages, whose types are slow to load and may be wrong.
        variables = {"TY_MAX_PARALLELISM": "1"}
        command = [program, "check", *options, *modules]
        return subprocess.check_output(command, cwd=folder, env=variables, encoding="utf-8")
