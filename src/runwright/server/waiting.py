"""Lets a call answer in time with what it has, while its work goes on and is followed later.

A call also answers early when its work waits for an approval that nobody gives in time, so that
the agent can tell the person.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, RootModel

from runwright.clock import now
from runwright.concurrency import alongside
from runwright.errors import DatabaseDown, InvalidInput, RunwrightError
from runwright.gate.approvals import display
from runwright.gate.approvals.records import ABOUT, Approval
from runwright.json_values import OMIT_IF_EMPTY, OMIT_IF_NONE, JsonObject
from runwright.server import tasks
from runwright.server.calls import WORKING
from runwright.server.results import json_text, tool_result
from runwright.server.toolset import Arguments, Call, Image
from runwright.work import WorkContext

if TYPE_CHECKING:
    from runwright.operations.active import ActiveOperation
    from runwright.operations.records import Operation

Result = TypeVar("Result", bound=BaseModel)
State = Literal["running", "waiting", "finished"]
Wait = Annotated[float | None, Field(ge=0, description="Answer in these seconds; it goes on")]
# This leaves time to refuse a bad call at once, which is clearer than in a follow-up.
SHORTEST_WAIT = 0.25
FOLLOW_WITH = "code_result and a wait"
GOES_ON = "The work then goes on by itself, so don't start it again: follow it at once with"

Scopes = Sequence[str] | Callable[[], Awaitable[Sequence[str]]]
"""The approval scopes of some work, or a function that finds them if the work isn't quick."""

QUICK_SECONDS = 0.1
"""Work that ends sooner is not watched, and so costs no query."""
SHORTEST_DIALOG = 8
"""A dialog stays open at least this long. After `max_wait`, that ends within a host's 60 s."""
MAX_APPROVALS_LISTED = 20
MAX_APPROVALS_READ = 256
LONGEST_ARGUMENTS = 500


class WaitingCall(BaseModel, defer_build=True):
    id: str
    server: str
    tool: str
    kind: str = Field("call", exclude_if=lambda kind: kind == "call")
    arguments: JsonObject | None = OMIT_IF_NONE
    """Long arguments are left out here. The person is shown them whole."""


class MayWait(BaseModel, defer_build=True):
    """The base of a result whose `state` or `status` can be `waiting`."""

    approvals: list[WaitingCall] = OMIT_IF_EMPTY
    message: str | None = OMIT_IF_NONE


def seconds_to_wait(call: Call, wait: float | None) -> float | None:
    """Give how long a call waits for the work that it starts. None means until the work ends."""
    if call.is_task and call.resumed is None:  # A repeated call only follows its work.
        return None
    return max(call.app.settings.max_wait if wait is None else wait, SHORTEST_WAIT)


async def wait_or_detach(
    call: Call, operation: ActiveOperation[Any], seconds: float, scopes: Scopes
) -> None:
    """Wait for an operation that this call has started, and let it go on if it lasts longer.

    The wait also ends when work in those scopes needs a person. A call that has become a task
    meanwhile waits for the end, since a task must not be completed before its work is.
    """

    async def wait() -> None:
        await _wait_for_work(call, operation.task, seconds, scopes)
        call.may_become_task = False
        if call.is_task:
            await asyncio.wait([operation.task])

    await call.app.operations.wait_or_detach(operation, wait(), lambda: call.is_overdue)


async def follow(
    call: Call,
    until_ended: Callable[[], Coroutine[Any, Any, Any]],
    wait: float | None,
    scopes: Scopes,
    stop: Callable[[], Awaitable[object]] | None = None,
) -> None:
    """Wait for work that an earlier call has started, as long as `wait_or_detach` would.

    A `wait` lasts through approvals that the agent has been told of. With none, any approval
    ends the wait, and so does `max_wait`.

    A client repeats the starting call after a dialog. Cancelling that repeat calls `stop`, since
    cancelling the first call would have stopped the work too. A repeat that has become a task
    waits for the end.
    """
    seconds = call.app.settings.max_wait if wait is None else wait
    if not (seconds or call.dialog):
        return
    try:
        async with alongside(until_ended()) as ending:
            await _wait_for_work(call, ending, seconds, scopes, is_follow_up=wait is not None)
            call.may_become_task = False
            if call.is_task:
                call.followed = await scopes() if callable(scopes) else scopes
                await asyncio.wait([ending])
            if ending.done():
                ending.result()
    except asyncio.CancelledError:
        if stop and call.resumed is not None and not call.is_overdue:
            await stop()
        raise


async def answer_in_time(
    call: Call,
    wait: float | None,
    work: Callable[[], Awaitable[Result]],
    so_far: Callable[[str], Result],
    behind: Sequence[str] = (),
) -> Result:
    """Give the work's result if it ends in time, and otherwise `so_far(execution_id)`.

    The call also answers once the work waits for a person. `behind` names the scopes of earlier
    work that this work queues behind, whose approvals count too.
    """
    if (seconds := seconds_to_wait(call, wait)) is None:
        return await _with_notices(work)
    if call.resumed is not None:
        task = await _follow_task(call, await tasks.get(call, call.resumed), seconds, behind)
        if task.state in tasks.CUT_SHORT:
            raise RunwrightError(tasks.message_of(task))
        return type(so_far(task.id)).model_validate(await _answer(call, task, behind))

    settings = call.app.settings
    operation: ActiveOperation[Result] = tasks.create(
        call,
        settings.task_ttl,
        lambda result: tool_result(result, call.images, settings.result_limit),
    )
    scopes = [tasks.scope_of(operation), *behind]
    whole = WorkContext(scopes[0])

    def progress() -> Result:
        reason = whole.waits_for
        turn = {"message": f"{reason} {GOES_ON} {FOLLOW_WITH}."} if reason else {}
        return so_far(operation.id).model_copy(update=turn)

    async def work_and_keep() -> Result:
        try:
            return await _with_notices(work)
        finally:
            if whole.notices:  # After a dialog, the repeated call reads the stored result.
                with contextlib.suppress(DatabaseDown):
                    await call.app.operations.store(operation)

    operation.progress = lambda: json_text(progress())
    with whole.entered():
        call.app.operations.start(operation, work_and_keep)
    await wait_or_detach(call, operation, seconds, scopes)
    call.work_id = operation.id
    if operation.task.done() or not operation.has_row:  # With no row, nobody could follow it.
        if whole.notices and operation.has_row:
            await ask_about_outcomes(call, scopes[0])
        return await operation.result()
    return progress().model_copy(update=await approval_fields(call, scopes, FOLLOW_WITH))


async def _with_notices(work: Callable[[], Awaitable[Result]]) -> Result:
    """Do the work, and add its notices to its result or its error."""
    with WorkContext().entered() as inner:
        try:
            result = await work()
        except RunwrightError as error:
            if inner.notices:
                error.args = ("\n".join([str(error), *inner.notices]),)
            raise
    return (
        result.model_copy(update={"message": " ".join(inner.notices)}) if inner.notices else result
    )


async def ask_about_outcomes(call: Call, scope: str) -> list[Approval]:
    """Offer a dialog about each write of some work that got no answer. Gives those left open."""
    with contextlib.suppress(DatabaseDown, TimeoutError):
        left = max(call.started + call.app.settings.max_wait - time.monotonic(), SHORTEST_DIALOG)
        async with asyncio.timeout(left):
            while True:
                call.waiting = await pending_approvals(call, [ABOUT + scope])
                new = [each for each in call.waiting if not each.was_shown]
                if not (new and call.dialog and await call.dialog(new)):
                    break
    return call.waiting


class FollowExecution(Arguments):
    execution_id: str = Field(alias="executionId")
    wait: float | None = Field(None, ge=0, description="Seconds")
    stop: bool = False


async def code_result(call: Call, arguments: FollowExecution) -> RootModel[JsonObject]:
    """Follow or stop a call whose state is running or waiting. Gives that tool's result."""
    task = await tasks.get(call, arguments.execution_id)
    if task.subject:
        raise InvalidInput("That task follows a run. Use smartspawn_run_result.")
    if arguments.stop:
        await tasks.cancel(call, task.id)
    task = await _follow_task(call, task, arguments.wait, can_stop=False)
    return RootModel(await _answer(call, task))


async def _follow_task(
    call: Call,
    task: Operation,
    wait: float | None,
    behind: Sequence[str] = (),
    can_stop: bool = True,
) -> Operation:
    async def until_ended_or_printing() -> None:
        async for seen in call.app.operations.watch(call.user, task.id, task.kind):
            if seen.has_ended or (wait is None and (await tasks.stored(call, seen)).get("logs")):
                break

    call.work_id = task.id
    stop = partial(tasks.cancel, call, task.id) if can_stop else None
    await follow(call, until_ended_or_printing, wait, [tasks.scope_of(task), *behind], stop)
    return await tasks.get(call, task.id)


async def _answer(call: Call, task: Operation, behind: Sequence[str] = ()) -> JsonObject:
    """Give the fields of the tool's result, or of what it has so far."""
    answer = await tasks.stored(call, task)
    behind = [*behind, *answer.pop(tasks.FOLLOWED, ())]
    if not task.has_ended:
        if (task := await tasks.get(call, task.id)).has_ended:  # That may have been its result.
            return await _answer(call, task)
        return answer | await approval_fields(call, [tasks.scope_of(task), *behind], FOLLOW_WITH)
    if task.state in tasks.CUT_SHORT:
        return answer | {"success": False, "state": "finished", "error": tasks.message_of(task)}
    await ask_about_outcomes(call, tasks.scope_of(task))
    if task.state == "failed" or not answer:
        raise RunwrightError(task.message or "The task has expired.")
    call.images += (Image(block["data"], block["mimeType"]) for block in answer["content"][1:])
    return dict(answer["structuredContent"])


async def _wait_for_work(
    call: Call,
    work: asyncio.Future[Any],
    seconds: float,
    scopes: Scopes,
    *,
    is_follow_up: bool = False,
) -> None:
    """Wait until the work is done, the seconds are over, or an approval must be reported.

    A host with dialogs is asked first, even if that takes longer than `seconds`. A follow-up keeps
    waiting through approvals that the agent has already been told of.
    """
    approvals, deadline = call.app.approvals, time.monotonic() + seconds
    latest = max(deadline, call.started + call.app.settings.max_wait)
    only_new = is_follow_up and call.resumed is None
    await asyncio.wait([work], timeout=min(seconds, QUICK_SECONDS))
    while not work.done():
        try:
            scopes = await scopes() if callable(scopes) else scopes
            gathering = approvals.gathered(call.user, scopes, unshown=only_new)
            is_asked = await _ends_first(gathering, work, deadline - time.monotonic())
            if work.done() or call.is_task:
                return
            new = await pending_approvals(call, scopes, unshown=True) if call.dialog else []
            async with asyncio.timeout(max(latest - time.monotonic(), SHORTEST_DIALOG)):
                is_answered = bool(new and call.dialog and await call.dialog(new))
            if is_answered:
                # The work gets time to end, so that the answer can hold its result.
                deadline = max(deadline, min(time.monotonic() + max(seconds, 1), latest))
            elif not (is_asked and await _is_answered_elsewhere(call, scopes, deadline)):
                return
        except TimeoutError:  # The call must answer in time. A follow-up opens the dialog again.
            return
        except RunwrightError:  # The work goes on, so its call must not be refused.
            await asyncio.wait([work], timeout=min(1, deadline - time.monotonic()))
        if time.monotonic() >= deadline:
            return


async def _is_answered_elsewhere(call: Call, scopes: Sequence[str], deadline: float) -> bool:
    """Give a person who watches the page, a prompt or a phone a moment to answer what waits."""
    if not (waiting := await pending_approvals(call, scopes)):
        return True
    if call.asks_in_result and not all(each.was_shown for each in waiting):
        return False
    age = (now() - max(each.created_at for each in waiting)).total_seconds()
    left = min(call.app.settings.approval_wait - max(age, 0), deadline - time.monotonic())
    if left <= 0:
        return False
    call.progress(waiting_status(call, waiting))
    try:
        async with asyncio.timeout(left):
            await call.app.approvals.settled(call.user, [each.id for each in waiting])
    except TimeoutError:
        return False
    finally:
        call.progress(WORKING)
    return True


async def _ends_first(
    watch: Coroutine[Any, Any, Any], work: asyncio.Future[Any], seconds: float
) -> bool:
    """Whether `watch` ends before the work does, and within the seconds."""
    async with alongside(watch) as watching:
        await asyncio.wait([work, watching], timeout=seconds, return_when="FIRST_COMPLETED")
        return watching.done() and bool(watching.result())


async def approval_fields(call: Call, scopes: Sequence[str], follow_with: str) -> JsonObject:
    """Give the `state` and `MayWait` fields of unfinished work, or none if no approval waits."""
    with contextlib.suppress(DatabaseDown):
        call.waiting = await pending_approvals(call, scopes)
    if not call.waiting:
        return {}
    message = (
        f"{display.summary(call.waiting)}. Only the user can answer, and you must not do it for "
        f"them. Tell them what waits, and to {how_to_answer(call)}. {GOES_ON} {follow_with}."
    )
    return {"state": "waiting", "approvals": _listed(call.waiting), "message": message}


async def outcome_fields(call: Call, scope: str) -> JsonObject:
    """Give the `MayWait` fields for the writes of some work that got no answer."""
    asked = (await ask_about_outcomes(call, scope))[:MAX_APPROVALS_LISTED]
    notices = (display.outcome_notice(each.id, each.server, each.tool) for each in asked)
    return {"approvals": _listed(asked), "message": " ".join(notices)} if asked else {}


def _listed(approvals: Sequence[Approval]) -> list[WaitingCall]:
    return [
        WaitingCall(
            **each.model_dump(include={"id", "server", "tool", "kind"}),
            arguments=each.arguments if len(str(each.arguments)) <= LONGEST_ARGUMENTS else None,
        )
        for each in approvals[:MAX_APPROVALS_LISTED]
    ]


async def pending_approvals(
    call: Call, scopes: Sequence[str], *, unshown: bool = False
) -> list[Approval]:
    ids = await call.app.approvals.pending_ids(call.user, scopes, unshown=unshown)
    return await call.app.approvals.named(call.user, ids[:MAX_APPROVALS_READ])


def waiting_status(call: Call, waiting: Sequence[Approval]) -> str:
    """Say what waits and how to answer, for a host to show to the person."""
    return f"{display.summary(waiting)}. To answer, {how_to_answer(call)}."


def how_to_answer(call: Call) -> str:
    if call.remote:
        return f"open {call.site}/approvals"
    return display.how_to_answer(call.app.settings, call.user)
