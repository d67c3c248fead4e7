"""Keeps a notebook's installed packages in step with the cells that list them.

The cells are the record: a machine that takes a notebook over installs from them again.
"""

import asyncio
from pathlib import Path

from pydantic import ValidationError
from sqlalchemy import Connection

from runwright.notebooks import edits, storage
from runwright.notebooks.checks import check_content
from runwright.notebooks.execution.disk import DiskLimit
from runwright.notebooks.execution.imports import ChangedModules
from runwright.notebooks.execution.services import Services
from runwright.notebooks.model import (
    PACKAGE_JSON,
    REQUIREMENTS,
    Language,
    NewCell,
    Record,
    dependency_file,
)
from runwright.sandbox.python import OWN_VERSION

INSTALLED_FILES = {REQUIREMENTS: "site-packages*/*", PACKAGE_JSON: "node_modules"}
OLD_UNTIL_NEXT_CELL = "A module that is already imported keeps its old version until the next cell."


class Stamp(Record):
    """What was last installed in a workspace."""

    listed: list[str]
    versions: list[str]


class Installer:
    def __init__(self, services: Services, user: str, notebook_id: str, disk: DiskLimit) -> None:
        self._settings = services.settings
        self._db = services.db
        self._sandbox = services.sandbox
        self._user = user
        self._id = notebook_id
        self._disk = disk
        self.changed_modules = ChangedModules()
        self._revisions: dict[str, int | None] = {}
        """The revision of each dependency cell that is installed, by filename."""
        self._locks = {PACKAGE_JSON: asyncio.Lock(), REQUIREMENTS: asyncio.Lock()}

    def is_current(self, language: Language, revision: int | None) -> bool:
        """Whether that revision of the dependency cell is installed. None stands for no cell."""
        filename = dependency_file(language)
        if filename not in self._revisions:
            root = self._sandbox.workspace(self._id).root
            if revision is not None or any(root.glob(INSTALLED_FILES[filename])):
                return False
            self._revisions[filename] = None
        return revision == self._revisions[filename]

    async def catch_up(self, language: Language, revision: int | None) -> list[str]:
        """Install what the dependency cell lists, and remove the rest. Gives the versions."""
        filename = dependency_file(language)
        async with self._locks[filename]:
            versions = await self._install(filename, [])
            self._revisions[filename] = revision
        return versions

    async def add(self, language: Language, packages: list[str]) -> list[str]:
        """Install more packages, then add them to the dependency cell. Gives all versions."""
        filename = dependency_file(language)
        async with self._locks[filename]:
            versions = await self._install(filename, packages)
            if packages:
                await self._db.write(self._record, filename, packages, versions)
            self._revisions.pop(filename, None)
        return versions

    async def pip(self, packages: list[str]) -> str:
        """Install the packages of a `%pip install`, and give the text to print."""
        versions = await self.add("python", packages)
        note = f"\n{OLD_UNTIL_NEXT_CELL}" if self.changed_modules else ""
        return f"Installed: {', '.join(versions) or 'nothing'}{note}"

    def forget(self) -> None:
        self._revisions.clear()
        self.changed_modules.forget()

    async def wait(self) -> None:
        """Wait until no install writes to the notebook's folder."""
        async with self._locks[PACKAGE_JSON], self._locks[REQUIREMENTS]:
            pass

    async def _install(self, filename: str, more: list[str]) -> list[str]:
        from runwright.notebooks import dependencies
        from runwright.sandbox.packages.install import install_node, install_python

        cell = await self._db.read(storage.find_file, self._id, filename)
        content = cell.content if cell else ""
        content = await asyncio.to_thread(dependencies.extended, filename, content, more)
        check_content(self._settings, content)
        wanted = await asyncio.to_thread(dependencies.listed, filename, content)
        workspace = self._sandbox.workspace(self._id)
        environment = await self._sandbox.notebook_environment()
        python = environment.python
        # Wheels fit one version of Python, and the home outlives an upgrade.
        version = (python.version if python else OWN_VERSION).replace(".", "")
        file = workspace.root / f".installed-cpython-{version}-{filename}"
        if (stamp := _read_stamp(file)) and stamp.listed == wanted:
            return stamp.versions
        # Taking a package off the list frees room, so that is allowed past the limit too.
        if set(wanted) - set(stamp.listed if stamp else ()):
            await self._disk.reserve(0, measure=True)
        file.unlink(missing_ok=True)
        if filename == REQUIREMENTS:
            target, base = workspace.site_packages(python), environment.packages
            async with self.changed_modules.noting(target, environment):
                versions = await install_python(
                    self._settings, wanted, target, python, base, exact=True
                )
            if not self._sandbox.is_live(self._id):
                self.changed_modules.forget()
        else:
            versions = await install_node(self._settings, wanted, workspace.root)
            if more:
                content = await asyncio.to_thread(dependencies.pinned, content, versions)
                wanted = await asyncio.to_thread(dependencies.listed, filename, content)
        if wanted:
            file.write_text(Stamp(listed=wanted, versions=versions).model_dump_json(), "utf-8")
        self._disk.forget()
        return versions

    def _record(
        self,
        connection: Connection,
        filename: str,
        packages: list[str],
        versions: list[str],
    ) -> None:
        from runwright.notebooks import dependencies

        # The cell is read again under the lock, since it may have been edited during the install.
        storage.touch(connection, self._user, self._id)
        cell = storage.find_file(connection, self._id, filename)
        content = dependencies.extended(filename, cell.content if cell else "", packages)
        if filename == PACKAGE_JSON:
            content = dependencies.pinned(content, versions)
        if cell:
            edits.update_cell(connection, self._user, self._id, cell.id, content, None)
        else:
            new = NewCell(type="code", content=content, filename=filename)
            edits.add_cell(connection, self._settings, self._user, self._id, new, 0)


def _read_stamp(file: Path) -> Stamp | None:
    try:
        return Stamp.model_validate_json(file.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
