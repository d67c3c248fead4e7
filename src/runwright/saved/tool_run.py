"""The kind of run `tool`: one call of a saved tool, with a budget, logs, a result and files."""

import base64
import contextlib
import dataclasses
import json
import re
from collections.abc import AsyncIterator
from functools import partial

from sqlalchemy import Connection, insert

from runwright.clock import now
from runwright.errors import InvalidInput, LimitExceeded
from runwright.gate.arguments import ArgumentCheck
from runwright.gate.carried import OF_FIRING
from runwright.gate.redaction import Redactor
from runwright.gate.run_journal import RunJournal
from runwright.json_values import JsonObject, check_json, text_or_json
from runwright.network.secrets import read_secret
from runwright.rights import ENVIRONMENT, PROVIDER, Rights
from runwright.runs.context import RunContext
from runwright.runs.records import NewRun, NodeEnd, NodeSpec, Outcome, Run
from runwright.runs.replay import replayed
from runwright.sandbox.broker import Broker
from runwright.sandbox.output import cause_of, clip, shortened
from runwright.saved import storage, uses
from runwright.saved.dry.recorder import Recorder
from runwright.saved.file_changes import FileChanges
from runwright.saved.grants import grants_behind, how_to_grant
from runwright.saved.job import ITEMS_FAILED, JobStarts
from runwright.saved.records import FILE, KIND, LOGS, CallOutcome, SavedTool, Trigger
from runwright.saved.retries import FailureLog
from runwright.saved.runner import Invocation, ToolRunner
from runwright.settings.saved import SavedSettings
from runwright.store.artifacts import BINARY_FILE, TEXT_FILE, put_artifact
from runwright.store.database import Database
from runwright.store.tables.saved import saved_runs
from runwright.tools.composio.wrapper import wrapped_providers
from runwright.tools.service import Tools
from runwright.tools.source import SAVED

STEP = "main"
SHOWN_CHARACTERS = 300
MAX_ERROR_CHARACTERS = 5000
# A run gets this much time on top of its code's own limit, for installing packages.
INSTALL_SECONDS = 900

_LINK = insert(saved_runs)


def checked_arguments(
    settings: SavedSettings, tool: SavedTool, arguments: JsonObject
) -> JsonObject:
    check_json(arguments)
    if len(json.dumps(arguments)) > (limit := settings.task_limit):
        raise LimitExceeded(
            f"The arguments are larger than {limit.human_readable()} (--task-limit). Give less."
        )
    try:
        return ArgumentCheck(tool.input_schema)(arguments)
    except ValueError as error:
        raise type(error)(f"Bad arguments: {error}. Signature: {tool.signature}") from None


def needs_of(tool: SavedTool, rights: Rights) -> list[str]:
    """The settings in which a process must match `rights` to run the tool."""
    servers = {server for server, _ in uses.tools_in(tool.uses)} - {SAVED}
    providers = (
        {*wrapped_providers(), *rights.composio_toolkits} if rights.composio_api_key else set()
    )
    needs = [*ENVIRONMENT, *(PROVIDER if re.search(r"\bspawn\b", tool.code) else ())]
    needs += ["composio_api_key", "composio_base_url"] if servers & providers else []
    needs += ["mcp_config"] if servers - providers else []
    return needs + (["fake_client_factory"] if servers else [])


def new_run(
    settings: SavedSettings,
    user: str,
    tool: SavedTool,
    arguments: JsonObject,
    rights: Rights,
    max_usd: float | None,
    trigger: Trigger | None = None,
) -> NewRun:
    """Builds a run of this version, to be queued."""
    trigger = trigger or Trigger("hand", now())
    spec = {"tool": tool.name, "version": tool.version, "schedule_id": trigger.schedule_id}
    spec |= {"started_by": trigger.started_by, "event_id": trigger.event_id}
    shown = Redactor(rights.pass_env)(arguments)
    sample = json.dumps(shown, ensure_ascii=False)[:SHOWN_CHARACTERS] if arguments else ""
    task = f"{SAVED}.{tool.name} {sample}".rstrip()
    timeout = (tool.timeout or settings.saved_timeout) + INSTALL_SECONDS
    given, needs = spec | {"arguments": arguments}, needs_of(tool, rights)
    if firing := trigger.event_id or trigger.schedule_id:  # Its retries share its writes.
        given["carried_job"] = OF_FIRING + firing
    row = spec | {"owner": user, "tick": trigger.tick, "created_at": trigger.at}

    def link(connection: Connection, run_id: str) -> None:
        connection.execute(_LINK, row | {"run_id": run_id})

    inside = rights.inside_tool(tool.name, tool.uses, None)
    limits: JsonObject = {"max_usd": max_usd, "timeout": timeout}
    return NewRun(KIND, task, given, **limits, needs=needs, rights=inside, also=link)


class ToolRuns:
    """Executes the runs of the kind `tool`."""

    def __init__(
        self, settings: SavedSettings, db: Database, tools: Tools, runner: ToolRunner
    ) -> None:
        self._settings = settings
        self._rights = runner.rights
        self._read = db.retrying(db.look_up)
        self._tools = tools
        self._runner = runner

    async def check_means(self, run: Run) -> None:
        """Raise if this process lacks the value of a granted secret, so another takes the run."""
        for secret in (self._rights & (run.rights or self._rights)).usable().secrets_of(run.user):
            read_secret(self._settings.home, secret.name)

    async def execute(self, context: RunContext) -> Outcome:
        spec = context.run.spec
        node = NodeSpec(id=STEP, kind=KIND, title=f"{spec['tool']}, version {spec['version']}")
        try:
            outcome: Outcome = await context.node(node, lambda: self._call(context), Outcome)
        except InvalidInput as error:
            outcome = Outcome("failed", None, str(error), str(error), "failed", {"may_pass": False})
        if outcome.error and (changes := self._changed_settings(context.run)):
            return dataclasses.replace(outcome, error=f"{outcome.error}\n{changes}")
        return outcome

    def _changed_settings(self, run: Run) -> str | None:
        """Explain how a failed firing's schedule differs in its rights from this process."""
        if not (run.rights and (schedule_id := run.spec["schedule_id"])):
            return None
        names = [name for name in run.rights.differs_from(self._rights) if name != "uses"]
        if not names:
            return None
        theirs, ours = (", ".join(map(r.describe, names)) for r in (run.rights, self._rights))
        return (
            f"Its schedule was made with {theirs}, and this process has {ours}. It gets only what "
            f"both allow. To give it today's rights: runwright schedules edit {schedule_id}"
        )

    async def _call(self, context: RunContext) -> NodeEnd[Outcome]:
        run, spec = context.run, context.run.spec
        tool = await self._read(storage.find, run.user, spec["tool"], spec["version"])
        toolbox = self._tools.for_user(run.user)
        await toolbox.check_saved(tool.name)
        arguments = checked_arguments(self._settings, tool, spec["arguments"])
        shorten = partial(shortened, limit=MAX_ERROR_CHARACTERS)
        journal = await RunJournal.load(toolbox.gate.journal, [run.id], shorten, context.fence)
        invocation = dataclasses.replace(Invocation.of(tool, arguments), keeps_files=True)
        place = (context, toolbox.gate, journal, STEP, self._settings.replay_wait)
        starts = self._runner.jobs.starts[run.id] = JobStarts()
        recorder = Recorder(toolbox.gate.journal.redact, starts, self._settings.recorded_runs)
        async with (
            replayed(*place) as (plain, _),
            _watching(context, plain) as (broker, failures, changes),
            self._runner.jobs.open(recorder.around(broker), tool.name, tool.version, tool) as job,
        ):

            async def stored_state() -> JsonObject:
                return job.state

            job.state = await context.step("state", stored_state, JsonObject)
            denial = await changes.ask_before_replay(invocation.scope)
            ran = await job.conclude(denial or await self._runner.run(invocation, job.broker, job))
        error = ran.error or ""
        ran = ran.redacted(toolbox.gate.journal.redact)
        await recorder.finish(run, arguments, ran, journal.entries)

        def keep(connection: Connection) -> None:
            _keep_output(connection, run, ran)
            recorder.store(connection)
            job.finish(connection, ran)
            if ran.success and spec["schedule_id"]:
                storage.note_success(connection, spec["schedule_id"], run.id)

        outcome = self._outcome(spec, ran)
        if spec["schedule_id"] and not ran.success:
            outcome = _with_prospects(outcome, error, failures, changes)
            if flags := grants_behind(
                outcome.summary or "", tool, run.rights or self._rights, run.user
            ):
                # The advice comes first, since a host's refusal names only a part of the fix.
                advice = how_to_grant(flags, spec["schedule_id"])
                outcome = dataclasses.replace(
                    outcome, summary=f"{advice} Its error: {outcome.summary}"
                )
        return NodeEnd(
            outcome, outcome.status, error=outcome.summary if ran.error else None, also=keep
        )

    def _outcome(self, spec: JsonObject, ran: CallOutcome) -> Outcome:
        limit = self._settings.result_output_limit
        data = {name: value for name, value in spec.items() if name != "carried_job"}
        data |= {"logs": clip(ran.logs, limit), "files": list(ran.files)}
        data |= {"failed_calls": ran.failed_calls}
        if not ran.success:
            error = clip(ran.error or "", MAX_ERROR_CHARACTERS).strip()
            first_line = error.partition("\n")[0]
            summary = cause_of(
                first_line if ITEMS_FAILED in first_line else error, SHOWN_CHARACTERS
            )
            return Outcome("failed", None, summary, error, ran.error_code, data)
        result = ran.result
        text = text_or_json(result)
        summary = " ".join(text[:SHOWN_CHARACTERS].split()) if result is not None else "Done."
        if ran.failed_calls:
            summary += f" A call failed: {ran.failed_calls[0][:SHOWN_CHARACTERS]}"
        data |= {"result": result} if len(text) <= limit else {}
        return Outcome(output=text, summary=summary, data=data)


@contextlib.asynccontextmanager
async def _watching(
    context: RunContext, broker: Broker
) -> AsyncIterator[tuple[Broker, FailureLog, FileChanges]]:
    """Gives a broker that notes what decides whether the run can be tried again."""
    assert broker.gate is not None
    failures, changes = FailureLog(broker.gate), FileChanges(context, broker)
    yield dataclasses.replace(changes.broker, gate=failures), failures, changes


def _with_prospects(
    outcome: Outcome, error: str, failures: FailureLog, changes: FileChanges
) -> Outcome:
    """Adds to a failed firing's outcome whether it should be tried again, or was only denied."""
    prospects = failures.prospects(error) | {"is_outage": failures.is_outage(error)}
    if not prospects["may_pass"] and failures.is_denial(error):
        return dataclasses.replace(outcome, error_code="denied")
    return dataclasses.replace(outcome, data=(outcome.data or {}) | prospects | changes.facts)


def _keep_output(connection: Connection, run: Run, ran: CallOutcome) -> None:
    if ran.logs:
        put_artifact(connection, run.user, run.id, LOGS, "log", ran.logs)
    for path, data in ran.files.items():
        try:
            kind, content = TEXT_FILE, data.decode()
        except UnicodeDecodeError:
            kind, content = BINARY_FILE, base64.b64encode(data).decode()
        put_artifact(connection, run.user, run.id, FILE + path[:500], kind, content)
