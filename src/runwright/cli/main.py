"""The `runwright` command. It imports only the command that was asked for."""

import gc
import importlib
import io
import pkgutil
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from runwright import __version__
from runwright.cli import commands
from runwright.cli.flags import note_unused_flags, settings_in_help, split_settings
from runwright.cli.output import print_table
from runwright.cli.running import loading
from runwright.errors import InvalidInput, RunwrightError, first_cause

WORK_FAILED = 1
BAD_INPUT = 2
SETTINGS_NOTE = "Every setting is a flag of every command: `runwright settings` lists them."


class _CommandWithSettings(TyperCommand):
    """A command whose help ends with its main settings, and which names those that it ignores."""

    allow_extra_args = True  # `invoke` refuses them, and says how they usually come about.

    def invoke(self, ctx: Any) -> Any:
        if ctx.args and not self.context_settings.get("allow_extra_args"):
            ctx.fail(
                f"Too many arguments, from {ctx.args[0][:80]!r} on. Put a value in quotes if it "
                "has spaces or a *, such as a cron expression, a glob or JSON."
            )
        command = ctx.command_path.removeprefix("runwright ")
        note_unused_flags(f"{command} --http" if ctx.params.get("http") else command, ctx.obj)
        return super().invoke(ctx)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        super().format_help(ctx, formatter)
        command = ctx.command_path.removeprefix("runwright ")
        print_table(["setting", "default", "meaning"], settings_in_help(command))
        print(f"\n{SETTINGS_NOTE}")


class _Commands(TyperGroup):
    """Finds each command in the module of its name, and imports that module on demand."""

    def list_commands(self, ctx: Any) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        names = self.list_commands(ctx)
        if cmd_name not in names:
            ctx.fail(f"No such command {cmd_name!r}. The commands are: {', '.join(names)}.")
        with loading():
            module = importlib.import_module(f"{commands.__name__}.{cmd_name}")
        for registered in module.command.registered_commands:
            registered.cls = _CommandWithSettings
        command = typer.main.get_command(module.command)
        command.name = cmd_name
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
    """Run the command line, and turn an expected error into a message and an exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character.
    try:
        overrides, arguments = split_settings(sys.argv[1:])
        root(arguments, prog_name="runwright", obj=overrides)
    except* (RunwrightError, OSError) as group:
        failure = first_cause(group)
    finally:
        gc.freeze()  # Python's exit would search every imported object for cycles.
    print(f"runwright: {failure}", file=sys.stderr)
    sys.exit(BAD_INPUT if isinstance(failure, InvalidInput) else WORK_FAILED)
