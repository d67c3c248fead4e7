"""Runs a saved tool's code in the sandbox, with its caller's rights narrowed to its own."""

import base64
import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from pydantic import BaseModel, ValidationError

from runwright.clock import now
from runwright.errors import DatabaseDown, InvalidInput, LimitExceeded
from runwright.gate.results import Reply
from runwright.json_values import JsonObject, canonical
from runwright.rights import Mount, Rights
from runwright.sandbox.broker import Broker, Change, ReplayMemory, calling_broker
from runwright.sandbox.environment import ToolNeeds
from runwright.sandbox.output import clip
from runwright.sandbox.results import PlanResult
from runwright.sandbox.service import Sandbox
from runwright.saved import storage, uses
from runwright.saved.job import Job, Jobs, check_state_size
from runwright.saved.locks import Locks
from runwright.saved.records import CallOutcome, Definition, Firing, SavedTool
from runwright.settings.hosts import SecretGrant
from runwright.settings.saved import SavedSettings
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.tools.service import Tools
from runwright.tools.source import SAVED
from runwright.work import (
    WorkContext,
    current_rights,
    current_scopes,
    given_rights,
    innermost,
    is_dry_run,
)

if TYPE_CHECKING:
    from runwright.notebooks.service import Notebooks

SCOPE, UNSAVED = "saved:", "unsaved:"
QUOTED_PATH = re.compile(r"""["'`](/[^"'`{$\n]*)""")
READS_NO_EVENT = re.compile(r"job\.event\.(\w+).*'NoneType' object has no attribute '\1'", re.S)
NO_EVENT = (
    "job.event is None, since no webhook or watched folder started this call. Use `runwright "
    "schedules add` with --webhook or --watch.\n"
)


class _GuestReport(BaseModel, defer_build=True):
    """What the guest reports after a call. It is untrusted: the tool's code can forge it."""

    value: Any = None
    refusal: str | None = None
    state: JsonObject = {}
    files: dict[str, str] = {}
    left_out: list[str] = []


@dataclass(frozen=True)
class Invocation:
    """One call of a tool's code, which need not be saved yet."""

    name: str
    definition: Definition
    uses: Sequence[str] | None
    """What the code may use. None means all that the caller may."""
    arguments: JsonObject | None
    """With None, the module is only imported and its `main` described."""
    keeps_files: bool = False
    inner: "Invocation | None" = None
    """In a dry run, the code that takes the place of a tool which this one calls."""

    @classmethod
    def of(cls, tool: SavedTool, arguments: JsonObject) -> "Invocation":
        return cls(tool.name, tool, tool.uses, arguments)

    @property
    def version(self) -> int:
        """The version's number, or -1 for code that is not saved."""
        return self.definition.version if isinstance(self.definition, SavedTool) else -1

    @property
    def scope(self) -> str:
        """Rules that are made in a saved version hold only there. Other code is like a plan."""
        is_saved = isinstance(self.definition, SavedTool)
        return f"{SCOPE}{self.name}@{self.version}" if is_saved else UNSAVED + self.name

    def narrowed(self, rights: Rights) -> Rights:
        """Returns the rights inside the tool, given its caller's."""
        if self.uses is not None:
            return rights.inside_tool(self.name, self.uses, self.definition.mounts)
        return rights


class ToolRunner:
    """Runs the code of saved tools, for calls, runs and dry runs alike."""

    def __init__(
        self,
        settings: SavedSettings,
        rights: Rights,
        db: Database,
        sandbox: Sandbox,
        notebooks: "Callable[[], Notebooks]",
        tools: Tools,
        presence: Presence,
        broker_for: Callable[[str], Broker],
    ) -> None:
        self._settings = settings
        self.rights = rights
        self._db = db
        self._sandbox = sandbox
        self._notebooks = notebooks
        self._tools = tools
        self._broker_for = broker_for
        self.locks = Locks(settings, db)
        self.jobs = Jobs(settings, db, presence, tools)
        self.inner_drafts: WeakValueDictionary[str | None, Invocation] = WeakValueDictionary()
        """The `inner` code of each dry run that has some, by the dry run's id."""

    async def call(self, user: str, tool: SavedTool, arguments: JsonObject) -> Reply:
        """Run a tool of the server `saved` as part of its caller's work, and store its state."""
        broker = calling_broker.get() or self._broker_for(user)
        memory = broker.memory and _ScopedMemory.of(broker.memory, tool.name, arguments)
        start = await memory.recall("start") if memory else {}
        if "value" in start and (version := start["value"]["version"]) != tool.version:
            tool = await self._db.retrying(self._db.read)(storage.find, user, tool.name, version)
        # A replay runs a tool's code again, unless that has stored its state since.
        end = await memory.recall("reply") if memory and uses.keeps_state(tool) else {}
        if "value" in end:
            return Reply(**end["value"])
        broker = dataclasses.replace(broker, memory=memory and _ScopedMemory(memory, "code "))
        called = Invocation.of(tool, arguments)
        draft = self.inner_drafts.get(innermost(current_scopes(), "dry"))
        if draft and draft.name == tool.name:
            called = dataclasses.replace(draft, arguments=arguments)
        async with self.jobs.open(broker, tool.name, called.version, called.definition) as job:
            job.own_part = end.get("key", job.own_part)
            if "value" in start:
                job.state = start["value"]["state"]
            elif memory:
                await memory.keep(start["key"], {"version": tool.version, "state": job.state})
            ran = await job.conclude(await self.run(called, job.broker, job))
            if ran.error_code == "invalid_input":  # `main` was not called.
                raise InvalidInput(ran.error)
            reply = self._reply(ran)
            try:
                if job.has_to_finish(ran):
                    await job.store(end.get("key"), reply, partial(job.finish, ran=ran))
            except DatabaseDown as fault:
                reply["error"] = f"The tool ran, but its state wasn't kept. {fault}"
        return Reply(**reply)

    def _reply(self, ran: CallOutcome) -> JsonObject:
        limit = self._settings.result_output_limit
        logs = clip(ran.logs, limit).splitlines()
        logs += [f"A call failed: {each}" for each in ran.failed_calls]
        return {"data": ran.result, "error": ran.error and clip(ran.error, limit), "logs": logs}

    async def run(
        self, invocation: Invocation, broker: Broker, job: Job | None = None
    ) -> CallOutcome:
        """Run the code with the job's state. It raises only if none of the code has run."""
        depth = self._depth(invocation.name)
        self._check_servers(broker.user, invocation)
        rights = invocation.narrowed(current_rights(self.rights))
        _check_named_rights(invocation, given_rights() or self.rights, rights)
        assert broker.gate is not None
        log = uses.CallLog(broker.gate)
        # A tool gets nothing else of its caller's, such as a planner task's outputs.
        own = dataclasses.replace(broker, gate=log, outputs={}, install=None)
        scopes, part = (job.scopes, job.part) if job else ([], None)
        with WorkContext(invocation.scope, *scopes, rights=rights, part=part).entered():
            outcome = self._outcome(await self._execute(invocation, job, own, depth), log)
        return dataclasses.replace(outcome, called=sorted(log.used), failed_calls=log.failures)

    def timeout_of(self, definition: Definition) -> float:
        settings = self._settings
        return min(definition.timeout or settings.saved_timeout, settings.max_cell_timeout)

    async def _execute(
        self, invocation: Invocation, job: Job | None, broker: Broker, depth: int
    ) -> PlanResult:
        settings, definition = self._settings, invocation.definition
        # The tool's files must fit one message, in base64. With --workdir they stay in place.
        room = min(settings.saved_files_limit, settings.message_limit // 2)
        rights = current_rights(self.rights)
        keeps_files = invocation.keeps_files and not rights.workdir
        writable = [str(folder) for folder, may_write in rights.folders.items() if may_write]
        firing = await self._firing()
        ticks = {"scheduled_at": firing.scheduled_at, "since": firing.since}
        order = {
            "filename": f"{invocation.name}.py",
            "state": job.state if job else {},
            "dry_run": is_dry_run(),
            "stores_items": job is not None,
            "ticks": {name: tick and tick.isoformat() for name, tick in ticks.items()},
            "event": firing.event,
            "writable_folders": writable if broker.note_file_change else [],
            "file_bytes": room if keeps_files else 0,
            **({} if invocation.arguments is None else {"arguments": invocation.arguments}),
        }
        timeout = self.timeout_of(definition)
        needs = await self._needs(broker.user, definition, firing.timezone)
        name = None if invocation.arguments is None else invocation.name
        if definition.is_notebook:
            from runwright.saved.notebook import NotebookRun

            lock_of = partial(self.locks.get, broker.user, definition)
            async with self._sandbox.temporary_notebook(needs, broker, name) as notebook_id:
                session = self._notebooks().session(broker.user, notebook_id)
                run = NotebookRun(
                    settings, self._sandbox, session, definition.code, lock_of, broker
                )
                return await run.execute(order, timeout)
        return await self._sandbox.run_tool(
            definition.code,
            order,
            name=name,
            needs=needs,
            depth=depth,
            broker=broker,
            timeout=timeout,
        )

    async def _firing(self) -> Firing:
        """Return the firing that the call is a part of, or else one that is due now."""
        if innermost(current_scopes(), "dry") and (dry_run := self.jobs.dry_run):
            return dry_run.firing or Firing(now())
        run_id = innermost(current_scopes(), "run")
        firing = (
            await self._db.retrying(self._db.look_up)(storage.firing_of, run_id) if run_id else None
        )
        return firing or Firing(now())

    async def _needs(self, user: str, definition: Definition, timezone: str | None) -> ToolNeeds:
        """Return the tool's locked packages and its time zone."""
        if definition.requires_python:
            from runwright.saved.code import check_python

            check_python(definition.requires_python, self.locks.python)
        pins = []
        if definition.packages:
            pins = (await self.locks.get(user, definition, "uv", definition.packages)).versions
        return ToolNeeds(tuple(definition.packages), tuple(pins), timezone)

    def _depth(self, name: str) -> int:
        callers = [s.partition(":")[2] for s in current_scopes() if s.startswith((SCOPE, UNSAVED))]
        if len(callers) >= (most := self._settings.max_saved_depth):
            raise LimitExceeded(
                f"Saved tools may call each other to a depth of {most} (--max-saved-depth), and "
                f"{' > '.join([*callers, name])} is deeper."
            )
        return len(callers) + 1

    def _check_servers(self, user: str, invocation: Invocation) -> None:
        """Raise if a server in `uses` is missing, before the code can make any write."""
        for module in {module for module, _ in uses.tools_in(invocation.uses or ())} - {SAVED}:
            try:
                self._tools.for_user(user).server_name(module)
            except InvalidInput as error:
                raise InvalidInput(f"{invocation.name} uses {module}. {error}") from None

    def _outcome(self, ran: PlanResult, log: uses.CallLog) -> CallOutcome:
        names = ", ".join(dict.fromkeys(log.unanswered))[:1000]
        cut_off = f"No answer had come from {names}. " if names else ""
        if ran.timed_out:
            error = (
                f"The tool was stopped at its time limit, after {ran.duration_ms / 1000:.0f} s. "
                f"{cut_off}Raise `timeout` in its file's [tool.runwright], or --saved-timeout."
            )
            return CallOutcome(False, None, ran.logs, error, "timeout")
        if not ran.success:
            error = f"{cut_off}{ran.error}"
            advice = NO_EVENT if READS_NO_EVENT.search(error) else ""
            return CallOutcome(False, None, ran.logs, error + advice, "tool_error")
        try:
            report = _GuestReport.model_validate(ran.result or {})
            files = {path: base64.b64decode(data) for path, data in report.files.items()}
        except (ValidationError, ValueError):
            error = "The tool's code garbled its report."
            return CallOutcome(False, None, ran.logs, error, "tool_error")
        if report.refusal:
            return CallOutcome(False, None, ran.logs, report.refusal[:2000], "invalid_input")
        try:
            check_state_size(self._settings, report.state)
        except LimitExceeded as error:
            return CallOutcome(False, report.value, ran.logs, str(error), "tool_error")
        logs = ran.logs
        if report.left_out:
            names = ", ".join(report.left_out)[:2000]
            logs += f"\nNot kept, being past 100 files or --saved-files-limit: {names}\n"
        return CallOutcome(True, report.value, logs, state=report.state, files=files)


def _check_named_rights(invocation: Invocation, given: Rights, rights: Rights) -> None:
    """Refuses code that names a folder or a variable which it has lost.

    Such code might not fail by itself: a missing folder looks like an empty one.
    """
    if invocation.arguments is None:
        return
    text = invocation.definition.code + json.dumps(invocation.arguments, ensure_ascii=False)
    saved_with = [Mount.parse(each).folder for each in invocation.definition.mounts or ()]
    if lost := [each for each in (*saved_with, *given.folders) if each not in rights.folders]:
        for path in map(Path, QUOTED_PATH.findall(text)):
            folder = next((each for each in lost if path.is_relative_to(each)), None)
            kept = (path.is_relative_to(f) or f.is_relative_to(path) for f in rights.folders)
            if folder and not any(kept):
                is_callers = (
                    any(map(folder.is_relative_to, given.folders)) and folder not in saved_with
                )
                cause = "was saved without it. Save it again" if is_callers else "runs without it"
                raise InvalidInput(f"{invocation.name} needs --mount {folder}, and {cause}.")
    for flag, had, has in [
        ("--pass-env", given.pass_env, rights.pass_env),
        ("--secret", _secret_names(given), _secret_names(rights)),
    ]:
        for name in sorted({*had} - {*has}):
            if re.search(rf"\b{re.escape(name)}\b", text):
                raise InvalidInput(f"{invocation.name} needs {flag} {name}, and runs without it.")


def _secret_names(rights: Rights) -> tuple[str, ...]:
    return tuple(SecretGrant.parse(each).name for each in rights.secret)


@dataclass(frozen=True)
class _ScopedMemory:
    """A part of a run's replay memory for one call, since calls may replay in any order."""

    memory: ReplayMemory
    prefix: str

    @classmethod
    def of(cls, memory: ReplayMemory, name: str, arguments: JsonObject) -> "_ScopedMemory":
        digest = hashlib.sha256(canonical(arguments).encode()).hexdigest()[:32]
        return cls(memory, f"{SCOPE}{name} {digest} ")

    async def recall(self, name: str) -> JsonObject:
        return await self.memory.recall(self.prefix + name)

    async def keep(self, key: str, value: Any, also: Change | None = None) -> None:
        await self.memory.keep(key, value, also)
