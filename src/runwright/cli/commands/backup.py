"""`runwright backup`."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize

from runwright.cli.output import JsonFlag, print_json, print_note
from runwright.cli.running import blocking_settings

command = typer.Typer(add_completion=False)


@command.command()
def backup(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="The file to write, such as home.tar.gz.")],
    secrets: Annotated[
        bool, typer.Option("--secrets", help="Also store secrets, sign-ins, tokens and other keys.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the home's database and files to one file, while it is in use."""
    from runwright.home.backup import back_up, require_home
    from runwright.store.database import Database

    require_home(settings := blocking_settings(context))
    with contextlib.closing(Database(settings)) as db:
        made = back_up(settings, db, file, secrets=secrets)
    if as_json:
        print_json(made)
        return
    size = ByteSize(made.bytes).human_readable()
    print(f"Wrote {made.file} ({size}), {'with its' if secrets else 'without'} secrets.")
    print_note(*made.problems)
