"""`runwright models`."""

from typing import Annotated, Literal

import typer

from runwright.app import App
from runwright.cli.output import JsonFlag, print_json, print_table
from runwright.cli.running import with_app
from runwright.models.prices import format_usd

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def models(
    app: App,
    search: Annotated[str, typer.Argument(help="Part of a model's id.")] = "",
    budget: Annotated[
        Literal["low", "medium", "high", "any"] | None,
        typer.Option(case_sensitive=False, help="Only this price band."),
    ] = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Don't use the cached list.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the provider's models, the best rated first. Prices are for a million tokens."""
    from runwright.models.picker import in_band, rank

    found = [
        model
        for model in rank(await app.models.catalogue.all(refresh=refresh))
        if search.lower() in model.id.lower() and (budget is None or in_band(model, budget))
    ]
    if as_json:
        print_json({"models": found})
        return
    rows = [
        (
            model.id,
            *(
                [format_usd(model.price.prompt), format_usd(model.price.completion)]
                if model.price and not model.price_is_assumed
                else ["unknown"] * 2
            ),
            model.context_tokens,
            model.ratings.get("intelligence"),
            "yes" if model.supports_tools else "no",
        )
        for model in found
    ]
    print_table(["model", "prompt", "completion", "context", "rating", "tools"], rows)
