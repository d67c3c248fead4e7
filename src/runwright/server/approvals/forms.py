"""Approvals as the forms of MCP elicitation, and what comes back as answers."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mcp_types import ElicitRequest, ElicitRequestFormParams, ElicitResult
from pydantic import BaseModel, ValidationError

from runwright.errors import Conflict, InvalidInput, NotFound, describe_problems
from runwright.server.toolset import Call
from runwright.tools.approvals import display
from runwright.tools.approvals.forms import parse_arguments, split_names
from runwright.tools.approvals.records import Approval, Decision
from runwright.tools.approvals.service import decision
from runwright.unicode import without_surrogates

LONGEST_MESSAGE = 20_000
"""A host may cut a longer one, and nobody should approve what they can't see."""
VIA = "dialog"

DECISION = {
    "type": "string",
    "title": "Answer",
    "enum": ["approve", "always", "deny"],
    "enumNames": ["Approve", "Approve, and always allow the tool", "Deny"],
    "default": "approve",
}
FIELDS: dict[str, dict[str, Any]] = {
    "decision": DECISION,
    "reason": {"type": "string", "title": "Reason for a denial"},
    "next_calls": {
        "type": "integer",
        "minimum": 0,
        "title": "Also allow this many more calls of the tool in this execution",
    },
    "fixed": {
        "type": "string",
        "title": "Always, but only with the same values of",
        "description": "Names of arguments, with commas between",
    },
}
OF_ONE = {"arguments": {"type": "string", "title": "Arguments to change, as a JSON object"}}
OF_MANY = {"deny": {"type": "string", "title": "Deny only these", "description": "Such as 2, 5"}}


class Filled(BaseModel, extra="forbid"):
    decision: Literal["approve", "always", "deny"] = "approve"
    reason: str | None = None
    next_calls: int = 0
    fixed: str = ""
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


def form_for(waiting: Sequence[Approval], problem: str | None = None) -> Form | None:
    """For a question, or for as many calls as fit. None if none fits."""
    shown: dict[str, str] = {}
    room = LONGEST_MESSAGE
    heading = f"{display.visible(problem)}\n\n" if problem else ""
    for each in waiting:
        if len(text := display.describe(each)) > room or (shown and each.kind == "question"):
            continue
        if each.kind == "question":
            schema = each.input_schema or {"type": "object", "properties": {}}
            return _form([each.id], heading + text, schema)
        shown[each.id], room = text, room - len(text)
    if not shown:
        return None
    if len(shown) == 1:
        message, more = f"Approve this call?\n\n{''.join(shown.values())}", OF_ONE
    else:
        numbered = (f"{number}. {text}" for number, text in enumerate(shown.values(), 1))
        message, more = "\n\n".join([f"Approve these {len(shown)} calls?", *numbered]), OF_MANY
    return _form(list(shown), heading + message, {"type": "object", "properties": FIELDS | more})


async def take_answer(call: Call, key: str, result: ElicitResult) -> None:
    """Raises `InvalidInput` for an answer that the person can correct. A late one is dropped."""
    approvals, ids = call.app.approvals, key.split(",")
    named = await approvals.named(call.user, ids)
    if len(named) != len(ids):
        return
    if result.action == "cancel":
        await approvals.mark_shown(call.user, ids)
        return
    answers = [(ids, Decision(approve=False))]
    if result.action == "accept":
        content = {name: value for name, value in (result.content or {}).items() if value != ""}
        answers = _answers(named, {k: value for k, value in content.items() if value is not None})
    for chosen, given in answers:
        with contextlib.suppress(Conflict, NotFound):
            if chosen:
                await approvals.answer(call.user, chosen, given, VIA)


def _answers(named: list[Approval], content: dict[str, Any]) -> list[tuple[list[str], Decision]]:
    """Denials come first, or a new rule could let those calls through."""
    ids, first = [each.id for each in named], named[0]
    if first.kind == "question":
        return [(ids, decision(arguments=content if first.input_schema else None))]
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
        fixed=split_names(form.fixed),
        next_calls=form.next_calls,
    )
    return [(denied, denial), ([each for each in ids if each not in denied], approval)]


def _form(ids: list[str], message: str, schema: dict[str, Any]) -> Form:
    params = ElicitRequestFormParams(message=without_surrogates(message), requested_schema=schema)
    return Form(ids, ElicitRequest(params=params))
