"""Saves code and notebooks as tools, and shows, runs and deletes them."""

import asyncio
import contextlib
import dataclasses
import json
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ValidationError
from sqlalchemy import Connection

from runwright.clock import now
from runwright.errors import InvalidInput, LimitExceeded, NotFound, RunwrightError
from runwright.gate.policy import is_in_uses
from runwright.json_values import JsonObject, check_json
from runwright.notebooks.formats import files
from runwright.notebooks.storage import read_document
from runwright.rights import MOUNT, Rights
from runwright.runs.engine.queue import QueueWriter
from runwright.runs.service import Runs
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import cause_of, clip
from runwright.saved import code, notebook, storage, ticks, tool_run, uses
from runwright.saved.consent import through_gate
from runwright.saved.dry.results import DryRunResult
from runwright.saved.dry.service import ToolTests
from runwright.saved.records import (
    CallOutcome,
    Definition,
    Deleted,
    FileSettings,
    NewTool,
    PastRun,
    SavedTool,
    SaveResult,
    Upgraded,
)
from runwright.saved.runner import Invocation, ToolRunner
from runwright.settings import Settings
from runwright.store.database import Database
from runwright.tools.service import Tools
from runwright.tools.source import SAVED
from runwright.unicode import to_utf8, without_surrogates
from runwright.work import current_rights

# With the prefix `saved_`, a name fits the 64 characters that hosts allow an MCP tool.
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,57}")
MAX_DESCRIPTION = 4000
MAX_SCHEMA_CHARACTERS = 100_000
MAX_LISTED = 1000
SHOWN_CHARACTERS = 2000


class _MainDescription(BaseModel, defer_build=True):
    takes: JsonObject
    gives: JsonObject | None
    docstring: str


@dataclass(frozen=True)
class _Draft:
    """A tool whose code has been read and checked, but whose `uses` may still be unknown."""

    definition: Definition
    settings: FileSettings
    named: list[str]
    """The tools and hosts that its code mentions."""

    def with_uses(self, entries: list[str]) -> Definition:
        write = notebook.with_settings if self.definition.is_notebook else code.with_settings
        text = write(self.definition.code, self.settings.model_copy(update={"uses": entries}))
        return self.definition.model_copy(update={"code": text, "uses": entries})


class SavedTools:
    """Manages each user's saved tools. Another user's tool looks like one that doesn't exist."""

    def __init__(
        self,
        settings: Settings,
        db: Database,
        tools: Tools,
        runs: Runs,
        runner: ToolRunner,
        tests: ToolTests,
        broker_for: Callable[[str], Broker],
    ) -> None:
        self._tests = tests
        self._settings = settings
        self._db = db
        self._tools = tools
        self._runs = runs
        self._runner = runner
        self._broker_for = broker_for

    async def check_name(self, user: str, name: str) -> None:
        """Raise if the name is invalid, or if the user has no room for it."""
        _check_spelling(name)
        await self._db.read(storage.check_room, self._settings, user, name)

    async def inspect(self, user: str, new: NewTool) -> Definition:
        """Check a tool without saving it: install its packages, and import it with no tools."""
        return (await self._draft(user, new)).definition

    async def trial(
        self, user: str, source: str, arguments: JsonObject, broker: Broker
    ) -> CallOutcome:
        """Runs code that isn't saved, with all of the broker's rights and an empty state."""
        draft = await self._draft(user, NewTool("draft", source))
        arguments = self._check_example("draft", draft.definition, arguments)
        return await self._runner.run(
            Invocation("draft", draft.definition, None, arguments), broker
        )

    async def test(
        self,
        user: str,
        name: str,
        *,
        code: str | None = None,
        arguments: JsonObject | None = None,
        against: int | None = None,
        uses: list[str] | None = None,
    ) -> DryRunResult:
        """Try a tool, or `code` in its place, with no write: now, or `against` so many past runs.

        `uses` overrides that of `code`, which without either may use all that the caller may.
        """
        if against is not None and arguments:
            raise InvalidInput("Give arguments or against, since past runs have their own.")
        if code is None:
            tool = await self.get(user, name)
            await self._tools.for_user(user).check_saved(tool.name)
            invocation = Invocation.of(tool, {})
        else:
            _check_spelling(name)
            with contextlib.suppress(NotFound):
                name = (await self.get(user, name)).name
            draft, allowed = await self._prepare(user, NewTool(name, code, example={}, uses=uses))
            invocation = Invocation(name, draft.definition, allowed, {})
        if against is not None:
            return await self._tests.against_past(user, invocation, against)
        given = self._check_example(invocation.name, invocation.definition, arguments or {})
        result, _ = await self._tests.dry_run(
            user, dataclasses.replace(invocation, arguments=given)
        )
        return result

    async def save(
        self, user: str, new: NewTool, *, by_model: bool = False, broker: Broker | None = None
    ) -> SaveResult:
        """Save a new version of a tool. If it has an example, a dry run of that must succeed first.

        A save `by_model` passes `broker`'s gate, where it may need approval.
        """
        await self.check_name(user, new.name)
        draft, declared = await self._prepare(user, new)
        allowed, tried = await self._try(user, new, draft, declared)
        mounts, broker = draft.definition.mounts, broker or self._broker_for(user)
        if not by_model:
            return await self._save(user, new, draft, allowed, tried, by_model=False)

        schedules = await self._db.read(ticks.schedules_reaching, user, new.name)
        ticks.check_rights(schedules, self._rights())
        shown = {
            "name": new.name,
            "description": draft.definition.description,
            "uses": allowed,
            **({"mounts": mounts} if mounts else {}),
            **({} if new.example is None else {"example": new.example}),
            **({"problems": tried.problems} if tried.problems else {}),
            **({"schedules": [f"{s.tool}: {s.cron}" for s in schedules]} if schedules else {}),
            "code": draft.definition.code,
        }
        save = partial(self._save, user, new, draft, allowed, tried, by_model=True)
        return await through_gate(broker, "tool_save", shown, save, SaveResult)

    async def upgrade(self, user: str, name: str) -> Upgraded:
        """Adds a version with the same code and the newest packages that fit, if any are newer."""
        tool = await self.get(user, name)
        npm_packages = await asyncio.to_thread(notebook.npm_packages, self._settings, tool)
        renewed = await self._runner.locks.renew(user, tool, npm_packages)
        before = {version for lock in tool.locks for version in lock.versions}
        after = {version for lock in renewed for version in lock.versions}
        if before != after:
            fields = {field: getattr(tool, field) for field in Definition.model_fields}
            new = Definition(**fields | {"locks": renewed})
            if not new.is_notebook:  # A package may have broken its import, or changed its types.
                new = await self._with_signature(user, tool.name, new)
                new = new.model_copy(update={"description": tool.description})
            tool = await self._db.write(storage.add_upgrade, self._settings, user, tool, new)
        changes = {"removed": sorted(before - after), "added": sorted(after - before)}
        return Upgraded(name=tool.name, version=tool.version, **changes)

    async def read_file(self, path: str | Path) -> tuple[str, str]:
        """Read a Python file or a notebook. Return the tool name that it suggests, and its code."""
        path = files.full_path(path)
        name = path.name.partition(".")[0].replace(" ", "_")
        if path.is_dir() or path.suffix.lower() == ".ipynb":
            return name, notebook.as_file(await asyncio.to_thread(files.load, self._settings, path))
        return name, await asyncio.to_thread(code.read_source, path, self._settings.source_limit)

    async def notebook_as_file(self, user: str, notebook_id: str) -> str:
        """Return a stored notebook as the code of a `NewTool`."""
        return notebook.as_file(await self._db.read(read_document, user, notebook_id, "srcmd"))

    async def latest(self, user: str) -> list[SavedTool]:
        """List the latest version of each tool, sorted by name."""
        return await self._db.read(storage.latest, user)

    async def get(self, user: str, name: str, version: int | None = None) -> SavedTool:
        return await self._db.read(storage.find, user, name, version)

    async def versions(self, user: str, name: str, limit: int = 100) -> list[SavedTool]:
        """List a tool's versions, newest first."""
        return await self._db.read(storage.versions, user, name, _check_limit(limit))

    async def delete(self, user: str, name: str) -> Deleted:
        """Delete a tool with its versions, state and schedules, and cancel its runs."""
        return await self._db.write(storage.remove, user, name)

    async def state(self, user: str, name: str) -> JsonObject:
        return await self._db.read(storage.read_state, user, (await self.get(user, name)).name)

    async def set_state(self, user: str, name: str, state: JsonObject) -> None:
        try:
            check_json(state)
        except InvalidInput:
            raise InvalidInput('A state is a JSON object, such as {"last_id": 17}.') from None
        if len(json.dumps(state)) > (limit := self._settings.saved_state_limit):
            raise LimitExceeded(
                f"A state has at most {limit.human_readable()} (--saved-state-limit)."
            )
        await self._db.write(storage.replace_state, user, name, state)

    async def start(
        self,
        user: str,
        name: str,
        arguments: JsonObject,
        *,
        version: int | None = None,
        max_usd: float | None = None,
    ) -> str:
        """Queues a run of the tool, and gives its id."""
        settings, tool = self._settings, await self.get(user, name, version)
        await self._tools.for_user(user).check_saved(tool.name)
        given = tool_run.checked_arguments(settings, tool, arguments)

        def submit(queue: QueueWriter) -> str:
            return tool_run.submit(queue, settings, user, tool, given, self._rights(), max_usd)

        run_id = await self._runs.write_queue(submit)
        self._runs.offer(run_id)
        return run_id

    async def history(
        self,
        user: str,
        name: str,
        limit: int = 50,
        schedule_id: str | None = None,
        *,
        fold: bool = False,
    ) -> list[PastRun]:
        """List a tool's runs, newest first."""
        limit = _check_limit(limit)
        return await self._db.read(storage.history, user, name, limit, schedule_id, fold)

    def changes(self, user: str) -> AsyncIterator[None]:
        """Yields at once, then when a tool may have been saved or deleted."""
        return self._db.changes(storage.topic(user), every=30)

    def _rights(self) -> Rights:
        return current_rights(self._runs.router.rights)

    async def _prepare(self, user: str, new: NewTool) -> tuple[_Draft, list[str] | None]:
        """Read and check a tool. Also return its `uses`, unless those are left to its example."""
        # Drafting imports the code, which is a part of running it.
        async with (
            contextlib.nullcontext() if new.example is None else self._tests.without_writes()
        ):
            draft = await self._draft(user, new)
        allowed = await self._resolve_uses(user, new, draft)
        mounts = uses.mounts_in(allowed or ()) or list(self._rights().mount)
        definition = draft.definition.model_copy(update={"mounts": mounts})
        return dataclasses.replace(draft, definition=definition), allowed

    async def _try(
        self, user: str, new: NewTool, draft: _Draft, allowed: list[str] | None
    ) -> tuple[list[str], DryRunResult]:
        """Check a draft's types, and dry-run its example. Also return what the tool may use."""
        if new.example is None:
            types = await self._tests.check_types(user, new.name, draft.definition)
            return allowed or [], DryRunResult(success=True, **vars(types))
        example = self._check_example(new.name, draft.definition, new.example)
        invocation = Invocation(new.name, draft.definition, allowed, example)
        tried, ran = await self._tests.dry_run(user, invocation)
        if not (tried.success or tried.stopped):
            raise InvalidInput(_failure_of_example(ran, tried.problems))
        if tried.stopped:
            cause = cause_of(ran.error or "", 300)
            note = f"The example didn't finish. {tried.stopped} Its error: {cause}"
            tried = tried.model_copy(update={"notes": [note, *tried.notes]})
        if allowed is None and tried.stopped:  # The code names the calls that it didn't get to.
            named = await self._resolve_uses(user, dataclasses.replace(new, example=None), draft)
            allowed = sorted({*ran.called, *(named or ())})
        return ran.called if allowed is None else allowed, tried

    async def _draft(self, user: str, new: NewTool) -> _Draft:
        if len(to_utf8(new.code)) > (limit := self._settings.source_limit):
            raise LimitExceeded(
                f"The tool is larger than {limit.human_readable()} (--source-limit). Split it."
            )
        text = code.tidied(new.code)
        if notebook.is_notebook(text):
            definition, settings, named = await asyncio.to_thread(
                notebook.read_notebook, self._settings, text
            )
        else:
            definition, settings, named = await asyncio.to_thread(_read_module, text)
        definition = await self._with_locks(user, new.name, definition)
        if not definition.is_notebook:
            definition = await self._with_signature(user, new.name, definition)
        description = without_surrogates(new.description or settings.description or "").strip()
        if description and description != definition.description:
            settings = settings.model_copy(update={"description": description})
        if (settings.timeout or 0) > (most := self._settings.max_cell_timeout):
            raise LimitExceeded(f"A tool's timeout is at most {most:g} s (--max-cell-timeout).")
        known = {
            "description": (description or definition.description)[:MAX_DESCRIPTION],
            "timeout": settings.timeout,
            "run_id": new.run_id,
        }
        return _Draft(definition.model_copy(update=known), settings, named)

    async def _with_locks(self, user: str, name: str, definition: Definition) -> Definition:
        if definition.requires_python:
            code.check_python(definition.requires_python, self._runner.locks.python)
        npm_packages = await asyncio.to_thread(notebook.npm_packages, self._settings, definition)
        if not (definition.packages or definition.is_notebook):
            return definition
        earlier = await self._db.read(storage.predecessor, user, name, definition.code)
        locks = await self._runner.locks.for_new_version(definition, npm_packages, earlier)
        return definition.model_copy(update={"locks": locks})

    async def _with_signature(self, user: str, name: str, definition: Definition) -> Definition:
        """Import the module in the sandbox, and add the schemas and docstring of its `main`."""
        toolbox = self._tools.for_user(user)
        broker = Broker(user, tools=toolbox, gate=toolbox.gate)
        brief = definition.model_copy(update={"timeout": self._settings.cell_timeout})
        ran = await self._runner.run(Invocation(name, brief, [], None), broker)
        if ran.called or ran.failed_calls:
            raise InvalidInput("The code calls a tool as it is imported. Move that into main.")
        if ran.error_code == "timeout":
            raise InvalidInput("Importing the code took too long. Move its work into main.")
        if not ran.success:
            intro = "" if ran.error_code == "invalid_input" else "The code can't be imported.\n"
            raise InvalidInput(intro + clip(ran.error or "", SHOWN_CHARACTERS))
        try:
            found = _MainDescription.model_validate(ran.result)
        except ValidationError:
            raise InvalidInput("The code exits as it is imported. Move that into main.") from None
        if len(json.dumps([found.takes, found.gives])) > MAX_SCHEMA_CHARACTERS:
            raise LimitExceeded(f"The schema of main is over {MAX_SCHEMA_CHARACTERS:,} characters.")
        parts = {"input_schema": found.takes, "output_schema": found.gives}
        return definition.model_copy(update=parts | {"description": found.docstring.strip()})

    def _check_example(
        self, name: str, definition: Definition, arguments: JsonObject
    ) -> JsonObject:
        unsaved = SavedTool(**dict(definition) | {"name": name, "version": 0, "created_at": now()})
        return tool_run.checked_arguments(self._settings, unsaved, arguments)

    async def _resolve_uses(self, user: str, new: NewTool, draft: _Draft) -> list[str] | None:
        """Return what the tool may use, including what the saved tools that it calls use.

        Return None if that is left to the example's calls.
        """
        declared = draft.settings.uses if new.uses is None else new.uses
        if declared is None and new.example is not None:
            return None
        server_name = self._tools.for_user(user).server_name
        entries = uses.checked(draft.named if declared is None else declared, server_name)
        others = [each for each in await self.latest(user) if each.name != new.name]
        inner = (each.uses for each in others if is_in_uses(entries, SAVED, each.name))
        added = {entry for each in inner for entry in each}
        if not uses.mounts_in(entries):  # The tool already gets all of its saver's mounts.
            added = {entry for entry in added if not entry.startswith(MOUNT)}
        return sorted({*entries, *added})

    async def _save(
        self,
        user: str,
        new: NewTool,
        draft: _Draft,
        allowed: list[str],
        tried: DryRunResult,
        *,
        by_model: bool,
    ) -> SaveResult:
        def store(connection: Connection, definition: Definition) -> tuple[SavedTool, bool]:
            tool, is_new = storage.add_version(
                connection, self._settings, user, new.name, definition
            )
            if by_model:  # Check again: a schedule may have been made during the approval.
                schedules = ticks.schedules_reaching(connection, user, new.name)
                ticks.check_rights(schedules, self._rights())
            return tool, is_new

        tool, is_new = await self._db.write(store, draft.with_uses(allowed))
        notes = [] if is_new else [f"Version {tool.version} is the same, so there is no new one."]
        if not is_new and tool.locks:
            notes[0] += f" For newer packages: `runwright tools upgrade {tool.name}`."
        return SaveResult(
            name=tool.name,
            version=tool.version,
            signature=tool.signature,
            uses=tool.uses,
            example_result=tool_run.shortened(tried.result, SHOWN_CHARACTERS),
            writes=None if new.example is None else tried.writes,
            problems=tried.problems,
            notes=notes + tried.notes + await self._warnings(user, tool, draft),
        )

    async def _warnings(self, user: str, tool: SavedTool, draft: _Draft) -> list[str]:
        notes = []
        if missing := [each for each in draft.named if not uses.covers(tool.uses, each)]:
            notes.append(
                f"The code also names {', '.join(missing)[:SHOWN_CHARACTERS]}, which it may not "
                "use. If it needs to, save it again with uses."
            )
        for schedule in await self._db.read(ticks.schedules_of_tool, user, tool.name):
            try:
                tool_run.checked_arguments(self._settings, tool, json.loads(schedule.arguments))
            except RunwrightError as error:
                notes.append(f"The schedule {schedule.id} will fail with this version. {error}")
        if not self._tools.for_user(user).is_saved(SAVED):
            notes.append("You have a server named saved, so only schedules and /saved can run it.")
        return notes[:20]


def _read_module(text: str) -> tuple[Definition, FileSettings, list[str]]:
    tree = code.check_code(text)
    packages, requires_python, settings = code.read_block(text)
    definition = Definition(
        code=text,
        description="",
        input_schema={},
        packages=packages,
        requires_python=requires_python,
    )
    return definition, settings, uses.named_in(text, tree)


def _check_spelling(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:80]!r} can't name a tool. Use a letter, then up to 57 letters, digits, _ "
            "and -, as in invoice_total."
        )


def _failure_of_example(ran: CallOutcome, problems: list[str]) -> str:
    parts = ["The example failed, so nothing was saved.", clip(ran.error or "", SHOWN_CHARACTERS)]
    parts += [f"A call failed: {each}" for each in ran.failed_calls[:3]]
    parts += [f"The type check found: {each}" for each in problems]
    parts += [f"It had called: {', '.join(ran.called)}."] if ran.called else []
    parts += [f"It printed:\n{clip(ran.logs, SHOWN_CHARACTERS)}"] if ran.logs else []
    return "\n".join(part.rstrip() for part in parts)


def _check_limit(limit: int) -> int:
    if not 1 <= limit <= MAX_LISTED:
        raise InvalidInput(f"Give a limit from 1 to {MAX_LISTED:,}.")
    return limit
