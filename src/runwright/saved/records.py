"""Saved tools and schedules, as the services take and give them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, computed_field

from runwright.clock import now
from runwright.json_values import OMIT_IF_EMPTY, OMIT_IF_NONE, FrozenModel, JsonObject
from runwright.names import python_name
from runwright.saved.dry.results import HeldWrite
from runwright.tools.python.signatures import signature
from runwright.tools.source import SAVED, Tool

KIND = "tool"
"""The kind of a saved tool's runs."""
LOGS, FILE = "logs", "file:"
"""The artifact id of a run's logs, and the prefix before the path in each file's id."""
StartedBy = Literal["hand", "tick", "webhook", "watch", "retry"]
EventState = Literal["waiting", "running", "done", "failed", "skipped"]
Installer = Literal["uv", "npm", "%pip"]
"""`uv` and `npm` install what a tool lists, and `%pip` what one of its cells asks for."""


@dataclass(frozen=True)
class NewTool:
    """A tool to save. Its fields override the settings in its code."""

    name: str
    code: str
    """A Python module with a `main`, or a notebook in the `.src.md` format."""
    description: str | None = None
    example: JsonObject | None = None
    uses: list[str] | None = None
    run_id: str | None = None
    """The planner task that it came from."""
    schedule: "NewSchedule | None" = None


class FileSettings(FrozenModel):
    """The settings in a tool's file: its `[tool.runwright]` table, or a notebook's last line."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    description: str | None = None
    uses: list[str] | None = None
    timeout: float | None = Field(None, gt=0)
    may_fail: list[str] = []
    """A notebook's cells that are expected to raise."""


class PackageLock(FrozenModel):
    """The exact versions to which one list of packages was resolved."""

    installer: Installer
    wanted: list[str]
    versions: list[str]
    """The versions of those packages and their dependencies, as `six==1.17.0` or `zod@4.1.0`."""
    npm_lock: JsonObject = Field({}, exclude_if=lambda lock: not lock)
    """npm's `package-lock.json`, without the registry's address."""


class Definition(FrozenModel):
    """All that is stored of a version of a tool, apart from its name, number and date."""

    code: str
    """The whole file. Saving it again gives the same tool."""
    is_notebook: bool = False
    description: str
    input_schema: JsonObject
    output_schema: JsonObject | None = None
    packages: list[str] = []
    locks: list[PackageLock] = []
    """A lock is added when the code first needs its packages, and never changes."""
    requires_python: str | None = None
    uses: list[str] = []
    mounts: list[str] | None = None
    """The folders it may see: those in `uses`, or else its saver's. None means its caller's."""
    timeout: float | None = None
    run_id: str | None = None

    @property
    def pins(self) -> set[str]:
        """The versions of all its locked packages."""
        return {version for lock in self.locks for version in lock.versions}

    def unsaved(self, name: str) -> "SavedTool":
        """Returns it as the version 0 of a tool."""
        return SavedTool(**dict(self) | {"name": name, "version": 0, "created_at": now()})

    def lock_of(self, installer: Installer, wanted: list[str]) -> PackageLock | None:
        fitting = (x for x in self.locks if x.installer == installer and x.wanted == wanted)
        return next(fitting, None)


class SavedTool(Definition):
    """One stored version of a tool."""

    name: str
    version: int
    created_at: datetime

    def as_tool(self) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.output_schema)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def signature(self) -> str:
        return signature(f"{SAVED}.{python_name(self.name)}", self.as_tool())

    @property
    def definition(self) -> Definition:
        return Definition(**{name: getattr(self, name) for name in Definition.model_fields})

    @property
    def link(self) -> str:
        """How rules and scopes name this version."""
        return f"{self.name}@{self.version}"

    @property
    def filename(self) -> str:
        return self.name + (".src.md" if self.is_notebook else ".py")


class SaveResult(FrozenModel):
    name: str
    version: int
    signature: str
    uses: list[str]
    example_result: Any = OMIT_IF_NONE
    writes: list[HeldWrite] | None = OMIT_IF_NONE
    """The writes that its example would have made."""
    problems: list[str] = OMIT_IF_EMPTY
    """What the type check found."""
    rules: list[str] = OMIT_IF_EMPTY
    """The rules that hold for this version, in words."""
    schedule: "Schedule | None" = OMIT_IF_NONE
    notes: list[str] = OMIT_IF_EMPTY


class Upgraded(FrozenModel):
    name: str
    version: int
    """The new version, or the latest if no package has changed."""
    removed: list[str]
    added: list[str]
    """The packages that left and entered the lock, each with its version."""
    rules: list[str] = OMIT_IF_EMPTY
    notes: list[str] = OMIT_IF_EMPTY


class JobMemory(FrozenModel):
    """What a tool knows of its work so far, and loses when it is deleted."""

    has_state: bool
    handled_items: int
    carried_writes: int
    unfinished_events: int

    def describe(self) -> str:
        """Lists it in words. The text is empty if there is nothing to lose."""
        counts = {
            "handled item": self.handled_items,
            "carried write": self.carried_writes,
            "unfinished event": self.unfinished_events,
        }
        counted = [f"{n:,} {noun}{'s' * (n > 1)}" for noun, n in counts.items() if n]
        return ", ".join(["its state"] * self.has_state + counted)


class Deleted(JobMemory):
    name: str
    schedules: int
    canceled_runs: int


@dataclass(frozen=True)
class CallOutcome:
    """The outcome of one call of a tool's code."""

    success: bool
    result: Any = None
    logs: str = ""
    error: str | None = None
    error_code: str | None = None
    state: JsonObject = field(default_factory=dict)
    """The tool's state after the call."""
    files: dict[str, bytes] = field(default_factory=dict)
    called: list[str] = field(default_factory=list)
    """The tools and hosts that the code called, as entries of `uses`."""
    failed_calls: list[str] = field(default_factory=list)
    """Each call that didn't succeed, with its error. The code may have ignored it."""

    def redacted(self, redact: Callable[[Any], Any]) -> Self:
        """Redacts the texts that may quote a call. The result and the files stay as they are."""
        texts = {name: redact(getattr(self, name)) for name in ("logs", "error", "failed_calls")}
        return replace(self, **texts)


@dataclass(frozen=True)
class Firing:
    """When a run of a saved tool was due. The rest is None unless a schedule started it."""

    scheduled_at: datetime
    timezone: str | None = None
    since: datetime | None = None
    event: JsonObject | None = None
    """A webhook's `headers`, `query` and `body` in base64, or a watched folder's `paths`."""


@dataclass(frozen=True)
class Trigger:
    """What starts a run of a saved tool, and when."""

    started_by: StartedBy
    at: datetime
    schedule_id: str | None = None
    tick: datetime | None = None
    event_id: str | None = None


class PastRun(FrozenModel):
    run_id: str
    tool: str
    version: int
    schedule_id: str | None
    tick: datetime | None
    """When it was due, or its event came. None for a new run that a person started."""
    started_by: StartedBy
    event_id: str | None
    task: str
    """The tool's name and the start of its arguments, redacted."""
    status: str
    summary: str | None
    error: str | None
    error_code: str | None
    created_at: datetime
    finished_at: datetime | None
    folded: int | None = None
    """How many empty firings came just before this one, and are not listed."""


@dataclass(frozen=True)
class NewSchedule:
    """A schedule to make. It has one of `cron`, `webhook` and `watch`."""

    cron: str | None = None
    arguments: JsonObject | None = None
    timezone: str | None = None
    webhook: str | None = None
    watch: str | None = None
    max_usd: float | None = None
    secret: str | None = field(default=None, repr=False)
    """A webhook's secret, if its sender has chosen that."""


class ScheduleEvent(FrozenModel):
    """A webhook's delivery, or the files that came to a watched folder together."""

    event_id: str
    schedule_id: str
    state: EventState
    received_at: datetime
    tries: int
    run_id: str | None
    """Its last run."""
    problem: str | None = OMIT_IF_NONE


class Schedule(FrozenModel):
    schedule_id: str
    tool: str
    arguments: JsonObject
    cron: str | None
    webhook: str | None = OMIT_IF_NONE
    url: str | None = OMIT_IF_NONE
    secret: str | None = Field(None, exclude_if=lambda text: text is None, repr=False)
    """A webhook's. Only a person gets it, on making or editing the schedule."""
    watch: str | None = OMIT_IF_NONE
    timezone: str
    meaning: str
    """When it fires, in words."""
    state: Literal["active", "paused"]
    next_run: datetime | None
    """When it fires next, in its own time zone. That is in the past while a firing is overdue."""
    retry_at: datetime | None = OMIT_IF_NONE
    """When its failed firing is tried again."""
    waiting_events: int = Field(0, exclude_if=lambda count: not count)
    max_usd: float
    last_run_id: str | None
    last_status: str | None
    failures: int
    """The number of consecutive failed firings."""
    skipped: int
    """Ticks that were merged into a late firing."""
    problem: str | None = OMIT_IF_NONE
    """Why its arguments no longer fit, or else why its last firing failed, until one succeeds."""
    notice: str | None = OMIT_IF_NONE
    """Why the schedule can't fire, or which of its rights no running process has."""
