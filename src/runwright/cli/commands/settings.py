"""`runwright settings`."""

import sys

import typer
from pydantic import BaseModel

from runwright.app import App
from runwright.cli.flags import readable
from runwright.cli.output import JsonFlag, print_json, print_table
from runwright.cli.running import with_app
from runwright.settings import Settings, flag_name, variable_names
from runwright.settings.file import FILE_NAME

command = typer.Typer(add_completion=False)


class Setting(BaseModel):
    flag: str
    variables: list[str]
    value: object
    source: str
    description: str | None


@command.command()
@with_app
async def settings(app: App, as_json: JsonFlag = False) -> None:
    """List every setting, with its present value and where that comes from. Secrets are hidden."""
    values = app.settings.model_dump(mode="json")
    found = {
        name: Setting(
            flag=flag_name(name),
            variables=variable_names(name),
            value=values.get(name),
            source=app.settings.source_of(name),
            description=field.description,
        )
        for name, field in Settings.model_fields.items()
    }
    if as_json:
        print_json(list(found.values()))
        return
    rows = [
        (
            each.flag,
            each.variables[0],
            readable(getattr(app.settings, name)),
            each.source,
            each.description,
        )
        for name, each in found.items()
    ]
    print_table(["flag", "variable", "value", "from", "meaning"], rows)
    file = app.settings.home / FILE_NAME
    print(f"\nFile: {file}{'' if file.exists() else ' (not there)'}", file=sys.stderr)
    print(f"A worker with these rights: {app.rights.worker_command()}", file=sys.stderr)
