"""Sends one call, and tells from a failure whether the server can have acted on it."""

import contextlib

import httpx2
from mcp import MCPError
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, METHOD_NOT_FOUND

from runwright.errors import Unavailable
from runwright.gate.results import OutcomeUnknown, Reply, SignInRequired
from runwright.json_values import JsonObject
from runwright.tools.source import Tool, rpc_reason
from runwright.tools.upstream.connection import McpConnection
from runwright.tools.upstream.connector import Connector, cause_of
from runwright.tools.upstream.extras import call_extra
from runwright.tools.upstream.replies import UNREADABLE, raw, reply_of
from runwright.tools.upstream.tasks import call_as_task
from runwright.tools.upstream.transports.http import Delivery, StatusError, current_delivery
from runwright.work import WorkContext

# Over HTTP the SDK makes up errors of its own, in the range of codes that JSON-RPC reserves.
RESERVED_CODES = range(-32768, -31999)
SERVERS_OWN_CODES = (INVALID_PARAMS, METHOD_NOT_FOUND, INTERNAL_ERROR)


class NotSent(Unavailable):
    """The call was not sent, and its connection is closed. It is safe to send it on a new one."""


async def call_once(
    connector: Connector,
    connection: McpConnection,
    tool: Tool,
    arguments: JsonObject,
    timeout: float,
) -> Reply:
    delivery = Delivery()
    token = current_delivery.set(delivery)
    work, questions = WorkContext(), connector.questions
    try:
        async with work.timeout(timeout):
            with questions.during(tool.name, work) if questions else contextlib.nullcontext():
                return await _send(connection, tool, arguments)
    except TimeoutError:
        raise OutcomeUnknown(
            f"{connector.name!r} didn't answer in {timeout:g} s (RUNWRIGHT_TOOL_TIMEOUT)."
        ) from None
    except OutcomeUnknown:
        raise
    except Exception as error:
        if not delivery.accepted:
            _raise_if_not_run(connector, connection, cause_of(error))
        return await _reply_or_unknown(connector, connection, cause_of(error), delivery)
    finally:
        current_delivery.reset(token)


async def _send(connection: McpConnection, tool: Tool, arguments: JsonObject) -> Reply:
    connection.calls_in_progress += 1
    try:
        if tool.is_extra:
            return await call_extra(connection.client, tool.name, arguments)
        if tool.needs_task:
            result = await call_as_task(connection.client.session, tool.name, arguments)
        else:
            result = await connection.client.call_tool(tool.name, arguments)
        return reply_of(raw(result))
    finally:
        connection.calls_in_progress -= 1


def _raise_if_not_run(connector: Connector, connection: McpConnection, error: Exception) -> None:
    turned_away = isinstance(error, StatusError) and error.status < 500
    if turned_away or isinstance(error, OAuthError):
        refusal = connector.explain(error, connection.transport)
        if isinstance(refusal, SignInRequired):
            connection.retire()
        raise refusal from None
    if isinstance(error, httpx2.ConnectError | SessionNotFoundError):
        connection.retire()
        raise NotSent(*connector.explain(error, connection.transport).args) from None


async def _reply_or_unknown(
    connector: Connector, connection: McpConnection, error: Exception, delivery: Delivery
) -> Reply:
    """Returns the server's own error as a reply. Raises `OutcomeUnknown` for any other error."""
    if type(error) is MCPError:
        if error.message == UNREADABLE:
            raise OutcomeUnknown(f"{connector.name!r} answered, but {UNREADABLE}.") from None
        said = connector.redact(rpc_reason(str(error), error.data))
        may_be_made_up = error.code in RESERVED_CODES and error.code not in SERVERS_OWN_CODES
        if delivery.accepted and may_be_made_up:
            raise OutcomeUnknown(
                f"{connector.name!r}: its answer is an error of the connection, not valid MCP, "
                f"or over RUNWRIGHT_TOOL_RESULT_LIMIT ({said[:300]})."
            ) from None
        return Reply(error=said)
    if isinstance(error, ConnectionClosedError):
        await connection.aclose()  # Its exit code and last output are then known.
    broke = isinstance(error, ConnectionClosedError | httpx2.TransportError)
    cause = "the connection ended before it answered" if broke else connector.cause(error)
    described = connector.described(cause, connection.transport)
    raise OutcomeUnknown(f"{connector.name!r}: {described}") from None
