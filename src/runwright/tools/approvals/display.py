"""Approvals as text for a person. Nothing is cut, and nothing can hide or act as a control code."""

import json
import re
from collections.abc import Iterator, Sequence

from runwright.tools.approvals.records import Approval, Rule

# Python calls these printable, but they draw nothing: joiners, fillers and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)
_UNUSUAL = re.compile(r"[^\n -~]")
MOST_NAMES = 5


def pieces(text: str) -> Iterator[tuple[str, bool]]:
    """Stretches of the text, and between them each invisible character, marked True."""
    start = 0
    for found in _UNUSUAL.finditer(text):
        if not found[0].isprintable() or _BLANK.match(found[0]):
            yield text[start : found.start()], False
            yield found[0], True
            start = found.end()
    yield text[start:], False


def visible(text: str) -> str:
    """With JSON's escapes for invisible characters, so JSON keeps its meaning. Lines stay."""
    return "".join(_escaped(piece) if is_hidden else piece for piece, is_hidden in pieces(text))


def code_point(character: str) -> str:
    return f"U+{ord(character):04X}"


def on_one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n")


def as_json(value: object, indent: int | None = None) -> str:
    return visible(json.dumps(value, ensure_ascii=False, indent=indent))


def origin(approval: Approval) -> str:
    places = [
        approval.within and f"saved tool {approval.within}",
        approval.run_id and f"run {approval.run_id}",
        approval.notebook_id and f"notebook {approval.notebook_id}",
    ]
    return on_one_line(", ".join(filter(None, places)))


def describe(approval: Approval) -> str:
    """A heading, then a line for each argument."""
    name = on_one_line(approval.name)
    heading = name if approval.kind == "call" else f"{name} asks"
    if place := origin(approval):
        heading += f" ({place})"
    lines = [f"  {_label(key)}:{_value(value)}" for key, value in approval.arguments.items()]
    return "\n".join([heading, *(lines or ["  (no arguments)"])])


def describe_rule(rule: Rule) -> str:
    fixed = f"with {as_json(rule.fixed)}" if rule.fixed else "with any arguments"
    place = f", in saved tool {rule.within}" if rule.within else ""
    return on_one_line(f"{rule.server}.{rule.tool} {fixed}{place}")


def summary(approvals: Sequence[Approval]) -> str:
    """Such as `3 calls of shop.post wait for approval`."""
    names = [on_one_line(name) for name in dict.fromkeys(each.name for each in approvals)]
    listed = ", ".join(names[:MOST_NAMES]) + (" and others" if names[MOST_NAMES:] else "")
    if len(approvals) > 1:
        return f"{len(approvals)} calls of {listed} wait for approval"
    return f"{listed} waits for {'approval' if approvals[0].kind == 'call' else 'an answer'}"


def _escaped(character: str) -> str:
    return "\\u007f" if character == "\x7f" else json.dumps(character)[1:-1]


def _value(value: object) -> str:
    """Text of several lines, such as code, is a block. Its bars keep it from posing as ours."""
    if not isinstance(value, str) or "\n" not in value:
        return f" {as_json(value)}"
    marked = (
        f"<{code_point(piece)}>" if is_hidden else piece for piece, is_hidden in pieces(value)
    )
    return "".join(f"\n    | {line}" for line in "".join(marked).split("\n"))


def _label(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]+", name, re.ASCII) else as_json(name)
