"""`runwright apply`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runwright.app import App
from runwright.cli.approval_prompt import confirm, has_terminal
from runwright.cli.output import JsonFlag, print_json, print_note
from runwright.cli.running import with_app

if TYPE_CHECKING:
    from runwright.saved.job_files.records import Applied

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def apply(
    app: App,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="As `export` writes it.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the changes.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Don't ask, also if a job may then do more.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Delete the tools, schedules and rules that it lacks.")
    ] = False,
    state: Annotated[
        bool, typer.Option("--state", help="Also load what the tools remember.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Go on if that breaks something, or replaces a state.")
    ] = False,
    as_json: JsonFlag = False,
) -> int:
    """Make your saved tools, schedules and rules match a folder: all of it, or nothing."""
    user, asks = app.settings.user, has_terminal() and not (yes or dry_run or as_json)
    plan = await app.job_files.plan(user, folder, prune=prune, state=state, force=force)
    if dry_run or asks:
        done = plan.preview
        if asks and done.changes:
            _print(done)
            if not await confirm("Make these changes?"):
                print("Nothing was changed.", file=sys.stderr)
                return 1
            await plan.apply(widen=True)
            print("Done.")
            return 0
    else:
        done = await plan.apply(widen=yes)
    if as_json:
        print_json(done)
    else:
        _print(done)
    return 0


def _print(done: "Applied") -> None:
    from runwright.gate.approvals.display import on_one_line, visible

    for change in done.changes:
        print(on_one_line(str(change)))
        for line in change.diff.split("\n") if change.diff else ():
            print(f"    {visible(line.expandtabs(4))}")
    if not done.changes:
        print("Nothing to change.")
    sys.stdout.flush()
    print_note(*done.notes)
