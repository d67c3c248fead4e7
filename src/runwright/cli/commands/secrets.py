"""`runwright secrets`."""

import re
import sys
from typing import Annotated

import typer

from runwright.cli.input import read_hidden
from runwright.cli.output import JsonFlag, print_json, print_note, print_table
from runwright.errors import InvalidInput
from runwright.home import secrets
from runwright.settings import load_settings

command = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    help="Keep keys in the home, where every process finds them.",
)
Name = Annotated[str, typer.Argument(help="The variable that it stands in for.")]
OTHER_VARIABLE = re.compile(r"^(export\s+)?[A-Z]+_[A-Z0-9_]+ ?=[^=]", re.MULTILINE)
QUOTED = re.compile(r'"([^"]*)"|\'([^\']*)\'|\u201c(.*)\u201d')


@command.command("set", context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def set_secret(context: typer.Context, name: Name, as_json: JsonFlag = False) -> None:
    """Store a value that you type, or pipe in. Running processes use it at once.

    It serves --secret, ${NAME} in mcp.json, and settings such as OPENROUTER_API_KEY. It wins over
    a variable of the same name.
    """
    settings = load_settings(**context.obj)
    name = secrets.checked_name(settings, name)
    if context.args:
        raise InvalidInput(
            "A value is not an argument, which your shell's history would keep. Run "
            f"`runwright secrets set {name}` and type it, or pipe it in."
        )
    stored = secrets.set_secret(settings, name, _value_in(_read(name), name))
    if as_json:
        print_json(stored)
        return
    print(f"Stored {name}" + (f", which {stored.used_by} reads." if stored.used_by else "."))
    if not stored.used_by:
        print_note(f"To use it, write ${{{name}}} in mcp.json, or give --secret {name}@HOST.")
    if stored.hides_variable:
        print_note(f"This shell's {name} has another value. The secret wins.")


@command.command("list")
def list_secrets(context: typer.Context, as_json: JsonFlag = False) -> None:
    """List the secrets' names, and what reads them. No command shows a value."""
    found = secrets.list_secrets(load_settings(**context.obj))
    if as_json:
        print_json(found)
    else:
        hides = "wins over this shell's variable"
        rows = [(each.name, each.used_by, hides if each.hides_variable else "") for each in found]
        print_table(["name", "read by", "note"], rows)


@command.command()
def delete(context: typer.Context, name: Name) -> None:
    """Delete a secret. A process that has a variable of that name goes back to it."""
    secrets.delete_secret(load_settings(**context.obj), name)
    print(f"Deleted {name}.")


def _read(name: str) -> str:
    given = read_hidden(f"{name} (it isn't shown): ", 4 * secrets.MAX_VALUE_BYTES, "The value")
    if sys.stdin.isatty() and (given.startswith("-----BEGIN") or given.strip() == "{"):
        raise InvalidInput(f"Pipe in a value of several lines: runwright secrets set {name} < FILE")
    return given


def _value_in(text: str, name: str) -> str:
    """Takes the value out of a line from a `.env` file, or out of the quotes that `jq` prints."""
    value = text.strip()
    if re.search(rf"^(export\s+)?{re.escape(name)}\s*=", value, re.MULTILINE):
        import io

        from dotenv import dotenv_values

        print_note(f"Reading the line {name}=… as in a .env file.")
        return dotenv_values(stream=io.StringIO(value), interpolate=False).get(name) or ""
    if OTHER_VARIABLE.search(value):
        raise InvalidInput(f"This looks like a .env file with no line {name}=…. Give only the key.")
    if quoted := QUOTED.fullmatch(value):
        print_note("The quotes around the value are left out.")
        return quoted[quoted.lastindex or 0]
    return value
