"""Formats approvals for a person, so that no character is invisible or acts as a control code."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from runwright.clock import local_time
from runwright.gate.approvals.differences import Difference, differences
from runwright.gate.approvals.records import Approval, ComparedRun, Rule, VersionChange
from runwright.json_values import JsonObject, canonical
from runwright.settings.core import CoreSettings

# Python calls these printable, but they draw nothing: joiners, fillers and variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc"
    "\U0001d159\U000e0100-\U000e01ef]"
)
_UNUSUAL = re.compile(r"[^\n -~]")
STATUS = {
    "call": "waits for approval",
    "question": "waits for an answer",
    "repeat": "may repeat an earlier call",
    "outcome": "may or may not have arrived",
    "restore": "is held since the home was restored",
}
MOST_NAMES = 5
MOST_CHANGES = 5
MOST_RUNS = 5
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
    heading = name + {"call": "", "question": " asks"}.get(
        approval.kind, f" {STATUS[approval.kind]}"
    )
    if place := origin(approval):
        heading += f" ({place})"
    if approval.change:
        return "\n".join([heading, *_version_lines(approval.change, approval.arguments)])
    if approval.kind == "restore":
        return "\n".join([heading, *explanation(approval)])
    if approval.earlier and approval.kind != "outcome" and approval.earlier.state != "restored":
        earlier = approval.earlier.arguments
        found = differences(earlier, approval.arguments)
        lines = [_compared(each, earlier, approval.arguments) for each in found]
    else:
        lines = [f"  {_label(key)}:{_value(value)}" for key, value in approval.arguments.items()]
    return "\n".join([heading, *explanation(approval), *(lines or ["  (no arguments)"])])


def explanation(approval: Approval) -> list[str]:
    """Says in a few sentences what the approval has to do with an earlier call, if anything."""
    if (earlier := approval.earlier) is None:
        return []
    when = local_time(earlier.at, seconds=True, zone=True)
    if approval.kind == "outcome":
        return [
            f"It was sent at {when}, and no answer came. Look whether it arrived.",
            "The job goes on with its other work, and holds this call back until you say.",
        ]
    if approval.kind == "restore":
        return [
            f"The backup is from {when}, and the job may have sent things since.",
            "Until you release it, each of its writes waits for you, whatever the rules say.",
            "Leave this open until it has run, and you have skipped what was done already.",
        ]
    if earlier.state == "restored":
        return [
            f"This home was restored from a backup of {when}, and doesn't know what came after.",
            "Look whether this call has gone out since then. If so, sending it would do it twice.",
        ]
    if earlier.state == "unsent":
        return [
            f"This replaces a call that waited from {when}, and was never sent.",
            "The code was started again, and now makes this one instead.",
        ]
    is_same = canonical(earlier.arguments) == canonical(approval.arguments)
    fate = "arrived" if earlier.state == "ok" else "was sent, and got no answer,"
    others = f"Other such calls, less like this one: {earlier.others}."
    return [
        f"{'The same call' if is_same else 'A call like this'} {fate} at {when}, but its job "
        "never noted it as done.",
        "If this one means the same, sending it would do it twice.",
        *([others] if earlier.others else []),
    ]


def outcome_notice(approval_id: str, server: str, tool: str) -> str:
    """Tells whoever has started a job, person or agent, about an `outcome` question."""
    return (
        f"{on_one_line(f'{server}.{tool}')} {STATUS['outcome']}, so the user is asked "
        f"(approval {approval_id}), and until then it isn't sent again. Only the user can answer: "
        "with `runwright approvals review`, or under Approvals on the web page."
    )


def gist(approvals: Sequence[Approval]) -> str:
    """Summarizes approvals in two lines: the action, then its arguments, with cuts marked."""
    first = approvals[0]
    if first.kind == "question":
        asked = " ".join(" ".join(map(str, first.arguments.values())).split())
        return f"{on_one_line(first.name)} asks:\n{_cut(visible(asked), GIST_WIDTH)}"
    if first.needs_own_answer:
        brief = _brief(first, GIST_WIDTH // 2)
        if first.earlier and first.earlier.state == "restored":
            said = " ".join(explanation(first))
            brief = said if first.kind == "restore" else f"{brief}. {said}"
        elif first.kind == "repeat" and first.earlier:
            found = differences(first.earlier.arguments, first.arguments)
            changes = [f"{_label(d.name)}: {_changes(d)}" for d in found if not d.is_same]
            brief += f". Changed: {_cut('; '.join(changes), GIST_WIDTH // 2) or 'nothing'}"
        return f"{on_one_line(first.name)} {STATUS[first.kind]}.\n{brief}"
    if len(approvals) == 1 and first.change:
        what = "a new version of" if first.change.replaces else "the new tool"
        return f"Approve {what} {first.change.tool}?\n{change_summary(first.change)}"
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


def change_summary(change: VersionChange) -> str:
    """Says in one line what matters most about a version: damage and rights come first."""
    share = GIST_WIDTH // 3
    parts = [f"BREAKS: {_cut(' '.join(change.breaks), share)}"] if change.breaks else []
    gained = _cut(", ".join(change.gained), share)
    if change.replaces is None:
        parts.append(f"It may use {gained or 'no tools or hosts'}.")
    else:
        parts.append(f"It gains {gained}." if gained else "It gains no rights.")
    if change.schedule:
        parts.append(f"It will run: {_cut(change.schedule, share)}.")
    if change.diff is not None:
        signs = Counter(line[:1] for line in change.diff.split("\n"))
        parts.append(f"Lines: +{signs['+']} -{signs['-']}.")
    if change.runs:
        verdicts = Counter(map(verdict, change.runs))
        parts.append(f"Past runs: {', '.join(f'{n} {word}' for word, n in verdicts.items())}.")
    if change.warnings:
        parts.append(f"Warnings: {len(change.warnings)}.")
    if change.rules:
        parts.append(f"Rules that you can keep: {len(change.rules)}.")
    return on_one_line(" ".join(parts))


def verdict(run: ComparedRun) -> str:
    if not run.success:
        return "still failing" if run.had_failed else "now failing"
    return "mended" if run.had_failed else "the same" if run.same else "different"


def change_facts(change: VersionChange) -> list[tuple[str, list[str]]]:
    """Lists all of a change but its code, as titles with their lines."""
    unlike = [each for each in change.runs if verdict(each) != "the same"]
    runs = []
    for each in unlike[:MOST_RUNS]:
        details = each.differences
        runs.append(f"{each.run_id}: {verdict(each)}")
        runs += [f"  {_cut(line, GIST_WIDTH)}" for line in details[:MOST_CHANGES]]
        runs += [f"  and {len(details) - MOST_CHANGES} more"] if details[MOST_CHANGES:] else []
    runs += [f"and {len(unlike) - MOST_RUNS} more"] if unlike[MOST_RUNS:] else []
    facts = {
        "It breaks": change.breaks,
        "Rights": _signed(change.gained, change.lost),
        "Packages": _signed(change.packages_added, change.packages_removed),
        "It will run": [change.schedule] if change.schedule else [],
        "Past runs that would go differently": runs,
        "Warnings": change.warnings,
        "Rules that end unless you keep them": list(map(describe_rule, change.rules)),
    }
    return [(title, list(map(on_one_line, lines))) for title, lines in facts.items() if lines]


def describe_rule(rule: Rule) -> str:
    conditions = [as_json(rule.fixed)] if rule.fixed else []
    conditions += [f"{_label(name)} matching {as_json(glob)}" for name, glob in rule.match.items()]
    fixed = f"with {' and '.join(conditions) or 'any arguments'}"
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
    return f"{listed} {STATUS[approvals[0].kind]}"


def _version_lines(change: VersionChange, arguments: JsonObject) -> list[str]:
    others = {key: value for key, value in arguments.items() if key != "code"}
    lines = [f"  {change_summary(change)}"]
    lines += [f"  {_label(key)}:{_value(value)}" for key, value in others.items()]
    for title, facts in change_facts(change):
        lines.append("\n    ".join([f"  {title}:", *facts]))
    if change.diff is None:
        return [*lines, f"  code:{_value(arguments['code'])}"]
    return [*lines, f"  Changes to version {change.replaces}:{_value(change.diff or 'none')}"]


def _signed(added: list[str], removed: list[str]) -> list[str]:
    return [*(f"+ {each}" for each in added), *(f"- {each}" for each in removed)]


def _names(approvals: Sequence[Approval]) -> str:
    names = [on_one_line(name) for name in dict.fromkeys(each.name for each in approvals)]
    return ", ".join(names[:MOST_NAMES]) + (" and others" if names[MOST_NAMES:] else "")


def _brief(approval: Approval, width: int) -> str:
    """Formats the arguments in about `width` characters: targets first, then the shortest."""
    if change := approval.change:
        return _cut(f"{change.tool}: {change_summary(change)}", width)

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


def _compared(difference: Difference, earlier: JsonObject, new: JsonObject) -> str:
    """Formats an argument that is the same once, and any other with both values and its changes."""
    name = difference.name
    if difference.is_same:
        return f"  {_label(name)}:{_value(new[name])}"
    before, after = (_value(each[name]) if name in each else " (none)" for each in (earlier, new))
    lines = [f"earlier:{before}", f"now:    {after}", f"changed: {_changes(difference)}"]
    return "\n    ".join([f"  {_label(name)}:", *lines])


def _changes(difference: Difference) -> str:
    changed = [pair for pair in difference.stretches if pair[0] != pair[1]]
    shown = [
        " -> ".join(_cut(as_json(text), SHORTEST_GIST_OF_CALL) for text in pair)
        for pair in changed[:MOST_CHANGES]
    ]
    more = [f"and {len(changed) - MOST_CHANGES} more"] if changed[MOST_CHANGES:] else []
    return ", ".join(shown + more) or "only one call has it"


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
