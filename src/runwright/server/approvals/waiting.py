"""A tool whose work waits for a person answers early, so that the agent can tell them."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from pydantic import BaseModel, Field

from runwright.concurrency import alongside
from runwright.errors import DatabaseDown, RunwrightError
from runwright.server.toolset import Call

Scopes = Sequence[str] | Callable[[], Awaitable[Sequence[str]]]
"""Those of the work. A function is called only if the work is not quick."""

QUICK_SECONDS = 0.1
"""Work that ends sooner is not watched, and so costs no query."""
SHORTEST_DIALOG = 8
"""Seconds. After the default `max_wait`, this still ends before a host's usual limit of 60."""
MOST_LISTED = 20
MOST_READ = 256
LONGEST_ARGUMENTS = 500


class WaitingCall(BaseModel, defer_build=True):
    id: str
    server: str
    tool: str
    arguments: dict[str, Any] | None = Field(None, exclude_if=lambda value: value is None)
    """Left out if they are long. The person is shown them whole."""


class MayWait(BaseModel, defer_build=True):
    """The base of a result whose `state` or `status` can be `waiting`."""

    approvals: list[WaitingCall] = Field([], exclude_if=lambda value: not value)
    message: str | None = Field(None, exclude_if=lambda value: value is None)


async def wait_for_work(
    call: Call,
    work: asyncio.Future[Any],
    seconds: float,
    scopes: Scopes,
    *,
    is_follow_up: bool = False,
) -> None:
    """Returns when the work is done, the seconds are over, or the agent must be told of a call
    that waits. A host with dialogs is asked first, even if that takes longer than `seconds`.

    A follow-up waits on through the calls that the agent has been told of.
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
            if work.done() or call.dialog is None:
                return
            ids = await approvals.pending_ids(call.user, scopes, unshown=True)
            if new := await approvals.named(call.user, ids[:MOST_READ]):
                left = max(latest - time.monotonic(), SHORTEST_DIALOG)
                async with asyncio.timeout(None if call.is_task else left):
                    if not await call.dialog(new):
                        return
                # The work gets time to end, so that the answer can hold its result.
                after = time.monotonic() + max(seconds, 1)
                deadline = after if call.is_task else max(deadline, min(after, latest))
            elif is_asked and await approvals.pending_ids(call.user, scopes):
                return
        except TimeoutError:  # The call must answer in time. A follow-up opens the dialog again.
            return
        except RunwrightError:  # The work goes on, so its call must not be refused.
            await asyncio.wait([work], timeout=min(1, deadline - time.monotonic()))
        if time.monotonic() >= deadline:
            return


async def _ends_first(
    watch: Coroutine[Any, Any, Any], work: asyncio.Future[Any], seconds: float
) -> bool:
    """Whether `watch` ends before the work does, and within the seconds."""
    async with alongside(watch) as watching:
        await asyncio.wait([work, watching], timeout=seconds, return_when="FIRST_COMPLETED")
        return watching.done() and bool(watching.result())


async def report(call: Call, scopes: Sequence[str], follow_with: str) -> dict[str, Any]:
    """The fields of `MayWait` and the state, for unfinished work. Empty if nothing waits."""
    ids: list[str] = []
    with contextlib.suppress(DatabaseDown):
        ids = await call.app.approvals.pending_ids(call.user, scopes)
        call.waiting = await call.app.approvals.named(call.user, ids[:MOST_READ])
    if not call.waiting:
        return {}
    from runwright.gate.approvals import display

    listed = [
        WaitingCall(
            **each.model_dump(include={"id", "server", "tool"}),
            arguments=each.arguments if len(str(each.arguments)) <= LONGEST_ARGUMENTS else None,
        )
        for each in call.waiting[:MOST_LISTED]
    ]
    message = (
        f"{display.summary(call.waiting)}. Only the user can answer, and you must not do it for "
        f"them. Tell them what waits, and to {how_to_answer(call)}. The work then goes on by "
        f"itself, so don't start it again: follow it with {follow_with}."
    )
    return {"state": "waiting", "approvals": listed, "message": message}


def how_to_answer(call: Call) -> str:
    if call.remote:
        return f"open {call.site}/approvals"
    from runwright.gate.approvals import display

    return display.how_to_answer(call.app.settings, call.user)
