"""The async client."""

from __future__ import annotations

import asyncio
import copy
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from runwright import tracing
from runwright.api.base import UserApi
from runwright.app import App
from runwright.errors import InvalidInput
from runwright.settings import load_settings
from runwright.settings.core import normalize_user

if TYPE_CHECKING:
    from runwright.alerts.records import ChannelTest, HomeStatus, Incident
    from runwright.api.approvals import ApprovalCallback, ApprovalsApi, OnApproval
    from runwright.api.evals import EvalsApi
    from runwright.api.notebooks import NotebooksApi
    from runwright.api.planner import PlannerApi
    from runwright.api.runs import RunsApi
    from runwright.api.saved import SavedApi
    from runwright.api.schedules import SchedulesApi
    from runwright.api.secrets import SecretsApi
    from runwright.api.tools import ToolsApi
    from runwright.gate.approvals.records import Approval
    from runwright.home.backup import Backup
    from runwright.home.restore import Restored


class AsyncRunwright(UserApi):
    """runwright in this process. Keywords are settings, and win over the environment.

    Use it from one event loop, and close it: `async with AsyncRunwright() as client`.

    `on_approval` is given each call that waits in this process. It returns True, False, a
    `Decision`, or None to leave the call waiting. Unless it is async, it runs in a thread.
    """

    def __init__(self, *, on_approval: OnApproval | None = None, **settings: Any) -> None:
        if on_approval is not None and not callable(on_approval):
            raise InvalidInput("on_approval must be a function that takes an approval.")

        @functools.cache
        def callback() -> ApprovalCallback:
            from runwright.api.approvals import ApprovalCallback

            return ApprovalCallback(app, on_approval)

        async def ask(approval: Approval) -> None:
            await callback()(approval)

        tracing.set_up(owns_process=False)
        app = App(load_settings(**settings), ask)
        super().__init__(app, app.settings.user)

    @property
    def user(self) -> str:
        return self._user

    def as_user(self, user: str) -> Self:
        """Return a client for another user, sharing these services. Close only one of the two."""
        other = copy.copy(self)
        other._user = normalize_user(user)
        return other

    @property
    def notebooks(self) -> NotebooksApi:
        from runwright.api.notebooks import NotebooksApi

        return NotebooksApi(self._app, self._user)

    @property
    def tools(self) -> ToolsApi:
        from runwright.api.tools import ToolsApi

        return ToolsApi(self._app, self._user)

    @property
    def approvals(self) -> ApprovalsApi:
        from runwright.api.approvals import ApprovalsApi

        return ApprovalsApi(self._app, self._user)

    @property
    def runs(self) -> RunsApi:
        from runwright.api.runs import RunsApi

        return RunsApi(self._app, self._user)

    @property
    def planner(self) -> PlannerApi:
        from runwright.api.planner import PlannerApi

        return PlannerApi(self._app, self._user)

    @property
    def evals(self) -> EvalsApi:
        from runwright.api.evals import EvalsApi

        return EvalsApi(self._app, self._user)

    @property
    def saved(self) -> SavedApi:
        from runwright.api.saved import SavedApi

        return SavedApi(self._app, self._user)

    @property
    def schedules(self) -> SchedulesApi:
        from runwright.api.schedules import SchedulesApi

        return SchedulesApi(self._app, self._user)

    @property
    def secrets(self) -> SecretsApi:
        from runwright.api.secrets import SecretsApi

        return SecretsApi(self._app, self._user)

    async def backup(self, file: str | Path, *, secrets: bool = False) -> Backup:
        """Write the whole home, with every user's things, to one file."""
        from runwright.home.backup import back_up, require_home

        require_home(settings := self._app.settings)
        return await asyncio.to_thread(back_up, settings, self._app.db, Path(file), secrets=secrets)

    async def restore(self, file: str | Path, *, replace: bool = False) -> Restored:
        """Make the home from a backup. Call it first, and then make a new client to use the home.

        With `replace`, what the home has is moved to its folder `replaced`.
        """
        from runwright.home.restore import restore

        return await asyncio.to_thread(restore, self._app.settings, Path(file), replace=replace)

    async def status(self) -> HomeStatus:
        """Say whether everything is all right: the open incidents, and each job's health."""
        return await self._app.incidents.status(self._user)

    async def incidents(self) -> list[Incident]:
        """List what needs a person now."""
        return await self._app.incidents.open(self._user)

    async def notify_test(self) -> list[ChannelTest]:
        """Send a test message to each address in the settings, and say whether it was taken."""
        return await self._app.alerts.test()

    async def aclose(self) -> None:
        await self._app.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.aclose()
