"""`runwright ask`."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.input import read_text
from runwright.cli.output import JsonFlag, print_answer, print_json, print_note
from runwright.cli.running import with_app
from runwright.concurrency import alongside
from runwright.errors import InvalidInput
from runwright.runs.request import parse_request

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def ask(
    app: App,
    task: Annotated[str, typer.Argument(help="The task. With - or nothing, stdin.")] = "-",
    mode: Annotated[
        str, typer.Option(help="single, collective, cascade, plan or swarm.")
    ] = "single",
    model: Annotated[
        list[str] | None, typer.Option(help="A model to use. Repeat it; cheap first.")
    ] = None,
    file: Annotated[
        list[str] | None, typer.Option(help="A text file inside a --mount. Repeat it.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(help="Price band: low, medium, high or any.")
    ] = None,
    max_usd: Annotated[float | None, typer.Option(help="The most that the run may cost.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Limit for each reply.")] = None,
    count: Annotated[int | None, typer.Option(help="Members of a collective, 2 to 5.")] = None,
    check: Annotated[str | None, typer.Option(help="Python that raises on a bad `answer`.")] = None,
    check_file: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The same, from a file.")
    ] = None,
    context: Annotated[str | None, typer.Option(help="Hints for picking: python,django.")] = None,
    persona: Annotated[str | None, typer.Option(help="The role that the models take.")] = None,
    merge_style: Annotated[str | None, typer.Option(help="concise, detailed or decision.")] = None,
    merge_model: Annotated[str | None, typer.Option(help="The model that merges.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    as_json: JsonFlag = False,
) -> int:
    """Have one or several models do a task. The answer goes to stdout, progress to stderr."""
    from runwright.cli.run_view import follow

    if check is not None and check_file:
        raise InvalidInput("Give --check or --check-file, not both.")
    if count is not None and mode.strip().lower() != "collective":
        raise InvalidInput("--count is the size of a collective. Add --mode collective.")
    if check_file:
        with check_file.open("rb") as source:
            check = read_text(source, app.settings.source_limit, str(check_file))
    if task == "-":
        if sys.stdin.isatty():
            raise InvalidInput('Give a task, as in `runwright ask "..."`, or pipe one in.')
        task = read_text(sys.stdin.buffer, app.settings.task_limit, "The task")
    merge = {"style": merge_style, "model": merge_model}
    options = {
        "mode": mode,
        "models": model,
        "files": file,
        "budget": budget,
        "max_usd": max_usd,
        "max_tokens": max_tokens,
        "collectiveCount": count,
        "check": check,
        "context": context,
        "role": {"persona": persona} if persona else None,
        "merge": {name: value for name, value in merge.items() if value},
    }
    user = app.settings.user
    run_id = (await app.runs.create(user, parse_request(task, options), here=True)).run_id
    async with alongside(app.runs.wait_or_cancel(user, run_id)) as ending:
        await (asyncio.sleep(0) if quiet else follow(app, run_id))
        result = await ending

    check_failed = result.data.get("check_passed") is False
    if not quiet or result.error or check_failed:
        print_note(result.summary)
    if as_json:
        print_json(result)
    elif result.merged_output is not None:
        print_answer(result.merged_output)
    return 1 if result.status != "completed" or check_failed else 0
