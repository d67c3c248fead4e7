"""Serves `/metrics` for Prometheus. It needs no token, so no label names a user or their data."""

import contextlib

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import choose_encoder
from sqlalchemy import Connection, func, select
from starlette.requests import Request
from starlette.responses import Response

from runwright.alerts.records import TITLES
from runwright.app import App
from runwright.errors import Unavailable
from runwright.operations.states import UNFINISHED
from runwright.store.tables.runs import runs

SECONDS = (0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600)


class Metrics:
    def __init__(self, app: App) -> None:
        self._app = app
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "runwright_http_requests", "Requests to /mcp.", ["status"], registry=registry
        )
        self._calls = Counter(
            "runwright_tool_calls", "Tool calls that ended.", ["tool", "outcome"], registry=registry
        )
        self._seconds = Histogram(
            "runwright_tool_seconds",
            "Their duration.",
            ["tool"],
            registry=registry,
            buckets=SECONDS,
        )
        self._runs = Gauge(
            "runwright_runs", "Open runs, of all servers.", ["status"], registry=registry
        )
        self._incidents = Gauge(
            "runwright_incidents", "Open incidents, of all users.", ["kind"], registry=registry
        )
        kernels = Gauge("runwright_live_kernels", "Live kernels here.", registry=registry)
        kernels.set_function(lambda: app.sandbox.live_kernels)
        working = Gauge("runwright_working_tasks", "MCP tasks working here.", registry=registry)
        working.set_function(app.operations.count)

    def count_request(self, status: int) -> None:
        self._requests.labels(status).inc()

    def count_call(self, tool: str, outcome: str, seconds: float) -> None:
        self._calls.labels(tool, outcome).inc()
        self._seconds.labels(tool).observe(seconds)

    async def scrape(self, request: Request) -> Response:
        self._runs.clear()
        # The other metrics matter most when the database is down.
        with contextlib.suppress(Unavailable):
            for status in UNFINISHED:
                query = select(func.count()).where(runs.c.status == status)
                count = await self._app.db.read(Connection.scalar, query)
                self._runs.labels(status).set(count or 0)
        counts = await self._app.incidents.counts()
        for kind in TITLES:
            self._incidents.labels(kind).set(counts[kind])
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._registry), headers={"Content-Type": content_type})
