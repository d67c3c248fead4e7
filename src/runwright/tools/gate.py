"""The one gate of every effect: policy, then approval, then the journal, then the send."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from runwright.errors import LimitExceeded, RunwrightError
from runwright.tools.calls import CallRequest, Consent, canonical, refuse
from runwright.tools.journal import Journal, RunJournal, Send, fingerprint
from runwright.tools.policy import Confirmation
from runwright.tools.replay import Replay
from runwright.tools.results import ToolResult
from runwright.tools.source import JsonObject
from runwright.work import Work, current_scopes

if TYPE_CHECKING:
    from runwright.tools.approvals.asker import Asker
    from runwright.tools.approvals.records import Approval

EDITED = "The user edited the arguments before the call went out: see edited_arguments."


@dataclass(frozen=True)
class Ruling:
    """What policy says of a call. One that is refused gets a `send` that only says so."""

    call: CallRequest
    send: Send
    confirmation: Confirmation = Confirmation.NONE
    exact: CallRequest | None = None
    """With the names and arguments that go out, if its caller may have spelled them otherwise."""
    input_schema: JsonObject | None = None
    """With one, a person may edit the arguments."""
    may_only_read: bool = False
    """Its server marks no reads, so a person may say that this tool is one."""


Judge = Callable[[CallRequest], Awaitable[Ruling]]


@dataclass(frozen=True)
class RunStep:
    """Where in a run's journal a call belongs."""

    journal: RunJournal
    name: str
    replay: Replay | None = None


class Gate:
    def __init__(self, journal: Journal, asker: Callable[[], Asker]) -> None:
        self._journal = journal
        self._asker = asker

    async def admit(
        self, call: CallRequest, judge: Judge, step: RunStep | None, consent: Consent | None = None
    ) -> ToolResult:
        """Takes a call through every stage. With `consent`, the person has approved it already."""
        replay = step.replay if step else None
        made = replay.take_entry(call) if replay else None
        if step and made and (result := await step.journal.replayed_result(made)):
            return result
        earlier = replay.take_approval(call) if replay else None
        ruling = await judge(call)
        if consent and ruling.confirmation:
            return await self._record(replace(ruling.call, consent=consent), ruling.send, step)
        if replay and (earlier or ruling.confirmation or ruling.call.may_write):
            await replay.catch_up(is_known=earlier is not None)
        is_repeat = step is not None and step.journal.would_repeat(step.name, ruling.call)
        if ruling.call.is_permitted and (earlier or ruling.confirmation) and not is_repeat:
            return await self._with_approval(ruling, judge, step, earlier)
        call = replace(ruling.call, consent=Consent(earlier.id)) if earlier else ruling.call
        return await self._record(call, ruling.send, step)

    async def _with_approval(
        self, ruling: Ruling, judge: Judge, step: RunStep | None, earlier: Approval | None
    ) -> ToolResult:
        from runwright.tools.approvals.records import Question

        call, exact = ruling.call, ruling.exact or ruling.call
        # A fingerprint covers several spellings of a tool call, but the person saw one.
        if earlier and call.identity is None:
            exact = replace(exact, server=earlier.server, tool=earlier.tool)
            exact = replace(exact, arguments=earlier.arguments)
        shown = (exact.server, exact.tool, exact.arguments, ruling.input_schema)
        question = Question(
            "call",
            *shown,
            tuple(current_scopes()),
            is_always_confirmed=ruling.confirmation == Confirmation.ALWAYS,
            may_only_read=ruling.may_only_read,
        )
        if step and step.replay:
            question = replace(question, step=step.name, fingerprint=fingerprint(call))
        async with contextlib.AsyncExitStack() as stack:
            try:
                consent = await stack.enter_async_context(self._asker().consent(question, earlier))
            except RunwrightError as error:
                if question.step and not isinstance(error, LimitExceeded):
                    raise  # It is not the call's last word, so a replay must not be given it.
                return await self._record(call, partial(refuse, call, error), step, is_sent=False)
            call = replace(call, consent=consent)
            if consent.denial:
                return await self._record(call, partial(_deny, call), step, is_sent=False)
            # Much may have changed during the wait, so policy is asked again.
            approved = exact.arguments if consent.edited is None else consent.edited
            final = await judge(replace(exact, arguments=approved))
            send = partial(_send_approved, call, final, approved)
            return await self._record(call, send, step, is_sent=final.call.is_permitted)

    async def _record(
        self, call: CallRequest, send: Send, step: RunStep | None, *, is_sent: bool = True
    ) -> ToolResult:
        call = call if is_sent else replace(call, is_held_back=True)
        if step is None:
            return await self._journal.record(call, send)
        with Work().pinned():
            keep_reads = step.replay is not None
            return await step.journal.record(step.name, call, send, keep_reads=keep_reads)


async def _deny(call: CallRequest) -> ToolResult:
    return call.denied()


async def _send_approved(call: CallRequest, final: Ruling, approved: JsonObject) -> ToolResult:
    sent = (final.exact or final.call).arguments
    if canonical(sent) != canonical(approved):
        return call.refused(RunwrightError("The call has changed since it was approved."))
    result = await final.send()
    result["provider"], result["tool"] = call.server, call.tool
    if call.consent and call.consent.edited is not None:
        result["edited_arguments"] = approved
        result["logs"].append(EDITED)
    return result
