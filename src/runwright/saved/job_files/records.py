"""What the files of a folder of jobs hold, and what `export` and `apply` report."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)
from pydantic_core import to_jsonable_python

from runwright.gate.approvals import patterns
from runwright.json_values import FrozenModel, JsonObject, canonical, check_json
from runwright.rights import HOST, Rights
from runwright.saved.records import PackageLock
from runwright.settings.hosts import HostPattern


def _as_json_object(given: Any) -> Any:
    """Takes a table, whose dates become text, or JSON text, since TOML has no null."""
    value = json.loads(given) if isinstance(given, str) else to_jsonable_python(given)
    check_json(value)
    return value


def _as_id(given: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,39}", given := given.strip().lower()):
        raise ValueError("write up to 40 letters from a to z, digits and -, as in daily-report")
    return given


ScheduleId = Annotated[str, AfterValidator(_as_id)]
Values = Annotated[JsonObject, BeforeValidator(_as_json_object)]
Text = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00-\x1f]*$")]


class _Entry(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True, extra="forbid", allow_inf_nan=False)


class ScheduleLimits(_Entry):
    """The settings that restrict a schedule. Those that grant something belong to a machine."""

    read_only: bool = False
    confirm: Literal["all"] | None = None
    confirm_tools: list[Text] = []
    deny_tools: list[Text] = []
    allow_tools: list[Text] | list[list[Text]] = []

    @classmethod
    def of(cls, rights: Rights) -> Self:
        lists = [list(each) for each in rights.allow_tools]
        return cls(
            read_only=rights.read_only,
            confirm="all" if rights.confirm == "all" else None,
            confirm_tools=list(rights.confirm_tools),
            deny_tools=list(rights.deny_tools),
            allow_tools=lists[0] if len(lists) == 1 else lists,
        )

    def narrow(self, rights: Rights) -> Rights:
        # Rights keep globs in lower case.
        given = json.loads(self.model_dump_json(exclude_defaults=True).lower())
        if self.allow_tools and isinstance(self.allow_tools[0], str):
            given["allow_tools"] = [given["allow_tools"]]
        limits = Rights.from_json(given)
        return rights & replace(rights, **{name: getattr(limits, name) for name in given})


class ScheduleEntry(_Entry):
    id: ScheduleId | None = None
    cron: Text | None = None
    webhook: Text | None = None
    watch: Text | None = None
    timezone: Text | None = None
    max_usd: float | None = None
    paused: bool = False
    arguments: Values = {}
    limits: ScheduleLimits = Field(default_factory=ScheduleLimits)


class RuleEntry(_Entry):
    server: Text
    tool: Text
    only_reads: bool = False
    through: list[Text] = []
    """The inner saved tools, outermost first, of which the last makes the call."""
    schedule: ScheduleId | None = None
    fixed: Values = {}
    match: dict[str, str] = {}

    @property
    def key(self) -> str:
        return canonical(dict(self))

    @model_validator(mode="after")
    def _check(self) -> Self:
        patterns.check(self.match)
        if (self.only_reads or self.schedule) and (self.fixed or self.match or self.through):
            raise ValueError("a rule with only_reads or schedule takes no fixed, match or through")
        if self.schedule and self.server.startswith(HOST):
            HostPattern.parse(self.server.removeprefix(HOST))
        elif self.tool == "*" and not self.schedule:
            raise ValueError("a rule is for one tool, so write its name in the place of *")
        return self


class RulesFile(_Entry):
    """`rules.toml`: the rules that hold everywhere."""

    rules: list[RuleEntry] = []


class JobFile(_Entry):
    """`tools/NAME.toml`."""

    mounts: list[Text] | None = None
    schedules: list[ScheduleEntry] = []
    rules: list[RuleEntry] = []


class LockFile(_Entry):
    """`tools/NAME.lock.json`."""

    locks: list[PackageLock] = []


class CarriedEntry(_Entry):
    """A row of `carried_writes`."""

    item: str
    server: Text
    tool: Text
    fingerprint: Text
    outcome: Literal["ok", "unknown", "refused"]
    is_of_this_version: bool
    is_stale: bool
    is_dismissed: bool
    created_at: AwareDatetime
    arguments: JsonObject
    result: JsonObject | None


class StateFile(_Entry):
    """`tools/NAME.state.json`: all that a tool remembers."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    state: JsonObject = {}
    since: dict[str, AwareDatetime] = {}
    """By schedule, the tick of its last firing that succeeded."""
    items: dict[str, list[str]] = {}
    """By function, the keys that `each` has handled."""
    carried: list[CarriedEntry] = []

    @property
    def essence(self) -> str:
        """The text by which to compare two of these."""
        items = {handler: sorted(keys) for handler, keys in self.items.items()}
        return canonical(self.model_dump(mode="json") | {"items": items})


@dataclass(frozen=True)
class ToolFiles:
    """One tool in a folder."""

    name: str
    filename: str
    code: str
    job: JobFile
    locks: list[PackageLock]
    state: StateFile | None = None


@dataclass(frozen=True)
class JobFolder:
    tools: list[ToolFiles]
    rules: list[RuleEntry]
    notes: list[str] = field(default_factory=list)

    def contents(self) -> Iterator[BaseModel]:
        """Yields the content of each file that isn't code."""
        yield RulesFile(rules=self.rules)
        for tool in self.tools:
            yield from (tool.job, LockFile(locks=tool.locks), tool.state or StateFile())


class Exported(FrozenModel):
    folder: Path
    tools: list[str]
    written: list[str]
    removed: list[str]
    """The files that were written and removed. The others were up to date."""
    notes: list[str]


class JobChange(FrozenModel):
    action: Literal["add", "change", "delete"]
    kind: Literal["tool", "schedule", "rule", "state"]
    tool: str | None
    """None for a rule that holds everywhere."""
    summary: str
    diff: str | None = None
    widens: bool = False
    """Whether something that was there before may now do more."""

    def __str__(self) -> str:
        sign = {"add": "+", "change": "~", "delete": "-"}[self.action]
        owner = f" {self.tool}" if self.kind == "tool" else f" of {self.tool}" if self.tool else ""
        return f"{sign} {self.kind}{owner}: {self.summary}{' (allows more)' if self.widens else ''}"


class Applied(FrozenModel):
    changes: list[JobChange]
    notes: list[str]
    is_applied: bool
    """False if the changes were only worked out."""
