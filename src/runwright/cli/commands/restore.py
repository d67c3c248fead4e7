"""`runwright restore`."""

from pathlib import Path
from typing import Annotated

import typer

from runwright.cli.output import JsonFlag, print_json, printable
from runwright.cli.running import blocking_settings
from runwright.clock import local_time

command = typer.Typer(add_completion=False)

HOW_TO_GO_ON = """\
These jobs may have sent things since the backup. Each of their writes now waits for you, whatever
the rules say: `runwright approvals review` lets you send it, or skip it as done. Once a job has
caught up, release it:"""


@command.command()
def restore(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A file that `runwright backup` wrote.")],
    replace: Annotated[
        bool, typer.Option("--replace", help="Move what the home has now to its folder `replaced`.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a home from a backup. Its jobs send nothing until you have seen what they would."""
    from runwright.home.restore import restore

    settings = blocking_settings(context)
    done = restore(settings, file, replace=replace)
    if as_json:
        print_json(done)
        return
    lines = [f"Restored {done.home} as it was at {local_time(done.created_at, zone=True)}."]
    lines += [f"What it had before is in {done.replaced}."] if done.replaced else []
    if done.left_out:
        lines += ["\nThe backup lacks these keys:", *(f"  {each}" for each in done.left_out)]
    lines += [f"\n{HOW_TO_GO_ON}"] if done.held else []
    for each in done.held:
        whose = "" if each.user == settings.user else f", as --user {each.user}"
        lines.append(f"  runwright approvals approve {each.approval_id}  # {each.tool}{whose}")
    print(printable("\n".join([*lines, *(f"\n{note}" for note in done.notes)])))
