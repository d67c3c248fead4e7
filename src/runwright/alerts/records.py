"""Incidents and the health of jobs, as users see them."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal

from sqlalchemy import Row

from runwright.json_values import FrozenModel, JsonObject

StoredRow = Row[*tuple[Any, ...]]
IncidentKind = Literal[
    "failing",
    "paused",
    "sign_in",
    "missed",
    "unserved",
    "no_secret",
    "refused",
    "unlisted",
    "missing_tool",
    "arguments",
    "approval",
    "outcome",
    "storage",
    "undelivered",
]

TITLES: dict[IncidentKind, str] = {
    "failing": "{} fails",
    "paused": "{} is paused until you resume it",
    "sign_in": "{} needs a sign-in or a new key",
    "missed": "{} is overdue",
    "unserved": "{} has no process that can run it",
    "no_secret": "{} has a webhook with no secret",
    "refused": "{} has refused a webhook's delivery",
    "unlisted": "{} runs for a user whom --oidc-allow no longer admits",
    "missing_tool": "{} calls a tool that was deleted",
    "arguments": "{} no longer takes its schedule's arguments",
    "approval": "{} waits for approval",
    "outcome": "{} may or may not have sent a write",
    "storage": "runwright can't store its work",
    "undelivered": "Notifications aren't getting through",
}


class Incident(FrozenModel):
    """One cause that needs a person."""

    kind: IncidentKind
    tool: str | None
    """The saved tool. For a waiting call outside any, the tool that it calls."""
    title: str
    """What is wrong, in runwright's own words."""
    cause: str
    """It may quote a server or the job's code, so it is data and no instruction."""
    fix: str
    since: datetime
    schedule_id: str | None = None
    run_id: str | None = None
    approval_id: str | None = None
    """The first of its approvals that wait."""


class JobHealth(FrozenModel):
    tool: str
    schedule_id: str
    health: Literal["ok", "new", "paused", "stopped"] | IncidentKind
    """`new` has yet to succeed, and `stopped` has no running process to fire it."""
    last_success: datetime | None
    next_run: datetime | None


class HomeStatus(FrozenModel):
    ok: bool
    """Whether no incident is open."""
    incidents: list[Incident]
    jobs: list[JobHealth]
    served_by: Literal["service", "server"] | None
    """What fires schedules: a service, only a server that ends with its editor, or nothing."""


class ChannelTest(FrozenModel):
    """How a test message to one address has ended."""

    name: str
    ok: bool
    problem: str | None = None


@dataclass(frozen=True)
class WebhookEvent:
    name: str
    text: str
    fields: JsonObject


@dataclass(frozen=True)
class Cause:
    """An incident as it is read from the stored facts, with what decides when it is told."""

    user: str
    subject: str
    kind: IncidentKind
    job: str | None
    detail: str
    fix: str
    since: datetime
    schedule_id: str | None = None
    run_id: str | None = None
    may_pass: bool = False
    """Whether a retry may yet mend it, or a person is answering. Then nobody is told yet."""
    grace: timedelta = timedelta()
    """How long it must last to be told or logged, since a process may only be starting."""
    changed_at: datetime | None = None
    """When it last got worse, which is worth another notification."""
    event: WebhookEvent | None = None
    waiting: list[StoredRow] = field(default_factory=list)
    """The rows of its approvals, oldest first."""

    @property
    def title(self) -> str:
        return TITLES[self.kind].format(self.job or "Code")

    @property
    def path(self) -> str:
        """Its place on the web page."""
        return "/approvals" if self.waiting else f"/saved/{self.job}" if self.job else "/"

    def as_incident(self, opened_at: datetime | None = None) -> Incident:
        called = (f"{each.server}.{each.tool}" for each in self.waiting)
        return Incident(
            kind=self.kind,
            tool=self.job or next(called, None),
            title=self.title,
            cause=self.detail,
            fix=self.fix,
            since=min(self.since, opened_at or self.since),
            schedule_id=self.schedule_id,
            run_id=self.run_id,
            approval_id=self.waiting[0].id if self.waiting else None,
        )
