"""Shows a saved tool's overview and its dry runs in the terminal."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from runwright.cli.output import print_note, printable
from runwright.clock import local_time

if TYPE_CHECKING:
    from runwright.saved.dry.results import DryRunResult, HeldWrite
    from runwright.saved.reports.overview_records import ToolOverview

MOST_CHARACTERS = 20_000


def print_writes(writes: list[HeldWrite]) -> None:
    for write in writes:
        arguments = json.dumps(write.arguments, ensure_ascii=False)
        print(printable(f"It would call {write.server}.{write.tool} {arguments}"))


def print_dry_run(tried: DryRunResult) -> None:
    """Prints the findings, and on stderr the logs, error, problems and notes."""
    if tried.runs is None:
        if tried.logs:
            print_note(tried.logs.rstrip("\n"))
        print_writes(tried.writes)
        if tried.success:
            result = json.dumps(tried.result, ensure_ascii=False)
            print(
                printable(f"{'' if tried.writes else 'It would make no write. '}It gave: {result}")
            )
    for run in tried.runs or ():
        when = local_time(run.started_at)
        heading = f"{run.run_id}  {when}  {run.status}: {'the same' if run.same else 'differs'}"
        print(printable("\n  ".join([heading, *run.differences, *run.notes])))
    for line in filter(None, [tried.error, tried.stopped, *tried.problems, *tried.notes]):
        print_note(line)


def print_overview(whole: ToolOverview) -> None:
    from runwright.gate.approvals.display import as_json, visible

    tool = whole.model_copy(update={"code": None}).fitted(MOST_CHARACTERS)
    runs = []
    for run in tool.runs:
        when = local_time(run.created_at, seconds=True)
        runs.append(
            f"{run.run_id}  {when}  version {run.version}  {run.status}  {run.summary or ''}"
        )
        details = [
            f"{call.name} {as_json(call.arguments)} -> {call.error or as_json(call.result)}"
            for call in run.calls
        ]
        text = "\n".join(filter(None, [*details, run.logs, run.error]))
        runs += [f"  {line}" for line in text.splitlines()]
    sections = {
        "Code": (whole.code or "").expandtabs(4).splitlines(),
        "Versions": [
            f"{v.version}  {local_time(v.created_at, seconds=True)}" for v in tool.versions
        ],
        "State": [as_json(tool.state)] if tool.state else [],
        "Rules": tool.rules,
        "Schedules": [
            f"{each.schedule_id}  {each.meaning}  {as_json(each.arguments)}  {each.state}"
            for each in whole.schedules
        ],
        "Incidents": [f"{each.cause} {each.fix}" for each in tool.incidents],
        "Runs": runs,
    }
    print(visible(f"Version {tool.version} of {tool.live_version}: {tool.signature}"))
    for title, lines in sections.items():
        if lines:
            print(visible("\n  ".join([f"\n{title}:", *lines])))
