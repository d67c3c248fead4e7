"""The kind of run `tool`: one call of a saved tool, with a budget, logs, a result and files."""

import base64
import dataclasses
import json
from datetime import datetime
from functools import partial
from typing import Any

from sqlalchemy import Connection, insert

from runwright.errors import LimitExceeded
from runwright.runs.context import RunContext
from runwright.runs.engine.queue import QueueWriter
from runwright.runs.records import NewRun, NodeEnd, NodeSpec, Outcome, Run
from runwright.runs.replay import replayed
from runwright.sandbox.causes import cause_of
from runwright.sandbox.output import clip
from runwright.saved import storage
from runwright.saved.records import FILE, KIND, LOGS, SavedTool, ToolRun
from runwright.saved.runner import Invocation, Runner
from runwright.settings import Settings
from runwright.settings.profile import Profile
from runwright.store.artifacts import BINARY_FILE, TEXT_FILE, put_artifact
from runwright.store.database import Database
from runwright.store.schema import now
from runwright.store.tables.saved import saved_runs
from runwright.tools.arguments import ArgumentCheck
from runwright.tools.calls import check_json
from runwright.tools.replay import Diverged
from runwright.tools.service import Tools
from runwright.tools.source import SAVED, JsonObject

STEP = "main"
SHOWN_CHARACTERS = 300
MOST_ERROR_CHARACTERS = 5000
# The code has a time limit of its own. This is for installing its packages.
SPARE_SECONDS = 900


def checked_arguments(settings: Settings, tool: SavedTool, arguments: JsonObject) -> JsonObject:
    check_json(arguments)
    if len(json.dumps(arguments)) > (limit := settings.task_limit):
        raise LimitExceeded(
            f"The arguments are larger than {limit.human_readable()} (--task-limit). Give less."
        )
    try:
        return ArgumentCheck(tool.input_schema)(arguments)
    except ValueError as error:
        raise type(error)(f"Bad arguments: {error}. Signature: {tool.signature}") from None


def submit(
    queue: QueueWriter,
    settings: Settings,
    user: str,
    tool: SavedTool,
    arguments: JsonObject,
    *,
    profile: Profile,
    max_usd: float | None,
    schedule_id: str | None = None,
    tick: datetime | None = None,
) -> str:
    """Queues a run of this version, and gives its id."""
    spec = {"tool": tool.name, "version": tool.version, "schedule_id": schedule_id}
    task = f"{SAVED}.{tool.name} {_sample(arguments) if arguments else ''}".rstrip()
    timeout = (tool.timeout or settings.saved_timeout) + SPARE_SECONDS
    new = NewRun(KIND, task, spec | {"arguments": arguments}, max_usd=max_usd, timeout=timeout)
    run_id = queue.submit(user, new, profile)
    place = {"run_id": run_id, "owner": user, "tick": tick, "created_at": now()}
    queue.connection.execute(insert(saved_runs), spec | place)
    return run_id


class ToolRuns:
    def __init__(self, settings: Settings, db: Database, tools: Tools, runner: Runner) -> None:
        self._settings = settings
        self._read = db.retrying(db.read)
        self._tools = tools
        self._runner = runner

    async def can_serve(self, run: Run) -> bool:
        return True

    async def execute(self, context: RunContext) -> Outcome:
        spec = context.run.spec
        node = NodeSpec(id=STEP, kind=KIND, title=f"{spec['tool']}, version {spec['version']}")
        outcome: Outcome = await context.node(node, lambda: self._call(context), Outcome)
        return outcome

    async def _call(self, context: RunContext) -> NodeEnd[Outcome]:
        run, spec = context.run, context.run.spec
        tool = await self._read(storage.find, run.user, spec["tool"], spec["version"])
        toolbox = self._tools.for_user(run.user)
        await toolbox.check_saved(tool.name)
        arguments = checked_arguments(self._settings, tool, spec["arguments"])
        read_state = partial(self._read, storage.read_state, run.user, tool.name)
        before = await context.step("state", read_state, JsonObject)
        journal = await toolbox.open_journal([run.id], shorten=_shortened, fence=context.fence)
        invocation = dataclasses.replace(Invocation.of(tool, arguments, before), keeps_files=True)
        ran = ToolRun(False)
        try:
            async with replayed(context, toolbox, journal, STEP) as broker:
                ran = await self._runner.run(invocation, broker)
        except Diverged as error:
            failed = ran.failed_calls
            ran = ToolRun(False, None, ran.logs, str(error), "diverged", failed_calls=failed)

        def keep(connection: Connection) -> None:
            _keep_output(connection, run, ran)
            if ran.success:
                storage.keep_state(connection, run.user, tool, before, ran.state)

        outcome = self._outcome(spec, ran)
        return NodeEnd(
            outcome, outcome.status, error=outcome.summary if ran.error else None, also=keep
        )

    def _outcome(self, spec: JsonObject, ran: ToolRun) -> Outcome:
        limit = self._settings.result_output_limit
        data = spec | {"logs": clip(ran.logs, limit), "files": list(ran.files)}
        data |= {"failed_calls": ran.failed_calls}
        if not ran.success:
            error = clip(ran.error or "", MOST_ERROR_CHARACTERS).strip()
            summary = cause_of(error, SHOWN_CHARACTERS)
            return Outcome("failed", None, summary, error, ran.error_code, data)
        result = ran.result
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        summary = " ".join(text[:SHOWN_CHARACTERS].split()) if result is not None else "Done."
        if ran.failed_calls:
            summary += f" A call failed: {ran.failed_calls[0][:SHOWN_CHARACTERS]}"
        data |= {"result": result} if len(text) <= limit else {}
        return Outcome(output=text, summary=summary, data=data)


def _keep_output(connection: Connection, run: Run, ran: ToolRun) -> None:
    if ran.logs:
        put_artifact(connection, run.user, run.id, LOGS, "log", ran.logs)
    for path, data in ran.files.items():
        try:
            kind, content = TEXT_FILE, data.decode()
        except UnicodeDecodeError:
            kind, content = BINARY_FILE, base64.b64encode(data).decode()
        put_artifact(connection, run.user, run.id, FILE + path[:500], kind, content)


def _sample(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:SHOWN_CHARACTERS]


def _shortened(value: Any) -> Any:
    """For the journal, which shows what was sent."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return value if len(text) <= MOST_ERROR_CHARACTERS else clip(text, MOST_ERROR_CHARACTERS)
