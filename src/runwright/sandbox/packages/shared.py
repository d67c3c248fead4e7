"""Sets of packages that many jails read, each installed once in the cache."""

import asyncio
import hashlib
from collections.abc import Sequence
from importlib.metadata import distributions
from pathlib import Path

from filelock import AsyncFileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from runwright.errors import InvalidInput, Unavailable
from runwright.sandbox.packages.install import install_python
from runwright.sandbox.python import OWN_VERSION, UserPython
from runwright.settings.sandbox import SandboxSettings

# A kernel imports these packages. Each key is the folder's name in site-packages.
KERNEL_NEEDS = {"IPython": "ipython>=8.18,<10", "cloudpickle": "cloudpickle>=3", "comm": "comm"}


async def install_shared(
    settings: SandboxSettings,
    wanted: Sequence[str],
    python: UserPython | None,
    purpose: str,
    pins: Sequence[str] = (),
) -> list[Path]:
    """Installs packages into the cache unless they are there, and returns their folder in a list.

    The list is empty if nothing is wanted. `pins` fix the versions, and `purpose` names the
    packages in errors.
    """
    if not wanted:
        return []
    folder = _folder(settings, wanted, python)
    if pins and list(pins) != await asyncio.to_thread(installed_pins, settings, wanted, python):
        folder = _folder(settings, [*wanted, "locked to", *pins], python)
    try:
        async with AsyncFileLock(folder.with_suffix(".lock")):
            if not await asyncio.to_thread(folder.exists):
                await install_python(settings, list(wanted), folder, python, pins=pins)
    except InvalidInput as error:
        fix = "\nIf a locked version is gone, run `runwright tools upgrade NAME`." if pins else ""
        raise InvalidInput(f"{purpose} could not be installed. {error}{fix}") from None
    except OSError as error:
        raise Unavailable(
            f"{purpose} can't be kept in {folder.parent}: {error.strerror}. "
            "Set RUNWRIGHT_CACHE_DIR."
        ) from None
    return [folder]


def installed_pins(
    settings: SandboxSettings, wanted: Sequence[str], python: UserPython | None
) -> list[str]:
    """Returns `name==version` for each package that an unpinned install of `wanted` has cached."""
    found = distributions(path=[str(_folder(settings, wanted, python))])
    return sorted(f"{canonicalize_name(each.name)}=={Version(each.version)}" for each in found)


async def install_kernel_needs(settings: SandboxSettings, python: UserPython) -> list[Path]:
    """Installs the kernel's packages that the user's Python lacks, in the cache and not in it."""
    missing = [
        requirement
        for name, requirement in KERNEL_NEEDS.items()
        if not any((folder / name).is_dir() for folder in python.site_packages)
    ]
    purpose = f"What a kernel needs and --python lacks ({', '.join(missing)})"
    return await install_shared(settings, missing, python, purpose)


def top_level_modules(wanted: Sequence[str], folders: Sequence[Path]) -> list[str]:
    path = list(map(str, folders))
    modules = {
        file.parts[0].removesuffix(".py")
        for requirement in wanted
        for distribution in distributions(name=Requirement(requirement).name, path=path)
        for file in distribution.files or []
        if file.parts[1:] == ("__init__.py",) or (len(file.parts) == 1 and file.suffix == ".py")
    }
    return sorted(name for name in modules if name.isidentifier())


def _folder(settings: SandboxSettings, wanted: Sequence[str], python: UserPython | None) -> Path:
    runs_on = (python.version, str(python.executable)) if python else OWN_VERSION
    key = hashlib.sha256(repr((runs_on, sorted(wanted))).encode()).hexdigest()[:16]
    return settings.cache_dir / "packages" / key
