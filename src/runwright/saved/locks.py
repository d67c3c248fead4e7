"""Locks a saved tool's packages, so that a version always runs with the same ones.

What a tool lists is locked when it is saved. Anything else is locked when it is first needed: a
cell's `%pip install`, and the packages of a version that was stored without a lock.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from runwright.errors import InvalidInput, LimitExceeded
from runwright.sandbox.python import UserPython, find_python
from runwright.saved import storage
from runwright.saved.records import Definition, Installer, PackageLock, SavedTool
from runwright.settings.sandbox import SandboxSettings
from runwright.store.database import Database
from runwright.work import is_dry_run

MAX_LOCKS = 100


class Locks:
    def __init__(self, settings: SandboxSettings, db: Database) -> None:
        self._settings = settings
        self._write = db.retrying(db.write)

    @property
    def python(self) -> UserPython | None:
        """The Python that runs tools. None stands for runwright's own."""
        return find_python(self._settings)

    async def for_new_version(
        self, definition: Definition, npm_packages: list[str], earlier: Definition | None
    ) -> list[PackageLock]:
        """Locks what the code lists. The earlier version's packages stay wherever they fit."""
        kept = earlier.locks if earlier else []
        installed = await self._installed(earlier) if earlier else []
        locks = []
        for installer, wanted in _listed(definition, npm_packages):
            same = earlier.lock_of(installer, wanted) if earlier else None
            locks.append(same or await self._resolve(installer, wanted, kept, installed))
        of_cells = (each for each in kept if each.installer == "%pip")
        return [*locks, *(each for each in of_cells if each.wanted[0] in definition.code)]

    async def renew(self, user: str, tool: SavedTool, npm_packages: list[str]) -> list[PackageLock]:
        """Return new locks for the tool, at the newest versions that fit. Its stored locks stay."""
        for installer, wanted in _listed(tool, npm_packages):
            await self.get(user, tool, installer, wanted)
        renewed: list[PackageLock] = []
        for each in tool.locks:
            renewed.append(await self._resolve(each.installer, each.wanted, renewed))
        return renewed

    async def get(
        self, user: str, definition: Definition, installer: Installer, wanted: list[str]
    ) -> PackageLock:
        """The lock of these packages. One that is missing is made and added to the definition."""
        if found := definition.lock_of(installer, wanted):
            return found
        if len(definition.locks) >= MAX_LOCKS:
            raise LimitExceeded(
                f"A tool runs at most {MAX_LOCKS} different `%pip install` lines. "
                "List its packages in requirements.txt."
            )
        installed = await self._installed(definition) if installer == "uv" else []
        if installed:  # They are taken as they are, which needs no registry.
            lock = PackageLock(installer=installer, wanted=wanted, versions=installed)
        else:
            lock = await self._resolve(installer, wanted, definition.locks)
        if isinstance(definition, SavedTool):
            if is_dry_run():  # The first real run decides the lock of a stored version.
                return lock
            lock = await self._write(storage.add_lock, user, definition, lock)
        if not definition.lock_of(installer, wanted):
            definition.locks.append(lock)
        return lock

    async def _installed(self, definition: Definition) -> list[str]:
        """The versions that a definition without a lock has been running with on this machine."""
        if not definition.packages or definition.lock_of("uv", definition.packages):
            return []
        from runwright.sandbox.packages.shared import installed_pins

        arguments = (self._settings, definition.packages, self.python)
        return await asyncio.to_thread(installed_pins, *arguments)

    async def _resolve(
        self,
        installer: Installer,
        wanted: list[str],
        preferred: Sequence[PackageLock],
        installed: Sequence[str] = (),
    ) -> PackageLock:
        from runwright.sandbox.packages import locks

        tree: dict[str, Any] = {}
        try:
            if installer == "npm":
                earlier = next((each.npm_lock for each in preferred if each.npm_lock), {})
                tree = await locks.lock_node(self._settings, wanted, earlier)
                versions = locks.node_versions(tree)
            else:
                pins = [pin for each in preferred if not each.npm_lock for pin in each.versions]
                pins += installed
                versions = await locks.lock_python(self._settings, wanted, self.python, pins)
        except InvalidInput as error:
            raise InvalidInput(f"The tool's packages could not be installed. {error}") from None
        return PackageLock(installer=installer, wanted=wanted, versions=versions, npm_lock=tree)


def _listed(definition: Definition, npm_packages: list[str]) -> list[tuple[Installer, list[str]]]:
    both: dict[Installer, list[str]] = {"uv": definition.packages, "npm": npm_packages}
    return [(installer, wanted) for installer, wanted in both.items() if wanted]
