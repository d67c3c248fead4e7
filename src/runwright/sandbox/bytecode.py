"""Compiles what guests import. They can't write bytecode, and uv installs none."""

import os
import subprocess
import sys
from importlib.util import cache_from_source

from runwright.sandbox.access import GUEST_CODE

ENTRY_MODULES = ("supervisor", "self_test", "plan", "kernel.pickling")


def compile_guest_imports() -> None:
    compiled = os.path.exists(cache_from_source(str(GUEST_CODE / "kernel" / "pickling.py")))
    if not compiled and os.access(GUEST_CODE, os.W_OK):
        imports = "; ".join(f"import runwright.sandbox.guest.{name}" for name in ENTRY_MODULES)
        command = [sys.executable, "-I", "-c", imports]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
