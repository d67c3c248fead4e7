"""Turns a tool's code into a version that can be stored: it reads, locks, imports and tries it."""

import asyncio
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from runwright.errors import InvalidInput, LimitExceeded
from runwright.gate.policy import is_in_uses
from runwright.json_values import JsonObject
from runwright.rights import MOUNT
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import cause_of, clip
from runwright.saved import code, notebook, storage, tool_run, uses
from runwright.saved.dry.results import DryRunResult
from runwright.saved.dry.run import NO_WRITING
from runwright.saved.dry.service import ToolTests
from runwright.saved.grants import grants_behind, how_to_grant
from runwright.saved.records import CallOutcome, Definition, FileSettings, NewTool
from runwright.saved.runner import Invocation, ToolRunner
from runwright.settings.saved import SavedSettings
from runwright.store.database import Database
from runwright.tools.service import Tools
from runwright.tools.source import SAVED
from runwright.unicode import to_utf8, without_surrogates
from runwright.work import current_rights, is_dry_run

# With the prefix `saved_`, a name fits the 64 characters that hosts allow an MCP tool.
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,57}")
MAX_DESCRIPTION = 4000
MAX_SCHEMA_CHARACTERS = 100_000
SHOWN_CHARACTERS = 2000
NO_JAIL = (
    "The example was not run, since with --sandbox none nothing could keep it from writing. "
    "Without uses, the tool may use what its code and the example name."
)


class _MainDescription(BaseModel, defer_build=True):
    takes: JsonObject
    gives: JsonObject | None
    docstring: str


@dataclass(frozen=True)
class Draft:
    """A tool whose code has been read and checked, but whose `uses` may still be unknown."""

    definition: Definition
    settings: FileSettings
    named: list[str]
    """The tools and hosts that its code mentions."""

    def with_uses(self, entries: list[str]) -> Definition:
        write = notebook.with_settings if self.definition.is_notebook else code.with_settings
        text = write(self.definition.code, self.settings.model_copy(update={"uses": entries}))
        return self.definition.model_copy(update={"code": text, "uses": entries})

    def warnings(self, allowed: list[str], subject: str = "The code") -> list[str]:
        missing = ", ".join(each for each in self.named if not uses.covers(allowed, each))
        advice = "which it may not use. If it needs to, save it again with uses."
        return [f"{subject} also names {missing[:SHOWN_CHARACTERS]}, {advice}"] if missing else []


@dataclass(frozen=True)
class CheckedDraft:
    """A version that is ready to be stored, and what its checks have found."""

    version: Definition
    source: str
    """Its code, before its `uses` were written in."""
    example: DryRunResult | None
    problems: list[str]
    notes: list[str]


class Drafts:
    def __init__(
        self,
        settings: SavedSettings,
        db: Database,
        tools: Tools,
        runner: ToolRunner,
        tests: ToolTests,
    ) -> None:
        self.tests = tests
        self._settings = settings
        self._db = db
        self._tools = tools
        self._runner = runner

    async def prepare(self, user: str, new: NewTool) -> tuple[Draft, list[str] | None]:
        """Read and check a tool. Also return its `uses`, unless those are left to its example."""
        # Drafting imports the code, which is a part of running it.
        async with contextlib.nullcontext() if new.example is None else self.tests.without_writes():
            draft = await self.build(user, new.name, await self.read(new))
        allowed = await self._resolve_uses(user, new, draft)
        mounts = uses.mounts_in(allowed or ()) or list(current_rights(self._runner.rights).mount)
        definition = draft.definition.model_copy(update={"mounts": mounts})
        return dataclasses.replace(draft, definition=definition), allowed

    async def check(self, user: str, new: NewTool) -> CheckedDraft:
        """Prepare a tool, check its types, and dry-run its example if a jail allows that."""
        untried, tried = None if await self.tests.has_jail() else new.example, None
        if untried is not None:
            new = dataclasses.replace(new, example=None)
        draft, allowed = await self.prepare(user, new)
        if untried is not None:
            self.check_example(new.name, draft.definition, untried)
            # The example would have shown that the code needs the hosts in its arguments.
            named = uses.named_in(new.code + json.dumps(untried), None)
            draft = dataclasses.replace(draft, named=sorted({*draft.named, *named}))
            allowed = await self._resolve_uses(user, new, draft)
        if new.example is None:
            types = await self.tests.check_types(user, {new.name: draft.definition})
            problems, notes = types.problems, types.notes + ([] if untried is None else [NO_JAIL])
        else:
            allowed, tried = await self._try_example(user, new, draft, allowed)
            problems, notes = tried.problems, tried.notes
        version = draft.with_uses(allowed or [])
        notes = notes + draft.warnings(version.uses)
        return CheckedDraft(version, draft.definition.code, tried, problems, notes)

    async def _try_example(
        self, user: str, new: NewTool, draft: Draft, allowed: list[str] | None
    ) -> tuple[list[str], DryRunResult]:
        """Dry-run a draft's example. Also return what the tool may use."""
        example = self.check_example(new.name, draft.definition, new.example or {})
        invocation = Invocation(new.name, draft.definition, allowed, example)
        tried, ran = await self.tests.dry_run(user, invocation)
        if not (tried.success or tried.stopped):
            rights = current_rights(self._runner.rights)
            flags = grants_behind(ran.error or "", draft.definition, rights, user)
            raise InvalidInput(_failure_of_example(ran, tried.problems, flags))
        if tried.stopped:
            cause = cause_of(ran.error or "", 300)
            note = f"The example didn't finish. {tried.stopped} Its error: {cause}"
            tried = tried.model_copy(update={"notes": [note, *tried.notes]})
        if allowed is None and tried.stopped:  # The code names the calls that it didn't get to.
            named = await self._resolve_uses(user, dataclasses.replace(new, example=None), draft)
            allowed = sorted({*ran.called, *(named or ())})
        return ran.called if allowed is None else allowed, tried

    async def read(self, new: NewTool) -> Draft:
        """Parse a tool, and run none of it."""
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
        if description := without_surrogates(new.description or "").strip():
            settings = settings.model_copy(update={"description": description})
        if (settings.timeout or 0) > (most := self._settings.max_cell_timeout):
            raise LimitExceeded(f"A tool's timeout is at most {most:g} s (--max-cell-timeout).")
        known = {"timeout": settings.timeout, "run_id": new.run_id}
        return Draft(definition.model_copy(update=known), settings, named)

    async def build(
        self, user: str, name: str, draft: Draft, earlier: Definition | None = None
    ) -> Draft:
        """Lock a draft's packages, preferring those of `earlier`, and add its signature."""
        definition = await self._with_locks(user, name, draft.definition, earlier)
        if not definition.is_notebook:
            definition = await self.with_signature(user, name, definition)
        description = without_surrogates(draft.settings.description or "").strip()
        settings = draft.settings
        if description == definition.description:  # The docstring says it already.
            settings = settings.model_copy(update={"description": None})
        described = {"description": (description or definition.description)[:MAX_DESCRIPTION]}
        return Draft(definition.model_copy(update=described), settings, draft.named)

    def checked_uses(self, user: str, entries: list[str]) -> list[str]:
        return uses.checked(entries, self._tools.for_user(user).server_name)

    async def _with_locks(
        self, user: str, name: str, definition: Definition, earlier: Definition | None
    ) -> Definition:
        if definition.requires_python:
            code.check_python(definition.requires_python, self._runner.locks.python)
        npm_packages = await asyncio.to_thread(notebook.npm_packages, self._settings, definition)
        if not (definition.packages or definition.is_notebook):
            return definition
        earlier = earlier or await self._db.read(storage.predecessor, user, name, definition.code)
        locks = await self._runner.locks.for_new_version(definition, npm_packages, earlier)
        return definition.model_copy(update={"locks": locks})

    async def with_signature(self, user: str, name: str, definition: Definition) -> Definition:
        """Import the module in the sandbox, and add the schemas and docstring of its `main`."""
        toolbox = self._tools.for_user(user)
        broker = Broker(user, tools=toolbox, gate=toolbox.gate)
        brief = definition.model_copy(update={"timeout": self._settings.cell_timeout})
        ran = await self._runner.run(Invocation(name, brief, [], None), broker)
        if ran.called or ran.failed_calls:
            raise InvalidInput("The code calls a tool as it is imported. Move that into main.")
        if ran.error_code == "timeout":
            raise InvalidInput("Importing the code took too long. Move its work into main.")
        if is_dry_run() and NO_WRITING.search(cause_of(ran.error or "", SHOWN_CHARACTERS)):
            raise InvalidInput(
                "The code seems to change a folder as it is imported, which it may not do while it "
                f"is checked. Move that into main.\n{clip(ran.error or '', SHOWN_CHARACTERS)}"
            )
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

    def check_example(self, name: str, definition: Definition, arguments: JsonObject) -> JsonObject:
        return tool_run.checked_arguments(self._settings, definition.unsaved(name), arguments)

    async def _resolve_uses(self, user: str, new: NewTool, draft: Draft) -> list[str] | None:
        """Return what the tool may use, including what the saved tools that it calls use.

        Return None if that is left to the example's calls.
        """
        declared = draft.settings.uses if new.uses is None else new.uses
        if declared is None and new.example is not None:
            return None
        entries = self.checked_uses(user, draft.named if declared is None else declared)
        others = (x for x in await self._db.read(storage.latest, user) if x.name != new.name)
        return with_inner_uses(
            entries, [x.uses for x in others if is_in_uses(entries, SAVED, x.name)]
        )


def with_inner_uses(entries: list[str], inner: Iterable[list[str]]) -> list[str]:
    """Add the `uses` of the saved tools that a tool calls to its own."""
    added = {entry for each in inner for entry in each}
    if not uses.mounts_in(entries):  # The tool already gets all of its saver's mounts.
        added = {entry for entry in added if not entry.startswith(MOUNT)}
    return sorted({*entries, *added})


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


def check_spelling(name: str) -> None:
    if not NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:80]!r} can't name a tool. Use a letter, then up to 57 letters, digits, _ "
            "and -, as in invoice_total."
        )


def _failure_of_example(ran: CallOutcome, problems: list[str], flags: list[str]) -> str:
    parts = ["The example failed, so nothing was saved.", clip(ran.error or "", SHOWN_CHARACTERS)]
    parts += [how_to_grant(flags)] if flags else []
    parts += [f"A call failed: {each}" for each in ran.failed_calls[:3]]
    parts += [f"The type check found: {each}" for each in problems]
    parts += [f"It had called: {', '.join(ran.called)}."] if ran.called else []
    parts += [f"It printed:\n{clip(ran.logs, SHOWN_CHARACTERS)}"] if ran.logs else []
    return "\n".join(part.rstrip() for part in parts)
