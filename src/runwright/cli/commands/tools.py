"""`runwright tools`."""

import json
import sys
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.approval_prompt import prompting
from runwright.cli.commands import _saved
from runwright.cli.output import JsonFlag, print_json, print_table
from runwright.cli.running import with_app
from runwright.errors import InvalidInput
from runwright.tools.results import SearchResult

command = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    help="List, search and call the tools of your other MCP servers, and save your own.",
)
command.add_typer(_saved.commands)

EXIT_CODES = {None: 0, "not_found": 2, "invalid_input": 2}
ServerOption = Annotated[str | None, typer.Option("--server", help="Only this server.")]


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
async def call(
    app: App,
    server: str,
    tool: str,
    arguments: Annotated[str, typer.Argument(help="A JSON object, or - for stdin.")] = "{}",
    as_json: JsonFlag = False,
) -> int:
    """Call one tool, with no approval, and print its data. --json prints the whole result."""
    try:
        given = json.loads(sys.stdin.buffer.read() if arguments == "-" else arguments)
    except (ValueError, RecursionError) as error:
        example = """'{"path": "a.txt"}'"""
        raise InvalidInput(f"The arguments are not JSON: {error}. Write {example}.") from None
    async with prompting(app):
        toolbox = app.tools.for_user(app.settings.user)
        result = await toolbox.call(server, tool, given, typed_by_person=True)
    if result["logs"] and not as_json:
        from runwright.cli.run_view import printable

        print(printable("\n".join(result["logs"])), file=sys.stderr)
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
        [f"{c.started_at.astimezone():%Y-%m-%d %X}", c.server, c.tool, c.outcome, c.duration_ms]
        for c in calls
    ]
    if any(each.approved_by or each.approval_id for each in calls):
        columns += ["approved by", "approval"]
        for row, each in zip(rows, calls, strict=True):
            row += [each.approved_by and f"{each.approved_by} ({each.approved_via})"]
            row += [each.approval_id]
    print_table(columns, rows)


def _report_problems(found: SearchResult) -> int:
    """The exit code: a failure only if a server failed and there is nothing to show."""
    for status in found.servers:
        if status.problem:
            print(status.problem, file=sys.stderr)
    return int(not found.tools and any(status.state == "failed" for status in found.servers))
