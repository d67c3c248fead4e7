"""Shows a run in the terminal. What models wrote is never read as markup or terminal codes."""

import sys

from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from runwright.app import App
from runwright.models.prices import format_usd
from runwright.runs.records import UNFINISHED, Node, RunDetail
from runwright.store.schema import now

REFRESH_SECONDS = 0.2
IN_THE_SUMMARY = ("note", "completed", "failed", "canceled")
STYLES = {"completed": "green", "running": "cyan", "failed": "red", "canceled": "yellow"}


def printable(text: str) -> str:
    return "".join(each if each.isprintable() or each in "\n\t" else " " for each in text)


def print_answer(text: str) -> None:
    """A pipe gets it exactly."""
    print(printable(text) if sys.stdout.isatty() else text, end="" if text.endswith("\n") else "\n")


def render(run: RunDetail) -> Group:
    numbers = (Column("time", justify="right"), Column("cost", justify="right"))
    table = Table("node", "status", "model", "after", *numbers, "", box=None, pad_edge=False)
    for node in run.nodes:
        cells = [
            node.model or "",
            ", ".join(node.depends_on),
            _duration(node),
            format_usd(node.cost.usd_estimate - node.cost.usd_reserved) if node.started_at else "",
            " ".join((node.error or node.title).split())[:60],
        ]
        status = Text(node.status, STYLES.get(node.status, "dim"))
        table.add_row(Text(printable(node.id)), status, *(Text(printable(cell)) for cell in cells))
    return Group(table, Text(footer(run)))


def footer(run: RunDetail) -> str:
    reserved = run.cost.usd_reserved
    spent = f"{format_usd(run.cost.usd_estimate - reserved)} of {format_usd(run.max_usd)}"
    held = f", {format_usd(reserved)} reserved" if reserved else ""
    return f"Run {run.run_id} ({run.mode}): {run.status}, {spent}{held}"


async def follow(app: App, run_id: str) -> None:
    """Until the run ends: a live graph on a terminal, else a line for each event. On stderr."""
    runs, user = app.runs, app.settings.user
    console = Console(stderr=True)
    if console.is_terminal:
        with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
            while True:
                run = await runs.detail(user, run_id)
                live.update(render(run), refresh=True)
                if run.status not in UNFINISHED:
                    return
                await runs.wait(user, run_id, REFRESH_SECONDS)
    seen, status = 0, "running"
    while status in UNFINISHED:
        status = await runs.wait(user, run_id, REFRESH_SECONDS)
        for event in await runs.events(user, run_id, seen):
            seen = event.id
            if event.type not in IN_THE_SUMMARY:
                print(printable(event.message), file=sys.stderr)
    print(footer(await runs.detail(user, run_id)), file=sys.stderr)


def _duration(node: Node) -> str:
    if node.started_at is None:
        return ""
    return f"{((node.finished_at or now()) - node.started_at).total_seconds():.1f} s"
