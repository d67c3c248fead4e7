"""One dry run: makes the code's reads, holds back its writes, and says how far it got."""

import asyncio
import dataclasses
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pydantic import JsonValue

from runwright.errors import InvalidInput
from runwright.gate.carried import NOT_SENT_AGAIN
from runwright.gate.effect import Effect, Stage
from runwright.gate.results import ToolResult
from runwright.gate.stages import send
from runwright.json_values import JsonObject
from runwright.rights import Rights
from runwright.runs.records import RunResult
from runwright.runs.service import Runs
from runwright.sandbox.broker import Broker, Change
from runwright.sandbox.output import cause_of
from runwright.saved.dry import recording
from runwright.saved.dry.jobs import DryJob, DryJobs
from runwright.saved.dry.results import HeldWrite
from runwright.saved.dry.stand_ins import stand_in
from runwright.saved.job import JobStarts
from runwright.saved.records import CallOutcome, Firing
from runwright.saved.runner import SCOPE, Invocation, ToolRunner
from runwright.settings.saved import SavedSettings
from runwright.store.database import Database
from runwright.tools.service import Tools
from runwright.work import WorkContext, current_rights

MOST_WRITES = 1000
MOST_NOTES = 20
STAND_IN_READ = "runwright.stand_in_read"
"""The guest recalls this name when its code reads the `data` of a stand-in."""
MISSING_VALUE = re.compile(r"\b(Key|Index|Type|Attribute|JSONDecode|Validation)Error\b")
NO_WRITING = re.compile(r"Read-only file system|EROFS|Permission denied|EACCES|not permitted")
NO_NETWORK = re.compile(
    r"unreachable|name resolution|not known|Connection refused|not permitted|ENOTFOUND|ECONNREFUSED"
)


@dataclass(frozen=True)
class DryServices:
    settings: SavedSettings
    db: Database
    tools: Tools
    runs: Runs
    runner: ToolRunner
    broker_for: Callable[[str], Broker]


class DryRun:
    """Runs a tool once. It is the code's gate, `spawn` and memory, and keeps what passes them.

    Use it in work whose rights have `dry_run`, which is what closes the jail's folders and sockets.
    """

    def __init__(self, services: DryServices, user: str, invocation: Invocation) -> None:
        self.writes: list[HeldWrite] = []
        self.already_sent: list[HeldWrite] = []
        self.notes: list[str] = []
        self._services = services
        self._user = user
        self._invocation = invocation
        self._toolbox = services.tools.for_user(user)
        self._redact = self._toolbox.gate.journal.redact
        self._last_results: dict[str, ToolResult | None] = {}
        self._last_stand_in: str | None = None
        self._was_stand_in_read = False
        self._has_unwatched_stand_in = False
        """Whether the code got a stand-in whose use the guest can't report."""
        self._job: DryJob | None = None
        self._lacks_event = False
        self._written_servers: set[str] = set()
        self._obstacle: str | None = None
        """What the dry run withheld from the code, which a real run would have given it."""
        settings = services.settings
        self._usd_left = self._budget = min(settings.max_usd_per_firing, settings.max_usd_per_run)
        self._spawning = asyncio.Lock()

    @property
    def rights(self) -> Rights:
        """The rights inside the tool."""
        return self._invocation.narrowed(current_rights(self._toolbox.gate.policy.process_rights))

    async def execute(
        self,
        past: JobStarts | None = None,
        firing: Firing | None = None,
        *scopes: str,
        carried_job: str | None = None,
    ) -> CallOutcome:
        """Runs the code. Its logs, error and failed calls come back redacted.

        `carried_job` names the tick or event whose earlier tries have left their writes.
        """
        services, gate, dry_id = self._services, self._toolbox.gate, uuid.uuid4().hex
        runner, invocation = services.runner, self._invocation
        jobs = DryJobs(services.settings, services.db, gate, past, firing)
        runner.jobs.dry_runs[dry_id] = jobs
        if invocation.inner:
            runner.inner_drafts[dry_id] = invocation.inner
        self._lacks_event = firing is None and "job.event" in invocation.definition.code
        real = services.broker_for(self._user)
        broker = dataclasses.replace(
            real, gate=self._gate, spawn=self._spawn, notify=self._notify, memory=self
        )
        if carried_job:
            carried = await gate.carried_writes(carried_job, 0, asks_about_unknown=False)
            broker = dataclasses.replace(broker, gate=carried.around(self._gate), carried=carried)
        tool = (invocation.name, invocation.version, invocation.definition)
        with WorkContext(*scopes, f"dry:{dry_id}").entered():
            async with runner.jobs.open(broker, *tool) as job:
                assert isinstance(job, DryJob)
                self._job = job
                ran = await job.conclude(await runner.run(invocation, job.broker, job))
        for name in sorted(jobs.not_recorded):
            self._note(f"That run didn't call {name}, so it got today's state and items.")
        if (spent := self._budget - self._usd_left) > 0:
            self._note(f"spawn spent ${spent:.4f} of a dry run's ${self._budget:g}.")
        return ran.redacted(self._redact)

    def how_far(self, ran: CallOutcome) -> str | None:
        """Says where failed code stopped, if the dry run itself may be the cause."""
        if ran.success:
            return None
        cause, rights = cause_of(ran.error or "", 2000), self.rights
        if self._obstacle:
            return self._obstacle
        if any(rights.folders.values()) and NO_WRITING.search(cause):
            return "It got as far as changing a folder, which a dry run can't do in this sandbox."
        if rights.allow_network and NO_NETWORK.search(cause):
            return "It got as far as opening a socket, and a dry run withholds the open network."
        if self._lacks_event and ("NoneType" in cause or "job.event" in (ran.error or "")):
            return (
                "It got as far as job.event, which is None here. A past run has its event, and so "
                "has a paused schedule that has been sent one: `tools test --schedule ID`."
            )
        if self._job and self._job.has_own_failure:
            return None
        is_suspect = self._has_unwatched_stand_in and MISSING_VALUE.search(cause)
        if self._was_stand_in_read or is_suspect:
            return (
                f"It got as far as {self._last_stand_in}. A stand-in took the place of that "
                "write's result, and the code may need the real one."
            )
        return None

    async def recall(self, name: str) -> JsonObject:
        self._was_stand_in_read |= name.endswith(STAND_IN_READ)
        return {"key": uuid.uuid4().hex}

    async def keep(self, key: str, value: JsonValue, also: Change | None = None) -> None:
        """Keeps nothing, since a dry run is never replayed."""

    async def _gate(self, effect: Effect) -> ToolResult:
        stages = self._toolbox.gate.with_stage(lambda onward: partial(self._hold, onward))
        result = await stages(effect)
        if NOT_SENT_AGAIN in result["logs"] and effect.kind != "saved_tool":
            name = f"{effect.server}.{effect.tool}"
            self._note(f"An earlier run has made a call of {name}, so it wouldn't be sent again.")
            if len(self.already_sent) < MOST_WRITES:
                self.already_sent.append(self._shown(effect))
        return result

    async def _hold(self, onward: Stage, effect: Effect) -> ToolResult:
        """The gate's stage after policy: it lists a write, and lets only reads go on."""
        if effect.refusal or effect.kind == "saved_tool":
            return await send(effect)
        if not effect.read_only:
            if effect.carried and await effect.carried.find_similar(effect):
                self._note(
                    f"A call of {effect.server}.{effect.tool} may repeat one of an earlier run in "
                    "other words, so it would wait for you."
                )
            self._list(effect)
            return await self._stand_in(effect)
        result = await onward(effect)
        if result["outcome"] == "failed" and effect.server in self._written_servers:
            self._obstacle = (
                f"It got as far as {effect.server}.{effect.tool}, which failed. That read may "
                "need a write that was held back."
            )
        return result

    def _list(self, effect: Effect) -> None:
        """Adds a write that policy has permitted to `writes`."""
        if len(self.writes) < MOST_WRITES:
            self.writes.append(self._shown(effect))
        else:
            self._note(f"Only the first {MOST_WRITES:,} writes are listed.")

    def _shown(self, effect: Effect) -> HeldWrite:
        call = effect.target or effect
        arguments = recording.shown_arguments(call.arguments, self._redact)
        return HeldWrite(server=call.server, tool=call.tool, arguments=arguments)

    async def _stand_in(self, effect: Effect) -> ToolResult:
        target = effect.target
        assert target
        name, kind, tool = f"{target.server}.{target.tool}", recording.kind_of(effect), None
        if target.may_only_read:
            self._note(
                f"{target.server} marks no tool as a read, so {name} was held back as a write. If "
                "it only reads, list it under readOnlyTools in mcp.json."
            )
        if kind not in self._last_results:
            find = (recording.last_result, self._user, self._invocation.name, kind)
            self._last_results[kind] = await self._services.db.read(*find)
        if effect.kind == "tool":
            tool = (await self._toolbox.tool_list(target.server)).find(target.tool)
        if effect.kind in ("tool", "request"):
            assert self._job
            self._job.note_stand_in()
            self._last_stand_in = name
            self._written_servers.add(effect.server)
            is_notebook = self._invocation.definition.is_notebook
            self._has_unwatched_stand_in |= effect.kind == "request" or is_notebook
        return stand_in(effect, self._last_results[kind], tool)

    async def _notify(self, broker: Broker, text: str) -> None:
        """Serves `job.notify`, which only a saved tool may use, also for code that isn't saved."""
        notify = self._services.broker_for(self._user).notify
        assert notify
        with WorkContext(SCOPE + self._invocation.name).entered():
            await notify(broker, text)

    async def _spawn(self, task: str, options: JsonObject) -> str:
        """Runs one task at a time, each on what the earlier ones have left of the budget."""
        asked = options.get("max_usd")
        if not isinstance(asked, int | float | None):
            raise InvalidInput("max_usd is a number.")
        async with self._spawning:
            most = self._usd_left if asked is None else max(0, min(asked, self._usd_left))
            self._usd_left -= most  # A run that is cut off may have spent all of it.

            def settle(ended: RunResult) -> None:
                self._usd_left = max(0, self._usd_left + most - ended.cost.usd_estimate)
                if ended.error_code == "budget_exceeded" and most != asked:
                    self._obstacle = (
                        f"It got as far as a spawn that needs more than is left of a dry run's "
                        f"${self._budget:g} (--max-usd-per-firing)."
                    )

            limited = options | {"max_usd": most}
            try:
                return await self._services.runs.spawn(self._user, task, limited, on_end=settle)
            except InvalidInput:  # It never started.
                self._usd_left += most
                raise

    def _note(self, note: str) -> None:
        if note not in self.notes and len(self.notes) < MOST_NOTES:
            self.notes.append(note)
