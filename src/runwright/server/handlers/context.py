"""What all handlers need to know about a request."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mcp import MCPError
from mcp.server import ServerRequestContext
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from runwright.errors import InvalidInput, NotFound
from runwright.server.results import explain
from runwright.server.toolset import Call

Context = ServerRequestContext[Any, Any]
Identify = Callable[[Context], Call]
"""The transport's answer to who sent a request."""


def is_modern(context: Context) -> bool:
    return context.protocol_version in MODERN_PROTOCOL_VERSIONS


def has_dialogs(context: Context, call: Call) -> bool:
    """Whether the host can put a form to the person, and may bring back their answer."""
    declared = context.session.client_capabilities
    modes = declared.elicitation if declared else None
    if modes is None or (modes.url is not None and modes.form is None):
        return False
    is_reachable = is_modern(context) or context.session.can_send_request
    return is_reachable and call.can_approve and call.app.settings.elicitation_timeout > 0


def client_name(context: Context) -> str:
    """Over HTTP a legacy client says it only once, so the session id that we give carries it."""
    if params := context.session.client_params:
        return params.client_info.name
    return str(context.request.headers.get("mcp-session-id", "")) if context.request else ""


@contextmanager
def protocol_errors(not_found: int = INVALID_PARAMS) -> Iterator[None]:
    """Outside tool calls, an error is a JSON-RPC error."""
    try:
        yield
    except Exception as error:
        code = INVALID_PARAMS if isinstance(error, InvalidInput) else INTERNAL_ERROR
        raise MCPError(not_found if isinstance(error, NotFound) else code, explain(error)) from None
