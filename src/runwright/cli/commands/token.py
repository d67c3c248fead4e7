"""`runwright token`."""

from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.output import JsonFlag, print_json, print_table
from runwright.cli.running import with_app
from runwright.store.tokens import Tokens

command = typer.Typer(
    add_completion=False, no_args_is_help=True, help="Manage bearer tokens for `serve --http`."
)


@command.command()
@with_app
async def create(
    app: App,
    user: Annotated[str, typer.Argument(help="Whose token it is. Any name makes a user.")],
    as_json: JsonFlag = False,
    approve: Annotated[
        bool, typer.Option(help="Whether it can answer approvals. Give an agent --no-approve.")
    ] = True,
) -> None:
    """Make a token and print it. It can't be shown again."""
    new = await Tokens(app.db).create(user, can_approve=approve)
    if as_json:
        print_json(new)
    else:
        print(new.token)


@command.command("list")
@with_app
async def list_tokens(app: App, as_json: JsonFlag = False) -> None:
    """List all users' tokens, by id."""
    found = await Tokens(app.db).all()
    if as_json:
        print_json(found)
    else:
        rows = [
            (t.id, t.user, f"{t.created_at:%Y-%m-%d %H:%M} UTC", "yes" if t.can_approve else "no")
            for t in found
        ]
        print_table(["id", "user", "created", "approves"], rows)


@command.command()
@with_app
async def revoke(
    app: App,
    which: Annotated[str, typer.Argument(help="A token, its id, or a user for all of theirs.")],
    as_json: JsonFlag = False,
) -> None:
    """Revoke tokens. Every server refuses them from the next request on."""
    revoked = await Tokens(app.db).revoke(which)
    if as_json:
        print_json(revoked)
    else:
        for token in revoked:
            print(f"Revoked {token.id} of {token.user}.")
