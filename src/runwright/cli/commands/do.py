"""`runwright do`."""

import sys
from typing import Annotated

import typer

from runwright.app import App
from runwright.cli.approval_prompt import prompting
from runwright.cli.output import JsonFlag, print_answer, print_json, print_note, printable
from runwright.cli.running import with_app
from runwright.errors import RunwrightError
from runwright.planner.budget import Budget
from runwright.planner.records import Step, TaskResult
from runwright.planner.samples import one_line, to_json
from runwright.sandbox.output import cause_of
from runwright.saved.records import SaveResult
from runwright.unicode import decode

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
    task: Annotated[
        str, typer.Argument(help="What to do. - reads it from stdin.", show_default=False)
    ] = "",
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
    save: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Then save the task as a tool. With --continue and no TASK, only save that task.",
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Have a model carry out a task with your tools. Steps go to stderr, the summary to stdout."""
    budget = Budget(max_steps, max_tool_calls, max_code_runs, max_usd)
    if save is not None:
        await app.saved.check_name(app.settings.user, save)
        if earlier is not None and not task:
            saved = await _save(app, earlier, save, max_usd)
            _print_saved(saved)
            if as_json:
                print_json({"saved": saved})
            return 0
    if task == "-":
        task = decode(sys.stdin.buffer.read(), errors="replace")
    planner, user = app.planner, app.settings.user
    can_ask = (sys.stderr.isatty() or earlier is not None) if ask is None else ask
    running = planner.running(user, task, budget, context, continue_run_id=earlier, can_ask=can_ask)
    async with prompting(app), running as run_id:
        async for step in planner.follow(user, run_id):
            print(*_step_lines(step), sep="\n", file=sys.stderr, flush=True)
    result = await planner.result(user, run_id, outputs=as_json)
    if not as_json:
        _print_summary(result, save)
    report = result.model_dump(by_alias=True)
    if save is not None and result.success:
        left = max(0, result.budget_usage.max_llm_cost_usd - result.cost.usd_estimate)
        try:
            report["saved"] = saved = await _save(app, run_id, save, left)
        except RunwrightError as error:  # The task has been done, so its result is still given.
            report["save_error"] = str(error)
            again = f"To try again: runwright do --continue {run_id} --save {save}"
            print(printable(str(error)), again, sep="\n", file=sys.stderr)
        else:
            _print_saved(saved)
    if as_json:
        print_json(report)
    return 0 if result.success and "save_error" not in report else 1


async def _save(app: App, run_id: str, name: str, usd: float) -> SaveResult:
    print(f"Writing the tool {name}, for at most ${usd:.2f}.", file=sys.stderr, flush=True)
    async with prompting(app):
        return await app.planner.save(app.settings.user, run_id, name, max_usd=usd)


def _print_saved(saved: SaveResult) -> None:
    lines = [
        f"Saved version {saved.version}: {saved.signature}",
        f"It may use: {', '.join(saved.uses) or 'no tools'}",
        *(f"Note: {note}" for note in (*saved.problems, *saved.notes)),
        f"To read it: runwright tools show {saved.name}",
        f'To run it every morning: runwright schedules add {saved.name} "0 9 * * *"',
    ]
    print_note("\n".join(lines))


def _step_lines(step: Step) -> list[str]:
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
        details.append(f"failed: {cause_of(step.error, LINE_WIDTH - len('failed: '))}")
    elif step.type == "search" and step.success:
        details.append(f"-> {', '.join(tool['tool'] for tool in step.output['tools']) or 'none'}")
    elif step.output_key:
        details.append(f"-> {step.output.get('shape') or to_json(step.output.get('data'))}")
    indented = (f"    {one_line(detail, LINE_WIDTH)}" for detail in details)
    return [f"[{step.number}] {step.title}", *indented]


def _print_summary(result: TaskResult, save: str | None) -> None:
    used = result.budget_usage
    if result.success:
        print_answer(result.final_summary)
    else:
        print_note(result.final_summary)
    print(
        f"Steps {used.steps_taken}/{used.max_steps}, "
        f"tool calls {used.tool_calls}/{used.max_tool_calls}, "
        f"code runs {used.code_runs}/{used.max_code_runs}, "
        f"cost {result.cost.describe(used.max_llm_cost_usd)}.\n"
        f"Run {result.run_id}, notebook {result.notebook_id}.",
        file=sys.stderr,
    )
    if hint := HOW_TO_CONTINUE.get(result.error_code):
        saving = f" --save {save}" if save else ""
        print(hint.format(f"runwright do --continue {result.run_id}{saving}"), file=sys.stderr)
