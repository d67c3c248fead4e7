"""The calls that wait for the user, their answers, and the rules that always allow."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field
from starlette.responses import JSONResponse, Response

from runwright.gate.approvals import display
from runwright.gate.approvals.differences import differences
from runwright.gate.approvals.forms import (
    CHOICES,
    answer_label,
    fields_of,
    parse_arguments,
    parse_patterns,
    split_lines,
    split_names,
)
from runwright.gate.approvals.records import Approval, Decision
from runwright.gate.approvals.service import decision
from runwright.json_values import JsonObject
from runwright.web.site import Routes, Visit, see_other

MAX_SHOWN = 256
MAX_CHARACTERS = 2_000_000
READ_AT_ONCE = 32
ANSWERED_SHOWN = 15
FORMATTERS: JsonObject = {
    "display": display,
    "differences": differences,
    "answer_label": answer_label,
}


class ApprovalQuery(BaseModel):
    id: str | None = None


class Selection(BaseModel):
    ids: Annotated[list[str], BeforeValidator(split_names), Field(min_length=1)]
    """The ids that the page showed, so that nothing unseen is answered."""


class DenyForm(Selection):
    reason: str | None = None


class ApproveForm(Selection, extra="allow"):
    """The form that approves. Extra fields are numbered, since argument names can be any text."""

    arguments: str | None = None
    always: bool = False
    match: str = ""
    only_reads: bool = False
    keep_rules: bool = False
    next_calls: int = 0


async def show(visit: Visit) -> Response:
    approvals, user = visit.app.approvals, visit.user
    if wanted := visit.query(ApprovalQuery).id:
        approval = await approvals.get(user, wanted)
        return await visit.page("approval.html", approval=approval, **FORMATTERS)
    ids = await approvals.pending_ids(user)
    shown = await _load_page(visit, ids)
    groups: dict[str, list[Approval]] = {}
    for each in shown:
        key = each.execution if each.kind == "call" else None
        groups.setdefault(key or each.id, []).append(each)
    return await visit.page(
        "approvals.html",
        groups=groups,
        shown=[each.id for each in shown],
        unshown=len(ids) - len(shown),
        rules=await approvals.rules(user),
        earlier_rules=await approvals.rules(user, earlier=True),
        ended=await approvals.latest(user, ANSWERED_SHOWN, ended=True),
        can_approve=await visit.site.access.can_approve(visit.request),
        fields_of=fields_of,
        choices=CHOICES,
        **FORMATTERS,
    )


async def count(visit: Visit) -> Response:
    return JSONResponse({"waiting": len(await visit.app.approvals.pending_ids(visit.user))})


async def approve(visit: Visit) -> Response:
    await visit.require_approver()
    form = await visit.form(ApproveForm)
    typed, first = form.model_extra or {}, await visit.app.approvals.get(visit.user, form.ids[0])
    arguments = parse_arguments(form.arguments) if form.arguments else None
    given = decision(
        arguments=_reply(first, typed) if first.kind == "question" and typed else arguments,
        always=form.always,
        only_reads=form.only_reads,
        keep_rules=form.keep_rules,
        fixed=[name for at, name in enumerate(first.arguments) if f"fixed-{at}" in typed],
        match=parse_patterns(split_lines(form.match)),
        next_calls=form.next_calls,
    )
    return await _answer(visit, form.ids, given)


async def deny(visit: Visit) -> Response:
    await visit.require_approver()
    form = await visit.form(DenyForm)
    return await _answer(visit, form.ids, decision(approve=False, reason=form.reason))


async def skip(visit: Visit) -> Response:
    await visit.require_approver()
    return await _answer(visit, (await visit.form(Selection)).ids, decision(skip=True))


async def revoke(visit: Visit) -> Response:
    await visit.require_approver()
    await visit.app.approvals.revoke(visit.user, (await visit.form(Selection)).ids)
    return see_other("/approvals")


async def _answer(visit: Visit, ids: list[str], given: Decision) -> Response:
    done = await visit.app.approvals.answer(visit.user, ids, given, "page")
    # A person who was too late for one of them is shown what became of it.
    return see_other(f"/approvals?id={done.too_late[0].id}" if done.too_late else "/approvals")


async def _load_page(visit: Visit, ids: list[str]) -> list[Approval]:
    """Load as many approvals as fit on a page. Their arguments are never shortened."""
    shown: list[Approval] = []
    room = MAX_CHARACTERS
    for start in range(0, min(len(ids), MAX_SHOWN), READ_AT_ONCE):
        for each in await visit.app.approvals.named(visit.user, ids[start : start + READ_AT_ONCE]):
            shown.append(each)
            if (room := room - len(str([each.arguments, each.earlier, each.change]))) < 0:
                return shown
    return shown


def _reply(question: Approval, typed: dict[str, str]) -> JsonObject:
    reply: JsonObject = {}
    for at, field in enumerate(fields_of(question)):
        if chosen := [each for n, each in enumerate(field.choices) if f"field-{at}-{n}" in typed]:
            reply[field.name] = chosen
        elif text := typed.get(f"field-{at}"):
            reply[field.name] = field.value_of(text)
    return reply


routes: Routes = {
    "GET /approvals": show,
    "GET /approvals/count": count,
    "POST /approvals/approve": approve,
    "POST /approvals/deny": deny,
    "POST /approvals/skip": skip,
    "POST /approvals/revoke": revoke,
}
