"""Opens a connection, with whichever transport and protocol version the server speaks."""

import asyncio
from collections.abc import Callable
from urllib.parse import urlsplit

import httpx2
from mcp import MCPError
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from pydantic import ValidationError

from runwright.errors import LimitExceeded, RunwrightError, Unavailable, describe_problems
from runwright.gate.results import SignInRequired
from runwright.names import python_name
from runwright.settings.tools import ToolSettings
from runwright.tools.source import AskPerson, Tool
from runwright.tools.upstream.config.entry import Address, ServerEntry
from runwright.tools.upstream.connection import McpConnection, Transport
from runwright.tools.upstream.extras import extras_of
from runwright.tools.upstream.oauth import login_command
from runwright.tools.upstream.questions import Questions
from runwright.tools.upstream.replies import tools_of
from runwright.tools.upstream.transports.http import (
    DENIED,
    HttpTransport,
    StatusError,
    TooLargeError,
)
from runwright.tools.upstream.transports.stdio import StdioTransport

COPIES_IN_A_MESSAGE = 3
"""A message may be this many times the result limit, since it often also has escaped text."""
SHOWN_CHARACTERS = 600


class Connector:
    def __init__(
        self,
        entry: ServerEntry,
        address: Address,
        settings: ToolSettings,
        ask: AskPerson | None = None,
    ) -> None:
        self.name = entry.name
        self.redact = entry.redact
        self.questions = Questions(entry.name, ask, entry.redact) if ask else None
        self._roots = entry.roots
        self._address = address
        self._settings = settings

    async def connect(
        self, auth: httpx2.Auth | None, on_tools_changed: Callable[[], None], timeout: float
    ) -> tuple[McpConnection, tuple[Tool, ...]]:
        deadline = asyncio.get_running_loop().time() + timeout
        failures = []
        for transport, mode in self._transports(auth):
            connection = McpConnection(
                transport, mode, self._roots, on_tools_changed, self.questions
            )
            try:
                async with asyncio.timeout_at(deadline):
                    await connection.opened()
                    return connection, await self.list_tools(connection)
            except BaseException as error:
                await connection.aclose()
                if not isinstance(error, Exception):
                    raise
                failures.append(self.explain(error, transport))
                if not isinstance(cause_of(error), MCPError | httpx2.HTTPStatusError):
                    break
        raise next((each for each in failures if isinstance(each, SignInRequired)), failures[0])

    async def list_tools(self, connection: McpConnection) -> tuple[Tool, ...]:
        tools: list[Tool] = []
        cursors: set[str | None] = set()
        cursor = None
        while connection.client.server_capabilities.tools and cursor not in cursors:
            cursors.add(cursor)
            page = await connection.client.list_tools(cursor=cursor)
            tools += tools_of(page)
            cursor = page.next_cursor or None
            if len(tools) > self._settings.max_tools_per_server:
                raise LimitExceeded("it lists more tools than RUNWRIGHT_MAX_TOOLS_PER_SERVER.")
        taken = {python_name(tool.name) for tool in tools}
        return (*tools, *(each for each in extras_of(connection.client) if each.name not in taken))

    def explain(self, error: Exception, transport: Transport) -> RunwrightError:
        """Builds the error that says why the server can't be used, with its secrets hidden."""
        error, name = cause_of(error), self.name
        denied = isinstance(error, StatusError) and error.status in DENIED
        if denied and self._address.has_own_credentials:
            cause = self.described(self.cause(error), transport)
            return Unavailable(f"{name!r} is unavailable: {cause} Check its entry's credentials.")
        if denied or isinstance(error, AuthorizationRequiredError):
            advice = f"{name!r} needs a sign-in. Run `{login_command(name, error)}`."
            if isinstance(error, StatusError) and error.status == 403 and error.said:
                advice += f" It said: {self.described(error.said, transport)}"
            return SignInRequired(advice)
        return Unavailable(
            f"{name!r} is unavailable: {self.described(self.cause(error), transport)}"
        )

    def described(self, cause: str, transport: Transport) -> str:
        # Redact before cutting, since a cut could leave a part of a secret.
        cause, words = self.redact(cause), self.redact(transport.exit_report())
        if len(words) > SHOWN_CHARACTERS:
            words = f"{words[: SHOWN_CHARACTERS // 2]} … {words[-SHOWN_CHARACTERS // 2 :]}"
        return f"{cause[:SHOWN_CHARACTERS].rstrip('.')}. {words}".strip()

    def cause(self, error: Exception) -> str:
        match error:
            case TimeoutError():
                return "it didn't answer in time. If it is slow, raise --tool-connect-timeout"
            case httpx2.ConnectError():
                host = urlsplit(self._address.url or "").netloc.rpartition("@")[2]
                return f"can't connect to {host} ({error}). Start it, or fix its url"
            case httpx2.HTTPStatusError():
                return f"it answered HTTP {error.response.status_code}. Check its url"
            case StatusError() if error.said:
                return f"{error}: {error.said}"
            case MCPError():
                return f"{error}. Check its entry in the MCP config"
            case ValidationError():
                return f"its answer is not valid MCP: {describe_problems(error)}"
            case RunwrightError() | OAuthError() | StatusError() | TooLargeError():
                return str(error)
        return f"{type(error).__name__}: {error}"

    def _transports(self, auth: httpx2.Auth | None) -> list[tuple[Transport, str]]:
        address = self._address
        limit = COPIES_IN_A_MESSAGE * self._settings.tool_result_limit
        if address.kind == "stdio":
            # Some older servers exit if the first message is not `initialize`.
            return [(StdioTransport(address, limit), mode) for mode in ("auto", "legacy")]
        return [
            (HttpTransport(address, limit, auth, sse=kind == "sse"), mode)
            for kind, mode in (("http", "auto"), ("sse", "legacy"))
            if address.type in (kind, None)
        ]


def cause_of(error: Exception) -> Exception:
    """Unwraps a network or OAuth error from the SDK's `MCPError`."""
    cause = error.__cause__
    wrapped = isinstance(error, MCPError) and isinstance(cause, httpx2.HTTPError | OAuthError)
    return cause if wrapped and isinstance(cause, Exception) else error
