"""Formats approvals for a person, so that no character is invisible or acts as a control code."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence

from runwright.gate.approvals.records import Approval, Rule
from runwright.settings.core import CoreSettings

# Python calls these printable, but they draw nothing: joiners, fillers and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)
_UNUSUAL = re.compile(r"[^\n -~]")
MOST_NAMES = 5
GIST_WIDTH = 400
SHORTEST_GIST_OF_CALL = 80
# Words in the name of an argument that say whom or what a call acts on.
_TARGET = re.compile(
    r"(?:^|[^a-z])(?:to|b?cc|recipients?|e?mails?|address|channel|url|paths?|file(?:name)?|"
    r"destination|name|tool|table|repo|account|iban|amount|ids?)(?:$|[^a-z])"
)


def pieces(text: str) -> Iterator[tuple[str, bool]]:
    """Splits text into visible stretches and invisible characters. The latter are marked True."""
    start = 0
    for found in _UNUSUAL.finditer(text):
        if not found[0].isprintable() or _BLANK.match(found[0]):
            yield text[start : found.start()], False
            yield found[0], True
            start = found.end()
    yield text[start:], False


def visible(text: str) -> str:
    """Replaces invisible characters with JSON escapes, and keeps line breaks."""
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
    """Formats an approval as a heading and a line for each argument."""
    name = on_one_line(approval.name)
    heading = name if approval.kind == "call" else f"{name} asks"
    if place := origin(approval):
        heading += f" ({place})"
    lines = [f"  {_label(key)}:{_value(value)}" for key, value in approval.arguments.items()]
    return "\n".join([heading, *(lines or ["  (no arguments)"])])


def gist(approvals: Sequence[Approval]) -> str:
    """Summarizes approvals in two lines: the action, then its arguments, with cuts marked."""
    first = approvals[0]
    if first.kind == "question":
        asked = " ".join(" ".join(map(str, first.arguments.values())).split())
        return f"{on_one_line(first.name)} asks:\n{_cut(visible(asked), GIST_WIDTH)}"
    if len(approvals) == 1:
        place = f" (saved tool {on_one_line(first.within)})" if first.within else ""
        return f"Approve {on_one_line(first.name)}{place}?\n{_brief(first, GIST_WIDTH)}"
    listed = approvals[: GIST_WIDTH // SHORTEST_GIST_OF_CALL]
    is_mixed = len({each.name for each in approvals}) > 1
    calls = [
        f"{number}. {on_one_line(each.name) + ' ' if is_mixed else ''}"
        + _brief(each, GIST_WIDTH // len(listed))
        for number, each in enumerate(listed, 1)
    ]
    if more := len(approvals) - len(listed):
        calls.append(f"and {more} more")
    return f"Approve {len(approvals)} calls of {_names(approvals)}?\n{'; '.join(calls)}"


def describe_rule(rule: Rule) -> str:
    fixed = f"with {as_json(rule.fixed)}" if rule.fixed else "with any arguments"
    what = f"{rule.server}.{rule.tool} {'as a read' if rule.only_reads else fixed}"
    if rule.schedule_id and rule.server.startswith("host:"):
        what = f"any request to {rule.server.removeprefix('host:')}"
    place = f", in saved tool {rule.within}" if rule.within else ""
    place += f", when schedule {rule.schedule_id} fires it" if rule.schedule_id else ""
    return on_one_line(what + place)


def how_to_answer(settings: CoreSettings, user: str) -> str:
    """Names the commands with which `user` can answer, as the end of a sentence."""
    flags = [] if settings.source_of("home") == "default" else ["--home", str(settings.home)]
    if user != settings.user or settings.source_of("user") != "default":
        flags += ["--user", user]
    review = shlex.join(["runwright", "approvals", "review", *flags])
    return f"run `{review}`, or open Approvals in `{shlex.join(['runwright', 'web', *flags])}`"


def summary(approvals: Sequence[Approval]) -> str:
    """Returns a phrase such as `3 calls of shop.post wait for approval`."""
    listed = _names(approvals)
    if len(approvals) > 1:
        return f"{len(approvals)} calls of {listed} wait for approval"
    return f"{listed} waits for {'approval' if approvals[0].kind == 'call' else 'an answer'}"


def _names(approvals: Sequence[Approval]) -> str:
    names = [on_one_line(name) for name in dict.fromkeys(each.name for each in approvals)]
    return ", ".join(names[:MOST_NAMES]) + (" and others" if names[MOST_NAMES:] else "")


def _brief(approval: Approval, width: int) -> str:
    """Formats the arguments in about `width` characters: targets first, then the shortest."""

    def rank(pair: tuple[str, str]) -> tuple[bool, int]:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", pair[0]).lower()
        return not _TARGET.search(words), len(pair[1])

    pairs = sorted(((_label(k), as_json(v)) for k, v in approval.arguments.items()), key=rank)
    parts: list[str] = []
    for at, (name, value) in enumerate(pairs):
        if width < SHORTEST_GIST_OF_CALL // 4:
            return ", ".join([*parts, f"and {len(pairs) - at} more"])
        # A long value leaves half of the room to those after it.
        parts.append(_cut(f"{name}: {value}", width if at == len(pairs) - 1 else width // 2))
        width -= len(parts[-1]) + 2
    return ", ".join(parts) or "(no arguments)"


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[:width]}… (+{len(text) - width:,} characters)"


def _escaped(character: str) -> str:
    return "\\u007f" if character == "\x7f" else json.dumps(character)[1:-1]


def _value(value: object) -> str:
    """Formats a value. Several lines become a block with bars, so they can't pose as our text."""
    if not isinstance(value, str) or "\n" not in value:
        return f" {as_json(value)}"
    marked = (
        f"<{code_point(piece)}>" if is_hidden else piece for piece, is_hidden in pieces(value)
    )
    return "".join(f"\n    | {line}" for line in "".join(marked).split("\n"))


def _label(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]+", name, re.ASCII) else as_json(name)
