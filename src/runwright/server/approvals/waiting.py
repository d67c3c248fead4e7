"""A tool whose work waits for a person answers early, so that the agent can tell them."""

import asyncio
import contextlib
import shlex
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from pydantic import BaseModel, Field

from runwright.errors import DatabaseDown
from runwright.server.toolset import Call

Watch = Callable[[], Coroutine[Any, Any, None]]

QUICK_SECONDS = 0.1
"""Work that ends sooner is not watched, and so costs no query."""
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


async def wait_for_work(work: asyncio.Future[Any], seconds: float, watch: Watch | None) -> None:
    """Returns when the work is done, the seconds are over, or `watch` returns."""
    first = min(seconds, QUICK_SECONDS) if watch else seconds
    await asyncio.wait([work], timeout=first)
    if watch and seconds > first and not work.done():
        watching = asyncio.create_task(watch())
        try:
            either = [work, watching]
            await asyncio.wait(either, timeout=seconds - first, return_when="FIRST_COMPLETED")
        finally:
            watching.cancel()
        if watching.done():
            watching.result()


async def follow(work: Coroutine[Any, Any, Any], seconds: float, watch: Watch) -> None:
    """Like `wait_for_work`, for work that only waits."""
    waiting = asyncio.create_task(work)
    try:
        await wait_for_work(waiting, seconds, watch)
    finally:
        waiting.cancel()
    if waiting.done():
        waiting.result()


async def until_asked(call: Call, scopes: Sequence[str], *, is_follow_up: bool = False) -> None:
    """Returns when the agent must be told of a call that waits. The host's dialog comes first.

    A follow-up waits on through the calls that the agent has been told of.
    """
    approvals, unshown = call.app.approvals, is_follow_up and call.resumed is None
    while True:
        try:
            await approvals.gathered(call.user, scopes, unshown=unshown)
            if call.dialog is None:
                return
            ids = await approvals.pending_ids(call.user, scopes, unshown=True)
            if new := await approvals.named(call.user, ids[:MOST_READ]):
                if not await call.dialog(new):
                    return
            elif await approvals.pending_ids(call.user, scopes):
                return
        except DatabaseDown:  # The work goes on, so its call must not be refused.
            await asyncio.sleep(1)


async def report(call: Call, scopes: Sequence[str], follow_with: str) -> dict[str, Any]:
    """The fields of `MayWait` and the state, for unfinished work. Empty if nothing waits."""
    ids: list[str] = []
    with contextlib.suppress(DatabaseDown):
        ids = await call.app.approvals.pending_ids(call.user, scopes)
        call.waiting = await call.app.approvals.named(call.user, ids[:MOST_READ])
    if not call.waiting:
        return {}
    from runwright.tools.approvals import display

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
    settings = call.app.settings
    given = [name for name in ("home", "user") if settings.source_of(name) != "default"]
    flags = "".join(f" --{name} {shlex.quote(str(getattr(settings, name)))}" for name in given)
    return f"run `runwright approvals review{flags}`, or open Approvals in `runwright web{flags}`"
