"""Shows a run in the terminal. What models wrote is never read as markup or terminal codes."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from runwright.app import App
from runwright.cli.approval_prompt import prompting
from runwright.cli.output import print_note, printable
from runwright.clock import now
from runwright.models.prices import format_usd
from runwright.operations.states import UNFINISHED
from runwright.runs.records import Node, RunDetail

REFRESH_SECONDS = 0.2
IN_THE_SUMMARY = ("note", "completed", "failed", "canceled")
STYLES = {
    "completed": "green",
    "running": "cyan",
    "failed": "red",
    "canceled": "yellow",
    "waiting": "yellow",
}
MIN_PARTIAL_LINES = 3


def render(run: RunDetail) -> Group:
    numbers = (Column("time", justify="right"), Column("cost", justify="right"))
    table = Table("node", "status", "model", "after", *numbers, "", box=None, pad_edge=False)
    for node in run.nodes:
        cells = [
            node.model or "",
            ", ".join(node.depends_on),
            _duration(node),
            format_usd(node.cost.billed) if node.started_at else "",
            " ".join((node.error or node.title).split())[:60],
        ]
        status = Text(node.status, STYLES.get(node.status, "dim"))
        table.add_row(Text(printable(node.id)), status, *(Text(printable(cell)) for cell in cells))
    return Group(table, Text(footer(run)))


def footer(run: RunDetail) -> str:
    line = f"Run {run.run_id} ({run.mode}): {run.status}, {run.cost.describe(run.max_usd)}"
    return f"{line}\n{printable(run.waiting_for)}" if run.waiting_for else line


async def follow(app: App, run_id: str) -> None:
    """Show a run's progress on stderr until it ends: a live graph, or a line for each event.

    Partial text goes to stderr too, since a retry or a check can replace it.
    """
    console = Console(stderr=True)
    if console.is_terminal:
        await _follow_live(app, run_id, console)
    else:
        async with prompting(app, run_id=run_id):
            await _follow_by_lines(app, run_id)


async def _follow_live(app: App, run_id: str, console: Console) -> None:
    runs, user = app.runs, app.settings.user
    live = Live(console=console, auto_refresh=False, redirect_stdout=False)

    @contextlib.contextmanager
    def paused() -> Iterator[None]:
        live.stop()
        yield
        live.start()

    with live:
        async with prompting(app, paused, run_id=run_id):
            while True:
                run = await runs.detail(user, run_id)
                shown = Group(render(run), *_newest_lines(run, console))
                live.update(shown, refresh=live.is_started)
                if run.status not in UNFINISHED:
                    return
                await runs.wait(user, run_id, REFRESH_SECONDS)


def _newest_lines(run: RunDetail, console: Console) -> list[Text]:
    """Return the last lines of the latest node's partial text, as many as fit below the graph."""
    node = next((n for n in reversed(run.nodes) if n.partial and n.status != "failed"), None)
    if node is None or node.partial is None:
        return []
    height = max(MIN_PARTIAL_LINES, console.height - len(run.nodes) - 6)
    text = Text(printable(node.partial[-height * console.width :]))
    return [Text(f"\n{node.id}:", "dim"), *list(text.wrap(console, console.width))[-height:]]


async def _follow_by_lines(app: App, run_id: str) -> None:
    runs, user = app.runs, app.settings.user
    # If stdout and stderr are one file, partial text would show the answer twice.
    show_text = not _is_one_file(sys.stdout, sys.stderr)
    seen, status, written, waiting_for = 0, "running", "", None
    while status in UNFINISHED:
        status = await runs.wait(user, run_id, REFRESH_SECONDS)
        events = await runs.events(user, run_id, seen)
        seen = events[-1].id if events else seen
        lines = [event.message for event in events if event.type not in IN_THE_SUMMARY]
        run = await runs.detail(user, run_id)
        if run.waiting_for and run.waiting_for != waiting_for and status in UNFINISHED:
            lines.append(waiting_for := run.waiting_for)
        running = [node for node in run.nodes if node.status == "running"]
        text = running[0].partial or "" if show_text and len(running) == 1 else ""
        if written and (lines or not text.startswith(written)):
            print(file=sys.stderr)
        written = written if text.startswith(written) else ""
        print_note(*lines)
        print(printable(text[len(written) :]), end="", file=sys.stderr, flush=True)
        written = text
    print(footer(await runs.detail(user, run_id)), file=sys.stderr)


def _is_one_file(one: TextIO, other: TextIO) -> bool:
    try:
        return os.path.sameopenfile(one.fileno(), other.fileno())
    except OSError:  # A stream in memory.
        return False


def _duration(node: Node) -> str:
    if node.started_at is None:
        return ""
    return f"{((node.finished_at or now()) - node.started_at).total_seconds():.1f} s"
