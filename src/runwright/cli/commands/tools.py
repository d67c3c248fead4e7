"""`runwright tools`."""

import json
import sys
from pathlib import Path
from textwrap import shorten
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.approval_prompt import TerminalPrompt, confirm, has_terminal, prompting
from runwright.cli.input import json_object
from runwright.cli.output import JsonFlag, print_json, print_note, print_table, printable
from runwright.cli.running import with_app
from runwright.cli.saved_view import print_dry_run, print_overview, print_writes
from runwright.clock import local_time
from runwright.tools.results import SearchResult

command = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    help="List, search and call the tools of your other MCP servers, and save your own.",
)

MAY_REPEAT = "If you save it again, it may repeat what it has done."
EXIT_CODES = {None: 0, "not_found": 2, "invalid_input": 2}
ServerOption = Annotated[str | None, typer.Option("--server", help="Only this server.")]
Force = Annotated[
    bool, typer.Option("--force", help="Go on if that breaks a schedule or a calling tool.")
]
KeepRules = Annotated[
    bool, typer.Option("--keep-rules", help="Give it the rules of the version before.")
]
SavedName = Annotated[str, typer.Argument(help="From `runwright tools list --server saved`.")]


@command.command("list")
@with_app
async def list_tools(
    app: App,
    server: ServerOption = None,
    refresh: Annotated[bool, typer.Option("--refresh", help="Ask each server anew.")] = False,
    as_json: JsonFlag = False,
) -> int:
    """List every tool. A server that can't be reached is named on stderr."""
    found = await app.tools.for_user(app.settings.user).list_tools(server, fresh=refresh)
    if not found.servers:
        config = app.settings.mcp_config or app.settings.home / "mcp.json"
        print(f"No servers. List yours in {config}, or use --mcp-config FILE.", file=sys.stderr)
    if as_json:
        print_json(found)
    elif found.tools:
        rows = [(tool.server, tool.name, tool.description) for tool in found.tools]
        print_table(["server", "tool", "description"], rows)
    return _report_problems(found)


@command.command()
@with_app
async def search(
    app: App,
    query: Annotated[list[str], typer.Argument(help="What the tool should do.")],
    server: ServerOption = None,
    limit: Annotated[int, typer.Option(min=1, help="The most tools to show.")] = 10,
    as_json: JsonFlag = False,
) -> int:
    """Find the tools that fit best."""
    toolbox = app.tools.for_user(app.settings.user)
    found = await toolbox.search(" ".join(query), server=server, limit=limit)
    if as_json:
        print_json(found)
    elif found.tools:
        rows = [(tool.server, tool.name, tool.signature, tool.description) for tool in found.tools]
        print_table(["server", "tool", "signature", "description"], rows)
    else:
        print("No tool fits. `runwright tools list` shows them all.", file=sys.stderr)
    return _report_problems(found)


@command.command()
@with_app
async def declarations(app: App, server: ServerOption = None) -> int:
    """Print the TypeScript declarations of runwright/servers, for a .d.ts file."""
    text, statuses = await app.tools.for_user(app.settings.user).declarations(server)
    print(text, end="")
    return _report_problems(SearchResult(tools=[], servers=statuses))


@command.command()
@with_app
async def call(
    app: App,
    server: str,
    tool: str,
    arguments: Annotated[str, typer.Argument(help="A JSON object, or - for stdin.")] = "{}",
    as_json: JsonFlag = False,
) -> int:
    """Call one tool, with no approval, and print its data. --json prints the whole result."""
    given = json_object(arguments, "ARGUMENTS")
    async with prompting(app):
        toolbox = app.tools.for_user(app.settings.user)
        result = await toolbox.call(server, tool, given, typed_by_person=True)
    if result["logs"] and not as_json:
        print_note("\n".join(result["logs"]))
    if as_json:
        print_json(result)
    elif not result["successful"]:
        print(result["error"], file=sys.stderr)
    else:
        if isinstance(data := result["data"], str):
            print(data)
        elif data is not None:
            print_json(data)
        if result["content"]:
            print("The result also has images or resources: use --json.", file=sys.stderr)
    return EXIT_CODES.get(result["error_code"], 1)


@command.command()
@with_app
async def history(
    app: App,
    limit: Annotated[int, typer.Option(min=1, help="The most calls to show.")] = 50,
    as_json: JsonFlag = False,
) -> None:
    """Show the record of calls, newest first."""
    await app.approvals.close_orphans(app.settings.user)
    calls = await app.tools.for_user(app.settings.user).calls(limit)
    if as_json:
        print_json(calls)
        return
    columns = ["time", "server", "tool", "outcome", "ms"]
    rows = [
        [local_time(c.started_at, seconds=True), c.server, c.tool, c.outcome, c.duration_ms]
        for c in calls
    ]
    if any(each.approved_by or each.approval_id for each in calls):
        columns += ["approved by", "approval"]
        for row, each in zip(rows, calls, strict=True):
            row += [each.approved_by and f"{each.approved_by} ({each.approved_via})"]
            row += [each.approval_id]
    if any(each.error for each in calls):
        columns += ["reason"]
        for row, each in zip(rows, calls, strict=True):
            row += [shorten(each.error or "", 100, placeholder="…")]
    print_table(columns, rows)


@command.command()
@with_app
async def save(
    app: App,
    file: Annotated[Path, typer.Argument(help="Python with a function main, or a notebook.")],
    name: Annotated[str | None, typer.Option(help="Default: the file's name.")] = None,
    example: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Save it only if a dry run with these succeeds."),
    ] = None,
    uses: Annotated[
        list[str] | None,
        typer.Option(help="All that it may use: SERVER.TOOL globs and host:HOST, with commas."),
    ] = None,
    description: Annotated[str | None, typer.Option(help="Default: its docstring.")] = None,
    keep_rules: KeepRules = False,
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Save a file as a tool of the server `saved`, or as a new version of one."""
    from runwright.saved.records import NewTool

    own_name, code = await app.saved.read_file(file)
    arguments = None if example is None else json_object(example, "--example")
    entries = ",".join(uses).split(",") if uses else None
    new = NewTool(name or own_name, code, description, arguments, entries)
    async with prompting(app):
        saved = await app.saved.save(app.settings.user, new, force=force, keep_rules=keep_rules)
    if as_json:
        print_json(saved)
        return
    print(printable(f"Saved version {saved.version}: {saved.signature}"))
    print(printable(f"It may use: {', '.join(saved.uses) or 'no tools or hosts'}"))
    if saved.writes is not None:
        print(
            printable(f"The example gave: {json.dumps(saved.example_result, ensure_ascii=False)}")
        )
        print_writes(saved.writes)
    _print_rules_and_notes(saved.rules, saved.problems + saved.notes)


@command.command()
@with_app
async def test(
    app: App,
    name: Annotated[str, typer.Argument(help="A saved tool, or with --file a new name.")],
    file: Annotated[Path | None, typer.Option(help="Try this code in its place.")] = None,
    arguments: Annotated[
        str, typer.Option(metavar="JSON", help="An object, or - for stdin.")
    ] = "{}",
    against: Annotated[
        int | None, typer.Option(metavar="N", help="Compare it with so many past runs.")
    ] = None,
    schedule: Annotated[
        str | None, typer.Option(metavar="ID", help="Try it as that schedule's next firing.")
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Try a tool with no write, and check its types. Exits 1 if it fails or has a problem."""
    code = (await app.saved.read_file(file))[1] if file else None
    given = json_object(arguments, "--arguments")
    async with prompting(app):
        tried = await app.saved.test(
            app.settings.user,
            name,
            code=code,
            arguments=given,
            against=against,
            schedule_id=schedule,
        )
    (print_json if as_json else print_dry_run)(tried)
    return int(bool(tried.problems) or not tried.success)


@command.command()
@with_app
async def restore(
    app: App,
    name: SavedName,
    version: Annotated[int, typer.Argument(help="From `runwright tools versions NAME`.")],
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Make an earlier version the live one again, with its rules and locked packages."""
    saved = await app.saved.restore(app.settings.user, name, version, force=force)
    if as_json:
        print_json(saved)
        return
    print(printable(f"Version {version} is live, as version {saved.version}: {saved.signature}"))
    _print_rules_and_notes(saved.rules, saved.notes)


@command.command()
@with_app
async def repair(
    app: App,
    name: SavedName,
    hint: Annotated[str | None, typer.Option(help="What you know about the cause.")] = None,
    max_usd: Annotated[float, typer.Option(help="Dollars for the model.")] = 0.5,
    max_tries: Annotated[int, typer.Option(min=1, help="Replies of the model.")] = 4,
    as_json: JsonFlag = False,
) -> int:
    """Have a model mend a failing tool, with no write. Its proposal waits for your approval."""
    from runwright.gate.approvals import display

    user = app.settings.user
    print(printable(f"Mending {name}, for at most ${max_usd:.2f}."), file=sys.stderr, flush=True)
    async with prompting(app):
        done = await app.planner.repair(user, name, hint=hint, max_usd=max_usd, max_tries=max_tries)
    print(f"Run {done.run_id}, cost {done.cost.describe(max_usd)}.", file=sys.stderr)
    if as_json:
        print_json(done)
    elif done.proposal is None:
        print_note(f"Nothing is proposed. {done.error}")
    elif has_terminal():
        await TerminalPrompt(app).ask([done.proposal])
    else:
        print(f"{done.proposal.id}  {display.describe(done.proposal)}")
        print(f"It waits. To answer, {display.how_to_answer(app.settings, user)}.", file=sys.stderr)
    return int(done.proposal is None)


@command.command()
@with_app
async def upgrade(
    app: App,
    name: SavedName,
    keep_rules: KeepRules = False,
    force: Force = False,
    as_json: JsonFlag = False,
) -> None:
    """Lock a saved tool's packages at the newest versions that fit, as a new version of it."""
    done = await app.saved.upgrade(app.settings.user, name, force=force, keep_rules=keep_rules)
    changes = [*(f"- {each}" for each in done.removed), *(f"+ {each}" for each in done.added)]
    if as_json:
        print_json(done)
    elif changes:
        print(printable("\n".join([f"Saved version {done.version} of {done.name}.", *changes])))
        _print_rules_and_notes(done.rules, done.notes)
    else:
        print(f"Version {done.version} of {done.name} has the newest packages that fit.")


@command.command()
@with_app
async def show(
    app: App,
    name: SavedName,
    version: Annotated[int | None, typer.Option(help="Default: the latest.")] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Also its state, schedules, incidents and last runs.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print a saved tool as a plain file, which `save` takes."""
    from runwright.gate.approvals.display import visible

    tool = await app.saved.get(app.settings.user, name, version)
    if as_json or everything:
        overview = await app.saved.overview(app.settings.user, name, tool.version)
        if as_json:
            print_json(tool.model_dump() | overview.model_dump())
        else:
            print_overview(overview)
    elif sys.stdout.isatty():
        print(visible(tool.code.expandtabs(4).rstrip("\n")))
    else:  # A Python file is UTF-8, whatever the locale.
        sys.stdout.buffer.write(tool.code.rstrip("\n").encode() + b"\n")


@command.command()
@with_app
async def versions(app: App, name: SavedName, limit: int = 20, as_json: JsonFlag = False) -> None:
    """List a saved tool's versions, newest first."""
    found = await app.saved.versions(app.settings.user, name, limit)
    if as_json:
        print_json(found)
        return
    rows = [(v.version, local_time(v.created_at), v.signature, ", ".join(v.uses)) for v in found]
    print_table(["version", "saved", "signature", "uses"], rows)


@command.command()
@with_app
async def state(
    app: App,
    name: SavedName,
    new: Annotated[str | None, typer.Option("--set", metavar="JSON", help="Replace it.")] = None,
) -> None:
    """Print what a saved tool remembers between runs."""
    if new is not None:
        await app.saved.set_state(app.settings.user, name, json_object(new, "--set"))
    print_json(await app.saved.state(app.settings.user, name))


@command.command()
@with_app
async def delete(
    app: App,
    name: SavedName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask at a terminal.")] = False,
    as_json: JsonFlag = False,
) -> int:
    """Delete a saved tool, with its versions, schedules and all that it remembers."""
    user, asks = app.settings.user, has_terminal() and not (yes or as_json)
    if asks and (memory := (await app.saved.memory(user, name)).describe()):
        print_note(f"This also deletes {memory}. {MAY_REPEAT} A new version would keep all that.")
        if not await confirm("Delete it?"):
            print_note("Nothing was deleted.")
            return 1
    deleted = await app.saved.delete(user, name)
    if as_json:
        print_json(deleted)
    else:
        schedules = f"{deleted.schedules} schedule{'' if deleted.schedules == 1 else 's'}"
        print(f"Deleted {deleted.name}" + (f" and {schedules}." if deleted.schedules else "."))
        if memory := deleted.describe():
            print_note(f"Also deleted: {memory}. {MAY_REPEAT}")
    for each in await app.incidents.open(user):
        if each.kind == "missing_tool":
            print(f"The job {each.tool} will fail. {each.cause} {each.fix}", file=sys.stderr)
    return 0


def _print_rules_and_notes(rules: list[str], notes: list[str]) -> None:
    for rule in rules:
        print(f"A rule allows {rule}.")
    print_note(*notes)


def _report_problems(found: SearchResult) -> int:
    """Print the servers' problems. Return 1 if a server failed and no tool was found."""
    for status in found.servers:
        for problem in filter(None, [status.problem, *(status.warnings or ())]):
            print_note(problem)
    return int(not found.tools and any(status.state == "failed" for status in found.servers))
