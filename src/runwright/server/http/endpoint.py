"""Serves `/mcp`. A bearer token names the user, and no state is kept between requests.

So any server behind a load balancer can answer, and a restart breaks no client's session.
"""

import logging
import re
import secrets
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio
import mcp_types as types
from mcp import MCPError
from mcp.server import CallNext, HandlerResult
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from runwright.app import App
from runwright.errors import Unavailable
from runwright.server.handlers.context import Context, is_modern
from runwright.server.handlers.saved import SavedToolHandlers
from runwright.server.http.guard import http_refusal
from runwright.server.http.metrics import Metrics
from runwright.server.instructions import instructions
from runwright.server.protocol import build_server
from runwright.server.toolset import Call, Toolset
from runwright.web.access import Access

USER = "runwright.user"
CAN_APPROVE = "runwright.can_approve"
SITE = "runwright.site"
SESSION_HEADER = "mcp-session-id"
CLIENT_NAME = re.compile(rb'"clientInfo"\s*:\s*\{[^{}]*?"name"\s*:\s*"([\w-]{1,40})')
REQUEST_CANCELLED = -32800

logger = logging.getLogger(__name__)


class Endpoint:
    def __init__(
        self, app: App, toolsets: Sequence[Toolset], metrics: Metrics, access: Access
    ) -> None:
        self._access = access
        self._public_url = app.settings.public_url
        self._metrics = metrics
        self._in_flight: dict[tuple[str, str, Any], anyio.CancelScope] = {}

        def identify(context: Context) -> Call:
            scope = _scope(context)
            return Call(
                app, scope[USER], remote=True, site=scope[SITE], can_approve=scope[CAN_APPROVE]
            )

        guidance = instructions(app, toolsets, None)
        saved = SavedToolHandlers(identify) if app.settings.list_saved_tools else None
        server = build_server(toolsets, guidance, identify, saved, metrics.count_call)
        server.middleware.append(self._relay_legacy_cancellation)
        self._transport = StreamableHTTPSessionManager(
            server, stateless=True, max_request_body_size=app.settings.body_limit
        )

    def running(self) -> AbstractAsyncContextManager[None]:
        return self._transport.run()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        is_legacy = headers.get("mcp-protocol-version") not in MODERN_PROTOCOL_VERSIONS
        client = ""

        async def receive_and_note_client() -> Message:
            nonlocal client
            message = await receive()
            if SESSION_HEADER not in headers and (
                found := CLIENT_NAME.search(message.get("body", b"")[:4096])
            ):
                client = f"{found[1].decode()}."
            return message

        async def send_with_session_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.count_request(message["status"])
                if is_legacy and message["status"] == 200 and SESSION_HEADER not in headers:
                    MutableHeaders(scope=message)[SESSION_HEADER] = client + secrets.token_hex(16)
            await send(message)

        respond = await self._admit(scope, headers) or self._transport.handle_request
        await respond(scope, receive_and_note_client, send_with_session_id)

    async def _admit(self, scope: Scope, headers: Headers) -> Response | None:
        """Check the token and the rate. Gives a refusal, or else puts the user in `scope`."""
        try:
            session = await self._access.by_bearer(headers.get("authorization", ""))
        except HTTPException as refusal:
            return http_refusal(refusal.status_code, refusal.detail, refusal.headers)
        except Unavailable as error:
            logger.warning("%s", error)
            return http_refusal(
                503, "The server's database is down. Try again.", {"Retry-After": "1"}
            )
        if too_fast := await self._access.rate.count(session.user):
            return http_refusal(429, *too_fast)
        scope[USER], scope[CAN_APPROVE] = session.user, session.can_approve
        is_https = "https" in (scope["scheme"], headers.get("x-forwarded-proto"))
        reached_at = f"{'https' if is_https else 'http'}://{headers.get('host')}"
        scope[SITE] = self._public_url or reached_at
        return None

    async def _relay_legacy_cancellation(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Cancel the request that a legacy client names in a second request.

        The stateless SDK can't relate the two. Our session id tells one user's clients apart.
        """
        if is_modern(ctx):
            return await call_next(ctx)
        scope = _scope(ctx)
        client = (scope[USER], Headers(scope=scope).get(SESSION_HEADER, ""))
        if ctx.method == "notifications/cancelled":
            cancelled = types.CancelledNotificationParams.model_validate(ctx.params or {})
            if waiting := self._in_flight.get((*client, cancelled.request_id)):
                waiting.cancel()
        if ctx.request_id is None:
            return await call_next(ctx)
        key = (*client, ctx.request_id)
        try:
            with anyio.CancelScope() as self._in_flight[key]:
                return await call_next(ctx)
        finally:
            self._in_flight.pop(key, None)
        raise MCPError(REQUEST_CANCELLED, "The request was cancelled.")


def _scope(context: Context) -> Scope:
    assert context.request is not None
    return context.request.scope  # type: ignore[no-any-return]
