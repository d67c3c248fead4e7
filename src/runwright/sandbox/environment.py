"""Sets up a guest's Python, packages, programs and environment variables.

A guest gets none of the host's variables, unless the operator names them.
"""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import cache_from_source
from pathlib import Path

from runwright.rights import Rights
from runwright.sandbox.access import GUEST_CODE, PYTHON, library_folders, program_paths
from runwright.sandbox.node import NodeInstall
from runwright.sandbox.python import UserPython
from runwright.settings.group import MIB
from runwright.settings.sandbox import SandboxSettings

ALWAYS_PASSED = ("TZ", "TB_DISABLE_SANDBOX_CALLER")
# Many guests share the machine, and numeric libraries would each start a thread for every core.
MOST_NUMERIC_THREADS = 8
IS_SUPERVISOR = "RUNWRIGHT_SUPERVISOR"
# A set of texts has the same order in every run, so that a write that lists one is identical.
HASH_SEED = {"PYTHONHASHSEED": "0"}
ENTRY_MODULES = ("supervisor", "self_test", "plan", "kernel.pickling")
# Git commits only with an identity. A repository's own settings come before these.
GIT_DEFAULTS = "[user]\nname = runwright\nemail = runwright@localhost\n"


@dataclass(frozen=True)
class ToolNeeds:
    """What a saved tool adds to its environment. Code shares a jail only if these are equal."""

    packages: tuple[str, ...] = ()
    pins: tuple[str, ...] = ()
    """The locked versions of those packages, and of all that they need."""
    timezone: str | None = None


@dataclass(frozen=True)
class Environment:
    python: UserPython | None = None
    """With None, guests use runwright's own Python and its dependencies."""
    packages: Sequence[Path] = ()
    """Folders of packages that come before that Python's own."""
    support: Sequence[Path] = ()
    """Folders that come last, with the packages that a kernel needs and `python` lacks."""
    node: NodeInstall | None = None
    other_paths: Sequence[Path] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    timezone: str | None = None
    """The IANA name of the code's time zone. With None, it is this machine's."""

    @property
    def readable(self) -> list[Path]:
        node = program_paths(self.node.executable) if self.node else []
        python = self.python.readable if self.python else []
        zones = [_zone_folder(self.timezone)] if self.timezone else []
        return [*self.packages, *self.support, *node, *python, *zones, *self.other_paths]


def create_programs(folder: Path, environment: Environment) -> Path:
    """Makes a venv of runwright's Python, and links to the others. Gives the venv's interpreter.

    With a venv, the Pythons that a guest starts find its packages. `PYTHONPATH` would do that too,
    but would also reach into a mounted project's own venv.
    """
    venv, links = folder / "venv", folder / "bin"
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(venv)}))
    for each in (venv / "bin", site_packages, links):
        each.mkdir(parents=True)
    (venv / "pyvenv.cfg").write_text(
        f"home = {PYTHON.parent}\ninclude-system-site-packages = false\n", "utf-8"
    )
    packages = ascii([str(each) for each in environment.packages])
    lines = [
        f"import os, site; {IS_SUPERVISOR!r} in os.environ or [*map(site.addsitedir, {packages})]",
        *map(str, library_folders()),
    ]
    (site_packages / "runwright.pth").write_text("\n".join(lines), "utf-8")
    for name in ("python", "python3"):
        (venv / "bin" / name).symlink_to(PYTHON)
        if environment.python and not (environment.python.executable.parent / name).exists():
            (links / name).symlink_to(environment.python.executable)
    (folder / "gitconfig").write_text(GIT_DEFAULTS, "utf-8")
    if environment.node:
        (links / "node").symlink_to(environment.node.executable)
    return venv / "bin" / "python"


def compile_guest_imports() -> None:
    """Compiles what guests import, since they can't write bytecode and uv installs none."""
    compiled = os.path.exists(cache_from_source(str(GUEST_CODE / "kernel" / "pickling.py")))
    if not compiled and os.access(GUEST_CODE, os.W_OK):
        imports = "; ".join(f"import runwright.sandbox.guest.{name}" for name in ENTRY_MODULES)
        command = [sys.executable, "-I", "-c", imports]
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)


def guest_variables(
    settings: SandboxSettings,
    rights: Rights,
    environment: Environment,
    *,
    user: str,
    programs: Path,
    home: Path,
    temp: Path,
    modules: Sequence[Path],
) -> dict[str, str]:
    """Returns a guest's environment variables.

    `programs` is the folder that `create_programs` filled. `modules` are folders for `PYTHONPATH`.
    """
    python = environment.python
    path = [
        programs / "bin",
        *(folder / "bin" for folder in environment.packages),
        python.executable.parent if python else programs / "venv" / "bin",
        "/usr/local/bin",
        os.defpath,
    ]
    python_path = [*modules, *(environment.packages if python else [])]
    threads = str(min(os.cpu_count() or 1, MOST_NUMERIC_THREADS))
    zone = environment.timezone
    passed = (*ALWAYS_PASSED, *rights.pass_env)
    return {
        "PATH": os.pathsep.join(map(str, path)),
        **({"PYTHONPATH": os.pathsep.join(map(str, python_path))} if python_path else {}),
        "PYTHONUNBUFFERED": "1",
        **HASH_SEED,
        "HOME": str(home),
        "TMPDIR": str(temp),
        "JOBLIB_TEMP_FOLDER": str(temp),
        "USER": "guest",
        "LANG": "C.UTF-8",
        "NO_COLOR": "1",
        # Printed tables leave out the columns that don't fit.
        "COLUMNS": "200",
        "POLARS_TABLE_WIDTH": "200",
        "POLARS_FMT_MAX_COLS": "20",
        "MPLBACKEND": "agg",
        "OMP_NUM_THREADS": threads,
        "OPENBLAS_NUM_THREADS": threads,
        # DuckDB sizes itself by these. Otherwise it counts on all of the machine's memory, and
        # reads /proc/self/cgroup, which Landlock lets no child process do.
        "SLURM_MEM_PER_NODE": str(settings.memory_limit // MIB),
        "SLURM_CPUS_ON_NODE": threads,
        "GIT_CONFIG_SYSTEM": str(programs / "gitconfig"),
        # Asking macOS for its proxies can crash a process that was forked.
        **({"no_proxy": "*"} if sys.platform == "darwin" else {}),
        **environment.variables,
        **{name: os.environ[name] for name in passed if name in os.environ},
        **({"TZ": zone, "TZDIR": str(_zone_folder(zone))} if zone else {}),
        **{secret.name: secret.placeholder for secret in rights.secrets_of(user)},
        "TB_USER_ID": user,
    }


def _zone_folder(name: str) -> Path:
    """Returns a folder that has the zone's file. Without one, the C library would assume UTC."""
    from importlib.resources import files
    from zoneinfo import TZPATH

    of_system = (Path(each) for each in TZPATH if Path(each, name).is_file())
    return next(of_system, Path(str(files("tzdata.zoneinfo")))).resolve()
