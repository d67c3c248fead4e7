"""Keeps a notebook's installed packages in step with the cells that list them.

The cells are the record: a machine that takes a notebook over installs from them again.
"""

import asyncio
from pathlib import Path
from weakref import WeakValueDictionary

from pydantic import ValidationError
from sqlalchemy import Connection

from runwright.notebooks import storage
from runwright.notebooks.checks import check_content
from runwright.notebooks.execution.disk import DiskLimit
from runwright.notebooks.filenames import PACKAGE_JSON, REQUIREMENTS, dependency_file
from runwright.notebooks.model import Language, NewCell, Record
from runwright.sandbox.python import OWN_VERSION
from runwright.sandbox.service import Sandbox
from runwright.settings import Settings
from runwright.store.database import Database


class Stamp(Record):
    """What was last installed in a workspace."""

    listed: list[str]
    versions: list[str]


class Installer:
    def __init__(self, settings: Settings, db: Database, sandbox: Sandbox, disk: DiskLimit) -> None:
        self._settings = settings
        self._db = db
        self._sandbox = sandbox
        self._disk = disk
        self._revisions: dict[tuple[str, str], int | None] = {}
        self._locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    def is_current(self, notebook_id: str, language: Language, revision: int | None) -> bool:
        """Whether that revision of the dependency cell is installed. None stands for no cell."""
        return revision in (None, self._revisions.get((notebook_id, dependency_file(language))))

    async def catch_up(
        self, notebook_id: str, language: Language, revision: int | None
    ) -> list[str]:
        """Install what the cell lists, unless that is done. Gives the versions."""
        filename = dependency_file(language)
        async with self._lock(notebook_id, filename):
            versions = await self._install(notebook_id, filename, [])
            self._revisions[notebook_id, filename] = revision
        return versions

    async def add(
        self, user: str, notebook_id: str, language: Language, packages: list[str]
    ) -> list[str]:
        """Install more packages, and list them once that has worked. Gives all versions."""
        filename = dependency_file(language)
        async with self._lock(notebook_id, filename):
            versions = await self._install(notebook_id, filename, packages)
            if packages:
                await self._db.write(self._record, user, notebook_id, filename, packages, versions)
        return versions

    async def pip(self, user: str, notebook_id: str, packages: list[str]) -> str:
        """Serves `%pip install`."""
        versions = await self.add(user, notebook_id, "python", packages)
        return f"Installed: {', '.join(versions) or 'nothing'}"

    def forget(self, notebook_id: str) -> None:
        for filename in (PACKAGE_JSON, REQUIREMENTS):
            self._revisions.pop((notebook_id, filename), None)

    async def wait(self, notebook_id: str) -> None:
        """Until no install writes to the notebook's folder."""
        async with self._lock(notebook_id, PACKAGE_JSON), self._lock(notebook_id, REQUIREMENTS):
            pass

    def _lock(self, notebook_id: str, filename: str) -> asyncio.Lock:
        return self._locks.setdefault((notebook_id, filename), asyncio.Lock())

    async def _install(self, notebook_id: str, filename: str, more: list[str]) -> list[str]:
        from runwright.notebooks import dependencies
        from runwright.sandbox.packages.install import install_node, install_python

        cell = await self._db.read(storage.find_file, notebook_id, filename)
        content = cell.content if cell else ""
        content = await asyncio.to_thread(dependencies.extended, filename, content, more)
        check_content(self._settings, content)
        wanted = await asyncio.to_thread(dependencies.listed, filename, content)
        workspace = self._sandbox.workspace(notebook_id)
        environment = await self._sandbox.notebook_environment()
        python = environment.python
        # Wheels fit one version of Python, and the home outlives an upgrade.
        version = (python.version if python else OWN_VERSION).replace(".", "")
        file = workspace.root / f".installed-cpython-{version}-{filename}"
        if (stamp := _read_stamp(file)) and stamp.listed == wanted:
            return stamp.versions
        if wanted:
            await self._disk.reserve(notebook_id, 0, measure=True)
        file.unlink(missing_ok=True)
        if filename == REQUIREMENTS:
            target, base = workspace.site_packages(python), environment.packages
            versions = await install_python(self._settings, wanted, target, python, base)
        else:
            versions = await install_node(self._settings, wanted, workspace.root)
            if more:
                content = await asyncio.to_thread(dependencies.pinned, content, versions)
                wanted = await asyncio.to_thread(dependencies.listed, filename, content)
        if wanted:
            file.write_text(Stamp(listed=wanted, versions=versions).model_dump_json(), "utf-8")
        self._disk.forget(notebook_id)
        return versions

    def _record(
        self,
        connection: Connection,
        user: str,
        notebook_id: str,
        filename: str,
        packages: list[str],
        versions: list[str],
    ) -> None:
        from runwright.notebooks import dependencies

        # The cell is read again under the lock, since it may have been edited during the install.
        storage.touch(connection, user, notebook_id)
        cell = storage.find_file(connection, notebook_id, filename)
        content = dependencies.extended(filename, cell.content if cell else "", packages)
        if filename == PACKAGE_JSON:
            content = dependencies.pinned(content, versions)
        if cell:
            storage.update_cell(connection, user, notebook_id, cell.id, content, None)
        else:
            new = NewCell(type="code", content=content, filename=filename)
            storage.add_cell(connection, self._settings, user, notebook_id, new, 0)


def _read_stamp(file: Path) -> Stamp | None:
    try:
        return Stamp.model_validate_json(file.read_bytes())
    except (FileNotFoundError, ValidationError):
        return None
