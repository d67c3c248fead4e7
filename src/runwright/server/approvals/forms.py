"""Approvals as the forms of MCP elicitation, and what comes back as answers.

Some hosts answer a form without showing it. So an answer counts only if a person must have given
it: an accept that holds a choice, or a decline that took long enough to read the form.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Literal

from mcp_types import ElicitRequest, ElicitRequestFormParams, ElicitResult
from pydantic import BaseModel, ValidationError

from runwright.clock import now
from runwright.errors import Conflict, InvalidInput, NotFound, describe_problems
from runwright.gate.approvals import display
from runwright.gate.approvals.forms import (
    CHOICES,
    FormField,
    fields_of,
    parse_arguments,
    parse_patterns,
    split_lines,
    split_names,
)
from runwright.gate.approvals.records import Approval, Decision
from runwright.gate.approvals.service import decision
from runwright.json_values import JsonObject
from runwright.server.toolset import Call
from runwright.unicode import without_surrogates

Answers = list[tuple[list[str], Decision]]

LONGEST_MESSAGE = 20_000
"""A host may cut a longer one, and nobody should approve what they can't see."""
QUICKEST_PERSON = timedelta(seconds=1)
VIA = "dialog"
TERMINAL_WIDTH = 72
SCREENFUL = 8
"""The lines that Codex has left for the calls, in a terminal of 80 by 24."""
SEE_ALL = "Read it whole with `runwright approvals list`, or on the page"

DECISIONS = {"approve": "Approve", "always": "Approve, and always allow the tool", "deny": "Deny"}
ONLY_READS = {"only_reads": "Approve. The tool only reads, so never ask about it again"}
KEEP_RULES = {"keep_rules": "Approve, and keep the rules of the version before"}
MORE = {"more": "More: edit it, give a reason, or set a rule"}
LATER = {"later": "Decide later"}
"""It comes first, since a host may select the first choice for a single key to confirm."""
CONFIRMATION = "runwright_answer"
"""The field that we add to another server's question, if its own could all be left as they are."""
# Every host can show text and choices. Codex drops a whole form that has a number.
FIELDS: JsonObject = {
    "reason": {"type": "string", "title": "Reason for a denial"},
    "next_calls": {
        "type": "string",
        "title": "Also allow this many more calls of the tool in this execution",
    },
    "fixed": {
        "type": "string",
        "title": "Always, but only with the same values of",
        "description": "Names of arguments, with commas between",
    },
    "match": {
        "type": "string",
        "title": "Always, but only while an argument matches a pattern",
        "description": "KEY=GLOB, such as path=/data/*.csv",
    },
}
OF_ONE = {"arguments": {"type": "string", "title": "Arguments to change, as a JSON object"}}
OF_MANY = {"deny": {"type": "string", "title": "Deny only these", "description": "Such as 2, 5"}}
TYPED_AS_TEXT = {"integer": "A whole number", "number": "A number", "array": "With commas between"}


class Filled(BaseModel, extra="forbid"):
    decision: Literal["approve", "always", "only_reads", "keep_rules", "deny"]
    reason: str | None = None
    next_calls: int = 0
    fixed: str = ""
    match: str = ""
    arguments: str = ""
    deny: str = ""


@dataclass(frozen=True)
class Form:
    ids: list[str]
    request: ElicitRequest

    @property
    def key(self) -> str:
        """It names all that the person saw, so an answer needs no state, and covers no more."""
        return ",".join(self.ids)


def form_for(
    waiting: Sequence[Approval],
    problem: str | None = None,
    is_terminal: bool = False,
    *,
    can_ask_again: bool = True,
) -> Form | None:
    """The form for as many plain calls as fit, or for one other approval. None if none fits.

    In a terminal a person steps through every field. So there, plain calls first get only the
    decision, and the other fields come with a problem or the choice `more`.
    """
    form = partial(_form, problem=problem, is_terminal=is_terminal)
    shown: list[Approval] = []
    room = LONGEST_MESSAGE
    for each in waiting:
        if (size := len(display.describe(each))) > room or (shown and each.kind != "call"):
            continue
        if each.kind == "question":
            return form([each], _question_schema(each))
        if each.needs_own_answer:
            return form([each], _choice_schema(each))
        shown.append(each)
        room -= size
    if not shown:
        return None
    choices = DECISIONS | (ONLY_READS if all(each.may_only_read for each in shown) else {})
    if any(each.has_rules_to_keep for each in shown):
        choices = {"approve": choices["approve"]} | KEEP_RULES | choices
    fields = {"decision": _choice(choices), **FIELDS, **(OF_MANY if shown[1:] else OF_ONE)}
    if is_terminal and can_ask_again and not problem:
        fields = {"decision": _choice(choices | MORE) | {"description": SEE_ALL}}
    return form(shown, {"type": "object", "properties": fields, "required": ["decision"]})


async def take_answer(call: Call, key: str, result: ElicitResult) -> bool:
    """Says whether a person has answered. If not, the calls go on waiting, with no new dialog.

    Raises `InvalidInput` for an answer that the person can correct. A late one is dropped.
    """
    approvals, ids = call.app.approvals, key.split(",")
    named = await approvals.named(call.user, ids)
    if len(named) != len(ids):
        return False
    if not (answers := _answers(named, result)):
        await approvals.mark_shown(call.user, ids)
    for chosen, given in answers:
        with contextlib.suppress(Conflict, NotFound):
            if chosen:
                await approvals.answer(call.user, chosen, given, VIA)
    return bool(answers)


def _answers(named: list[Approval], result: ElicitResult) -> Answers:
    """Empty unless a person has answered."""
    if named[0].needs_own_answer:
        return _chosen(named, result.content or {}) if result.action == "accept" else []
    if result.action == "decline":
        was_read = all(a.dialog_at and now() - a.dialog_at >= QUICKEST_PERSON for a in named)
        return [([each.id for each in named], Decision(approve=False))] if was_read else []
    content = {k: value for k, value in (result.content or {}).items() if value not in ("", None)}
    if result.action == "cancel" or not content:
        return []
    if named[0].kind == "question":
        return _reply(named[0], content)
    return _decisions(named, content)


def _chosen(named: list[Approval], content: JsonObject) -> Answers:
    """Only one of its own choices answers a repeat or an outcome. A decline doesn't."""
    choice = CHOICES[named[0].kind].get(str(content.get("answer")))
    if choice is None:
        return []
    given = decision(**choice.fields, next_calls=content.get("next_calls") or 0)
    return [([each.id for each in named], given)]


def _choice_schema(approval: Approval) -> JsonObject:
    labels = {word: choice.label for word, choice in CHOICES[approval.kind].items()}
    fields = {"answer": _choice(LATER | labels)}
    if approval.kind == "repeat":
        title = "Also send this many more of the tool's possible repeats in this execution"
        fields["next_calls"] = {"type": "string", "title": title}
    return {"type": "object", "properties": fields, "required": ["answer"]}


def _decisions(named: list[Approval], content: JsonObject) -> Answers:
    """Denials come first, or a new rule could let those calls through."""
    ids, first = [each.id for each in named], named[0]
    if "decision" not in content:
        raise InvalidInput("Choose an answer, such as Approve or Deny.")
    if str(content["decision"]) in MORE:
        raise InvalidInput("Choose an answer, and fill in only the fields that you need.")
    try:
        form = Filled.model_validate(content)
    except ValidationError as error:
        raise InvalidInput(f"Bad answer: {describe_problems(error)}.") from None
    denial = decision(approve=False, reason=form.reason)
    by_number = {str(number): each for number, each in enumerate(ids, 1)}
    numbers = form.deny.replace(",", " ").split()
    if not set(numbers) <= set(by_number):
        raise InvalidInput(f"To deny some calls, give numbers from 1 to {len(ids)}.")
    denied = [by_number[number] for number in numbers]
    if form.decision == "deny":
        return [(denied or ids, denial)]
    approval = decision(
        arguments=first.arguments | parse_arguments(form.arguments) if form.arguments else None,
        always=form.decision == "always",
        only_reads=form.decision == "only_reads",
        keep_rules=form.decision == "keep_rules",
        fixed=split_names(form.fixed),
        match=parse_patterns(split_lines(form.match)),
        next_calls=form.next_calls,
    )
    return [(denied, denial), ([each for each in ids if each not in denied], approval)]


def _reply(question: Approval, content: JsonObject) -> Answers:
    fields = {each.name: each for each in fields_of(question)}
    confirmation = content.pop(CONFIRMATION, None)
    if confirmation == "decline":
        return [([question.id], Decision(approve=False))]
    if confirmation != "accept" and not any(
        name in fields and value not in (fields[name].default, fields[name].default_text)
        for name, value in content.items()
    ):
        return []
    for name, value in content.items():
        if name in fields and isinstance(value, str):
            content[name] = fields[name].value_of(value)
    return [([question.id], decision(arguments=content if question.input_schema else None))]


def _question_schema(question: Approval) -> JsonObject:
    """Another server's form, with only the kinds of field that every host shows."""
    fields = fields_of(question)
    own = (question.input_schema or {}).get("properties", {})
    shown = {f.name: _as_text(f) if f.type in TYPED_AS_TEXT else own[f.name] for f in fields}
    required = [each.name for each in fields if each.is_required]
    if not any(each.is_required and each.default is None for each in fields):
        shown[CONFIRMATION] = _choice({"accept": "Accept", "decline": "Decline"})
        required.append(CONFIRMATION)
    return {"type": "object", "properties": shown, "required": required}


def _as_text(field: FormField) -> JsonObject:
    hints = [field.description, TYPED_AS_TEXT[field.type], ", ".join(field.choices)]
    text = {"type": "string", "title": field.title, "description": "; ".join(filter(None, hints))}
    return text | ({"default": field.default_text} if field.default_text else {})


def _choice(titles: dict[str, str]) -> JsonObject:
    """It has no default, since hosts and client libraries fill those in by themselves."""
    return {"type": "string", "title": "Answer", "enum": [*titles], "enumNames": [*titles.values()]}


def _form(
    shown: list[Approval], schema: JsonObject, problem: str | None, is_terminal: bool
) -> Form:
    """Makes a form whose message starts with its gist.

    Claude Code shows three lines of it, each cut at the terminal's edge. Codex shows a screenful.
    """
    whole = list(map(display.describe, shown))
    if shown[1:]:
        whole = [f"{number}. {text}" for number, text in enumerate(whole, 1)]
    gist = display.gist(shown)
    if problem:
        gist += f"\n{display.on_one_line(problem)}"
    elif is_terminal:
        gist = _broken_once(gist)
        if sum(text.count("\n") + len(text) // TERMINAL_WIDTH for text in whole) > SCREENFUL:
            gist += f"\n{SEE_ALL}"
    message = without_surrogates("\n\n".join([gist, *whole]))
    params = ElicitRequestFormParams(message=message, requested_schema=schema)
    return Form([each.id for each in shown], ElicitRequest(params=params))


def _broken_once(gist: str) -> str:
    """Moves what a narrow terminal would cut from the gist's second line to a third."""
    action, _, details = gist.partition("\n")
    if len(details) <= TERMINAL_WIDTH:
        return gist
    space = details.rfind(" ", TERMINAL_WIDTH * 3 // 4, TERMINAL_WIDTH)
    at = space + 1 or TERMINAL_WIDTH
    return f"{action}\n{details[:at]}\n  {details[at:]}"
