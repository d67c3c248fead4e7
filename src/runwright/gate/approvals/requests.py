"""Requests approvals for the gate, and waits for their answers with the work's clocks stopped."""

import asyncio
import contextlib
import contextvars
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from runwright import tracing
from runwright.clock import pause_until
from runwright.errors import DatabaseDown, Unavailable
from runwright.gate.approvals import display, storage
from runwright.gate.approvals.records import ABOUT, Approval, NewApproval, new_id, topic
from runwright.gate.approvals.rules import only_reads
from runwright.gate.effect import Consent
from runwright.gate.results import EarlierCall
from runwright.json_values import JsonObject
from runwright.settings.approvals import GateSettings
from runwright.store.database import Database
from runwright.store.presence import Presence
from runwright.work import WorkContext, current_scopes

ApprovalCallback = Callable[[Approval], Awaitable[None]]
"""Runs for each call that waits in this process, and is cancelled once the call is answered.

It keeps running when its run is suspended, since a person may be in the middle of answering.
"""

WITHDRAWN = "The code ended before anyone answered, so the call was withdrawn."

logger = logging.getLogger(__name__)


class ApprovalRequests:
    """The approvals that this process requests from one user."""

    def __init__(
        self,
        user: str,
        settings: GateSettings,
        db: Database,
        presence: Presence,
        start_alerts: Callable[[], None],
        on_approval: ApprovalCallback | None,
    ) -> None:
        self._user = user
        self._settings = settings
        self._db = db
        self._presence = presence
        self._start_alerts = start_alerts
        self._on_approval = on_approval
        self._answers: dict[str, asyncio.Future[Approval]] = {}
        self._callbacks: dict[str, asyncio.Task[None]] = {}
        self._watcher: asyncio.Task[None] | None = None
        self._may_be_settled = asyncio.Event()

    @contextlib.asynccontextmanager
    async def consent(
        self, question: NewApproval, earlier: Approval | None = None
    ) -> AsyncIterator[Consent]:
        """Requests an approval, and gives the person's answer.

        Enter the call in the journal inside the block. If that fails, the approval is withdrawn.
        `earlier` is the approval that an earlier attempt at the run requested for this question.
        """
        approval_id = earlier.id if earlier else new_id()
        try:
            given = None if earlier else await self._ask(approval_id, question)
            if given is None:
                is_settled = earlier and earlier.state != "pending"
                answer = earlier if is_settled else await self._wait(approval_id, question)
                if answer is None and question.step:
                    raise Unavailable("The code has ended, and its call is still waiting.")
                self._cancel_callback(approval_id)
                given = _consent(self._user, approval_id, answer)
            yield given
        except BaseException:
            if not question.step:  # A run's approvals stay for its replay, and end with the run.
                self._cancel_callback(approval_id)
                await self.withdraw(approval_id)
            raise

    async def reply_to(
        self, server: str, tool: str, shown: JsonObject, schema: JsonObject | None
    ) -> Consent:
        """Asks the person another server's question, and returns the reply."""
        question = NewApproval("question", server, tool, shown, schema, tuple(current_scopes()))
        async with self.consent(question) as given:
            await self._db.write(storage.use, given, str(given.approval_id))
            return given

    async def ask_whether_arrived(
        self, writes: Sequence[storage.StoredRow], scope: str | None
    ) -> None:
        """Asks about rows of `carried_writes` whose outcome is unknown. Nothing waits for that."""
        around = dict.fromkeys(filter(None, [*current_scopes(), scope]))
        # Without the scopes of the work, no run or call is shown as waiting for these.
        scopes = tuple(s if s.startswith("saved:") else f"{ABOUT}{s}" for s in around)
        questions = {}
        for write in writes:
            arguments = json.loads(write.arguments)
            facts = {"at": write.created_at, "run_id": write.run_id}
            call = EarlierCall(id=write.id, arguments=arguments, state="unknown", **facts)
            questions[storage.id_for_outcome(write.id)] = NewApproval(
                "outcome", write.server, write.tool, arguments, None, scopes, earlier=call
            )
        store = self._db.retrying(self._db.write)
        for approval_id in await store(storage.ask_whether_arrived, self._user, questions):
            self._announce(approval_id, questions[approval_id])
            self._start_callback(approval_id)
        for approval_id, question in questions.items():
            WorkContext().tell(display.outcome_notice(approval_id, question.server, question.tool))

    def is_waiting_for(self, approval_id: str) -> bool:
        return approval_id in self._answers

    async def only_reads(self, server: str, tool: str) -> bool:
        """Says whether the person has marked the tool as a read. False if the database is down."""
        with contextlib.suppress(DatabaseDown):
            return await self._db.read(only_reads, self._user, server, tool)
        return False

    async def open_in_step(self, run_id: str, step: str) -> list[tuple[str, Approval]]:
        return await self._db.retrying(self._db.look_up)(storage.open_in_step, run_id, step)

    async def withdraw(self, approval_id: str) -> None:
        with contextlib.suppress(DatabaseDown):  # It still ends with this process, or expires.
            await self._db.write(storage.withdraw_named, self._user, [approval_id])

    async def withdraw_step(self, run_id: str, step: str) -> None:
        await self._db.retrying(self._db.write)(storage.withdraw_step, self._user, run_id, step)

    def close(self) -> None:
        for callback in self._callbacks.values():
            callback.cancel()
        if self._watcher:
            self._watcher.cancel()

    async def _ask(self, approval_id: str, question: NewApproval) -> Consent | None:
        process = None if question.step else await self._presence.announce()
        write = self._db.retrying(self._db.write)
        given = await write(storage.ask, self._settings, self._user, approval_id, question, process)
        if given is None:
            self._announce(approval_id, question)
        return given

    def _announce(self, approval_id: str, question: NewApproval) -> None:
        name = display.on_one_line(f"{question.server}.{question.tool}")
        how = display.how_to_answer(self._settings, self._user)
        facts = {"user": self._user, "approval_id": approval_id}
        logger.info("%s %s. To answer, %s.", name, display.STATUS[question.kind], how, extra=facts)
        self._start_alerts()

    async def _wait(self, approval_id: str, question: NewApproval) -> Approval | None:
        """Waits for the answered approval. Returns None if the code ends first."""
        answer = self._answers[approval_id] = asyncio.Future()
        self._watch()
        work = WorkContext()
        with contextlib.ExitStack() as stack:
            span = stack.enter_context(
                tracing.span("approval", {"runwright.approval.id": approval_id})
            )
            stack.callback(self._answers.pop, approval_id)
            if not question.step:
                stack.enter_context(work.pinned())
            self._start_callback(approval_id)
            ended = stack.enter_context(work.waiting())
            either: list[asyncio.Future[Approval] | asyncio.Future[None]] = [answer, ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            span.set({"runwright.approval.state": None if ended.done() else answer.result().state})
        if not ended.done():
            return answer.result()
        if not question.step:
            await self.withdraw(approval_id)
        return None

    def _start_callback(self, approval_id: str) -> None:
        if self._on_approval and approval_id not in self._callbacks:
            running = self._run_callback(approval_id)
            task = asyncio.create_task(running, context=contextvars.Context())
            self._callbacks[approval_id] = task
            task.add_done_callback(lambda _: self._callbacks.pop(approval_id))

    def _cancel_callback(self, approval_id: str) -> None:
        if callback := self._callbacks.get(approval_id):
            callback.cancel()

    async def _run_callback(self, approval_id: str) -> None:
        try:
            (approval,) = await self._db.read(storage.named, self._user, [approval_id])
            if self._on_approval and approval.state == "pending":
                await self._on_approval(approval)
        except Exception:
            logger.exception("The callback for %s failed, so it goes on waiting", approval_id)

    def _watch(self) -> None:
        """Starts the one task that reads answers for all waiting calls, in one query."""
        self._may_be_settled.set()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._follow(), context=contextvars.Context())

    async def _follow(self) -> None:
        every = pause_until(None, min(5, self._settings.approval_ttl / 4))

        async def note_changes() -> None:
            async for _ in self._db.changes(topic(self._user), every=every):
                self._may_be_settled.set()

        noting = asyncio.create_task(note_changes())
        try:
            while self._answers:
                await self._may_be_settled.wait()
                self._may_be_settled.clear()
                with contextlib.suppress(DatabaseDown):
                    await self._deliver_answers()
        finally:
            noting.cancel()

    async def _deliver_answers(self) -> None:
        ids = [each for each, answer in self._answers.items() if not answer.done()]
        for approval in await self._db.read(storage.due_among, self._user, ids):
            if approval.state == "pending":
                await self._db.write(storage.expire, self._user)
            elif (answer := self._answers.get(approval.id)) and not answer.done():
                answer.set_result(approval)


def _consent(user: str, approval_id: str, answer: Approval | None) -> Consent:
    if answer is None or answer.state == "withdrawn":
        return Consent(approval_id, denial=WITHDRAWN)
    if answer.state == "expired":
        return Consent(approval_id, denial="Denied: nobody approved the call in time.")
    if answer.state == "denied":
        reason = f": {answer.reason}" if answer.reason else "."
        return Consent(approval_id, denial=f"Denied by the user{reason}", was_declined=True)
    if answer.state == "skipped":
        return Consent(approval_id, is_skipped=True)
    via, keeps_rules = answer.answered_via, answer.keeps_rules
    return Consent(approval_id, user, via, answer.edited, keeps_rules=keeps_rules)
