"""A user's OAuth tokens for MCP servers. The SDK runs the flows and refreshes the tokens."""

import hashlib
import shlex

from mcp.client.oauth import (
    AuthorizationHandler,
    AuthorizationRequiredError,
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    RegisteredClient,
    ServerSettings,
    UserAuth,
    client_credentials,
)

from runwright.errors import InvalidInput, Unavailable
from runwright.settings.tools import ToolSettings
from runwright.tools.upstream.config.entry import Address, ServerEntry


async def stored_auth(entry: ServerEntry, user: str, settings: ToolSettings) -> UserAuth | None:
    """Returns the auth for the user's stored tokens, if any. It never opens a browser."""
    address = entry.address
    if address is None or address.kind == "stdio" or address.has_own_credentials:
        return None
    auth = user_auth(entry.name, address, user, settings)
    try:
        has_tokens = address.oauth.grant == "client_credentials" or await auth.get_tokens()
    except OAuthError as error:
        raise Unavailable(f"Can't read the tokens for {entry.name!r}: {error}.") from None
    return auth if has_tokens else None


def user_auth(
    name: str,
    address: Address,
    user: str,
    settings: ToolSettings,
    handler: AuthorizationHandler | None = None,
) -> UserAuth:
    url = str(address.url)
    folder = settings.home / "oauth" / hashlib.sha256(user.encode()).hexdigest()[:32]
    try:
        return OAuthApp(
            "runwright",
            store=FileOAuthStore(folder, encryption_key=None),
            authorization_handler=handler,
            client_metadata_url=settings.oauth_client_metadata_url,
            server_settings={url: _server_settings(address)},
        ).auth(url, user_id=user, account=name)
    except ValueError as error:
        raise InvalidInput(f'The "oauth" of the entry {name!r} can\'t be used: {error}.') from None


def login_command(name: str, error: Exception) -> str:
    challenge = error.challenge if isinstance(error, AuthorizationRequiredError) else None
    scopes = challenge.scopes if challenge and challenge.insufficient_scope else ()
    return shlex.join(["runwright", "login", name, *(f"--scope={scope}" for scope in scopes)])


def _server_settings(address: Address) -> ServerSettings:
    options = address.oauth
    client = None
    if options.client_id:
        if not options.issuer:
            # Otherwise the MCP server would choose who is sent the client's secret.
            raise ValueError('"clientId" needs the "issuer" that the client is registered with')
        client = RegisteredClient(
            issuer=options.issuer, client_id=options.client_id, client_secret=options.client_secret
        )
    unattended = options.grant == "client_credentials"
    port = options.callback_port
    return ServerSettings(
        client=client,
        issuer=options.issuer,
        grant=client_credentials if unattended else None,
        scopes=options.scopes or ([] if unattended else None),
        redirect_uri=f"http://localhost:{port}/callback" if port else None,
        allow_fixed_redirect_uri=bool(port),
        skip_issuer_metadata_validation=options.skip_issuer_check,
    )
