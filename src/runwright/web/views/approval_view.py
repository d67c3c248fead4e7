"""Lays approvals out for reading: a title, and arguments as nested text or as a difference."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

from runwright.clock import now
from runwright.gate.approvals import display
from runwright.gate.approvals.differences import differences
from runwright.gate.approvals.forms import parse_json
from runwright.gate.approvals.records import Approval
from runwright.gate.journal import CallRecord
from runwright.json_values import JsonObject, canonical
from runwright.settings.tools import ToolSettings

MOST_PARTS = 300
DEEPEST = 4
"""Past these two limits a value is shown as JSON, so that the page stays small."""
LONGEST_ON_CARD = 600
LONGEST_LINE, SHORTEST_TEXT, MOST_IN_A_LINE = 240, 50, 5
LINE_KINDS = {"+": "added", "-": "removed", "@": "place"}


@dataclass(frozen=True)
class Part:
    """An argument, or a member of one. It has either `parts`, or `stretches`, or only a value."""

    name: str
    value: object = None
    parts: list["Part"] = field(default_factory=list)
    stretches: list[tuple[str, str]] | None = None
    """If it has changed, pairs of the earlier text and the new one."""
    is_given: tuple[bool, bool] = (True, True)
    """Whether the earlier call has it, and whether the new one does."""

    @property
    def is_flat_list(self) -> bool:
        is_flat = not any(each.parts or each.stretches is not None for each in self.parts)
        return is_flat and isinstance(self.value, list)

    @property
    def is_prose(self) -> bool:
        """Whether it reads as a message. An address or code gets letters of fixed width."""
        return isinstance(text := self.value, str) and " " in text and "\n  " not in text


def parts_of(arguments: JsonObject, earlier: JsonObject | None = None) -> list[Part]:
    """Splits arguments into parts. With `earlier`, each part that differs says how."""
    room = MOST_PARTS

    def split(old: JsonObject, new: JsonObject, depth: int) -> list[Part]:
        return [part(name, old, new, depth) for name in {**new, **old}]

    def part(name: str, old: JsonObject, new: JsonObject, depth: int) -> Part:
        nonlocal room
        before, after = ({name: each[name]} if name in each else {} for each in (old, new))
        is_same, value = old is new or canonical(before) == canonical(after), new.get(name)
        if depth < DEEPEST and type(old.get(name)) is type(value):
            members = _members(value)
            others = members if is_same else _members(old.get(name))
            # Two texts of JSON may differ only in their spelling, which the members don't show.
            shows_change = is_same or canonical(others) != canonical(members)
            if members and others and shows_change and len(members | others) <= room:
                room -= len(members | others)
                return Part(name, value, split(others, members, depth + 1))
        if is_same:
            return Part(name, value)
        (found,) = differences(before, after)
        return Part(name, value, [], found.stretches, (bool(before), bool(after)))

    return split(arguments if earlier is None else earlier, arguments, 0)


def compared_with(approval: Approval) -> JsonObject | None:
    """Returns the arguments of the earlier call, if the two calls are worth comparing."""
    earlier = approval.earlier
    if earlier is None or approval.kind == "outcome" or earlier.state == "restored":
        return None
    return earlier.arguments


def name_of(approval: Approval) -> str:
    if change := approval.change:
        what = "New version of" if change.replaces else "New tool"
        return f"{'Proposed repair of' if approval.is_proposal else what} {change.tool}"
    if approval.kind == "restore":
        return approval.tool
    is_request = approval.input_schema is None and is_method(approval.tool)
    name = f"{approval.tool} to {approval.server}" if is_request else approval.name
    return display.on_one_line(name)


def title_of(group: list[Approval]) -> str:
    return (
        display.summary(group)
        if group[1:]
        else f"{name_of(group[0])} {display.STATUS[group[0].kind]}"
    )


def in_a_line(approval: Approval) -> str:
    """Sums up what was asked, or what the person's edit made of it."""
    if approval.edited is not None and approval.kind != "question":
        approval = approval.model_copy(update={"arguments": approval.edited})
    if approval.change:
        return display.change_summary(approval.change)
    if approval.kind == "restore":
        return "Each of its writes waits until it is released." * (approval.state == "pending")
    pairs = [*islice(_texts(parts_of(approval.arguments)), MOST_IN_A_LINE + 1)]
    width = max(SHORTEST_TEXT, LONGEST_LINE // max(1, len(pairs)))
    shown = [
        f"{name[:SHORTEST_TEXT]}: {' '.join(text[:width].split())}{'…' * (len(text) > width)}"
        for name, text in pairs[:MOST_IN_A_LINE]
    ]
    return display.on_one_line(" · ".join(shown + ["…"] * bool(pairs[MOST_IN_A_LINE:])))


def fits_on_card(approval: Approval) -> bool:
    """Says whether a compact card shows all of a call, so that it may be answered there."""
    is_plain = approval.kind == "call" and not (approval.change or approval.earlier)
    text = display.as_json(approval.arguments, 0) if is_plain else ""
    lines = text.count("\n") + text.count("\\n")
    return is_plain and len(text) <= LONGEST_ON_CARD and lines <= 16


def diff_lines(diff: str) -> list[tuple[str, str]]:
    """Returns each line of a unified diff, after the name of its kind."""
    return [(LINE_KINDS.get(line[:1], "same"), line) for line in diff.split("\n")]


def host_of(url: object) -> str | None:
    """Returns the host of a web address, if a browser would take the address the same way."""
    if isinstance(url, str) and url.isascii() and url.isprintable() and "\\" not in url:
        with contextlib.suppress(ValueError):
            return urlsplit(url).hostname if url.startswith(("https://", "http://")) else None
    return None


def is_under_way(call: CallRecord, settings: ToolSettings) -> bool:
    """Says whether a call may still get its answer."""
    is_open = call.duration_ms is None and call.outcome == "unknown"
    return is_open and (now() - call.started_at).total_seconds() < settings.tool_timeout


def is_method(tool: str) -> bool:
    """Says whether a tool's name is that of an HTTP method, as it is for a request."""
    return tool.isalpha() and tool.isupper()


def _texts(parts: list[Part]) -> Iterator[tuple[str, str]]:
    """Yields the name and the text of each innermost part."""
    for part in parts:
        if part.parts and not part.is_flat_list:
            yield from _texts(part.parts)
        else:
            values = [each.value for each in part.parts or [part]]
            yield part.name, ", ".join(v if isinstance(v, str) else json.dumps(v) for v in values)


def _members(value: Any) -> JsonObject:
    """Returns what an object or a list holds, also if it is written in a text."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            value = parse_json(value)
    if isinstance(value, list):
        return {str(at): item for at, item in enumerate(value, 1)}
    return value if isinstance(value, dict) else {}
