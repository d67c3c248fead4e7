"""The variables that a guest sees: none of the host's, unless the operator names them."""

import os
from pathlib import Path

from runwright.sandbox.access import library_folders
from runwright.sandbox.scratch import Scratch
from runwright.settings import Settings

ALWAYS_PASSED = ("TZ", "TB_DISABLE_SANDBOX_CALLER")
# Numeric libraries reserve memory for a thread on each core, and that counts toward the limit.
MOST_NUMERIC_THREADS = 8


def guest_environment(
    settings: Settings, scratch: Scratch, user: str, home: Path | None, packages: Path | None
) -> dict[str, str]:
    own = [packages] if packages else []
    programs = [scratch.programs, *(folder / "bin" for folder in own), "/usr/local/bin", os.defpath]
    threads = str(min(os.cpu_count() or 1, MOST_NUMERIC_THREADS))
    passed = (*ALWAYS_PASSED, *settings.pass_env)
    return {
        "PATH": os.pathsep.join(map(str, programs)),
        "PYTHONPATH": os.pathsep.join(map(str, [*own, *library_folders()])),
        "PYTHONUNBUFFERED": "1",
        "HOME": str(home or scratch.temp),
        "TMPDIR": str(scratch.temp),
        "USER": "guest",
        "LANG": "C.UTF-8",
        "NO_COLOR": "1",
        "MPLBACKEND": "agg",
        "OMP_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": threads,
        **{name: os.environ[name] for name in passed if name in os.environ},
        "TB_USER_ID": user,
    }
