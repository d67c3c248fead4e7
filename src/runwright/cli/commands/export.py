"""`runwright export`."""

from pathlib import Path
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.output import JsonFlag, print_json, print_note, printable
from runwright.cli.running import with_app

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def export(
    app: App,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It is made if it is missing.")],
    state: Annotated[
        bool, typer.Option("--state", help="Also what the tools remember, to move them.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the files of tools that you don't have.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite edits, and write what may be a secret.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write your saved tools, their packages, schedules and rules as plain files."""
    done = await app.job_files.export(
        app.settings.user, folder, state=state, prune=prune, force=force
    )
    if as_json:
        print_json(done)
        return
    lines = [*(f"Wrote {x}" for x in done.written), *(f"Removed {x}" for x in done.removed)]
    print(printable("\n".join(lines or [f"{done.folder} is up to date."])))
    print_note(*done.notes)
