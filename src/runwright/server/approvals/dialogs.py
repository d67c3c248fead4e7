"""Asks for approvals through the host's own dialogs (elicitation).

Hosts can hang, or dismiss a dialog that nobody saw. So only a person's answer closes an approval.
"""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from mcp import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp_types import CallToolRequestParams, ElicitResult
from pydantic import BaseModel, ValidationError

from runwright.concurrency import alongside
from runwright.errors import DatabaseDown, InvalidInput
from runwright.gate.approvals.records import Approval
from runwright.server.approvals.forms import Form, form_for, take_answer
from runwright.server.handlers.context import Context, has_dialogs, is_modern, is_terminal
from runwright.server.results import WireResult
from runwright.server.toolset import Call

MOST_ROUNDS = 8
"""The most dialogs in one modern call. The official clients give up after ten."""
MOST_TRIES = 3

logger = logging.getLogger(__name__)


class RequestState(BaseModel):
    """What a modern client sends back with its answers. It grants nothing, so it isn't signed."""

    work: str = ""
    number: int = 0
    problem: str | None = None


async def ask_during_call(
    context: Context, call: Call, waiting: list[Approval], meta: Mapping[str, Any] | None = None
) -> bool:
    """Send a legacy client a dialog. Gives whether the approvals in it were answered."""
    problem = None
    for _ in range(MOST_TRIES):
        if (form := form_for(waiting, problem, is_terminal(context))) is None:
            break
        await call.app.approvals.mark_in_dialog(call.user, form.ids)
        async with (
            alongside(_send(context, form, meta)) as asking,
            alongside(call.app.approvals.settled(call.user, form.ids)) as elsewhere,
        ):
            timeout = call.app.settings.elicitation_timeout
            await asyncio.wait([asking, elsewhere], timeout=timeout, return_when="FIRST_COMPLETED")
            if elsewhere.done():
                elsewhere.result()
                return True
            if not asking.done() or (result := asking.result()) is None:
                break
        try:
            if await asyncio.shield(take_answer(call, form.key, result)):
                return True
            break
        except InvalidInput as error:
            problem = str(error)
    await call.app.approvals.mark_shown(call.user, [each.id for each in waiting])
    return False


async def resume(context: Context, call: Call, params: CallToolRequestParams) -> RequestState:
    """Take the answers from a modern client's repeated call, and mark the call as resumed."""
    try:
        last = RequestState.model_validate_json(params.request_state or "")
    except ValidationError:
        raise InvalidInput("That requestState is not one of ours. Nothing was run.") from None
    call.resumed, last.problem = last.work, None
    try:
        await take_answers(context, call, params.input_responses or {})
    except InvalidInput as error:
        last.problem = str(error)
    return last


async def take_answers(context: Context, call: Call, responses: Mapping[str, object]) -> None:
    for key, response in responses.items():
        if has_dialogs(context, call) and isinstance(response, ElicitResult):
            await take_answer(call, key, response)


async def request_input(
    context: Context, call: Call, last: RequestState | None
) -> WireResult | None:
    """Give a request for input to send instead of a result that lists waiting approvals.

    Gives None if the result should be sent, so that the agent tells the person.
    """
    new, last = [each for each in call.waiting if not each.was_shown], last or RequestState()
    if has_dialogs(context, call) and (form := form_for(new, last.problem, is_terminal(context))):
        if not is_modern(context) or last.number >= MOST_ROUNDS:
            return None  # They stay unshown, so a follow-up opens their dialog.
        await call.app.approvals.mark_in_dialog(call.user, form.ids)
        state = RequestState(work=call.work_id, number=last.number + 1).model_dump_json()
        return {"resultType": "input_required", "requestState": state, **input_requests(form)}
    with contextlib.suppress(DatabaseDown):
        if new:
            await call.app.approvals.mark_shown(call.user, [each.id for each in new])
    return None


def input_requests(form: Form) -> WireResult:
    request = form.request.model_dump(by_alias=True, mode="json", exclude_none=True)
    return {"inputRequests": {form.key: request}}


async def _send(
    context: Context, form: Form, meta: Mapping[str, Any] | None
) -> ElicitResult | None:
    params = form.request.params.model_copy(update={"meta": meta})
    try:
        return await context.session.send_request(
            form.request.model_copy(update={"params": params}),
            ElicitResult,
            metadata=ServerMessageMetadata(related_request_id=context.request_id),
        )
    except (MCPError, ValidationError) as error:
        logger.warning("The host's dialog failed (%s).", type(error).__name__)
        return None
