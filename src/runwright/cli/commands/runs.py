"""`runwright runs`."""

import sys
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.output import JsonFlag, print_answer, print_json, print_table, printable
from runwright.cli.running import with_app
from runwright.clock import local_time
from runwright.json_values import text_or_json
from runwright.models.accounts import Spend
from runwright.runs.records import RunStatus

command = typer.Typer(
    add_completion=False, no_args_is_help=True, help="List, show, cancel and prune runs."
)

RunId = Annotated[str, typer.Argument(help="From `runwright runs list`.")]


@command.command("list")
@with_app
async def list_runs(
    app: App,
    status: Annotated[
        RunStatus | None, typer.Option(case_sensitive=False, help="Only runs with this status.")
    ] = None,
    search: Annotated[str | None, typer.Option(help="Text at the start of the task.")] = None,
    limit: int = 20,
    show_all: Annotated[bool, typer.Option("--all", help="Don't fold empty firings.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List runs, newest first."""
    runs = await app.runs.recent(
        app.settings.user, status=status, limit=limit, search=search, fold=not show_all
    )
    if as_json:
        print_json({"runs": runs})
        return
    rows = [
        (
            run.run_id,
            run.status,
            run.mode,
            Spend.model_validate(run, from_attributes=True).describe(),
            local_time(run.created_at),
            run.task[:60] + (f" (and {run.folded:,} empty before it)" if run.folded else ""),
        )
        for run in runs
    ]
    print_table(["id", "status", "mode", "cost", "created", "task"], rows)


@command.command()
@with_app
async def show(
    app: App,
    run_id: RunId,
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow it to its end; resume it if it has no process.")
    ] = False,
    events: Annotated[bool, typer.Option("--events", help="List its events instead.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show a run: its graph, cost, writes and answer."""
    from rich.console import Console

    from runwright.cli.run_view import follow, render

    if wait:
        await follow(app, run_id)
    if events:
        found = await app.runs.events(app.settings.user, run_id)
        if as_json:
            print_json({"events": found})
        else:
            rows = [(f"{e.created_at.astimezone():%H:%M:%S}", e.type, e.message) for e in found]
            print_table(["time", "type", "message"], rows)
        return
    run = await app.runs.detail(app.settings.user, run_id)
    if as_json:
        print_json(run)
        return
    print(printable(run.task[:500]), end="\n\n")
    Console(width=None if sys.stdout.isatty() else 160).print(render(run), soft_wrap=True)
    for text in filter(None, [run.error, run.summary]):
        print(printable(text))
    if run.sent:
        print(
            f"\nSent, after {run.sent_earlier:,} earlier writes:" if run.sent_earlier else "\nSent:"
        )
    for call in run.sent:
        text = text_or_json(call.arguments)
        line = f"{call.outcome:7} {call.server}.{call.tool} {text}".replace("\n", " ")
        print(f"  {call.started_at.astimezone():%H:%M:%S} {printable(line[:300])}")
    if failed := run.data.get("failed_calls"):
        print("\nCalls that failed:", *(printable(f"  {each}") for each in failed), sep="\n")
    if run.merged_output is not None:
        print_answer(f"\n{run.merged_output}")


@command.command()
@with_app
async def cancel(app: App, run_id: RunId, as_json: JsonFlag = False) -> None:
    """Stop a run, in whichever process it is. A finished one stays as it is."""
    state = await app.runs.cancel(app.settings.user, run_id)
    if as_json:
        print_json(state)
    else:
        print(state.status)


@command.command()
@with_app
async def prune(
    app: App,
    older_than: Annotated[
        float, typer.Option(metavar="DAYS", help="0 deletes all that have ended.")
    ] = 30,
    as_json: JsonFlag = False,
) -> None:
    """Delete finished runs and their artifacts. Their cost and the record of calls stay."""
    deleted = await app.runs.prune(app.settings.user, older_than)
    if as_json:
        print_json({"deleted": deleted})
    else:
        print(f"Deleted {deleted} run{'' if deleted == 1 else 's'}.")
