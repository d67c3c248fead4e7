"""The calls that wait for the user, their answers, and the rules that always allow."""

from collections.abc import Collection
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field
from starlette.responses import HTMLResponse, JSONResponse, Response

from runwright.errors import InvalidInput
from runwright.gate.approvals.forms import parse_arguments, parse_patterns, split_lines, split_names
from runwright.gate.approvals.records import Approval, Decision, Rule
from runwright.gate.approvals.service import decision
from runwright.unicode import to_utf8
from runwright.web.site import Routes, Visit, see_other
from runwright.web.views.approval_view import is_method
from runwright.web.views.tool_form import controls_of_question, values_from

MAX_SHOWN = 256
MAX_CHARACTERS = 2_000_000
READ_AT_ONCE = 32
ANSWERED_SHOWN = 15
EMPTY_BOX = (
    "The box of arguments is empty, so nothing was sent. Discard your changes to send the call as "
    "it was, or write {} to send it with no arguments."
)

Ids = Annotated[list[str], BeforeValidator(split_names)]


class ApprovalQuery(BaseModel):
    id: str | None = None
    before: str | None = None


class Selection(BaseModel):
    ids: Annotated[Ids, Field(min_length=1)]
    """The ids that the page showed, so that nothing unseen is answered."""
    back: str = Field("/approvals", pattern=r"^/([\w-][\w/%?&=.-]*)?$")
    """The page that the answer was given on."""


class DenyForm(Selection):
    reason: str | None = None


class ApproveForm(Selection, extra="allow"):
    """The form that approves. Its extra fields are a reply, or the arguments to keep fixed."""

    arguments: str | None = None
    always: bool = False
    match: str = ""
    only_reads: bool = False
    keep_rules: bool = False
    next_calls: int = Field(0, title="The number of further calls")
    spared: Ids = []
    """The calls for which the person has typed another answer, which no new rule may overtake."""


async def show(visit: Visit) -> Response:
    approvals, user, wanted = visit.app.approvals, visit.user, visit.query(ApprovalQuery)
    ids = await approvals.pending_ids(user)
    shared: dict[str, object] = {"waiting_ids": ids}
    if wanted.id:
        approval = await approvals.get(user, wanted.id)
        call = (await approvals.calls_of([approval])).get(approval.id)
        return await visit.page("approval.html", approval=approval, call=call, **shared)
    ended = await approvals.latest(user, ANSWERED_SHOWN + 1, ended=True, before=wanted.before)
    shared |= {
        "ended": ended[:ANSWERED_SHOWN],
        "calls": await approvals.calls_of(ended),
        "has_more": len(ended) > ANSWERED_SHOWN,
        "before": wanted.before,
    }
    if wanted.before:
        return await visit.page("approvals.html", **shared)
    shown = await _load_page(visit, ids)
    groups: dict[str, list[Approval]] = {}
    for each in shown:
        key = each.execution if each.kind == "call" else None
        groups.setdefault(key or each.id, []).append(each)
    rules = await approvals.rules(user)
    return await visit.page(
        "approvals.html",
        groups=groups,
        unshown=len(ids) - len(shown),
        rules=rules,
        gone=await _gone_tools(visit, rules),
        earlier_rules=await approvals.rules(user, earlier=True),
        **shared,
    )


async def count(visit: Visit) -> Response:
    return JSONResponse({"waiting": len(await visit.app.approvals.pending_ids(visit.user))})


async def approve(visit: Visit) -> Response:
    await visit.require_approver()
    form, _, given = await _read_approval(visit)
    return await _answer(visit, form, given, form.spared)


async def preview(visit: Visit) -> Response:
    """Shows what a changed form would send and allow. Nothing is answered."""
    _, approval, given = await _read_approval(visit)
    given.check([approval])
    edited = given.arguments_for(approval)
    html = await visit.render(
        "approval_preview.html", approval=approval, given=given, edited=edited
    )
    return HTMLResponse(to_utf8(html))


async def deny(visit: Visit) -> Response:
    await visit.require_approver()
    form = await visit.form(DenyForm)
    return await _answer(visit, form, decision(approve=False, reason=form.reason))


async def skip(visit: Visit) -> Response:
    await visit.require_approver()
    return await _answer(visit, await visit.form(Selection), decision(skip=True))


async def revoke(visit: Visit) -> Response:
    await visit.require_approver()
    await visit.app.approvals.revoke(visit.user, (await visit.form(Selection)).ids)
    return see_other("/approvals")


async def _read_approval(visit: Visit) -> tuple[ApproveForm, Approval, Decision]:
    form = await visit.form(ApproveForm)
    typed, first = form.model_extra or {}, await visit.app.approvals.get(visit.user, form.ids[0])
    arguments = parse_arguments(form.arguments) if form.arguments else None
    if arguments is None and "arguments" in await visit.request.form():
        raise InvalidInput(EMPTY_BOX)
    if arguments is None and first.kind == "question" and first.input_schema is not None:
        arguments = values_from(controls_of_question(first), typed)
    given = decision(
        arguments=arguments,
        always=form.always,
        only_reads=form.only_reads,
        keep_rules=form.keep_rules,
        fixed=[name for at, name in enumerate(first.arguments) if f"fixed-{at}" in typed],
        match=parse_patterns(split_lines(form.match)),
        next_calls=form.next_calls,
    )
    return form, first, given


async def _answer(
    visit: Visit, form: Selection, given: Decision, spared: Collection[str] = ()
) -> Response:
    done = await visit.app.approvals.answer(visit.user, form.ids, given, "page", spared)
    # A person who was too late for one of them is shown what became of it.
    return see_other(f"/approvals?id={done.too_late[0].id}" if done.too_late else form.back)


async def _gone_tools(visit: Visit, rules: list[Rule]) -> set[tuple[str, str]]:
    """Returns the servers and tools that rules name, and that are no longer offered."""
    from runwright.saved.consent import SERVER

    toolbox = visit.app.tools.for_user(visit.user)
    named = {(rule.server, rule.tool) for rule in rules if not rule.schedule_id}
    of_servers = [each for each in named if each[0] != SERVER and not is_method(each[1])]
    return {each for each in of_servers if await toolbox.lacks(*each)}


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


routes: Routes = {
    "GET /approvals": show,
    "GET /approvals/count": count,
    "POST /approvals/approve": approve,
    "POST /approvals/preview": preview,
    "POST /approvals/deny": deny,
    "POST /approvals/skip": skip,
    "POST /approvals/revoke": revoke,
}
