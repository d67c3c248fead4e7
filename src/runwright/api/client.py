"""The async client."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Self

from runwright.api.area import Area
from runwright.app import App
from runwright.settings import load_settings
from runwright.settings.core import normalize_user

if TYPE_CHECKING:
    from runwright.api.evals import EvalsApi
    from runwright.api.notebooks import NotebooksApi
    from runwright.api.planner import PlannerApi
    from runwright.api.runs import RunsApi
    from runwright.api.tools import ToolsApi


class AsyncRunwright(Area):
    """runwright in this process. Keywords are settings, and win over the environment.

    Use it from one event loop, and close it: `async with AsyncRunwright() as client`.
    """

    def __init__(self, **settings: Any) -> None:
        app = App(load_settings(**settings))
        super().__init__(app, app.settings.user)

    @property
    def user(self) -> str:
        return self._user

    def as_user(self, user: str) -> Self:
        """A client for another user that shares this one's services. Close only one of them."""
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

    async def aclose(self) -> None:
        await self._app.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.aclose()
