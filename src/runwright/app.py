"""Builds the services from settings. Every interface goes through one `App`.

A service is imported and built on first use, so that a command pays only for what it needs.
"""

from __future__ import annotations

import time
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from runwright.json_values import JsonObject
from runwright.settings import Settings

if TYPE_CHECKING:
    from collections.abc import Callable

    from sqlalchemy import Connection

    from runwright.alerts.incidents import Incidents
    from runwright.alerts.service import Alerts
    from runwright.evals.service import Evals
    from runwright.gate.approvals.records import Approval
    from runwright.gate.approvals.requests import ApprovalCallback
    from runwright.gate.approvals.service import Approvals
    from runwright.models.service import Models
    from runwright.network.service import Network
    from runwright.notebooks.service import Notebooks
    from runwright.operations.service import Operations
    from runwright.planner.service import Planner
    from runwright.rights import Rights
    from runwright.runs.context import RunKind
    from runwright.runs.pruning import Pruner
    from runwright.runs.service import Runs
    from runwright.sandbox.broker import Broker
    from runwright.sandbox.service import Sandbox
    from runwright.saved.job_files.service import JobFiles
    from runwright.saved.reports.inspection import JobInspector
    from runwright.saved.runner import ToolRunner
    from runwright.saved.schedules.service import Schedules
    from runwright.saved.schedules.triggers import Triggers
    from runwright.saved.service import SavedTools
    from runwright.saved.source import SavedSource
    from runwright.saved.tool_run import ToolRuns
    from runwright.saved.versions.drafts import Drafts
    from runwright.store.database import Database
    from runwright.store.presence import Presence
    from runwright.tools.service import Tools

CLOSING_ORDER = (
    "pruner",
    "operations",
    "runs",
    "notebooks",
    "sandbox",
    "network",
    "tools",
    "alerts",
    "models",
    "presence",
)
LAST_STEP_SECONDS = 1
"""How long a run gets to store what its last write has done, when the process ends."""


class App:
    """The services of one process. Use it from one event loop."""

    def __init__(self, settings: Settings, on_approval: ApprovalCallback | None = None) -> None:
        self.settings = settings
        self._on_approval = on_approval
        self._started = time.time()

    @cached_property
    def rights(self) -> Rights:
        from runwright.rights import Rights

        return Rights.of(self.settings)

    @cached_property
    def db(self) -> Database:
        from runwright.store.database import Database

        db = Database(self.settings)
        db.on_write = lambda: self.pruner.start()
        return db

    @cached_property
    def pruner(self) -> Pruner:
        from runwright.runs.pruning import Pruner

        return Pruner(self.settings, self.db)

    @cached_property
    def presence(self) -> Presence:
        from runwright.store.presence import Presence

        return Presence(self.settings, self.db)

    @cached_property
    def operations(self) -> Operations:
        from runwright.operations.service import Operations

        return Operations(self.settings, self.db, self.presence)

    @cached_property
    def sandbox(self) -> Sandbox:
        from runwright.sandbox.service import Sandbox

        return Sandbox(self.settings, self.rights, lambda: self.network.proxy)

    @cached_property
    def network(self) -> Network:
        from runwright.network.service import Network

        return Network(
            self.settings,
            self.rights,
            home=self.settings.home,
            own_address=(self.settings.host, self.settings.port),
            max_body_seconds=self.settings.max_cell_timeout,
            fetch_limit=self.settings.message_limit,
        )

    @cached_property
    def tools(self) -> Tools:
        from runwright.sandbox.access import read_config
        from runwright.tools.service import Tools

        services = (self.db, self.presence, self._start_alerts, self._saved_source)
        read = partial(read_config, self.settings, self._started)
        return Tools(self.settings, self.rights, *services, read, self._on_approval)

    @cached_property
    def approvals(self) -> Approvals:
        from runwright.gate.approvals.service import Approvals

        def save_proposal(connection: Connection, approval: Approval) -> None:
            from runwright.saved.versions import changes

            changes.save_proposal(connection, self.settings, approval)

        return Approvals(self.db, self.presence, lambda: self.runs.resume_answered(), save_proposal)

    @cached_property
    def incidents(self) -> Incidents:
        from runwright.alerts.incidents import Incidents

        return Incidents(self.settings, lambda: self.db, lambda: self.presence)

    @cached_property
    def alerts(self) -> Alerts:
        from runwright.alerts.service import Alerts
        from runwright.gate.redaction import Redactor

        services = (self.db, self.presence, self.incidents, lambda: self.approvals)
        redact = Redactor(self.settings.pass_env)
        return Alerts(self.settings, self.settings.base_url, *services, redact)

    @cached_property
    def models(self) -> Models:
        from runwright.models.service import Models

        return Models(
            self.settings, self.db, self.settings.home, self.settings.node_timeout_seconds
        )

    @cached_property
    def notebooks(self) -> Notebooks:
        from runwright.notebooks.service import Notebooks

        services = (self.db, self.presence, self.operations, self.sandbox)
        return Notebooks(self.settings, self.rights, *services, self.broker)

    @cached_property
    def runs(self) -> Runs:
        from runwright.runs.service import Runs

        kinds: dict[str, Callable[[], RunKind]] = {
            "agent": lambda: self.planner,
            "eval": lambda: self.evals,
            "tool": lambda: self._tool_runs,
        }

        services = (self.db, self.presence, self.pruner, self.models, self.sandbox, self.broker)
        return Runs(
            self.settings, self.rights, *services, kinds, lambda: self.schedules, self._start_alerts
        )

    @cached_property
    def saved(self) -> SavedTools:
        from runwright.saved.service import SavedTools

        services = (self.settings, self.db, self.tools, self.runs, self._runner, self._drafts)
        return SavedTools(
            *services, self.schedules, lambda user: self.incidents.open(user), self.broker
        )

    @cached_property
    def inspector(self) -> JobInspector:
        from runwright.saved.reports.inspection import JobInspector

        return JobInspector(self.db, self.schedules, self.runs.router)

    @cached_property
    def job_files(self) -> JobFiles:
        from runwright.saved.job_files.service import JobFiles

        return JobFiles(self.settings, self.db, self.runs, self._drafts, self.schedules)

    @cached_property
    def schedules(self) -> Schedules:
        from runwright.saved.schedules.service import Schedules

        services = (self.db, self.tools, self.runs, self.broker)
        return Schedules(self.settings, self.settings.base_url, *services)

    @cached_property
    def triggers(self) -> Triggers:
        from runwright.saved.schedules.triggers import Triggers

        return Triggers(self.db, self.schedules)

    @cached_property
    def planner(self) -> Planner:
        from runwright.planner.service import Planner

        services = (self.settings, self.db, self.models, self.tools, self.sandbox, self.notebooks)
        return Planner(*services, self.runs, self.saved)

    @cached_property
    def evals(self) -> Evals:
        from runwright.evals.service import Evals

        return Evals(self.settings, self.db, self.presence, self.sandbox, self.runs)

    def broker(self, user: str) -> Broker:
        """What a user's guest code may ask for."""
        from runwright.sandbox.broker import Broker

        async def spawn(task: str, options: JsonObject) -> str:
            return await self.runs.spawn(user, task, options)

        async def fetch(broker: Broker, order: JsonObject) -> JsonObject:
            return await self.network.fetch(broker, order)

        async def notify(broker: Broker, text: str) -> None:
            await self.alerts.notify(broker, text)

        tools = self.tools.for_user(user)
        return Broker(user, tools=tools, gate=tools.gate, spawn=spawn, fetch=fetch, notify=notify)

    @cached_property
    def _runner(self) -> ToolRunner:
        from runwright.saved.runner import ToolRunner

        services = (self.settings, self.rights, self.db, self.sandbox, lambda: self.notebooks)
        return ToolRunner(*services, self.tools, self.presence, self.broker)

    @cached_property
    def _drafts(self) -> Drafts:
        from runwright.saved.dry.run import DryServices
        from runwright.saved.dry.service import ToolTests
        from runwright.saved.versions.drafts import Drafts

        services = (self.settings, self.db, self.tools)
        dry = DryServices(*services, self.runs, self._runner, self.broker)
        return Drafts(*services, self._runner, ToolTests(dry, self.sandbox))

    @cached_property
    def _tool_runs(self) -> ToolRuns:
        from runwright.saved.tool_run import ToolRuns

        return ToolRuns(self.settings, self.db, self.tools, self._runner)

    def _start_alerts(self, is_serving: bool = False) -> None:
        if is_serving or self.settings.has_channels:
            self.alerts.start(is_serving=is_serving)

    def _saved_source(self, user: str) -> SavedSource:
        from runwright.saved.source import SavedSource

        return SavedSource(self.db, user, lambda: self._runner)

    async def finish_writes(self) -> None:
        """Starts no new write, and waits at most `drain_timeout` for those in flight."""
        await self.tools.sends.finish(timeout := self.settings.drain_timeout)
        if "runs" in vars(self):
            await self.runs.drain(min(LAST_STEP_SECONDS, timeout))

    async def aclose(self) -> None:
        if "db" in vars(self):
            self.db.on_write = None
        for name in CLOSING_ORDER:
            if service := vars(self).get(name):
                await service.aclose()
        if "db" in vars(self):
            self.db.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.aclose()
