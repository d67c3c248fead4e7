"""`runwright service`."""

import os
import sys
import time
from pathlib import Path

import typer
from pydantic import BaseModel

from runwright.app import App
from runwright.cli.output import JsonFlag, print_json, printable
from runwright.cli.running import blocking_settings, loading, with_app
from runwright.cli.service import record, setup
from runwright.cli.service.managers import MARK, ServiceManager, manager_for
from runwright.clock import local_time
from runwright.errors import InvalidInput, Unavailable
from runwright.home.secrets import set_secret
from runwright.sandbox.access import operator_folders
from runwright.settings import Settings, variable_names
from runwright.settings.core import CoreSettings
from runwright.store.files import create_home, write_atomically

START_SECONDS = 90

command = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    help="Keep jobs, the page and webhooks running, as a user service of systemd or launchd.",
)


class ServiceStatus(BaseModel):
    name: str
    file: Path | None
    """The unit or agent, if it is installed."""
    running: record.RunningService | None
    log: Path
    warning: str | None


@command.command()
def install(context: typer.Context) -> None:
    """Install this home's service, start it, and check that it came up.

    Settings that you give as flags go into the home's settings.toml, so that all of its processes
    have them. Run it again to change them, or after your PATH has changed.
    """
    settings = blocking_settings(context)
    home, manager, spec = settings.home, manager_for(settings.home), setup.service_spec(settings)
    manager.require()
    operator_folders(settings)
    before = record.running_service(home)
    if not (before and before.url.endswith(f":{settings.port}")):
        from runwright.server.http.listener import bind

        bind(settings.host, settings.port).close()
    for line in setup.store_flags(settings, context.obj):
        print(line)
    warnings = _offer_secrets(settings) + setup.other_warnings(settings, manager.file)
    if manager.file.exists() and MARK.encode() not in manager.file.read_bytes():
        print(f"Your own file is now {manager.file.rename(f'{manager.file}.old')}.")
    create_home(settings)
    write_atomically(manager.file, manager.render(spec), sync=True)
    logged = record.log_size(home)
    manager.start()
    running = _wait_until_up(manager, home, before, logged)
    print(f"{manager.name} is running, with the page at {running.url}. `runwright web` signs in.")
    for warning in filter(None, [*warnings, manager.outlast_logout(ask=True)]):
        print(warning, file=sys.stderr)


@command.command()
def status(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Say whether the service is running. If not, show its log's end, and exit with 1."""
    home = _home(context)
    manager, running = manager_for(home), record.running_service(home)
    file = manager.file if manager.file.exists() else None
    warning = manager.outlast_logout(ask=False) if file else None
    found = ServiceStatus(
        name=manager.name, file=file, running=running, log=home / record.LOG, warning=warning
    )
    if as_json:
        print_json(found)
    elif running:
        since = local_time(running.since, zone=True)
        print(f"{found.name} is running since {since}: {running.version}, pid {running.pid}.")
        print(f"page  {running.url}\nfile  {file or 'none'}\nlog   {found.log}")
        print(warning or "For its jobs, see `runwright status`.")
    elif file:
        print(f"{found.name} is installed, but not up. {_log(home)}")
        print("`runwright service install` starts it anew.")
    else:
        print(f"No service is installed for {home}. Run `runwright service install`.")
    raise typer.Exit(0 if running else 1)


@command.command()
def uninstall(context: typer.Context) -> None:
    """Stop the service and remove it. The home stays as it is."""
    manager = manager_for(home := _home(context))
    if manager.file.exists():
        manager.remove()
        print(f"Removed {manager.name}. Jobs now run only while another runwright process does.")
    else:
        print(f"No service is installed for {home}.")


@command.command()
@with_app
async def run(app: App) -> None:
    """Be the service: a worker with the page and webhooks. Its manager runs this.

    It ends after an upgrade or a change of settings.toml, so that it is started anew.
    """
    with loading():
        from runwright.cli.service.process import run_service
    await run_service(app)


def _home(context: typer.Context) -> Path:
    """Finds the home without reading its files, since a bad one may be why the service is down."""
    return CoreSettings(**{k: v for k, v in context.obj.items() if k == "home"}).home


def _offer_secrets(settings: Settings) -> list[str]:
    """Offers to store the keys that only this shell has. Returns a warning for each other one."""
    warnings = []
    for name in setup.keys_only_in_shell(settings):
        lack = f"The service won't get this shell's {name}."
        fix = f"printenv {name} | runwright secrets set {name}"
        if sys.stdin.isatty() and typer.confirm(f"{lack} Store it in the home?", True, err=True):
            set_secret(settings, name, os.environ[name])
        elif name in variable_names("database_url"):
            raise InvalidInput(f"{lack} It would use another database, so first run: {fix}")
        else:
            warnings.append(f"{lack} To give it: {fix}")
    return warnings


def _wait_until_up(
    manager: ServiceManager, home: Path, before: record.RunningService | None, logged: int
) -> record.RunningService:
    deadline = time.monotonic() + START_SECONDS
    while (running := record.running_service(home)) is None or running == before:
        if manager.has_crashed() or time.monotonic() > deadline:
            raise Unavailable(
                f"{manager.name} didn't come up. {_log(home, logged)}\nIt is tried again until you "
                "fix that, or run `runwright service uninstall`."
            )
        time.sleep(0.25)
    return running


def _log(home: Path, after: int = 0) -> str:
    lines = "".join(f"\n  {printable(line)}" for line in record.end_of_log(home, after))
    return f"The end of {home / record.LOG}:{lines or ' nothing.'}"
