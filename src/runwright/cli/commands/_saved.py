"""The commands of `runwright tools` that are for saved tools."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.approval_prompt import prompting
from runwright.cli.json_input import json_object
from runwright.cli.output import JsonFlag, print_json, print_table
from runwright.cli.running import with_app

commands = typer.Typer()

Name = Annotated[str, typer.Argument(help="From `runwright tools list --server saved`.")]


@commands.command()
@with_app
async def save(
    app: App,
    file: Annotated[Path, typer.Argument(help="Python with a function main, or a notebook.")],
    name: Annotated[str | None, typer.Option(help="Unset: the file's.")] = None,
    example: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Save it only if it runs with these. Writes are real."),
    ] = None,
    uses: Annotated[
        list[str] | None,
        typer.Option(help="All that it may use: SERVER.TOOL globs and host:HOST, with commas."),
    ] = None,
    description: Annotated[str | None, typer.Option(help="Unset: its docstring.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Save a file as a tool of the server `saved`, or as a new version of one."""
    from runwright.cli.run_view import printable
    from runwright.saved.files import read_tool_file
    from runwright.saved.records import NewTool

    own_name, code = await asyncio.to_thread(read_tool_file, app.settings, file)
    arguments = None if example is None else json_object(example, "--example")
    entries = ",".join(uses).split(",") if uses else None
    new = NewTool(name or own_name, code, description, arguments, entries)
    async with prompting(app):
        saved = await app.saved.save(app.settings.user, new)
    if as_json:
        print_json(saved)
        return
    print(printable(f"Saved version {saved.version}: {saved.signature}"))
    print(printable(f"It may use: {', '.join(saved.uses) or 'no tools or hosts'}"))
    if arguments is not None:
        print(
            printable(f"The example gave: {json.dumps(saved.example_result, ensure_ascii=False)}")
        )
    for note in saved.notes:
        print(printable(note), file=sys.stderr)


@commands.command()
@with_app
async def upgrade(app: App, name: Name, as_json: JsonFlag = False) -> None:
    """Lock a saved tool's packages at the newest versions that fit, as a new version of it."""
    from runwright.cli.run_view import printable

    done = await app.saved.upgrade(app.settings.user, name)
    changes = [*(f"- {each}" for each in done.removed), *(f"+ {each}" for each in done.added)]
    if as_json:
        print_json(done)
    elif changes:
        print(printable("\n".join([f"Saved version {done.version} of {done.name}.", *changes])))
    else:
        print(f"Version {done.version} of {done.name} has the newest packages that fit.")


@commands.command()
@with_app
async def show(
    app: App,
    name: Name,
    version: Annotated[int | None, typer.Option(help="Unset: the latest.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a saved tool as a plain file, which `save` takes."""
    from runwright.gate.approvals.display import visible

    tool = await app.saved.get(app.settings.user, name, version)
    if as_json:
        print_json(tool)
    elif sys.stdout.isatty():
        print(visible(tool.code.expandtabs(4).rstrip("\n")))
    else:  # A Python file is UTF-8, whatever the locale.
        sys.stdout.buffer.write(tool.code.rstrip("\n").encode() + b"\n")


@commands.command()
@with_app
async def versions(app: App, name: Name, limit: int = 20, as_json: JsonFlag = False) -> None:
    """List a saved tool's versions, newest first."""
    found = await app.saved.versions(app.settings.user, name, limit)
    if as_json:
        print_json(found)
        return
    rows = [
        (v.version, f"{v.created_at.astimezone():%Y-%m-%d %H:%M}", v.signature, ", ".join(v.uses))
        for v in found
    ]
    print_table(["version", "saved", "signature", "uses"], rows)


@commands.command()
@with_app
async def state(
    app: App,
    name: Name,
    new: Annotated[str | None, typer.Option("--set", metavar="JSON", help="Replace it.")] = None,
) -> None:
    """Print what a saved tool remembers between runs."""
    if new is not None:
        await app.saved.set_state(app.settings.user, name, json_object(new, "--set"))
    print_json(await app.saved.state(app.settings.user, name))


@commands.command()
@with_app
async def delete(app: App, name: Name, as_json: JsonFlag = False) -> None:
    """Delete a saved tool, with its versions, state and schedules."""
    deleted = await app.saved.delete(app.settings.user, name)
    if as_json:
        print_json(deleted)
    else:
        schedules = f"{deleted.schedules} schedule{'' if deleted.schedules == 1 else 's'}"
        print(f"Deleted {deleted.name}" + (f" and {schedules}." if deleted.schedules else "."))
