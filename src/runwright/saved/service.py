"""Saves code and notebooks as tools, and shows, runs and deletes them."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path

from pydantic import BaseModel
from sqlalchemy import Connection

from runwright.errors import Conflict, InvalidInput, LimitExceeded, NotFound, check_page_limit
from runwright.gate.approvals.records import Approval, NewApproval, VersionChange
from runwright.gate.approvals.storage import propose
from runwright.json_values import JsonObject, check_json
from runwright.notebooks.formats import files
from runwright.notebooks.storage import read_document
from runwright.rights import Rights
from runwright.runs.engine.queue import QueueWriter
from runwright.runs.service import Runs
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import shortened
from runwright.saved import code, notebook, storage, tool_run
from runwright.saved.consent import SERVER, VersionQuestion, through_gate, with_past_runs
from runwright.saved.dry.results import DryRunResult
from runwright.saved.job_files.formats import is_job_folder
from runwright.saved.records import (
    CallOutcome,
    Definition,
    Deleted,
    JobMemory,
    NewTool,
    PastRun,
    SavedTool,
    SaveResult,
    Upgraded,
)
from runwright.saved.reports.history import Ending, RunFilter, past_runs
from runwright.saved.reports.overview import read_overview
from runwright.saved.reports.overview_records import ToolOverview
from runwright.saved.runner import Invocation, ToolRunner
from runwright.saved.schedules import ticks
from runwright.saved.schedules.listing import describe_when
from runwright.saved.schedules.service import Schedules, is_same_schedule
from runwright.saved.versions import changes
from runwright.saved.versions.changes import Terms
from runwright.saved.versions.drafts import SHOWN_CHARACTERS, Drafts, check_spelling
from runwright.settings.saved import SavedSettings
from runwright.store.database import Database
from runwright.tools.service import Tools
from runwright.tools.source import SAVED
from runwright.work import current_rights

MAX_LISTED = 1000


class SavedTools:
    """Manages each user's saved tools. Another user's tool looks like one that doesn't exist."""

    def __init__(
        self,
        settings: SavedSettings,
        db: Database,
        tools: Tools,
        runs: Runs,
        runner: ToolRunner,
        drafts: Drafts,
        schedules: Schedules,
        incidents: Callable[[str], Awaitable[Sequence[BaseModel]]],
        broker_for: Callable[[str], Broker],
    ) -> None:
        self._incidents = incidents
        self._drafts = drafts
        self._schedules = schedules
        self._settings = settings
        self._db = db
        self._tools = tools
        self._runs = runs
        self._runner = runner
        self._broker_for = broker_for

    async def check_name(self, user: str, name: str) -> None:
        """Raise if the name is invalid, or if the user has no room for it."""
        check_spelling(name)
        await self._db.read(storage.check_room, self._settings, user, name)

    async def inspect(self, user: str, new: NewTool) -> Definition:
        """Check a tool without saving it: install its packages, and import it with no tools."""
        return (await self._drafts.build(user, new.name, await self._drafts.read(new))).definition

    async def trial(
        self, user: str, source: str, arguments: JsonObject, broker: Broker
    ) -> CallOutcome:
        """Runs code that isn't saved, with all of the broker's rights and an empty state."""
        definition = await self.inspect(user, NewTool("draft", source))
        arguments = self._drafts.check_example("draft", definition, arguments)
        return await self._runner.run(Invocation("draft", definition, None, arguments), broker)

    async def test(
        self,
        user: str,
        name: str,
        *,
        code: str | None = None,
        arguments: JsonObject | None = None,
        against: int | None = None,
        schedule_id: str | None = None,
        uses: list[str] | None = None,
    ) -> DryRunResult:
        """Try a tool, or `code` in its place, with no write: now, or `against` so many past runs.

        With `schedule_id`, it is tried as that schedule's next firing, which may be a retry.
        The schedule may be that of a tool which calls this one.
        `uses` overrides that of `code`, which without either may use all that the caller may.
        """
        if against is not None and arguments:
            raise InvalidInput("Give arguments or against, since past runs have their own.")
        if schedule_id and (arguments or against is not None):
            raise InvalidInput("A schedule has its own arguments, so give no arguments or against.")
        if code is None:
            tool = await self.get(user, name)
            await self._tools.for_user(user).check_saved(tool.name)
            invocation = Invocation.of(tool, {})
        else:
            check_spelling(name)
            with contextlib.suppress(NotFound):
                name = (await self.get(user, name)).name
            draft, allowed = await self._drafts.prepare(
                user, NewTool(name, code, example={}, uses=uses)
            )
            invocation = Invocation(name, draft.definition, allowed, {})
        if against is not None:
            return await self._drafts.tests.against_past(user, invocation, against)
        if schedule_id:
            for row in await self._db.read(ticks.schedules_reaching, user, invocation.name):
                if row.id == schedule_id and row.tool != invocation.name:
                    await self._tools.for_user(user).check_saved(row.tool)
                    caller = Invocation.of(await self.get(user, row.tool), {})
                    invocation = dataclasses.replace(caller, inner=invocation)
            return await self._drafts.tests.next_firing(user, invocation, schedule_id)
        given = self._drafts.check_example(invocation.name, invocation.definition, arguments or {})
        result, _ = await self._drafts.tests.dry_run(
            user, dataclasses.replace(invocation, arguments=given)
        )
        return result

    async def review(self, user: str, new: NewTool) -> VersionChange:
        """Describe what saving a version would change, and how it does on past runs."""
        async with self._drafts.tests.without_writes(needs_jail=False):
            checked = await self._drafts.check(user, new)
        return await self._review(
            user, new.name, checked.version, checked.problems + checked.notes, None
        )

    async def save(
        self,
        user: str,
        new: NewTool,
        *,
        by_model: bool = False,
        force: bool = False,
        keep_rules: bool = False,
        replaces: int | None = None,
        reviewed: str | None = None,
    ) -> SaveResult:
        """Save a new version of a tool, and any schedule with it. Its example must succeed first.

        A save `by_model` passes the gate, where it may need approval. A person's own save breaks
        a schedule or a caller only with `force`, and with `replaces` follows only that version.
        `reviewed` is the digest of the change that the person saw, which must still be the same.
        """
        await self.check_name(user, new.name)
        checked = await self._drafts.check(user, new)
        version, tried, row = checked.version, checked.example, None
        if new.schedule:
            row = await self._schedules.prepare(user, version.unsaved(new.name), new.schedule)

        async def store(terms: Terms) -> SaveResult:
            saved = await self._publish(user, new.name, version, terms, row)
            notes = saved.notes + checked.notes
            if not self._tools.for_user(user).is_saved(SAVED):
                notes.append(
                    "You have a server named saved, so only schedules and /saved can run it."
                )
            findings: JsonObject = {"problems": checked.problems, "notes": notes}
            if tried:
                result = shortened(tried.result, SHOWN_CHARACTERS)
                findings |= {"example_result": result, "writes": tried.writes}
            return saved.model_copy(update=findings)

        if not by_model:
            terms = Terms(replaces=replaces, reviewed=reviewed, force=force, keep_rules=keep_rules)
            return await store(terms)
        schedules = await self._db.read(ticks.schedules_reaching, user, new.name)
        ticks.check_rights(schedules, self._rights())
        when = [f"{each.tool}: {describe_when(each._mapping)}" for each in schedules]
        shown = {
            "name": new.name,
            "description": version.description,
            "uses": version.uses,
            **({"mounts": version.mounts} if version.mounts else {}),
            **({} if new.example is None else {"example": new.example}),
            **({"schedules": when} if when else {}),
            "code": checked.source,
        }
        describe = partial(self._review, user, new.name, version, checked.problems, row)
        question = VersionQuestion(describe, self._rights())
        broker = self._broker_for(user)
        return await through_gate(
            broker, "tool_save", shown, lambda: store(question.terms), SaveResult, question
        )

    async def restore(
        self,
        user: str,
        name: str,
        version: int,
        *,
        force: bool = False,
        replaces: int | None = None,
        reviewed: str | None = None,
    ) -> SaveResult:
        """Make an earlier version the live one again, under a new number and with its rules."""
        old = await self.get(user, name, version)
        terms = Terms(replaces=replaces, reviewed=reviewed, force=force)
        return await self._publish(user, old.name, old.definition, terms)

    async def propose(self, user: str, live: SavedTool, source: str) -> Approval:
        """Leave new code for a person to approve, with the rights of the live version."""
        draft, _ = await self._drafts.prepare(user, NewTool(live.name, source, None, {}, live.uses))
        version = draft.with_uses(live.uses).model_copy(update={"mounts": live.mounts})
        if storage.is_unchanged(live, version):
            raise InvalidInput(f"The model found nothing to change in {live.name}.")
        change = await self._review(user, live.name, version, [], None)
        if change.replaces != live.version:
            raise Conflict(f"{live.name} was saved again meanwhile, so nothing is proposed.")
        change = change.model_copy(update={"definition": version.model_dump()})
        shown, scopes = {"name": live.name, "code": version.code}, (f"saved:{live.link}",)
        question = NewApproval("call", SERVER, "tool_repair", shown, None, scopes, change=change)
        return await self._db.write(propose, self._settings, user, question)

    async def overview(self, user: str, name: str, version: int | None = None) -> ToolOverview:
        """Gather a tool's code, versions, state, schedules, incidents and last runs."""
        name = (await self.get(user, name)).name
        schedules = await self._schedules.all(user, name)
        incidents = [each for each in await self._incidents(user) if dict(each)["tool"] == name]
        return await self._db.read(read_overview, user, name, version, schedules, incidents)

    async def upgrade(
        self,
        user: str,
        name: str,
        *,
        force: bool = False,
        keep_rules: bool | Collection[str] = False,
    ) -> Upgraded:
        """Adds a version with the same code and the newest packages that fit, if any are newer."""
        tool = await self.get(user, name)
        npm_packages = await asyncio.to_thread(notebook.npm_packages, self._settings, tool)
        renewed = await self._runner.locks.renew(user, tool, npm_packages)
        new = tool.definition.model_copy(update={"locks": renewed})
        before, after = tool.pins, new.pins
        if before == after:
            return Upgraded(name=tool.name, version=tool.version, removed=[], added=[])
        if not new.is_notebook:  # A package may have broken its import, or changed its types.
            new = await self._drafts.with_signature(user, tool.name, new)
            new = new.model_copy(update={"description": tool.description})
        terms = Terms(replaces=tool.version, force=force, keep_rules=keep_rules)
        saved = await self._publish(user, tool.name, new, terms)
        facts = saved.model_dump(include={"name", "version", "rules", "notes"})
        return Upgraded(**facts, removed=sorted(before - after), added=sorted(after - before))

    async def read_file(self, path: str | Path) -> tuple[str, str]:
        """Read a Python file or a notebook. Return the tool name that it suggests, and its code."""
        path = files.full_path(path)
        name = path.name.partition(".")[0].replace(" ", "_")
        if is_job_folder(path) and not (path / "src").is_dir():
            raise InvalidInput(f"{path} is a folder of jobs. Use `runwright apply {path}`.")
        if path.is_dir() and not (path / files.README).exists():
            raise InvalidInput(
                f"{path} is a folder, and no notebook's. Give a file in it, or use `runwright "
                "apply` for a folder that `runwright export` wrote."
            )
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
        return await self._db.look_up(storage.find, user, name, version)

    async def versions(
        self, user: str, name: str, limit: int = 100, before: int | None = None
    ) -> list[SavedTool]:
        """List a tool's versions, newest first."""
        check_page_limit(limit, MAX_LISTED)
        return await self._db.read(storage.versions, user, name, limit, before)

    async def memory(self, user: str, name: str) -> JobMemory:
        """Count what a tool would lose if it were deleted."""
        return await self._db.read(storage.memory_of, user, name)

    async def delete(self, user: str, name: str) -> Deleted:
        """Delete a tool with its versions, state and schedules, and cancel its runs."""
        return await self._db.write(storage.remove, user, name)

    async def state(self, user: str, name: str) -> JsonObject:
        return await self._db.read(storage.read_state, user, (await self.get(user, name)).name)

    async def set_state(
        self, user: str, name: str, state: JsonObject, *, replaces: str | None = None
    ) -> None:
        """Replace a tool's state. With `replaces`, the stored one must have that `state_digest`."""
        try:
            check_json(state)
        except InvalidInput:
            raise InvalidInput('A state is a JSON object, such as {"last_id": 17}.') from None
        if len(json.dumps(state)) > (limit := self._settings.saved_state_limit):
            raise LimitExceeded(
                f"A state has at most {limit.human_readable()} (--saved-state-limit)."
            )
        await self._db.write(storage.replace_state, user, name, state, replaces)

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
        new = tool_run.new_run(settings, user, tool, given, self._rights(), max_usd)
        return (await self._runs.submit(user, new)).run_id

    async def history(
        self,
        user: str,
        name: str,
        limit: int = 50,
        schedule_id: str | None = None,
        *,
        status: Ending | None = None,
        before: datetime | None = None,
        fold: bool = False,
    ) -> list[PastRun]:
        """List a tool's runs, newest first."""
        name = (await self.get(user, name)).name
        wanted = RunFilter(schedule_id, status, before, fold)
        check_page_limit(limit, MAX_LISTED)
        return await self._db.read(past_runs, user, name, limit, wanted)

    def changes(self, user: str) -> AsyncIterator[None]:
        """Yields at once, then when a tool may have been saved or deleted."""
        return self._db.changes(storage.topic(user), every=30)

    def _rights(self) -> Rights:
        return current_rights(self._runs.router.rights)

    async def _review(
        self, user: str, name: str, new: Definition, problems: list[str], row: JsonObject | None
    ) -> VersionChange:
        change = await self._db.read(changes.compare, user, name, new)
        when = row and f"{describe_when(row)} with the arguments {row['arguments']}"
        change = change.model_copy(
            update={"warnings": change.warnings + problems, "schedule": when}
        )
        return await with_past_runs(self._drafts.tests, user, change, new)

    async def _publish(
        self,
        user: str,
        name: str,
        new: Definition,
        terms: Terms,
        row: JsonObject | None = None,
    ) -> SaveResult:
        """Store a version, and in the same transaction the schedule in `row`, unless it exists."""

        def publish(connection: Connection) -> SaveResult:
            return changes.publish(connection, self._settings, user, name, new, terms)

        def publish_both(queue: QueueWriter, row: JsonObject) -> tuple[SaveResult, str]:
            saved = publish(queue.connection)
            rows = ticks.schedules_of_tool(queue.connection, user, name)
            same = next((each.id for each in rows if is_same_schedule(each, row)), None)
            return saved, same or self._schedules.add(queue, row)

        if row is None:
            return await self._db.write(publish)
        saved, made = await self._runs.write_queue(partial(publish_both, row=row))
        schedule = await self._schedules.introduce(
            row | {"id": made}, by_model=True, will_serve=self._settings.serve_runs
        )
        return saved.model_copy(update={"schedule": schedule})
