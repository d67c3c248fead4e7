"""The packages that the operator gives to plans, installed once and imported ahead."""

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path

from runwright.settings import Settings


@dataclass(frozen=True)
class PlanPackages:
    folder: Path
    modules: list[str]


async def install_plan_packages(settings: Settings) -> PlanPackages:
    from importlib.metadata import distributions

    from filelock import AsyncFileLock
    from packaging.requirements import Requirement

    from runwright.sandbox.packages import install_python

    wanted = sorted(settings.plan_packages)
    key = hashlib.sha256(repr((sys.implementation.cache_tag, wanted)).encode()).hexdigest()[:16]
    folder = settings.cache_dir / "plan-packages" / key
    async with AsyncFileLock(folder.with_suffix(".lock")):
        if not (folder / ".installed").exists():
            await install_python(settings, wanted, folder)
            (folder / ".installed").touch()
    modules = {
        file.parts[0].removesuffix(".py")
        for requirement in wanted
        for distribution in distributions(name=Requirement(requirement).name, path=[str(folder)])
        for file in distribution.files or []
        if file.parts[1:] == ("__init__.py",) or (len(file.parts) == 1 and file.suffix == ".py")
    }
    return PlanPackages(folder, sorted(name for name in modules if name.isidentifier()))
