"""The prompts of the modes, and the fitting of other nodes' answers into them."""

import html
from collections.abc import Mapping

from runwright.models.chat import utf8_size
from runwright.runs.request import Role
from runwright.unicode import to_utf8

CUT_MARK = "\n[... cut to fit ...]\n"

MAX_PART_BYTES = 600

MERGE_STYLES = {
    "concise": "Be brief: keep only what the reader needs.",
    "detailed": "Be complete: keep every point that is correct and useful.",
    "decision": "Begin with one clear recommendation, then give the reasons and the main risks.",
}


def role_instructions(role: Role) -> str:
    lines = [
        role.persona and f"Work in this role: {role.persona}",
        role.domain and f"Domain: {role.domain}",
        role.stack and f"Technologies: {', '.join(role.stack)}",
        role.format and f"Form of the answer: {role.format}",
        *(f"Rule: {rule}" for rule in role.guardrails),
    ]
    return "\n".join(line for line in lines if isinstance(line, str))


def split(task: str, limit: int, *, in_sequence: bool) -> str:
    if in_sequence:
        how = "steps that are done one after another"
        example = '{"subtasks": [{"task": "..."}, {"task": "..."}]}'
    else:
        how = "subtasks that run at once, unless one needs another's result and so depends on it"
        example = (
            '{"subtasks": [{"id": "a", "task": "...", "depends_on": []}, '
            '{"id": "b", "task": "...", "depends_on": ["a"]}]}'
        )
    return (
        f"{_task(task)}\n\nSplit this task into {how}. Use as few as it needs, and at most "
        f"{limit}. Their results are merged afterwards, so add none for that. Each is done by a "
        "model that has no tools: it can't open files, run code or browse, and sees only the task, "
        "any files above and the results that it depends on. "
        f"Reply with JSON only:\n{example}"
    )


def subtask(task: str, part: str) -> str:
    return f"{_task(task)}\n\nDo only this part of the task, using any results above:\n{part}"


def judge(task: str) -> str:
    return (
        f"{_task(task)}\n\nJudge whether the answer above does this task correctly and completely. "
        "Reply with PASS or FAIL, then the reason in one sentence."
    )


def escalate(task: str) -> str:
    return f"{_task(task)}\n\nThe answer above was rejected. Reply with a correct answer only."


def merge(task: str, style: str, parts: Mapping[str, str]) -> str:
    """Builds the merge's prompt. `parts` has each input's subtask, if the task was split."""
    what = "results of its parts" if parts else "independent answers, settling where they disagree"
    asked = "".join(
        f"{name} was asked: {_shorten(part, MAX_PART_BYTES)}\n\n" for name, part in parts.items()
    )
    return (
        f"{asked}{_task(task)}\n\nMerge the texts above into one answer to this task. They are "
        f"{what}. {MERGE_STYLES[style]} Reply with the answer only, in the form that the task asks "
        "for."
    )


def with_inputs(instruction: str, inputs: Mapping[str, str], room: int) -> tuple[str, list[str]]:
    """Joins the inputs and the instruction in `room` bytes, and names the inputs that were cut.

    Inputs share the room evenly, and what a short one doesn't need goes to the longer ones.
    """
    room -= utf8_size(instruction) + sum(utf8_size(_input(name, "")) for name in inputs)
    fitted = {}
    for done, name in enumerate(sorted(inputs, key=lambda name: utf8_size(inputs[name]))):
        fitted[name] = _shorten(inputs[name], room // (len(inputs) - done))
        room -= utf8_size(fitted[name])
    text = "".join(_input(name, fitted[name]) for name in inputs) + instruction
    return text, [name for name in inputs if fitted[name] != inputs[name]]


def _task(task: str) -> str:
    return f"<task>\n{task}\n</task>"


def _input(name: str, text: str) -> str:
    return f'<input name="{html.escape(name)}">\n{text}\n</input>\n\n'


def _shorten(text: str, size: int) -> str:
    data = to_utf8(text)
    if len(data) <= size:
        return text
    half = max(0, size - len(CUT_MARK)) // 2
    head, tail = data[:half], data[len(data) - half :]
    return head.decode(errors="ignore") + CUT_MARK + tail.decode(errors="ignore")
