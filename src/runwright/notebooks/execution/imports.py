"""Replaces a kernel that has imported a package which an install has since changed or removed.

Python can't load another version of a module, and a mix of two versions gives wrong results.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from runwright.sandbox.access import library_folders
from runwright.sandbox.environment import Environment
from runwright.sandbox.notebook.kernel import Kernel
from runwright.sandbox.output import Output, clip
from runwright.sandbox.protocol.process import Execution
from runwright.sandbox.results import CellOutput

MODULE_IN_RECORD = re.compile(r"^([\w/]+?)(?:/__init__)?(?:\.py|(?:\.[\w-]+)?\.so),", re.MULTILINE)
NAMES_CHARACTERS = 200
# This runs in the kernel, and displays the modules that it holds in an old version.
FIND_OUTDATED = """
import sys, IPython
names = [name for name in replaced if name in sys.modules] + [
    name for name in shadowed
    if name in sys.modules and not str(getattr(sys.modules[name], "__file__", "")).startswith(own)
]
IPython.get_ipython().display_pub.publish({"text/plain": ", ".join(names)})
"""


class ChangedModules:
    """The modules that installs have changed since the kernel's last cell began."""

    def __init__(self) -> None:
        self._own = ""
        """The folder of the notebook's own packages."""
        self._replaced: set[str] = set()
        """Modules that were in that folder, and now have another version or none."""
        self._shadowed: set[str] = set()
        """Modules that are new in that folder, and have another version in the environment."""

    def __bool__(self) -> bool:
        return bool(self._replaced or self._shadowed)

    @asynccontextmanager
    async def noting(self, own: Path, environment: Environment) -> AsyncIterator[None]:
        """Note what the block changes in `own`, the folder of the notebook's packages."""
        base = environment.python.site_packages if environment.python else library_folders()
        folders = [own, *environment.packages, *base, *environment.support]
        old_versions, old_modules = await asyncio.to_thread(_survey, folders)
        yield
        versions, modules = await asyncio.to_thread(_survey, folders)
        self._own = str(own)
        for name, version in old_versions.items():
            if versions.get(name) != version:
                self._replaced |= old_modules.get(name, set())
                self._shadowed |= modules.get(name, set()) - self._replaced

    async def renew(self, kernel: Kernel, execution: Execution, live: Output) -> CellOutput:
        """End the kernel if it holds a changed module. The next cell then loads its variables.

        `execution` is for the check, and `live` gets what threads have printed meanwhile.
        """
        replaced, shadowed = sorted(self._replaced), sorted(self._shadowed)
        given = {"replaced": replaced, "shadowed": shadowed, "own": self._own}
        source = f"__import__('builtins').exec({FIND_OUTDATED!r}, {given!r})"
        found = await kernel.run(source, "cell.py", execution)
        if found.stopped:
            return found
        live.stdout.write(found.stdout.encode(errors="replace"))
        live.stderr.write(found.stderr.encode(errors="replace"))
        self._replaced.difference_update(replaced)
        self._shadowed.difference_update(shadowed)
        report = CellOutput(notice=found.notice, lost=found.lost)
        # If the check itself has failed, any of the modules may be imported.
        names = found.displays[-1].text if found.displays else ", ".join(replaced + shadowed)
        if not names:
            return report
        await kernel.exit(save=True)
        return report.with_notice(
            f"An install has changed modules that were imported: {clip(names, NAMES_CHARACTERS)}."
        )

    def forget(self) -> None:
        self._replaced.clear()
        self._shadowed.clear()


def _survey(folders: Sequence[Path]) -> tuple[dict[str, str], dict[str, set[str]]]:
    """Give the version that an import would find of each package, and its outermost modules.

    Modules are given only for the first folder, since a guest may have written the others.
    """
    versions: dict[str, str] = {}
    modules: dict[str, set[str]] = {}
    for folder in folders:
        for info in folder.glob("*.dist-info"):
            name, _, version = info.stem.lower().rpartition("-")
            versions.setdefault(name := re.sub(r"[-_.]+", "_", name), version)
            if folder == folders[0]:
                with suppress(OSError):
                    record = (info / "RECORD").read_text("utf-8", "replace")
                    found = {path.replace("/", ".") for path in MODULE_IN_RECORD.findall(record)}
                    modules[name] = {each for each in found if each.rpartition(".")[0] not in found}
    return versions, modules
