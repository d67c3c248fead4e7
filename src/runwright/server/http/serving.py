"""Puts the shared server together, runs it, and drains it."""

import asyncio
import contextlib
import errno
import logging
import sys
from collections.abc import Sequence
from functools import partial

from sqlalchemy import select
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Mount, Route

from runwright.app import App
from runwright.concurrency import alongside
from runwright.errors import InvalidInput, Unavailable
from runwright.server.http.endpoint import Endpoint
from runwright.server.http.listener import listening
from runwright.server.http.metrics import Metrics
from runwright.server.protocol import serve_runs
from runwright.server.toolset import Toolset
from runwright.settings import Settings
from runwright.store.files import try_writing
from runwright.store.tokens import HOW_TO_CREATE, Tokens
from runwright.web.application import web_page
from runwright.web.site import Site

KERNELS_PER_USER = 8
# A call takes the GIL dozens of times. At Python's 5 ms, one busy thread would stall each user.
SWITCH_INTERVAL_SECONDS = 0.0002

logger = logging.getLogger(__name__)


def for_many_users(settings: Settings) -> Settings:
    """Refuse settings that are unsafe on a shared server, and limit each user's kernels."""
    if settings.sandbox == "none":
        raise InvalidInput(
            "`serve --http` runs other people's code, so it refuses RUNWRIGHT_SANDBOX=none. "
            "Unset that; `runwright doctor` shows which jails work here."
        )
    if not settings.oidc_issuer and (settings.oidc_allow or settings.oidc_client_id):
        raise InvalidInput("--oidc-allow and --oidc-client-id need --oidc-issuer. Set that too.")
    if "max_kernels_per_user" in settings.model_fields_set:
        return settings
    return settings.model_copy(update={"max_kernels_per_user": KERNELS_PER_USER})


async def serve_http(app: App, toolsets: Sequence[Toolset]) -> None:
    """Serve until this task is cancelled, then drain. A second cancellation cuts that short."""
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    loop = asyncio.get_running_loop()
    has_tokens = bool(await Tokens(app.db).all())
    site = Site(app, is_local=False)
    provider = site.access.provider
    async with alongside(serve_runs(app, "service")):
        metrics = Metrics(app)
        endpoint = Endpoint(app, toolsets, metrics, site.access)
        routes: list[BaseRoute] = [
            Route("/mcp", endpoint),
            Route("/mcp/", endpoint),
            Route("/healthz", partial(_health, app)),
            Route("/metrics", metrics.scrape),
            *(provider.metadata_routes() if provider else ()),
            Mount("/", web_page(site)),
        ]
        async with contextlib.AsyncExitStack() as stack:
            if provider:
                stack.push_async_callback(provider.issuer.aclose)
                await stack.enter_async_context(alongside(provider.issuer.keep_fresh()))
                await site.access.known_users.mark_unlisted(provider.allows)
                for warning in provider.warnings():
                    logger.warning("%s", warning)
            await stack.enter_async_context(endpoint.running())
            url = await stack.enter_async_context(listening(Starlette(routes=routes), app.settings))
            await app.presence.announce_webhooks()
            logger.info("Serving MCP at %s/mcp", url, extra={"url": url})
            if not has_tokens and not provider:
                logger.warning("There is no token yet, so no client can connect. %s", HOW_TO_CREATE)
            with contextlib.suppress(asyncio.CancelledError):
                await loop.create_future()
            timeout = app.settings.drain_timeout
            app.tools.sends.hold_runs()
            # No other process can go on with a call, so it may still write for half of the time.
            loop.call_later(timeout / 2, app.tools.sends.close)
            logger.info("Draining, for at most %g s", timeout)
            runs_drained = asyncio.create_task(app.runs.drain(timeout))
            deadline = loop.time() + timeout
        # The last requests have ended by now, so no further task can start.
        await asyncio.gather(app.operations.drain(max(0, deadline - loop.time())), runs_drained)


async def _health(app: App, _request: Request) -> Response:
    try:
        await app.db.read(lambda connection: connection.scalar(select(1)))
    except Unavailable as error:
        logger.warning("%s", error)
        return JSONResponse({"status": "database unavailable"}, 503)
    try:
        await asyncio.to_thread(try_writing, app.settings.home)
    except OSError as error:
        logger.warning("The home can't be written: %s", error.strerror)
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return JSONResponse({"status": "disk full" if is_full else "home not writable"}, 503)
    return JSONResponse({"status": "ok"})
