"""Puts jobs into the page's words: their states, their times and their events."""

import base64
import contextlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from runwright.alerts.records import HomeStatus, Incident, JobHealth
from runwright.clock import now
from runwright.errors import InvalidInput
from runwright.gate.approvals.forms import NotJson, parse_json
from runwright.json_values import JsonObject

if TYPE_CHECKING:
    from runwright.saved.records import Schedule

NEXT_TIMES = 3
LONGEST_LAID_OUT = 50_000
"""A longer body stays text, since indenting can make it hundreds of times as long."""
UNITS = ((172_800, 86_400, "d"), (5400, 3600, "h"), (90, 60, "min"), (3, 1, "s"))
"""For each unit of time: from how many seconds on it is used, its own seconds, and its name."""
STATES = {
    "arguments": ("can't run", "failed"),
    "missing_tool": ("can't run", "failed"),
    "sign_in": ("needs a sign-in", "failed"),
    "failing": ("failing", "failed"),
    "halted": ("needs resuming", "failed"),
    "no_secret": ("refuses deliveries", "failed"),
    "unserved": ("won't fire", "failed"),
    "missed": ("overdue", "failed"),
    "unlisted": ("its owner is removed", "stopped"),
    "outcome": ("waits for you", "stopped"),
    "approval": ("waits for you", "stopped"),
    "stopped": ("won't fire", "stopped"),
    "narrowed": ("has lost rights", "stopped"),
    "paused": ("paused", "stopped"),
    "partly_paused": ("partly paused", "stopped"),
    "new": ("new", "new"),
    "ok": ("ok", "ok"),
    "unscheduled": ("no schedule", "new"),
}
"""For each state of a job, worst first: its name on the page, and the state whose colour it has."""
STARTED_BY = {
    "hand": "Started by hand",
    "tick": "On schedule",
    "retry": "Tried again",
    "webhook": "By webhook",
    "watch": "For new files",
}

_RANKS = {name: rank for rank, name in enumerate(STATES)}


class JobRow(NamedTuple):
    """A tool, with what its schedules have in common."""

    name: str
    state: str
    schedules: Sequence[JobHealth]

    @property
    def last_success(self) -> datetime | None:
        return max(filter(None, (each.last_success for each in self.schedules)), default=None)

    @property
    def next_run(self) -> datetime | None:
        return min(filter(None, (each.next_run for each in self.schedules)), default=None)


def rows(names: Sequence[str], status: HomeStatus, noticed: Sequence["Schedule"]) -> list[JobRow]:
    """Gives each tool its worst state, and lists those in trouble first."""
    states: dict[str | None, list[str]] = defaultdict(list)
    schedules: dict[str, list[JobHealth]] = defaultdict(list)
    for health in status.jobs:
        schedules[health.tool].append(health)
    for name, own in schedules.items():
        found = {each.health for each in own}
        states[name] += [x for x in ("stopped", "new", "ok") if x in found]
        if "paused" in found:
            states[name].append("paused" if len(found) == 1 else "partly_paused")
    for incident in status.incidents:
        states[incident.tool].append(_state_of(incident))
    for schedule in noticed:
        states[schedule.tool].append(_state_of_notice(schedule))
    worst = {x: min(states[x], key=_RANKS.__getitem__, default="unscheduled") for x in names}
    order = sorted(names, key=lambda name: _RANKS["ok" if worst[name] == "new" else worst[name]])
    return [JobRow(name, worst[name], schedules[name]) for name in order]


def schedule_state(schedule: "Schedule", incidents: Sequence[Incident]) -> tuple[str, str]:
    """Returns a schedule's state and colour. `incidents` are its own."""
    if schedule.last_status == "waiting" and not incidents:
        return "waiting", "stopped"
    states = [
        *map(_state_of, incidents),
        *([_state_of_notice(schedule)] if schedule.notice else []),
    ]
    states += ["paused"] if schedule.state == "paused" else []
    if states:
        return STATES[min(states, key=_RANKS.__getitem__)]
    if schedule.last_status in ("queued", "running"):
        return "running", "running"
    return "scheduled", "ok"


def incidents_of(schedule: "Schedule", incidents: Sequence[Incident]) -> list[Incident]:
    """Picks the incidents of a schedule, and the approvals for which its firing waits."""
    waits = schedule.last_run_id if schedule.last_status == "waiting" else ""
    return [x for x in incidents if x.schedule_id == schedule.schedule_id or x.run_id == waits]


def next_times(cron: str, timezone: str, not_before: datetime | None = None) -> list[datetime]:
    """Lists the coming ticks, in their own time zone."""
    from runwright.saved.schedules.cron import Cron

    when, start = Cron(cron, timezone), max(now(), not_before or now()) - timedelta(microseconds=1)
    return [when.local(tick) for tick in islice(when.ticks_after(start), NEXT_TIMES)]


def in_words(moment: datetime) -> str:
    """Words a time in its own zone, as in `tomorrow at 09:00`."""
    today = now().astimezone(moment.tzinfo).date()
    day = {-1: "yesterday", 0: "today", 1: "tomorrow"}.get((moment.date() - today).days)
    year = "" if moment.year == today.year else f" {moment.year}"
    day = day or f"{moment:%a} {moment.day} {moment:%b}{year}"
    return f"{day} at {moment:%H:%M}" + (f":{moment:%S}" if moment.second else "")


def due(moment: datetime) -> str:
    """Says how soon a time comes, or how long it is overdue."""
    seconds = (moment - now()).total_seconds()
    for least, size, unit in UNITS:
        if abs(seconds) >= least:
            span = f"{abs(seconds) / size:.0f} {unit}"
            return f"in {span}" if seconds > 0 else f"overdue by {span}"
    return "now"


def strip(states: Sequence[str]) -> Markup:
    """Draws a mark for each run."""
    counts = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
    label = f"Its last runs: {counts}" if states else "No runs yet"
    marks = "".join(f'<i data-state="{state}"></i>' for state in states)  # These are our own words.
    return Markup(
        f'<span class="strip" role="img" aria-label="{label}" title="{label}">{marks}</span>'
    )


def with_commands(message: str) -> Markup:
    """Shows what a message has in backticks as code."""
    parts = enumerate(message.split("`"))
    return Markup().join(Markup("<code>{}</code>").format(x) if at % 2 else x for at, x in parts)


def event_parts(event: JsonObject) -> JsonObject:
    """Returns an event with its body as JSON or text, and without its empty parts."""
    if "body" not in event:
        return event
    text = base64.b64decode(event["body"]).decode(errors="replace")
    parts = {name: part for name, part in ({"body": None} | event | {"body": text}).items() if part}
    if len(text) <= LONGEST_LAID_OUT:
        with contextlib.suppress(
            NotJson, InvalidInput
        ):  # It stays text if parsing would change it.
            parts["body"] = parse_json(text)
    return parts


def _state_of(incident: Incident) -> str:
    kind = "halted" if incident.kind == "paused" else incident.kind
    return kind if kind in STATES else "failing"


def _state_of_notice(schedule: "Schedule") -> str:
    return "narrowed" if (schedule.notice or "").startswith("It was made with") else "stopped"
