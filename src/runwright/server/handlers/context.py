"""Tells handlers who sent a request, and what that client can do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from mcp import MCPError
from mcp.server import ServerRequestContext
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from runwright.errors import InvalidInput, NotFound, explain
from runwright.server.toolset import Call
from runwright.unicode import without_surrogates

Context = ServerRequestContext[Any, Any]
Identify = Callable[[Context], Call]
"""Gives the `Call` for a request's sender. Each transport has its own."""
TERMINAL_HOSTS = ("claude-code", "codex")


def is_modern(context: Context) -> bool:
    """Whether the request is in the stateless protocol. Legacy clients begin with `initialize`."""
    return context.protocol_version in MODERN_PROTOCOL_VERSIONS


def has_dialogs(context: Context, call: Call) -> bool:
    """Whether the client can show the person a form, and is allowed to send back their answer."""
    declared = context.session.client_capabilities
    modes = declared.elicitation if declared else None
    if modes is None or (modes.url is not None and modes.form is None):
        return False
    is_reachable = is_modern(context) or context.session.can_send_request
    return is_reachable and call.can_approve and call.app.settings.elicitation_timeout > 0


def is_terminal(context: Context) -> bool:
    """Whether the client is known to show its dialogs in a terminal."""
    return any(name in client_name(context).lower() for name in TERMINAL_HOSTS)


def client_name(context: Context) -> str:
    """Give text that contains the client's name.

    Over HTTP a legacy client sends its name only once, so we put it in its session id.
    """
    if params := context.session.client_params:
        return params.client_info.name
    return str(context.request.headers.get("mcp-session-id", "")) if context.request else ""


@contextmanager
def protocol_errors(not_found: int = INVALID_PARAMS) -> Iterator[None]:
    """Turn errors into JSON-RPC errors. Every method but `tools/call` reports them this way."""
    try:
        yield
    except Exception as error:
        code = INVALID_PARAMS if isinstance(error, InvalidInput) else INTERNAL_ERROR
        message = without_surrogates(explain(error))
        raise MCPError(not_found if isinstance(error, NotFound) else code, message) from None
