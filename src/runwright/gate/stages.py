"""The gate and its stages. Each stage has one method, and wraps the next:

Trace > Recall > Policy > Approval > Journal > send
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from runwright import tracing
from runwright.errors import LimitExceeded, NotFound, RunwrightError
from runwright.gate import policy
from runwright.gate.carried import CarriedWrites
from runwright.gate.effect import Confirmation, Consent, Effect, Kind, Stage, Target
from runwright.gate.journal import Journal
from runwright.gate.replay import CatchUp, Replay
from runwright.gate.results import Denied, EarlierCall, OutcomeUnknown, Reply, ToolResult
from runwright.gate.run_journal import RunJournal
from runwright.gate.sends import Sends
from runwright.json_values import canonical
from runwright.rights import Rights
from runwright.work import WorkContext, current_rights, current_scopes, is_dry_run, job_time_limit

if TYPE_CHECKING:
    from runwright.gate.approvals.requests import ApprovalRequests

EDITED = "The user edited the arguments before the call went out: see edited_arguments."
SHARE_OF_TIME_LEFT = 0.8
"""How much of its job's remaining time one call may take, so that the code can go on after it."""
LAST_SECONDS, LAST_SHARE = 5, 0.05
"""The end of a job's time, in which no write starts: it would have too little for an answer."""
RAISE_TIMEOUT = "Raise `timeout` in the tool's file, or --saved-timeout."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunStep:
    """The step of a run under which effects are journaled."""

    journal: RunJournal
    name: str
    replay: Replay | None = None


class Gate:
    """One user's gate. Call it to take an effect that belongs to no run through every stage."""

    def __init__(
        self,
        rights: Rights,
        journal: Journal,
        sends: Sends,
        approvals: Callable[[], ApprovalRequests],
    ) -> None:
        self.journal = journal
        self._sends = sends
        self.policy = Policy(rights, approvals)
        self._stages = self.with_stage(lambda same: same)

    async def __call__(self, effect: Effect) -> ToolResult:
        return await self._stages(effect)

    def with_stage(self, wrap: Callable[[Stage], Stage]) -> Stage:
        """Returns the gate outside runs. `wrap` inserts a stage between policy and approval."""
        journal = JournalStage(self.journal, self._sends, None, send)
        approval = ApprovalStage(self.policy, None, journal)
        return TraceStage(RecallStage(None, PolicyStage(self.policy, wrap(approval))))

    def for_step(self, step: RunStep, wrap: Callable[[Stage], Stage] = lambda same: same) -> Stage:
        """Returns the gate for a run's step. `wrap` inserts a stage between policy and approval."""
        journal = JournalStage(self.journal, self._sends, step, send)
        approval = ApprovalStage(self.policy, step, journal)
        stages = TraceStage(RecallStage(step, PolicyStage(self.policy, wrap(approval))))
        # A replay runs a saved tool's code again, and the journal answers the calls in that.
        return lambda effect: self(effect) if effect.kind == "saved_tool" else stages(effect)

    @contextlib.asynccontextmanager
    async def replaying(
        self, journal: RunJournal, name: str, stall_seconds: float
    ) -> AsyncIterator[RunStep]:
        """Opens a step whose code may be replayed, and whose approvals outlive this process."""
        asked = await self.policy.approvals().open_in_step(journal.run_id, name)
        replay = Replay(journal.entries_of(name), asked, stall_seconds)
        yield RunStep(journal, name, replay)
        if replay.has_approvals:
            await self.policy.approvals().withdraw_step(journal.run_id, name)

    async def carried_writes(
        self,
        job: str,
        stall_seconds: float,
        *,
        version: int = 0,
        outer: CarriedWrites | None = None,
        asks_about_unknown: bool = True,
        scope: str | None = None,
    ) -> CarriedWrites:
        """Loads the writes that earlier runs of a job have left."""
        services = (self.journal.db, self.journal.user, self.policy.approvals)
        progress = CatchUp(stall_seconds)
        carried = CarriedWrites(*services, job, progress, version, outer, asks_about_unknown, scope)
        await carried.load()
        return carried


@dataclass(frozen=True)
class TraceStage:
    """Records each effect as a span. Of a request, that names only the method and the host."""

    next: Stage

    async def __call__(self, effect: Effect) -> ToolResult:
        if effect.kind == "request":
            facts = {"http.request.method": effect.tool, "server.address": effect.server}
            recording = tracing.span(effect.tool, facts, "CLIENT")
        else:
            tool = f"{effect.server}.{effect.tool}"
            facts = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool}
            recording = tracing.span(f"execute_tool {tool}", facts)
        with recording as span:
            span.set({"runwright.sent": False})
            result = await self.next(effect)
            status = result.get("status")
            span.set({"runwright.outcome": result["outcome"], "http.response.status_code": status})
            span.fail(result.get("error_code"))  # A result that 0.1.0 stored has none.
            return result


@dataclass(frozen=True)
class RecallStage:
    """Returns the recorded result of an effect that an earlier run or attempt has made."""

    step: RunStep | None
    next: Stage

    async def __call__(self, effect: Effect) -> ToolResult:
        step, replay = self.step, self.step and self.step.replay
        made = replay.take_entry(effect) if replay else None
        result = await effect.carried.recall(effect) if effect.carried else None
        # A write that went out and is carried no more has been cleared by a person for a resend.
        if step and made and result is None and (made.repeats or not made.may_have_acted):
            result = await step.journal.replayed_result(made)
        if result is None:
            earlier = replay.take_approval(effect) if replay else None
            return await self.next(replace(effect, earlier_approval=earlier) if earlier else effect)
        if replay and made:
            await replay.wait_for_turn(made)
        return result


@dataclass(frozen=True)
class Policy:
    """Checks an effect against the rights of the work that makes it."""

    process_rights: Rights
    approvals: Callable[[], ApprovalRequests]

    async def decide(self, effect: Effect) -> Effect:
        """Returns the effect with its target and need for approval, or with its refusal."""
        rights = current_rights(self.process_rights)
        try:
            _check_uses(rights, effect)
            target = await effect.resolve(effect, rights)
        except RunwrightError as error:
            return replace(effect, target=None, refusal=error)
        if target.may_only_read and await self.approvals().only_reads(target.server, target.tool):
            target = replace(target, read_only=True, may_only_read=False)
        return replace(
            effect, target=target, confirmation=confirmation(rights, effect.kind, target)
        )


@dataclass(frozen=True)
class PolicyStage:
    """Passes each effect on with the policy's decision."""

    policy: Policy
    next: Stage

    async def __call__(self, effect: Effect) -> ToolResult:
        return await self.next(await self.policy.decide(effect))


@dataclass(frozen=True)
class ApprovalStage:
    """Waits for a person's answer to each effect that needs approval."""

    policy: Policy
    step: RunStep | None
    next: Stage

    async def __call__(self, effect: Effect) -> ToolResult:
        earlier, step = effect.earlier_approval, self.step
        if effect.consent:  # The person typed the call, so nobody is asked.
            return await self.next(effect if effect.confirmation else replace(effect, consent=None))
        is_repeat = step is not None and step.journal.would_repeat(step.name, effect)
        if effect.target and not is_repeat:
            similar = await self._similar_call(effect)
            if earlier or similar or effect.confirmation:
                return await self._ask(effect, effect.target, similar)
        if earlier:  # Nobody is asked again, but the journal must close that approval.
            effect = replace(effect, consent=Consent(earlier.id))
        return await self.next(effect)

    async def _similar_call(self, effect: Effect) -> EarlierCall | None:
        """Finds an earlier write, sent or only asked for, that this one may be in other words."""
        if effect.earlier_approval:
            return effect.earlier_approval.earlier
        carried = effect.carried if effect.may_write else None
        sent = await carried.find_similar(effect) if carried else None
        replay = self.step and self.step.replay
        if not (replay and (sent or effect.confirmation)):
            return sent
        if (asked := await replay.take_replaced(effect)) is None:
            return sent
        if asked.state == "pending":
            await self.policy.approvals().withdraw(asked.id)
        facts = {"at": asked.created_at, "run_id": asked.run_id}
        return sent or EarlierCall(id=asked.id, arguments=asked.arguments, state="unsent", **facts)

    async def _ask(self, effect: Effect, shown: Target, similar: EarlierCall | None) -> ToolResult:
        from runwright.gate.approvals.records import NewApproval

        earlier = effect.earlier_approval
        if earlier and shown.input_schema is not None:  # Show what the person saw before.
            shown = replace(shown, server=earlier.server, tool=earlier.tool)
            shown = replace(shown, arguments=earlier.arguments)
        is_always_confirmed = effect.confirmation == Confirmation.ALWAYS
        question = NewApproval(
            "repeat" if similar and similar.state != "unsent" else "call",
            *(shown.server, shown.tool, shown.arguments, shown.input_schema),
            tuple(current_scopes()),
            is_always_confirmed=is_always_confirmed,
            may_only_read=shown.may_only_read and not is_always_confirmed,
            earlier=similar,
            change=shown.change,
        )
        if self.step and self.step.replay:
            self.step.replay.has_approvals = True
            question = replace(question, step=self.step.name, fingerprint=effect.fingerprint)
        async with contextlib.AsyncExitStack() as stack:
            try:
                asking = self.policy.approvals().consent(question, earlier)
                consent = await stack.enter_async_context(asking)
            except RunwrightError as error:
                if question.step and not isinstance(error, LimitExceeded):
                    raise  # The error may pass, so don't record it as a result for a replay.
                return await self.next(replace(effect, refusal=error))
            effect = replace(effect, consent=consent)
            if similar and effect.carried:
                if consent.is_skipped:
                    return await effect.carried.skip(effect, similar, consent)
                effect.carried.note_answer(effect, similar, is_new=not consent.denial)
            if consent.denial:
                return await self.next(replace(effect, refusal=Denied(consent.denial)))
            if consent.edited is not None:
                shown = replace(shown, arguments=consent.edited)
            return await self.next(await self._checked_again(effect, shown))

    async def _checked_again(self, effect: Effect, approved: Target) -> Effect:
        """Applies policy again to the approved call, since tools can change during a wait."""
        names = replace(effect, server=approved.server, tool=approved.tool)
        final = await self.policy.decide(replace(names, arguments=approved.arguments))
        if final.target is None:
            return replace(effect, refusal=final.refusal)
        if canonical(final.target.arguments) != canonical(approved.arguments):
            changed = RunwrightError("The call has changed since it was approved.")
            return replace(effect, refusal=changed)
        return replace(effect, target=final.target)


@dataclass(frozen=True)
class JournalStage:
    """Records every effect in the journal. A write is recorded before it is sent."""

    journal: Journal
    sends: Sends
    step: RunStep | None
    next: Stage

    async def __call__(self, effect: Effect) -> ToolResult:
        return await self.sends.admit(effect, self._record, in_run=self.step is not None)

    async def _record(self, effect: Effect) -> ToolResult:
        if (step := self.step) is None:
            return await self.journal.record(effect, self.next)
        with WorkContext().pinned():
            keep_reads = step.replay is not None
            return await step.journal.record(step.name, effect, self.next, keep_reads=keep_reads)


async def send(effect: Effect) -> ToolResult:
    """Sends the effect, as the last stage. An unexpected error makes the outcome unknown."""
    if effect.refusal or effect.target is None:
        return effect.refused(effect.refusal or RunwrightError("Policy has not permitted it."))
    if effect.may_write and is_dry_run():  # A dry run's own stage holds writes back before this.
        return effect.refused(RunwrightError("A dry run sends no write."))
    try:
        result = effect.answered(await _send_in_time(effect.kind, effect.target))
    except OutcomeUnknown as error:
        result = effect.unanswered(str(error))
    except RunwrightError as error:
        result = effect.refused(error)
    except Exception as error:
        logger.exception("A tool call failed")
        result = effect.unanswered(f"runwright failed with {type(error).__name__}. See its log.")
    tracing.annotate({"runwright.sent": result["outcome"] != "refused"})
    if effect.consent and effect.consent.edited is not None:
        result["edited_arguments"] = effect.consent.edited
        result["logs"].append(EDITED)
    return result


async def _send_in_time(kind: Kind, target: Target) -> Reply:
    """Sends a call. Inside a saved tool, it gives up before that tool's time limit."""
    if kind == "saved_tool" or (job := job_time_limit()) is None:
        return await target.send()
    if not target.read_only and job.left < min(LAST_SECONDS, job.seconds * LAST_SHARE):
        raise LimitExceeded(f"Not sent, since the tool's time is nearly up. {RAISE_TIMEOUT}")
    seconds = job.left * SHARE_OF_TIME_LEFT
    try:
        async with WorkContext().timeout(seconds):
            return await target.send()
    except TimeoutError:
        raise OutcomeUnknown(
            f"{target.server} didn't answer in {seconds:.1f} s, which was most of the time that "
            f"the tool had left. {RAISE_TIMEOUT}"
        ) from None


def confirmation(rights: Rights, kind: Kind, target: Target) -> Confirmation:
    """Says whether an effect needs approval under these rights, and why."""
    mode = "off" if kind == "saved_tool" else rights.confirm
    is_listed = policy.matches(rights.confirm_tools, target.server, target.alias_of or target.tool)
    if mode == "all" or is_listed or target.is_always_confirmed:
        return Confirmation.ALWAYS
    return Confirmation.AS_WRITE if mode == "writes" and not target.read_only else Confirmation.NONE


def _check_uses(rights: Rights, effect: Effect) -> None:
    for name, uses in rights.uses if effect.kind in ("tool", "saved_tool") else ():
        if not policy.is_in_uses(uses, effect.server, effect.tool):
            raise NotFound(
                f"The saved tool {name} may not call {effect.server[:100]}.{effect.tool[:200]}. "
                f"Its uses are: {', '.join(uses)[:500] or 'none'}. Save it again with more."
            )
