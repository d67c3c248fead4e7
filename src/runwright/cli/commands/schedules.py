"""`runwright schedules`."""

import sys
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.input import json_object
from runwright.cli.output import JsonFlag, print_answer, print_json, print_table, printable
from runwright.cli.running import with_app
from runwright.saved.records import Schedule

command = typer.Typer(
    add_completion=False, no_args_is_help=True, help="Run saved tools at set times."
)

ScheduleId = Annotated[str, typer.Argument(help="From `runwright schedules list`.")]


@command.command()
@with_app
async def add(
    app: App,
    tool: Annotated[str, typer.Argument(help="A saved tool.")],
    cron: Annotated[
        str,
        typer.Argument(help="In quotes: five fields, or six with seconds first: '0 9 * * MON-FRI'"),
    ],
    arguments: Annotated[str, typer.Option(metavar="JSON", help="The tool's arguments.")] = "{}",
    timezone: Annotated[
        str | None, typer.Option(help="Such as Europe/Berlin. Unset: this machine's.")
    ] = None,
    max_usd: Annotated[float | None, typer.Option(help="What one firing may spend.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Schedule a saved tool. It fires with at most this command's rights."""
    given = json_object(arguments, "--arguments")
    user = app.settings.user
    _print(await app.schedules.create(user, tool, cron, given, timezone, max_usd=max_usd), as_json)


@command.command()
@with_app
async def edit(
    app: App,
    schedule_id: ScheduleId,
    cron: Annotated[str | None, typer.Option(help="In quotes, as for `add`.")] = None,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="The tool's arguments.")
    ] = None,
    timezone: Annotated[str | None, typer.Option(help="Such as Europe/Berlin.")] = None,
    max_usd: Annotated[float | None, typer.Option(help="What one firing may spend.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Give a schedule this command's rights, and change what the options name."""
    given = None if arguments is None else json_object(arguments, "--arguments")
    edited = await app.schedules.edit(
        app.settings.user,
        schedule_id,
        cron=cron,
        timezone=timezone,
        arguments=given,
        max_usd=max_usd,
    )
    _print(edited, as_json)
    print(f"It now has the rights of: {app.runs.router.rights.worker_command()}", file=sys.stderr)


@command.command("list")
@with_app
async def list_schedules(
    app: App,
    tool: Annotated[str | None, typer.Option(help="Only this tool's.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List schedules, with their next times and how their last firings went."""
    found = await app.schedules.all(app.settings.user, tool)
    if as_json:
        print_json({"schedules": found})
        return
    rows = [
        (s.schedule_id, s.tool, s.cron, s.timezone, _next(s), s.last_status, s.last_run_id)
        for s in found
    ]
    print_table(["id", "tool", "cron", "time zone", "next", "last", "last run"], rows)
    problems = [f"{each.schedule_id}: {each.problem}" for each in found if each.problem]
    for line in [*problems, *dict.fromkeys(each.notice for each in found if each.notice)]:
        print(printable(line), file=sys.stderr)


@command.command()
@with_app
async def pause(app: App, schedule_id: ScheduleId, as_json: JsonFlag = False) -> None:
    """Stop firing. A firing that has begun goes on."""
    _print(await app.schedules.pause(app.settings.user, schedule_id), as_json)


@command.command()
@with_app
async def resume(app: App, schedule_id: ScheduleId, as_json: JsonFlag = False) -> None:
    """Fire again, from the next tick on."""
    _print(await app.schedules.resume(app.settings.user, schedule_id), as_json)


@command.command()
@with_app
async def run(app: App, schedule_id: ScheduleId, as_json: JsonFlag = False) -> int:
    """Fire now, and print the result. If this command is stopped, a worker finishes the run."""
    from runwright.cli.run_view import follow

    run_id = await app.schedules.run_now(app.settings.user, schedule_id)
    await follow(app, run_id)
    result = await app.runs.result(app.settings.user, run_id)
    await app.runs.drain(app.settings.drain_timeout)  # Lets the schedule record the result.
    if as_json:
        print_json(result)
    else:
        for text in filter(None, [result.data.get("logs"), result.error]):
            print(printable(text.rstrip()), file=sys.stderr)
        if result.merged_output is not None:
            print_answer(result.merged_output)
    return int(result.status != "completed")


@command.command()
@with_app
async def delete(app: App, schedule_id: ScheduleId, as_json: JsonFlag = False) -> None:
    """Delete a schedule, and cancel a firing that hasn't ended. Its tool stays."""
    deleted = await app.schedules.delete(app.settings.user, schedule_id)
    if as_json:
        print_json(deleted)
    else:
        print(f"Deleted the schedule {deleted.schedule_id} of {deleted.tool}.")


def _print(schedule: Schedule, as_json: bool) -> None:
    if as_json:
        print_json(schedule)
        return
    print(f"{schedule.schedule_id}: {schedule.tool}. {schedule.meaning} ({schedule.timezone}).")
    print(f"Next: {_next(schedule)}" if schedule.next_run else "It is paused.")
    if schedule.notice:
        print(schedule.notice, file=sys.stderr)


def _next(schedule: Schedule) -> str:
    return f"{schedule.next_run:%a %Y-%m-%d %H:%M:%S}" if schedule.next_run else "paused"
