"""Sends one call, and tells from a failure whether the server can have acted on it."""

import asyncio

import httpx2
from mcp import MCPError
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp_types import CallToolResult

from runwright.errors import Unavailable
from runwright.tools.source import JsonObject, OutcomeUnknown, Reply, SignInRequired, Tool
from runwright.tools.upstream.connection import Connection
from runwright.tools.upstream.dial import Dialer, cause_of
from runwright.tools.upstream.http import StatusError
from runwright.tools.upstream.replies import TOO_LARGE, reply_of
from runwright.tools.upstream.tasks import call_as_task

NOT_MCP = "its answer is not valid MCP"
# The SDK makes these errors up, in the shape of the server's own. Only their words tell them apart.
LOST_ANSWERS = {
    "SSE stream failed: Server-sent event exceeded": TOO_LARGE,
    "SSE stream failed": NOT_MCP,
    "Failed to parse JSON response": NOT_MCP,
    "Unexpected content type": NOT_MCP,
    "server answered a request with 202": NOT_MCP,
}


class NotSent(Unavailable):
    """The connection was of no more use, and is now closed. A new one may carry the call."""


async def call_once(
    dialer: Dialer, connection: Connection, tool: Tool, arguments: JsonObject, timeout: float
) -> Reply:
    try:
        async with asyncio.timeout(timeout):
            return reply_of(await _send(connection, tool, arguments))
    except TimeoutError:
        raise OutcomeUnknown(
            f"{dialer.name!r} didn't answer in {timeout:g} s (RUNWRIGHT_TOOL_TIMEOUT)."
        ) from None
    except OutcomeUnknown:
        raise
    except Exception as error:
        return await _judge(dialer, connection, cause_of(error))


async def _send(connection: Connection, tool: Tool, arguments: JsonObject) -> CallToolResult:
    connection.calls_under_way += 1
    try:
        if tool.needs_task:
            return await call_as_task(connection.client.session, tool.name, arguments)
        return await connection.client.call_tool(tool.name, arguments)
    finally:
        connection.calls_under_way -= 1


async def _judge(dialer: Dialer, connection: Connection, error: Exception) -> Reply:
    turned_away = isinstance(error, StatusError) and error.status < 500
    if turned_away or isinstance(error, OAuthError):
        refusal = dialer.explain(error, connection.link)
        if isinstance(refusal, SignInRequired):
            connection.retire()
        raise refusal from None
    if isinstance(error, httpx2.ConnectError | SessionNotFoundError):
        connection.retire()
        raise NotSent(*dialer.explain(error, connection.link).args) from None
    if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
        for words, cause in LOST_ANSWERS.items():
            if str(error).startswith(words):
                raise OutcomeUnknown(f"{dialer.name!r}: {cause}.") from None
        return Reply(error=dialer.redact(str(error)) or "The server refused the call.")
    if isinstance(error, ConnectionClosedError):
        await connection.aclose()  # Its exit code and last words are then known.
    broke = isinstance(error, ConnectionClosedError | httpx2.TransportError)
    cause = "the connection ended before it answered" if broke else dialer.cause(error)
    raise OutcomeUnknown(f"{dialer.name!r}: {dialer.described(cause, connection.link)}") from None
