"""`runwright schedules`."""

import sys
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.input import json_object, read_hidden
from runwright.cli.output import (
    JsonFlag,
    print_answer,
    print_json,
    print_note,
    print_table,
    printable,
)
from runwright.cli.running import with_app
from runwright.errors import InvalidInput
from runwright.saved.records import EventState, Schedule, ScheduleEvent

command = typer.Typer(
    add_completion=False, no_args_is_help=True, help="Run saved tools at set times, or on events."
)

ScheduleId = Annotated[str, typer.Argument(help="From `runwright schedules list`.")]
EventIds = Annotated[list[str], typer.Argument(help="From `runwright schedules events`.")]
TIME = "%a %Y-%m-%d %H:%M:%S"


@command.command()
@with_app
async def add(
    app: App,
    tool: Annotated[str, typer.Argument(help="A saved tool.")],
    cron: Annotated[
        str | None,
        typer.Argument(help="In quotes: five fields, or six with seconds first: '0 9 * * MON-FRI'"),
    ] = None,
    webhook: Annotated[
        str | None,
        typer.Option(
            metavar="KIND", help="Fire on a webhook: github, stripe, slack, standard or token."
        ),
    ] = None,
    watch: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Fire on new files: a folder, or a glob in quotes."),
    ] = None,
    arguments: Annotated[str, typer.Option(metavar="JSON", help="The tool's arguments.")] = "{}",
    timezone: Annotated[
        str | None, typer.Option(help="Such as Europe/Berlin. Unset: this machine's.")
    ] = None,
    max_usd: Annotated[float | None, typer.Option(help="What one firing may spend.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Schedule a saved tool. It fires with at most this command's rights."""
    given = json_object(arguments, "--arguments")
    made = await app.schedules.create(
        app.settings.user,
        tool,
        cron,
        given,
        timezone,
        webhook=webhook,
        watch=watch,
        max_usd=max_usd,
    )
    _print(made, as_json)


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
    _print(edited if as_json else edited.model_copy(update={"secret": None}), as_json)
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
        (s.schedule_id, s.tool, _when(s), s.timezone, _next(s), s.last_status, s.last_run_id)
        for s in found
    ]
    print_table(["id", "tool", "when", "time zone", "next", "last", "last run"], rows)
    problems = [f"{each.schedule_id}: {each.problem}" for each in found if each.problem]
    for line in [*problems, *dict.fromkeys(each.notice for each in found if each.notice)]:
        print_note(line)


@command.command()
@with_app
async def pause(app: App, schedule_id: ScheduleId, as_json: JsonFlag = False) -> None:
    """Stop firing. A firing that has begun goes on."""
    _print(await app.schedules.pause(app.settings.user, schedule_id), as_json)


@command.command()
@with_app
async def resume(app: App, schedule_id: ScheduleId, as_json: JsonFlag = False) -> None:
    """Fire again, from the next tick on. What has failed is tried again at once."""
    _print(await app.schedules.resume(app.settings.user, schedule_id), as_json)


@command.command()
@with_app
async def run(app: App, schedule_id: ScheduleId, as_json: JsonFlag = False) -> int:
    """Fire now, and print the result. If the schedule is failing, this is its retry.

    If this command is stopped, a worker finishes the run.
    """
    from runwright.cli.run_view import follow

    run_id = await app.schedules.run_now(app.settings.user, schedule_id)
    await follow(app, run_id)
    result = await app.runs.result(app.settings.user, run_id)
    await app.runs.drain(app.settings.drain_timeout)  # Lets the schedule record the result.
    if as_json:
        print_json(result)
    else:
        for text in filter(None, [result.data.get("logs"), result.error]):
            print_note(text.rstrip())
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
        events = f", with the events that waited ({n:,})" if (n := deleted.waiting_events) else ""
        print(f"Deleted the schedule {deleted.schedule_id} of {deleted.tool}{events}.")


@command.command()
@with_app
async def secret(
    app: App,
    schedule_id: ScheduleId,
    is_given: Annotated[
        bool, typer.Option("--set", help="Store the sender's own secret, from standard input.")
    ] = False,
    new: Annotated[bool, typer.Option("--new", help="Replace it with a new one.")] = False,
) -> None:
    """Print a webhook's secret, or replace it."""
    user, triggers = app.settings.user, app.triggers
    if is_given and new:
        raise InvalidInput("Give one of --set and --new.")
    if is_given:
        await app.schedules.get(user, schedule_id)
        await triggers.set_secret(user, schedule_id, read_hidden("Secret: ", 4000, "The secret"))
        print("The secret is stored.")
    elif new:
        print(await triggers.set_secret(user, schedule_id, None))
    else:
        print(await triggers.secret(user, schedule_id))


@command.command()
@with_app
async def events(
    app: App,
    schedule_id: ScheduleId,
    state: Annotated[EventState | None, typer.Option(help="Only those in this state.")] = None,
    limit: Annotated[int, typer.Option(help="How many to list.")] = 50,
    as_json: JsonFlag = False,
) -> None:
    """List the events of a webhook or a watched folder, newest first."""
    _print_events(await app.triggers.events(app.settings.user, schedule_id, state, limit), as_json)


@command.command()
@with_app
async def replay(app: App, event_ids: EventIds, as_json: JsonFlag = False) -> None:
    """Have events handled again. One that was done sends its writes anew."""
    user = app.settings.user
    _print_events([await app.triggers.replay(user, each) for each in event_ids], as_json)


@command.command()
@with_app
async def skip(app: App, event_ids: EventIds, as_json: JsonFlag = False) -> None:
    """Give up events that wait or have failed."""
    _print_events([await app.triggers.skip(app.settings.user, each) for each in event_ids], as_json)


def _print(schedule: Schedule, as_json: bool) -> None:
    if as_json:
        print_json(schedule)
        return
    meaning = printable(schedule.meaning)
    print(f"{schedule.schedule_id}: {schedule.tool}. {meaning} ({schedule.timezone}).")
    for label, value in [("URL", schedule.url), ("Secret", schedule.secret)]:
        if value:
            print(f"{label}: {value}")
    print("It is paused." if schedule.state == "paused" else f"Next: {_next(schedule)}")
    if schedule.notice:
        print(schedule.notice, file=sys.stderr)


def _print_events(found: list[ScheduleEvent], as_json: bool) -> None:
    if as_json:
        print_json({"events": found})
        return
    rows = [
        (e.event_id, f"{e.received_at.astimezone():{TIME}}", e.state, e.tries, e.run_id, e.problem)
        for e in found
    ]
    print_table(["id", "received", "state", "tries", "last run", "problem"], rows)


def _when(schedule: Schedule) -> str:
    return schedule.cron or schedule.watch or f"{schedule.webhook} webhook at {schedule.url}"


def _next(schedule: Schedule) -> str:
    text = f"{schedule.next_run:{TIME}}" if schedule.next_run else "on an event"
    text = "paused" if schedule.state == "paused" else text
    return text + (f" ({count:,} waiting)" if (count := schedule.waiting_events) else "")
