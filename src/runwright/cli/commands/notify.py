"""`runwright notify`."""

import typer

from runwright.app import App
from runwright.cli.output import JsonFlag, print_json, print_table
from runwright.cli.running import with_app

command = typer.Typer(add_completion=False, no_args_is_help=True)


@command.callback()
def notify() -> None:
    """Try the addresses that are told when a job needs you."""


@command.command()
@with_app
async def test(app: App, as_json: JsonFlag = False) -> int:
    """Send a test message to each address, and say whether it was taken."""
    results = await app.alerts.test()
    if as_json:
        print_json(results)
    else:
        print_table(
            ["address", "result"], [(each.name, each.problem or "sent") for each in results]
        )
    return int(not all(each.ok for each in results))
