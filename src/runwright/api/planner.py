"""Tasks that a model carries out with the user's tools."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from runwright.api.approvals import log_pending_approvals
from runwright.api.base import UserApi

if TYPE_CHECKING:
    from collections.abc import AsyncIterator

    from runwright.models.accounts import Spend
    from runwright.planner.budget import Budget
    from runwright.planner.records import Step, TaskResult
    from runwright.runs.records import CreatedRun
    from runwright.saved.records import SaveResult


class PlannerApi(UserApi):
    async def do(
        self,
        task: str,
        *,
        budget: Budget | None = None,
        extra_context: Any = None,
        continue_run_id: str | None = None,
        can_ask: bool = False,
    ) -> TaskResult:
        """Carry out a task in this process. A failure is a result, with `error_code`.

        With `can_ask`, the model may end with a question (`needs_input`). To answer it, or to go
        on from any ended task, give that task's id as `continue_run_id`.
        """
        return await self._app.planner.solve(
            self._user,
            task,
            budget,
            extra_context,
            continue_run_id=continue_run_id,
            can_ask=can_ask,
        )

    async def submit(
        self,
        task: str,
        *,
        budget: Budget | None = None,
        extra_context: Any = None,
        continue_run_id: str | None = None,
        can_ask: bool = False,
    ) -> CreatedRun:
        """Queue a task, as `agent_run` does. It is resumed if its process dies."""
        return await self._app.planner.submit(
            self._user,
            task,
            budget,
            extra_context,
            continue_run_id=continue_run_id,
            can_ask=can_ask,
        )

    async def save(
        self,
        run_id: str,
        name: str,
        *,
        description: str | None = None,
        example: dict[str, Any] | None = None,
        uses: list[str] | None = None,
        max_usd: float | None = None,
    ) -> SaveResult:
        """Have the model turn a finished task into a saved tool, for at most `max_usd` ($0.50)."""
        options: dict[str, Any] = {"description": description, "example": example, "uses": uses}
        return await self._app.planner.save(self._user, run_id, name, **options, max_usd=max_usd)

    async def follow(self, run_id: str) -> AsyncIterator[Step]:
        """Each step as it finishes, until the task ends."""
        with log_pending_approvals(self._app, self._user, [f"run:{run_id}"]):
            async for step in self._app.planner.follow(self._user, run_id):
                yield step

    async def result(self, run_id: str) -> TaskResult:
        """What a task has done so far."""
        return await self._app.planner.result(self._user, run_id)

    async def spent(self, *, all_users: bool = False) -> Spend:
        """Tokens and dollars of the stored tasks, from the ledger."""
        return await self._app.planner.spent(None if all_users else self._user)
