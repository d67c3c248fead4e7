"""Signs a user in to an MCP server, and out."""

from collections.abc import Awaitable, Callable, Sequence

from mcp.client.oauth import Challenge, OAuthError, UserAuth, authorize_in_browser

from runwright.errors import InvalidInput, Unavailable
from runwright.gate.results import SignInRequired
from runwright.settings.tools import ToolSettings
from runwright.tools.upstream.config.entry import Address, ServerEntry
from runwright.tools.upstream.connector import Connector
from runwright.tools.upstream.oauth import user_auth
from runwright.tools.upstream.source import StoredList


async def login(
    entry: ServerEntry,
    user: str,
    settings: ToolSettings,
    scopes: Sequence[str],
    open_url: Callable[[str], Awaitable[object]] | None,
) -> int:
    """Runs the sign-in, and returns the number of tools that the server then lists."""
    address = _oauth_address(entry)
    asked = address.oauth.grant == "client_credentials"

    async def ask(auth: UserAuth, challenge: Challenge | None) -> None:
        nonlocal asked
        asked = True
        if scopes:
            given = challenge or Challenge(server_url=auth.server_url)
            more = {"error": "insufficient_scope", "scope": " ".join([*given.scopes, *scopes])}
            challenge = Challenge(server_url=auth.server_url, params=given.params | more)
        timeout = settings.sign_in_timeout
        await authorize_in_browser(auth, challenge, open_url=open_url, timeout=timeout)

    async def count_tools() -> int:
        timeout = settings.sign_in_timeout + settings.tool_connect_timeout
        connection, tools = await Connector(entry, address, settings).connect(
            auth, lambda: None, timeout
        )
        await connection.aclose()
        StoredList(settings.home, entry.fingerprint(user)).write(tools, settings.tool_list_ttl)
        return len(tools)

    auth = user_auth(entry.name, address, user, settings, ask)
    try:
        # The server's own refusal says best where to sign in, and for which scopes.
        count = await count_tools()
        if not asked:
            await auth.authorize()
            count = await count_tools()
    except SignInRequired:
        raise Unavailable(
            f"{entry.name!r} refuses the token that its sign-in gave. Ask its operator for access."
        ) from None
    except OAuthError as error:
        raise Unavailable(
            f"Can't sign in to {entry.name!r}: {entry.redact(str(error))}. "
            "It lists its tools as things are, so it may need no sign-in."
        ) from None
    return count


async def logout(entry: ServerEntry, user: str, settings: ToolSettings) -> None:
    try:
        await user_auth(entry.name, _oauth_address(entry), user, settings).delete_tokens()
    except OAuthError as error:
        raise Unavailable(f"Can't delete the tokens for {entry.name!r}: {error}.") from None
    StoredList(settings.home, entry.fingerprint(user)).delete()


def _oauth_address(entry: ServerEntry) -> Address:
    if entry.address is None:
        raise InvalidInput(entry.problem)
    if entry.address.kind == "stdio":
        raise InvalidInput(f'{entry.name!r} is a program on this machine: give it keys in "env".')
    if entry.address.openapi:
        raise InvalidInput(f'{entry.name!r} is an OpenAPI entry: give it keys in "headers".')
    if entry.address.has_own_credentials:
        raise InvalidInput(
            f"The entry {entry.name!r} has credentials of its own. Remove them to use OAuth."
        )
    return entry.address
