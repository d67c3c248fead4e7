"""The `runwright` command. It imports only the command that was asked for."""

import importlib
import io
import pkgutil
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from runwright import __version__
from runwright.cli import commands
from runwright.cli.flags import split_settings
from runwright.errors import InvalidInput, RunwrightError

WORK_FAILED = 1
BAD_INPUT = 2
SETTINGS_NOTE = "Every setting is a flag of every command: `runwright settings` lists them."


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        modules = pkgutil.iter_modules(commands.__path__)
        return [module.name for module in modules if not module.name.startswith("_")]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        names = self.list_commands(ctx)
        if cmd_name not in names:
            ctx.fail(f"No such command {cmd_name!r}. The commands are: {', '.join(names)}.")
        module = importlib.import_module(f"{commands.__name__}.{cmd_name}")
        command = typer.main.get_command(module.command)
        command.name = cmd_name
        command.epilog = command.epilog or SETTINGS_NOTE
        return command


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"runwright {__version__}")
        raise typer.Exit


root = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    epilog=SETTINGS_NOTE,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@root.callback()
def runwright(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """An MCP workbench: sandboxed notebooks, code mode, a planner and multi-model runs."""


def main() -> None:
    """Typer exits by itself, unless the command raises."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character.
    try:
        overrides, arguments = split_settings(sys.argv[1:])
        root(arguments, prog_name="runwright", obj=overrides)
    except* (RunwrightError, OSError) as group:
        failure: Exception = group
    while isinstance(failure, ExceptionGroup):  # Task groups wrap what is raised inside them.
        failure = failure.exceptions[0]
    print(f"runwright: {failure}", file=sys.stderr)
    sys.exit(BAD_INPUT if isinstance(failure, InvalidInput) else WORK_FAILED)
