"""Finds the user's Node, also when a desktop app starts us with a bare PATH."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from runwright.errors import Unavailable
from runwright.settings.sandbox import SandboxSettings

OLDEST_MAJOR = 20
SYSTEM_FOLDERS = ("/opt/homebrew/bin", "/usr/local/bin", "/usr/bin")
VERSION_MANAGER_FOLDERS = (
    ".nvm/versions/node/*/bin",
    ".local/share/fnm/node-versions/*/installation/bin",
    "Library/Application Support/fnm/node-versions/*/installation/bin",
    ".local/share/mise/installs/node/*/bin",
    ".asdf/installs/nodejs/*/bin",
    ".volta/tools/image/node/*/bin",
)
FIX = f"Install Node {OLDEST_MAJOR} or newer from nodejs.org, or set RUNWRIGHT_NODE to its path."


@dataclass(frozen=True)
class NodeInstall:
    executable: Path
    """The real program, behind any symlink or version manager's shim."""
    version: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, self.version.split(".")[:2]))

    @property
    def npm(self) -> Path:
        folders = (str(self.executable.parent), os.environ.get("PATH", ""))
        found = shutil.which("npm", path=os.pathsep.join(folders))
        if found is None:
            raise Unavailable(f"There is no npm beside {self.executable} or on PATH. Install npm.")
        return Path(found)


def find_node(settings: SandboxSettings) -> NodeInstall:
    too_old = None
    for program in [settings.node] if settings.node else _candidates():
        node = _identify(program)
        if node and node.release[0] >= OLDEST_MAJOR:
            return node
        too_old = too_old or node
    if too_old:
        raise Unavailable(f"Node {too_old.version} at {too_old.executable} is too old. {FIX}")
    where = f" at {settings.node}" if settings.node else ""
    raise Unavailable(f"TypeScript and JavaScript need Node, and none was found{where}. {FIX}")


def _candidates() -> Iterator[Path]:
    for folder in (*os.get_exec_path(), *SYSTEM_FOLDERS):
        yield Path(folder, "node")
    for pattern in VERSION_MANAGER_FOLDERS:
        yield from sorted(Path.home().glob(f"{pattern}/node"), reverse=True)


def _identify(program: Path) -> NodeInstall | None:
    # A missing program is not remembered, so installing Node needs no restart.
    return _ask(program) if program.is_absolute() and os.access(program, os.X_OK) else None


@cache
def _ask(program: Path) -> NodeInstall | None:
    command = [str(program), "--print", "process.versions.node + ' ' + process.execPath"]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.fullmatch(r"(\d+\.\S+) (.+)\n", os.fsdecode(answer.stdout))
    return NodeInstall(Path(found[2]).resolve(), found[1]) if found else None
