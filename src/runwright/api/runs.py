"""Multi-model runs in the Python API."""

import asyncio
import contextlib
import re
from typing import Any

from runwright.api.base import UserApi
from runwright.models.accounts import DailySpend
from runwright.models.catalogue import ModelInfo
from runwright.models.picker import rank
from runwright.operations.states import ACTIVE
from runwright.runs.records import (
    Artifact,
    CreatedRun,
    Event,
    Health,
    ListedRun,
    RunDetail,
    RunProgress,
    RunResult,
    RunState,
    RunStatus,
)
from runwright.runs.request import parse_request

RUN_ID = re.compile(r"\b[0-9a-f]{32}\b")
LOOK_AHEAD_SECONDS = 0.5


class RunsApi(UserApi):
    """Runs of every kind. `options` are those of `smartspawn_run_create`."""

    async def ask(self, task: str, mode: str = "single", **options: Any) -> RunResult:
        """Run a task in this process, to its end. Being interrupted cancels the run."""
        request = parse_request(task, {"mode": mode, **options})
        created = await self._app.runs.create(self._user, request, here=True)
        return await self._app.runs.wait_or_cancel(self._user, created.run_id)

    async def create(self, task: str, mode: str = "single", **options: Any) -> CreatedRun:
        """Queue a run and return at once. If this process ends first, another finishes it."""
        request = parse_request(task, {"mode": mode, **options})
        return await self._app.runs.create(self._user, request)

    async def wait(self, run_id: str, timeout: float | None = None) -> RunResult:
        """The result once the run has ended or needs a person, or else after `timeout` seconds."""
        runs, ids = self._app.runs, (self._user, run_id)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while await runs.wait(*ids, while_in=ACTIVE) == "waiting":
                    # A run that waits for its turn names the one ahead, which may need a person.
                    ahead = RUN_ID.findall((await runs.status(*ids)).waiting_for or "")
                    scopes = [f"run:{each}" for each in (run_id, *ahead)]
                    if await self._app.approvals.pending_ids(self._user, scopes):
                        break
                    await runs.wait(*ids, LOOK_AHEAD_SECONDS, while_in=["waiting"])
        return await self.result(run_id)

    async def result(self, run_id: str, include_raw: bool = False) -> RunResult:
        """The answer, summary, artifacts and cost so far."""
        return await self._app.runs.result(self._user, run_id, include_raw=include_raw)

    async def status(self, run_id: str) -> RunProgress:
        """Status, progress and the last event."""
        return await self._app.runs.status(self._user, run_id)

    async def show(self, run_id: str) -> RunDetail:
        """The whole graph, with each node's state, model, times and cost, and what was sent."""
        return await self._app.runs.detail(self._user, run_id)

    async def events(self, run_id: str, after: int = 0) -> list[Event]:
        """Events whose id is above `after`, oldest first."""
        return await self._app.runs.events(self._user, run_id, after)

    async def artifact(self, run_id: str, node_id: str = "merged") -> Artifact:
        """A node's artifact. `merged` is the answer and `plan` the graph."""
        return await self._app.runs.artifact(self._user, run_id, node_id)

    async def cancel(self, run_id: str) -> RunState:
        """Stop a run. A finished one stays as it is."""
        return await self._app.runs.cancel(self._user, run_id)

    async def prune(self, older_than_days: float = 30) -> int:
        """Delete finished runs, and give their number."""
        return await self._app.runs.prune(self._user, older_than_days)

    async def models(self, refresh: bool = False) -> list[ModelInfo]:
        """The provider's models, the best rated first."""
        return rank(await self._app.models.catalogue.all(refresh=refresh))

    async def spending(self, days: int | None = 30) -> list[DailySpend]:
        """What was spent, by UTC day and model."""
        return await self._app.models.spending(self._user, days)

    async def health(self) -> Health:
        """Whether runs can work here, and what is missing."""
        return await self._app.runs.health()

    async def list(
        self, status: RunStatus | None = None, limit: int = 20, fold: bool = False
    ) -> list[ListedRun]:
        """Runs, newest first. With `fold`, empty firings in a row are listed as one."""
        return await self._app.runs.recent(self._user, status=status, limit=limit, fold=fold)
