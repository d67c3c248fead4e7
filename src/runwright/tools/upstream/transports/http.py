"""The SDK's Streamable HTTP and SSE transports, with size limits and clearer errors."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp_types import JSONRPCError
from pydantic import ValidationError

from runwright.http_retries import retry_after
from runwright.tls import verifying_context
from runwright.tools.upstream.config.entry import Address
from runwright.tools.upstream.replies import TOO_LARGE

DENIED = (401, 403)
TURNED_AWAY = (*DENIED, 429)
GATEWAY_ERRORS = (502, 503, 504)
ERROR_BODY_SECONDS = 2
TOOL_CALL = b'"method":"tools/call"'
LOST_SESSION = re.compile(rb"session|not initialized", re.IGNORECASE)

# These log URLs, which may hold a key. Their failures also reach the caller as errors.
for _name in ("httpx2", "mcp.client.sse", "mcp.client.streamable_http"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


@dataclass
class Delivery:
    """Records whether the server has accepted a call.

    After that, no failure proves that the tool didn't run. Even a refused connection may come from
    an attempt to resume the answer's stream.
    """

    accepted: bool = False


current_delivery = ContextVar[Delivery | None]("current_delivery", default=None)


class StatusError(httpx2.RequestError):
    """An HTTP error status. The SDK passes a `RequestError` on, but drops the status of others."""

    def __init__(self, response: httpx2.Response, said: str) -> None:
        wait = f" (Retry-After: {x:.0f})" if (x := retry_after(response.headers)) else ""
        super().__init__(f"it answered HTTP {response.status_code} {response.reason_phrase}{wait}")
        self.status = response.status_code
        self.said = said
        """The server's own words. They may hold a secret of its entry."""


class TooLargeError(httpx2.RequestError):
    pass


class _BoundedBody(httpx2.AsyncByteStream):
    """Limits the size of a body. The SDK limits only the events of a stream."""

    def __init__(self, body: httpx2.AsyncByteStream, limit: int) -> None:
        self._body = body
        self._room = limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for piece in self._body:
            self._room -= len(piece)
            if self._room < 0:
                raise TooLargeError(TOO_LARGE)
            yield piece

    async def aclose(self) -> None:
        await self._body.aclose()


class HttpTransport:
    def __init__(
        self, address: Address, message_limit: int, auth: httpx2.Auth | None, *, sse: bool
    ) -> None:
        self._address = address
        self._message_limit = message_limit
        self._auth = auth
        self._sse = sse

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        url, limit = str(self._address.url), self._message_limit
        if self._sse:
            async with sse_client(
                url, httpx_client_factory=self._client, max_sse_event_size=limit
            ) as streams:
                yield streams
            return
        async with (
            self._client() as client,
            streamable_http_client(
                url, http_client=client, max_sse_event_size=limit, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    def exit_report(self) -> str:
        return ""

    def _client(self, *_args: object, **_defaults: object) -> httpx2.AsyncClient:
        headers = httpx2.Headers(self._address.headers)
        headers.setdefault("Accept-Encoding", "identity")  # The limit counts bytes as they arrive.
        return httpx2.AsyncClient(
            headers=headers,
            auth=self._auth,
            timeout=None,  # Connecting and each call have their own, and a stream may be silent.
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [self._inspect]},
            verify=verifying_context(),
        )

    async def _inspect(self, response: httpx2.Response) -> None:
        status, kind = response.status_code, response.headers.get("content-type", "").lower()
        is_stream = response.is_success and kind.startswith("text/event-stream")
        if not is_stream and isinstance(response.stream, httpx2.AsyncByteStream):
            response.stream = _BoundedBody(response.stream, self._message_limit)
        is_call = TOOL_CALL in await response.request.aread()
        if is_call and response.is_success and (delivery := current_delivery.get()):
            delivery.accepted = True
        if response.request.method == "DELETE" or (status in DENIED and self._auth):
            return
        if status in TURNED_AWAY or status in GATEWAY_ERRORS:
            raise StatusError(response, await _said(response))
        # The SDK would pass a crash or a proxy's error page off as the tool's own answer.
        if is_call and status > 404 and not await _holds_rpc_error(response):
            raise StatusError(response, await _said(response))
        # The specification has 404 for a session that is gone. Many servers answer 400.
        in_session = MCP_SESSION_ID in response.request.headers
        if status == 400 and in_session and LOST_SESSION.search(await response.aread()):
            response.status_code = 404
        elif is_call and status == 400 and not await _holds_rpc_error(response):
            raise StatusError(response, await _said(response))


async def _said(response: httpx2.Response) -> str:
    """Returns an error's body with the request's token hidden, or nothing for an HTML page."""
    if "html" not in response.headers.get("content-type", "").lower():
        with contextlib.suppress(httpx2.RequestError, TimeoutError):
            async with asyncio.timeout(ERROR_BODY_SECONDS):
                text = (await response.aread()).decode(errors="replace")
            token = response.request.headers.get("authorization", "").rpartition(" ")[2]
            return (text.replace(token, "***") if token else text).strip()
    return ""


async def _holds_rpc_error(response: httpx2.Response) -> bool:
    try:
        JSONRPCError.model_validate_json(await response.aread())
    except ValidationError:
        return False
    return response.headers.get("content-type", "").lower().startswith("application/json")
