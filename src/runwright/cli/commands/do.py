"""`runwright do`."""

import sys
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.approval_prompt import prompting
from runwright.cli.output import JsonFlag, print_json
from runwright.cli.run_view import print_answer, printable
from runwright.cli.running import with_app
from runwright.planner.budget import Budget
from runwright.planner.records import Step, TaskResult
from runwright.planner.samples import one_line, to_json

LINE_WIDTH = 160
CALLS_SHOWN = 5
HOW_TO_CONTINUE: dict[str | None, str] = {
    "needs_input": 'To answer: {} "YOUR ANSWER"',
    "budget_exceeded": 'To go on with a new budget: {} "Go on"',
}

command = typer.Typer(add_completion=False)


@command.command()
@with_app
async def do(
    app: App,
    task: Annotated[str, typer.Argument(help="What to do. - reads it from stdin.")],
    max_steps: Annotated[int, typer.Option(help="Replies of the model.")] = Budget.max_steps,
    max_tool_calls: Annotated[
        int, typer.Option(help="Tool calls, also those made by code.")
    ] = Budget.max_tool_calls,
    max_code_runs: Annotated[int, typer.Option(help="Runs of code.")] = Budget.max_code_runs,
    max_usd: Annotated[float, typer.Option(help="Dollars for models.")] = Budget.max_llm_cost_usd,
    context: Annotated[str | None, typer.Option(help="More for the model to know.")] = None,
    earlier: Annotated[
        str | None,
        typer.Option(
            "--continue",
            metavar="RUN_ID",
            help="Go on from an ended task, with a new budget. TASK is your answer or request.",
        ),
    ] = None,
    ask: Annotated[
        bool | None,
        typer.Option(
            help="Let the model end with a question. Default: at a terminal, or with --continue.",
            show_default=False,
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Have a model carry out a task with your tools. Steps go to stderr, the summary to stdout."""
    budget = Budget(max_steps, max_tool_calls, max_code_runs, max_usd)
    if task == "-":
        task = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    planner, user = app.planner, app.settings.user
    can_ask = (sys.stderr.isatty() or earlier is not None) if ask is None else ask
    running = planner.running(user, task, budget, context, continue_run_id=earlier, can_ask=can_ask)
    async with prompting(app), running as run_id:
        async for step in planner.follow(user, run_id):
            print(*_lines(step), sep="\n", file=sys.stderr, flush=True)
    result = await planner.result(user, run_id, outputs=as_json)
    if as_json:
        print_json(result)
    else:
        _conclude(result)
    return 0 if result.success else 1


def _lines(step: Step) -> list[str]:
    details = [
        f"{call.name}: {call.outcome}{' (not sent again)' if call.repeats else ''}"
        for call in step.tool_calls[:CALLS_SHOWN]
        if step.type == "sandbox"
    ]
    if len(step.tool_calls) > CALLS_SHOWN:
        details.append(f"and {len(step.tool_calls) - CALLS_SHOWN} more calls")
    if step.type == "tool":
        details.append(to_json(step.command["arguments"]))
    if step.error and step.type != "fail":
        details.append(f"failed: {step.error.rstrip().rpartition(chr(10))[2]}")
    elif step.type == "search" and step.success:
        details.append(f"-> {', '.join(tool['tool'] for tool in step.output['tools']) or 'none'}")
    elif step.output_key:
        details.append(f"-> {step.output.get('shape') or to_json(step.output.get('data'))}")
    indented = (f"    {one_line(detail, LINE_WIDTH)}" for detail in details)
    return [f"[{step.number}] {step.title}", *indented]


def _conclude(result: TaskResult) -> None:
    used = result.budget_usage
    if result.success:
        print_answer(result.final_summary)
    else:
        print(printable(result.final_summary), file=sys.stderr)
    print(
        f"Steps {used.steps_taken}/{used.max_steps}, "
        f"tool calls {used.tool_calls}/{used.max_tool_calls}, "
        f"code runs {used.code_runs}/{used.max_code_runs}, "
        f"cost {result.cost.describe(used.max_llm_cost_usd)}.\n"
        f"Run {result.run_id}, notebook {result.notebook_id}.",
        file=sys.stderr,
    )
    if hint := HOW_TO_CONTINUE.get(result.error_code):
        print(hint.format(f"runwright do --continue {result.run_id}"), file=sys.stderr)
