"""Writes a user's jobs to a folder. It changes only the files whose content has changed."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import Connection

from runwright.errors import Conflict, InvalidInput
from runwright.json_values import canonical
from runwright.rights import Rights
from runwright.saved import code, notebook, storage
from runwright.saved.job_files import formats
from runwright.saved.job_files.hiding import SecretHider, has_mark
from runwright.saved.job_files.records import Exported, LockFile, RulesFile, ToolFiles
from runwright.saved.job_files.stored import read_jobs
from runwright.saved.records import FileSettings, SavedTool
from runwright.settings.saved import SavedSettings
from runwright.unicode import to_utf8

USE_FORCE = "Nothing was written. To export all the same, add --force (force=True)."
SEEN_FOLDER = "exported"


@dataclass(frozen=True)
class SeenFiles:
    """Remembers what has been exported or applied, so that an export overwrites no other edit.

    It keeps an empty file in the home for each content, named by its hash.
    """

    home: Path
    user: str

    def has(self, content: BaseModel) -> bool:
        return not content.model_dump(exclude_defaults=True) or self._mark(content).exists()

    def add(self, contents: Iterable[BaseModel]) -> None:
        (self.home / SEEN_FOLDER).mkdir(exist_ok=True)
        for content in contents:
            if not self.has(content):
                self._mark(content).touch()

    def _mark(self, content: BaseModel) -> Path:
        text = self.user + canonical(content.model_dump(mode="json"))
        return self.home / SEEN_FOLDER / hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass
class FolderExport:
    """One export. It checks every file before it writes the first."""

    connection: Connection
    settings: SavedSettings
    rights: Rights
    user: str
    folder: Path
    force: bool
    _texts: dict[Path, str | None] = field(default_factory=dict)
    """The files to write, and with None those to remove."""
    _contents: list[BaseModel] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)

    def run(self, *, with_state: bool, prune: bool) -> Exported:
        jobs = read_jobs(self.connection, self.user, with_state)
        hider = SecretHider(self.connection, self.settings.home, self.rights, self.user)
        names = [tool.name for tool in jobs.tools]
        by_spelling = {name.lower(): name for name in names}
        if twin := next((name for name in names if by_spelling[name.lower()] != name), None):
            raise InvalidInput(
                f"Many file systems can't tell the tools {twin} and {by_spelling[twin.lower()]} "
                "apart. Save one under another name, and delete it under this one."
            )
        present, _ = formats.list_files(self.folder)
        for tool in jobs.tools:
            self._add_tool(tool, present.pop(tool.name, {}), hider)
        rules = RulesFile.model_construct(rules=[hider.hidden(each) for each in jobs.rules])
        self._add_data(self.folder / formats.RULES, rules, any(map(has_mark, rules.rules)))
        if prune:
            self._texts |= {path: None for each in present.values() for path in each.values()}
        elif present:
            self._notes.append(
                f"The folder also has {', '.join(present)}, which you have not saved. "
                "`apply` would save that, and `export --prune` removes it."
            )
        written, removed = self._write()
        SeenFiles(self.settings.home, self.user).add(self._contents)
        return Exported(
            folder=self.folder, tools=names, written=written, removed=removed, notes=self._notes
        )

    def _add_tool(self, tool: ToolFiles, present: dict[str, Path], hider: SecretHider) -> None:
        base = self.folder / formats.TOOLS / tool.name
        source, text = base.with_name(tool.filename), tool.code.rstrip("\n") + "\n"
        for path in (present[ending] for ending in formats.CODE if ending in present):
            self._check_is_saved(tool, path)
            self._texts[path] = None
        self._texts[source] = text
        self._check_secrets(source, hider.line_with_secret(text, guesses=True))

        schedules = [hider.hidden(each) for each in tool.job.schedules]
        rules = [hider.hidden(each) for each in tool.job.rules]
        job = tool.job.model_copy(update={"schedules": schedules, "rules": rules})
        has_marks = any(map(has_mark, schedules)) or any(map(has_mark, rules))
        self._add_data(base.with_suffix(formats.JOB), job, has_marks)
        self._add_data(base.with_suffix(formats.LOCK), LockFile(locks=tool.locks))
        if tool.state is not None:
            path = base.with_suffix(formats.STATE)
            self._add_data(path, hider.without_credentials(tool.state))
            text = self._texts.get(path) or ""
            self._check_secrets(path, hider.line_with_secret(text, guesses=False))
            if line := hider.line_with_secret(text, guesses=True):
                self._notes.append(f"{path} may have a secret on line {line}. Keep it out of git.")

    def _add_data(self, path: Path, content: BaseModel, has_marks: bool = False) -> None:
        """Plans a file. One that already says the same stays as it is, with its comments."""
        text = formats.as_text(content, path.name)
        if has_marks:
            self._notes.append(f"{path} has [redacted] in the place of what looks like a secret.")
        self._contents.append(content)
        if path.exists():
            try:
                present = formats.read_file(path, type(content))
                if formats.as_text(present, path.name) == text:
                    return
                if not SeenFiles(self.settings.home, self.user).has(present):
                    raise Conflict(f"{path} has edits that were never applied. Apply them first.")
            except InvalidInput as error:
                if not self.force:
                    raise Conflict(f"{error} {USE_FORCE}") from None
        self._texts[path] = text if content.model_dump(exclude_defaults=True) else None

    def _check_is_saved(self, tool: ToolFiles, path: Path) -> None:
        """Refuses to replace code that no version has."""
        if self.force:
            return
        with contextlib.suppress(InvalidInput):
            text = code.tidied(code.read_source(path, self.settings.source_limit))
            if text.strip() == tool.code.strip():
                return
            most = self.settings.max_saved_versions
            versions = storage.versions(self.connection, self.user, tool.name, most)
            if any(_is_source_of(text, each) for each in versions):
                return
        raise Conflict(f"{path} has edits that were never saved. Apply them first. {USE_FORCE}")

    def _check_secrets(self, path: Path, line: int | None) -> None:
        if line and not self.force:
            raise Conflict(
                f"{path} would have what looks like a secret on line {line}. Take it out of the "
                f"tool, and give it with --secret or --pass-env. {USE_FORCE}"
            )

    def _write(self) -> tuple[list[str], list[str]]:
        written, removed = [], []
        try:
            (self.folder / formats.TOOLS).mkdir(parents=True, exist_ok=True)
            for path, text in self._texts.items():
                name = path.relative_to(self.folder).as_posix()
                before = path.read_bytes().replace(b"\r\n", b"\n") if path.exists() else None
                if text is None and before is not None:
                    path.unlink()
                    removed.append(name)
                elif text is not None and before != to_utf8(text):
                    _replace(path, text)
                    written.append(name)
        except OSError as error:
            raise InvalidInput(
                f"Can't write {error.filename or self.folder}: {error.strerror}."
            ) from None
        return sorted(written), sorted(removed)


def _is_source_of(text: str, version: SavedTool) -> bool:
    """Says whether saving the text gave this version, which has its `uses` written in."""
    if version.is_notebook:
        return len({notebook.with_settings(x, FileSettings()) for x in (text, version.code)}) == 1
    return code.with_settings(text, FileSettings(uses=version.uses)).strip() == version.code.strip()


def _replace(path: Path, text: str) -> None:
    """Writes a file whole or not at all. Only its owner may read a state."""
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        (new := Path(folder, path.name)).write_bytes(to_utf8(text))
        if path.name.endswith(formats.STATE):
            new.chmod(0o600)
        os.replace(new, path)
