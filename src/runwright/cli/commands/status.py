"""`runwright status`. It must start fast, so it imports little and draws its own table."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from runwright.app import App
from runwright.cli.output import JsonFlag, printable
from runwright.cli.running import loading, with_app
from runwright.clock import local_time

if TYPE_CHECKING:
    from runwright.alerts.records import HomeStatus

command = typer.Typer(add_completion=False)

MOST_JOBS = 12
MOST_INCIDENTS = 5
NOBODY_IS_TOLD = "To be told of incidents, store an address: runwright secrets set RUNWRIGHT_NOTIFY"
SERVED_BY = {
    "service": "The service is running.",
    "server": "No service is running, so jobs stop when your editor or `runwright web` ends.",
    None: "No service is running, so no job fires.",
}


@command.command()
@with_app
async def status(
    app: App,
    everything: Annotated[bool, typer.Option("--all", help="List every incident and job.")] = False,
    as_json: JsonFlag = False,
) -> int:
    """Say whether every job is all right. Exits 1 if an incident is open."""
    with loading():
        found = await app.incidents.status(app.settings.user)
    lines = _lines(found, everything)
    lines += [NOBODY_IS_TOLD] if found.jobs and not app.settings.notify else []
    print(found.model_dump_json(indent=2) if as_json else printable("\n".join(lines)))
    return int(not found.ok)


def _lines(found: "HomeStatus", everything: bool) -> list[str]:
    count = len(found.incidents)
    lines = [f"{count} open incident{'s' * (count > 1)}." if count else "No incident is open."]
    # No answer can be stored while storage fails, so only that comes before the questions.
    incidents = sorted(found.incidents, key=lambda x: (x.kind != "storage", not x.approval_id))
    for each in (shown := incidents if everything else incidents[:MOST_INCIDENTS]):
        lines += ["", f"{each.title}, since {_when(each.since)}"]
        lines += [f"  {' '.join(each.cause.split())}", f"  {each.fix}"]
    lines += _more(count - len(shown))
    if not found.jobs:
        is_read = all(each.kind != "storage" for each in found.incidents)
        return lines + ["No job is scheduled."] * is_read
    jobs = sorted(found.jobs, key=lambda job: job.health in ("ok", "new", "stopped"))
    jobs = jobs if everything else jobs[:MOST_JOBS]
    rows = [("job", "schedule", "health", "last worked", "next run")]
    rows += [
        (j.tool, j.schedule_id, j.health, _when(j.last_success), _when(j.next_run)) for j in jobs
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    install = "" if found.served_by == "service" else " Start one: runwright service install"
    return [*lines, *_more(len(found.jobs) - len(jobs)), "", SERVED_BY[found.served_by] + install]


def _more(count: int) -> list[str]:
    return [f"… and {count} more: runwright status --all"] if count else []


def _when(moment: datetime | None) -> str:
    return local_time(moment) if moment else "-"
