"""Shows the overview of a saved tool in the terminal."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runwright.saved.overview_records import ToolOverview

MOST_CHARACTERS = 20_000


def print_overview(whole: "ToolOverview") -> None:
    from runwright.gate.approvals.display import as_json, visible

    tool = whole.model_copy(update={"code": None}).fitted(MOST_CHARACTERS)
    runs = []
    for run in tool.runs:
        when = f"{run.created_at.astimezone():%F %T}"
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
        "Versions": [f"{v.version}  {v.created_at.astimezone():%F %T}" for v in tool.versions],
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
