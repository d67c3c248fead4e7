"""Finds where a call's arguments differ from those of an earlier call."""

import json
import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from runwright.json_values import JsonObject

MOST_COMPARED_WORDS = 400
"""Comparing takes quadratic time, so a longer stretch is marked as one change."""

_WORD = re.compile(r"\w+|\W")


@dataclass(frozen=True)
class Difference:
    """One argument in both calls."""

    name: str
    is_same: bool
    stretches: list[tuple[str, str]]
    """Pairs of the earlier text and the new one. The two are equal where nothing has changed."""


def differences(earlier: JsonObject, new: JsonObject) -> list[Difference]:
    """Compares each argument of either call. A value that is no text is compared as JSON."""
    found = []
    for name in new | earlier:
        is_text = all(isinstance(each.get(name, ""), str) for each in (earlier, new))
        before, after = (_text(each, name, is_text) for each in (earlier, new))
        is_same = before == after and name in earlier and name in new
        found.append(Difference(name, is_same, _stretches(before, after)))
    return found


def _text(arguments: JsonObject, name: str, is_text: bool) -> str:
    if is_text or name not in arguments:
        return str(arguments.get(name, ""))
    return json.dumps(arguments[name], ensure_ascii=False, indent=2, sort_keys=True)


def _stretches(before: str, after: str) -> list[tuple[str, str]]:
    if before == after:
        return [(before, after)]
    old, new = _WORD.findall(before), _WORD.findall(after)
    start = _common_length(old, new)
    end = _common_length(old[start:][::-1], new[start:][::-1])
    head, tail = old[:start], old[len(old) - end :]
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    middle = [(old, new)]
    if max(len(old), len(new)) <= MOST_COMPARED_WORDS:
        changes = SequenceMatcher(str.isspace, old, new, autojunk=False).get_opcodes()
        middle = [(old[a:b], new[c:d]) for _, a, b, c, d in changes]
    return [("".join(a), "".join(b)) for a, b in [(head, head), *middle, (tail, tail)] if a or b]


def _common_length(one: list[str], other: list[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
