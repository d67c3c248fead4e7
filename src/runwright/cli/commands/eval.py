"""`runwright eval`."""

import asyncio
import contextlib
import importlib
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.output import JsonFlag, print_json, print_table
from runwright.cli.running import loading, with_app
from runwright.concurrency import TaskSet
from runwright.errors import Unavailable
from runwright.sandbox.broker import Broker

command = typer.Typer(add_completion=False)

BAR_SECONDS = 0.25
LINE_SECONDS = 5


@command.command("eval")
@with_app
async def evaluate(
    app: App,
    suite: Annotated[Path, typer.Argument(help="JSON Lines, plain or gzipped.")],
    samples: Annotated[
        Path | None, typer.Option(help="Score these ready answers, with no model.")
    ] = None,
    mode: Annotated[
        list[str] | None, typer.Option(help="A mode to compare. Repeatable. Default: single.")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help="Repeatable. single tries each alone; other modes get all, cheap first."),
    ] = None,
    repeat: Annotated[int, typer.Option(help="Answers to each case, for pass@k.")] = 1,
    limit: Annotated[int | None, typer.Option(help="Take only the first cases.")] = None,
    max_usd: Annotated[float | None, typer.Option(help="The most that all of it may cost.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Limit for each reply.")] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds for each check.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="An earlier --json result. Exit 1 on a significant fall.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw quality against cost: .png, .svg or .pdf.")
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Score modes, models or ready answers on a suite of cases."""
    with loading():
        await _load(app)
    from runwright.evals.plot import check_target, draw
    from runwright.evals.spec import parse_options
    from runwright.evals.table import remarks, table

    options = parse_options(
        modes=mode,
        models=model,
        repeat=repeat,
        limit=limit,
        max_usd=max_usd,
        max_tokens=max_tokens,
        timeout=timeout,
    )
    if plot:
        check_target(plot)
    views = TaskSet()

    def on_start(run_id: str, resumed: bool) -> None:
        print(f"{'Resuming' if resumed else 'Started'} run {run_id}", file=sys.stderr)
        views.start(_show_progress(app, run_id))

    try:
        report = await app.evals.run(app.settings.user, suite, samples, options, baseline, on_start)
    finally:
        await views.aclose()
    if as_json:
        print_json(report)
    else:
        print_table(*table(report))
    for remark in remarks(report):
        print(remark, file=sys.stderr if as_json else sys.stdout)
    if plot:
        draw(report, plot)
    return 0 if report.is_complete and not report.fell else 1


async def _load(app: App) -> None:
    """Imports the services while the first jails start."""
    app.sandbox.prepare()
    warming = app.sandbox.run_program("", broker=Broker(app.settings.user))
    importing = asyncio.to_thread(importlib.import_module, "runwright.evals.service")
    # An error here is raised again by the eval, after it has reported problems in the suite.
    await asyncio.gather(warming, importing, return_exceptions=True)


async def _show_progress(app: App, run_id: str) -> None:
    """Show a progress bar on a terminal, and otherwise print a line every few seconds."""
    if not sys.stderr.isatty():
        shown = None
        async for counts in _progress(app, run_id, LINE_SECONDS):
            if counts != shown:
                print("[{}/{}]".format(*counts), file=sys.stderr, flush=True)
            shown = counts
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Scoring", total=None)
        async for done, total in _progress(app, run_id, BAR_SECONDS):
            bar.update(task, completed=done, total=total or None)


async def _progress(app: App, run_id: str, seconds: float) -> AsyncIterator[tuple[int, int]]:
    while True:
        await asyncio.sleep(seconds)
        with contextlib.suppress(Unavailable):  # The run outlasts an outage of the database.
            nodes = (await app.runs.status(app.settings.user, run_id)).progress
            yield nodes.done_nodes + nodes.failed_nodes, nodes.total_nodes
