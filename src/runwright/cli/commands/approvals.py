"""`runwright approvals`."""

import sys
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.approval_prompt import TerminalPrompt, has_terminal
from runwright.cli.output import JsonFlag, print_json, print_table
from runwright.cli.running import with_app
from runwright.errors import InvalidInput
from runwright.gate.approvals import display
from runwright.gate.approvals.forms import CHOICES, answer_label, parse_arguments, parse_patterns
from runwright.gate.approvals.records import Approval, Decision
from runwright.gate.approvals.service import decision, too_late

command = typer.Typer(
    add_completion=False, no_args_is_help=True, help="Answer the calls that wait for you."
)

Ids = Annotated[list[str], typer.Argument(metavar="ID...", help="From `approvals list`.")]
NOTHING = "Nothing waits for approval."


@command.command("list")
@with_app
async def list_approvals(app: App, as_json: JsonFlag = False) -> None:
    """Show the calls that wait, with their whole arguments, oldest first."""
    waiting = await app.approvals.pending(app.settings.user)
    if as_json:
        print_json(waiting)
    elif waiting:
        print(*map(_describe, waiting), sep="\n\n")
    else:
        print(NOTHING, file=sys.stderr)


@command.command()
@with_app
async def review(app: App) -> None:
    """Answer the calls that wait, at a prompt."""
    if not has_terminal():
        raise InvalidInput("review needs a terminal. Use `approvals list`, then approve or deny.")
    if waiting := await app.approvals.pending(app.settings.user):
        await TerminalPrompt(app).ask(waiting)
    else:
        print(NOTHING, file=sys.stderr)


@command.command()
@with_app
async def approve(
    app: App,
    ids: Ids,
    arguments: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Send these instead, or reply to a question. -: stdin."),
    ] = None,
    always: Annotated[bool, typer.Option("--always", help="Allow the tool from now on.")] = False,
    fixed: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Allow it always, with this argument's value. Repeats."),
    ] = None,
    match: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=GLOB", help="Allow it always, if this argument fits. Repeats."),
    ] = None,
    next_calls: Annotated[
        int, typer.Option("--next", metavar="N", help="Allow N more calls in this execution.")
    ] = 0,
    only_reads: Annotated[
        bool, typer.Option("--only-reads", help="The tool only reads: never ask about it again.")
    ] = False,
    keep_rules: Annotated[
        bool, typer.Option("--keep-rules", help="A tool's new version keeps the old one's rules.")
    ] = False,
    as_json: JsonFlag = False,
) -> int:
    """Let calls go out, or let a job send a call again that didn't arrive."""
    edited = None
    if arguments is not None:
        edited = parse_arguments(sys.stdin.buffer.read() if arguments == "-" else arguments)
    standing = {"always": always, "fixed": fixed or [], "only_reads": only_reads}
    standing |= {"match": parse_patterns(match or []), "keep_rules": keep_rules}
    given = decision(arguments=edited, next_calls=next_calls, **standing)
    return await _answer(app, ids, given, as_json)


@command.command()
@with_app
async def deny(
    app: App,
    ids: Ids,
    reason: Annotated[str | None, typer.Option(help="What the code is told.")] = None,
    as_json: JsonFlag = False,
) -> int:
    """Refuse calls."""
    return await _answer(app, ids, decision(approve=False, reason=reason), as_json)


@command.command()
@with_app
async def skip(
    app: App, approval_id: Annotated[str, typer.Argument(metavar="ID")], as_json: JsonFlag = False
) -> int:
    """Say that a call was done already, or has arrived. It isn't sent, and counts as a success."""
    return await _answer(app, [approval_id], decision(skip=True), as_json)


@command.command()
@with_app
async def show(
    app: App, approval_id: Annotated[str, typer.Argument(metavar="ID")], as_json: JsonFlag = False
) -> None:
    """Show one approval and its answer. `tools history` has the id of each call's."""
    approval = await app.approvals.get(app.settings.user, approval_id)
    if as_json:
        print_json(approval)
        return
    print(_describe(approval))
    answer = f" by {approval.user} ({approval.answered_via})" if approval.answered_via else ""
    print(approval.state.capitalize() + (answer if approval.state != "withdrawn" else ""))
    if meaning := answer_label(approval):
        print(f"Answer: {meaning}")
    for label, value in (("Edited", approval.edited), ("Reason", approval.reason)):
        if value is not None:
            print(f"{label}: {display.as_json(value)}")
    for call in (await app.approvals.calls_of([approval])).values():
        print(display.on_one_line(f"Outcome: {call.outcome}. {call.error or ''}".rstrip(" .")))


@command.command()
@with_app
async def rules(
    app: App,
    earlier: Annotated[
        bool, typer.Option("--earlier", help="Those of saved tools' earlier versions instead.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List what is always allowed."""
    found = await app.approvals.rules(app.settings.user, earlier=earlier)
    if as_json:
        print_json(found)
    elif found:
        rows = [(r.id, f"{r.created_at.astimezone():%F}", display.describe_rule(r)) for r in found]
        print_table(["id", "since", "allows"], rows)
    else:
        print("No rules. `approvals approve ID --always` makes one.", file=sys.stderr)
    if not earlier and (count := len(await app.approvals.rules(app.settings.user, earlier=True))):
        print(f"Earlier versions of saved tools have {count}: add --earlier.", file=sys.stderr)


@command.command()
@with_app
async def revoke(
    app: App,
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="From `approvals rules`.")],
    as_json: JsonFlag = False,
) -> None:
    """Delete rules, so that their calls wait again."""
    revoked = await app.approvals.revoke(app.settings.user, ids)
    if as_json:
        print_json(revoked)
    else:
        for rule in revoked:
            print(f"Revoked {rule.id}: {display.describe_rule(rule)}.")


async def _answer(app: App, ids: list[str], given: Decision, as_json: bool) -> int:
    done = await app.approvals.answer(app.settings.user, ids, given, "command")
    if as_json:
        print_json(done)
    else:
        for each in done.answered:
            meaning = f". {label}." if (label := answer_label(each)) else ""
            print(f"{each.state.capitalize()} {each.id}: {display.on_one_line(each.name)}{meaning}")
        for rule in done.rules:
            print(f"Rule {rule.id} allows {display.describe_rule(rule)}.")
        for each in done.too_late:
            print(too_late(each), file=sys.stderr)
    return 1 if done.too_late else 0


def _describe(approval: Approval) -> str:
    text = f"{approval.id}  {display.describe(approval)}"
    if approval.kind == "question" and approval.input_schema:
        text += f"\n  Reply with --arguments that fit {display.as_json(approval.input_schema)}"
    if approval.needs_own_answer and approval.state == "pending":
        for choice in CHOICES[approval.kind].values():
            text += f"\nrunwright approvals {choice.command:7} {approval.id}  # {choice.label}"
    elif approval.may_only_read and approval.state == "pending":
        text += "\n  Its server marks no reads. If this tool is one, approve it with --only-reads."
    elif approval.has_rules_to_keep and approval.state == "pending":
        text += f"\nTo keep its rules: runwright approvals approve {approval.id} --keep-rules"
    return text
