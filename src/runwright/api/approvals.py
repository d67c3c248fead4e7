"""Calls that wait for a person, and the answers to them."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

import anyio.to_thread

from runwright.api.base import UserApi
from runwright.app import App
from runwright.errors import Conflict, DatabaseDown
from runwright.gate.approvals import display
from runwright.gate.approvals.records import Answered, Approval, Decision, Rule
from runwright.gate.approvals.service import QUIET_SECONDS, decision

__all__ = ["Approval", "ApprovalCallback", "ApprovalsApi", "Decision", "OnApproval"]

Verdict = Decision | bool | None
OnApproval = Callable[[Approval], Verdict | Awaitable[Verdict]]

logger = logging.getLogger(__name__)


class ApprovalsApi(UserApi):
    """Lists and answers approvals for a person. Never offer these methods to a model as tools."""

    async def get(self, approval_id: str) -> Approval:
        """One approval, in any state."""
        return await self._app.approvals.get(self._user, approval_id)

    async def wait(self, timeout: float | None = None) -> builtins.list[Approval]:
        """Wait for pending approvals and return them. After `timeout` seconds, return `[]`."""
        approvals = self._app.approvals
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await approvals.gathered(self._user)
        return await approvals.pending(self._user)

    async def approve(
        self,
        *ids: str,
        arguments: dict[str, Any] | None = None,
        always: bool = False,
        fixed: Sequence[str] = (),
        match: Mapping[str, str] | None = None,
        next_calls: int = 0,
        only_reads: bool = False,
        keep_rules: bool = False,
    ) -> Answered:
        """Let calls go out. Raises `Conflict` if none of them is waiting any more.

        `arguments` replace those of one call, or are the reply to a server's question. `always`
        allows the tool from now on, `fixed` does so while those arguments keep their values, and
        `match` while they fit its patterns. `next_calls` allows that many more calls of the tool in
        the same execution. `only_reads` says that the tool only reads, for a server that marks no
        reads. `keep_rules` gives a tool's new version the rules of the old one. To approve an
        `outcome` says that its write didn't arrive, and may be sent again.
        """
        standing = {
            "always": always,
            "fixed": fixed,
            "match": match or {},
            "only_reads": only_reads,
            "keep_rules": keep_rules,
        }
        given = decision(arguments=arguments, next_calls=next_calls, **standing)
        return await self._app.approvals.answer(self._user, ids, given, "api")

    async def deny(self, *ids: str, reason: str | None = None) -> Answered:
        """Refuse calls. The code is told the reason."""
        given = decision(approve=False, reason=reason)
        return await self._app.approvals.answer(self._user, ids, given, "api")

    async def skip(self, approval_id: str) -> Answered:
        """Say that a `repeat` was done already, or that an `outcome`'s write has arrived."""
        return await self._app.approvals.answer(
            self._user, [approval_id], decision(skip=True), "api"
        )

    async def history(self, limit: int = 100) -> builtins.list[Approval]:
        """Approvals in any state, newest first."""
        return await self._app.approvals.latest(self._user, limit)

    async def rules(self, *, earlier: bool = False) -> builtins.list[Rule]:
        """List the current rules, or else those of saved tools' `earlier` versions."""
        return await self._app.approvals.rules(self._user, earlier=earlier)

    async def revoke(self, *rule_ids: str) -> builtins.list[Rule]:
        """Delete rules, so that their calls wait again."""
        return await self._app.approvals.revoke(self._user, rule_ids)

    async def list(self) -> builtins.list[Approval]:
        """List the pending approvals, oldest first."""
        return await self._app.approvals.pending(self._user)


class ApprovalCallback:
    """Passes each approval that this process waits for to `on_approval`, and stores its answer."""

    def __init__(self, app: App, function: OnApproval | None) -> None:
        self._app = app
        self._function = function
        self._turns: dict[str, asyncio.Lock] = {}

    async def __call__(self, approval: Approval) -> None:
        # One approval at a time, since the callback may read a terminal or allow later calls.
        async with self._turns.setdefault(approval.user, asyncio.Lock()):
            if (await self._app.approvals.get(approval.user, approval.id)).state != "pending":
                return
            verdict = await self._ask(approval)
            if verdict is None:
                return
            if not isinstance(verdict, Decision | bool):  # Such as "no", which is truthy.
                raise TypeError("on_approval must return True, False, None or a Decision.")
            if approval.needs_own_answer and not _is_deliberate(verdict):
                _warn(self._app, approval.user, [approval])
                return
            given = Decision(approve=verdict) if isinstance(verdict, bool) else verdict
            with contextlib.suppress(Conflict):
                await self._app.approvals.answer(approval.user, [approval.id], given, "callback")

    async def _ask(self, approval: Approval) -> object:
        if self._function is None:
            _warn(self._app, approval.user, [approval])
            return None
        if inspect.iscoroutinefunction(self._function):
            return await self._function(approval)
        verdict = await anyio.to_thread.run_sync(self._function, approval)
        return await verdict if inspect.isawaitable(verdict) else verdict


@contextlib.contextmanager
def log_pending_approvals(app: App, user: str, scopes: Sequence[str]) -> Iterator[None]:
    """Log a warning for each approval of `scopes` that another process waits for.

    `on_approval` is not called for those.
    """

    async def watch() -> None:
        seen: set[str] = set()
        await asyncio.sleep(QUIET_SECONDS)  # Work that ends sooner costs no query.
        with contextlib.suppress(DatabaseDown):
            while True:
                ids = await app.approvals.gathered(user, scopes, ignored=seen)
                seen.update(ids)
                waiting = await app.approvals.named(user, ids)
                if elsewhere := [each for each in waiting if not app.tools.is_asking(each)]:
                    _warn(app, user, elsewhere)

    watching = asyncio.create_task(watch())
    try:
        yield
    finally:
        watching.cancel()


def _is_deliberate(verdict: Decision | bool) -> bool:
    """Whether the verdict says in so many words to send, deny or skip."""
    return isinstance(verdict, Decision) and bool(verdict.model_fields_set & {"approve", "skip"})


def _warn(app: App, user: str, waiting: Sequence[Approval]) -> None:
    """Log how to answer the approvals, so that the program doesn't seem to hang."""
    needs_decision = any(each.needs_own_answer for each in waiting)
    logger.warning(
        "%s. To answer, %s. A program can answer with Runwright(on_approval=...)%s.",
        display.summary(waiting),
        display.how_to_answer(app.settings, user),
        ", by returning a Decision that sets approve or skip" if needs_decision else "",
    )
